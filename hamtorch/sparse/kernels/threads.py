"""Compiling a loop, and running its parts on torch's own threads.

numba's thread team is never started. It would ignore `torch.set_num_threads`, compete with torch's
threads for the cores, and abort any forked child that runs parallel numba code of its own. Kernels
call `torch_parallel_for` instead, which has been in torch's stable C interface since 2.10.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils, compiler
from numba.core.targetconfig import ConfigStack
from numba.extending import intrinsic

from hamtorch.sparse.kernels.caching import cache_for
from hamtorch.sparse.kernels.vectors import INT32, INT64

# Below about this many operations, waking the threads costs more than they save.
_MIN_PARALLEL_WORK = 2**16
CACHE_LINE = 64
_OMP_PAUSE_SOFT = 1

# torch's ParallelFunc: void (*)(int64_t begin, int64_t end, void* context).
_CALLBACK = ir.FunctionType(ir.VoidType(), [INT64, INT64, cgutils.voidptr_t])

# A forked child keeps to one thread: its siblings share the cores, and its OpenMP may be unusable.
_is_forked = ctypes.c_int32(0)


def _export_symbols(library: ctypes.CDLL) -> None:
    """Name what kernels link to. Cached code cannot hold addresses, which differ by process."""
    for name in ("torch_parallel_for", "torch_get_num_threads"):
        address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
        binding.add_symbol(f"hamtorch_{name}", address)
    binding.add_symbol("hamtorch_is_forked", ctypes.addressof(_is_forked))


def _prepare_for_forks(library: ctypes.CDLL) -> None:
    """Keep the threads that our kernels start from hanging a forked child.

    GNU OpenMP in a child waits for ever for its parent's threads, whoever's code calls it. So they
    are released before each fork, and OpenMP starts new ones when it next needs them.
    """
    os.register_at_fork(after_in_child=lambda: setattr(_is_forked, "value", 1))
    if hasattr(library, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(_OMP_PAUSE_SOFT))


# Windows finds a loaded library by its name. Elsewhere a look-up also searches dependencies.
_torch_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
_export_symbols(_torch_library)
if sys.platform != "win32":
    _prepare_for_forks(_torch_library)


def jit(function: Callable, **options: Any) -> Any:
    """Compile `function` on first use, and keep the result on disk if there is a place for it."""
    return _compile(function, cache_for(function), options)


def jit_without_allocation(function: Callable) -> Any:
    """A `jit` that allocates nothing, and so spares threads the fight over reference counts."""
    return jit(function, _nrt=False)


def jit_inline(function: Callable, **options: Any) -> Any:
    """A `jit_without_allocation` for short rows, whose arithmetic takes less time than a call."""
    return jit(function, _nrt=False, forceinline=True, **options)


def parallel_kernel(function: Callable, **options: Any) -> Callable[..., None]:
    """Turn `function(part, parts, *arguments)`, which does one part of the work, into all of it.

    The result is called as `kernel(work, *arguments)`, where `work` is about the number of
    operations and the arguments are arrays and numbers. `parts` is `torch.get_num_threads()`, or 1
    for little work. Parts may run in any order or one after another, so none may wait for another.
    If some raise, the call raises the first error once all have ended.
    """

    @intrinsic
    def run_parts(_: Any, work: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
            callee = _compile_into_caller(context, function, (types.int64, types.int64, *arguments))
            _emit_parallel_call(context, builder, callee, *values)

        return types.void(types.int64, arguments), emit

    def kernel(work: int, *arguments: Any) -> None:
        run_parts(work, arguments)

    # numba derives symbols from these names, and cached kernels must not share any.
    kernel.__module__ = function.__module__
    kernel.__name__ = function.__name__
    kernel.__qualname__ = f"{function.__qualname__}_in_parts"
    kernel.__doc__ = function.__doc__
    return _compile(kernel, cache_for(function), options)


def _compile(function: Callable, cache: Any, options: dict[str, Any]) -> Any:
    defaults = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = njit(**(defaults | options))(function)
    dispatcher._cache = cache
    return dispatcher


def _compile_into_caller(context: Any, function: Callable, argument_types: tuple) -> Any:
    """Add `function` to the library that is being built, with its options, and describe it.

    As a `jit` of its own, it would be optimised and turned into machine code twice.
    """
    flags = ConfigStack().top().copy()
    flags.no_compile = True
    flags.no_cpython_wrapper = True
    library = context.active_code_library
    compiled = compiler.compile_internal(
        context.typing_context, context, library, function, argument_types, types.none, flags, {}
    )
    return compiled.fndesc


def _emit_parallel_call(context: Any, builder: Any, callee: Any, work: Any, arguments: Any) -> None:
    """Emit `for part in range(parts): callee(part, parts, *arguments)`, on torch's threads."""
    convention = context.call_conv
    error_type = convention.get_function_type(types.none, ()).args[1].pointee
    # What the parts share: their number, the arguments, and the first error's code and details.
    shared_type = ir.LiteralStructType([INT64, arguments.type, INT32, error_type])

    name = f"{callee.mangled_name}.callback"
    callback = ir.Function(builder.module, _CALLBACK, name)
    callback.linkage = "internal"
    status = _emit_callback(context, callback, callee, shared_type)

    parts = _emit_part_count(context, builder, work)
    shared = cgutils.alloca_once(builder, shared_type)
    for field, value in enumerate([parts, arguments, INT32(0)]):
        builder.store(value, cgutils.gep_inbounds(builder, shared, 0, field))
    pointer = builder.bitcast(shared, cgutils.voidptr_t)
    with builder.if_else(builder.icmp_signed(">", parts, INT64(1))) as (threaded, serial):
        with threaded:
            grain_size = INT64(1)
            call = [INT64(0), parts, grain_size, callback, pointer]
            _call_torch(context, builder, "torch_parallel_for", call)
        with serial:
            builder.call(callback, [INT64(0), INT64(1), pointer])

    code = builder.load(cgutils.gep_inbounds(builder, shared, 0, 2))
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, code)):
        details = builder.load(cgutils.gep_inbounds(builder, shared, 0, 3))
        convention.return_status_propagate(builder, status._replace(code=code, excinfoptr=details))


