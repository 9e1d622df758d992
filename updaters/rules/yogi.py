"""Yogi (Zaheer et al., NeurIPS 2018)."""

import numpy as np

from updaters.config.registry import register
from updaters.config.schedule import LearningRate
from updaters.config.slots import Mean, MeanSquare
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import Beta1, Beta2, Epsilon, mix


@register
class Yogi(UpdaterConfig):
    """optax's Yogi: Adam, with a second moment that moves by a share of g**2 in either direction."""

    learning_rate: LearningRate = 1e-3
    beta1: Beta1 = 0.9
    beta2: Beta2 = 0.999
    epsilon: Epsilon = 1e-3

    def slots(self) -> Slots:
        return {"m": Mean(0), "v": MeanSquare(1e-6)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.m = mix(state.m, g, self.beta1)
        state.v = state.v - (1 - self.beta2) * np.sign(state.v - g * g) * (g * g)
        m, v = state.m / (1 - self.beta1**clock.t), state.v / (1 - self.beta2**clock.t)
        return self.learning_rate * m / (np.sqrt(v) + self.epsilon)
