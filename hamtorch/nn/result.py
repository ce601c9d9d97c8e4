"""The result of a recall."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from torch import Tensor

# Gives each probe's (pattern, distance).
Identify = Callable[[], tuple[Tensor, Tensor]]


class _End(NamedTuple):
    state: Tensor
    steps: Tensor
    converged: Tensor


class Recall(_End):
    """Where recall ended. It unpacks as `state, steps, converged`.

    Attributes:
        state: The final states, in the shape and dtype of the probes; or the keys' values.
        steps: For each probe, the updates that changed it; 0 for a fixed point. Shape (*,).
        converged: For each probe, whether its final state is a fixed point. If not, it is in a
            cycle or needs a larger `max_steps`. Shape (*,).
    """

    @classmethod
    def of(cls, state: Tensor, steps: Tensor, converged: Tensor, identify: Identify) -> Self:
        """A result that calls `identify` only if `pattern` or `distance` is read."""
        result = cls(state, steps, converged)
        vars(result)["_identify"] = identify
        return result

    @property
    def pattern(self) -> Tensor:
        """For each probe, the index of the stored pattern that it reached, or -1. Shape (*,)."""
        return self._found[0]

    @property
    def distance(self) -> Tensor:
        """How far each probe was from that pattern, from 0 to 1; 1 if it reached none. Shape (*,).

        For two levels it is the share of known positions that differ. Otherwise a position
        counts in proportion to its error, and in full from about a third of the range.
        """
        return self._found[1]

    @cached_property
    def _found(self) -> tuple[Tensor, Tensor]:
        if "_identify" not in vars(self):
            raise ValueError(
                "this result was rebuilt from three tensors; read pattern and distance first"
            )
        return vars(self)["_identify"]()

    def __reduce__(self) -> Any:
        if "_identify" not in vars(self):
            return type(self), (*self,)
        return type(self).of, (*self, partial(tuple, self._found))
