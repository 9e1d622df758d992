"""A whole step in plain array API calls: measure the gradients, judge them, and apply them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from updaters.arrays import FLOAT64, Array, widened
from updaters.backends.reference.streams import flattened
from updaters.backends.reference.targets import Live, Step
from updaters.config.settings import Settings
from updaters.step.gradients import Gradients
from updaters.step.judge import Verdict, goes_ahead, judge, scopes_of
from updaters.step.plan import AnyArray, Outcome, Plan, Values
from updaters.step.protocols import Device, Engine, Reduce
from updaters.step.spikes import is_spike, note

# Begins a copy to the host, and returns a function that waits for it.
Fetch = Callable[[AnyArray], Callable[[], Array]]


class ReferenceEngine:
    """The engine that defines the result.

    With `fetch`, a step is deferred: the norms and the verdict stay on the device, so the host
    need not wait. The host counts each step at once, and takes a skipped one back later.
    """

    indivisible = False

    def __init__(self, plan: Plan, device: Device, fetch: Fetch | None = None) -> None:
        self._plan, self._device, self._fetch = plan, device, fetch
        self.scopes = scopes_of(plan.targets)
        self.measures = plan.checks or any(self.scopes)
        self.scope_starts = np.cumsum([0, *np.bincount(self.scopes)]).tolist()
        self.scope_order = device.from_host(np.argsort(self.scopes, kind="stable"))
        self._owners = np.full(len(plan.counters.counts), -1)
        """The target of each clock."""
        for index, target in enumerate(plan.targets):
            self._owners[target.clocks.start : target.clocks.stop] = index
        self._trains = np.array([not target.settings.frozen for target in plan.targets])
        self._divided = np.array([target.settings.divide_by_batch for target in plan.targets])
        self._speaks = device.from_host(np.array([target.speaks for target in plan.targets]))
        self._largest = plan.largest() if plan.checks else None
        self._scalars: AnyArray = None
        """The device's copy of the rules' scalars, from a deferred step until its outcome is read."""

    def ready(self, settings: Sequence[Settings]) -> None:
        """There is nothing to compile."""

    def repoint(self, indices: Sequence[int]) -> None:
        """It reads the plan at each step."""

    @np.errstate(all="ignore")  # a NaN is the verdict's to report
    def measure(self, gradients: Gradients, values: Values) -> AnyArray:
        xp, count = self._device.namespace, len(self._plan.targets)
        squares = self._device.zeros(count, FLOAT64) if self._fetch else np.zeros(count)
        by_device: defaultdict[Device, dict[int, AnyArray]] = defaultdict(dict)
        for index, (flat, _) in self.live(gradients, self.present(gradients)).items():
            device = self._device_of(index)
            by_device[device][index] = xp.sum(xp.square(device.in_float64(flat)))
        for device, found in by_device.items():
            indices, sums = np.array([*found]), xp.stack([*found.values()])
            if self._fetch:
                squares[device.from_host(indices)] = sums
            else:
                squares[indices] = device.to_host(sums)
        return squares

    def apply(
        self, gradients: Gradients, values: Values, verdict: Verdict, reduce: Reduce | None = None
    ) -> None:
        with self.counting(present := self.present(gradients), values, verdict) as step:
            step.take(self.live(gradients, present), reduce)

    def step(self, gradients: Gradients, values: Values, reduce: Reduce | None = None) -> Outcome:
        return self.step_with(self, self.by_scope, gradients, values, reduce)

    @np.errstate(all="ignore")
    def step_with(
        self,
        halves: Engine,
        by_scope: Callable[[AnyArray], AnyArray],
        gradients: Gradients,
        values: Values,
        reduce: Reduce | None,
    ) -> Outcome:
        """A whole step, with `measure` and `apply` from `halves`, which is any engine on this plan."""
        plan, device = self._plan, self._device
        xp, put = (device.namespace, device.from_host) if self._fetch else (np, np.asarray)
        if self.measures:
            squares = halves.measure(gradients, values)
            if reduce is not None and self._fetch and plan.exchange is not None:
                squares = plan.exchange.add_up(xp.where(self._speaks, squares, 0.0))
            elif reduce is not None:
                squares = put(
                    reduce(plan.counted(device.to_host(squares) if self._fetch else squares))
                )
            if values.unless is not None:
                squares = xp.where(values.unless, squares, math.nan)
            scaled, scale = squares * put(self.scales(values) ** 2), values.largest_scale
            verdict = judge(xp, scaled, by_scope, scale, self._largest, plan.guard)
        else:
            squares = put(np.zeros(len(plan.targets)))
            verdict = Verdict(squares[0], squares, None)
        if self._fetch:
            halves.apply(gradients, values, verdict, reduce)
            outcome = self._deferred(verdict, squares, values, self.present(gradients))
        else:
            outcome = self._outcome(verdict.norm, squares, values)
            if outcome.applied:
                halves.apply(gradients, values, verdict._replace(goes_ahead=None), reduce)
        if values.zero_gradients and outcome.applied:
            self._clear(gradients, values.unless)
        return outcome

    def _clear(self, gradients: Gradients, unless: AnyArray) -> None:
        if gradients.buffer is None:
            given = enumerate(gradients.arrays)
            arrays = [x for at, x in given if x is not None and at not in gradients.rows]
        else:
            arrays = [getattr(gradients.buffer, "tensor", gradients.buffer)]
        for array in arrays:
            array[...] = 0 if unless is None else self._device.namespace.where(unless, 0.0, array)

    def _outcome(self, norm: float, squares: Array, values: Values) -> Outcome:
        passed = self._largest is None or goes_ahead(norm, values.largest_scale, self._largest)
        if (guard := self._plan.guard) is not None:
            passed = passed and not is_spike(norm, *guard)
            note(norm, guard.norms)
        return Outcome(float(norm) if self.measures else None, bool(passed), squares)

    def _deferred(
        self, verdict: Verdict, squares: AnyArray, values: Values, present: Array
    ) -> Outcome:
        plan, xp, scalars = self._plan, self._device.namespace, self._plan.counters.scalars
        assert self._fetch is not None
        numbers = xp.concat([verdict.norm[None], squares, xp.reshape(self._scalars, (-1,))])
        fetched = self._fetch(numbers) if plan.checks else partial(self._device.to_host, numbers)

        def wait() -> Outcome:
            (norm,), squares, new = np.split(fetched(), [1, 1 + len(plan.targets)])
            outcome, self._scalars = self._outcome(norm, squares, values), None
            if outcome.applied:
                scalars.flat[:] = new
            else:
                self._count(present, -1)
            return outcome

        must_wait = not values.may_defer and (self.measures or scalars.size)
        return wait() if must_wait else Outcome(None, True, np.empty(0), wait, verdict.goes_ahead)

    def by_scope(self, scaled: AnyArray) -> AnyArray:
        if self._fetch is None:
            return np.bincount(self.scopes, scaled)
        xp, ordered = self._device.namespace, scaled[self.scope_order]
        return xp.stack([xp.sum(ordered[a:b]) for a, b in pairwise(self.scope_starts)])

    def scales(self, values: Values) -> Array:
        """What each target's gradient is multiplied by."""
        return np.where(self._divided, values.divided, values.undivided)

    @contextmanager
    def counting(self, present: Array, values: Values, verdict: Verdict) -> Iterator[Step]:
        """Count a step of the `present` targets. If it fails before it has stored, take that back."""
        plan, norms = self._plan, verdict.norms
        is_on_host = self._fetch is not None and isinstance(norms, np.ndarray)
        if self._fetch:
            norms = self._device.from_host(norms) if is_on_host else norms
            if self._scalars is None:
                self._scalars = self._device.from_host(plan.counters.scalars)
            plan = replace(plan, counters=plan.counters._replace(scalars=self._scalars))
            if verdict.goes_ahead is not None:
                norms = self._device.namespace.where(verdict.goes_ahead, norms, 0.0)
        step = Step(
            plan, self._device, values, self.scopes, norms, bool(self._fetch), verdict.goes_ahead
        )
        self._count(present, 1)
        try:
            with np.errstate(all="ignore"):
                yield step
        except BaseException:
            if not step.has_stored:
                self._count(present, -1)
            raise
        if is_on_host:  # so no outcome will bring the scalars back
            if self._plan.counters.scalars.size:
                self._plan.counters.scalars[...] = self._device.to_host(self._scalars)
            self._scalars = None

    def _count(self, present: Array, steps: int) -> None:
        self._plan.counters.counts[present[self._owners]] += steps
        self._plan.counters.iteration[0] += steps

    def _device_of(self, index: int) -> Device:
        return self._plan.targets[index].device or self._device

    def present(self, gradients: Gradients) -> Array:
        """Which targets are stepped."""
        present: Array = self._trains & [array is not None for array in gradients.arrays]
        return present

    def live(self, gradients: Gradients, chosen: Array) -> Live:
        return {
            index: self._flat(index, gradients.arrays[index], gradients.rows.get(index))
            for index in np.flatnonzero(chosen).tolist()
        }

    def _flat(
        self, index: int, gradient: AnyArray, rows: Array | None
    ) -> tuple[AnyArray, Array | None]:
        """A gradient as `Live` has it. A sparse one's repeated rows are added up."""
        device = self._device_of(index)
        if rows is None:
            geometry = self._plan.targets[index].geometry
            return device.adopt(flattened(gradient, geometry, device)), None
        given = device.to_host(gradient)
        distinct, places = np.unique(rows, return_inverse=True)
        totals = np.zeros((len(distinct), *given.shape[1:]), widened(given.dtype))
        np.add.at(totals, places, given.astype(totals.dtype))
        return device.from_host(totals.astype(given.dtype)), distinct
