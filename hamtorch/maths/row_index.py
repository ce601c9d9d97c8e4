"""Finding whole rows among others, by binary search on their bytes."""

import numpy as np
import torch
from torch import Tensor


class RowIndex:
    """Looks rows up among `rows` (count, size). Equal rows count as the first of them.

    Attributes:
        first: For each distinct row, its first place in `rows`.
        counts: How often each distinct row occurs.
    """

    def __init__(self, rows: Tensor) -> None:
        self._dtype, self._missing = rows.dtype, len(rows)
        self._keys, first, counts = np.unique(_keys(rows), return_index=True, return_counts=True)
        self.first, self.counts = torch.from_numpy(first), torch.from_numpy(counts)

    def find(self, states: Tensor) -> Tensor:
        """The place of each of `states` (*, size), taken in the rows' dtype; `count` if absent."""
        keys = _keys(states.reshape(-1, states.shape[-1]).to(self._dtype))
        low, high = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        places = np.where(low < high, self.first.numpy().take(low, mode="clip"), self._missing)
        return torch.from_numpy(places).view(states.shape[:-1]).to(states.device)


def _keys(rows: Tensor) -> np.ndarray:
    # Adding zero gives -0.0 the bytes of 0.0.
    rows = rows.detach() + 0.0 if rows.is_floating_point() else rows
    octets = rows.cpu().contiguous().view(torch.uint8).numpy()
    return octets.view(f"V{octets.shape[1]}")[:, 0]
