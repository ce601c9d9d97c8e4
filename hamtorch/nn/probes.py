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
    is_flat = states.ndim > 0 and states.shape[-1] == size
    # Comparing a flat batch with `shape` would tie an exported program to certain batch sizes.
    if is_flat and (len(shape) == 1 or size != shape[-1]):
        return states
    if states.shape[-len(shape) :] == shape:
        return states.flatten(-len(shape))
    if is_flat:
        return states
    forms = dict.fromkeys([", ".join(map(str, shape)), str(size)])
    expected = " or ".join(f"(*, {form})" for form in forms)
    raise ValueError(f"{name} must have shape {expected}, got {tuple(states.shape)}")


def as_rows(flat: Tensor) -> Tensor:
    """States (*, size) as (rows, size). A reshape takes long enough to show in a quick recall."""
    if flat.ndim == 1:
        return flat.unsqueeze(0)
    return flat if flat.ndim == 2 else flat.flatten(0, -2)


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
        shape: That of the probes.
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
        original = as_tensor(probes, "probes")
        if original.requires_grad:
            original = original.detach()
        if original.device != levels.values.device:
            original = original.to(levels.values.device)
        flat = flatten(original, shape, "probes")
        if rounds:
            flat = levels.nearest(flat).where(flat.isfinite(), torch.nan)
        self._levels = levels
        self.shape = original.shape
        self._flat = flat
        self.dtype = original.dtype
        if self.dtype != levels.values.dtype:
            self.dtype = levels.dtype_for(self.dtype)
        self.batch = flat.shape[:-1]
        self.rows = as_rows(flat)
        self.known = known_rows(known, flat, shape)

    def indices(self) -> Tensor:
        """The index of each value among the levels, (rows, size). An unknown position gets 0."""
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
        return rows.to(self.dtype).reshape(self.shape)
