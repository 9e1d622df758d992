"""TensorFlow's rules that assign the weight, so that L1 leaves exact zeros."""

import numpy as np

from updaters.config.fields import NonNegative, NonPositive, Positive
from updaters.config.registry import register
from updaters.config.schedule import LearningRate, Scheduled
from updaters.config.slots import Sum, SumOfSquares
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import decayed


def _shrink(x: Value, amount: Value) -> Value:
    """Move towards zero by `amount`, and stop there."""
    return x - np.clip(x, -amount, amount)


class _Penalised(UpdaterConfig):
    """The fields of the rules that have their own L1 and L2 penalties."""

    learning_rate: LearningRate = 0.1
    l1: Scheduled = 0.0
    """The strength of the L1 penalty. Higher leaves more weights at exactly zero."""
    l2: Scheduled = 0.0
    """The strength of the L2 penalty."""
    initial_accumulator: Positive = 0.1
    """Where the sum of squared gradients starts from."""


@register
class AdagradDA(_Penalised):
    """Dual averaging: each weight follows from its gradients' sums alone.

    The first step discards the initial weights. T is the optimizer's iteration plus 1, so a row
    that sparse steps left out catches up when it is next seen, or on `Optimizer.catch_up`.
    """

    def slots(self) -> Slots:
        return {"gradients": Sum(0), "squares": SumOfSquares(self.initial_accumulator)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.gradients = state.gradients + g
        state.squares = state.squares + g * g
        return w - self.caught_up_weight(w, state, clock)

    def caught_up_weight(self, w: Value, state: RuleState, clock: Clock) -> Value:
        rate, steps = self.learning_rate, clock.iteration + 1
        pull = _shrink(state.gradients, self.l1 * steps)
        return -rate * pull / (self.l2 * steps * rate + np.sqrt(state.squares))


@register
class Ftrl(_Penalised):
    """Follow the regularized leader. At a rate of 0 the weights stay as they are."""

    initial_accumulator: NonNegative = 0.1
    learning_rate_power: NonPositive = -0.5
    """How the rate falls with the squared gradients; 0 keeps it fixed."""
    l2_shrinkage: Scheduled = 0.0
    """An L2 penalty that enters through the gradient."""
    beta: Scheduled = 0.0
    """Added to the divisor, to soften the first steps."""

    def slots(self) -> Slots:
        return {"squares": SumOfSquares(self.initial_accumulator), "linear": Sum(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        moving = self.learning_rate > 0
        per_rate = np.where(moving, 1 / self.learning_rate, 0.0)
        before = state.squares**-self.learning_rate_power
        state.squares = state.squares + g * g
        after = state.squares**-self.learning_rate_power
        shrunk = decayed(g, w, 2 * self.l2_shrinkage)
        state.linear = state.linear + (shrunk - (after - before) * per_rate * w)
        curvature = (after + self.beta) * per_rate + 2 * self.l2
        # Without an initial accumulator, a tiny gradient's square can leave no curvature.
        leader = np.where(curvature > 0, _shrink(-state.linear, self.l1) / curvature, 0.0)
        return w - np.where(moving, leader, w)


@register
class ProximalAdagrad(_Penalised):
    """An Adagrad step, followed by the exact effect of the penalties."""

    def slots(self) -> Slots:
        return {"squares": SumOfSquares(self.initial_accumulator)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.squares = state.squares + g * g
        rate = self.learning_rate / np.sqrt(state.squares)
        return w - _shrink(w - rate * g, rate * self.l1) / (1 + rate * self.l2)
