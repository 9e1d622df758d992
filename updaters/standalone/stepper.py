"""Carries out a plan for an updater or for `apply_sgd`, outside any run's step."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, Protocol

from updaters.arrays import Array
from updaters.backends.host import HOST
from updaters.config.fields import to_whole_number
from updaters.config.schedule import by_epoch
from updaters.config.settings import Settings
from updaters.errors import ConfigError
from updaters.process import uninterrupted
from updaters.step.gradients import Gradients
from updaters.step.judge import refusal
from updaters.step.numbers import Numbers
from updaters.step.plan import Plan, Values
from updaters.step.trace import reads_weights


class Owner(Protocol):
    """The run that an updater belongs to."""

    counts: Array
    """The run's step counts for the updater's parameters, which the updater advances."""

    def epoch(self) -> int: ...

    def takes(self, params: Any, gradient: Any) -> bool:
        """If `Optimizer.stepping` is open, do this update as a part of it, and return True."""

    def settings(self) -> tuple[list[Settings], Numbers]:
        """Each parameter's settings and rate, with the run's overrides and the plateau's cuts."""


class StandaloneStepper:
    """Steps one plan on the host, by its configured settings or else by its owner's.

    With an owner, each target must be a cohort of its own.
    """

    def __init__(self, plan: Plan, owner: Owner | None = None) -> None:
        self.plan, self._engine, self._owner = plan, HOST.engine(plan), owner
        by_cohort = {target.cohort: target.settings for target in plan.targets}
        self._settings = [by_cohort[cohort] for cohort in range(len(by_cohort))]
        self._numbers = Numbers(self._settings, [partial(_rate, x) for x in self._settings])

    @cached_property
    def reads_weights(self) -> bool:
        return reads_weights(self.plan)

    @cached_property
    def _reads_epoch(self) -> bool:
        return any(by_epoch((x.updater, x.regularization)) for x in self._settings if not x.frozen)

    def step(
        self,
        gradients: Gradients,
        iteration: int | None = 0,
        epoch: int | None = None,
        weights: Sequence[Array] | None = None,
    ) -> None:
        """Every target's step number is `iteration + 1`. Raises if a gradient is not finite."""
        owner, counters = self._owner, self.plan.counters
        settings, numbers = owner.settings() if owner else (self._settings, self._numbers)
        if iteration is None:
            raise ConfigError("pass the iteration, or step inside `with opt.stepping():`.")
        if epoch is None and owner is None and self._reads_epoch:
            raise ConfigError(
                "a schedule goes by the epoch, and would stay at the first. Pass epoch=."
            )
        if epoch is None:
            epoch = owner.epoch() if owner else 0
        iteration = to_whole_number(iteration, "iteration", least=0)
        scheduled = numbers.at(iteration, to_whole_number(epoch, "epoch", least=0))
        counters.counts[:] = counters.iteration[0] = iteration
        self._engine.ready(settings)
        with nullcontext() if self._engine.indivisible else uninterrupted():
            outcome = self._engine.step(gradients, Values(settings, scheduled, weights=weights))
        if not outcome.applied:
            raise refusal(self.plan.targets, outcome.squares)
        if owner:
            stepped = counters.counts > iteration
            owner.counts[stepped] = owner.counts[stepped].clip(min=iteration + 1)


def _rate(settings: Settings, iteration: int, epoch: int) -> float:
    if settings.frozen:
        return 0.0
    return settings.updater.learning_rate_at(iteration, epoch) * settings.learning_rate_scale
