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

from hamtorch.sparse.kernels import TILE_BYTES

# Probes side by side in a tile: one cache line of bytes, or half a line of bits.
BYTE_LANES = 64
BIT_LANES = 256
COUNT_DIGITS = 11
BLOCK = 16

INT8 = ir.IntType(8)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
# x86 interleaves vectors within pieces of this many bytes, and so does Arm.
_PIECE_BYTES = 16


class Emitter:
    """Shorthand for building the body of one intrinsic. It takes what numba gives that body.

    Attributes:
        arguments: The intrinsic's arguments. An array, which must be contiguous, becomes a pointer
            to its first item, and an integer or a boolean becomes an int64.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context = context
        self.builder = builder
        self.signature = signature
        self._has_avx2 = "+avx2" in context.codegen().magic_tuple()[2].split(",")
        self.arguments = []
        for numba_type, value in zip(signature.args, arguments, strict=True):
            if isinstance(numba_type, types.Array):
                value = context.make_array(numba_type)(context, builder, value).data
            elif isinstance(numba_type, types.Integer | types.Boolean):
                value = context.cast(builder, value, numba_type, types.int64)
            self.arguments.append(value)

    def item(self, array: Any, index: Any) -> Any:
        """array[index]."""
        return self.builder.load(self.builder.gep(array, [index]))

    def vector_at(self, array: Any, index: Any, vector_type: Any) -> Any:
        """A pointer to the vector that starts at array[index]."""
        return self.builder.bitcast(self.builder.gep(array, [index]), vector_type.as_pointer())

    def row_at(self, array: Any, row: Any, vector_type: Any) -> Any:
        """A pointer to that `row` of an array whose rows are one vector each."""
        return self.vector_at(array, self.builder.mul(row, INT64(vector_type.count)), vector_type)

    def load(self, pointer: Any) -> Any:
        """The vector at `pointer`, which need not be aligned."""
        return self.builder.load(pointer, align=1)

    def store(self, vector: Any, pointer: Any) -> None:
        """Write `vector` at `pointer`, which need not be aligned."""
        self.builder.store(vector, pointer, align=1)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        """These `lanes` of `first` followed by `second`."""
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))

    def splat(self, value: Any, lanes: int) -> Any:
        """A vector with `value` in every lane."""
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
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
        """first × second + total, in one instruction where there is one."""
        product = self.builder.fmul(first, second, flags=("contract",))
        return self.builder.fadd(product, total, flags=("contract",))

    def tile_place(self, tile: Any, sources: Any, connection: Any, vector_type: Any) -> Any:
        """A pointer to the row of `tile` that one connection reads. `sources` is unsigned."""
        source = self.builder.zext(self.item(sources, connection), INT64)
        return self.row_at(tile, source, vector_type)

    def tile_row(self, tile: Any, sources: Any, connection: Any, vector_type: Any) -> Any:
        """The inputs that one connection reads, for every probe of the tile."""
        return self.load(self.tile_place(tile, sources, connection, vector_type))


@intrinsic
def transpose_block(
    _: Any, source: Any, start: Any, stride: Any, out: Any, out_start: Any, out_stride: Any
) -> Any:
    """Copy a `BLOCK` × `BLOCK` block between contiguous arrays, transposed.

    Shuffles are cheap only within a piece of a register, so the block is taken as squares that are
    one piece wide. Where there are several, a register holds two of them, one above the other.
    """
    side = _PIECE_BYTES * 8 // source.dtype.bitwidth
    squares = 1 if side == BLOCK else 2

    def emit(*site: Any) -> None:
        code = Emitter(*site)
        builder = code.builder
        source, start, stride, out, out_start, out_stride = code.arguments
        piece_type = ir.VectorType(source.type.pointee, side)

        def position(origin: Any, stride: Any, row: int, column: int) -> Any:
            return builder.add(builder.add(origin, builder.mul(stride, INT64(row))), INT64(column))

        def load_pieces(row: int, column: int) -> Any:
            pieces = []
            for square in range(squares):
                index = position(start, stride, row + square * side, column)
                pieces.append(code.load(code.vector_at(source, index, piece_type)))
            return code.shuffle(pieces[0], pieces[-1], list(range(squares * side)))

        for left in range(0, BLOCK, side):
            for top in range(0, BLOCK, squares * side):
                rows = [load_pieces(top + row, left) for row in range(side)]
                for number, column in enumerate(_transpose_squares(code, rows)):
                    index = position(out_start, out_stride, left + number, top)
                    code.store(column, code.vector_at(out, index, column.type))

    return types.void(source, start, stride, out, out_start, out_stride), emit


def _transpose_squares(code: Emitter, rows: list[Any]) -> list[Any]:
    """Transpose each of the squares that lie side by side in n `rows`, by log₂ n interleavings."""
    side = len(rows)
    half = side // 2
    lanes = rows[0].type.count
    low_halves = []
    for square in range(0, lanes, side):
        for lane in range(square, square + half):
            low_halves += [lane, lane + lanes]
    high_halves = [lane + half for lane in low_halves]
    for _ in range(side.bit_length() - 1):
        interleaved = []
        for upper, lower in zip(rows[:half], rows[half:], strict=True):
            interleaved.append(code.shuffle(upper, lower, low_halves))
            interleaved.append(code.shuffle(upper, lower, high_halves))
        rows = interleaved
    return rows


class NeuronEmitter(Emitter):
    """Builds an operation on one neuron, called as (tile, sources, values, start, stop, rows, row).

    Its connections are `start` to `stop`, and `values` has an item for each. `tile` and `rows` are
    contiguous, with rows of `row_bytes`, and rows[row] is the neuron's own.
    """

    def __init__(self, row_bytes: int, *site: Any) -> None:
        super().__init__(*site)
        self.tile, self.sources, self.values, self.start, self.stop, rows, row = self.arguments
        self.dtype = self.signature.args[0].dtype
        self.row_type = ir.VectorType(self.tile.type.pointee, 8 * row_bytes // self.dtype.bitwidth)
        self.neuron_pointer = self.row_at(rows, row, self.row_type)

    def input_pointer(self, connection: Any) -> Any:
        """A pointer to the row of the tile that `connection` reads."""
        return self.tile_place(self.tile, self.sources, connection, self.row_type)

    def weight(self, connection: Any) -> Any:
        """values[connection] in every lane, in the tile's dtype."""
        value = self.item(self.values, connection)
        value = self.context.cast(self.builder, value, self.signature.args[2].dtype, self.dtype)
        return self.splat(value, self.row_type.count)


