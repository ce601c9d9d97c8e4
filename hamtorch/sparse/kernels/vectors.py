"""Vector operations for numba, written in LLVM's portable vector types.

Left to itself, the compiler keeps a tile's sums in memory. These keep them in registers. LLVM
lowers them to whatever instructions the processor has, with the same results on all.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hamtorch.sparse.products import TILE_BYTES

# Probes side by side in a tile: one cache line of bytes, or half a line of bits.
BYTE_LANES = 64
BIT_LANES = 256
COUNT_DIGITS = 11
BLOCK = 16

_BYTE, _INDEX, _LANE = ir.IntType(8), ir.IntType(64), ir.IntType(32)


class Emitter:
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

    def count_into(self, digits: list[Any], rows: Iterator[Any], power: int) -> list[Any]:
        """Add 2**`power` `rows` of bits to counters that are kept one binary digit to a vector."""
        build = self.builder

        def carry_into(digit: int) -> Any:
            if digit == 0:
                return next(rows)
            a, b, c = carry_into(digit - 1), carry_into(digit - 1), digits[digit - 1]
            odd = build.xor(a, b)
            digits[digit - 1] = build.xor(odd, c)
            return build.or_(build.and_(a, b), build.and_(odd, c))

        carry = carry_into(power)
        for digit in range(power, len(digits)):
            old = digits[digit]
            digits[digit], carry = build.xor(old, carry), build.and_(old, carry)
        return digits

    def multiply_add(self, first: Any, second: Any, total: Any) -> Any:
        product = self.builder.fmul(first, second, flags=("contract",))
        return self.builder.fadd(product, total, flags=("contract",))

    def tile_place(self, tile: Any, sources: Any, connection: Any, kind: Any) -> Any:
        source = self.builder.zext(self.item(sources, connection), _INDEX)
        return self.vector_at(tile, self.builder.mul(source, _INDEX(kind.count)), kind)

    def tile_row(self, tile: Any, sources: Any, connection: Any, kind: Any) -> Any:
        """The inputs that one connection reads, for every probe of the tile."""
        return self.builder.load(self.tile_place(tile, sources, connection, kind), align=1)


@intrinsic
def transpose_block(
    _: Any, source: Any, start: Any, stride: Any, out: Any, out_start: Any, out_stride: Any
) -> Any:
    """Copy a 16 × 16 block between contiguous arrays, transposed."""

    def emit(*context: Any) -> None:
        code = Emitter(*context)
        build, kind = code.builder, ir.VectorType(code.arguments[0].type.pointee, BLOCK)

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
        code = Emitter(context, build, signature, arguments)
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


def _tile_intrinsic(tile: Any, arguments: tuple, body: Callable[..., None]) -> Any:
    """An operation on one neuron, which takes (tile, sources, values, start, stop, rows, row).

    `body` gets the emitter, the type of a tile's row, and a pointer to that `row` of `rows`.
    """

    def emit(context: Any, build: Any, signature: Any, given: Any) -> None:
        code = Emitter(context, build, signature, given)
        kind = ir.VectorType(
            context.get_value_type(tile.dtype), 8 * TILE_BYTES // tile.dtype.bitwidth
        )
        rows, row = code.arguments[5:]

        def weight(connection: Any) -> Any:
            value = code.item(code.arguments[2], connection)
            return code.splat(
                context.cast(build, value, arguments[2].dtype, tile.dtype), kind.count
            )

        body(code, kind, code.vector_at(rows, build.mul(row, _INDEX(kind.count)), kind), weight)

    return types.void(*arguments), emit


@intrinsic
def sum_neuron(
    _: Any, tile: Any, sources: Any, weights: Any, start: Any, stop: Any, out: Any, row: Any
) -> Any:
    """out[row] = the sum of weights[k] × tile[sources[k]], for k from `start` to `stop`."""

    def body(code: Emitter, kind: Any, own: Any, weight: Callable) -> None:
        tile, sources, _, start, stop = code.arguments[:5]

        def add_input(sums: list[Any], k: Any) -> list[Any]:
            return [code.multiply_add(code.tile_row(tile, sources, k, kind), weight(k), sums[0])]

        code.builder.store(code.fold(start, stop, [kind(None)], add_input)[0], own, align=1)

    return _tile_intrinsic(tile, (tile, sources, weights, start, stop, out, row), body)


@intrinsic
def spread_neuron(
    _: Any, tile: Any, sources: Any, weights: Any, start: Any, stop: Any, errors: Any, row: Any
) -> Any:
    """tile[sources[k]] += weights[k] × errors[row], for k from `start` to `stop`."""

    def body(code: Emitter, kind: Any, own: Any, weight: Callable) -> None:
        build, (tile, sources, _, start, stop) = code.builder, code.arguments[:5]
        error = build.load(own, align=1)
        with cgutils.for_range(build, stop, start=start) as loop:
            place = code.tile_place(tile, sources, loop.index, kind)
            total = code.multiply_add(error, weight(loop.index), build.load(place, align=1))
            build.store(total, place, align=1)

    return _tile_intrinsic(tile, (tile, sources, weights, start, stop, errors, row), body)


@intrinsic
def correlate_neuron(
    _: Any, tile: Any, sources: Any, out: Any, start: Any, stop: Any, errors: Any, row: Any
) -> Any:
    """out[k] += tile[sources[k]] · errors[row], for k from `start` to `stop`."""

    def body(code: Emitter, kind: Any, own: Any, weight: Callable) -> None:
        build, (tile, sources, out, start, stop) = code.builder, code.arguments[:5]
        error, fused = build.load(own, align=1), ("contract",)
        with cgutils.for_range(build, stop, start=start) as loop:
            terms = build.fmul(code.tile_row(tile, sources, loop.index, kind), error, flags=fused)
            while (half := terms.type.count // 2) >= 1:
                low, high = (
                    code.shuffle(terms, terms, [*range(at, at + half)]) for at in (0, half)
                )
                terms = build.fadd(low, high, flags=fused)
            place = build.gep(out, [loop.index])
            build.store(
                build.fadd(build.load(place), build.extract_element(terms, _LANE(0))), place
            )

    return _tile_intrinsic(tile, (tile, sources, out, start, stop, errors, row), body)


@intrinsic
def count_neuron(
    _: Any, tile: Any, places: Any, start: Any, stop: Any, head_start: Any, out: Any, row: Any
) -> Any:
    """out[row] = for each bit, whether `head_start` + the ones in tile[places[k]] reach 2¹¹.

    A row holds one bit for each of 256 probes, and k runs from `start` to `stop` in sixteens.
    Counters are kept one binary digit to a register, and added to by a tree of full adders.
    """
    kind = ir.VectorType(_INDEX, BIT_LANES // 64)

    def emit(*context: Any) -> None:
        code = Emitter(*context)
        build = code.builder
        tile, places, start, stop, head_start, out, row = code.arguments

        def add_sixteen(digits: list[Any], group: Any) -> list[Any]:
            first = build.add(start, build.shl(group, _INDEX(4)))
            reads = (build.add(first, _INDEX(k)) for k in range(16))
            return code.count_into(digits, (code.tile_row(tile, places, k, kind) for k in reads), 4)

        digits = [
            code.splat(
                build.ashr(build.shl(head_start, _INDEX(63 - digit)), _INDEX(63)), kind.count
            )
            for digit in range(COUNT_DIGITS + 1)
        ]
        groups = build.lshr(build.sub(stop, start), _INDEX(4))
        top = code.fold(_INDEX(0), groups, digits, add_sixteen)[-1]
        build.store(top, code.vector_at(out, build.mul(row, _INDEX(kind.count)), kind), align=1)

    return types.void(tile, places, start, stop, head_start, out, row), emit
