"""The noise that rounds bfloat16 state without bias. It follows from name, step and position.

Element `i` gets the upper 16 of the 32 bits `i * STRIDE + key`. They are added to the lower 16
bits of its float32, which are then cut off.
"""

import zlib

STRIDE = 0x9E3779B1  # 2**32 over the golden ratio, which spreads the noise evenly over elements
STREAM_STRIDE = 0x9E3779B97F4A7C15
MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's finaliser


def seed_of(name: str) -> int:
    """To which a step's number is added."""
    return zlib.crc32(name.encode()) >> 8 << 32


def key_of(seed: int) -> int:
    """Consecutive seeds get unrelated keys."""
    key = seed % 2**64
    for shift, factor in MIXERS:
        key = (key ^ key >> shift) * factor % 2**64
    return key >> 32
