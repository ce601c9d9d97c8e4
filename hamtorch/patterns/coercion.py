"""Checked tensors from whatever users pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.frames import cell_values, frame_values, is_frame, is_table
from hamtorch.patterns.precision import holding_dtype
from hamtorch.support.tables import describe

Values = Tensor | np.ndarray | Sequence[Any]


def as_tensor(values: Values, name: str, headings: Sequence[str] | None = None) -> Tensor:
    """A real-valued tensor of `values`, whether a tensor, an array, a data frame or nested lists.

    A frame that has headings must have these `headings`, and its columns come in their order.
    """
    if not isinstance(values, Tensor):
        if is_frame(values):
            values = frame_values(values, name, headings)
        array = np.asarray(values)
        if array.dtype == object:
            if array.ndim == 0:
                raise _not_an_array(values, name)
            array = cell_values(array.ravel().tolist(), name).reshape(array.shape)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be real numbers, got dtype {array.dtype}")
        # A copy, because torch cannot share reversed, read-only or byte-swapped arrays.
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        if tensor.is_floating_point() and not isinstance(values, np.ndarray):
            # Python's floats are not a request for float64.
            tensor = tensor.to(holding_dtype(tensor))
        values = tensor
    elif values.layout is not torch.strided:
        raise ValueError(f"{name} must be dense, got a {values.layout} tensor; call .to_dense()")
    if values.is_complex():
        raise ValueError(f"{name} must be real numbers, got dtype {values.dtype}")
    # torch has almost no operations on these.
    return values.long() if values.dtype in (torch.uint16, torch.uint32, torch.uint64) else values


def _not_an_array(values: object, name: str) -> ValueError:
    advice = ""
    if isinstance(values, Mapping):
        advice = "; pass pandas.Series(row) for one row, or pandas.DataFrame(columns)"
    elif hasattr(values, "toarray"):
        advice = "; make it dense with .toarray()"
    return ValueError(
        f"{name} must be a tensor, array, data frame or list, got {type(values).__name__}{advice}"
    )


def as_patterns(patterns: Values, name: str = "patterns", *, finite: bool = True) -> Tensor:
    """A checked tensor of shape (count, ...): not empty, and by default `finite` throughout."""
    tensor = as_tensor(patterns, name).detach()
    if tensor.ndim < 2 or tensor.numel() == 0:
        raise ValueError(
            f"{name} must have shape (count, size) and not be empty, got {tuple(tensor.shape)}"
        )
    if finite and not tensor.isfinite().all():
        row, column = (~tensor.isfinite()).nonzero()[0, :2].tolist()
        where = f"{name}[{row}]"
        if is_table(patterns):
            where = f"row {row}, column {list(cast(Any, patterns).columns)[column]!r}"
        raise ValueError(f"{name} must be finite, got NaN or infinity in {where}")
    return tensor


def as_targets(
    targets: Values, patterns: Tensor, *, flat: bool = True, size: int | None = None
) -> Tensor:
    """Check that `targets` are finite numbers, with one target for each of `patterns`.

    Args:
        targets: What each pattern should recall.
        patterns: The patterns or keys. Only their shape is read.
        flat: Whether both are rows: patterns (*, count, in) and targets (*, count, out).
            Otherwise both are (count, ...), and a target may be one number or a picture.
        size: The number of values that each target must have, if that is fixed.

    Returns:
        The targets as a detached tensor, in their own shape.
    """
    if not isinstance(targets, Tensor) and np.asarray(targets).dtype.kind in "US":
        raise ValueError(
            "targets must be numbers; give text labels as names=, and read them back as "
            "memory.names[result.pattern]"
        )
    tensor = as_tensor(targets, "targets").detach()
    shape = tuple(tensor.shape)
    leading = tuple(patterns.shape[:-1] if flat else patterns.shape[:1])
    target_shape = shape[len(leading) :]
    if shape[: len(leading)] != leading or (flat and len(target_shape) != 1):
        raise ValueError(
            f"targets must have one row for each of {leading[-1]} patterns, got shape {shape} "
            f"for patterns {tuple(patterns.shape)}"
        )
    if size is not None and math.prod(target_shape) != size:
        raise ValueError(
            f"targets must have {size} values for each of the {leading[-1]} patterns, "
            f"got shape {shape}"
        )
    # Called only for its checks, which need an axis even for a target of one number.
    as_patterns(targets if target_shape else tensor.unsqueeze(-1), "targets")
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


def as_list(items: Any) -> list[Any]:
    """`items` as a list of Python's values; one string or number is a list of one."""
    if hasattr(items, "tolist"):
        items = items.tolist()
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]
