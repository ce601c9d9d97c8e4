"""Telling whole rows apart: exactly by their bytes, or by a fingerprint of 64 bits."""

import numpy as np
import torch
from torch import Tensor

# The increment of SplitMix64, and the shift and factor of each round of its output function.
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


class RowIndex:
    """Groups equal rows, and looks other rows up among them by binary search on their bytes.

    Args:
        rows: Shape (count, size), of any dtype and on any device.

    Attributes:
        first: For each distinct row, its first index in `rows`, (distinct,).
        counts: How often each distinct row occurs, (distinct,).
        groups: For each row, which of the distinct rows it is, (count,).

    The attributes are on the CPU, and list the distinct rows in the order of their bytes.
    """

    def __init__(self, rows: Tensor) -> None:
        self._dtype = rows.dtype
        self._keys, first, groups, counts = np.unique(
            _as_keys(rows), return_index=True, return_inverse=True, return_counts=True
        )
        self.first = torch.from_numpy(first)
        self.groups = torch.from_numpy(groups)
        self.counts = torch.from_numpy(counts)

    def find(self, states: Tensor, missing: int | None = None) -> Tensor:
        """The index (*,) of the first row that equals each of `states` (*, size).

        States are compared in the rows' dtype. One that is absent gets `missing`, which is by
        default the number of rows.
        """
        keys = _as_keys(states.reshape(-1, states.shape[-1]).to(self._dtype))
        position = np.searchsorted(self._keys, keys, "left")
        present = position < np.searchsorted(self._keys, keys, "right")
        indices = np.full(len(keys), len(self.groups) if missing is None else missing, np.int64)
        indices[present] = self.first.numpy()[position[present]]
        return torch.from_numpy(indices).view(states.shape[:-1]).to(states.device)


def fingerprints(indices: Tensor) -> Tensor:
    """64 bits (count,) for rows of level `indices` (count, size): sum_j index_j × c_j mod 2⁶⁴.

    The c_j are the outputs of SplitMix64 from a seed of 0, made odd. Files keep fingerprints in
    place of patterns, so these numbers must never change.
    """
    factors = np.arange(1, indices.shape[1] + 1, dtype=np.uint64) * np.uint64(_SPLITMIX_INCREMENT)
    for shift, factor in _SPLITMIX_ROUNDS:
        factors = (factors ^ (factors >> np.uint64(shift))) * np.uint64(factor)
    odd_factors = (factors | np.uint64(1)).view(np.int64)
    sums = np.einsum("rn,n->r", indices.cpu().numpy(), odd_factors)
    return torch.from_numpy(sums).to(indices.device)


def row_bytes(rows: Tensor) -> Tensor:
    """The bytes of `rows` (count, size), on the CPU. Equal rows have the same."""
    if rows.is_floating_point():
        # Adding zero gives -0.0 the bytes of 0.0.
        rows = rows.detach() + 0.0
    return rows.cpu().contiguous().view(-1).view(torch.uint8).view(len(rows), -1)


def _as_keys(rows: Tensor) -> np.ndarray:
    """Each row as one NumPy scalar, which compares by its bytes."""
    width = rows.shape[1] * rows.element_size()
    if rows.numel() == 0:
        return np.zeros(len(rows), f"V{max(width, 1)}")
    return row_bytes(rows).numpy().ravel().view(f"V{width}")
