"""Values of every dtype travel as raw bytes with a `dtype_id`, so that a loop is compiled once."""

import numpy as np
import torch
from torch import Tensor

from hamtorch.sparse.dispatch import as_array
from hamtorch.sparse.kernels.threads import jit_without_allocation

# The branches of `read_values`. Other dtypes fit in float32, and are converted to it.
DTYPE_IDS = {
    torch.bool: 0,
    torch.uint8: 0,
    torch.int16: 1,
    torch.int32: 2,
    torch.int64: 3,
    torch.float32: 4,
    torch.float64: 5,
}


def as_bytes(rows: Tensor) -> tuple[np.ndarray, int]:
    """The bytes of each of `rows`, and the `dtype_id` with which to read them."""
    if rows.dtype not in DTYPE_IDS:
        rows = rows.float()
    return as_array(rows).view(np.uint8), DTYPE_IDS[rows.dtype]


def readable_rows(rows: Tensor, indices: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """`rows` and `indices` of them; but if they need converting, only those rows, in order."""
    if rows.dtype in DTYPE_IDS:
        return rows, indices
    used, inverse = torch.from_numpy(indices).unique(return_inverse=True)
    return rows.index_select(0, used).float(), inverse.numpy()


@jit_without_allocation
def _copy(values: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(out)):
        out[j] = values[j]


@jit_without_allocation
def read_values(row_bytes: np.ndarray, dtype_id: int, start: int, out: np.ndarray) -> None:
    """Fill `out` with a row's values from `start` on."""
    if dtype_id == 0:
        _copy(row_bytes[start:], out)
    elif dtype_id == 1:
        _copy(row_bytes.view(np.int16)[start:], out)
    elif dtype_id == 2:
        _copy(row_bytes.view(np.int32)[start:], out)
    elif dtype_id == 3:
        _copy(row_bytes.view(np.int64)[start:], out)
    elif dtype_id == 4:
        _copy(row_bytes.view(np.float32)[start:], out)
    else:
        _copy(row_bytes.view(np.float64)[start:], out)
