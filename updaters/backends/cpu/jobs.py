"""Lays one pass of a trace over one parameter's memory, and cuts it into parts for threads."""

import math
from typing import NamedTuple

from updaters.arrays import Geometry
from updaters.config.blocks import Blocks
from updaters.config.slots import CODES
from updaters.step.axes import size_of
from updaters.step.plan import Recipe
from updaters.step.trace import Pass, Trace

# These are part of the result: changing them changes the last bits of every sum.
_PART, _MOST_PARTS, _GRANULE = 65_536, 256, 64
_ROOM = 32  # a parameter has this many values for each that its parts' own sums take


class Walk(NamedTuple):
    """The pass's domain in memory order, with neighbouring axes merged wherever they can be."""

    lengths: list[int]
    """At least two. The last is that of a run, along which an array stands or moves by one."""
    strides: list[list[int]]
    """For each array."""
    standing: tuple[int, ...]
    parts: int
    granule: int
    """Parts begin at multiples of this."""
    adds_in_place: bool
    """Whether no two parts add to the same value, so that they need no sums of their own."""


def walk(traced: Trace, each: Pass, recipe: Recipe, geometry: Geometry) -> Walk:
    (shape, order), geometries = geometry, recipe.geometries(geometry)
    stored, sums = each.body.stored, each.body.added_to
    used = {*each.body.loaded, *stored, *sums}
    orders = [x.axes for x in geometries] + [order] * len(traced.sums)

    def stride(array: int, axis: int) -> int:
        domain, own = traced.domains[array], orders[array]
        if array not in used or axis not in domain:
            return 0
        return math.prod(shape[x] for x in own[own.index(axis) + 1 :] if x in domain)

    lengths: list[int] = []
    columns: list[list[int]] = []
    by_rows = takes_rows(traced, geometry) and bool(each.domain)
    for axis in (axis for axis in order if axis in each.domain):
        column = [stride(array, axis) for array in range(len(orders))]
        if len(lengths) > by_rows and columns[-1] == [x * shape[axis] for x in column]:
            lengths[-1], columns[-1] = lengths[-1] * shape[axis], column
        else:
            lengths, columns = [*lengths, shape[axis]], [*columns, column]
    if len(lengths) <= by_rows or max(columns[-1]) > 1:
        lengths, columns = [*lengths, 1], [*columns, [0] * len(orders)]
    if len(lengths) < 2:
        lengths, columns = [1, *lengths], [[0] * len(orders), *columns]

    size = math.prod(lengths)
    parts = min(max(size // _PART, 1), _MOST_PARTS)
    in_place = parts == 1 or all(columns[0][array] for array in sums)
    if not in_place:
        parts = min(
            parts, max(size // (_ROOM * sum(size_of(traced.domains[x], geometry) for x in sums)), 1)
        )
    standing = tuple(sorted(array for array in used - stored if not columns[-1][array]))
    granule = (
        size // lengths[0] if lengths[0] > 1 and (by_rows or (in_place and sums)) else _GRANULE
    )
    if any(recipe.roundings[array] in CODES for array in stored):
        granule = Blocks.of(geometry).unit
    return Walk(
        lengths, [*map(list, zip(*columns, strict=True))], standing, parts, granule, in_place
    )


def takes_rows(traced: Trace, geometry: Geometry) -> bool:
    """Whether its walks can follow a sparse gradient's rows."""
    return traced.keeps_rows_apart and geometry.axes[:1] == (0,)
