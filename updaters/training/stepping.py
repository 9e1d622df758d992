"""A step in two halves: all gradients are judged first, and the parameters then follow in parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from updaters.arrays import Array, address
from updaters.errors import GradientError, LayoutError, UpdatersError
from updaters.state.views import layer_views
from updaters.step.gradients import Gradients
from updaters.step.plan import Outcome
from updaters.step.spikes import note
from updaters.training.run import Run
from updaters.training.sections import cut
from updaters.training.step import StepReport
from updaters.training.team import Batch


class SplitStep:
    """A step that judges all the gradients first, and then applies them a few parameters at a time.

    If the run accumulates, it adds them to the sums instead. With `from_sums`, it is the update from
    those sums.
    """

    def __init__(self, run: Run, batch: Batch, from_sums: bool = False) -> None:
        stepper, waiting = run.stepper, run.progress.accumulation
        self._run, self._examples, self.has_begun = run, batch.examples or 1, False
        self.adds = stepper.accumulator is not None and not from_sums
        self._sections = stepper.sections(run, self.adds)
        if stepper.accumulator is not None and self.adds:
            self._values = stepper.accumulator.values(batch.unscale, False)
        elif from_sums:
            self._values = stepper.values(1 / waiting.examples, 1 / waiting.gradients)
        else:
            self._values = stepper.values(batch.unscale / self._examples, batch.unscale)
        self._values = replace(self._values, scheduled=self._values.scheduled.copy())
        self._applied: list[Any] = [None] * len(run.layout)
        self._rows: dict[int, Array] = {}
        self._together: dict[int, Any] = {}

    def measure(self, gradients: Gradients) -> Array:
        return self._sections.measure(self._sections.whole, gradients, self._values)

    def has_changed(self, numbers: range, gradients: Gradients) -> bool:
        """Whether these parameters' gradients no longer have the norms that were judged."""
        now = self._sections.measure(numbers, gradients, self._values)
        return not np.array_equal(now, self._squares[numbers.start : numbers.stop], equal_nan=True)

    def judge(self, squares: Array) -> StepReport:
        """Decide whether to step, from the sums of squares. Returns the report, or raises."""
        run, sections, values = self._run, self._sections, self._values
        if run.team.sum is not None and sections.measures:
            squares = run.team.sum(sections.plan.counted(squares))
        self._squares = squares
        self._verdict = verdict = sections.judge(squares, values)
        self.goes_ahead = verdict.goes_ahead is None or bool(verdict.goes_ahead)
        if sections.plan.guard is not None:
            note(verdict.norm, sections.plan.guard.norms)
        outcome = Outcome(
            float(verdict.norm) if sections.measures else None, self.goes_ahead, squares
        )
        if self.adds:
            return run.stepper.added(run, values, outcome, self._examples)
        if self.goes_ahead and run.starter.pending:
            run.starter.follow()
        return run.stepper.judged(run, values, outcome)

    def apply(self, numbers: range, gradients: Gradients) -> None:
        """Apply these parameters' gradients.

        Where a rule sums over several parameters, as Prodigy does, copies wait until all have come.
        """
        arrays, sharing = [*gradients.arrays], self._sections.sharing
        self._applied[numbers.start : numbers.stop] = [None if x is None else True for x in arrays]
        self._rows |= {numbers[x]: rows for x, rows in gradients.rows.items()}
        for number in sharing.intersection(numbers):
            if (array := arrays[number - numbers.start]) is not None:
                self._together[number], arrays[number - numbers.start] = array * 1, None
        rows = {x: y for x, y in gradients.rows.items() if arrays[x] is not None}
        self._apply(numbers, Gradients(arrays, rows))
        if len(self._together) == len(sharing):
            self._apply_together()

    def _apply(self, numbers: range, gradients: Gradients) -> None:
        self.has_begun = True
        self._sections.apply(numbers, gradients, self._values, self._verdict, self._run.team.sum)

    def _apply_together(self) -> None:
        if self._together:
            whole, together, self._together = self._sections.whole, self._together, {}
            self._apply(whole, Gradients([*map(together.get, whole)]))

    def count(self) -> None:
        """Finish the step, and advance the iteration or the accumulation."""
        progress = self._run.progress
        self._apply_together()
        if self.adds:
            progress.accumulation.add(Gradients(self._applied, self._rows), 1, self._examples)
        else:
            progress.set(progress.iteration.item() + 1)


class LayerStep:
    """The open step of `Optimizer.stepping`, which each layer's updater joins."""

    def __init__(
        self, run: Run, step: SplitStep, gradients: Gradients, has_changed: Callable[[range], bool]
    ) -> None:
        self._run, self._step, self._gradients = run, step, gradients
        self._has_changed = has_changed
        self._stepped: set[int] = set()

    def take(self, name: str, names: list[str], params: Any, gradient: Any) -> None:
        """Step the layer or parameter `name`. `names` are the parameters in it."""
        own = layer_views(self._run.memory, self._run.grads, names)
        for what, given, expected in (
            ("params", params, own.params),
            ("grads", gradient, own.grads),
        ):
            is_own = isinstance(given, np.ndarray) and given.size == expected.size
            if not (is_own and (address(given) == address(expected) or not given.size)):
                raise (LayoutError if what == "params" else GradientError)(
                    f"inside stepping(), {name!r} is stepped on the optimizer's own arrays, whose "
                    f"gradients were measured on entry. Pass opt.layer({name!r}).{what}."
                )
        first = self._run.layout[names[0]].number
        if not self._stepped.isdisjoint(numbers := range(first, first + len(names))):
            raise UpdatersError(f"{name!r} has been stepped already inside this stepping().")
        if self._has_changed(numbers):
            raise GradientError(
                f"the gradient of {name!r} has changed since stepping() measured it, so it would "
                "escape the clip and the check for NaN. Finish the backward pass before the block."
            )
        self._stepped.update(numbers)
        if self._step.goes_ahead:
            self._step.apply(numbers, cut(self._gradients, numbers))


@contextmanager
def stepping(run: Run, batch_size: Any, grad_scale: Any, zero_grads: bool) -> Iterator[StepReport]:
    with run.changing("step", exclusive=True):
        if run.team.size > 1:
            raise LayoutError("a sharded run has no whole layers to step. Use step.")
        batch = run.prepare(None, batch_size, grad_scale, zero_grads)
        gradients, waiting = batch.gradients, run.progress.accumulation
        step = first = SplitStep(run, batch)
        report = step.judge(step.measure(gradients))
        accumulator = run.stepper.accumulator
        is_full = (
            accumulator and step.goes_ahead and waiting.calls + 1 >= run.layout.config.accumulate
        )
        try:
            # The update's norms are those of the sums, so these gradients are added first.
            if accumulator and is_full:
                step.apply(range(len(run.layout)), gradients)
                step.count()
                step, gradients = SplitStep(run, batch, True), accumulator.total(waiting, True)
                report = step.judge(step.measure(gradients))
            run.stepper.open(
                LayerStep(
                    run, step, gradients, lambda x: first.has_changed(x, cut(batch.gradients, x))
                )
            )
            yield report
            if step.goes_ahead:
                step.count()
        except BaseException as error:
            if step.has_begun or is_full:
                run.tear_step(error)
            raise
        finally:
            run.stepper.open(None)
            if is_full:
                waiting.reset()
                run.memory.clear_accumulator()
            run.push()
        for array in batch.to_clear if zero_grads else ():
            array[...] = 0
