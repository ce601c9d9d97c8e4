"""The result of a recall."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree

from hamtorch.maths.doubt import MAX_BINARY_DISTANCE

# What a result says beyond the three tensors that it unpacks as, in the constructor's order.
_DETAILS = ("pattern", "distance", "doubtful")


class Recall(tuple[Tensor, Tensor, Tensor]):
    """Where recall ended, and which pattern that is. It unpacks as `state, steps, converged`.

    A result owns its data: training the memory, loading another state or editing the probes does
    not reach it. Only writing in place into the memory's own patterns or targets can, until
    `pattern`, `distance` and `doubtful` are read. Copies, pickles and torch's `tree_map` keep
    those three.

    Args:
        state: The final states.
        steps: The number of updates that changed each probe.
        converged: Whether each final state is a fixed point.
        pattern: The index of the pattern that each probe reached, if known.
        distance: How far each probe was from that pattern, if known.
        doubtful: Whether not to trust each answer. By default it follows from the rest.

    Attributes:
        state: The final states, (*, *shape).
        steps: The updates that changed each probe, (*,).
        converged: Whether each final state is a fixed point, (*,).
        pattern: The index of the stored pattern that each probe reached, or -1, (*,).
        distance: How far each probe was from that pattern, from 0 to 1, (*,).
        doubtful: Whether each answer may well be wrong, (*,).

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns([[1, 1, 1, 1, -1, -1, -1, -1]])
        >>> result = memory.recall([-1, 1, 1, 1, -1, -1, -1, -1])
        >>> state, steps, converged = result
        >>> int(steps), int(result.pattern), float(result.distance)
        (1, 0, 0.125)
        >>> bool(result.doubtful)
        False
    """

    __match_args__ = ("state", "steps", "converged")
    # `pattern` and `distance`, or a function that gives them.
    _details: tuple[Tensor | None, ...] | Callable[[], Iterable[Tensor]]
    # `doubtful`, or a function of those two that gives it. It costs more, so it waits longer.
    _doubtful: Tensor | Callable[..., Tensor] | None

    def __new__(
        cls,
        state: Tensor,
        steps: Tensor,
        converged: Tensor,
        pattern: Tensor | None = None,
        distance: Tensor | None = None,
        doubtful: Tensor | None = None,
    ) -> Self:
        result = super().__new__(cls, (state, steps, converged))
        result._details = (pattern, distance)
        result._doubtful = doubtful
        return result

    @classmethod
    def of(
        cls,
        state: Tensor,
        steps: Tensor,
        converged: Tensor,
        identify: Callable[[], Iterable[Tensor]],
        judge: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Self:
        """A result that works out `pattern`, `distance` and `doubtful` only when they are read.

        Args:
            state: The final states.
            steps: The number of updates that changed each probe.
            converged: Whether each final state is a fixed point.
            identify: Gives `(pattern, distance)`. It may be called at any later time, so it must
                read only tensors that nothing writes into.
            judge: Gives `doubtful` from `pattern` and `distance`, under the same condition.

        Returns:
            The result.
        """
        # Stored pickles call this method by name.
        result = super().__new__(cls, (state, steps, converged))
        result._details = identify
        result._doubtful = judge
        return result

    @property
    def state(self) -> Tensor:
        """The final states, in the shape and dtype of the probes; or the keys' values."""
        return self[0]

    @property
    def steps(self) -> Tensor:
        """For each probe, the updates that changed it; 0 for a fixed point. Shape (*,)."""
        return self[1]

    @property
    def converged(self) -> Tensor:
        """For each probe, whether its final state is a fixed point. Shape (*,).

        If it is not, the probe is in a cycle or needs a larger `max_steps`.
        """
        return self[2]

    @property
    def pattern(self) -> Tensor:
        """For each probe, the index of the stored pattern that it reached, or -1. Shape (*,)."""
        return self._detail("pattern")

    @property
    def distance(self) -> Tensor:
        """How far each probe was from that pattern, from 0 to 1; 1 if it reached none. Shape (*,).

        For two levels it is the share of known positions that differ. Otherwise a position
        counts in proportion to its error, and in full from about a third of the range.
        """
        return self._detail("distance")

    @property
    def doubtful(self) -> Tensor:
        """For each probe, whether its answer may well be wrong. Boolean, of shape (*,).

        A probe is doubtful if it reached no pattern, or could as well belong to another or to none.
        docs/hidden.md has the test. A result that was built without this marks the probes that did
        not converge, reached no pattern, or were farther than 1/3.
        """
        details = self._contents()
        if "doubtful" in details:
            return details["doubtful"]
        doubtful = self.converged.logical_not()
        if "pattern" in details:
            doubtful = doubtful | (details["pattern"] < 0)
        if "distance" in details:
            doubtful = doubtful | (details["distance"] > MAX_BINARY_DISTANCE)
        return doubtful

    def _detail(self, name: str) -> Tensor:
        value = self._contents(judged=False).get(name)
        if value is None:
            raise ValueError(f"this Recall has no {name}, because it was built without one")
        return value

    def _contents(self, judged: bool = True) -> dict[str, Tensor]:
        """The three tensors, and the details that this result has; `doubtful` only if `judged`."""
        details = self._details
        doubtful = self._doubtful if judged else None
        if (callable(details) or callable(doubtful)) and torch.compiler.is_dynamo_compiling():
            return self._contents_untraced(judged)
        if callable(details):
            details = self._details = tuple(details())
        if callable(doubtful):
            doubtful = self._doubtful = doubtful(*details)
        values = dict(zip(_DETAILS, details, strict=False)) | {"doubtful": doubtful}
        return self._asdict() | {name: value for name, value in values.items() if value is not None}

    # Naming sorts rows by their bytes in NumPy, which `torch.compile` cannot follow.
    @torch._disable_dynamo
    def _contents_untraced(self, judged: bool) -> dict[str, Tensor]:
        return self._contents(judged)

    # Lightning, DataLoader and DataParallel look for `_fields` on the instance, and then build a
    # result as they would a named tuple. `tree_map` and `torch.compile` look on the class, and
    # would rebuild a named tuple without the details, so they must not find a tuple there.
    @property
    def _fields(self) -> tuple[str, ...]:
        return self.__match_args__

    def _asdict(self) -> dict[str, Tensor]:
        return dict(zip(self._fields, self, strict=True))

    @classmethod
    def _make(cls, values: Iterable[Tensor]) -> Self:
        return cls(*values)

    def _replace(self, **changes: Tensor) -> Self:
        return type(self)(**self._contents() | changes)

    def __repr__(self) -> str:
        return f"Recall(state={self.state!r}, steps={self.steps!r}, converged={self.converged!r})"

    def __reduce__(self) -> Any:
        values = self._contents()
        return type(self), tuple(values.get(name) for name in (*self._fields, *_DETAILS))


def _flatten(result: Recall) -> tuple[list[Tensor], list[str]]:
    values = result._contents()
    return list(values.values()), list(values)


def _flatten_with_keys(result: Recall) -> tuple[list[tuple[Any, Tensor]], list[str]]:
    values = result._contents()
    return [(_pytree.GetAttrKey(name), value) for name, value in values.items()], list(values)


def _unflatten(values: Iterable[Tensor], names: list[str]) -> Recall:
    return Recall(**dict(zip(names, values, strict=True)))


_pytree.register_pytree_node(
    Recall,
    _flatten,
    _unflatten,
    serialized_type_name="hamtorch.Recall",
    flatten_with_keys_fn=_flatten_with_keys,
)
