"""What the driver needs and numba lacks: calls by address, atomic counters, and memset."""

import ctypes
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from updaters.backends.cpu import compiler

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
YIELD_ADDRESS = ctypes.cast(_yield, ctypes.c_void_p).value or 0


def caller(signature: Any) -> Any:
    """`call(address, (arguments))` for C functions of this signature."""

    @intrinsic
    def call(typing_context: Any, address: Any, arguments: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            given = zip(
                cgutils.unpack_tuple(builder, values[1]), arguments, signature.args, strict=True
            )
            cast = [context.cast(builder, *argument) for argument in given]
            void = signature.return_type == types.void
            returned = ir.VoidType() if void else context.get_value_type(signature.return_type)
            pointer = ir.FunctionType(returned, [value.type for value in cast]).as_pointer()
            result = builder.call(builder.inttoptr(values[0], pointer), cast)
            return context.get_dummy_value() if void else result

        return signature.return_type(types.int64, arguments), lower

    return call


call_prelude = caller(compiler.PRELUDE)
call_body = caller(compiler.BODY)
call_sum_of_squares = caller(compiler.SUM_OF_SQUARES)
call_runs = caller(compiler.RUNS)
TASK = types.void(types.int64, types.int64)
call_task = caller(TASK)
call_yield = caller(types.int32())


def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])


@intrinsic
def fetch_add(typing_context: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add to `counters[index]` atomically, and return what it held."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = _element(context, builder, signature, values)
        return builder.atomic_rmw("add", counter, values[2], "acq_rel")

    return types.int64(counters, types.intp, types.int64), lower


@intrinsic
def peek(typing_context: Any, counters: Any, index: Any) -> Any:
    """Read `counters[index]`, and see all that was written before it was last added to."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_element(context, builder, signature, values), "acquire", 8)

    return types.int64(counters, types.intp), lower


@intrinsic
def pointer_to(typing_context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), lower


@intrinsic
def clear(typing_context: Any, address: Any, length: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cgutils.memset(builder, builder.inttoptr(values[0], cgutils.voidptr_t), values[1], 0)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), lower
