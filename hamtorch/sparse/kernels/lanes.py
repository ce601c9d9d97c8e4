"""`Lanes`: 32 words of 32 bits, which a compiled loop handles as one number.

They take `&`, `|`, `^`, `+` and `-`, with each other or with a number on the right. LLVM
keeps them in vector registers, and lowers each operation to what the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 32
MOST_COUNTS = 255 // 8

_WORD = ir.IntType(WIDTH)
_VECTOR = ir.VectorType(_WORD, WIDTH)
_FLAGS = ir.VectorType(ir.IntType(1), WIDTH)


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _as_vector(context: Any, build: Any, kind: Any, value: Any) -> Any:
    if kind == _LANES:
        return value
    word = context.cast(build, value, kind, types.int32)
    first = build.insert_element(_VECTOR(None), word, _WORD(0))
    return build.shuffle_vector(first, first, _VECTOR(None))


def _row(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, build, arguments[0]).data
    return build.gep(build.bitcast(data, _VECTOR.as_pointer()), [arguments[1]])


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """The same `number` in every lane."""
    return _LANES(number), lambda context, build, _, given: _as_vector(
        context, build, number, given[0]
    )


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """That `row` of a contiguous int32 array of rows of `WIDTH`."""
    return _LANES(array, types.int64), lambda *site: site[1].load(_row(*site), align=4)


@intrinsic
def store(_: Any, array: Any, row: Any, lanes: Any) -> Any:
    """Write the row that `load` reads."""

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        build.store(arguments[2], _row(context, build, signature, arguments), align=4)

    return types.void(array, types.int64, lanes), emit


@intrinsic
def count_in_bytes(_: Any, lanes: Any) -> Any:
    """The number of bits set in each byte. `MOST_COUNTS` of these can be added together.

    Without an instruction to count bits, this takes half the time of counting whole words.
    """

    def emit(_context: Any, build: Any, _signature: Any, arguments: Any) -> Any:
        octets = ir.VectorType(ir.IntType(8), 4 * WIDTH)
        kind, name = ir.FunctionType(octets, [octets]), f"llvm.ctpop.v{octets.count}i8"
        function = cgutils.get_or_insert_function(build.module, kind, name)
        return build.bitcast(build.call(function, [build.bitcast(arguments[0], octets)]), _VECTOR)

    return _LANES(lanes), emit


@intrinsic
def add_bytes(_: Any, lanes: Any) -> Any:
    """The sum of each lane's four bytes."""

    def emit(_context: Any, build: Any, _signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        for shift, low in ((8, 0x00FF00FF), (16, 0x0000FFFF)):
            halves = total, build.lshr(total, _VECTOR([shift] * WIDTH))
            total = build.add(*(build.and_(half, _VECTOR([low] * WIDTH)) for half in halves))
        return total

    return _LANES(lanes), emit


@intrinsic
def own_bits(_: Any) -> Any:
    """Only bit i set, in lane i."""
    return _LANES(), lambda *_: _VECTOR([1 << lane for lane in range(WIDTH)])


@intrinsic
def spread_bits(_: Any, word: Any) -> Any:
    """Bit i of `word` in every bit of lane i."""

    def emit(_context: Any, build: Any, _signature: Any, arguments: Any) -> Any:
        return build.sext(build.bitcast(arguments[0], _FLAGS), _VECTOR)

    return _LANES(types.int32), emit


@intrinsic
def positive_bits(_: Any, lanes: Any) -> Any:
    """A word whose bit i says whether lane i is above zero."""

    def emit(_context: Any, build: Any, _signature: Any, arguments: Any) -> Any:
        return build.bitcast(build.icmp_signed(">", arguments[0], _VECTOR(None)), _WORD)

    return types.int32(lanes), emit


def _define(symbol: Callable, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, build: Any, _signature: Any, arguments: Any) -> Any:
            other = _as_vector(context, build, right, arguments[1])
            return getattr(build, instruction)(arguments[0], other)

        return _LANES(left, right), emit

    @overload(symbol)
    def choose(left, right):  # type: ignore[no-untyped-def]
        return (lambda left, right: apply(left, right)) if left == _LANES else None


for _name in ("and_", "or_", "xor", "add", "sub"):
    _define(getattr(operator, _name), _name)
