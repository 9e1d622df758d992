"""Steps the parameters whose rules take sums: phase by phase, with all threads in each."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from updaters.arrays import Array, address
from updaters.backends.cpu import compiler, driver, jobs, spans, walker
from updaters.backends.cpu.intrinsics import YIELD_ADDRESS
from updaters.backends.cpu.tables import Tables
from updaters.config.blocks import Blocks
from updaters.step import sharing
from updaters.step.plan import GRADIENT, Plan, Recipe, Values
from updaters.step.protocols import Reduce
from updaters.step.trace import Pass, Phase, Trace


@dataclass
class _Phase:
    parts: list[tuple[int, int]] = field(default_factory=list)
    """A job and which of its parts."""
    costs: list[int] = field(default_factory=list)
    blocks: list[tuple[int, int, int, int]] = field(default_factory=list)
    """As `walker.merge` takes them."""
    cut: list[tuple[range, bool]] = field(default_factory=list)
    """Totals to which other processes add, and whether this one's part counts."""
    shared: defaultdict[object, list[int]] = field(default_factory=lambda: defaultdict(list))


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
        self._known: dict[object, Any] = {}
        self._room_size, self._extents, size = 0, {}, 0
        for index, (recipe, traced, inputs) in traces.items():
            starts, first = {}, size
            for total in traced.sums:
                starts[total.array] = range(
                    size,
                    size := size
                    + jobs.size_of(traced.domains[total.array], plan.targets[index].geometry),
                )
            self._extents[index] = first, size, list(starts.values())
            for each in traced.passes:
                self._add(index, recipe, traced, each, address(inputs), starts)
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
        kinds = {
            x[0].settings.updater.type
            for x in traces.values()
            if any(y.shared is not None for y in x[1].sums)
        }
        self._sharing = [sharing.clocks_sharing(plan, kind) for kind in sorted(kinds)]

    def _add(
        self,
        index: int,
        recipe: Recipe,
        traced: Trace,
        each: Pass,
        inputs: int,
        totals: Mapping[int, range],
    ) -> None:
        target, phase = self._plan.targets[index], self._phases[each.phase]
        if (key := (id(each), target.geometry)) not in self._known:
            walk = jobs.walk(traced, each, recipe, target.geometry)
            code = compiler.prelude(each), compiler.runs(recipe, traced, each, walk.standing)
            self._known[key] = walk, code, len(self._walks)
            self._walks += walk.lengths + [x for strides in walk.strides for x in strides]
        walk, code, place = self._known[key]
        is_cut = each.domain == traced.domains[GRADIENT] and not each.wide
        piece = target.piece if is_cut else range(jobs.size_of(each.domain, target.geometry))
        added_to = {array for (kind, array), _ in each.body.results if kind != "store"}
        counts = len(walk.lengths), len(recipe.dtypes), len(traced.domains)
        self._jobs.append(
            (index, *code, inputs, piece.start, piece.stop, walk.parts, walk.granule, place, *counts,
             len(self._sums), len(each.prelude.results), Blocks.of(target.geometry).width)
        )  # fmt: skip
        for total in traced.sums:
            own, at = -1, totals[total.array]
            if total.array in added_to and not walk.adds_in_place:
                own, self._room_size = self._room_size, self._room_size + walk.parts * len(at)
                phase.blocks.append((at.start, len(at), own, walk.parts))
            if total.array in added_to and is_cut and target.gather is not None:
                phase.cut.append((at, target.speaks))
            if total.array in added_to and total.shared is not None:
                phase.shared[recipe.settings.updater.type, total.shared].append(at.start)
            self._sums.append((at.start, own, len(at), total.array in added_to))
        phase.parts += [(len(self._jobs) - 1, part) for part in range(walk.parts)]
        phase.costs += [len(piece) // walk.parts + 256] * walk.parts

    def _call_for(self, phase: _Phase) -> tuple[_Phase, Array, Array, int, Any]:
        tasks, helpers = spans.tasks_of(np.array(phase.costs))
        parts = np.array(phase.parts, np.int64)
        index = np.vstack([driver.index_of(tasks, parts, *self._arrays), [0, 0, 0]])
        call = np.array(
            [[walker.RUN_TASK.address, address(index), len(tasks) - 1], [YIELD_ADDRESS, 0, 0]]
        )
        return (
            phase,
            index,
            call,
            helpers,
            (tasks, parts, np.array(phase.blocks, np.int64).reshape(-1, 4)),
        )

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
        for index in sorted(rows.keys() & self._extents.keys()):  # a table's totals may be large
            first, end, each = self._extents[index]
            self._listed[index, :2] = address(rows[index]), len(rows[index]) or -1
            totals[cleared:first], cleared = 0, end
            for at in each:
                totals[at.start :][
                    : len(at) // plan.targets[index].geometry.shape[0] * len(rows[index])
                ] = 0
        totals[cleared:] = 0
        for clocks in self._sharing:
            sharing.hand_to_newcomers(plan, clocks)
        scheduled = address(values.scheduled), *values.scheduled.shape
        for phase, table, call, helpers, (_, _, blocks) in self._calls:
            table[-1] = scheduled
            drive(call, helpers)
            if phase.blocks:
                walker.merge(blocks, self._room, totals)
            if phase.cut and reduce is not None:
                cut = np.concatenate([np.arange(x.start, x.stop) for x, _ in phase.cut])
                counted = np.repeat(
                    [speaks for _, speaks in phase.cut], [len(x) for x, _ in phase.cut]
                )
                totals[cut] = reduce(np.where(counted, totals[cut], 0.0))
            for places in phase.shared.values():
                totals[places] = totals[places].sum()
        for clocks in self._sharing:
            live = self._extents.keys() & np.flatnonzero(self._tables.streams[:, GRADIENT]).tolist()
            sharing.hand_to_the_idle(plan, clocks, {plan.targets[x].clocks.start for x in live})
