"""Turns source into Triton functions. Only this file imports Triton."""

import linecache
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
import xxhash
from triton.language.extra import libdevice

from updaters.backends.triton.writer import LIBRARY_NAMES, Source

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)


class _NumpyLibrary:
    """What stands in for libdevice under Triton's interpreter, which lacks it."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(np, {y: x for x, y in LIBRARY_NAMES.items()}.get(name, name))

        def call(*operands: Any) -> Any:
            result = operands[0] + operands[-1]  # a new tensor, of the right shape
            result.handle.data[...] = function(*(x.handle.data for x in operands))
            return result

        return call


@cache
def kernel(source: Source) -> Any:
    name = f"<updaters kernel {xxhash.xxh3_64_hexdigest(source.text.encode())}>"
    # Triton reads a function's source back, as a traceback does.
    linecache.cache[name] = len(source.text), None, source.text.splitlines(keepends=True), name
    library = _NumpyLibrary() if IS_INTERPRETED else libdevice
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "library": library}
    exec(compile(source.text, name, "exec"), scope)
    return triton.jit(scope["kernel"])


def options(source: Source) -> dict[str, Any]:
    """Products and sums are not fused, so that they round as on the other back ends."""
    # Left to itself, NVIDIA's assembler spills a few values to fit one more program in.
    registers = {} if torch.version.hip else {"maxnreg": 128}
    return {"num_warps": source.warps, "enable_fp_fusion": False, **registers}


def launch(source: Source, programs: int, *arguments: Any) -> None:
    """On the current stream. With no programs, it is only compiled."""
    kernel(source)[(programs,)](*arguments, **options(source))
