"""Patterns, and the levels they are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.support.checks import check_whole
from hamtorch.support.seeds import drawing_device
from hamtorch.support.tables import describe

Values = Tensor | np.ndarray | Sequence[Any]
BINARY = (-1, 1)
MAX_LEVELS = 4096


def as_tensor(values: Values, name: str) -> Tensor:
    """A real-valued tensor of `values`, whether a tensor, an array or nested lists."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be real numbers, got dtype {array.dtype}")
        # A copy, because torch cannot share reversed, read-only or byte-swapped arrays.
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        typed = isinstance(values, np.ndarray) or not tensor.is_floating_point()
        values = tensor if typed else tensor.to(holding_dtype(tensor))
    if values.is_complex():
        raise ValueError(f"{name} must be real numbers, got dtype {values.dtype}")
    # torch has almost no operations on these.
    return values.long() if values.dtype in (torch.uint16, torch.uint32, torch.uint64) else values


def as_patterns(patterns: Values, name: str = "patterns", *, finite: bool = True) -> Tensor:
    """A checked tensor of shape (count, ...): not empty, and by default `finite` throughout."""
    tensor = as_tensor(patterns, name).detach()
    if tensor.ndim < 2 or tensor.numel() == 0:
        raise ValueError(
            f"{name} must have shape (count, size) and not be empty, got {tuple(tensor.shape)}"
        )
    if finite and not tensor.isfinite().all():
        first = int((~tensor.isfinite()).nonzero()[0, 0])
        raise ValueError(f"{name} must be finite, got NaN or infinity in {name}[{first}]")
    return tensor


def as_targets(targets: Values, patterns: Tensor) -> Tensor:
    """Checked `targets`, with one row for each row of `patterns`."""
    tensor = as_patterns(targets, "targets")
    if tensor.shape[:-1] != patterns.shape[:-1]:
        raise ValueError(
            f"targets must have one row for each pattern, got shape {tuple(tensor.shape)} "
            f"for patterns {tuple(patterns.shape)}"
        )
    return tensor


def as_ascending(values: Values, name: str, minimum: int) -> Tensor:
    """A checked floating-point copy of levels or thresholds, in a dtype that holds them."""
    tensor = as_tensor(values, name).detach()
    if tensor.ndim != 1 or len(tensor) < minimum:
        raise ValueError(f"{name} must be a list of at least {minimum}, got {tensor.tolist()}")
    tensor = tensor.to(holding_dtype(tensor, tensor.dtype), copy=True)
    if not (tensor.isfinite().all() and (tensor.diff() > 0).all()):
        raise ValueError(f"{name} must be finite and strictly ascending, got {describe(tensor)}")
    return tensor


def levels_of(patterns: Tensor, levels: Values | None = None) -> Tensor:
    """The ascending levels of `patterns`: `levels` if given, else the values that they hold.

    Patterns of one value throughout get its usual partner: -1 and 1, or 0 and that value.
    """
    if levels is None:
        levels = patterns.detach().unique()
        if len(levels) == 1:
            only = float(levels[0])
            signed = only == -1 or (only == 1 and patterns.dtype.is_signed)
            levels = BINARY if signed else sorted((0, only or 1))
    return as_ascending(levels, "levels", 2).to(patterns.device)


def level_indices(states: Tensor, levels: Tensor, name: str) -> Tensor:
    """The place of each value of `states` among `levels`. Any other value is an error."""
    # Compare at the coarser precision, so that 0.1 is the same level in float32 and float64.
    both_floats = states.dtype in (torch.float32, torch.float64)
    dtype = min(states.dtype, levels.dtype, key=lambda d: d.itemsize) if both_floats else None
    if dtype is None or holding_dtype(levels) == torch.float64:
        dtype = levels.dtype
    values, levels = states.detach().to(dtype).contiguous(), levels.to(dtype)
    indices = torch.bucketize(values, levels[:-1])
    stray = levels[indices] != values
    if stray.any():
        place = stray.nonzero()[0].tolist()
        raise ValueError(
            f"{name} must hold only the levels {describe(levels)}, "
            f"got {values[tuple(place)].item():.10g} at {place}"
        )
    return indices


def centre_and_unit(levels: Tensor) -> tuple[float, float]:
    """The shift and scale for which (level - centre) / unit is balanced about 0.

    Two levels become -1 and 1. More levels keep their spacing.
    """
    low, high = float(levels[0]), float(levels[-1])
    return (low + high) / 2, (high - low) / 2 if len(levels) == 2 else 1.0


def balanced(patterns: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """`patterns` and `levels` after the shift and scale of `centre_and_unit`."""
    middle, unit = centre_and_unit(levels)
    steps = (levels.to(field_dtype(levels.device)) - middle) / unit
    return steps[level_indices(patterns, levels, "patterns")], steps


def unbalanced_bias(bias: Tensor, weight_sums: Tensor, levels: Tensor) -> Tensor:
    """The bias that lets weights made for `balanced` patterns work on `levels` themselves.

    With x = middle + unit × s, it makes the field of x unit times that of s.
    """
    middle, unit = centre_and_unit(levels)
    return unit * bias - middle * weight_sums


def signed_levels(count: int) -> tuple[int, ...]:
    """`count` whole levels, balanced about 0: ±1, ±2 and so on, with 0 only if `count` is odd."""
    outer = check_whole("the number of levels", count, 2, MAX_LEVELS) // 2
    return tuple(level for level in range(-outer, outer + 1) if level != 0 or count % 2)


def random_patterns(
    count: int,
    size: int,
    levels: Values = BINARY,
    *,
    networks: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw patterns whose positions take each of `levels` equally often.

    Args:
        count: The number of patterns.
        size: The positions in each.
        levels: The ascending values that a position can take.
        networks: Draw this many independent sets.
        generator: The source of randomness; torch's default if None.

    Shape:
        Output: (count, size), or (networks, count, size).
    """
    shape = [check_whole("count", count, 1), check_whole("size", size, 1)]
    if networks is not None:
        shape.insert(0, check_whole("networks", networks, 1))
    device = drawing_device(generator)
    values = as_ascending(levels, "levels", 2).to(device)
    return values[torch.randint(len(values), shape, generator=generator, device=device)]
