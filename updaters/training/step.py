"""One call of `step`: take the gradients in, accumulate or update, and deal with a refusal."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from updaters.config.settings import Settings
from updaters.errors import GradientError
from updaters.process import uninterrupted
from updaters.step.gradients import Gradients
from updaters.step.judge import refusal
from updaters.step.plan import Outcome, Plan, Values
from updaters.training.accumulator import Accumulator
from updaters.training.intake import Intake, positive, to_be_cleared
from updaters.training.report import StepReport
from updaters.training.targets import engine_for, update_plan
from updaters.training.team import Batch
from updaters.training.tuning import Cohorts
from updaters.training.window import Window

if TYPE_CHECKING:
    from updaters.training.run import Run


class Stepper:
    """Its engines work on the run's arrays, so it is made anew when those are replaced."""

    def __init__(self, run: "Run") -> None:
        self._run, self._intake = run, Intake(run)
        self._cohorts: Cohorts | None = None
        self._settings: list[Settings] = []
        self._accumulator: Accumulator | None = None
        self._later: Callable[[], Outcome] | None = None
        mode, accumulate = run.catalog.config.on_nonfinite, run.catalog.config.accumulate
        # A window has to know at once whether a gradient went into it.
        self._may_defer = mode == "ignore" or (mode == "skip" and accumulate == 1)
        self.indivisible = False
        """Whether all that a step changes is changed in one compiled call."""

    def prepare(self, given: Any, batch_size: Any, grad_scale: Any, zero_grads: bool) -> Batch:
        """`given` is `Gradients`, a flat mapping by name, or None for the run's own."""
        examples, unscale = _scales(batch_size, grad_scale)
        self._ready()
        if given is None:
            gradients, to_clear = self._intake.own
            return Batch(gradients, examples, unscale, to_clear)
        if type(given) is Gradients:
            return Batch(given, examples, unscale, ())
        gradients = self._intake.by_name(given, self._plan)
        return Batch(gradients, examples, unscale, to_be_cleared(given) if zero_grads else ())

    def step(self, batch: Batch, zero_grads: bool) -> StepReport:
        # The engine can clear the run's own gradients in the same pass that reads them.
        at_once = zero_grads and any(x is batch.gradients.buffer for x in batch.to_clear[:1])
        if self.indivisible:
            examples = batch.examples or 1
            report = self._update(batch.gradients, batch.unscale / examples, batch.unscale, at_once)
        else:
            with uninterrupted():
                report = self._advance(batch, at_once)
        if zero_grads and (report.skipped or not at_once):
            for array in batch.to_clear:
                array[...] = 0
        return report

    @property
    def is_late(self) -> bool:
        """Whether the last update's outcome has yet to be read."""
        return self._later is not None

    def step_own(self, batch_size: Any, grad_scale: Any) -> StepReport:
        """`prepare` and `step` for the run's own gradients, with no team: a tenth quicker if small."""
        examples, unscale = _scales(batch_size, grad_scale)
        self._ready()
        gradients = self._intake.own[0]
        if not self.indivisible:  # a setting has changed
            return self.step(Batch(gradients, examples, unscale, ()), False)
        return self._update(gradients, unscale / (examples or 1), unscale, False)

    def flush(self) -> StepReport:
        run = self._run
        if not run.window.calls:
            return StepReport(None, False, run.iteration.item(), False)
        run.team.together(self._ready)
        assert self._accumulator is not None
        report = self._update_from_sums(self._accumulator)
        run.weights_changed()
        return report

    def settle(self, wholly: bool = True) -> None:
        """Wait for the last step's outcome. If not `wholly`, only where it decides the counts."""
        if (later := self._later) is None or not (wholly or self._plan.checks):
            return
        with uninterrupted():
            outcome, self._later = later(), None
            assert self._run.measured is not None
            targets, values, _ = self._run.measured
            self._run.measured = targets, values, outcome
            self._run.late_report = self._report(outcome)

    def _ready(self) -> None:
        """Make the engines, and evaluate the schedules, which must fail before anything changes."""
        run = self._run
        if self._later is not None:
            self.settle(wholly=False)
        cohorts, settings, numbers = run.tuning.resolved()
        if cohorts is not self._cohorts:
            self.settle()
            self._plan = update_plan(run, cohorts.of)
            self._engine = engine_for(run, self._plan)
            if run.catalog.config.accumulate > 1 and self._accumulator is None:
                self._accumulator = Accumulator(run)
            self._cohorts, self._settings = cohorts, []
        if settings is not self._settings:
            self._engine.ready(settings)
            self._settings = settings
            self.indivisible = (
                self._engine.indivisible and self._accumulator is None and run.team.sum is None
            )
        self._scheduled = numbers.at(run.iteration.item(), run.epoch)

    def _advance(self, batch: Batch, zero: bool) -> StepReport:
        run, accumulator = self._run, self._accumulator
        gradients, unscale, processes = batch.gradients, batch.unscale, batch.processes
        examples = batch.examples or processes
        if accumulator is None:
            return self._update(gradients, unscale / examples, unscale / processes, zero)
        values = accumulator.values(unscale, zero)
        outcome = accumulator.engine.step(gradients, values, run.team.sum)
        mean = unscale / examples
        run.measured = (
            accumulator.plan.targets,
            replace(values, divided=mean, undivided=mean),
            outcome,
        )
        if not outcome.applied:
            return self._refuse(accumulator.plan, outcome)
        run.window.add(gradients, processes, examples)
        if run.window.calls < run.catalog.config.accumulate:
            norm = None if outcome.norm is None else outcome.norm / examples
            return StepReport(norm, False, run.iteration.item(), False)
        return self._update_from_sums(accumulator)

    def _update_from_sums(self, accumulator: Accumulator) -> StepReport:
        run, window, report = self._run, self._run.window, None
        try:
            total = accumulator.total(window, whole_rows=run.team.size == 1)
            report = self._update(total, 1 / window.examples, 1 / window.gradients, zero=True)
            return report
        except GradientError:
            raise GradientError(
                f"the sum of {window.calls} finite gradients overflowed, and they were dropped. "
                "Scale the loss down."
            ) from None
        finally:
            run.window = Window.empty(len(run.catalog))
            if report is None or report.skipped:
                run.buffers.clear_accumulator()

    def _update(
        self, gradients: Gradients, divided: float, undivided: float, zero: bool
    ) -> StepReport:
        run = self._run
        if run.starter.pending:
            run.starter.follow(gradients)
        values = Values(
            self._settings, self._scheduled, divided, undivided, zero, None, self._may_defer
        )
        iteration = run.iteration.item()
        try:
            outcome = self._engine.step(gradients, values, run.team.sum)
            if outcome.applied and run.team.sum is not None:
                run.team.publish(run.catalog, run.params)
        except BaseException as error:
            if not self.indivisible and run.iteration.item() != iteration:
                run.torn_by = f"a step ({type(error).__name__}: {error})"
            raise
        self._later, run.measured = outcome.later, (self._plan.targets, values, outcome)
        return self._report(outcome)

    def _report(self, outcome: Outcome) -> StepReport:
        if not outcome.applied:
            return self._refuse(self._plan, outcome)
        fields = outcome.norm, False, self._run.iteration.item(), True
        return tuple.__new__(StepReport, fields)  # saves a call

    def _refuse(self, plan: Plan, outcome: Outcome) -> StepReport:
        if self._run.catalog.config.on_nonfinite == "raise":
            raise refusal(plan.targets, outcome.squares)
        self._run.skipped_steps += 1
        return StepReport(outcome.norm, True, self._run.iteration.item(), False)


def _scales(batch_size: Any, grad_scale: Any) -> tuple[float | None, float]:
    examples = None if batch_size is None else positive(batch_size, "batch_size")
    return examples, 1.0 if grad_scale is None else 1 / positive(grad_scale, "grad_scale")
