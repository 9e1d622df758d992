"""Has numba compile the generated code, and cache it on disk."""

import hashlib
import platform
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import numba
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from updaters.arrays import FLOAT16, DType
from updaters.backends.cpu import codegen
from updaters.config.schedule import Schedule
from updaters.errors import ConfigError, LayoutError
from updaters.step import maths
from updaters.step.maths import Recipe

F = TypeVar("F", bound=Callable[..., Any])

PRELUDE = types.void(*[types.int64] * 3, *[types.float64] * 4)
BODY = types.void(*[types.int64] * 7)
SUM_OF_SQUARES = types.float64(*[types.int64] * 3)

_lock = threading.Lock()
_compiled: dict[str, Any] = {}  # also keeps the code alive, since callers hold only its address


class Kernel(NamedTuple):
    """The addresses of one recipe's machine code, and what it must be given."""

    prelude: int
    body: int
    inputs: tuple[float | Schedule, ...]
    coefficients: int
    reads_weights: bool


@lru_cache(maxsize=1024)
def kernel(recipe: Recipe) -> Kernel:
    try:
        trace = maths.trace(recipe)
        return Kernel(
            _compile(_prelude, PRELUDE, codegen.prelude, trace.prelude),
            body(trace.body, recipe.dtypes, recipe.work_dtype),
            trace.inputs,
            len(trace.prelude.results),
            ("load", maths.WEIGHTS) in trace.body.instructions,
        )
    except ConfigError as error:
        raise ConfigError(f"{recipe.settings.updater.type}.update: {error}") from error


def body(code: Any, dtypes: tuple[DType | None, ...], work_dtype: DType) -> int:
    return _compile(_body, BODY, codegen.body, code, dtypes, work_dtype)


@cache
def sum_of_squares(dtype: DType) -> int:
    if dtype == FLOAT16 and platform.machine().lower() in ("x86_64", "amd64"):
        features = cpu_target.target_context.codegen().magic_tuple()[2]
        if "+f16c" not in features:  # LLVM would call a routine that is not there
            raise LayoutError("float16 needs a CPU with F16C instructions. Use bfloat16.")
    return _compile(_sum_of_squares, SUM_OF_SQUARES, codegen.sum_of_squares, dtype)


def compiled(function: F) -> F:
    """`numba.njit`, without the GIL and cached."""
    return cast(F, _cached(numba.njit, function, "", nogil=True))


def c_function(function: Any, signature: Any, key: str = "") -> Any:
    """`numba.cfunc`, cached."""
    return _cached(partial(numba.cfunc, signature), function, key)


def _cached(decorator: Callable[..., Any], function: Any, key: str, **options: Any) -> Any:
    # numba names cache files after the function and notices changes to its own file only. A name
    # per variant keeps stale code out, and processes that compile at once out of each other's files.
    digest = hashlib.sha256(_sources() + key.encode()).hexdigest()[:20]
    function.__qualname__ = f"{function.__name__}_{digest}"
    try:
        return decorator(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # neither the install nor the user's cache folder can be written
        return decorator(error_model="numpy", **options)(function)


@cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def _compile(template: Any, signature: Any, generate: Callable[..., Any], *details: Any) -> int:
    """A C function whose whole code is what `generate` writes."""
    key = repr((template.__name__, details))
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
            _compiled[key] = c_function(function, signature, key)
        return cast(int, _compiled[key].address)


_generated: Any = None  # each copy of a template below has its own


def _prelude(
    inputs: int, scalars: int, out: int, t: float, i: float, rate: float, scale: float
) -> None:
    _generated((inputs, scalars, out, t, i, rate, scale))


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


def _sum_of_squares(base: int, start: int, length: int) -> Any:
    return _generated((base, start, length))
