"""Probes as users give them, and as recall needs them."""

import math

import torch
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype


def flatten(states: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    """States (*, *shape) or (*, size), as (*, size)."""
    size = math.prod(shape)
    if states.shape[-len(shape) :] == shape:
        return states if len(shape) == 1 else states.flatten(-len(shape))
    if states.ndim > 0 and states.shape[-1] == size:
        return states
    forms = dict.fromkeys([", ".join(map(str, shape)), str(size)])
    expected = " or ".join(f"(*, {form})" for form in forms)
    raise ValueError(f"{name} must have shape {expected}, got {tuple(states.shape)}")


def known_rows(known: Values | None, probes: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """The mask `known` as checked rows (rows, size), for flat `probes` (*, size)."""
    if known is None:
        return None
    mask = as_tensor(known, "known").to(probes.device)
    if mask.dtype != torch.bool:
        raise ValueError(f"known must be boolean, got {mask.dtype}")
    try:
        return flatten(mask, shape, "known").expand_as(probes).reshape(-1, probes.shape[-1])
    except RuntimeError:
        raise ValueError(
            f"known must be shaped as the probes or one pattern, got {tuple(mask.shape)}"
        ) from None


class Probes:
    """Probes of any shape and dtype as rows, with the way back.

    Attributes:
        rows: The values as given, or at their nearest levels if it `rounds`, (rows, size).
        known: Which of them are clamped, (rows, size), or None.
        dtype: That of the results: the probes' own, if it holds the levels.
        batch: The leading dimensions that the rows came from.
    """

    def __init__(
        self,
        probes: Values,
        known: Values | None,
        shape: tuple[int, ...],
        levels: Levels,
        *,
        rounds: bool = False,
    ) -> None:
        self._given, self._levels = as_tensor(probes, "probes"), levels
        if self._given.device != levels.values.device:
            self._given = self._given.to(levels.values.device)
        self._flat = flatten(self._given, shape, "probes")
        self.dtype = levels.dtype_for(self._given.dtype)
        if rounds:
            self._flat = levels.nearest(self._flat).where(self._flat.isfinite(), torch.nan)
        self.batch, size = self._flat.shape[:-1], self._flat.shape[-1]
        self.rows = self._flat if len(self.batch) == 1 else self._flat.reshape(-1, size)
        self.known = known_rows(known, self._flat, shape)

    def indices(self) -> Tensor:
        """The place of each value among the levels, (rows, size). An unknown position gets 0."""
        values = self._flat
        if self.known is not None:
            values = torch.where(self.known.view(values.shape), values, self._levels.values[:1])
        return self._levels.indices(values, "probes").reshape(self.rows.shape)

    def start(self, neutral: Tensor | float) -> Tensor:
        """The rows, checked to hold only levels, with `neutral` at the unknown positions."""
        state = self._levels.values.to(field_dtype(self.rows.device))[self.indices()]
        return state if self.known is None else torch.where(self.known, state, neutral)

    def restore(self, rows: Tensor) -> Tensor:
        """States (rows, size) in the probes' shape, and in their dtype if it holds the levels."""
        rows = rows if rows.dtype == self.dtype else rows.to(self.dtype)
        return rows if self._given is self.rows else rows.reshape(*self._given.shape)
