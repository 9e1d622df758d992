"""8-bit state, on the array API. `config/blocks.py` says where the bytes lie.

A value is first rounded to a float32 with 3 bits of mantissa. Its code is its exponent and those
bits, less the block's scale, which is the power of two that gives the largest value one of the top
eight codes. So coding a block again loses nothing, but for values that fall below its range:
2**-15 of the largest if there is a sign, and 2**-31 if not. The code 0 is zero.
"""

from typing import Any

from updaters.arrays import Geometry
from updaters.config.blocks import BLOCK, HEADER, Blocks, bytes_for
from updaters.step.plan import AnyArray
from updaters.step.rounding import rounded

CUT_BITS = 20  # of a float32's mantissa
MAGNITUDE = 0x7FF  # what is left of it, without the sign


def cut_bits(rounding: str) -> int:
    """For one of the 8-bit codes, or "bfloat16"."""
    return 16 if rounding == "bfloat16" else CUT_BITS


def levels_of(encoding: str) -> int:
    """The highest code."""
    return 255 if encoding == "unsigned" else 127


def rows_have_own_blocks(geometry: Geometry) -> bool:
    """Whether a row of the first axis can be coded without the others."""
    return Blocks.of(geometry).by_rows and geometry.axes[0] == 0


def nearest(xp: Any, values: AnyArray) -> AnyArray:
    """float32 values, rounded to the nearest that have a code."""
    return rounded(xp, values, 2 ** (CUT_BITS - 1), CUT_BITS)


def codes_of(xp: Any, values: AnyArray, encoding: str) -> tuple[AnyArray, AnyArray]:
    """The codes and the scale, as int32, of rounded float32 values. A block lies along the last axis."""
    bits = values.view(xp.int32) >> CUT_BITS
    magnitudes = bits & MAGNITUDE
    top = xp.max(magnitudes, axis=-1, keepdims=True)
    base = xp.clip((top | 7) - levels_of(encoding), min=0)
    lowest = xp.zeros_like(top) if encoding == "momentum" else xp.clip(magnitudes, max=1)
    codes = xp.maximum(magnitudes - base, lowest)
    return codes if encoding == "unsigned" else codes | (bits >> 4 & 0x80), base


def values_of(xp: Any, codes: AnyArray, base: AnyArray, encoding: str) -> AnyArray:
    magnitudes = codes & levels_of(encoding)
    bits = (magnitudes + base * xp.clip(magnitudes, max=1)) << CUT_BITS | (codes ^ magnitudes) << 24
    return bits.view(xp.float32)


def encoded(xp: Any, values: AnyArray, blocks: Blocks, encoding: str) -> AnyArray:
    """The bytes of a flat piece of float32 values, which have been rounded already."""
    rows, width = blocks.grid(values.shape[0])
    grid, parts = xp.reshape(values, (rows, width)), []
    for start, count, size in _runs_of_blocks(width):
        each = xp.reshape(grid[:, start : start + count * size], (rows, count, size))
        codes, base = codes_of(xp, each, encoding)
        zero = xp.zeros_like(base)
        block = [zero, zero, base << 4 & 0xFF, base >> 4, codes, *[zero] * (-size % 4)]
        joined = xp.concat([xp.astype(x, xp.uint8) for x in block], axis=-1)
        parts.append(xp.reshape(joined, (rows, count * bytes_for(size))))
    return xp.reshape(xp.concat(parts, axis=1), (-1,)) if parts else xp.astype(values, xp.uint8)


def decoded(xp: Any, stored: AnyArray, count: int, blocks: Blocks, encoding: str) -> AnyArray:
    """The `count` float32 values of a flat piece."""
    rows, width = blocks.grid(count)
    grid, parts = xp.reshape(stored, (rows, bytes_for(width))), []
    for start, number, size in _runs_of_blocks(width):
        run = grid[:, bytes_for(start) :][:, : number * bytes_for(size)]
        each = xp.astype(xp.reshape(run, (rows, number, bytes_for(size))), xp.int32)
        base, codes = each[..., 2:3] >> 4 | each[..., 3:4] << 4, each[..., HEADER : HEADER + size]
        parts.append(xp.reshape(values_of(xp, codes, base, encoding), (rows, number * size)))
    if not parts:
        return xp.astype(stored, xp.float32)
    return xp.reshape(xp.concat(parts, axis=1), (-1,))


def _runs_of_blocks(width: int) -> list[tuple[int, int, int]]:
    """The start, the number and the size of a row's full blocks, and of its short one."""
    full, rest = divmod(width, BLOCK)
    return [run for run in ((0, full, BLOCK), (full * BLOCK, 1, rest)) if run[1] and run[2]]
