"""Steps by counting bits, for two levels and weights of -1, 0 and 1.

A row of a tile holds one input's bit for each of 256 probes. The next row holds their inverses, so
a connection only picks one of the two, and a neuron counts the ones in the rows that it picked.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hamtorch.sparse.kernels.threads import (
    aligned_bytes,
    jit,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.vectors import BLOCK, INT64, Emitter, transpose_block

# One AVX2 register of bits.
_LANES = 256
# A counter has a register for each binary digit and one for its overflow. That leaves four of
# AVX2's sixteen for the adders.
_DIGITS = 11
MAX_FAN_IN = 2**_DIGITS - 1

_ROW_BYTES = _LANES // 8
_ROW_WORDS = _ROW_BYTES // 8
_LOW_BITS = np.uint64(0x0101010101010101)


@jit
def are_signs(weights: np.ndarray) -> bool:
    """Whether each of the int8 `weights` is -1, 0 or 1."""
    # Chunks let the inner loop be vectorised, and most other weights be turned down at once.
    chunk = 4096
    for start in range(0, len(weights), chunk):
        largest = np.uint8(0)
        for k in range(np.uint64(start), np.uint64(min(start + chunk, len(weights)))):
            largest = max(largest, np.uint8(weights[k] + 1))
        if largest > 2:
            return False
    return True


@parallel_kernel
def plan(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    integer_thresholds: np.ndarray,
    width: int,
    tile_rows: np.ndarray,
    initial_counts: np.ndarray,
) -> None:
    """Fill in the row of the tile that each connection counts, and where each counter starts.

    Neuron i's `tile_rows` start at offsets[i] + i × `BLOCK`. They are padded with the tile's last
    row, which is zero. A counter starts so that it overflows if its sum exceeds the threshold.
    """
    zero_row = np.uint32(2 * width)
    for neuron in range(*thread_range(len(integer_thresholds), part, parts)):
        start, stop = np.uint64(offsets[neuron]), np.uint64(offsets[neuron + 1])
        shift = np.uint64(neuron * BLOCK)
        negatives = np.int32(0)
        for k in range(start, stop):
            is_negative = np.uint32(weights[k] < 0)
            row = np.uint32(np.uint32(2) * sources[k] + is_negative)
            tile_rows[k + shift] = row if weights[k] != 0 else zero_row
            negatives = np.int32(negatives + np.int32(is_negative))
        for k in range(np.uint64(BLOCK)):
            tile_rows[stop + shift + k] = zero_row
        needed = min(max(integer_thresholds[neuron, 0] + 1 + negatives, 0), 2**_DIGITS)
        initial_counts[neuron] = 2**_DIGITS - needed


@intrinsic
def _count_neuron(
    _: Any, tile: Any, tile_rows: Any, start: Any, blocks: Any, initial: Any, out: Any, neuron: Any
) -> Any:
    """out[neuron] = for each probe, whether `initial` plus the ones in its rows overflows.

    The rows are tile[tile_rows[k]], for so many `blocks` of k from `start` on.
    """
    row_type = ir.VectorType(INT64, _ROW_WORDS)

    def emit(*site: Any) -> None:
        code = Emitter(*site)
        builder = code.builder
        tile, tile_rows, start, blocks, initial, out, neuron = code.arguments

        def add_block(digits: list[Any], block: Any) -> list[Any]:
            first = builder.add(start, builder.mul(block, INT64(BLOCK)))
            # Loading each row only as the adders ask for it keeps few of them in registers.
            rows = (
                code.tile_row(tile, tile_rows, builder.add(first, INT64(k)), row_type)
                for k in range(BLOCK)
            )
            return code.count_into(digits, rows, BLOCK.bit_length() - 1)

        digits = []
        for digit in range(_DIGITS + 1):
            in_every_bit = builder.ashr(builder.shl(initial, INT64(63 - digit)), INT64(63))
            digits.append(code.splat(in_every_bit, _ROW_WORDS))
        overflow = code.fold(INT64(0), blocks, digits, add_block)[-1]
        code.store(overflow, code.row_at(out, neuron, row_type))

    return types.void(tile, tile_rows, start, blocks, initial, out, neuron), emit


@jit
def _pack_tile(words: np.ndarray, packed: np.ndarray, tile: np.ndarray) -> None:
    """Fill `tile` from rows of codes, read as `words` of eight. `packed` is scratch space."""
    packed[:] = 0
    for row in range(min(_LANES, len(words))):
        row_words = words[row]
        eight_rows = packed[row // 8]
        shift = np.uint64(row % 8)
        for j in range(len(row_words)):
            eight_rows[j] |= row_words[j] << shift
    packed_bytes = packed.view(np.uint8)
    width = 8 * words.shape[1]
    for j in range(0, width, BLOCK):
        for byte in range(0, _ROW_BYTES, BLOCK):
            out_start = 2 * j * _ROW_BYTES + byte
            transpose_block(packed_bytes, byte * width + j, width, tile, out_start, 2 * _ROW_BYTES)
    tile_words = tile.view(np.uint64)
    for j in range(np.uint64(width)):
        for word in range(np.uint64(_ROW_WORDS)):
            index = np.uint64(2 * _ROW_WORDS) * j + word
            tile_words[index + np.uint64(_ROW_WORDS)] = ~tile_words[index]


@parallel_kernel
def step(
    part: int,
    parts: int,
    offsets: np.ndarray,
    tile_rows: np.ndarray,
    initial_counts: np.ndarray,
    codes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Update every neuron at once, by its `plan`."""
    tiles = (len(codes) + _LANES - 1) // _LANES
    neurons = len(initial_counts)
    width = codes.shape[1]
    out_width = out.shape[1]
    tile = aligned_bytes((2 * width + 1) * _ROW_BYTES)
    tile[2 * width * _ROW_BYTES :] = 0
    outputs = aligned_bytes(out_width * _ROW_BYTES)
    outputs[neurons * _ROW_BYTES :] = 0
    packed_inputs = np.empty((_ROW_BYTES, width // 8), np.uint64)
    packed_outputs = np.empty((_ROW_BYTES, out_width), np.uint8)
    tile_words, output_words = tile.view(np.uint64), outputs.view(np.uint64)
    packed_words, out_words = packed_outputs.view(np.uint64), out.view(np.uint64)
    for number in range(tiles):
        first_block, last_block = tile_range(tiles, out_width // BLOCK, part, parts, number)
        if first_block >= last_block:
            continue
        first, last = first_block * BLOCK, last_block * BLOCK
        top = number * _LANES
        _pack_tile(codes[top:].view(np.uint64), packed_inputs, tile)
        for neuron in range(first, min(last, neurons)):
            start = offsets[neuron] + neuron * BLOCK
            blocks = (offsets[neuron + 1] - offsets[neuron] + BLOCK - 1) // BLOCK
            initial = initial_counts[neuron]
            _count_neuron(tile_words, tile_rows, start, blocks, initial, output_words, neuron)
        for j in range(first, last, BLOCK):
            for byte in range(0, _ROW_BYTES, BLOCK):
                start, out_start = j * _ROW_BYTES + byte, byte * out_width + j
                transpose_block(outputs, start, _ROW_BYTES, packed_outputs, out_start, out_width)
        for row in range(min(_LANES, len(codes) - top)):
            eight_rows = packed_words[row // 8, first // 8 : last // 8]
            row_words = out_words[top + row, first // 8 : last // 8]
            shift = np.uint64(row % 8)
            for j in range(len(eight_rows)):
                row_words[j] = (eight_rows[j] >> shift) & _LOW_BITS
