"""One hidden neuron's scores for a tile of probes, in LLVM's portable vector types."""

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


def _scorer(*, two_levels: bool = False, masked: bool = False) -> Any:
    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        code = Emitter(context, build, signature, arguments)
        tile, limits, sources, expected, start, stop, cap, run, bars, out = code.arguments
        caps = code.splat(build.trunc(cap, _BYTES.element), BYTE_LANES)

        def pick(sign: str, first: Any, second: Any) -> Any:
            return build.select(build.icmp_unsigned(sign, first, second), first, second)

        def add_input(sums: list[Any], connection: Any) -> list[Any]:
            seen = code.tile_row(tile, sources, connection, _BYTES)
            wanted = code.splat(code.item(expected, connection), BYTE_LANES)
            limit = code.tile_row(limits, sources, connection, _BYTES) if masked else caps
            if two_levels:
                cost = build.xor(seen, wanted)
            else:
                cost = pick("<", build.sub(pick(">", seen, wanted), pick("<", seen, wanted)), limit)
            return [build.add(*pair) for pair in zip(sums, (cost, limit), strict=False)]

        slots = [cgutils.alloca_once_value(build, _SUMS(None)) for _ in range(1 + masked)]
        with cgutils.for_range_slice(build, start, stop, run) as (first, _):
            last = pick("<", build.add(first, run), stop)
            sums = code.fold(first, last, [_BYTES(None)] * len(slots), add_input)
            for slot, each in zip(slots, sums, strict=True):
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
    def score(_: Any, tiles: Any, limits: Any, sources: Any, expected: Any, start: Any, stop: Any,
              cap: Any, run: Any, bars: Any, out: Any) -> Any:  # fmt: skip
        """Write the scores to `out`, and give one bit for each that is below its bar.

        `limits` is a tile that holds the cap at known positions and 0 elsewhere. Costs are summed
        in bytes for a `run` of inputs at a time, which must not overflow.
        """
        return types.uint64(
            tiles, limits, sources, expected, start, stop, cap, run, bars, out
        ), emit

    return score


score_codes, score_bits, score_known = _scorer(), _scorer(two_levels=True), _scorer(masked=True)
