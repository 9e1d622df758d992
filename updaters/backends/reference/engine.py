"""A whole step: measure the gradients, ask the verdict, and step each target."""

import math
from collections.abc import Sequence

import numpy as np

from updaters.arrays import FLOAT64, Array, widened
from updaters.backends.reference.streams import flattened
from updaters.backends.reference.targets import Step
from updaters.config.settings import Settings
from updaters.step.clipping import passes, scopes_of
from updaters.step.gradients import Gradients
from updaters.step.plan import DeviceArray, Outcome, Plan, Values
from updaters.step.protocols import Device, Reduce


class ReferenceEngine:
    indivisible = False

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._scopes = scopes_of(plan.targets)

    def ready(self, settings: Sequence[Settings]) -> None:
        """There is nothing to compile."""

    @np.errstate(all="ignore")  # a NaN is the verdict's to report
    def step(self, gradients: Gradients, values: Values, reduce: Reduce | None = None) -> Outcome:
        plan, device, xp = self._plan, self._device, self._device.namespace
        live = {
            index: self._flat(index, array, gradients.rows.get(index))
            for index, array in enumerate(gradients.arrays)
            if array is not None and not plan.targets[index].settings.frozen
        }
        measures = plan.checks or any(self._scopes)
        on_device = device.zeros(len(plan.targets), FLOAT64)
        for index, (flat, _) in live.items() if measures else ():
            on_device[index] = xp.sum(xp.square(xp.astype(flat, xp.float64)))
        squares = device.to_host(on_device)
        if measures and reduce is not None:
            squares = reduce(plan.counted(squares))

        scaled = squares * np.square([values.scale_of(target) for target in plan.targets])
        norm = math.sqrt(scaled.sum())
        if plan.checks and not passes(norm, max(values.divided, values.undivided), plan.largest()):
            return Outcome(norm, False, squares)
        norms = np.sqrt(np.bincount(self._scopes, scaled))
        self._apply(live, values, np.where(self._scopes, norms[self._scopes], 0), reduce)
        for index, array in enumerate(gradients.arrays if values.zero_gradients else ()):
            if array is not None and index not in gradients.rows:
                array[...] = 0
        return Outcome(norm if measures else None, True, squares)

    def _apply(
        self,
        live: dict[int, tuple[DeviceArray, Array | None]],
        values: Values,
        norms: Array,
        reduce: Reduce | None,
    ) -> None:
        plan, counters = self._plan, self._plan.counters
        clocks = [clock for index in live for clock in plan.targets[index].clocks]
        stored: list[None] = []
        counters.counts[clocks] += 1
        counters.iteration[0] += 1
        try:
            Step(plan, self._device, values, norms.tolist(), lambda: stored.append(None)).take(
                live, reduce
            )
        except BaseException:
            if not stored:  # so a rule that fails at once has changed nothing
                counters.counts[clocks] -= 1
                counters.iteration[0] -= 1
            raise

    def _flat(
        self, index: int, gradient: DeviceArray, rows: Array | None
    ) -> tuple[DeviceArray, Array | None]:
        """A sparse gradient comes back with distinct rows, each with the sum of its values."""
        if rows is None:
            return flattened(gradient, self._plan.targets[index].geometry, self._device), None
        given = self._device.to_host(gradient)
        distinct, places = np.unique(rows, return_inverse=True)
        totals = np.zeros((len(distinct), *given.shape[1:]), widened(given.dtype))
        np.add.at(totals, places, given.astype(totals.dtype))
        return self._device.from_host(totals.astype(given.dtype)), distinct
