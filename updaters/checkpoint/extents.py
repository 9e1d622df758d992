"""Which file, or which array in memory, holds each range of a buffer."""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from updaters.arrays import Array
from updaters.checkpoint.container import Container
from updaters.checkpoint.contents import Flat, read
from updaters.errors import CheckpointError


class InMemory:
    """Reads like a `Container`."""

    def __init__(self, arrays: Mapping[str, Flat]) -> None:
        self._arrays = arrays
        self.buffers = {name: (flat.dtype, flat.size) for name, flat in arrays.items()}

    def read(self, name: str, start: int, out: Array) -> None:
        read(self._arrays[name], start, out)


Holder: TypeAlias = Container | InMemory


class Extent(NamedTuple):
    """A range of a buffer's values that one file, or one copy in memory, holds."""

    start: int
    """In the whole buffer."""
    size: int
    holder: Holder
    held_at: int


class Extents:
    """Finds which file holds each part of a buffer that may be split across shards."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.of: defaultdict[str, list[Extent]] = defaultdict(list)

    def add(self, buffer: str, extent: Extent) -> None:
        insort(self.of[buffer], extent, key=lambda x: x.start)

    def cover(self, buffer: str, size: int) -> bool:
        """Whether each of the buffer's values is held exactly once."""
        extents = self.of[buffer]
        return [0, *(x.start + x.size for x in extents)] == [*(x.start for x in extents), size]

    def held(self, buffer: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The start and the stop of each part of a range that is here."""
        extents = self.of[buffer]
        for index in range(
            max(bisect_right(extents, start, key=lambda x: x.start) - 1, 0), len(extents)
        ):
            if extents[index].start >= stop:
                return
            yield (
                max(start, extents[index].start),
                min(stop, extents[index].start + extents[index].size),
            )

    def locate(self, buffer: str, start: int, size: int) -> Iterator[tuple[Holder, int, int]]:
        """The holder, the place in it and the length of each part of a range."""
        extents, stop = self.of[buffer], start + size
        while start < stop:
            index = bisect_right(extents, start, key=lambda x: x.start) - 1
            if index < 0 or start >= extents[index].start + extents[index].size:
                raise CheckpointError(
                    f"{self._source} holds another rank's share of {buffer!r}. To change the number "
                    "of ranks, use save and restore."
                )
            extent = extents[index]
            length = min(stop, extent.start + extent.size) - start
            yield extent.holder, extent.held_at + start - extent.start, length
            start += length
