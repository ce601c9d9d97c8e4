"""The engines that run on the CPU kernels. Importing this module imports numba.

`SparseEngine` walks a list of connections, and `DenseEngine` multiplies by a matrix.
`cpu_engine` checks a layer's tensors and picks between them.
"""

from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.dynamics import AnnealingSchedule, Settled
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import float32_is_ieee
from hamtorch.sparse.dispatch import as_array
from hamtorch.sparse.engines import (
    Engine,
    MaskedWeights,
    SparseWeights,
    StateFormat,
    ThermalNoise,
    TorchEngine,
)
from hamtorch.sparse.kernels import codes, counts, floats, integers, lists, matrices
from hamtorch.sparse.kernels.vectors import BLOCK
from hamtorch.sparse.products import widened_sources

# Below these many probes, a tile's empty lanes cost more than the next cheapest way.
_MIN_ROWS_FOR_TILES = 4
_MIN_ROWS_FOR_BITS = 32
# From this many connections on, threads gain more on a step than Python's loop costs it.
_MIN_CONNECTIONS_TO_SHARE = 2**17
# Up to this many sums in a step, probes go one by one in less time than an engine takes to set up.
# The limit is low enough to hold for probes that take many steps.
_MAX_SUMS_IN_ONE_CALL = 2**16
# Coding a position and thresholding its field costs about as much as this many sums.
_SUMS_PER_NEURON = 16
# A float32 matrix product beats float64 sums over a list from this density on, once a step has so
# many products that torch's calls do not dominate.
_MIN_MATRIX_DENSITY = 0.2
_MIN_MATRIX_PRODUCTS = 2**18
# From this many probes on, sums of bytes repay listing a dense matrix of 8-bit integers.
_MIN_ROWS_TO_LIST_BYTES = 256

# The dtypes of probes and results that the kernels read and write without a conversion.
_ARRAY_DTYPES = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.uint8: np.uint8,
    torch.int8: np.int8,
    torch.bool: np.uint8,
}
# numba compiles a kernel again for None, so an absent argument is an empty array.
_NO_ORDER = np.zeros(0, np.int64)
_NO_MASK = np.zeros((0, 0), np.uint8)
_NO_DRAWS = np.zeros((0, 0), np.float32)


