"""The user's data as calls of a model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from hamtorch.support.checks import quoted
from hamtorch.support.seeds import seeded

Data = Tensor | tuple | Mapping[str, Any] | Iterable[Any]


class Batch(NamedTuple):
    """The arguments of one call of the model, and whether it also runs on some of their rows."""

    args: tuple
    kwargs: dict[str, Any]
    is_divisible: bool = True

    def __str__(self) -> str:
        keywords = (f"{name}={quoted(value)}" for name, value in self.kwargs.items())
        return f"model({', '.join([*map(quoted, self.args), *keywords])})"

    @property
    def examples(self) -> int:
        """The length of its first tensor."""
        return len(self.tensors()[0])

    def output_of(self, model: nn.Module) -> Any:
        """Call `model` on a copy, as it may write into its input."""
        copy = self.map(Tensor.clone)
        return model(*copy.args, **copy.kwargs)

    def thinned(self, kept: int) -> "Batch":
        """So many examples from all over the batch, which may be sorted by class."""
        count = self.examples
        if kept >= count or not self.is_divisible:
            return self
        order = torch.randperm(count, generator=seeded(0, "samples"), device="cpu")
        rows = order[:kept].sort().values
        return self.map(lambda tensor: tensor[rows] if len(tensor) == count else tensor)

    def tensors(self) -> list[Tensor]:
        """The arguments that can have a batch dimension."""
        values = *self.args, *self.kwargs.values()
        return [value for value in values if isinstance(value, Tensor) and value.ndim]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `change` applied to each of its `tensors`."""

        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, Tensor) and value.ndim else value

        kwargs = {name: changed(value) for name, value in self.kwargs.items()}
        return self._replace(args=tuple(map(changed, self.args)), kwargs=kwargs)


def batches_of(model: nn.Module, data: Data, device: torch.device) -> Iterator[Batch]:
    """The batches of `data` that hold examples, on `device`."""
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise ValueError("data is a Dataset, whose items are no batches; wrap it in a DataLoader")
    for item in [data] if _is_one_batch(data) else data:
        batch = _as_batch(item, model)
        if batch.examples:
            yield batch.map(lambda tensor: tensor.to(device))


def _is_one_batch(data: Any) -> bool:
    if isinstance(data, list) and all(isinstance(item, Tensor) for item in data):
        # A loader gives inputs and labels as a list too, but those are not of one kind.
        return len({(item.ndim, item.dtype) for item in data}) > 1
    return isinstance(data, Tensor | tuple | Mapping) or not isinstance(data, Iterable)


def _as_batch(item: Any, model: nn.Module) -> Batch:
    """`item` as arguments of the model, without what must be labels."""
    forward, is_bound = inspect.getfullargspec(model.forward), inspect.ismethod(model.forward)
    if isinstance(item, Mapping):
        names = item if forward.varkw else forward.args + forward.kwonlyargs
        batch = Batch((), {name: value for name, value in item.items() if name in names})
    elif isinstance(item, tuple | list):
        # A tuple was put together for this call, but a loader's list was not.
        optional = len(forward.defaults or ()) if isinstance(item, list) else 0
        count = None if forward.varargs else max(1, len(forward.args) - is_bound - optional)
        batch = Batch(tuple(item[:count]), {})
    else:
        batch = Batch((item,), {})
    if not batch.tensors():
        raise ValueError(
            "data must be a batch of the model's input (a tensor, a tuple of its arguments or a "
            f"mapping of its keywords) or a loader of such, but it holds {quoted(item)}"
        )
    return batch
