"""Runs the driver on another library's OpenMP threads.

After each of its own operations, torch's threads spin for milliseconds. A helper of ours would
have to fight them for a core, while they are awake already and have the gradients in their caches.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from updaters.backends.cpu import driver
from updaters.backends.cpu.caching import c_function, compiled
from updaters.backends.cpu.intrinsics import caller
from updaters.backends.cpu.threads import OpenMpThreads

_call_parallel = caller(types.void(types.int64, types.int64, types.uint32, types.uint32))


@intrinsic
def _on_stack(typing_context: Any, arguments: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), cgutils.intp_t)

    return types.int64(driver.ARGUMENTS), lower


@intrinsic
def _arguments_at(typing_context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], context.get_value_type(driver.ARGUMENTS).as_pointer())
        context.nrt.incref(builder, driver.ARGUMENTS, arguments := builder.load(pointer))
        return arguments

    return driver.ARGUMENTS(types.int64), lower


def _join(address: int) -> None:
    driver.step(*_arguments_at(address))


_JOIN = c_function(_join, types.void(types.int64))


@compiled
def _launch(parallel: int, threads: int, join: int, *arguments: Any) -> tuple[float, bool]:
    _call_parallel(parallel, (join, _on_stack(arguments), threads, 0))
    return driver.step(*arguments)  # which finds the work done, and returns its result


def step(threads: OpenMpThreads, arguments: tuple[Any, ...]) -> tuple[float, bool]:
    return _launch(*threads, _JOIN.address, *arguments)
