"""One hidden neuron's scores for a tile of probes, in LLVM's portable vector types."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hamtorch.sparse.kernels.vectors import BYTE_LANES, Emitter

_INDEX = ir.IntType(64)
_BYTES, _SUMS, _SCORES = (
    ir.VectorType(kind, BYTE_LANES) for kind in (ir.IntType(8), ir.IntType(32), ir.FloatType())
)
_PAIRS = ir.VectorType(ir.IntType(16), BYTE_LANES // 2)
# This many bytes cannot overflow 16 bits.
_RUN = 256
# The binary digits of a two-level score.
SCORE_DIGITS = 9


def _scorer(masked: bool) -> Any:
    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        code = Emitter(context, build, signature, arguments)
        tile, limits, sources, expected, start, stop, cap, bars, out = code.arguments
        caps = code.splat(build.trunc(cap, _BYTES.element), BYTE_LANES)
        eight = _PAIRS([8] * _PAIRS.count)

        def pick(sign: str, first: Any, second: Any) -> Any:
            return build.select(build.icmp_unsigned(sign, first, second), first, second)

        def terms(connection: Any) -> list[Any]:
            seen = code.tile_row(tile, sources, connection, _BYTES)
            wanted = code.splat(code.item(expected, connection), BYTE_LANES)
            limit = code.tile_row(limits, sources, connection, _BYTES) if masked else caps
            cost = pick("<", build.sub(pick(">", seen, wanted), pick("<", seen, wanted)), limit)
            # Neighbouring bytes are summed as one 16-bit number, and the upper one also alone.
            pairs = [build.bitcast(each, _PAIRS) for each in (cost, limit)[: 1 + masked]]
            return [part for pair in pairs for part in (pair, build.lshr(pair, eight))]

        def add_input(sums: list[Any], connection: Any) -> list[Any]:
            return [build.add(*each) for each in zip(sums, terms(connection), strict=True)]

        def widened(both: Any, upper: Any) -> Any:
            lower = build.sub(both, build.shl(upper, eight))
            lanes = [lane + side for lane in range(_PAIRS.count) for side in (0, _PAIRS.count)]
            return code.shuffle(lower, upper, lanes)

        slots = [cgutils.alloca_once_value(build, _SUMS(None)) for _ in range(1 + masked)]
        zeros = [_PAIRS(None)] * 2 * len(slots)
        with cgutils.for_range_slice(build, start, stop, _INDEX(_RUN)) as (first, _):
            sums = code.fold(
                first, pick("<", build.add(first, _INDEX(_RUN)), stop), zeros, add_input
            )
            for place, slot in enumerate(slots):
                each = widened(*sums[2 * place : 2 * place + 2])
                build.store(build.add(build.load(slot), build.zext(each, _SUMS)), slot)
        scores, *limit = (build.sitofp(build.load(slot), _SCORES) for slot in slots)
        if masked:
            one_more = code.splat(build.sitofp(cap, _SCORES.element), BYTE_LANES)
            doubled = build.fadd(build.fadd(scores, scores), one_more)
            scores = build.fdiv(doubled, build.fadd(limit[0], one_more))
        build.store(scores, code.vector_at(out, _INDEX(0), _SCORES), align=1)
        to_beat = build.load(code.vector_at(bars, _INDEX(0), _SCORES), align=1)
        return build.bitcast(build.fcmp_ordered("<", scores, to_beat), _INDEX)

    @intrinsic
    def score(
        _: Any,
        tile: Any,
        limits: Any,
        sources: Any,
        expected: Any,
        start: Any,
        stop: Any,
        cap: Any,
        bars: Any,
        out: Any,
    ) -> Any:
        """Write the scores to `out`, and give one bit for each that is below its bar.

        `limits` is a tile that holds the cap at known positions, and 0 elsewhere.
        """
        return types.uint64(tile, limits, sources, expected, start, stop, cap, bars, out), emit

    return score


score_codes, score_known = _scorer(False), _scorer(True)


@intrinsic
def challenge(
    _: Any, tile: Any, sources: Any, flips: Any, start: Any, stop: Any, neuron: Any, best: Any
) -> Any:
    """Let one two-level neuron displace the best so far, for 512 probes of one bit each.

    Every number is kept one binary digit to a row. The first rows of `best` are the lowest score,
    and the others the neuron that has it. `flips` is 255 where an input expects 1, and else 0.
    """

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        code = Emitter(context, build, signature, arguments)
        tile, sources, flips, start, stop, neuron, best = code.arguments
        rows = context.make_array(signature.args[6])(context, build, arguments[6]).nitems

        def wrong(connection: Any) -> Any:
            seen = code.tile_row(tile, sources, connection, _BYTES)
            return build.xor(seen, code.splat(code.item(flips, connection), BYTE_LANES))

        def add_group(digits: list[Any], group: Any, power: int) -> list[Any]:
            first = build.shl(group, _INDEX(power))
            inputs = (wrong(build.add(start, build.add(first, _INDEX(k)))) for k in range(2**power))
            return code.count_into(digits, inputs, power)

        fan_in = build.sub(stop, start)
        eights, digits = build.lshr(fan_in, _INDEX(3)), [_BYTES(None)] * SCORE_DIGITS
        digits = code.fold(_INDEX(0), eights, digits, partial(add_group, power=3))
        digits = code.fold(
            build.shl(eights, _INDEX(3)), fan_in, digits, partial(add_group, power=0)
        )

        def row_of_best(row: Any) -> Any:
            return code.vector_at(best, build.mul(row, _INDEX(BYTE_LANES)), _BYTES)

        lower = _BYTES(None)
        for place, digit in enumerate(digits):
            held = build.load(row_of_best(_INDEX(place)), align=1)
            lower = build.xor(lower, build.and_(build.xor(digit, held), build.xor(lower, held)))

        def displace(row: Any, bits: Any) -> None:
            held = build.load(row_of_best(row), align=1)
            build.store(
                build.xor(held, build.and_(lower, build.xor(held, bits))), row_of_best(row), 1
            )

        for place, digit in enumerate(digits):
            displace(_INDEX(place), digit)
        last = build.udiv(rows, _INDEX(BYTE_LANES))
        with cgutils.for_range(build, last, start=_INDEX(SCORE_DIGITS)) as loop:
            bit = build.lshr(neuron, build.sub(loop.index, _INDEX(SCORE_DIGITS)))
            ones = build.sext(build.trunc(bit, ir.IntType(1)), _BYTES.element)
            displace(loop.index, code.splat(ones, BYTE_LANES))

    return types.void(tile, sources, flips, start, stop, neuron, best), emit
