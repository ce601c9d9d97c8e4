"""The neuron: a staircase from field to level."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.nn.module import ExactModule
from hamtorch.patterns.coercion import Values, as_ascending
from hamtorch.patterns.levels import BINARY, Levels
from hamtorch.patterns.precision import survives
from hamtorch.sparse.threshold import threshold_with_surrogate
from hamtorch.support.checks import check_number


class MultilevelThreshold(ExactModule):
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
        >>> import torch
        >>> import hamtorch as ham
        >>> threshold = ham.MultilevelThreshold(levels=(-4, -1, 1, 4), thresholds=(-300, 0, 300))
        >>> threshold(torch.tensor([-301.0, 0.0, 0.5, 900.0])).tolist()
        [-4.0, -1.0, 1.0, 4.0]
    """

    _computing_methods = ("forward", "thresholds", "stairs")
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
        checked = Levels.listed(levels, thresholds)
        values, threshold_values = checked.values, checked.thresholds
        self.scale = None if scale is None else check_number("scale", scale, strict=True)
        self.learnable = bool(learnable)
        self.register_buffer("levels", values)
        if learnable:
            self.unsorted_thresholds = nn.Parameter(threshold_values.to(values.device))
        else:
            self.register_buffer("unsorted_thresholds", threshold_values.to(values.device))
        if device is None and not isinstance(levels, Tensor):
            device = torch.get_default_device()
        self.to(device=device, dtype=dtype)

    @classmethod
    def from_stairs(cls, stairs: Levels, **options: Any) -> Self:
        """Build the threshold of a `Levels` value.

        Args:
            stairs: The levels and the thresholds between them.
            options: The constructor's other arguments.

        Returns:
            The threshold.
        """
        return cls(stairs.values, stairs.thresholds, **options)

    @property
    def thresholds(self) -> Tensor:
        """The ascending thresholds, (levels - 1,)."""
        # Sorting on use keeps learnt thresholds in order, whatever an optimiser does to them.
        threshold_values = self.unsorted_thresholds
        return threshold_values.sort().values if threshold_values.shape[0] > 1 else threshold_values

    @property
    def stairs(self) -> Levels:
        """The levels and the thresholds, as one value."""
        levels, thresholds = self.levels, self.thresholds
        if not torch.jit.is_tracing() and thresholds.shape != (levels.shape[0] - 1,):
            raise ValueError(
                f"{len(levels)} levels need one threshold fewer, got {len(thresholds)}"
            )
        return Levels(levels, thresholds)

    def forward(self, field: Tensor) -> Tensor:
        """The level of each `field`, in the field's dtype if that holds the levels."""
        levels = self.stairs
        if levels.values.device != field.device:
            levels = Levels(levels.values.to(field.device), levels.thresholds.to(field.device))
        return threshold_with_surrogate(field, levels, self.scale)

    def extra_repr(self) -> str:
        if len(self.levels) > 8 or self.levels.is_meta:
            return f"{len(self.levels)} levels, learnable={self.learnable}"
        return (
            f"levels={self.levels.tolist()}, thresholds={self.thresholds.tolist()}, "
            f"learnable={self.learnable}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The meta device and `to_empty` both lose values, which nothing could draw again.
        if not self.levels.is_meta:
            self._values = self.levels.clone(), self.unsorted_thresholds.detach().clone()
        levels, thresholds = self._values

        def keep_exact(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            # The thresholds' gradient must keep their dtype.
            values = levels if tensor is self.levels else thresholds
            if moved.dtype == tensor.dtype or survives(values, moved.dtype):
                return moved
            return tensor.to(moved.device)

        super()._apply(keep_exact, recurse)
        if not self.levels.is_meta:
            self.levels.data.copy_(levels)
            self.unsorted_thresholds.data.copy_(thresholds)
        return self

    def _reset_buffer(self, name: str) -> None:
        levels, thresholds = self._values
        if name == "levels":
            self.levels.copy_(levels)
        elif name == "unsorted_thresholds":
            self.unsorted_thresholds.copy_(thresholds)
        else:
            super()._reset_buffer(name)

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        if name == "unsorted_thresholds":
            values.copy_(self._values[1])
        else:
            super()._reset_parameter(name, values)

    def _sample_input(self) -> Tensor:
        return torch.cat([self.thresholds, self.thresholds + 1])

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        return cast

    def _state_error(self, state: Mapping[str, Tensor], prefix: str) -> str | None:
        levels = state.get(prefix + "levels", self.levels)
        thresholds = state.get(prefix + "unsorted_thresholds", self.unsorted_thresholds)
        try:
            if not levels.is_meta:
                as_ascending(levels, prefix + "levels", 2)
        except ValueError as error:
            return str(error)
        if thresholds.shape != (levels.numel() - 1,):
            count = thresholds.numel()
            return f"{levels.numel()} {prefix}levels need one threshold fewer, got {count}"
        return None

    def _load_from_state_dict(
        self,
        state: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        if self._refuses_state(state, prefix, missing_keys, errors):
            return
        self._resize_for_load(("levels", "unsorted_thresholds"), state, prefix, widen=True)
        super()._load_from_state_dict(
            state, prefix, metadata, strict, missing_keys, unexpected_keys, errors
        )
