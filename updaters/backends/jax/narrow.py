"""State in bfloat16 and in 8 bits, as arrays of the parameter's shape, which shard like it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from updaters.arrays import FLOAT32, Geometry, Shape
from updaters.config.blocks import BLOCK, Blocks
from updaters.step import encoding, rounding
from updaters.step.plan import AnyArray


class Coded(NamedTuple):
    """A slot in 8 bits."""

    codes: AnyArray
    scales: AnyArray
    """One for each block of each row."""


def encoded(values: AnyArray, kind: str) -> Coded:
    """Of float32 values that have been rounded already."""
    codes, scales = encoding.codes_of(jnp, _in_blocks(values), kind)
    return Coded(_shaped(codes, values.shape).astype(jnp.uint8), scales[..., 0].astype(jnp.int16))


def decoded(stored: Coded, kind: str) -> AnyArray:
    codes, scales = (x.astype(jnp.int32) for x in (_in_blocks(stored.codes), stored.scales))
    return _shaped(encoding.values_of(jnp, codes, scales[..., None], kind), stored.codes.shape)


def constant(value: float, shape: Shape, kind: str) -> Coded:
    """With one code, for all the values."""
    code, scale = encoding.codes_of(jnp, encoding.nearest(jnp, jnp.full(1, value, FLOAT32)), kind)
    return Coded(code[0].astype(jnp.uint8), jnp.full(shape_of_scales(shape), scale[0], jnp.int16))


def shape_of_scales(shape: Shape) -> Shape:
    rows, width = _grid(shape)
    return rows, -(-width // BLOCK)


def _grid(shape: Shape) -> tuple[int, int]:
    return Blocks.of(Geometry.ordered(shape)).grid(math.prod(shape))


def _in_blocks(x: AnyArray) -> AnyArray:
    """Zeros fill a row's last block, and leave its scale alone."""
    rows, width = _grid(x.shape)
    size = min(width, BLOCK)
    return jnp.pad(x.reshape(rows, width), ((0, 0), (0, -width % size))).reshape(rows, -1, size)


def _shaped(blocks: AnyArray, shape: Shape) -> AnyArray:
    rows, width = _grid(shape)
    return blocks.reshape(rows, -1)[:, :width].reshape(shape)


def rounded(values: AnyArray, key: AnyArray, kind: str) -> AnyArray:
    """Stochastically, to float32 values that this kind of stream can hold."""
    positions = jnp.arange(values.size, dtype=jnp.int32).reshape(values.shape)
    cut = encoding.cut_bits(kind)
    return rounding.rounded(jnp, values.astype(FLOAT32), rounding.noise(positions, key, cut), cut)


def keys_of(seeds: Sequence[Any], offsets: Sequence[int], counts: AnyArray) -> AnyArray:
    """`rounding.key_of` for each sum, as int32. A seed is given as its upper 32 bits."""
    upper, lower = (
        np.array(x, np.uint32) for x in zip(*(divmod(x, 2**32) for x in offsets), strict=True)
    )
    low = lower + counts.astype(jnp.uint32)
    seed = _Wide(upper + jnp.asarray(seeds).astype(jnp.uint32) + (low < lower), low)
    return rounding.key_of(seed).low.view(jnp.int32)


class _Wide:
    """Numbers of 64 bits, which JAX lacks by default, with the operators that `key_of` uses."""

    def __init__(self, high: AnyArray, low: AnyArray) -> None:
        self.high, self.low = high, low

    def __mod__(self, modulus: int) -> "_Wide":
        return self  # of 2**64

    def __xor__(self, other: "_Wide") -> "_Wide":
        return _Wide(self.high ^ other.high, self.low ^ other.low)

    def __rshift__(self, bits: int) -> "_Wide":
        return _Wide(self.high >> bits, self.low >> bits | self.high << (32 - bits))

    def __mul__(self, factor: int) -> "_Wide":
        high, low = map(np.uint32, divmod(factor, 2**32))
        (a, b), (c, d) = ((x >> 16, x & np.uint32(0xFFFF)) for x in (self.low, low))
        middle = a * d + (b * d >> 16)
        carried = a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16)
        return _Wide(carried + self.high * low + self.low * high, self.low * low)
