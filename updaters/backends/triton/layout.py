"""Cuts targets' passes into tiles, and gathers those that one kernel runs into one launch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import FLOAT64, Geometry
from updaters.backends.triton import source
from updaters.backends.triton.source import KEPT, SUMMED_PER_PART, Access, Loop
from updaters.backends.triton.writer import Source
from updaters.config.blocks import BLOCK, Blocks, bytes_for
from updaters.step.axes import size_of
from updaters.step.plan import GRADIENT, AnyArray, Plan, Recipe, Target
from updaters.step.protocols import Device
from updaters.step.trace import Code, Pass, Phase, Trace

_SQUARES = Code((("load", GRADIENT),), ((("squares", 1), 0),))
_ROWS_TO_MEASURE, _MERGED_AT_ONCE = 32, 256
_ROWS_OF_CODES = 4  # more would not fit the registers
_LONG = 2**30  # values. The last tile reaches past the end, so this leaves 32 bits some room.
_PRELUDES, _BODIES, _MERGES = range(3)


class Launch(NamedTuple):
    """One kernel, with the tiles that it is launched over."""

    source: Source
    tiles: AnyArray
    """For each program, its job and which tile of that."""
    jobs: AnyArray


class Fused(NamedTuple):
    """A parameter that the fused kernels step."""

    recipe: Recipe
    trace: Trace
    fields: Mapping[str, int]
    """Where its numbers lie in the step's tables."""


class _Room(int):
    """A place in the launches' own float64 array, whose address is not known yet."""