def neuron_intrinsic(emit_body: Callable[[NeuronEmitter], None], row_bytes: int) -> Any:
    """The intrinsic whose body `emit_body` builds."""

    @intrinsic
    def operation(
        _: Any, tile: Any, sources: Any, values: Any, start: Any, stop: Any, rows: Any, row: Any
    ) -> Any:
        def emit(*site: Any) -> None:
            emit_body(NeuronEmitter(row_bytes, *site))

        return types.void(tile, sources, values, start, stop, rows, row), emit

    return operation


def _emit_sum(code: NeuronEmitter) -> None:
    """rows[row] = the sum of values[k] × tile[sources[k]]."""

    def add_input(sums: list[Any], connection: Any) -> list[Any]:
        inputs = code.load(code.input_pointer(connection))
        return [code.multiply_add(inputs, code.weight(connection), sums[0])]

    (sums,) = code.fold(code.start, code.stop, [code.row_type(None)], add_input)
    code.store(sums, code.neuron_pointer)


sum_neuron = neuron_intrinsic(_emit_sum, TILE_BYTES)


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
    row_kind, pair_kind = ir.VectorType(INT8, BYTE_LANES), ir.VectorType(INT8, 2)
    # Which probes each vector of sums holds. This is the order in which x86 interleaves bytes.
    groups = [
        [*range(first, first + 8), *range(first + 16, first + 24)] for first in (0, 8, 32, 40)
    ]

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        code = Emitter(context, build, signature, arguments)
        tile, offsets, sources, weights, cuts, rises, neuron, out, out_start = code.arguments
        start, stop = (code.item(offsets, build.add(neuron, INT64(end))) for end in (0, 1))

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
            first = build.add(start, build.shl(number, INT64(1)))
            pair = build.load(code.vector_at(weights, first, pair_kind), align=1)
            return add_two(sums, first, build.add(first, INT64(1)), pair)

        def add_last(sums: list[Any], last: Any) -> list[Any]:
            pair = build.insert_element(pair_kind(None), code.item(weights, last), INT32(0))
            return add_two(sums, last, last, pair)

        fan_in = build.sub(stop, start)
        sums = code.fold(INT64(0), build.lshr(fan_in, INT64(1)), [kind(None)] * 4, add_pair)
        sums = code.fold(build.sub(stop, build.and_(fan_in, INT64(1))), stop, sums, add_last)
        count = context.make_array(signature.args[5])(context, build, arguments[5]).nitems

        def add_rise(outputs: list[Any], place: Any) -> list[Any]:
            cut = code.splat(code.item(cuts, build.add(build.mul(neuron, count), place)), BLOCK)
            above = [build.icmp_signed(">", total, cut) for total in sums]
            low, high = (code.shuffle(above[at], above[at + 1], [*range(32)]) for at in (0, 2))
            held = [lane for lanes in groups for lane in lanes]
            in_order = code.shuffle(low, high, [held.index(lane) for lane in range(BYTE_LANES)])
            rise = code.splat(code.item(rises, place), BYTE_LANES)
            return [build.add(outputs[0], build.select(in_order, rise, row_kind(None)))]

        (output,) = code.fold(INT64(0), count, [row_kind(None)], add_rise)
        build.store(output, code.vector_at(out, out_start, row_kind), align=1)

    return types.void(tile, offsets, sources, weights, cuts, rises, neuron, out, out_start), emit


@intrinsic
def count_neuron(
    _: Any, tile: Any, places: Any, start: Any, stop: Any, head_start: Any, out: Any, row: Any
) -> Any:
    """out[row] = for each bit, whether `head_start` + the ones in tile[places[k]] reach 2¹¹.

    A row holds one bit for each of 256 probes, and k runs from `start` to `stop` in sixteens.
    Counters are kept one binary digit to a register, and added to by a tree of full adders.
    """
    kind = ir.VectorType(INT64, BIT_LANES // 64)

    def emit(*context: Any) -> None:
        code = Emitter(*context)
        build = code.builder
        tile, places, start, stop, head_start, out, row = code.arguments

        def add_sixteen(digits: list[Any], group: Any) -> list[Any]:
            first = build.add(start, build.shl(group, INT64(4)))
            reads = (build.add(first, INT64(k)) for k in range(16))
            return code.count_into(digits, (code.tile_row(tile, places, k, kind) for k in reads), 4)

        digits = [
            code.splat(build.ashr(build.shl(head_start, INT64(63 - digit)), INT64(63)), kind.count)
            for digit in range(COUNT_DIGITS + 1)
        ]
        groups = build.lshr(build.sub(stop, start), INT64(4))
        top = code.fold(INT64(0), groups, digits, add_sixteen)[-1]
        build.store(top, code.vector_at(out, build.mul(row, INT64(kind.count)), kind), align=1)

    return types.void(tile, places, start, stop, head_start, out, row), emit
