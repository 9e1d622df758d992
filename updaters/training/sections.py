"""Engines for a few consecutive parameters, with which a step is taken a part at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from updaters.arrays import Array
from updaters.state.layout import Layout
from updaters.step.gradients import Gradients
from updaters.step.judge import Verdict, judge, scopes_of
from updaters.step.plan import Counters, Outcome, Plan, Values
from updaters.step.protocols import Engine, Reduce
from updaters.step.trace import shares_sums

_BUCKET = 2**19  # values. A call for fewer would cost more than its work.


class Sections:
    """Engines for ranges of one plan's parameters. Each is made on first use, over the same arrays."""

    def __init__(self, plan: Plan, engine_for: Callable[[Plan], Engine]) -> None:
        self.plan, self._engine_for, self.whole = plan, engine_for, range(len(plan.targets))
        self._scopes = np.array(scopes_of(plan.targets))
        self._divided = np.array([x.settings.divide_by_batch for x in plan.targets])
        self._largest = plan.largest() if plan.checks else None
        self.clips_by_norm = bool(self._scopes.any())
        self.measures = plan.checks or self.clips_by_norm
        self.sharing = {
            number
            for number, x in enumerate(plan.targets)
            if not x.settings.frozen and shares_sums(x.settings, x.geometry)
        }
        """The targets whose rule sums over them all, and so can only step them together."""
        self._made: dict[range, tuple[Engine, Array, Array]] = {}

    def _section(self, numbers: range, values: Values) -> tuple[Engine, Array]:
        """The engine for these targets, and the plan's clipping scope for each of its own.

        The engine gets a copy of the iteration, so that it does not advance the run's.
        """
        if (made := self._made.get(numbers)) is None:
            targets = self.plan.targets[numbers.start : numbers.stop]
            counts, scalars, _ = self.plan.counters
            first, end = targets[0].clocks.start, targets[-1].clocks.stop
            counters = Counters(counts[first:end], scalars[first:end], np.zeros(1, np.int64))
            targets = [
                x._replace(clocks=range(x.clocks.start - first, x.clocks.stop - first))
                for x in targets
            ]
            scopes = np.zeros(max(own := scopes_of(targets)) + 1, int)
            scopes[own] = self._scopes[numbers.start : numbers.stop]
            plan = replace(self.plan, targets=targets, counters=counters, guard=None, takes_rows={})
            made = self._made[numbers] = self._engine_for(plan), scopes, counters.iteration
        engine, scopes, iteration = made
        iteration[0] = self.plan.counters.iteration[0]
        engine.ready(values.settings)
        return engine, scopes

    def measure(self, numbers: range, gradients: Gradients, values: Values) -> Array:
        """Each gradient's sum of squares, on the host."""
        if not self.measures or all(x is None for x in gradients.arrays):
            return np.zeros(len(numbers))
        squares = self._section(numbers, values)[0].measure(gradients, values)
        return np.array(squares.tolist())

    @np.errstate(all="ignore")
    def judge(self, squares: Array, values: Values) -> Verdict:
        scaled = squares * np.where(self._divided, values.divided, values.undivided) ** 2
        by_scope = partial(np.bincount, self._scopes)
        return judge(np, scaled, by_scope, values.largest_scale, self._largest, self.plan.guard)

    def apply(
        self,
        numbers: range,
        gradients: Gradients,
        values: Values,
        verdict: Verdict,
        reduce: Reduce | None,
    ) -> None:
        """Update these targets from their `gradients`, as the `verdict` on all of them says."""
        engine, scopes = self._section(numbers, values)
        engine.apply(gradients, values, Verdict(verdict.norm, verdict.norms[scopes], None), reduce)

    def step(
        self, numbers: range, gradients: Gradients, values: Values, reduce: Reduce | None
    ) -> Outcome:
        """Measure, judge and update these targets, as if there were no others."""
        return self._section(numbers, values)[0].step(gradients, values, reduce)


def cut(gradients: Gradients, numbers: range) -> Gradients:
    rows = {x - numbers.start: y for x, y in gradients.rows.items() if x in numbers}
    return Gradients(gradients.arrays[numbers.start : numbers.stop], rows)


def buckets(layout: Layout) -> list[range]:
    """Split the parameters into consecutive ranges of a bounded size. A large parameter is alone."""
    found, size = [range(0)], 0
    for x in layout.values():
        if size and size + x.geometry.size > _BUCKET:
            found.append(range(x.number, x.number))
            size = 0
        found[-1], size = range(found[-1].start, x.number + 1), size + x.geometry.size
    return found
