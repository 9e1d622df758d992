"""Steps the parameters whose rules take sums: phase by phase, with all threads in each."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from updaters.arrays import Array, Geometry, address
from updaters.backends.cpu import compiler, driver, jobs, spans, walker
from updaters.backends.cpu.intrinsics import YIELD_ADDRESS
from updaters.backends.cpu.tables import Tables
from updaters.config.blocks import Blocks
from updaters.step import sharing
from updaters.step.axes import size_of
from updaters.step.plan import GRADIENT, Plan, Recipe, Target, Values
from updaters.step.protocols import Reduce
from updaters.step.trace import Pass, Phase, Trace

_COST_OF_A_CALL = 256  # in elements


@dataclass
class _Phase:
    """The passes that can run together, and the sums to merge after them."""

    parts: list[tuple[int, int]] = field(default_factory=list)
    """A job and which of its parts."""
    costs: list[int] = field(default_factory=list)
    merges: list[tuple[int, int, int, int]] = field(default_factory=list)
    """As `walker.merge` takes them."""
    cut: list[tuple[range, bool]] = field(default_factory=list)
    """Totals to which other processes add, and whether this one's part counts."""
    shared: defaultdict[object, list[int]] = field(default_factory=lambda: defaultdict(list))


class _Call(NamedTuple):
    """A phase as the arrays that the compiled code is called with."""

    phase: _Phase
    for_driver: Array
    helpers: int
    for_walker: Array
    pointed_at: tuple[Array, ...]
    """Held only to keep their addresses valid."""
    merges: Array


