"""Adan (arXiv 2208.06677)."""

import numpy as np

from updaters.config.registry import register
from updaters.config.schedule import LearningRate, ScheduledDecay
from updaters.config.slots import Mean, MeanSquare
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import Beta1, Beta2, DecoupledDecay, Epsilon, EpsilonRoot, decayed, mix


@register
class Adan(UpdaterConfig):
    """optax's Adan: Adam that also follows how the gradient is changing."""

    learning_rate: LearningRate = 1e-3
    beta1: Beta1 = 0.98
    beta2: ScheduledDecay = 0.92
    """The decay of the mean change in the gradient."""
    beta3: Beta2 = 0.99
    epsilon: Epsilon = 1e-8
    epsilon_root: EpsilonRoot = 1e-8
    weight_decay: DecoupledDecay = 0.0

    def slots(self) -> Slots:
        return {"m": Mean(0), "v": Mean(0), "n": MeanSquare(0), "previous": Mean(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        t, lead = clock.t, 1 - self.beta2
        change = np.where(t > 1, g - state.previous, 0.0)
        state.previous = g
        state.m = mix(state.m, g, self.beta1)
        state.v = mix(state.v, change, self.beta2)
        state.n = mix(state.n, (g + lead * change) ** 2, self.beta3)
        mean = 1 / (1 - self.beta1**t) * state.m + lead / (1 - self.beta2**t) * state.v
        size = np.sqrt(1 / (1 - self.beta3**t) * state.n + self.epsilon_root) + self.epsilon
        return self.learning_rate * decayed(mean / size, w, self.weight_decay)
