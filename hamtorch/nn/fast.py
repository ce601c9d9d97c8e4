"""Runs a compact layer on the CPU kernels.

With whole weights, and levels on a grid of at most 256 points, a state is one byte a neuron and a
step is whole-number arithmetic. Anything else is summed in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.dynamics import Recall, settle
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.sparse.kernels import steps as sparse

if TYPE_CHECKING:
    from hamtorch.nn.compact import CompactLayer

# Kept outside the layers, so that copies and pickles of them carry nothing stale.
_prepared: WeakKeyDictionary[Any, dict[str, tuple[Any, Any, Any]]] = WeakKeyDictionary()


def _cached(layer: CompactLayer, name: str, tensors: list[Any], build: Callable[[], Any]) -> Any:
    """`build()`, remembered until one of `tensors` is replaced or changed in place."""
    key = [(each.data_ptr(), each.is_inference() or each._version) for each in tensors]
    known = _prepared.setdefault(layer, {})
    if name not in known or known[name][0] != key:
        # Holding the tensors stops new ones from taking their addresses.
        known[name] = key, build(), [each.detach() for each in tensors]
    return known[name][1]


def _arrays(layer: CompactLayer) -> tuple[np.ndarray, ...]:
    def build() -> tuple[np.ndarray, ...]:
        layer.check()
        offsets, sources, weights = (
            part.contiguous().numpy() for part in (layer.offsets, layer.sources, layer.weights)
        )
        return offsets, sources.view(f"u{sources.itemsize}"), weights

    return _cached(layer, "arrays", list(layer._buffers.values()), build)


def byte_network(layer: CompactLayer, threshold: MultilevelThreshold) -> ByteNetwork | None:
    """The whole-number form of this layer and threshold, if they have one."""

    def build() -> ByteNetwork | None:
        levels = threshold.levels.double()
        if (
            layer.bits is None
            or not torch.equal(levels, levels.round())
            or levels.abs().max() >= 2**20
        ):
            return None
        step = math.gcd(*levels.diff().long().tolist())
        # The second bound keeps the largest possible sum within 32 bits.
        fits = levels[-1] - levels[0] <= 255 * step and layer.offsets.diff().max() < 2**16
        return (
            ByteNetwork(layer, levels, threshold.thresholds.detach().double(), step)
            if fits
            else None
        )

    tensors = [*layer._buffers.values(), threshold.levels, threshold.unsorted_thresholds]
    return _cached(layer, "bytes", tensors, build)


class ByteNetwork:
    """A compact layer and its threshold, on states whose bytes c stand for low + step × c.

    It is `gapless` if every point of that grid is a level.
    """

    def __init__(self, layer: CompactLayer, levels: Tensor, thresholds: Tensor, step: int) -> None:
        self._low, self._step = float(levels[0]), step
        self._top = int(levels[-1] - levels[0]) // step
        self.gapless, self._neurons = self._top == len(levels) - 1, layer.out_features
        arrays, listed = _arrays(layer), layer.connection_list()
        weights = listed.weights.long()
        reach = self._top * int(
            max(listed.row_sums((sign * weights).clamp_min(0)).max() for sign in (1, -1))
        )

        cuts = listed.cuts(thresholds, float(levels.abs().max()))
        base = self._low * listed.row_sums(weights.double()).unsqueeze(1)
        cuts = (cuts - base).div(step, rounding_mode="floor").clamp(-reach - 1, reach)
        narrow = cuts.to(torch.int16 if reach < 2**15 else torch.int32)
        self._arrays = *arrays, narrow.numpy(), (levels.diff() / step).to(torch.uint8).numpy()

    def forward(self, probes: Tensor, dtype: torch.dtype) -> Tensor | None:
        """One step on probes (rows, in), or None if some value is off the grid."""
        codes = self._encode(probes)
        return None if codes is None else self._decode(sparse.step(codes, *self._arrays), dtype)

    def recall(self, probes: Tensor, known: Tensor | None, max_steps: int) -> Recall | None:
        """Synchronous recall of probes (rows, size), or None if some value is off the grid.

        States stay bytes from the first step to the last.
        """
        if (codes := self._encode(probes)) is None:
            return None
        free = None
        if known is not None:
            free = torch.zeros(codes.shape, dtype=torch.uint8)
            free[:, : self._neurons] = ~known * 255
            free = free.view(torch.long)

        # Eight states to a word make the comparisons between steps eight times cheaper.
        def update(words: Tensor, rows: Tensor) -> Tensor:
            stepped = torch.from_numpy(
                sparse.step(words.numpy().view(np.uint8), *self._arrays).view(np.int64)
            )
            return stepped if free is None else words ^ ((words ^ stepped) & free[rows])

        end = settle(update, torch.from_numpy(codes.view(np.int64)), max_steps)
        return end._replace(state=self._decode(end.state.numpy().view(np.uint8), torch.float32))

    def _encode(self, states: Tensor) -> np.ndarray | None:
        if states.dtype != torch.float64:
            states = states.float()
        return sparse.encode(states.detach().contiguous().numpy(), self._low, self._step, self._top)

    def _decode(self, codes: np.ndarray, dtype: torch.dtype) -> Tensor:
        states = torch.empty(len(codes), self._neurons, dtype=torch.float32)
        sparse.decode(codes, self._low, self._step, states.numpy())
        return states.to(dtype)
