"""Steps a plan at its configured rates, with no Run around it."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial

from updaters.arrays import Array
from updaters.backends.host import HOST
from updaters.config.fields import to_whole_number
from updaters.config.settings import Settings
from updaters.process import uninterrupted
from updaters.step.clipping import refusal
from updaters.step.gradients import Gradients
from updaters.step.plan import Plan, Values
from updaters.step.timetable import Timetable
from updaters.step.trace import reads_weights


class Bare:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._engine = plan, HOST.engine(plan)
        by_cohort = {target.cohort: target.settings for target in plan.targets}
        self._settings = [by_cohort[cohort] for cohort in range(len(by_cohort))]
        self._timetable = Timetable(self._settings, [partial(_rate, x) for x in self._settings])

    @cached_property
    def reads_weights(self) -> bool:
        return reads_weights(self.plan)

    def step(
        self,
        gradients: Gradients,
        iteration: int = 0,
        epoch: int = 0,
        weights: Sequence[Array] | None = None,
    ) -> None:
        """Every target's step number is `iteration + 1`. Raises if a gradient is not finite."""
        iteration = to_whole_number(iteration, "iteration", least=0)
        scheduled = self._timetable.at(iteration, to_whole_number(epoch, "epoch", least=0))
        self.plan.counters.counts[:] = self.plan.counters.iteration[0] = iteration
        self._engine.ready(self._settings)
        with nullcontext() if self._engine.indivisible else uninterrupted():
            outcome = self._engine.step(
                gradients, Values(self._settings, scheduled, weights=weights)
            )
        if not outcome.applied:
            raise refusal(self.plan.targets, outcome.squares)


def _rate(settings: Settings, iteration: int, epoch: int) -> float:
    if settings.frozen:
        return 0.0
    return settings.updater.learning_rate_at(iteration, epoch) * settings.learning_rate_scale
