"""The loop of `sparse.winners`: a sparse layer's lowest fields, chosen while they are in cache."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from hamtorch.sparse.kernels import TILE_BYTES
from hamtorch.sparse.kernels.best import NO_GROUPS, insert_sorted, merge_parts, new_lists, own_lists
from hamtorch.sparse.kernels.threads import parallel_kernel, tile_range
from hamtorch.sparse.kernels.tiles import (
    check_connections,
    count_passes,
    load_tile,
    new_tile,
    sum_neurons,
)
from hamtorch.sparse.kernels.vectors import INT64, Emitter

# Neurons whose fields are held together. They leave the first-level cache to the inputs.
_GROUP = 16


def lowest_fields(rows: np.ndarray, top: int, *layer: np.ndarray) -> np.ndarray:
    """The `top` neurons of lowest field for each of `rows`. `layer` is as for `tiles.linear`."""
    fields, neurons = new_lists(len(rows), top, rows.dtype.type)
    _offsets, sources, *_ = layer
    _lowest_fields(len(rows) * len(sources), rows, *layer, fields, neurons)
    merge_parts(fields, neurons, NO_GROUPS)
    return neurons[0]


@intrinsic
def _lanes_below(_: Any, tile: Any, row: Any, bounds: Any) -> Any:
    """A word whose bit i says whether tile[row, i] < bounds[i]."""

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        data, number, limits = code.arguments
        lanes = 8 * TILE_BYTES // tile.dtype.bitwidth
        row_type = ir.VectorType(data.type.pointee, lanes)
        fields = code.load(code.row_at(data, number, row_type))
        flags = code.builder.fcmp_ordered(
            "<", fields, code.load(code.vector_at(limits, INT64(0), row_type))
        )
        return code.builder.zext(code.builder.bitcast(flags, ir.IntType(lanes)), INT64)

    return types.uint64(tile, row, bounds), emit


@parallel_kernel
def _lowest_fields(
    part: int,
    parts: int,
    rows: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    all_fields: np.ndarray,
    all_neurons: np.ndarray,
) -> None:
    batch, size = rows.shape
    count = len(scale)
    check_connections(offsets, sources, size, 0, count)
    best_fields, best_neurons = own_lists(all_fields, all_neurons, part, parts)
    lanes = TILE_BYTES // rows.itemsize
    tiles, groups = -(-batch // lanes), -(-count // _GROUP)
    inputs, sums = new_tile(rows, size, lanes), new_tile(rows, _GROUP, lanes)
    bounds = new_tile(rows, 1, lanes)[0]
    connections = offsets, sources, weights
    passes = count_passes(offsets, inputs.nbytes)
    for tile in range(tiles):
        first_group, last_group = tile_range(tiles, groups, part, parts, tile)
        if first_group < last_group:
            load_tile(rows, tile * lanes, 0, size, inputs)
            # No field gets into a lane past the last row.
            bounds[:] = -np.inf
            bounds[: batch - tile * lanes] = np.inf
        for group in range(first_group, last_group):
            first = group * _GROUP
            last = min(first + _GROUP, count)
            sum_neurons(inputs, connections, scale, bias, first, last, passes, sums, 0, 1)
            for member in range(last - first):
                below = _lanes_below(sums, member, bounds)
                while below:
                    lane = np.int64(trailing_zeros(below))
                    row, field = tile * lanes + lane, sums[member, lane]
                    bounds[lane] = insert_sorted(
                        best_fields, best_neurons, row, field, first + member
                    )
                    below &= below - np.uint64(1)
