"""One call of `step`: take the gradients in, accumulate or update, and deal with a refusal."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from updaters.config.settings import Settings
from updaters.errors import GradientError
from updaters.step.gradients import Gradients
from updaters.step.judge import goes_ahead, refusal
from updaters.step.plan import Outcome, Plan, Target, Values
from updaters.training.gradients import Intake, positive, to_be_cleared
from updaters.training.hyperparameters import Cohorts, Resolved
from updaters.training.plans import Accumulator, engine_for, update_plan
from updaters.training.progress import Accumulation
from updaters.training.sections import Sections
from updaters.training.team import Batch

if TYPE_CHECKING:
    from updaters.training.run import Run


class StepReport(NamedTuple):
    """The outcome of one call of `Optimizer.step`."""

    grad_norm: float | None
    """The norm of all the gradients, after dividing and before clipping.

    None if nothing needed it: that is, with `on_nonfinite="ignore"` and no clipping by norm.
    """
    skipped: bool
    """Whether the step was passed over. `reason` says why."""
    iteration: int
    """The number of updates so far, this one included."""
    updated: bool
    """Whether the weights moved: False when skipped, and while gradients accumulate."""

    @property
    def reason(self) -> Literal["nonfinite", "spike"] | None:
        """Why the step was skipped, if it was."""
        return "spike" if type(self) is SpikeReport else "nonfinite" if self.skipped else None


class SpikeReport(StepReport):
    """The report of a step that `skip_spikes` passed over."""

    __slots__ = ()


class Stepper:
    """Steps a run. It keeps the engines, which point at the run's arrays, and the last outcome."""

    def __init__(self) -> None:
        self.late_report: StepReport | None = None
        """The final report of the last step whose outcome was fetched from a device afterwards."""
        self.forget_last()
        self.reset()

    def reset(self) -> None:
        """Drop the engines, since the run's arrays have been replaced."""
        self.later: Callable[[], Outcome] | None = None
        """A function that waits for the last update's outcome, if that is still on the device."""
        self._adding: tuple[Callable[[], Outcome], Values, float, Accumulation] | None = None
        """The same for the last accumulating call, with what is needed to report or undo it."""
        self.indivisible = False
        """Whether a step is one compiled call, which no signal handler can interrupt."""
        self._resolved: Resolved | None = None
        self._cohorts: Cohorts | None = None
        self._intake: Intake | None = None
        self.accumulator: Accumulator | None = None
        self._sections: dict[bool, Sections] = {}
        self._engine: Any = None
        self._plan: Any = None

    def forget_last(self) -> None:
        self._measured: tuple[Sequence[Target], Values, Outcome] | None = None
        self.opened: object = None
        """A step that is taken in parts, while some are still to come."""

    def open(self, step: object) -> None:
        self.opened = step

    def sections(self, run: "Run", adds: bool = False) -> Sections:
        """The `Sections` of the update's plan, or with `adds`, of the accumulator's."""
        if adds not in self._sections:
            plan = self.accumulator.plan if self.accumulator and adds else self._plan
            self._sections[adds] = Sections(plan, partial(engine_for, run.device))
        return self._sections[adds]

    def values(self, divided: float, undivided: float) -> Values:
        """The settings, rates and gradient scales for the update that was last prepared."""
        return Values(self._settings, self._scheduled, divided, undivided)

    def judged(self, run: "Run", values: Values, outcome: Outcome) -> StepReport:
        """Note the outcome of an update that is taken in parts, and has not been counted yet."""
        self._measured = self._plan.targets, values, outcome
        report = self._report(run, outcome)
        return report._replace(iteration=report.iteration + report.updated)

    def added(self, run: "Run", values: Values, outcome: Outcome, examples: float) -> StepReport:
        """Note the outcome of a call that only adds its gradients up."""
        assert self.accumulator is not None
        plan, mean = self.accumulator.plan, values.divided / examples
        self._measured = plan.targets, replace(values, divided=mean, undivided=mean), outcome
        if not outcome.applied:
            return _refuse(run, plan, values, outcome)
        norm = None if outcome.norm is None else outcome.norm / examples
        return StepReport(norm, False, run.progress.iteration.item(), False)

    def follow_weights(self, run: "Run", names: Collection[str]) -> None:
        """Point the engine at the new memory of these parameters' weights."""
        self._intake, self._sections = None, {}
        if self._engine is not None:
            moved = [x for x in map(run.layout.parameters.__getitem__, names) if not x.idle]
            targets = self._plan.targets
            for parameter in moved:
                weights = run.device.from_host(run.memory.weights(parameter.name))
                targets[parameter.number] = targets[parameter.number]._replace(weights=weights)
            self._engine.repoint([x.number for x in moved])

    def prepare(
        self, run: "Run", given: Any, batch_size: Any, grad_scale: Any, zero_grads: bool
    ) -> Batch:
        """Do all that can fail before anything changes.

        `given` is `Gradients`, a flat mapping by name, or None for the run's own gradients.
        """
        examples = None if batch_size is None else positive(batch_size, "batch_size")
        unscale = 1.0 if grad_scale is None else 1 / positive(grad_scale, "grad_scale")
        progress = run.progress
        if self.later is not None:
            self.settle(run, wholly=False)
        resolved = progress.hyperparameters.resolved
        if resolved is not self._resolved or resolved is None:
            resolved = self.ready(run)
        self._scheduled = resolved.numbers.at(progress.iteration.item(), progress.epoch)
        if type(given) is Gradients:
            return Batch(given, examples, unscale, ())
        intake = self._intake = self._intake or Intake(run.memory, run.device)
        if given is None:
            gradients, to_clear = intake.own or intake.take_own(run.grads)
            return Batch(gradients, examples, unscale, to_clear)
        gradients = intake.by_name(given, self._plan, lambda: run.grads)
        return Batch(gradients, examples, unscale, to_be_cleared(given) if zero_grads else ())

    def ready(self, run: "Run") -> Resolved:
        """Make the engines for the present hyperparameters."""
        resolved, config = run.progress.hyperparameters.resolve(), run.layout.config
        if resolved.cohorts is not self._cohorts:
            self.settle(run)
            run.check_can_step()
            run.base.note(run.memory)
            plan = update_plan(run, resolved.cohorts.of)
            self._engine, self._plan, self._sections = engine_for(run.device, plan), plan, {}
            if config.accumulate > 1 and self.accumulator is None:
                self.accumulator = Accumulator(run)
            self._cohorts = resolved.cohorts
        self._engine.ready(resolved.settings)
        self._settings: list[Settings] = resolved.settings
        self._may_defer = config.on_nonfinite != "raise"
        self.indivisible = (
            self._engine.indivisible and self.accumulator is None and run.team.sum is None
        )
        self._resolved = resolved
        return resolved

    def step(self, run: "Run", batch: Batch, zero_grads: bool) -> StepReport:
        gradients, unscale, processes = batch.gradients, batch.unscale, batch.processes
        # The engine can clear the run's own gradients in the same pass that reads them.
        at_once = zero_grads and any(x is gradients.buffer for x in batch.to_clear[:1])
        examples = batch.examples or processes
        if self.accumulator is None:
            report = self._update(run, gradients, unscale / examples, unscale / processes, at_once)
        else:
            report = self._accumulate(run, self.accumulator, batch, examples, at_once)
        if zero_grads and (report.skipped or not at_once):
            for array in batch.to_clear:
                array[...] = 0
        return report

    def flush(self, run: "Run") -> StepReport:
        if not run.progress.accumulation.calls:
            return StepReport(None, False, run.progress.iteration.item(), False)
        run.team.together(lambda: self.prepare(run, Gradients([]), None, None, False))
        return self.update_from_sums(run)

    def settle(self, run: "Run", wholly: bool = True) -> None:
        """Wait for the last step's outcome. Without `wholly`, only if it may have been skipped."""
        if (later := self.later) is not None and (wholly or self._plan.checks):
            with run.changing():
                outcome, adding, self.later, self._adding = later(), self._adding, None, None
                if adding is not None:
                    wait, values, examples, before = adding
                    if not (added := outcome if wait is later else wait()).applied:
                        run.progress.accumulation.go_back_to(before)
                    if wait is later or not added.applied:
                        self.late_report = self.added(run, values, added, examples)
                        return
                assert self._measured is not None
                self._measured = *self._measured[:2], outcome
                self.late_report = self._report(run, outcome)

    def is_late(self, report: StepReport) -> bool:
        """Whether the last call's `report` is provisional, since the device may yet skip that step."""
        return self.later is not None and (report.updated or self._adding is not None)

    def gradient_norms(self, run: "Run") -> dict[str, float]:
        self.settle(run)
        if self._measured is None or self._measured[2].norm is None:
            return {}
        targets, values, outcome = self._measured
        return {
            target.name: math.sqrt(square) * values.scale_of(target)
            for target, square in zip(targets, outcome.squares.tolist(), strict=True)
            if target.name in run.layout and not run.layout[target.name].idle
        }

    def _accumulate(
        self, run: "Run", accumulator: Accumulator, batch: Batch, examples: float, zero: bool
    ) -> StepReport:
        values, accumulation = accumulator.values(batch.unscale, zero), run.progress.accumulation
        # A sum of sparse rows is cleared as it is read, and so could not be taken back.
        is_dense = not (batch.gradients.rows or accumulation.rows)
        values.may_defer = self._may_defer and is_dense
        outcome = accumulator.engine.step(batch.gradients, values, run.team.sum)
        if outcome.later is not None and accumulator.plan.checks:
            self._adding = outcome.later, values, examples, accumulation.copy()
            self.later = outcome.later
        report = self.added(run, values, outcome, examples)
        if outcome.applied:
            accumulation.add(batch.gradients, batch.processes, examples)
        is_full = outcome.applied and accumulation.calls >= run.layout.config.accumulate
        return self.update_from_sums(run, outcome.verdict) if is_full else report

    def update_from_sums(self, run: "Run", unless: Any = None) -> StepReport:
        """Update from the accumulated gradients, and clear them.

        `unless` is the device's verdict on the last addition. If that is false, nothing changes.
        """
        assert self.accumulator is not None
        waiting, report = run.progress.accumulation, None
        try:
            total = self.accumulator.total(waiting, whole_rows=run.team.size == 1)
            report = self._update(
                run, total, 1 / waiting.examples, 1 / waiting.gradients, True, unless
            )
            return report
        except GradientError:
            raise GradientError(
                f"the sum of {waiting.calls} finite gradients overflowed, and they were dropped. "
                "Scale the loss down."
            ) from None
        finally:
            waiting.reset()
            if report is None or report.skipped:
                run.memory.clear_accumulator()

    def _update(
        self,
        run: "Run",
        gradients: Gradients,
        divided: float,
        undivided: float,
        zero: bool,
        unless: Any = None,
    ) -> StepReport:
        if run.starter.pending:
            run.starter.follow(gradients)
        values = Values(
            self._settings, self._scheduled, divided, undivided, zero, None, self._may_defer, unless
        )
        outcome = self._engine.step(gradients, values, reduce := run.team.sum)
        if outcome.applied and reduce is not None:
            run.team.publish(run.layout, run.params)
        self.later, self._measured = outcome.later, (self._plan.targets, values, outcome)
        return self._report(run, outcome)

    def _report(self, run: "Run", outcome: Outcome) -> StepReport:
        if not outcome.applied:
            assert self._measured is not None
            return _refuse(run, self._plan, self._measured[1], outcome)
        fields = outcome.norm, False, run.progress.iteration.item(), True
        return tuple.__new__(StepReport, fields)  # saves a call


def _refuse(run: "Run", plan: Plan, values: Values, outcome: Outcome) -> StepReport:
    is_spike = plan.guard and goes_ahead(outcome.norm, values.largest_scale, plan.largest())
    if run.layout.config.on_nonfinite == "raise" and not is_spike:
        raise refusal(plan.targets, outcome.squares)
    run.progress.set(skipped_steps=run.progress.skipped_steps + 1)
    kind = SpikeReport if is_spike else StepReport
    return kind(outcome.norm, True, run.progress.iteration.item(), False)
