"""A step that does not wait for its device: the verdict, the norms and the sums all stay there."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from updaters.arrays import FLOAT64, Array
from updaters.backends.reference.computed import Call, Computed
from updaters.backends.reference.engine import ReferenceEngine
from updaters.backends.reference.targets import Live, Step
from updaters.step.gradients import Gradients
from updaters.step.plan import DeviceArray, Outcome, Plan, Values
from updaters.step.protocols import Device, Reduce

Fetch = Callable[[DeviceArray], Callable[[], Array]]


class LateEngine(ReferenceEngine):
    """The host counts each step at once. If the verdict turns out bad, it takes that back."""

    def __init__(self, plan: Plan, device: Device, fetch: Fetch) -> None:
        super().__init__(plan, device)
        self._fetch = fetch
        self._by_scope = device.from_host(np.argsort(self._scopes, kind="stable"))
        self._scope_starts = np.cumsum([0, *np.bincount(self._scopes)]).tolist()
        self._scalars: DeviceArray = None
        """The rules' scalars, from a step until its outcome is read."""

    @np.errstate(all="ignore")
    def step(self, gradients: Gradients, values: Values, reduce: Reduce | None = None) -> Outcome:
        plan, device, xp = self._plan, self._device, self._device.namespace
        present = self._present(gradients)
        live = self._begin(gradients, values, present)
        numbers, norms, verdict = self._judged(live, values, reduce)
        if self._scalars is None:
            self._scalars = device.from_host(plan.counters.scalars)
        own = replace(plan, counters=plan.counters._replace(scalars=self._scalars))
        by_scope = {x: norms[x] if x else 0.0 for x in {self._scopes[index] for index in live}}
        by_target = {index: by_scope[self._scopes[index]] for index in live}
        step = Step(own, device, values, by_target, True, None if verdict is None else verdict != 0)
        with self._counting(step, present):
            step.take(live, reduce)
            self._finish(step, norms, verdict)
        if plan.counters.scalars.size:
            numbers = xp.concat([numbers, xp.reshape(self._scalars, (-1,))])
        fetched = self._fetch(numbers) if plan.checks else partial(device.to_host, numbers)
        outcome = Outcome(None, True, np.empty(0), partial(self._outcome, fetched, values, present))
        if not values.may_be_late and (self._measures or plan.counters.scalars.size):
            outcome = self._outcome(fetched, values, present)
        if outcome.applied:
            self._clear(gradients, values)
        return outcome

    def _judged(
        self, live: Live, values: Values, reduce: Reduce | None
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """The whole norm followed by each target's squares; each scope's norm; and 1 to go ahead."""
        plan, device, xp = self._plan, self._device, self._device.namespace
        if not self._measures:
            return (zeros := device.zeros(1 + len(plan.targets), FLOAT64)), zeros, None
        squares = self._squares(live)
        if reduce is not None:
            squares = device.from_host(reduce(plan.counted(device.to_host(squares))))
        scaled = squares * device.from_host(self._scales(values) ** 2)
        totals = self._of_scopes(scaled[self._by_scope])
        norm, norms, verdict = xp.sqrt(xp.sum(totals)), xp.sqrt(totals), None
        if plan.checks:
            number = Computed(norm, Call((), FLOAT64, device=device), varies=False)
            verdict = self._goes_ahead(number, values).value
            norms = xp.where(verdict != 0, norms, 0.0)
        return xp.concat([norm[None], squares]), norms, verdict

    def _outcome(self, fetched: Callable[[], Array], values: Values, present: Array) -> Outcome:
        plan, self._scalars = self._plan, None
        (norm,), squares, scalars = np.split(fetched(), [1, 1 + len(plan.targets)])
        if plan.checks and not self._goes_ahead(norm, values):
            self._count(present, -1)
            return Outcome(float(norm), False, squares)
        plan.counters.scalars.flat[:] = scalars
        return Outcome(float(norm) if self._measures else None, True, squares)

    # What a back end with kernels of its own replaces.

    def _begin(self, gradients: Gradients, values: Values, present: Array) -> Live:
        """The gradients that are left to the reference."""
        return self._live(gradients, present)

    def _squares(self, live: Live) -> DeviceArray:
        squares = self._device.zeros(len(self._plan.targets), FLOAT64)
        for index, (flat, _) in live.items():
            squares[index] = self._square_of(index, flat)
        return squares

    def _of_scopes(self, ordered: DeviceArray) -> DeviceArray:
        """The sum of each scope's numbers, which lie together."""
        xp = self._device.namespace
        return xp.stack([xp.sum(ordered[a:b]) for a, b in pairwise(self._scope_starts)])

    def _finish(self, step: Step, norms: DeviceArray, verdict: DeviceArray) -> None:
        """Step the targets that were not left to the reference."""
