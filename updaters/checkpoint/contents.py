"""What goes into a checkpoint, as plain data and arrays."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from updaters.arrays import Array, DType


class Joined:
    """Flat arrays that lie apart, such as a torch model's weights, and count as one."""

    def __init__(self, dtype: DType, parts: Sequence[Array]) -> None:
        self.dtype, self._parts = dtype, [part for part in parts if part.size]
        self._starts = [0, *accumulate(part.size for part in self._parts)]
        self.size = self._starts[-1]
        self.nbytes = self.size * dtype.itemsize

    def read(self, start: int, out: Array) -> None:
        index, done = bisect_right(self._starts, start) - 1, 0
        while done < out.size:
            values = self._parts[index][start + done - self._starts[index] :][: out.size - done]
            out[done : done + values.size] = values
            index, done = index + 1, done + values.size


Flat: TypeAlias = Array | Joined


def read(flat: Flat, start: int, out: Array) -> Array:
    if isinstance(flat, Joined):
        flat.read(start, out)
    else:
        out[:] = flat[start : start + out.size]
    return out


class Contents(NamedTuple):
    """A checkpoint in memory, ready to be written."""

    run: dict[str, Any]
    """The fields of a `RunRecord`."""
    buffers: dict[str, Any]
    """Each a `Flat`, which may be live."""
    extents: Mapping[str, list[list[int]]]
    """For buffers held only in part: the [start, count] of each extent, which lie end to end."""

    def copied(self, spare: dict[str, Array] | None = None) -> "Contents":
        """A copy that the run can no longer change. It reuses the `spare` arrays that fit."""
        copies = {}
        for name, flat in self.buffers.items():
            copy = spare.pop(name, None) if spare else None
            if copy is None or (copy.size, copy.dtype) != (flat.size, flat.dtype):
                copy = np.empty(flat.size, flat.dtype)
            copies[name] = read(flat, 0, copy)
        return self._replace(buffers=copies)
