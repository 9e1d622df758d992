"""A run as plain data: what is written, and what adapters hand over without a file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import Array


class Snapshot(NamedTuple):
    run: dict[str, Any]
    """The fields of a `RunRecord`."""
    buffers: dict[str, Array]
    """Flat arrays, which may be the live ones."""
    extents: Mapping[str, list[list[int]]]
    """For buffers held only in part: the [start, count] of each extent, which lie end to end."""

    def copied(self, spare: dict[str, Array] | None = None) -> "Snapshot":
        """One that the run can no longer change. It takes the `spare` arrays that fit."""
        copies = {}
        for name, flat in self.buffers.items():
            copy = spare.pop(name, None) if spare else None
            if copy is None or (copy.size, copy.dtype) != (flat.size, flat.dtype):
                copy = np.empty(flat.size, flat.dtype)
            copy[:] = flat
            copies[name] = copy
        return self._replace(buffers=copies)
