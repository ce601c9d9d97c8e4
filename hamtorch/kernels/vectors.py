"""Vector operations for numba, written in LLVM's portable vector types.

Left to itself, the compiler keeps a tile's sums in memory. These keep them in registers. LLVM
lowers them to whatever instructions the processor has, with the same results on all.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Probes side by side in a tile: one cache line of bytes, or two of float64.
BYTE_LANES = 64
FLOAT_LANES = 16
BLOCK = 16

_BYTE, _INDEX, _LANE = ir.IntType(8), ir.IntType(64), ir.IntType(32)


class _Emitter:
    """Shorthand for building the body of one intrinsic."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.int64)
            for kind, value in zip(signature.args, arguments, strict=True)
        ]

    def item(self, array: Any, index: Any) -> Any:
        return self.builder.load(self.builder.gep(array, [index]))

    def vector_at(self, array: Any, index: Any, kind: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(array, [index]), kind.as_pointer())

    def shuffle(self, first: Any, second: Any, picks: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_LANE, len(picks))(picks))

    def splat(self, value: Any, lanes: int) -> Any:
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, _LANE(0))
        return self.shuffle(one, one, [0] * lanes)

    def fold(self, start: Any, stop: Any, total: Any, add: Any) -> Any:
        """Emit `for k in range(start, stop): total = add(total, k)`."""
        slot = cgutils.alloca_once_value(self.builder, total)
        with cgutils.for_range(self.builder, stop, start=start) as loop:
            self.builder.store(add(self.builder.load(slot), loop.index), slot)
        return self.builder.load(slot)

    def tile_row(self, tile: Any, sources: Any, connection: Any, kind: Any) -> Any:
        """The inputs that one connection reads, for every probe of the tile."""
        source = self.builder.zext(self.item(sources, connection), _INDEX)
        row = self.vector_at(tile, self.builder.mul(source, _INDEX(kind.count)), kind)
        return self.builder.load(row, align=1)


@intrinsic
def transpose_block(
    _: Any, source: Any, start: Any, stride: Any, out: Any, out_start: Any, out_stride: Any
) -> Any:
    """Copy a 16 × 16 block of bytes between flat arrays, transposed."""

    def emit(*context: Any) -> None:
        code = _Emitter(*context)
        build, kind = code.builder, ir.VectorType(_BYTE, BLOCK)

        def rows_of(array: Any, first: Any, step: Any) -> list[Any]:
            places = (build.add(first, build.mul(step, _INDEX(row))) for row in range(BLOCK))
            return [code.vector_at(array, place, kind) for place in places]

        rows = [build.load(row, align=1) for row in rows_of(*code.arguments[:3])]
        halves = [
            [lane + side for lane in range(half, half + 8) for side in (0, BLOCK)]
            for half in (0, 8)
        ]
        # Four perfect shuffles of sixteen rows transpose them.
        for _round in range(4):
            rows = [
                code.shuffle(rows[row], rows[row + 8], half) for row in range(8) for half in halves
            ]
        for row, place in zip(rows, rows_of(*code.arguments[3:]), strict=True):
            build.store(row, place, align=1)

    return types.void(source, start, stride, out, out_start, out_stride), emit


@intrinsic
def fire_neuron(
    _: Any,
    tile: Any,
    sources: Any,
    weights: Any,
    start: Any,
    stop: Any,
    cuts: Any,
    rises: Any,
    out: Any,
) -> Any:
    """One neuron's output bytes for a tile: each cut that its sum exceeds adds that cut's rise.

    The sums take the integer type of `cuts`, which the caller has made wide enough.
    """
    width = ir.IntType(cuts.dtype.bitwidth)
    bytes_kind, sums_kind = (ir.VectorType(each, BYTE_LANES) for each in (_BYTE, width))

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        code = _Emitter(context, build, signature, arguments)
        tile, sources, weights, start, stop, cuts, rises, out = code.arguments

        def add_input(sums: Any, connection: Any) -> Any:
            inputs = build.zext(code.tile_row(tile, sources, connection, bytes_kind), sums_kind)
            weight = code.splat(build.sext(code.item(weights, connection), width), BYTE_LANES)
            return build.add(sums, build.mul(inputs, weight))

        sums = code.fold(start, stop, sums_kind(None), add_input)

        def add_rise(output: Any, cut: Any) -> Any:
            above = build.icmp_signed(">", sums, code.splat(code.item(cuts, cut), BYTE_LANES))
            rise = code.splat(code.item(rises, cut), BYTE_LANES)
            return build.add(output, build.select(above, rise, bytes_kind(None)))

        count = context.make_array(signature.args[6])(context, build, arguments[6]).nitems
        output = code.fold(_INDEX(0), count, bytes_kind(None), add_rise)
        build.store(output, code.vector_at(out, _INDEX(0), bytes_kind), align=1)

    return types.void(tile, sources, weights, start, stop, cuts, rises, out), emit


@intrinsic
def sum_neuron(
    _: Any, tile: Any, sources: Any, weights: Any, start: Any, stop: Any, out: Any
) -> Any:
    """One neuron's weighted sums for a tile of float64 inputs."""
    kind = ir.VectorType(ir.DoubleType(), FLOAT_LANES)

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        code = _Emitter(context, build, signature, arguments)
        tile, sources, weights, start, stop, out = code.arguments

        def add_input(sums: Any, connection: Any) -> Any:
            weight = code.item(weights, connection)
            weight = context.cast(build, weight, signature.args[2].dtype, types.float64)
            inputs = code.tile_row(tile, sources, connection, kind)
            return build.fadd(sums, build.fmul(inputs, code.splat(weight, FLOAT_LANES)))

        sums = code.fold(start, stop, kind(None), add_input)
        build.store(sums, code.vector_at(out, _INDEX(0), kind), align=1)

    return types.void(tile, sources, weights, start, stop, out), emit
