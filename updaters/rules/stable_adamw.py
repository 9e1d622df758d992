"""StableAdamW (arXiv 2304.13013)."""

import numpy as np

from updaters.config.registry import register
from updaters.config.updater import Clock, RuleState, Value
from updaters.rules.adam import AdamMoments
from updaters.rules.common import Beta2, DecoupledDecay, Epsilon, decayed, mix


def _corrected(beta: float, t: Value) -> Value:
    """The decay under which a running mean has no bias."""
    return beta * (1 - beta ** (t - 1)) / (1 - beta**t)


@register
class StableAdamW(AdamMoments):
    """AdamW that lowers a tensor's rate when its gradient outgrows its second moment."""

    _state_family = "StableAdamW"  # its moments are stored corrected

    beta2: Beta2 = 0.99
    epsilon: Epsilon = 1e-6
    weight_decay: DecoupledDecay = 0.01

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.m = mix(state.m, g, _corrected(self.beta1, clock.t))
        state.v = mix(state.v, g * g, _corrected(self.beta2, clock.t))
        surprise = np.sqrt(np.mean(g * g / np.maximum(state.v, self.epsilon**2)))
        rate = self.learning_rate / np.maximum(surprise, 1.0)
        step = rate * state.m / (np.sqrt(state.v) + self.epsilon)
        return decayed(step, w, self.weight_decay, rate)
