"""Scaling gradients by the size of past updates (arXiv 1212.5701)."""

import numpy as np

from updaters.config.registry import register
from updaters.config.schedule import LearningRate, ScheduledDecay
from updaters.config.slots import MeanSquare
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import CoupledDecay, EpsilonRoot, decayed, mix


class _AdaDeltaMeans(UpdaterConfig):
    """The running means that the forms of AdaDelta share."""

    _state_family = "AdaDelta"

    rho: ScheduledDecay = 0.95
    """The decay of both running means."""
    epsilon: EpsilonRoot = 1e-6

    def slots(self) -> Slots:
        return {"msg": MeanSquare(0), "msdx": MeanSquare(0)}  # of gradients, and of updates

    def _delta(self, g: Value, state: RuleState) -> Value:
        state.msg = mix(state.msg, g * g, self.rho)
        delta = g * (np.sqrt(state.msdx + self.epsilon) / np.sqrt(state.msg + self.epsilon))
        state.msdx = mix(state.msdx, delta * delta, self.rho)
        return delta


@register
class AdaDelta(_AdaDeltaMeans):
    """DL4J's AdaDelta, which has no learning rate."""

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        return self._delta(g, state)


@register
class TorchAdadelta(_AdaDeltaMeans):
    """The Adadelta of torch, optax and TensorFlow, which has a learning rate."""

    learning_rate: LearningRate = 1.0
    rho: ScheduledDecay = 0.9
    weight_decay: CoupledDecay = 0.0

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        return self.learning_rate * self._delta(decayed(g, w, self.weight_decay), state)
