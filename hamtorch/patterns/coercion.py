"""Checked tensors from whatever users pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.precision import holding_dtype
from hamtorch.support.tables import describe

Values = Tensor | np.ndarray | Sequence[Any]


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
