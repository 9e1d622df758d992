"""Gradients that are measured exactly as they arrive, and wait in 8 bits for the step."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from updaters.arrays import BYTE, FLOAT64, Array, Geometry, allocate, device_of
from updaters.config.settings import Settings
from updaters.config.slots import Mean, Slot
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.state.memory import Memory
from updaters.step.gradients import Gradients
from updaters.step.plan import AnyArray, Counters, Plan, Target, Values
from updaters.training.plans import engine_for
from updaters.training.run import Run
from updaters.training.sections import buckets, cut
from updaters.training.step import StepReport
from updaters.training.stepping import SplitStep
from updaters.training.team import Batch

_RATES = np.zeros((2, 1))

# Storing and reading are two rules with one 8-bit slot, so every back end compiles them.


class _Read(UpdaterConfig):
    """A rule whose update is its 8-bit slot, decoded."""

    def slots(self) -> Slots:
        return {"codes": Mean(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        return state.codes


class _Store(_Read):
    """A rule that rounds the gradient into its 8-bit slot."""

    spare_bits: int
    """How many bits the working dtype's mantissa has beyond the three that a code keeps."""

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        # Veltkamp's splitting rounds to the nearest code, and leaves the slot's noise nothing to do.
        small = g * 2.0 ** -(self.spare_bits + 1)
        spread = small * (2.0**self.spare_bits + 1)
        state.codes = (spread - (spread - small)) * 2.0 ** (self.spare_bits + 1)
        return g


# By cohort: gradients that are worked on in float32, and in float64.
_STORING = [Settings(_Store(spare_bits=20)), Settings(_Store(spare_bits=49))]
_READING = [Settings(_Read())] * 2


class Stash:
    """Holds a model's gradients in 8 bits from backward until the step. Its memory is reused."""

    def __init__(self, run: Run) -> None:
        self._memory, self._model = weakref.ref(run.memory), _model_of(run.memory)
        self._names, self._buckets = [*run.layout], buckets(run.layout)
        self._codes: dict[range, _Codes] = {}
        self._waiting: dict[range, tuple[list[int], AnyArray]] = {}
        """For each bucket, the parameters whose gradients are stored, and the sums of squares."""

    def fits(self, run: Run) -> bool:
        if self._memory() is not run.memory and self._model == _model_of(run.memory):
            self._memory = weakref.ref(run.memory)
        return self._memory() is run.memory

    def clear(self) -> None:
        self._waiting.clear()

    def put(self, run: Run, bucket: range, gradients: Sequence[AnyArray]) -> None:
        """Store one bucket's gradients, once for each step. Each is a flat array, or None."""
        given = {x: y for x, y in zip(bucket, gradients, strict=True) if y is not None}
        codes = self._codes.get(bucket)
        if codes is None or not given.keys() <= codes.targets.keys():
            numbers = sorted({*given, *(codes.targets if codes else ())})
            codes = self._codes[bucket] = _Codes(run, {x: self._names[x] for x in numbers})
        self._waiting[bucket] = [*given], codes.store(given)

    def step(self, run: Run, batch: Batch) -> StepReport:
        """Step from the stored gradients. `batch` has those that were not stored during backward."""
        waiting, self._waiting, step = self._waiting, {}, SplitStep(run, batch)
        squares = step.measure(batch.gradients)
        for bucket, (_, measured) in waiting.items():
            squares[[*self._codes[bucket].targets]] += measured.tolist()
        report = step.judge(squares)
        if not step.goes_ahead:
            return report
        try:
            for bucket in self._buckets:
                step.apply(bucket, self._gradients(bucket, waiting, batch.gradients, squares))
            step.count()
        except BaseException as error:
            run.tear_step(error)
            raise
        is_full = step.adds and run.progress.accumulation.calls >= run.layout.config.accumulate
        return run.stepper.update_from_sums(run) if is_full else report

    def _gradients(
        self, bucket: range, waiting: Any, others: Gradients, squares: Array
    ) -> Gradients:
        found = self._codes[bucket].read(waiting[bucket][0]) if bucket in waiting else {}
        for number in found:
            if not math.isfinite(squares[number]):  # under "ignore". A NaN has no code.
                found[number][:] = math.nan
        arrays, rows, _ = cut(others, bucket)
        return Gradients([*map(found.get, bucket, arrays)], rows)


class _Codes:
    """Room in 8 bits for the gradients of some parameters, by their numbers."""

    def __init__(self, run: Run, names: Mapping[int, str]) -> None:
        self.targets: dict[int, Target] = {}
        for number, name in names.items():
            dtype, held = run.layout[name].dtype, run.memory.held[name]
            geometry = Geometry.ordered((len(run.memory.pieces[name]),))
            codes = allocate(Slot(0.0, geometry, "momentum").length, BYTE, held)
            self.targets[number] = Target(
                name, geometry, _STORING[0], dtype, dtype, range(geometry.size), int(dtype == FLOAT64),
                slots={"codes": run.device.from_host(codes)}, state_dtype=BYTE, encodings=("momentum",),
                device=device_of(held) or run.device,
            )  # fmt: skip
        plan = Plan([*self.targets.values()], Counters.unread(), checks=False, writes_update=True)
        self._measuring = engine_for(run.device, replace(plan, checks=True))
        self._storing, self._reading = (engine_for(run.device, plan) for _ in range(2))

    def store(self, gradients: Mapping[int, AnyArray]) -> AnyArray:
        """Store the gradients, and return each one's exact sum of squares, on its device."""
        given = Gradients([*map(gradients.get, self.targets)])
        self._measuring.ready(_STORING)
        squares = self._measuring.measure(given, values := Values(_STORING, _RATES, may_defer=True))
        self._storing.step(given, values)
        return squares

    def read(self, numbers: list[int]) -> dict[int, AnyArray]:
        found = {}
        for number in numbers:
            target = self.targets[number]
            found[number] = target.slots["codes"].new_empty(
                len(target.piece), dtype=target.device.dtype(target.dtype)
            )
        given = Gradients([*map(found.get, self.targets)])
        self._reading.step(given, Values(_READING, _RATES, may_defer=True))
        return found


def _model_of(memory: Memory) -> object:
    return [(name, x.dtype, memory.pieces[name], device_of(x)) for name, x in memory.held.items()]
