"""Rules for large batches, which size each tensor's step by its weights' norm."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from updaters.config.registry import register
from updaters.config.schedule import Bounds, LearningRate, Scheduled
from updaters.config.slots import Mean
from updaters.config.updater import Clock, RuleState, Slots, TensorRule, Value
from updaters.rules.adam import AdamMoments
from updaters.rules.common import Epsilon, EpsilonRoot, MomentumFactor, Nesterov, decayed

InnerDecay = Annotated[
    Scheduled, Field(description="weight_decay * w is added before the trust ratio is taken.")
]


def _trust_ratio(w: Value, step: Value, coefficient: float = 1.0, epsilon: float = 0.0) -> Value:
    weights, steps = np.linalg.norm(w), np.linalg.norm(step)
    return np.where((weights != 0) & (steps != 0), coefficient * weights / (steps + epsilon), 1.0)


@register
class Lamb(AdamMoments, TensorRule):
    """optax's LAMB: Adam's direction, scaled to the norm of the weights (arXiv 1904.00962)."""

    epsilon: Epsilon = 1e-6
    epsilon_root: EpsilonRoot = 0.0
    weight_decay: InnerDecay = 0.0

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        self._track(g, state)
        size = np.sqrt(1 / (1 - self.beta2**clock.t) * state.v + self.epsilon_root) + self.epsilon
        step = decayed(1 / (1 - self.beta1**clock.t) * state.m / size, w, self.weight_decay)
        return self.learning_rate * _trust_ratio(w, step) * step


@register
class Lars(TensorRule):
    """optax's LARS: momentum on gradients scaled to the norm of the weights (arXiv 1708.03888)."""

    learning_rate: LearningRate = 1.0
    momentum: MomentumFactor = 0.9
    nesterov: Nesterov = False
    trust_coefficient: Annotated[Any, Bounds(excludes_least=True)] = 1e-3
    """A step's norm as a share of the weights', before the rate."""
    epsilon: Epsilon = 0.0
    weight_decay: InnerDecay = 0.0

    def slots(self) -> Slots:
        return {"velocity": Mean(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        g = decayed(g, w, self.weight_decay)
        step = self.learning_rate * _trust_ratio(w, g, self.trust_coefficient, self.epsilon) * g
        state.velocity = self.momentum * state.velocity + step
        return step + self.momentum * state.velocity if self.nesterov else state.velocity
