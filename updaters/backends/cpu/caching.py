"""numba's decorators, with a cache on disk that can only ever cost a compilation."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.sigutils import normalize_signature

from updaters.config import blocks
from updaters.step import clipping, encoding, judge, rounding, spikes, trace

F = TypeVar("F", bound=Callable[..., Any])


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """numba's own raises, from then on, if a file is cut short or another user's, or the disk is full."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


def compiled(function: F) -> F:
    """`numba.njit`, without the GIL."""
    return cast(F, _cached(numba.njit(nogil=True, error_model="numpy")(function), function, ""))


def c_function(function: Any, signature: Any, key: str = "") -> Any:
    """`numba.cfunc`. `key` tells apart the functions that have one source."""
    made = CFunc(function, normalize_signature(signature), {}, {"error_model": "numpy"})
    _cached(made, function, key).compile()
    return made


def _cached(self: Any, function: Any, key: str) -> Any:
    """As the `enable_caching` method of numba's functions."""
    # numba names cache files after the function and notices changes to its own file only. A name
    # per variant keeps stale code out, and processes that compile at once out of each other's files.
    digest = hashlib.sha256(_sources() + key.encode()).hexdigest()[:20]
    function.__qualname__ = f"{function.__name__}_{digest}"
    with suppress(RuntimeError):  # neither the install nor the user's cache folder can be written
        self._cache = _ForgivingCache(function)
    return self


@cache
def _sources() -> bytes:
    """All that goes into machine code other than by a trace."""
    shared = [
        Path(x.__file__ or "") for x in (blocks, clipping, encoding, judge, rounding, spikes, trace)
    ]
    return b"".join(map(Path.read_bytes, [*sorted(Path(__file__).parent.glob("*.py")), *shared]))
