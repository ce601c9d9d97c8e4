"""One hidden neuron's scores for a tile of probes, in LLVM's portable vector types."""

from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hamtorch.sparse.kernels.vectors import BYTE_LANES, INT8, INT32, INT64, Emitter

_BYTES = ir.VectorType(INT8, BYTE_LANES)
_SUMS = ir.VectorType(INT32, BYTE_LANES)
_SCORES = ir.VectorType(ir.FloatType(), BYTE_LANES)
_PAIRS = ir.VectorType(ir.IntType(16), BYTE_LANES // 2)
_EIGHTS = _PAIRS([8] * _PAIRS.count)
# This many bytes cannot overflow 16 bits.
_MAX_TERMS = 256
# This many capped costs cannot overflow a byte.
_GROUP = 3
# Flipping this makes a byte signed and keeps its order, so that a gap takes fewer instructions.
SIGN_BIT = 128
# The bits of a two-level score. A neuron with more inputs than they can count is scored in bytes.
SCORE_BITS = 9
# This many suit most neurons, and fit in AVX2's registers, which saves a third of the time.
SMALL_SCORE_BITS = 6


def _sum_bytes(code: Emitter, start: Any, stop: Any, terms: Any, count: int) -> list[Any]:
    """Emit `count` sums over k from `start` to `stop`, of the byte vectors in `terms(k)`.

    Widening each term would be slow. So a few are added as bytes. Then two neighbouring bytes are
    summed as one 16-bit number, and the upper one also alone, from which the lower
    one's sum follows.
    """
    builder = code.builder

    def add_terms(sums: list[Any], first: Any, group: int) -> list[Any]:
        addends = []
        for parts in zip(*(terms(builder.add(first, INT64(k))) for k in range(group)), strict=True):
            pairs = builder.bitcast(reduce(builder.add, parts), _PAIRS)
            addends += [pairs, builder.lshr(pairs, _EIGHTS)]
        return [builder.add(total, addend) for total, addend in zip(sums, addends, strict=True)]

    interleaved = [lane + side for lane in range(_PAIRS.count) for side in (0, _PAIRS.count)]
    totals = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(count)]
    with cgutils.for_range_slice(builder, start, stop, INT64(_MAX_TERMS)) as (block_start, _):
        block_stop = code.minimum(builder.add(block_start, INT64(_MAX_TERMS)), stop)
        groups = builder.udiv(builder.sub(block_stop, block_start), INT64(_GROUP))

        def group_start(group: Any) -> Any:
            return builder.add(block_start, builder.mul(group, INT64(_GROUP)))

        sums = [_PAIRS(None)] * (2 * count)
        sums = code.fold(
            INT64(0), groups, sums, lambda sums, group: add_terms(sums, group_start(group), _GROUP)
        )
        sums = code.fold(group_start(groups), block_stop, sums, partial(add_terms, group=1))
        for total, both, upper in zip(totals, sums[::2], sums[1::2], strict=True):
            lower = builder.sub(both, builder.shl(upper, _EIGHTS))
            block_sums = builder.zext(code.shuffle(lower, upper, interleaved), _SUMS)
            builder.store(builder.add(builder.load(total), block_sums), total)
    return [builder.load(total) for total in totals]


