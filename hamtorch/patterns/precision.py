"""The dtypes that keep levels, thresholds and fields exact."""

from typing import Any

import torch
from torch import Tensor

# Past this, float32 no longer holds the halves that lie between integers.
FLOAT32_LIMIT = 2**23


def field_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which fields are summed.

    In float64, float32 weights sum without rounding in practice, so neither the order of the sum
    nor autocast decides a tie. Apple's GPUs have no float64.
    """
    return torch.float32 if device.type == "mps" else torch.float64


def holding_dtype(values: Tensor, preferred: torch.dtype | None = None) -> torch.dtype:
    """float32, or float64 if that is `preferred` or `values` are too large for float32."""
    too_large = (
        values.numel() > 0 and max(values.max().item(), -values.min().item()) >= FLOAT32_LIMIT
    )
    wide = too_large or torch.float64 in (preferred, torch.get_default_dtype())
    return torch.float64 if wide else torch.float32


def runs_on_numpy(values: Tensor) -> bool:
    """Whether NumPy can read `values` in place. Its sorts and partitions are vectorised."""
    return values.is_cpu and type(values) is Tensor and values.dtype != torch.bfloat16


def float32_is_ieee(device: torch.device) -> bool:
    """Whether float32 matrix products on `device` are known to keep all their bits."""
    backend: Any = torch.backends.mkldnn
    return device.type == "cpu" and backend.matmul.fp32_precision in ("ieee", "none")


def survives(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether every one of `values` comes back unchanged from a cast to `dtype`."""
    values = values.detach().cpu()
    cast = values.to(dtype)
    # float64 merges large integers, and the round trip alone would pass a sign that wraps.
    is_equal = torch.equal(cast.double(), values.double())
    return is_equal and torch.equal(cast.to(values.dtype), values)
