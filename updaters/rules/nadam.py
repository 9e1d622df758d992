"""Adam with Nesterov momentum, and Adam with a rectified start."""

import numpy as np

from updaters.config.registry import register
from updaters.config.schedule import LearningRate, Scheduled
from updaters.config.updater import Clock, RuleState, Value
from updaters.rules.adam import AdamMoments
from updaters.rules.common import decayed, mix


@register
class Nadam(AdamMoments):
    """DL4J's Nadam, which never corrects the bias of the second moment."""

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        self._track(g, state)
        step_size = self.learning_rate / (1 - self.beta1**clock.t)
        return step_size * mix(state.m, g, self.beta1) / (np.sqrt(state.v) + self.epsilon)


class _EitherDecay(AdamMoments):
    """Adam's moments, with a weight decay that is either coupled or decoupled."""

    weight_decay: Scheduled = 0.0
    """The strength of the pull of the weights towards zero."""
    decoupled_weight_decay: bool = False
    """Shrink the weights directly, as AdamW does, instead of adding to the gradient."""

    def _with_coupled_decay(self, g: Value, w: Value) -> Value:
        return g if self.decoupled_weight_decay else decayed(g, w, self.weight_decay)

    def _with_decoupled_decay(self, step: Value, w: Value) -> Value:
        decay = self.weight_decay if self.decoupled_weight_decay else 0.0
        return decayed(step, w, decay, self.learning_rate)


@register
class TorchNAdam(_EitherDecay):
    """torch's NAdam, whose momentum warms up from half of beta1."""

    learning_rate: LearningRate = 2e-3
    momentum_decay: Scheduled = 4e-3
    """How quickly the momentum rises to beta1."""

    def scalars(self) -> dict[str, float]:
        return {"mu_product": 1.0}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        g = self._with_coupled_decay(g, w)
        self._track(g, state)
        mu = self.beta1 * (1 - 0.5 * 0.96 ** (self.momentum_decay * clock.t))
        mu_next = self.beta1 * (1 - 0.5 * 0.96 ** (self.momentum_decay * (clock.t + 1)))
        state.mu_product = state.mu_product * mu
        of_m = self.learning_rate * mu_next / (1 - state.mu_product * mu_next)
        of_g = self.learning_rate * (1 - mu) / (1 - state.mu_product)
        size = np.sqrt(state.v * (1 / (1 - self.beta2**clock.t))) + self.epsilon
        return self._with_decoupled_decay((of_m * state.m + of_g * g) / size, w)


@register
class RAdam(_EitherDecay):
    """torch's RAdam: plain momentum until the second moment can be trusted (arXiv 1908.03265)."""

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        self._track(self._with_coupled_decay(g, w), state)
        t, limit = clock.t, 2 / (1 - self.beta2) - 1
        rho = limit - 2 * t * self.beta2**t / (1 - self.beta2**t)
        rectifier = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        adaptive = rectifier * self._adam_step(state.m, state.v, t, "raw")
        plain = self.learning_rate / (1 - self.beta1**t) * state.m
        return self._with_decoupled_decay(np.where(rho > 5, adaptive, plain), w)