def _scoring_intrinsic(masked: bool) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = Emitter(context, builder, signature, arguments)
        tile, cap_tile, sources, expected, start, stop, cap, to_beat, out = code.arguments
        uniform_caps = code.splat(builder.trunc(cap, _BYTES.element), BYTE_LANES)

        def terms(connection: Any) -> list[Any]:
            inputs = code.tile_row(tile, sources, connection, _BYTES)
            wanted = code.splat(code.item(expected, connection), BYTE_LANES)
            # A gap saturates at 127, which is past any cap.
            gaps = code.call(f"llvm.ssub.sat.v{BYTE_LANES}i8", _BYTES, inputs, wanted)
            gaps = code.call(f"llvm.abs.v{BYTE_LANES}i8", _BYTES, gaps, ir.IntType(1)(0))
            if not masked:
                return [code.minimum(gaps, uniform_caps)]
            caps = code.tile_row(cap_tile, sources, connection, _BYTES)
            return [code.minimum(gaps, caps), caps]

        sums = _sum_bytes(code, start, stop, terms, 2 if masked else 1)
        scores = builder.sitofp(sums[0], _SCORES)
        if masked:
            one_cap = code.splat(builder.sitofp(cap, _SCORES.element), BYTE_LANES)
            numerators = builder.fadd(builder.fadd(scores, scores), one_cap)
            denominators = builder.fadd(builder.sitofp(sums[1], _SCORES), one_cap)
            scores = builder.fdiv(numerators, denominators)
        code.store(scores, code.vector_at(out, INT64(0), _SCORES))
        bounds = code.load(code.vector_at(to_beat, INT64(0), _SCORES))
        return builder.bitcast(builder.fcmp_ordered("<", scores, bounds), INT64)

    @intrinsic
    def score(
        _: Any,
        tile: Any,
        cap_tile: Any,
        sources: Any,
        expected: Any,
        start: Any,
        stop: Any,
        cap: Any,
        to_beat: Any,
        out: Any,
    ) -> Any:
        """Write `maths.matching.scores` of the inputs `start` to `stop` to `out` (64,).

        Returns one bit for each score that is below its entry of `to_beat`. `cap_tile`, which only
        the masked form reads, holds the cap at known positions and 0 elsewhere. `tile` and
        `expected` have their `SIGN_BIT` flipped.
        """
        return types.uint64(tile, cap_tile, sources, expected, start, stop, cap, to_beat, out), emit

    return score


score_tile = _scoring_intrinsic(masked=False)
score_masked_tile = _scoring_intrinsic(masked=True)


def _bit_scoring_intrinsic(planes: int) -> Any:
    @intrinsic
    def score(
        _: Any, tile: Any, sources: Any, expected: Any, start: Any, stop: Any, bounds: Any, out: Any
    ) -> Any:
        """Score one two-level neuron for 512 probes of one bit each: a bit-sliced Hamming distance.

        Each row of `bounds` and of `out` is one bit plane of the scores. Row `SCORE_BITS` of `out`
        marks the scores that are below their bound, and the result says whether there are any.
        `expected` is int32: -1 where an input expects 1, and otherwise 0.
        """

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            code = Emitter(context, builder, signature, arguments)
            tile, sources, expected, start, stop, bounds, out = code.arguments

            def mismatches(connection: Any) -> Any:
                inputs = code.tile_row(tile, sources, connection, _BYTES)
                wanted = code.splat(code.item(expected, connection), BYTE_LANES // 4)
                return builder.xor(inputs, builder.bitcast(wanted, _BYTES))

            def add_group(planes: list[Any], group: Any, power: int) -> list[Any]:
                first = builder.add(start, builder.shl(group, INT64(power)))
                rows = (mismatches(builder.add(first, INT64(k))) for k in range(2**power))
                return code.count_into(planes, rows, power)

            # Count the mismatches in groups of 16 inputs, then of 4, and then the rest one by one.
            fan_in = builder.sub(stop, start)
            counts = [_BYTES(None)] * planes
            counted = INT64(0)
            for power in (4, 2, 0):
                first, last = (builder.lshr(inputs, INT64(power)) for inputs in (counted, fan_in))
                counts = code.fold(first, last, counts, partial(add_group, power=power))
                counted = builder.shl(last, INT64(power))

            # The highest plane in which two numbers differ says which is lower.
            is_lower = _BYTES(None)
            for plane, bits in enumerate(counts):
                bound_bits = code.load(code.row_at(bounds, INT64(plane), _BYTES))
                differs = builder.xor(bits, bound_bits)
                is_lower = builder.xor(
                    is_lower, builder.and_(differs, builder.xor(is_lower, bound_bits))
                )
                code.store(bits, code.row_at(out, INT64(plane), _BYTES))
            code.store(is_lower, code.row_at(out, INT64(SCORE_BITS), _BYTES))
            marks = builder.bitcast(is_lower, ir.IntType(8 * BYTE_LANES))
            return builder.icmp_unsigned("!=", marks, marks.type(0))

        return types.boolean(tile, sources, expected, start, stop, bounds, out), emit

    return score


score_bit_tile = _bit_scoring_intrinsic(SCORE_BITS)
score_small_bit_tile = _bit_scoring_intrinsic(SMALL_SCORE_BITS)
