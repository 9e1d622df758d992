"""A whole step: measure the gradients, ask the verdict, and step each target."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from updaters.arrays import Array, widened
from updaters.backends.reference.streams import flattened
from updaters.backends.reference.targets import Live, Step
from updaters.config.settings import Settings
from updaters.config.updater import Value
from updaters.step.clipping import goes_ahead, scopes_of
from updaters.step.gradients import Gradients
from updaters.step.plan import DeviceArray, Outcome, Plan, Values
from updaters.step.protocols import Device, Reduce


class ReferenceEngine:
    indivisible = False

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._scopes = scopes_of(plan.targets)
        self._measures = plan.checks or any(self._scopes)
        self._owners = np.full(len(plan.counters.counts), -1)
        """The target of each clock."""
        for index, target in enumerate(plan.targets):
            self._owners[target.clocks.start : target.clocks.stop] = index
        self._trains = np.array([not target.settings.frozen for target in plan.targets])
        self._divided = np.array([target.settings.divide_by_batch for target in plan.targets])
        self._largest = plan.largest()

    def ready(self, settings: Sequence[Settings]) -> None:
        """There is nothing to compile."""

    @np.errstate(all="ignore")  # a NaN is the verdict's to report
    def step(self, gradients: Gradients, values: Values, reduce: Reduce | None = None) -> Outcome:
        plan, present = self._plan, self._present(gradients)
        live = self._live(gradients, present)
        measures, squares = self._measures, np.zeros(len(plan.targets))
        by_device: defaultdict[Device, dict[int, DeviceArray]] = defaultdict(dict)
        for index, (flat, _) in live.items() if measures else ():
            by_device[self._device_of(index)][index] = self._square_of(index, flat)
        for device, found in by_device.items():
            squares[[*found]] = device.to_host(device.namespace.stack([*found.values()]))
        if measures and reduce is not None:
            squares = reduce(plan.counted(squares))

        scaled = squares * self._scales(values) ** 2
        norm = math.sqrt(scaled.sum())
        if plan.checks and not self._goes_ahead(norm, values):
            return Outcome(norm, False, squares)
        norms = np.sqrt(np.bincount(self._scopes, scaled))
        by_target = np.where(self._scopes, norms[self._scopes], 0).tolist()
        step = Step(plan, self._device, values, by_target)
        with self._counting(step, present):
            step.take(live, reduce)
        self._clear(gradients, values)
        return Outcome(norm if measures else None, True, squares)

    def _scales(self, values: Values) -> Array:
        return np.where(self._divided, values.divided, values.undivided)

    def _goes_ahead(self, norm: Value, values: Values) -> Value:
        return goes_ahead(norm, max(values.divided, values.undivided), self._largest)

    def _device_of(self, index: int) -> Device:
        return self._plan.targets[index].device or self._device

    def _square_of(self, index: int, flat: DeviceArray) -> DeviceArray:
        xp = self._device.namespace
        return xp.sum(xp.square(self._device_of(index).in_float64(flat)))

    @contextmanager
    def _counting(self, step: Step, present: Array) -> Iterator[None]:
        self._count(present, 1)
        try:
            yield
        except BaseException:
            if not step.has_stored:  # so a rule that fails at once has changed nothing
                self._count(present, -1)
            raise

    def _count(self, present: Array, steps: int) -> None:
        self._plan.counters.counts[present[self._owners]] += steps
        self._plan.counters.iteration[0] += steps

    def _clear(self, gradients: Gradients, values: Values) -> None:
        for index, array in enumerate(gradients.arrays if values.zero_gradients else ()):
            if array is not None and index not in gradients.rows:
                array[...] = 0

    def _present(self, gradients: Gradients) -> Array:
        """Which targets are stepped."""
        present: Array = self._trains & [array is not None for array in gradients.arrays]
        return present

    def _live(self, gradients: Gradients, chosen: Array) -> Live:
        return {
            index: self._flat(index, gradients.arrays[index], gradients.rows.get(index))
            for index in np.flatnonzero(chosen).tolist()
        }

    def _flat(
        self, index: int, gradient: DeviceArray, rows: Array | None
    ) -> tuple[DeviceArray, Array | None]:
        """A sparse gradient comes back with distinct rows, each with the sum of its values."""
        device = self._device_of(index)
        if rows is None:
            geometry = self._plan.targets[index].geometry
            return device.adopt(flattened(gradient, geometry, device)), None
        given = device.to_host(gradient)
        distinct, places = np.unique(rows, return_inverse=True)
        totals = np.zeros((len(distinct), *given.shape[1:]), widened(given.dtype))
        np.add.at(totals, places, given.astype(totals.dtype))
        return device.from_host(totals.astype(given.dtype)), distinct
