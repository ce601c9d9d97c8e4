"""Probes as users give them, and as recall needs them."""

import math

import torch
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype, holding_dtype, survives


def flatten(states: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    """States (*, *shape) or (*, size), as (*, size)."""
    size = math.prod(shape)
    if tuple(states.shape[-len(shape) :]) == shape:
        return states.flatten(-len(shape))
    if states.ndim > 0 and states.shape[-1] == size:
        return states
    forms = dict.fromkeys([", ".join(map(str, shape)), str(size)])
    expected = " or ".join(f"(*, {form})" for form in forms)
    raise ValueError(f"{name} must have shape {expected}, got {tuple(states.shape)}")


class Probes:
    """Probes of any shape and dtype as rows, with the way back.

    Attributes:
        rows: The values as given, (rows, size).
        known: Which of them are clamped, (rows, size), or None.
        batch: The leading dimensions that the rows came from.
    """

    def __init__(
        self, probes: Values, known: Values | None, shape: tuple[int, ...], levels: Levels
    ) -> None:
        self._given, self._levels = as_tensor(probes, "probes").to(levels.values.device), levels
        self._flat = flatten(self._given, shape, "probes")
        self.batch, size = self._flat.shape[:-1], self._flat.shape[-1]
        self.rows = self._flat.reshape(-1, size)
        self.known = None
        if known is not None:
            mask = as_tensor(known, "known").to(levels.values.device)
            if mask.dtype != torch.bool:
                raise ValueError(f"known must be boolean, got {mask.dtype}")
            try:
                self.known = flatten(mask, shape, "known").expand_as(self._flat).reshape(-1, size)
            except RuntimeError:
                raise ValueError(
                    f"known must be shaped as the probes or one pattern, got {tuple(mask.shape)}"
                ) from None

    def start(self, neutral: Tensor | float) -> Tensor:
        """The rows, checked to hold only levels, with `neutral` at the unknown positions."""
        values = self._flat
        if self.known is not None:
            values = torch.where(self.known.view(values.shape), values, self._levels.values[:1])
        indices = self._levels.indices(values, "probes").reshape(self.rows.shape)
        state = self._levels.values.to(field_dtype(values.device))[indices]
        return state if self.known is None else torch.where(self.known, state, neutral)

    def restore(self, rows: Tensor) -> Tensor:
        """States (rows, size) in the probes' shape, and in their dtype if it holds the levels."""
        dtype = self._given.dtype
        if dtype != torch.float32 or holding_dtype(self._levels.values) != dtype:
            dtype = dtype if survives(self._levels.values, dtype) else self._levels.values.dtype
        return rows.to(dtype).reshape(self._given.shape)