class Launches:
    """In the order that they run in. `room` holds their coefficients, sums and parts of sums."""

    def __init__(self, device: Device) -> None:
        self._device, self._size = device, 0
        self._jobs: defaultdict[tuple[Phase, int, Source], list[tuple[Mapping[str, Any], int]]] = (
            defaultdict(list)
        )

    def reserve(self, count: int) -> _Room:
        self._size += count
        return _Room(self._size - count)

    def add(self, phase: Phase, stage: int, kernel: Source, fields: Any, tiles: int) -> None:
        self._jobs[phase, stage, kernel].append((fields, tiles))

    def merge(self, phase: Phase, parts: int, depth: int, totals: int, count: int = 1) -> None:
        width = 1 if count == 1 else _MERGED_AT_ONCE
        fields = {"parts": parts, "depth": depth, "totals": totals, "count": count}
        self.add(phase, _MERGES, source.merge(width), fields, -(-count // width))

    def close(self) -> "Launches":
        self.room = self._device.zeros(self._size, FLOAT64)
        self.all, base = [], self.room.data_ptr()
        for (*_, kernel), jobs in sorted(self._jobs.items(), key=lambda item: item[0][:2]):
            rows = [[fields[name] for name in kernel.fields] for fields, _ in jobs]
            table = [[base + 8 * x if type(x) is _Room else x for x in row] for row in rows]
            counts = np.array([tiles for _, tiles in jobs])
            owners = np.repeat(np.arange(len(jobs)), counts)
            numbers = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
            if len(owners):
                tiles = self._device.from_host(np.stack([owners, numbers], axis=1).astype(np.int32))
                self.all.append(
                    Launch(kernel, tiles, self._device.from_host(np.array(table, np.int64)))
                )
        self._jobs.clear()
        return self


def measuring(plan: Plan, device: Device) -> Launches:
    """Their room begins with each target's sum of squares."""
    launches = Launches(device)
    launches.reserve(len(plan.targets))
    for index, target in enumerate(plan.targets):
        if not target.settings.frozen:
            size, accesses = len(target.piece), (Access(target.gradient_dtype, None), None)
            loop = Loop(_SQUARES, FLOAT64, accesses, 1, size > _LONG, _ROWS_TO_MEASURE)
            tiles = -(-size // (BLOCK * loop.rows))
            fields = {"target": index, "size": size, "parts1": (parts := launches.reserve(tiles))}
            launches.add((0, 0), _BODIES, source.tiled(loop), fields, tiles)
            launches.merge((0, 0), parts, tiles, _Room(index))
    return launches.close()


def adding_up(starts: Sequence[int], device: Device) -> Launches:
    """Their room has the numbers, and then the sum from each start to the next."""
    launches = Launches(device)
    launches.reserve(starts[-1])
    for start, stop in pairwise(starts):
        launches.merge((0, 0), _Room(start), stop - start, launches.reserve(1))
    return launches.close()


def stepping(plan: Plan, fused: Mapping[int, Fused], device: Device) -> Launches:
    launches = Launches(device)
    shared: dict[object, _Shared] = {}
    for index, (recipe, traced, given) in fused.items():
        target = plan.targets[index]
        blocks = Blocks.of(target.geometry)
        width = blocks.grid(len(target.piece))[1]
        fields: dict[str, int] = {
            **given, "target": index, "seed": target.seed, "width": width,
            "row_bytes": bytes_for(width), "piece_start": target.piece.start,
            **{f"array{n}": x.data_ptr() for n, x in enumerate(target.arrays()) if x is not None},
        }  # fmt: skip
        together = {}
        for total in traced.sums:
            if total.shared is None:
                place = launches.reserve(size_of(traced.domains[total.array], target.geometry))
            else:
                key = recipe.settings.updater.type, total.shared
                if key not in shared:
                    shared[key] = _Shared(total.phase, launches.reserve(1), [])
                together[total.array], place = shared[key], shared[key].total
            fields[f"array{total.array}"] = place
        for each in traced.passes:
            _add_pass(launches, target, fused[index], each, dict(fields), together)
    for phase, place, members in shared.values():
        parts = launches.reserve(0)
        for fields, name, tiles in members:  # end to end, so that one merge takes them all
            fields[name] = launches.reserve(tiles)
        launches.merge(phase, parts, sum(tiles for *_, tiles in members), place)
    return launches.close()


class _Shared(NamedTuple):
    """A sum over all the parameters of a rule."""

    phase: Phase
    total: _Room
    members: list[tuple[dict[str, int], str, int]]


def _add_pass(
    launches: Launches,
    target: Target,
    fused: Fused,
    each: Pass,
    fields: dict[str, int],
    shared: Mapping[int, _Shared],
) -> None:
    traced, geometry = fused.trace, target.geometry
    order = [axis for axis in geometry.axes if axis in each.domain]
    size = len(target.piece) if traced.is_elementwise else size_of(each.domain, geometry)
    fields |= {f"length{number}": geometry.shape[axis] for number, axis in enumerate(order)}
    fields |= {"size": size, "coefficients": launches.reserve(len(each.prelude.results))}
    if each.prelude.results:
        launches.add(each.phase, _PRELUDES, source.prelude(each.prelude), fields, 1)
    loop = _loop(fused, each, geometry, order, size)
    blocks = -(-size // BLOCK)
    if loop.stores_codes and size:
        loop = loop._replace(rows=_ROWS_OF_CODES)
        blocks = size // fields["width"] * -(-fields["width"] // BLOCK)
    tiles, by_axes = -(-blocks // loop.rows), set()
    for array in each.body.added_to:
        depth, count = tiles, size_of(traced.domains[array], geometry)
        if array in shared:
            shared[array].members.append((fields, f"parts{array}", tiles))
            continue
        if kept := tuple(n for n, axis in enumerate(order) if axis in traced.domains[array]):
            by_axes.add(array)
            fields |= {f"count{array}": count, f"depth{array}": size // count}
            depth = -(-size // count // SUMMED_PER_PART)
            kernel = source.along(loop, array, kept)
            launches.add(each.phase, _BODIES, kernel, fields, depth * -(-count // KEPT))
        parts = fields[f"parts{array}"] = launches.reserve(depth * count)
        launches.merge(each.phase, parts, depth, fields[f"array{array}"], count)
    if len(by_axes) < len(each.body.results):
        launches.add(each.phase, _BODIES, source.tiled(loop, frozenset(by_axes)), fields, tiles)


def _loop(fused: Fused, each: Pass, geometry: Geometry, order: list[int], size: int) -> Loop:
    recipe, traced, _ = fused
    orders = [x.axes for x in recipe.geometries(geometry)] + [geometry.axes] * len(traced.sums)
    accesses: list[Access | None] = []
    for array, dtype in enumerate([*recipe.dtypes, *[FLOAT64] * len(traced.sums)]):
        domain = traced.domains[array]
        if dtype is None or not set(domain) <= set(order):
            accesses.append(None)
            continue
        axes = tuple(order.index(axis) for axis in orders[array] if axis in domain)
        rounding = recipe.roundings[array] if array < len(recipe.roundings) else None
        is_plain = axes == tuple(range(len(order)))
        accesses.append(
            Access(dtype, None if is_plain else axes, rounding, recipe.noise_offset(array))
        )
    dtype = FLOAT64 if each.wide else recipe.work_dtype
    return Loop(each.body, dtype, tuple(accesses), len(order), size > _LONG)
