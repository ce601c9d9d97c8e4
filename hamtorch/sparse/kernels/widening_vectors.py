"""Sums over rows of bytes, in LLVM's portable vector types.

The shapes of these expressions are ones that LLVM turns into x86's `psadbw` and `pmaddwd`.

Rows have at least `WIDTH` bytes, and are read that many at a time. The last read ends at the row's
end, and so overlaps the one before. A mask from `padded_masks` leaves the overlap out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hamtorch.sparse.kernels.threads import jit
from hamtorch.sparse.kernels.vectors import INT8, INT32, INT64, Emitter

# One AVX2 register. With wider vectors, its 16 registers would not hold the sums.
WIDTH = 32
# `compare_group` takes this many patterns at once, and so reads the probe once for them all.
GROUP = 4
# This many products of bytes cannot overflow 32 bits.
_MAX_TERMS = 2**15

_BYTES = ir.VectorType(INT8, WIDTH)
_PAIRS = ir.VectorType(ir.IntType(16), WIDTH // 2)
_WIDE_BYTES = ir.VectorType(INT32, WIDTH)
_PRODUCTS = ir.VectorType(INT32, WIDTH // 4)


@jit
def padded_masks(masks: np.ndarray) -> np.ndarray:
    """Boolean `masks` (rows, size) as bytes of 0 or 255, in the order in which rows are read."""
    rows, size = masks.shape
    padded = np.zeros((rows, -(-size // WIDTH) * WIDTH), np.uint8)
    tail = size % WIDTH
    for row in range(rows):
        for j in range(size - tail):
            padded[row, j] = 255 * masks[row, j]
        for j in range(1, tail + 1):
            padded[row, -j] = 255 * masks[row, -j]
    return padded


class _RowEmitter(Emitter):
    def __init__(self, *site: Any) -> None:
        super().__init__(*site)
        # LLVM cannot see through this. If it knew that products fit in 16 bits, it would multiply
        # them in those and then widen them, which takes twice as long.
        identity = ir.FunctionType(INT32, [INT32])
        zero = self.builder.asm(identity, "", "=r,0", [INT32(0)], side_effect=False)
        self.hidden_zero = self.splat(self.builder.trunc(zero, _PAIRS.element), _PAIRS.count)

    def read(self, array: Any, start: Any) -> Any:
        return self.load(self.vector_at(array, start, _BYTES))

    def last_read(self, start: Any, size: Any) -> Any:
        """`start`, moved back if a read from there would pass `size`."""
        return self.minimum(start, self.builder.sub(size, INT64(WIDTH)))

    def gaps(self, first: Any, second: Any) -> Any:
        builder = self.builder
        gaps = builder.sub(builder.zext(first, _WIDE_BYTES), builder.zext(second, _WIDE_BYTES))
        return self.call(f"llvm.abs.v{WIDTH}i32", _WIDE_BYTES, gaps, ir.IntType(1)(0))

    def products(self, first: Any, second: Any) -> Any:
        """Vectors whose sum is the dot product. Even and odd bytes go apart, as 16-bit numbers."""
        builder = self.builder
        sums = []
        for pick, operand in ((builder.and_, 255), (builder.lshr, 8)):
            left, right = (
                pick(builder.bitcast(row, _PAIRS), _PAIRS([operand] * _PAIRS.count))
                for row in (first, second)
            )
            sums.append(self.dot_pairs(builder.add(left, self.hidden_zero), right))
        return builder.add(*sums)

    def sum_terms(self, size: Any, term_types: list[Any], terms: Callable) -> Any:
        """Emit the tuple of the totals of `terms(start in the rows, start in a mask)`."""
        builder = self.builder

        def add_terms(sums: list[Any], read: Any) -> list[Any]:
            start = builder.mul(read, INT64(WIDTH))
            addends = terms(self.last_read(start, size), start)
            return [builder.add(*pair) for pair in zip(sums, addends, strict=True)]

        reads = builder.udiv(builder.add(size, INT64(WIDTH - 1)), INT64(WIDTH))
        step = INT64(_MAX_TERMS // WIDTH)
        totals = [cgutils.alloca_once_value(builder, INT64(0)) for _ in term_types]
        with cgutils.for_range_slice(builder, INT64(0), reads, step) as (first, _):
            last = self.minimum(builder.add(first, step), reads)
            sums = self.fold(first, last, [kind(None) for kind in term_types], add_terms)
            for total, lanes in zip(totals, sums, strict=True):
                block = self.call(f"llvm.vector.reduce.add.v{lanes.type.count}i32", INT32, lanes)
                builder.store(builder.add(builder.load(total), builder.zext(block, INT64)), total)
        values = [builder.load(total) for total in totals]
        return self.context.make_tuple(builder, self.signature.return_type, values)


@intrinsic
def compare_rows(_: Any, first: Any, second: Any, mask: Any, size: Any) -> Any:
    """Within `mask`: Σ |first - second|, Σ first × second, Σ second and Σ second²."""

    def emit(*site: Any) -> Any:
        code = _RowEmitter(*site)
        first, second, mask, size = code.arguments

        def terms(start: Any, mask_start: Any) -> list[Any]:
            keep = code.read(mask, mask_start)
            left = code.builder.and_(code.read(first, start), keep)
            right = code.builder.and_(code.read(second, start), keep)
            return [
                code.gaps(left, right),
                code.products(left, right),
                code.gaps(right, code.builder.bitcast(code.hidden_zero, _BYTES)),
                code.products(right, right),
            ]

        return code.sum_terms(size, [_WIDE_BYTES, _PRODUCTS] * 2, terms)

    return types.UniTuple(types.int64, 4)(first, second, mask, size), emit


@intrinsic
def compare_group(
    _: Any, probe: Any, mask: Any, everywhere: Any, patterns: Any, first: Any, last: Any, size: Any
) -> Any:
    """For `GROUP` patterns from `first` on, in turn: Σ |gap| within `mask`, and the dot product.

    The pattern `last` stands in for any past it. `everywhere` is the mask of all positions.
    """

    def emit(*site: Any) -> Any:
        code = _RowEmitter(*site)
        builder = code.builder
        probe, mask, everywhere, patterns, first, last, size = code.arguments
        indices = [code.minimum(builder.add(first, INT64(k)), last) for k in range(GROUP)]
        rows = [builder.gep(patterns, [builder.mul(index, size)]) for index in indices]

        def terms(start: Any, mask_start: Any) -> list[Any]:
            keep = code.read(mask, mask_start)
            values = builder.and_(code.read(probe, start), code.read(everywhere, mask_start))
            addends = []
            for row in rows:
                pattern = code.read(row, start)
                addends.append(code.gaps(builder.and_(values, keep), builder.and_(pattern, keep)))
                addends.append(code.products(values, pattern))
            return addends

        return code.sum_terms(size, [_WIDE_BYTES, _PRODUCTS] * GROUP, terms)

    result = types.UniTuple(types.int64, 2 * GROUP)
    return result(probe, mask, everywhere, patterns, first, last, size), emit


@intrinsic
def read_bits(_: Any, row: Any, mask: Any, start: Any, size: Any) -> Any:
    """One bit for each of `WIDTH` positions from `start`: whether it is in `mask`, and not 0."""

    def emit(*site: Any) -> Any:
        code = _RowEmitter(*site)
        builder = code.builder
        row, mask, start, size = code.arguments
        values = builder.and_(code.read(row, code.last_read(start, size)), code.read(mask, start))
        return builder.bitcast(builder.icmp_unsigned("!=", values, _BYTES(None)), INT32)

    return types.uint32(row, mask, start, size), emit
