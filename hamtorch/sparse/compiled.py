"""The engine that runs a list of connections on the CPU kernels.

A state is one small whole number, its code, for each neuron. Levels on a grid of at most 256
points are coded by their place on it; any others by their place among the levels. Each step takes
the cheapest exact arithmetic: counting bits, whole-number sums of bytes, or sums in float64.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.dynamics import Cooling
from hamtorch.maths.staircase import level_cost
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import holding_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.engines import Engine, Heat
from hamtorch.sparse.kernels import codes, counts, floats, integers
from hamtorch.sparse.kernels.vectors import BLOCK, COUNT_DIGITS

# Below these many probes, a tile's empty lanes cost more than the next cheapest way.
_FEW_FOR_TILES, _FEW_FOR_BITS = 4, 32
_CODED_AS = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.uint8: np.uint8,
    torch.int8: np.int8,
    torch.bool: np.uint8,
}
_NO_ORDER, _NO_MASK = np.zeros(0, np.int64), np.zeros((0, 0), np.uint8)
_NO_DRAWS = np.zeros((0, 0), np.float32)


class CompiledEngine(Engine):
    """Runs `connections`, which read `len(neutral)` inputs, into neurons of these `levels`."""

    def __init__(self, connections: Connections, levels: Levels, neutral: Tensor) -> None:
        self.levels, self._wide = levels, levels.to(torch.float64)
        self._inputs, self._neurons = len(neutral), len(connections.counts)
        self._neutral, self._connections = neutral.double(), connections
        self._work = len(connections.sources)
        weights = connections.weights
        self._whole = not weights.is_floating_point() or torch.equal(weights, weights.char())
        weights = (
            weights.char() if self._whole else weights.to(holding_dtype(weights, weights.dtype))
        )
        offsets = torch.nn.functional.pad(connections.counts.cumsum(0), (1, 0)).numpy()
        sources = connections.sources.numpy().astype("u2" if self._inputs <= 2**16 else "u4")
        self._lists = offsets, sources, weights.contiguous().numpy()

        values = self._wide.values.numpy()
        self._low, self._spacing = float(values[0]), _spacing(levels)
        self._codes = np.arange(len(values), dtype=np.uint8 if len(values) <= 256 else np.uint16)
        if self._spacing:
            self._codes = ((values - self._low) / self._spacing).astype(np.uint8)
            values = self._low + self._spacing * np.arange(int(self._codes[-1]) + 1.0)
        self._gapless = len(values) == len(self._codes)
        self._width, self._out_width = (
            integers.padded_width(self._inputs),
            integers.padded_width(self._neurons),
        )
        costs = level_cost(self._wide.values, self._wide)
        # Few arrays, because each argument adds to the cost of a call.
        terms = np.stack([connections.scale.double(), connections.bias.double()], 1)
        edges = np.append(self._wide.thresholds.numpy(), np.inf)
        table = np.stack([self._wide.values.numpy(), self._codes, edges, costs.numpy()])
        values = values.astype(np.int64) if self._whole and self._spacing else values
        self._network = *self._lists, terms, table, values
        grid = [self._low, self._spacing, len(values) - 1, 1 / (self._spacing or 1), 0, 0.5]
        self._grids = np.array(grid, np.float32), np.array(grid)

    def encode(self, rows: Tensor, known: Tensor | None) -> np.ndarray | None:
        states = self._on_grid(rows, known)
        if states is None or self._gapless:
            return states
        return states if np.isin(states, self._codes, kind="table").all() else None

    def from_indices(self, indices: Tensor) -> np.ndarray:
        states = np.zeros((len(indices), self._width), self._codes.dtype)
        states[:, : self._inputs] = self._codes[indices.numpy()]
        return states

    def free(self, known: Tensor) -> np.ndarray:
        mask = np.zeros((len(known), self._width), np.uint8)
        np.subtract(known.numpy().view(np.uint8), 1, out=mask[:, : self._inputs])
        return mask

    def complete(self, states: np.ndarray, free: np.ndarray) -> np.ndarray:
        out, work = states.copy(), len(states) * self._work
        floats.complete(work, *self._schedule, free, out)
        return out

    def step(
        self,
        states: np.ndarray,
        free: np.ndarray | None = None,
        order: np.ndarray | None = None,
        heat: Heat | None = None,
    ) -> np.ndarray:
        rows = len(states)
        if rows >= _FEW_FOR_TILES and heat is None and self._cuts is not None:
            return self._whole_step(states, free, order)
        out = np.zeros((rows, self._out_width), states.dtype) if order is None else states.copy()
        (floats.update_rows if rows < _FEW_FOR_TILES else floats.update_tiles)(
            rows * self._work,
            *self._network,
            states,
            _NO_MASK if free is None else free,
            _NO_ORDER if order is None else order,
            0.0 if heat is None else heat.cold,
            _NO_DRAWS if heat is None else heat.draws.numpy(),
            out,
        )
        return out

    def compare(self, following: np.ndarray, state: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        return codes.compare(following, state, earlier)

    def decode(self, states: np.ndarray, dtype: torch.dtype) -> Tensor:
        if not self._spacing:
            places = states[:, : self._neurons].astype(np.int64)
            return self.levels.values.to(dtype)[torch.from_numpy(places)]
        rows = np.empty((len(states), self._neurons), _CODED_AS.get(dtype, np.float32))
        codes.decode(rows.size, states, self._grids[0], rows)
        decoded = torch.from_numpy(rows.view(bool) if dtype == torch.bool else rows)
        return decoded if decoded.dtype == dtype else decoded.to(dtype)

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        states = self._on_grid(rows, None)
        return None if states is None else self.decode(self.step(states), dtype)

    def _on_grid(self, rows: Tensor, known: Tensor | None) -> np.ndarray | None:
        """The codes of `rows`, or None if a known value is not a point of the grid."""
        if not self._spacing:
            return None
        rows = rows if rows.dtype in _CODED_AS else rows.double()
        given = rows.numpy(force=True)
        given = np.ascontiguousarray(given.view(np.uint8) if rows.dtype == torch.bool else given)
        mask = _NO_MASK if known is None else known.contiguous().numpy().view(np.uint8)
        states, strays = np.empty((len(given), self._width), np.uint8), np.zeros(1, bool)
        grid = self._grids[rows.dtype == torch.float64]
        codes.encode(given.size, given, mask, grid, states, strays)
        return None if strays[0] else states

    def _whole_step(
        self, states: np.ndarray, free: np.ndarray | None, order: np.ndarray | None
    ) -> np.ndarray:
        rows, work = len(states), len(states) * self._work
        neurons = *self._lists, self._cuts, np.diff(self._codes)
        if order is not None:
            out, mask = _in_blocks(states), _NO_MASK if free is None else _in_blocks(free)
            out = out.copy() if out is states else out
            integers.sweep(work, *neurons, order, mask, out)
            return out[:rows]
        if rows >= _FEW_FOR_BITS and self._counters is not None:
            out = np.empty((rows, self._out_width), np.uint8)
            counts.step(work, *self._counters, states, out)
        else:
            padded = _in_blocks(states)
            out = np.empty((len(padded), self._out_width), np.uint8)
            integers.step(work, *neurons, padded, out)
            out = out[:rows]
        return out if free is None else states ^ ((states ^ out) & free)

    @cached_property
    def _cuts(self) -> np.ndarray | None:
        """The thresholds on sums of weight × code, in a dtype that holds any sum, if whole."""
        listed = self._connections
        # The second bound keeps the largest possible sum within 32 bits.
        if not (self._whole and self._spacing and listed.counts.max() < 2**16):
            return None
        weights = listed.weights.long()
        sides = (listed.row_sums((sign * weights).clamp_min(0)).max() for sign in (1, -1))
        reach = int(self._codes[-1]) * int(max(sides))
        cuts = listed.cuts(self._wide.thresholds, float(self._wide.values.abs().max()))
        base = self._low * listed.row_sums(weights.double()).unsqueeze(1)
        cuts = (cuts - base).div(self._spacing, rounding_mode="floor").clamp(-reach - 1, reach)
        return cuts.numpy().astype(np.int16 if reach < 2**15 else np.int32)

    @cached_property
    def _counters(self) -> tuple[np.ndarray, ...] | None:
        """What `counts.step` needs, if the weights are signs and there are two levels."""
        offsets, _, weights = self._lists
        signs = len(self._codes) == 2 and ((weights >= -1) & (weights <= 1)).all()
        if not signs or np.diff(offsets).max() >= 2**COUNT_DIGITS:
            return None
        starts, places, head_starts = counts.plan(*self._lists, self._cuts, self._width)
        return starts, places.astype("u2" if self._width < 2**15 else "u4"), head_starts

    @cached_property
    def _schedule(self) -> tuple:
        """What `floats.complete` needs, to sum in float32 if that is exact."""
        listed = self._connections
        cooling = Cooling.of(self._wide, listed.norms())
        start = (self._neutral / cooling.grid).round() * cooling.grid
        largest = max(start.abs().max(), self._wide.values.abs().max()) / cooling.grid
        reach = largest * listed.row_sums(listed.weights.double().abs()).max().clamp_min(1)
        exact = self._whole and self._spacing and cooling.grid <= 1 and reach < 2**24
        dtype = np.float32 if exact else np.float64
        offsets, sources, weights, *neurons = self._network
        network = offsets, sources, weights.astype(dtype), *neurons
        return (
            *network,
            start.numpy().astype(dtype),
            cooling.slopes.numpy(),
            np.array(cooling.gains),
            cooling.grid,
        )


def _spacing(levels: Levels) -> int:
    """The spacing of a whole grid of at most 256 points that holds the levels; 0 if none does."""
    values = levels.values.double()
    if not levels.is_integer or values.abs().max() >= 2**20:
        return 0
    spacing = math.gcd(*values.diff().long().tolist())
    return spacing if values[-1] - values[0] <= 255 * spacing else 0


def _in_blocks(rows: np.ndarray) -> np.ndarray:
    """`rows`, with zeros after them up to a whole number of blocks."""
    if len(rows) % BLOCK == 0:
        return rows
    return np.concatenate([rows, np.zeros((-len(rows) % BLOCK, rows.shape[1]), rows.dtype)])
