"""The noise that rounds narrow values without bias. It follows from name, step and position.

Element `i` gets the upper bits of the 32 bits `i * STRIDE + key`: as many as are cut off its float32,
to which they are first added.
"""

import zlib
from typing import Any

STRIDE = 0x9E3779B1  # 2**32 over the golden ratio, which spreads the noise evenly over elements
STREAM_STRIDE = 0x9E3779B97F4A7C15
MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's finaliser


def seed_of(name: str) -> int:
    """To which a step's number is added."""
    return zlib.crc32(name.encode()) >> 8 << 32


def key_of(seed: Any) -> Any:
    """Consecutive seeds get unrelated keys."""
    key = seed % 2**64
    for shift, factor in MIXERS:
        key = (key ^ key >> shift) * factor % 2**64
    return key >> 32


def signed(bits: int) -> int:
    """The int32 with these lower 32 bits."""
    return (bits + 2**31) % 2**32 - 2**31


def noise(positions: Any, key: Any, cut: int) -> Any:
    """For int32 arrays, whose arithmetic wraps around."""
    return (positions * signed(STRIDE) + key) >> (32 - cut) & (2**cut - 1)


def rounded(xp: Any, values: Any, noise: Any, cut: int) -> Any:
    """float32 values whose lowest `cut` bits are zero. A carry would spoil a NaN."""
    bits = xp.asarray((values.view(xp.int32) + noise) & -(2**cut))
    return xp.where(xp.isnan(values), values, bits.view(xp.float32))
