"""AdEMAMix (arXiv 2409.03137)."""

import numpy as np

from updaters.config.registry import register
from updaters.config.schedule import Scheduled, ScheduledDecay
from updaters.config.slots import Mean
from updaters.config.updater import Clock, RuleState, Slots, Value
from updaters.rules.adam import AdamMoments
from updaters.rules.common import DecoupledDecay, EpsilonRoot, decayed, mix


@register
class AdEMAMix(AdamMoments):
    """optax's AdEMAMix: Adam plus a second, much slower mean of the gradient."""

    beta3: ScheduledDecay = 0.9999
    """The decay of the slow mean."""
    alpha: Scheduled = 5.0
    """The weight of the slow mean."""
    epsilon_root: EpsilonRoot = 0.0
    weight_decay: DecoupledDecay = 0.0

    def slots(self) -> Slots:
        return {**super().slots(), "slow": Mean(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        self._track(g, state)
        state.slow = mix(state.slow, g, self.beta3)
        mean = 1 / (1 - self.beta1**clock.t) * state.m + self.alpha * state.slow
        size = np.sqrt(1 / (1 - self.beta2**clock.t) * state.v + self.epsilon_root) + self.epsilon
        return self.learning_rate * decayed(mean / size, w, self.weight_decay)
