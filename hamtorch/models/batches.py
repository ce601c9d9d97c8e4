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
    """The arguments of one call of the model."""

    args: tuple
    kwargs: dict[str, Any]

    @property
    def examples(self) -> int:
        """The length of its first tensor."""
        return len(self.tensors()[0])

    def output_of(self, model: nn.Module) -> Any:
        """Call `model` on a copy, as it may write into its input."""
        args, kwargs = self.map(Tensor.clone)
        return model(*args, **kwargs)

    def thinned(self, kept: int) -> "Batch":
        """So many examples from all over the batch, which may be sorted by class."""
        count = self.examples
        order = torch.randperm(count, generator=seeded(0, "samples"), device="cpu")
        return self.map(
            lambda tensor: tensor[order[:kept].sort().values] if len(tensor) == count else tensor
        )

    def tensors(self) -> list[Tensor]:
        """The arguments that can have a batch dimension."""
        values = *self.args, *self.kwargs.values()
        return [value for value in values if isinstance(value, Tensor) and value.ndim]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `change` applied to each of its `tensors`."""

        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, Tensor) and value.ndim else value

        kwargs = {name: changed(value) for name, value in self.kwargs.items()}
        return Batch(tuple(map(changed, self.args)), kwargs)


def batches_of(model: nn.Module, data: Data, samples: int | None) -> Iterator[Batch]:
    """The batches of `data`, until they hold so many `samples`."""
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise ValueError("data is a Dataset, whose items are no batches; wrap it in a DataLoader")
    is_one_batch = isinstance(data, Tensor | tuple | Mapping) or not isinstance(data, Iterable)
    remaining = samples
    for item in [data] if is_one_batch else data:
        batch = _as_batch(model, item)
        count = batch.examples
        if remaining is not None and count > remaining:
            batch = batch.thinned(remaining)
        if count:
            yield batch
        if remaining is not None and (remaining := remaining - count) <= 0:
            return


def _as_batch(model: nn.Module, item: Any) -> Batch:
    if isinstance(item, Mapping):
        batch = Batch((), dict(item))
    elif isinstance(item, tuple | list):
        batch = Batch(tuple(item[: _positional_arguments(model)]), {})
    else:
        batch = Batch((item,), {})
    if not batch.tensors():
        raise ValueError(
            "data must be a batch of the model's input (a tensor, or a tuple or mapping of "
            f"tensors) or a loader of such, but it holds {quoted(item)}"
        )
    return batch


def _positional_arguments(model: nn.Module) -> int | None:
    """How many `forward` can take, or None for any number. Labels past them are left out."""
    arguments = inspect.getfullargspec(model.forward)
    return None if arguments.varargs else len(arguments.args) - inspect.ismethod(model.forward)
