"""Vector operations for numba, written in LLVM's portable vector types.

Left to itself, the compiler keeps a tile's sums in memory. These keep them in registers. LLVM
lowers them to whatever instructions the processor has.

This file has `Emitter`, with which every intrinsic is built, and the intrinsics that several
kernels share. Those of a single kernel stand beside it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hamtorch.sparse.kernels import TILE_BYTES

# The probes side by side in a tile of bytes: one cache line.
BYTE_LANES = 64
# The side of the squares that `transpose_block` moves: a 128-bit register of bytes.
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

    def strided_rows(self, array: Any, start: Any, stride: Any, count: int) -> list[Any]:
        """Pointers to array[start + i × stride], for i below `count`."""
        builder = self.builder
        starts = (builder.add(start, builder.mul(stride, INT64(row))) for row in range(count))
        return [builder.gep(array, [index]) for index in starts]

    def load(self, pointer: Any) -> Any:
        """The vector at `pointer`, which need not be aligned."""
        return self.builder.load(pointer, align=1)

    def store(self, vector: Any, pointer: Any) -> None:
        """Write `vector` at `pointer`, which need not be aligned."""
        self.builder.store(vector, pointer, align=1)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        """These `lanes` of `first` followed by `second`."""
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))

    def dot_pairs(self, first: Any, second: Any) -> Any:
        """The int32 sums of neighbouring products of two int16 vectors: x86's `pmaddwd`."""
        builder = self.builder
        lanes = first.type.count
        wide_type = ir.VectorType(INT32, lanes)
        products = builder.mul(builder.sext(first, wide_type), builder.sext(second, wide_type))
        even = self.shuffle(products, products, list(range(0, lanes, 2)))
        odd = self.shuffle(products, products, list(range(1, lanes, 2)))
        return builder.add(even, odd)

    def splat(self, value: Any, lanes: int) -> Any:
        """A vector with `value` in every lane."""
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
        return self.shuffle(one, one, [0] * lanes)

    def minimum(self, first: Any, second: Any) -> Any:
        """The lower of two unsigned integers, or of each lane."""
        return self.builder.select(self.builder.icmp_unsigned("<", first, second), first, second)

    def call(self, name: str, result_type: Any, *arguments: Any) -> Any:
        """Call LLVM's intrinsic of this `name`."""
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def fold(self, start: Any, stop: Any, totals: list[Any], add: Callable) -> list[Any]:
        """Emit `for k in range(start, stop): totals = add(totals, k)`, and give the totals."""
        slots = [cgutils.alloca_once_value(self.builder, total) for total in totals]
        with cgutils.for_range(self.builder, stop, start=start) as loop:
            new_totals = add([self.builder.load(slot) for slot in slots], loop.index)
            for total, slot in zip(new_totals, slots, strict=True):
                self.builder.store(total, slot)
        return [self.builder.load(slot) for slot in slots]

    def count_into(self, digits: list[Any], rows: Iterator[Any], power: int) -> list[Any]:
        """Add 2**`power` `rows` of bits to counters that are kept one binary digit to a vector.

        This is a Harley-Seal tree of carry-save adders: about one full adder for each row.
        """
        builder = self.builder

        def carry_into(digit: int) -> Any:
            if digit == 0:
                return next(rows)
            first = carry_into(digit - 1)
            second = carry_into(digit - 1)
            third = digits[digit - 1]
            odd = builder.xor(first, second)
            digits[digit - 1] = builder.xor(odd, third)
            return builder.or_(builder.and_(first, second), builder.and_(odd, third))

        carry = carry_into(power)
        for digit in range(power, len(digits)):
            previous = digits[digit]
            digits[digit] = builder.xor(previous, carry)
            carry = builder.and_(previous, carry)
        return digits

    def multiply_add(self, first: Any, second: Any, total: Any) -> Any:
        """first × second + total, in one instruction where there is one."""
        product = self.builder.fmul(first, second, flags=("contract",))
        return self.builder.fadd(product, total, flags=("contract",))

    def tile_pointer(self, tile: Any, sources: Any, connection: Any, vector_type: Any) -> Any:
        """A pointer to the row of `tile` that one connection reads. `sources` is unsigned."""
        source = self.builder.zext(self.item(sources, connection), INT64)
        return self.row_at(tile, source, vector_type)

    def tile_row(self, tile: Any, sources: Any, connection: Any, vector_type: Any) -> Any:
        """The inputs that one connection reads, for every probe of the tile."""
        return self.load(self.tile_pointer(tile, sources, connection, vector_type))


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    """The number of bits that are set in `word`."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit


@intrinsic
def transpose_block(
    _: Any, source: Any, start: Any, stride: Any, out: Any, out_start: Any, out_stride: Any
) -> Any:
    """Copy a `BLOCK` × `BLOCK` block between contiguous arrays, transposed."""

    def emit(*site: Any) -> None:
        code = Emitter(*site)
        source, start, stride, out, out_start, out_stride = code.arguments
        emit_transpose(
            code,
            code.strided_rows(source, start, stride, BLOCK),
            code.strided_rows(out, out_start, out_stride, BLOCK),
        )

    return types.void(source, start, stride, out, out_start, out_stride), emit


def emit_transpose(code: Emitter, rows: list[Any], out_rows: list[Any]) -> None:
    """Copy a square block, transposed. Both lists point to the first items of its rows.

    Shuffles are cheap only within a piece of a register, so the block is taken as squares that are
    one piece wide. Where there are several, a register holds two of them, one above the other.
    """
    size = len(rows)
    item_type = rows[0].type.pointee
    side = _PIECE_BYTES // code.context.get_abi_sizeof(item_type)
    squares = 1 if side == size else 2
    piece_type = ir.VectorType(item_type, side)

    def load_pieces(row: int, column: int) -> Any:
        pieces = [
            code.load(code.vector_at(rows[row + square * side], INT64(column), piece_type))
            for square in range(squares)
        ]
        return code.shuffle(pieces[0], pieces[-1], list(range(squares * side)))

    for left in range(0, size, side):
        for top in range(0, size, squares * side):
            vectors = [load_pieces(top + row, left) for row in range(side)]
            for number, column in enumerate(_transpose_squares(code, vectors)):
                code.store(column, code.vector_at(out_rows[left + number], INT64(top), column.type))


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
    contiguous, with rows of `row_bytes`, and rows[row] is the neuron's own. A `tile` may also be
    flat: a source is then the 64-bit index at which its row starts, and rows may overlap.
    """

    def __init__(self, row_bytes: int, *site: Any) -> None:
        super().__init__(*site)
        self.tile, self.sources, self.values, self.start, self.stop, rows, row = self.arguments
        self.dtype = self.signature.args[0].dtype
        self.row_type = ir.VectorType(self.tile.type.pointee, 8 * row_bytes // self.dtype.bitwidth)
        self.neuron_pointer = self.row_at(rows, row, self.row_type)

    def input_pointer(self, connection: Any) -> Any:
        """A pointer to the row of the tile that `connection` reads."""
        if self.signature.args[0].ndim == 1:
            return self.vector_at(self.tile, self.item(self.sources, connection), self.row_type)
        return self.tile_pointer(self.tile, self.sources, connection, self.row_type)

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


def _emit_sum(code: NeuronEmitter, is_added: bool) -> None:
    """Set rows[row] to the sum of values[k] × tile[sources[k]], or add that to it."""

    def add_input(sums: list[Any], connection: Any) -> list[Any]:
        inputs = code.load(code.input_pointer(connection))
        return [code.multiply_add(inputs, code.weight(connection), sums[0])]

    initial = code.load(code.neuron_pointer) if is_added else code.row_type(None)
    (sums,) = code.fold(code.start, code.stop, [initial], add_input)
    code.store(sums, code.neuron_pointer)


sum_neuron = neuron_intrinsic(partial(_emit_sum, is_added=False), TILE_BYTES)
add_neuron = neuron_intrinsic(partial(_emit_sum, is_added=True), TILE_BYTES)