def _emit_callback(context: Any, callback: Any, callee: Any, shared_type: Any) -> Any:
    """Fill in the function that torch calls with a range of parts. Return the callee's status."""
    builder = ir.IRBuilder(callback.append_basic_block())
    begin, end, pointer = callback.args
    shared = builder.bitcast(pointer, shared_type.as_pointer())
    parts = builder.load(cgutils.gep_inbounds(builder, shared, 0, 0))
    packed = builder.load(cgutils.gep_inbounds(builder, shared, 0, 1))
    arguments = _borrow(context, builder, callee.argtypes[2:], packed)
    function = context.declare_function(builder.module, callee)
    with cgutils.for_range(builder, end, start=begin) as loop:
        status, _ = context.call_conv.call_function(
            builder,
            function,
            callee.restype,
            callee.argtypes,
            [loop.index, parts, *arguments],
            attrs=("noinline",),
        )
        with cgutils.if_unlikely(builder, status.is_error):
            code = cgutils.gep_inbounds(builder, shared, 0, 2)
            exchange = builder.cmpxchg(code, INT32(0), status.code, "monotonic")
            is_first = builder.extract_value(exchange, 1)
            with builder.if_then(is_first):
                builder.store(status.excinfoptr, cgutils.gep_inbounds(builder, shared, 0, 3))
    builder.ret_void()
    return status


def _borrow(context: Any, builder: Any, argument_types: Any, packed: Any) -> list[Any]:
    """Unpack a tuple, and strip its arrays of their reference counts.

    Threads would fight over a count at every slice. The caller keeps the arrays alive.
    """
    values = []
    for index, numba_type in enumerate(argument_types):
        value = builder.extract_value(packed, index)
        if isinstance(numba_type, types.Array):
            array = context.make_array(numba_type)(context, builder, value)
            array.meminfo = cgutils.get_null_value(array.meminfo.type)
            value = array._getvalue()
        elif isinstance(numba_type, types.BaseTuple):
            items = _borrow(context, builder, numba_type.types, value)
            value = context.make_tuple(builder, numba_type, items)
        values.append(value)
    return values


def _emit_part_count(context: Any, builder: Any, work: Any) -> Any:
    """Emit the number of parts: torch's threads, or 1 for little `work` and in a forked child."""
    threads = cgutils.alloca_once_value(builder, INT32(1))
    is_forked = builder.load(ir.GlobalVariable(builder.module, INT32, "hamtorch_is_forked"))
    is_large = builder.icmp_signed(">=", work, INT64(_MIN_PARALLEL_WORK))
    with builder.if_then(builder.and_(is_large, cgutils.is_null(builder, is_forked))):
        _call_torch(context, builder, "torch_get_num_threads", [threads])
    return builder.zext(builder.load(threads), INT64)


def _call_torch(context: Any, builder: Any, name: str, arguments: list[Any]) -> None:
    """Emit a call to torch's C interface, whose functions return zero unless they fail."""
    function_type = ir.FunctionType(INT32, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"hamtorch_{name}")
    failed = cgutils.is_not_null(builder, builder.call(function, arguments))
    with cgutils.if_unlikely(builder, failed):
        context.call_conv.return_user_exc(builder, RuntimeError, (f"{name} failed",))


@jit
def thread_range(total: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of this part's run of `total` items."""
    return total * part // parts, total * (part + 1) // parts


@jit
def tile_range(tiles: int, units: int, part: int, parts: int, tile: int) -> tuple[int, int]:
    """This part's run of the `units` of work in `tile`, when all tiles' units are shared in order.

    A part thus visits as few tiles as it can. The run is empty for the other tiles.
    """
    start, stop = thread_range(tiles * units, part, parts)
    return max(start - tile * units, 0), min(stop - tile * units, units)


@jit
def aligned_bytes(count: int) -> np.ndarray:
    """Memory that starts on a cache line, so that no row of a tile straddles two."""
    memory = np.empty(count + CACHE_LINE, np.uint8)
    skip = -np.int64(memory.ctypes.data) % CACHE_LINE
    return memory[skip : skip + count]
