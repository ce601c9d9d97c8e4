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
        self._has_avx2 = "+avx2" in context.codegen().magic_tuple()[2].split(",")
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

    def pair_products(self, inputs: Any, factors: Any, kind: Any) -> Any:
        """Unsigned bytes times signed bytes, with each two neighbouring products added."""
        build = self.builder
        if self._has_avx2 and kind.element.width == 16:
            # This instruction saturates, but sums are 16 bits wide only if none can get that far.
            signature = ir.FunctionType(kind, [inputs.type] * 2)
            instruction = cgutils.get_or_insert_function(
                build.module, signature, "llvm.x86.avx2.pmadd.ub.sw"
            )
            return build.call(instruction, [inputs, factors])
        even, odd = (
            build.mul(
                build.zext(self.shuffle(inputs, inputs, lanes), kind),
                build.sext(self.shuffle(factors, factors, lanes), kind),
            )
            for lanes in (list(range(side, 2 * kind.count, 2)) for side in (0, 1))
        )
        return build.add(even, odd)

    def fold(self, start: Any, stop: Any, totals: list[Any], add: Any) -> list[Any]:
        """Emit `for k in range(start, stop): totals = add(totals, k)`."""
        slots = [cgutils.alloca_once_value(self.builder, total) for total in totals]
        with cgutils.for_range(self.builder, stop, start=start) as loop:
            added = add([self.builder.load(slot) for slot in slots], loop.index)
            for total, slot in zip(added, slots, strict=True):
                self.builder.store(total, slot)
        return [self.builder.load(slot) for slot in slots]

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
    offsets: Any,
    sources: Any,
    weights: Any,
    cuts: Any,
    rises: Any,
    neuron: Any,
    out: Any,
    out_start: Any,
) -> Any:
    """One neuron's output bytes for a tile: each cut that its sum exceeds adds that cut's rise.

    The sums take the integer type of `cuts`, which the caller has made wide enough.
    """
    kind = ir.VectorType(ir.IntType(cuts.dtype.bitwidth), BLOCK)
    row_kind, pair_kind = ir.VectorType(_BYTE, BYTE_LANES), ir.VectorType(_BYTE, 2)
    # Which probes each vector of sums holds. This is the order in which x86 interleaves bytes.
    groups = [
        [*range(first, first + 8), *range(first + 16, first + 24)] for first in (0, 8, 32, 40)
    ]

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        code = _Emitter(context, build, signature, arguments)
        tile, offsets, sources, weights, cuts, rises, neuron, out, out_start = code.arguments
        start, stop = (code.item(offsets, build.add(neuron, _INDEX(end))) for end in (0, 1))

        def add_two(sums: list[Any], first: Any, second: Any, pair: Any) -> list[Any]:
            rows = [code.tile_row(tile, sources, each, row_kind) for each in (first, second)]
            factors = code.shuffle(pair, pair, [0, 1] * BLOCK)
            mixes = (
                [lane + side for lane in lanes for side in (0, BYTE_LANES)] for lanes in groups
            )
            return [
                build.add(
                    total, code.pair_products(code.shuffle(rows[0], rows[1], mix), factors, kind)
                )
                for total, mix in zip(sums, mixes, strict=True)
            ]

        def add_pair(sums: list[Any], number: Any) -> list[Any]:
            first = build.add(start, build.shl(number, _INDEX(1)))
            pair = build.load(code.vector_at(weights, first, pair_kind), align=1)
            return add_two(sums, first, build.add(first, _INDEX(1)), pair)

        def add_last(sums: list[Any], last: Any) -> list[Any]:
            pair = build.insert_element(pair_kind(None), code.item(weights, last), _LANE(0))
            return add_two(sums, last, last, pair)

        fan_in = build.sub(stop, start)
        sums = code.fold(_INDEX(0), build.lshr(fan_in, _INDEX(1)), [kind(None)] * 4, add_pair)
        sums = code.fold(build.sub(stop, build.and_(fan_in, _INDEX(1))), stop, sums, add_last)
        count = context.make_array(signature.args[5])(context, build, arguments[5]).nitems

        def add_rise(outputs: list[Any], place: Any) -> list[Any]:
            cut = code.splat(code.item(cuts, build.add(build.mul(neuron, count), place)), BLOCK)
            above = [build.icmp_signed(">", total, cut) for total in sums]
            low, high = (code.shuffle(above[at], above[at + 1], [*range(32)]) for at in (0, 2))
            held = [lane for lanes in groups for lane in lanes]
            in_order = code.shuffle(low, high, [held.index(lane) for lane in range(BYTE_LANES)])
            rise = code.splat(code.item(rises, place), BYTE_LANES)
            return [build.add(outputs[0], build.select(in_order, rise, row_kind(None)))]

        (output,) = code.fold(_INDEX(0), count, [row_kind(None)], add_rise)
        build.store(output, code.vector_at(out, out_start, row_kind), align=1)

    return types.void(tile, offsets, sources, weights, cuts, rises, neuron, out, out_start), emit


@intrinsic
def sum_neuron(
    _: Any, tile: Any, sources: Any, weights: Any, start: Any, stop: Any, out: Any
) -> Any:
    """One neuron's weighted sums for a tile of float64 inputs."""
    kind = ir.VectorType(ir.DoubleType(), FLOAT_LANES)

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        code = _Emitter(context, build, signature, arguments)
        tile, sources, weights, start, stop, out = code.arguments

        def add_input(sums: list[Any], connection: Any) -> list[Any]:
            weight = code.item(weights, connection)
            weight = context.cast(build, weight, signature.args[2].dtype, types.float64)
            inputs = code.tile_row(tile, sources, connection, kind)
            return [build.fadd(sums[0], build.fmul(inputs, code.splat(weight, FLOAT_LANES)))]

        (sums,) = code.fold(start, stop, [kind(None)], add_input)
        build.store(sums, code.vector_at(out, _INDEX(0), kind), align=1)

    return types.void(tile, sources, weights, start, stop, out), emit
