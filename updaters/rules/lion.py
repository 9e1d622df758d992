"""Lion (arXiv 2302.06675)."""

import numpy as np

from updaters.config.registry import register
from updaters.config.schedule import LearningRate, ScheduledDecay
from updaters.config.slots import Mean
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import DecoupledDecay, decayed, mix


@register
class Lion(UpdaterConfig):
    """optax's Lion: step by the sign of the momentum. Use a smaller rate than for Adam."""

    learning_rate: LearningRate = 1e-4
    beta1: ScheduledDecay = 0.9
    """The momentum's weight, against the gradient's, in the direction."""
    beta2: ScheduledDecay = 0.99
    """The decay of the momentum."""
    weight_decay: DecoupledDecay = 1e-3

    def slots(self) -> Slots:
        return {"m": Mean(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        direction = np.sign(mix(state.m, g, self.beta1))
        state.m = mix(state.m, g, self.beta2)
        return self.learning_rate * decayed(direction, w, self.weight_decay)