class Passes:
    """`traces` has each such parameter's recipe and trace. Their inputs are read where they lie."""

    def __init__(
        self, plan: Plan, tables: Tables, traces: Mapping[int, tuple[Recipe, Trace, Array]]
    ) -> None:
        self._plan, self._tables = plan, tables
        self._phases: defaultdict[Phase, _Phase] = defaultdict(_Phase)
        self._jobs: list[tuple[int, ...]] = []
        self._walks: list[int] = []
        self._sums: list[tuple[int, ...]] = []
        self._known: dict[object, tuple[jobs.Walk, tuple[int, int], int]] = {}
        self._room_size, self._ranges, size = 0, {}, 0
        for index, (recipe, traced, inputs) in traces.items():
            target, first, totals = plan.targets[index], size, {}
            for total in traced.sums:
                length = size_of(traced.domains[total.array], target.geometry)
                totals[total.array], size = range(size, size + length), size + length
            self._ranges[index] = first, size, list(totals.values())
            for together in _together(traced, target):
                self._add(index, recipe, traced, together, address(inputs), totals)
        self._totals, self._room = np.zeros(size), np.zeros(self._room_size)
        sums = np.array(self._sums, np.int64).reshape(-1, 4)
        sums[:, 0] = address(self._totals) + 8 * sums[:, 0]
        sums[:, 1] = np.where(sums[:, 1] < 0, 0, address(self._room) + 8 * sums[:, 1])
        # For each target: its sparse rows' address and count (-1 for none), and its gradient's start.
        self._listed = np.zeros((len(plan.targets), 3), np.int64)
        self._listed[:, 2] = [x.piece.start * x.gradient_dtype.itemsize for x in plan.targets]
        self._scales = np.zeros(3)
        self._arrays = (
            np.array(self._jobs, walker.JOB), np.array(self._walks, np.int64), sums, self._listed,
            self._scales, tables.targets, tables.streams, tables.norms, plan.counters.counts,
            plan.counters.scalars,
        )  # fmt: skip
        self._calls = [self._call_for(self._phases[key]) for key in sorted(self._phases)]
        kinds = {x[0].settings.updater.type for x in traces.values() if x[1].shares_sums}
        self._sharing = [sharing.clocks_sharing(plan, kind) for kind in sorted(kinds)]

    def _add(
        self,
        index: int,
        recipe: Recipe,
        traced: Trace,
        passes: Sequence[Pass],
        inputs: int,
        totals: Mapping[int, range],
    ) -> None:
        """A thread takes each part through all these passes."""
        target, phase = self._plan.targets[index], self._phases[passes[0].phase]
        first_job = len(self._jobs)
        laid = [self._laid_out(recipe, traced, each, target.geometry) for each in passes]
        parts, cost = max(walk.parts for walk, _, _ in laid), 0
        for each, (walk, code, place) in zip(passes, laid, strict=True):
            is_cut = each.domain == traced.domains[GRADIENT] and not each.wide
            piece = target.piece if is_cut else range(size_of(each.domain, target.geometry))
            counts = len(walk.lengths), len(recipe.dtypes), len(traced.domains)
            self._jobs.append(
                (index, *code, inputs, piece.start, piece.stop, parts, walk.granule, place, *counts,
                 len(self._sums), len(each.prelude.results), Blocks.of(target.geometry).width)
            )  # fmt: skip
            cost += len(piece) // parts + _COST_OF_A_CALL
            added_to = each.body.added_to
            for total in traced.sums:
                own, at = -1, totals[total.array]
                if total.array in added_to and not walk.adds_in_place:
                    own, self._room_size = self._room_size, self._room_size + parts * len(at)
                    phase.merges.append((at.start, len(at), own, parts))
                if total.array in added_to and is_cut and target.gather is not None:
                    phase.cut.append((at, target.speaks))
                if total.array in added_to and total.shared is not None:
                    phase.shared[recipe.settings.updater.type, total.shared].append(at.start)
                self._sums.append((at.start, own, len(at), total.array in added_to))
        phase.parts += [
            (job, part) for part in range(parts) for job in range(first_job, len(self._jobs))
        ]
        phase.costs += [cost, *[0] * (len(passes) - 1)] * parts  # no task ends before a cost of 0

    def _laid_out(
        self, recipe: Recipe, traced: Trace, each: Pass, geometry: Geometry
    ) -> tuple[jobs.Walk, tuple[int, int], int]:
        """Its walk, its machine code, and where the walker finds the walk."""
        if (key := (id(each), geometry)) not in self._known:
            walk = jobs.walk(traced, each, recipe, geometry)
            code = compiler.prelude(each), compiler.runs(recipe, traced, each, walk.standing)
            self._known[key] = walk, code, len(self._walks)
            self._walks += walk.lengths + [x for strides in walk.strides for x in strides]
        return self._known[key]

    def _call_for(self, phase: _Phase) -> _Call:
        tasks, helpers = spans.tasks_of(np.array(phase.costs))
        parts, merges = np.array(phase.parts, np.int64), np.array(phase.merges, np.int64)
        index = np.vstack([driver.index_of(tasks, parts, *self._arrays), [0, 0, 0]])
        call = [[walker.RUN_TASK.address, address(index), len(tasks) - 1], [YIELD_ADDRESS, 0, 0]]
        return _Call(phase, np.array(call), helpers, index, (tasks, parts), merges)

    def run(
        self,
        values: Values,
        rows: Mapping[int, Array],
        reduce: Reduce | None,
        drive: Callable[[Array, int], object],
    ) -> None:
        """The tables point at the gradients. `rows` has the distinct rows of those that are sparse."""
        plan, totals = self._plan, self._totals
        self._scales[:] = values.divided, values.undivided, plan.counters.iteration.item() - 1
        self._listed[:, :2] = 0
        cleared = 0
        for index in sorted(rows.keys() & self._ranges.keys()):  # a table's totals may be large
            first, end, each = self._ranges[index]
            self._listed[index, :2] = address(rows[index]), len(rows[index]) or -1
            totals[cleared:first], cleared = 0, end
            for at in each:
                per_row = len(at) // plan.targets[index].geometry.shape[0]
                totals[at.start : at.start + per_row * len(rows[index])] = 0
        totals[cleared:] = 0
        for clocks in self._sharing:
            sharing.hand_to_newcomers(plan, clocks)
        scheduled = address(values.scheduled), *values.scheduled.shape
        for phase, call, helpers, table, _, merges in self._calls:
            table[-1] = scheduled
            drive(call, helpers)
            if phase.merges:
                walker.merge(merges, self._room, totals)
            if phase.cut and reduce is not None:
                cut = np.concatenate([np.arange(x.start, x.stop) for x, _ in phase.cut])
                counted = np.repeat(
                    [speaks for _, speaks in phase.cut], [len(x) for x, _ in phase.cut]
                )
                totals[cut] = reduce(np.where(counted, totals[cut], 0.0))
            for places in phase.shared.values():
                totals[places] = totals[places].sum()
        for clocks in self._sharing:
            live = self._ranges.keys() & np.flatnonzero(self._tables.streams[:, GRADIENT]).tolist()
            sharing.hand_to_the_idle(plan, clocks, {plan.targets[x].clocks.start for x in live})


def _together(traced: Trace, target: Target) -> list[Sequence[Pass]]:
    """Where rows need nothing of each other, they go through all passes while they are in the cache."""
    is_alone = target.gather is None and not spans.rows_share_blocks(target)
    if not (is_alone and jobs.takes_rows(traced, target.geometry)):
        return [[each] for each in traced.passes]
    by_rows = [each for each in traced.passes if each.domain]
    return [by_rows, *([each] for each in traced.passes if not each.domain)]
