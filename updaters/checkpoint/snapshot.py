"""A run as plain data: what is written, and what adapters hand over without a file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from updaters.arrays import Array


class Snapshot(NamedTuple):
    run: dict[str, Any]
    """The fields of a `RunRecord`."""
    buffers: dict[str, Array]
    """Flat arrays, which may be the live ones."""
    extents: Mapping[str, list[list[int]]]
    """For buffers held only in part: the [start, count] of each extent, which lie end to end."""
