"""One array of one parameter, or this process's shard of it."""

from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import FLOAT32, Array
from updaters.backends.host import HOST
from updaters.config.blocks import Blocks
from updaters.config.slots import Slot
from updaters.config.updater import FROM_WEIGHTS
from updaters.step import encoding


class Part(NamedTuple):
    """The values of an array in the range `piece`: flat, in memory order, and encoded if in 8 bits."""

    slot: Slot
    piece: range
    flat: Any
    block: Array | None = None
    """The allocation that it was cut from."""

    @classmethod
    def whole(cls, slot: Slot, flat: Any) -> "Part":
        return cls(slot, range(slot.geometry.size), flat)

    @property
    def is_whole(self) -> bool:
        return len(self.piece) == self.slot.geometry.size

    def within(self, piece: range) -> Any:
        """A view of the stored values in a sub-range."""
        if piece == self.piece:
            return self.flat
        if not self.slot.is_coded:
            return self.flat[piece.start - self.piece.start : piece.stop - self.piece.start]
        origin, start, stop = map(self.slot.offset, (self.piece.start, piece.start, piece.stop))
        return self.flat[start - origin : stop - origin]

    def values(self) -> Array:
        """The flat array itself, or a read-only decoded copy if it holds 8-bit codes."""
        if not self.slot.is_coded:
            stored: Array = self.flat
            return stored
        blocks, codes = Blocks.of(self.slot.geometry), np.asarray(self.flat)
        values: Array = encoding.decoded(
            HOST.namespace, codes, len(self.piece), blocks, str(self.slot.encoding)
        )
        values.flags.writeable = False
        return values

    def shaped(self) -> Array:
        """Its values in the array's shape. A shard stays flat."""
        return self.slot.geometry.view(self.values()) if self.is_whole else self.values()

    def assign(self, values: Any) -> None:
        """Store flat values, rounded to nearest."""
        if self.slot.is_coded:
            xp, blocks = HOST.namespace, Blocks.of(self.slot.geometry)
            nearest = encoding.nearest(xp, np.ascontiguousarray(values, FLOAT32))
            values = encoding.encoded(xp, nearest, blocks, str(self.slot.encoding))
        self.flat[...] = values

    def initialize(self, weights: Array | None) -> None:
        initial = self.slot.initial
        if self.slot.is_coded and initial:
            self.assign(np.full(len(self.piece), initial, FLOAT32))
        else:
            self.flat[...] = weights if initial is FROM_WEIGHTS else initial
