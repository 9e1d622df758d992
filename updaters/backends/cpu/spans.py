"""Cuts a step into spans of consecutive elements, and bundles those into tasks for threads.

A span is a row of: target, clock, start in the parameter, start in the gradient, length.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from updaters.arrays import Array, Geometry
from updaters.config.blocks import Blocks
from updaters.config.slots import CODES
from updaters.step.encoding import rows_have_own_blocks
from updaters.step.plan import Target

_SPAN = 16_384  # part of the result: changing it changes the last bits of every norm
EVERY_CLOCK = -1  # a span that is stepped once for each clock, by a masked loop
_LENGTH = 4
_SPAN_COST = 32  # in elements
_SMALLEST_TASK, _LARGEST_TASK, _TASKS = 32_768, 1_048_576, 64
_ELEMENTS_PER_HELPER = 131_072  # below this, waking a thread costs more than it saves


class Work(NamedTuple):
    """The spans of a step, bundled into tasks for the threads."""

    spans: Array
    tasks: Array
    """Where each task begins in `spans`, and where the last one ends."""
    partials: Array
    """Room for each span's sum of squares."""
    most_helpers: int


def bundle(tables: Sequence[Array]) -> Work:
    spans = tables[0] if len(tables) == 1 else np.concatenate([np.empty((0, 5), np.int64), *tables])
    tasks, helpers = tasks_of(spans[:, _LENGTH])
    return Work(spans, tasks, np.empty(len(spans)), helpers)


def tasks_of(costs: Array) -> tuple[Array, int]:
    """Where each task begins and the last one ends, and how many helpers are worth waking."""
    if (total := int(costs.sum())) <= _SMALLEST_TASK:
        return np.array([0, len(costs)], np.int64), 0
    ends = np.cumsum(costs)
    size = min(max(total // _TASKS, _SMALLEST_TASK), _LARGEST_TASK)
    cuts = np.searchsorted(ends, np.arange(size, total, size), side="right")
    return np.concatenate([[0], cuts, [len(costs)]]).astype(np.int64), total // _ELEMENTS_PER_HELPER


def is_coded(target: Target) -> bool:
    return any(encoding in CODES for encoding in target.encodings)


def rows_share_blocks(target: Target) -> bool:
    """Whether two threads that step different rows could write the same block of 8-bit state."""
    return is_coded(target) and not rows_have_own_blocks(target.geometry)


def _cuts(target: Target) -> Array:
    """Where its spans begin. In 8-bit state, that is where blocks do."""
    piece, blocks = target.piece, Blocks.of(target.geometry)
    if not (is_coded(target) and blocks.by_rows):
        return np.arange(piece.start, piece.stop, _SPAN)
    rows = np.arange(piece.start, piece.stop, max(_SPAN // blocks.width, 1) * blocks.width)
    return np.ravel(rows[:, None] + np.arange(0, blocks.width, _SPAN))


def is_masked(target: Target) -> bool:
    """Whether its rows change clocks so often in memory that a pass for each clock costs less."""
    if target.row_clocks is None:
        return False
    if rows_share_blocks(target):
        return True
    changes = np.count_nonzero(np.diff(target.row_clocks, prepend=-1))
    runs = changes * _runs_of_a_row(target.geometry)[0]
    return bool(runs * _SPAN_COST > len(target.clocks) * target.geometry.size)


def mask_of(target: Target) -> Array:
    """The clock of each element of its piece."""
    assert target.row_clocks is not None
    runs, width = _runs_of_a_row(target.geometry)
    clocks = np.tile(np.repeat(target.row_clocks.astype(np.float32), width), runs)
    return clocks[target.piece.start : target.piece.stop]


def dense(index: int, target: Target) -> Array:
    """The spans of a whole gradient."""
    piece, clock = target.piece, target.clocks.start
    is_one = 0 < len(piece) <= _SPAN and target.row_clocks is None and not any(target.encodings)
    if is_one or target.settings.frozen:  # a frozen one's gradient is at most cleared
        return np.array([(index, clock, piece.start, 0, len(piece))], np.int64)
    if target.row_clocks is None or is_masked(target):
        clock = clock if target.row_clocks is None else EVERY_CLOCK
        cuts = pairwise([*_cuts(target).tolist(), piece.stop])
        table = [(index, clock, at, at - piece.start, end - at) for at, end in cuts]
        return np.array(table, np.int64).reshape(-1, 5)
    first_rows = np.flatnonzero(np.diff(target.row_clocks, prepend=-1))
    runs, _ = _runs_of_a_row(target.geometry)
    run_starts = _row_starts(target.geometry, first_rows)
    run_clocks = np.tile(target.row_clocks[first_rows], runs)
    inside = run_starts[(run_starts > piece.start) & (run_starts < piece.stop)]
    starts = np.union1d(inside, _cuts(target))
    clocks = clock + run_clocks[np.searchsorted(run_starts, starts, side="right") - 1]
    return _table(index, clocks, starts, starts - piece.start, np.diff(starts, append=piece.stop))


def sparse(index: int, target: Target, rows: Array) -> Array:
    """The spans of distinct `rows`, whose gradients lie in the parameter's axis order."""
    runs, width = _runs_of_a_row(target.geometry)
    clocks: Array | int = target.clocks.start
    if target.row_clocks is not None:
        clocks += np.tile(target.row_clocks[rows], runs)
    starts = _row_starts(target.geometry, rows)
    return _table(index, clocks, starts, np.arange(len(starts)) * width, width)


def to_measure(index: int, size: int) -> Array:
    """Spans that say only where a gradient's values lie."""
    starts = np.arange(0, size, _SPAN)
    return _table(index, 0, starts, starts, np.minimum(_SPAN, size - starts))


def _runs_of_a_row(geometry: Geometry) -> tuple[int, int]:
    """Into how many separate runs a row falls in memory, and their length. In C order, one."""
    sizes = [geometry.shape[axis] for axis in geometry.axes]
    place = geometry.axes.index(0)
    return math.prod(sizes[:place]), math.prod(sizes[place + 1 :])


def _row_starts(geometry: Geometry, rows: Array) -> Array:
    runs, width = _runs_of_a_row(geometry)
    starts: Array = (np.arange(runs)[:, None] * geometry.shape[0] + rows) * width
    return starts.reshape(-1)


def _table(index: int, clocks: Array | int, starts: Array, *rest: Array | int) -> Array:
    table = np.empty((len(starts), 5), np.int64)
    for column, values in enumerate((index, clocks, starts, *rest)):
        table[:, column] = values
    return table
