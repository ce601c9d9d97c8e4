"""`Lanes`: 32 words of 32 bits, which a compiled loop handles as one number.

They take `&`, `|`, `^`, `+`, `-` and `*`, with each other or with a number on the right. LLVM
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
def count_bits(_: Any, lanes: Any) -> Any:
    """The number of bits set in each lane."""

    def emit(_context: Any, build: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        function = cgutils.get_or_insert_function(build.module, kind, "llvm.ctpop.v32i32")
        return build.call(function, arguments)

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


for _name in ("and_", "or_", "xor", "add", "sub", "mul"):
    _define(getattr(operator, _name), _name)
