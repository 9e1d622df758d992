"""Prodigy (arXiv 2306.06101)."""

import numpy as np

from updaters.config.fields import Positive
from updaters.config.registry import register
from updaters.config.schedule import LearningRate
from updaters.config.slots import Mean
from updaters.config.updater import (
    FROM_WEIGHTS,
    Clock,
    RuleState,
    Slots,
    Value,
    sum_over_parameters,
)
from updaters.rules.adam import AdamMoments
from updaters.rules.common import DecoupledDecay, decayed, is_used, mix


@register
class Prodigy(AdamMoments):
    """Adam that finds its own step size, from an estimate of how far the weights have to go."""

    _state_family = "Prodigy"

    learning_rate: LearningRate = 1.0
    """A factor on the estimate. Leave it at 1, or let a schedule take it from 1 down."""
    weight_decay: DecoupledDecay = 0.0
    initial_estimate: Positive = 1e-6
    """Where the estimate starts. It only grows."""
    bias_correction: bool = False
    """Correct the moments for their start at zero, as Adam does."""
    safeguard_warmup: bool = False
    """Keep a warmup's small rates from inflating the estimate."""

    def slots(self) -> Slots:
        return {**super().slots(), "s": Mean(0), "start": FROM_WEIGHTS}

    def scalars(self) -> dict[str, float]:
        return {"estimate": self.initial_estimate, "progress": 0.0, "steps": 0.0}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        d, t, beta3 = state.estimate, state.steps + 1, np.sqrt(self.beta2)
        correction = np.sqrt(1 - self.beta2**t) / (1 - self.beta1**t) if self.bias_correction else 1
        rate, growth = d * self.learning_rate * correction, d / self.initial_estimate
        takes_part = rate > 0
        state.m = np.where(takes_part, mix(state.m, d * g, self.beta1), state.m)
        state.v = np.where(takes_part, mix(state.v, d * d * g * g, self.beta2), state.v)
        s = beta3 * state.s + growth * (d if self.safeguard_warmup else rate) * g
        state.s = np.where(takes_part, s, state.s)

        progress = beta3 * state.progress + sum_over_parameters(
            growth * rate * g * (state.start - w)
        )
        spread = sum_over_parameters(takes_part * abs(s))
        moves = spread > 0
        d = state.estimate = np.where(moves, np.maximum(d, progress / spread), d)
        state.progress, state.steps = np.where(moves, progress, state.progress), state.steps + moves

        mean = state.m if is_used(self.beta1) else d * g
        return (
            moves
            * rate
            * decayed(mean / (np.sqrt(state.v) + d * self.epsilon), w, self.weight_decay)
        )
