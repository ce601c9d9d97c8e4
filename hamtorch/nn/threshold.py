"""The neuron: a staircase from field to level."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.staircase import staircase, surrogate
from hamtorch.nn.loading import make_room
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.levels import BINARY, Levels
from hamtorch.patterns.precision import survives
from hamtorch.support.checks import check_number


class MultilevelThreshold(nn.Module):
    """Turns each field into a level: y = levels[number of thresholds below the field].

    A field on a threshold takes the lower level, and NaN stays NaN. The output is the same in
    training and evaluation. Gradients are those of a smooth step at the nearest threshold.
    A cast such as `.half()` leaves levels and thresholds as they are if it would change them.

    Args:
        levels: The ascending output values. The default is the sign.
        thresholds: Ascending, one fewer than the levels; by default halfway between them.
        scale: The width of the smooth step, in units of the field. By default it is the mean
            distance from a threshold along the last dimension, so it suits fields of any size.
        learnable: Whether training moves the thresholds. They stay in order.
        device: Where the tensors live.
        dtype: The dtype of the levels and thresholds, if it can hold them.

    Shape:
        Input and output: (*).

    Example:
        >>> threshold = MultilevelThreshold(levels=(-4, -1, 1, 4), thresholds=(-300, 0, 300))
        >>> threshold(torch.tensor([-301.0, 0.0, 0.5, 900.0])).tolist()
        [-4.0, -1.0, 1.0, 4.0]
    """

    levels: Tensor
    unsorted_thresholds: Tensor

    def __init__(
        self,
        levels: Values = BINARY,
        thresholds: Values | None = None,
        *,
        scale: float | None = None,
        learnable: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        stairs = Levels.listed(levels, thresholds)
        values, edges = stairs.values, stairs.thresholds
        self.scale = None if scale is None else check_number("scale", scale, strict=True)
        self.learnable = learnable
        self.register_buffer("levels", values)
        if learnable:
            self.unsorted_thresholds = nn.Parameter(edges.to(values.device))
        else:
            self.register_buffer("unsorted_thresholds", edges.to(values.device))
        self.to(device=device, dtype=dtype)

    @classmethod
    def from_stairs(cls, stairs: Levels, **options: Any) -> Self:
        """The threshold of a `Levels` value, with the constructor's other options."""
        return cls(stairs.values, stairs.thresholds, **options)

    @property
    def thresholds(self) -> Tensor:
        """The ascending thresholds, (levels - 1,)."""
        # Sorting on use keeps learnt thresholds in order, whatever an optimiser does to them.
        edges = self.unsorted_thresholds
        return edges.sort().values if edges.shape[0] > 1 else edges

    @property
    def stairs(self) -> Levels:
        """The levels and the thresholds, as one value."""
        return Levels(self.levels, self.thresholds)

    def forward(self, field: Tensor) -> Tensor:
        """The level of each `field`, in the field's dtype if that holds the levels."""
        levels, stairs = self.levels, self.stairs
        output = staircase(field, stairs)
        # The levels are half precision only after a cast that changed none of them.
        output = output.to(torch.promote_types(field.dtype, levels.dtype))
        if not torch.is_grad_enabled():
            return output
        wide = field.to(torch.promote_types(output.dtype, torch.float32))
        smooth = surrogate(wide, stairs, self.scale)
        return output + (smooth - smooth.detach()).to(output.dtype)

    def extra_repr(self) -> str:
        if len(self.levels) > 8 or self.levels.is_meta:
            return f"{len(self.levels)} levels, learnable={self.learnable}"
        return (
            f"levels={self.levels.tolist()}, thresholds={self.thresholds.tolist()}, "
            f"learnable={self.learnable}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_exact(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            is_gradient = tensor is self.unsorted_thresholds.grad
            judged = self.unsorted_thresholds if is_gradient else tensor
            if moved.dtype == tensor.dtype or tensor.is_meta or survives(judged, moved.dtype):
                return moved
            return tensor.to(moved.device)

        return super()._apply(keep_exact, recurse)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name in ("levels", "unsorted_thresholds"):
            make_room(self, name, state, prefix, self.levels.device)
        super()._load_from_state_dict(state, prefix, *args)
