"""Where the values of an 8-bit slot lie. `step/encoding.py` says what the bytes mean.

A block is a 4-byte scale, then up to 256 codes, padded to a multiple of 4. No block spans two rows,
unless the rows are so short that their scales would outweigh them.
"""

from typing import NamedTuple

from updaters.arrays import Geometry

BLOCK, HEADER = 256, 4
_SHORTEST_ROW = 16


def bytes_for(values: int) -> int:
    """Of consecutive blocks, the last of which may be short."""
    return HEADER * -(-values // BLOCK) + values + -values % 4


class Blocks(NamedTuple):
    """How one tensor is cut into blocks."""

    width: int
    """Of a row in memory, or else the size of the whole tensor."""
    by_rows: bool

    @classmethod
    def of(cls, geometry: Geometry) -> "Blocks":
        rows = geometry.shape[geometry.axes[0]] if geometry.shape else 1
        width = geometry.size // max(rows, 1)
        return cls(width, True) if width >= _SHORTEST_ROW else cls(max(geometry.size, 1), False)

    @property
    def unit(self) -> int:
        """A piece begins at a multiple of this."""
        return self.width if self.by_rows else BLOCK

    def offset(self, position: int) -> int:
        """Of the block that begins at this value, or of the end."""
        rows, column = divmod(position, self.width)
        return rows * bytes_for(self.width) + bytes_for(column)

    def grid(self, count: int) -> tuple[int, int]:
        """The rows of a piece with so many values, and their length."""
        return (count // self.width, self.width) if self.by_rows else (1, count)