def cpu_engine(
    layer: SparseWeights | MaskedWeights,
    shape: tuple[int, int],
    levels: Levels,
    neutral: Tensor | None,
    rows: int,
    plain_steps: bool,
) -> Engine | None:
    """The quickest engine for a layer of `shape` (out, in), whose tensors are on the CPU.

    Args:
        layer: Its tensors.
        shape: Its numbers of neurons and of inputs.
        levels: The neurons' levels and thresholds.
        neutral: Where unknown positions start, (in,), if there may be any.
        rows: The number of probes.
        plain_steps: Whether steps are synchronous, and at no temperature.

    Returns:
        None if only the reference defines the result, as when a weight is not finite.

    Raises:
        ValueError: If the tensors do not fit `shape` or one another.
    """
    values = _as_floats(levels.values)
    level_table = np.empty((4, len(values)))
    spacing, levels_are_regular = codes.fill_level_table(
        values, _as_floats(levels.thresholds), level_table
    )
    if not levels_are_regular:
        return None
    if isinstance(layer, SparseWeights):
        offsets, sources, weights = _connection_arrays(layer)
        scale = _as_floats(layer.scale)
        bias = _as_floats(layer.bias)
    else:
        weight, mask, bias = _matrix_arrays(layer, shape)
        offsets = matrices.count_connections(mask)
        connections = int(offsets[-1])
        is_dense = connections >= _MIN_MATRIX_DENSITY * mask.size
        if plain_steps and is_dense and rows * connections > _MIN_MATRIX_PRODUCTS:
            if torch.float64 in (layer.weight.dtype, levels.values.dtype):
                return None
            engine = DenseEngine.if_suitable(weight, mask, bias, levels, level_table, neutral)
            lists_bytes = rows >= _MIN_ROWS_TO_LIST_BYTES and spacing > 0
            if engine is not None and not (lists_bytes and engine.has_byte_weights):
                return engine
        sources = np.empty(connections, np.uint32)
        weights = np.empty(connections, weight.dtype)
        matrices.list_connections(mask.size // 4, weight, mask, offsets, sources, weights)
        scale = np.ones(shape[0], np.float32)

    scale_and_bias = np.empty((2, shape[0]))
    if not lists.fill_scale_and_bias(
        offsets, len(sources), len(weights), scale, bias, scale_and_bias
    ):
        return None
    if weights.itemsize > 1:
        weight_kind = lists.classify_weights(weights)
        if weight_kind == lists.NOT_FINITE:
            return None
        if weight_kind == lists.BYTES:
            weights = weights.astype(np.int8)
    code_format = CodeFormat(level_table, spacing, shape)
    return SparseEngine(offsets, sources, weights, scale_and_bias, code_format, neutral)


def recall_in_one_call(
    layer: SparseWeights, levels: Tensor, thresholds: Tensor, probes: Tensor, max_steps: int
) -> "tuple[CodeFormat, np.ndarray, Settled, Tensor] | None":
    """Synchronous recall of a few `probes` (*, size) on a small 8-bit layer, without an engine.

    Setting up a `SparseEngine` takes longer than such a recall does. This runs the same kernels.

    Returns:
        The states' format, their start and end, and the end as levels in the probes' shape; or None
        if the call is of another kind.
    """
    size = probes.shape[-1]
    count = probes.numel() // size
    connections = layer.weights.numel()
    is_quick = count * (connections + _SUMS_PER_NEURON * size) <= _MAX_SUMS_IN_ONE_CALL
    if connections >= _MIN_CONNECTIONS_TO_SHARE or not (count < _MIN_ROWS_FOR_TILES or is_quick):
        return None
    if layer.weights.dtype is not torch.int8:
        return None
    if not (probes.dtype is levels.dtype is torch.float32):
        return None
    values = as_array(levels)
    rows = as_array(probes)
    out = np.empty_like(rows)
    level_table = np.empty((4, len(values)))
    start = np.empty((count, size), np.uint8)
    end = Settled(np.empty_like(start), np.empty(count, np.int64), np.empty(count, bool))
    spacing = floats.recall_rows(
        *_connection_arrays(layer),
        _as_floats(layer.scale),
        _as_floats(layer.bias),
        values,
        _as_floats(thresholds),
        rows.reshape(count, size),
        max_steps,
        level_table,
        start,
        *end,
        out.reshape(count, size),
    )
    if spacing == 0:
        return None
    return CodeFormat(level_table, spacing, (size, size)), start, end, torch.from_numpy(out)


class CodeFormat:
    """The `StateFormat` of `SparseEngine`: rows of codes, padded with zeros.

    Levels on an integer grid of at most 256 points are coded by their index on that grid, so that
    sums of codes give fields. Any others are coded by their index among the levels.

    Attributes:
        level_table: The levels, as `codes.fill_level_table` lists them.
        spacing: That of the grid, or 0 if there is none.
        code_count: The number of codes, which is that of the grid's points if there is one.
        inputs: The number of positions in a probe.
        neurons: The number of positions in a result.
    """

    def __init__(self, level_table: np.ndarray, spacing: int, shape: tuple[int, int]) -> None:
        self.level_table = level_table
        self.spacing = spacing
        self.code_count = int(level_table.item(codes.CODE, -1)) + 1
        self.neurons, self.inputs = shape
        self.input_width = integers.padded_width(self.inputs)
        self.output_width = integers.padded_width(self.neurons)

    @property
    def values(self) -> Tensor:
        return torch.from_numpy(self.level_table[codes.VALUE])

    def encode(self, rows: Tensor, known: Tensor | None) -> np.ndarray | None:
        states = self.encode_grid_points(rows, known)
        if states is None or self.code_count == self.level_table.shape[1]:
            return states
        # The grid has points that are not levels.
        level_codes = self.level_table[codes.CODE].astype(np.uint8)
        return states if np.isin(states, level_codes, kind="table").all() else None

    def encode_grid_points(self, rows: Tensor, known: Tensor | None) -> np.ndarray | None:
        """The codes of `rows`, or None if a known value is not a point of the grid."""
        if not self.spacing:
            return None
        if rows.dtype not in _ARRAY_DTYPES:
            rows = rows.double()
        values = as_array(rows.view(torch.uint8) if rows.dtype == torch.bool else rows)
        mask = _NO_MASK if known is None else as_array(known).view(np.uint8)
        states = np.empty((len(values), self.input_width), np.uint8)
        off_grid = np.zeros(1, bool)
        codes.encode(values.size, values, mask, self.level_table, self.spacing, states, off_grid)
        return None if off_grid[0] else states

    def from_indices(self, indices: Tensor) -> np.ndarray:
        dtype = np.uint8 if self.level_table.shape[1] <= 256 else np.uint16
        states = np.zeros((len(indices), self.input_width), dtype)
        states[:, : self.inputs] = self.level_table[codes.CODE].astype(dtype)[indices.numpy()]
        return states

    def free_mask(self, known: Tensor) -> np.ndarray:
        mask = np.zeros((len(known), self.input_width), np.uint8)
        # False - 1 wraps round to 255, so the mask can select whole bytes.
        np.subtract(known.numpy().view(np.uint8), 1, out=mask[:, : self.inputs])
        return mask

    def compare(self, following: np.ndarray, state: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        return codes.compare(following, state, earlier)

    def decode(
        self, states: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...] | None = None
    ) -> Tensor:
        if shape is None:
            shape = len(states), self.neurons
        if not self.spacing:
            indices = states[:, : self.neurons].astype(np.int64).reshape(shape)
            return self.values.to(dtype)[torch.from_numpy(indices)]
        rows = np.empty((len(states), self.neurons), _ARRAY_DTYPES.get(dtype, np.float32))
        codes.decode(rows.size, states, self.level_table, self.spacing, rows)
        if dtype is torch.bool:
            rows = rows.view(bool)
        # NumPy reshapes in a fraction of torch's time.
        decoded = torch.from_numpy(rows.reshape(shape))
        return decoded if decoded.dtype == dtype else decoded.to(dtype)


class SparseEngine(Engine):
    """Runs lists of connections, whose offsets are checked. It checks their sources itself.

    Each step takes the cheapest exact arithmetic: counting bits, integer sums of bytes, or sums in
    float64.

    Args:
        offsets: Neuron i owns the connections offsets[i] to offsets[i + 1].
        sources: The input that each connection reads.
        weights: Its weight; int8 if every weight fits that.
        scale_and_bias: Each neuron's scale and bias, (2, out).
        code_format: The codes of the levels.
        neutral: Where unknown positions start, (in,).
    """

    format: CodeFormat

    def __init__(
        self,
        offsets: np.ndarray,
        sources: np.ndarray,
        weights: np.ndarray,
        scale_and_bias: np.ndarray,
        code_format: CodeFormat,
        neutral: Tensor | None,
    ) -> None:
        self.format = code_format
        self._offsets = offsets
        self._sources = sources
        self._weights = weights
        self._scale_and_bias = scale_and_bias
        self._neutral = neutral
        self._sources_are_checked = False
        self._sums_are_integers = weights.itemsize == 1 and code_format.spacing > 0

    def step(
        self,
        states: np.ndarray,
        free: np.ndarray | None = None,
        order: np.ndarray | None = None,
        noise: ThermalNoise | None = None,
    ) -> np.ndarray:
        rows = len(states)
        if rows >= _MIN_ROWS_FOR_TILES:
            self._check_sources()
            if noise is None and self._integer_thresholds is not None:
                return self._integer_step(states, free, order, self._integer_thresholds)
        if order is None:
            out = np.zeros((rows, self.format.output_width), states.dtype)
        else:
            out = states.copy()
        work = rows * len(self._sources)
        arguments = (
            states,
            _NO_MASK if free is None else free,
            _NO_ORDER if order is None else order,
            0.0 if noise is None else noise.inverse_temperature,
            _NO_DRAWS if noise is None else noise.draws.numpy(),
            out,
        )
        if rows >= _MIN_ROWS_FOR_TILES:
            floats.update_tiles(work, *self._network(np.float64), *arguments)
        else:
            network = self._network(self._row_dtype())
            floats.update_rows(work, *network, *arguments, self.format.inputs)
        return out

    def settle(
        self, start: np.ndarray, max_steps: int, free: np.ndarray | None, order: np.ndarray | None
    ) -> Settled:
        if len(start) >= _MIN_ROWS_FOR_TILES or len(self._sources) >= _MIN_CONNECTIONS_TO_SHARE:
            return super().settle(start, max_steps, free, order)
        rows = len(start)
        end = Settled(np.empty_like(start), np.empty(rows, np.int64), np.empty(rows, bool))
        floats.settle_rows(
            *self._network(self._row_dtype()),
            start,
            _NO_MASK if free is None else free,
            _NO_ORDER if order is None else order,
            max_steps,
            *end,
        )
        return end

    def complete(self, states: np.ndarray, free: np.ndarray) -> np.ndarray:
        if self._neutral is None or self._neutral.shape != (self.format.inputs,):
            raise ValueError("the layer's centre does not fit its size")
        self._check_sources()
        level_table = self.format.level_table
        levels = Levels(
            *map(torch.from_numpy, (level_table[codes.VALUE], level_table[codes.THRESHOLD, :-1]))
        )
        norms, largest_sum = lists.weight_norms(self._offsets, self._weights, self._scale_and_bias)
        schedule = AnnealingSchedule.of(levels, torch.from_numpy(norms))
        grid = schedule.grid
        start = np.rint(as_array(self._neutral.double()) / grid) * grid

        # Soft states are multiples of the grid, so float32 sums them exactly below 2²⁴ of those.
        largest_state = max(np.abs(start).max(), np.abs(level_table[codes.VALUE]).max()) / grid
        fits_float32 = grid <= 1 and largest_state * max(largest_sum, 1) < 2**24
        dtype = np.float32 if self._sums_are_integers and fits_float32 else np.float64
        offsets, sources, weights, *neurons = self._network(np.float64)
        out = states.copy()
        floats.complete(
            len(states) * len(self._sources),
            offsets,
            sources,
            weights.astype(dtype, copy=False),
            *neurons,
            start.astype(dtype),
            schedule.slopes.numpy(),
            np.array(schedule.gains),
            grid,
            free,
            out,
        )
        return out

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        states = self.format.encode_grid_points(rows, None)
        return None if states is None else self.format.decode(self.step(states), dtype)

    def _check_sources(self) -> None:
        if not self._sources_are_checked:
            # The loop is vectorised, so each of its operations covers several sources.
            lists.check_all_sources(len(self._sources) // 8, self._sources, self.format.inputs)
            self._sources_are_checked = True

    def _network(self, dtype: type) -> tuple[np.ndarray, ...]:
        """The first arguments of the kernels in `floats`, with the codes' values in `dtype`."""
        level_table = self.format.level_table
        values: np.ndarray = np.empty(self.format.code_count, dtype)
        codes.fill_code_values(level_table, self.format.spacing, values)
        return (
            self._offsets,
            self._sources,
            self._weights,
            self._scale_and_bias,
            level_table,
            values,
        )

    def _row_dtype(self) -> type:
        """int16 if that holds the levels and lets `floats` sum a single row in integers."""
        level_table = self.format.level_table
        largest = max(-level_table.item(codes.VALUE, 0), level_table.item(codes.VALUE, -1))
        return np.int16 if self._sums_are_integers and largest < 2**15 else np.float64

    def _integer_step(
        self,
        states: np.ndarray,
        free: np.ndarray | None,
        order: np.ndarray | None,
        integer_thresholds: np.ndarray,
    ) -> np.ndarray:
        rows = len(states)
        work = rows * len(self._sources)
        level_codes = self.format.level_table[codes.CODE].astype(np.uint8)
        code_steps = level_codes[1:] - level_codes[:-1]
        network = self._offsets, self._sources, self._weights, integer_thresholds, code_steps
        if order is not None:
            out = _padded_to_blocks(states)
            if out is states:
                out = states.copy()
            mask = _NO_MASK if free is None else _padded_to_blocks(free)
            integers.sweep(work, *network, order, mask, out)
            return out[:rows]
        if rows >= _MIN_ROWS_FOR_BITS and self._counting_plan is not None:
            out = np.empty((rows, self.format.output_width), np.uint8)
            counts.step(work, self._offsets, *self._counting_plan, states, out)
        else:
            padded = _padded_to_blocks(states)
            out = np.empty((len(padded), self.format.output_width), np.uint8)
            integers.step(work, *network, padded, out)
            out = out[:rows]
        if free is None:
            return out
        # `out` where the mask is 255, and `states` where it is 0.
        return states ^ ((states ^ out) & free)

    @cached_property
    def _integer_thresholds(self) -> np.ndarray | None:
        """The thresholds on sums of weight × code, in a dtype that holds any such sum."""
        if not self._sums_are_integers:
            return None
        level_table = self.format.level_table
        integer_thresholds = np.empty((self.format.neurons, level_table.shape[1] - 1), np.int32)
        bounds = np.empty(self.format.neurons, np.int64)
        work = len(self._weights) + integer_thresholds.size
        integers.find_integer_thresholds(
            work,
            self._offsets,
            self._weights,
            self._scale_and_bias,
            level_table,
            self.format.spacing,
            integer_thresholds,
            bounds,
        )
        largest_sum = bounds.max()
        if largest_sum < 2**15:
            return integer_thresholds.astype(np.int16)
        return integer_thresholds if largest_sum < 2**31 else None

    @cached_property
    def _counting_plan(self) -> tuple[np.ndarray, np.ndarray] | None:
        """What `counts.step` needs, if there are two levels and every weight is -1, 0 or 1."""
        if self.format.level_table.shape[1] != 2 or not counts.are_signs(self._weights):
            return None
        if np.diff(self._offsets).max() > counts.MAX_FAN_IN:
            return None
        neurons, width = self.format.neurons, self.format.input_width
        index_dtype = np.uint16 if 2 * width < 2**16 else np.uint32
        tile_rows = np.empty(len(self._sources) + BLOCK * neurons, index_dtype)
        initial_counts = np.empty(neurons, np.int64)
        counts.plan(
            len(self._sources),
            self._offsets,
            self._sources,
            self._weights,
            self._integer_thresholds,
            width,
            tile_rows,
            initial_counts,
        )
        return tile_rows, initial_counts


class Float32Format(StateFormat):
    """The `StateFormat` of `DenseEngine`: float32 levels, which it compares by their bits."""

    def __init__(self, values: Tensor) -> None:
        # Adding zero, here and below, makes a copy in which -0.0 has the bits of 0.0.
        super().__init__(values.float() + 0.0)

    def encode(self, rows: Tensor, known: Tensor | None) -> Tensor | None:
        if len(self.values) > 2 or known is not None or rows.dtype != torch.float32:
            return None
        low, high = self.values.tolist()
        if (rows - low).mul_(rows - high).count_nonzero():
            return None
        return rows + 0.0

    def compare(self, following: Tensor, state: Tensor, earlier: Tensor) -> np.ndarray:
        bits = [as_array(rows).view(np.int32) for rows in (following, state, earlier)]
        return codes.compare(*bits)


class DenseEngine(TorchEngine):
    """Steps of a float32 matrix, in float32 wherever that is provably right.

    `matrices.threshold_fields` sums a field again in float64 if rounding could have moved it across
    a threshold. Soft sweeps, and steps in an order or at a temperature, are those of `TorchEngine`.

    Args:
        weight: Finite, (out, in), and zero where a connection is pruned.
        bias: (out,).
        statistics: What `matrices.measure_rows` says of `weight`.
        levels: The neurons' levels, which float32 holds, and their thresholds.
        level_table: The same, as `codes.fill_level_table` lists them.
        neutral: Where unknown positions start, (in,).
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        statistics: np.ndarray,
        levels: Levels,
        level_table: np.ndarray,
        neutral: Tensor | None,
    ) -> None:
        wide_weight = cache(weight.double)

        def field(states: Tensor, neurons: slice) -> Tensor:
            return torch.addmm(bias[neurons].double(), states.double(), wide_weight()[neurons].T)

        if neutral is None:
            neutral = bias.new_zeros(())
        super().__init__(field, levels, neutral, lambda: wide_weight().norm(dim=1))
        self.format = Float32Format(levels.values)
        self._weight = weight
        self._bias = bias
        self._statistics = statistics
        self._level_table = level_table

    @classmethod
    def if_suitable(
        cls,
        weight: np.ndarray,
        mask: np.ndarray,
        bias: np.ndarray,
        levels: Levels,
        level_table: np.ndarray,
        neutral: Tensor | None,
    ) -> "DenseEngine | None":
        """The engine, unless torch's float32 products drop bits or a weight is not finite."""
        if not float32_is_ieee(torch.device("cpu")) or bias.dtype != np.float32:
            return None
        statistics = matrices.measure_rows(weight, mask)
        if statistics[matrices.PRUNED_NONZERO].any():
            weight = np.where(mask, weight, np.float32(0))
            statistics = matrices.measure_rows(weight, mask)
        if not (np.isfinite(statistics).all() and np.isfinite(bias).all()):
            return None
        tensors = torch.from_numpy(weight), torch.from_numpy(bias)
        return cls(*tensors, statistics, levels, level_table, neutral)

    @property
    def has_byte_weights(self) -> bool:
        """Whether every weight is an integer that int8 holds."""
        return not self._statistics[matrices.NOT_BYTES].any()

    def step(
        self,
        states: Tensor,
        free: Tensor | None = None,
        order: np.ndarray | None = None,
        noise: ThermalNoise | None = None,
    ) -> Tensor:
        if order is not None or noise is not None:
            return super().step(states, free, order, noise).float()
        output = self._float32_step(states)
        return output if free is None else torch.where(free, output, states)

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        if not rows.is_floating_point() or rows.dtype == torch.float64:
            return None
        return self._float32_step(rows.detach().float()).to(dtype)

    def _float32_step(self, states: Tensor) -> Tensor:
        # Autocast leaves alone a product that is given its `out`.
        fields = states.new_empty(len(states), len(self._weight))
        torch.addmm(self._bias, states, self._weight.T, out=fields)
        matrices.threshold_fields(
            fields.numel(),
            self._weight.numpy(),
            self._bias.numpy(),
            self._statistics,
            self._level_table,
            as_array(states),
            fields.numpy(),
        )
        return fields


def _as_floats(tensor: Tensor) -> np.ndarray:
    """`tensor` as float32 or float64. It is copied only if it has another dtype or has gaps."""
    if tensor.dtype is torch.float32 or tensor.dtype is torch.float64:
        return as_array(tensor)
    return as_array(tensor.float() if tensor.is_floating_point() else tensor.double())


def _connection_arrays(layer: SparseWeights) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The offsets, sources and weights. As unsigned, a negative source is out of range too."""
    offsets, sources, weights, _, _ = layer
    sources = widened_sources(sources)
    if offsets.dtype is not torch.int64 or sources.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"offsets must be int64 and sources int32, got {offsets.dtype} and {sources.dtype}"
        )
    if sources.dtype is torch.int64:
        sources = sources.clamp(-1, 2**31 - 1).int()
    weight_array = as_array(weights) if weights.dtype is torch.int8 else _as_floats(weights)
    return as_array(offsets), as_array(sources).view(np.uint32), weight_array


def _matrix_arrays(
    layer: MaskedWeights, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weight, the mask as bytes, and the bias."""
    weight, mask, bias = layer
    if weight.shape != shape or mask.shape != shape or mask.dtype is not torch.bool:
        raise ValueError(f"the weight and its boolean mask must have shape {shape}")
    if bias is not None and bias.shape != shape[:1]:
        raise ValueError(f"the bias must have shape {shape[:1]}, got {tuple(bias.shape)}")
    bias_array = np.zeros(shape[0], np.float32) if bias is None else _as_floats(bias)
    return _as_floats(weight), as_array(mask).view(np.uint8), bias_array


def _padded_to_blocks(rows: np.ndarray) -> np.ndarray:
    """`rows`, with rows of zeros after them up to a multiple of `BLOCK`."""
    missing = -len(rows) % BLOCK
    if missing == 0:
        return rows
    return np.concatenate([rows, np.zeros((missing, rows.shape[1]), rows.dtype)])
