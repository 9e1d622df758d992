"""Has numba compile the generated code."""

import platform
import threading
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple, cast

from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from updaters.arrays import FLOAT16, FLOAT32, FLOAT64, DType
from updaters.backends.cpu import codegen
from updaters.backends.cpu.caching import c_function
from updaters.backends.cpu.run_writer import Loop
from updaters.errors import LayoutError
from updaters.step.plan import Recipe
from updaters.step.trace import Pass, Trace

PRELUDE = types.void(*[types.int64] * 5, *[types.float64] * 5)
BODY = types.void(*[types.int64] * 7)
RUNS = types.void(*[types.int64] * 7)
SUM_OF_SQUARES = types.float64(*[types.int64] * 3)

_lock = threading.Lock()
_compiled: dict[object, Any] = {}  # also keeps the code alive, since callers hold only its address


class Kernel(NamedTuple):
    """The addresses of one recipe's machine code, and what it must be given."""

    prelude: int
    body: int
    inputs: tuple[float, ...]
    coefficients: int


def kernel(recipe: Recipe, traced: Trace, masked: bool) -> Kernel:
    """For an elementwise trace."""
    (only,) = traced.passes
    loop = _loop(recipe, only, recipe.dtypes + (FLOAT32,) * masked)
    body = _compile(_body, BODY, codegen.body, loop)
    return Kernel(prelude(only), body, traced.inputs, len(only.prelude.results))


def prelude(each: Pass) -> int:
    return _compile(_prelude, PRELUDE, codegen.prelude, each.prelude)


def runs(recipe: Recipe, traced: Trace, each: Pass, standing: tuple[int, ...]) -> int:
    loop = _loop(recipe, each, recipe.dtypes + (FLOAT64,) * len(traced.sums))
    return _compile(_runs, RUNS, codegen.runs, loop._replace(standing=standing))


def _loop(recipe: Recipe, each: Pass, dtypes: tuple[DType | None, ...]) -> Loop:
    offsets = tuple(map(recipe.noise_offset, range(len(recipe.dtypes))))
    return Loop(
        each.body, dtypes, FLOAT64 if each.wide else recipe.work_dtype, recipe.roundings, offsets
    )


@cache
def sum_of_squares(dtype: DType) -> int:
    if dtype == FLOAT16 and platform.machine().lower() in ("x86_64", "amd64"):
        features = cpu_target.target_context.codegen().magic_tuple()[2]
        if "+f16c" not in features:  # LLVM would call a routine that is not there
            raise LayoutError("float16 needs a CPU with F16C instructions. Use bfloat16.")
    return _compile(_sum_of_squares, SUM_OF_SQUARES, codegen.sum_of_squares, dtype)


def _compile(template: Any, signature: Any, generate: Callable[..., Any], *details: Any) -> int:
    """A C function whose whole code is what `generate` writes."""
    key = template.__name__, details
    with _lock:
        if key not in _compiled:

            @intrinsic
            def generated(typing_context: Any, arguments: Any) -> Any:
                def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
                    unpacked = [builder.extract_value(values[0], i) for i in range(len(arguments))]
                    return generate(builder, unpacked, *details) or context.get_dummy_value()

                return signature.return_type(arguments), lower

            # A global, not a closure: numba would hash a closure, differently in each process.
            scope = {"__name__": __name__, "_generated": generated}
            function = FunctionType(template.__code__, scope)
            _compiled[key] = c_function(function, signature, repr(key))
        return cast(int, _compiled[key].address)


_generated: Any = None  # each copy of a template below has its own


def _prelude(
    inputs: int, scheduled: int, scalars: int, out: int, totals: int, t: float, i: float,
    scale: float, norm: float, clock: float,
) -> None:  # fmt: skip
    _generated((inputs, scheduled, scalars, out, totals, t, i, scale, norm, clock))


def _body(
    streams: int,
    coefficients: int,
    start: int,
    gradient_start: int,
    length: int,
    key: int,
    ahead: int,
) -> None:
    _generated((streams, coefficients, start, gradient_start, length, key, ahead))


def _runs(
    places: int, coefficients: int, rows: int, length: int, count: int, width: int, key: int
) -> None:
    _generated((places, coefficients, rows, length, count, width, key))


def _sum_of_squares(base: int, start: int, length: int) -> Any:
    return _generated((base, start, length))
