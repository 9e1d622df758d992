"""Dividing by the root of a running mean of squared gradients."""

from typing import Annotated

import numpy as np
from pydantic import Field

from updaters.config.registry import register
from updaters.config.schedule import LearningRate, ScheduledDecay, evaluate
from updaters.config.slots import Mean, MeanSquare
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import (
    Beta2,
    CoupledDecay,
    Epsilon,
    InitialAccumulator,
    Nesterov,
    decayed,
    is_used,
    mix,
)

Centered = Annotated[bool, Field(description="Divide by the gradients' spread, not their size.")]


@register
class RmsProp(UpdaterConfig):
    """DL4J's RmsProp. Its mean square starts at epsilon."""

    learning_rate: LearningRate = 0.1
    rms_decay: Beta2 = 0.95
    epsilon: Epsilon = 1e-8

    def slots(self) -> Slots:
        return {"g": MeanSquare(evaluate(self.epsilon, 0, 0))}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.g = mix(state.g, g * g, self.rms_decay)
        return self.learning_rate * g / (np.sqrt(state.g) + self.epsilon)


def _slots(initial_square: float, centered: bool, momentum: Value) -> Slots:
    return {
        "v": MeanSquare(initial_square),
        **({"m": Mean(0)} if centered else {}),
        **({"velocity": Mean(0)} if momentum else {}),
    }


def _variance(g: Value, state: RuleState, decay: float, centered: bool) -> Value:
    state.v = mix(state.v, g * g, decay)
    if not centered:
        return state.v
    state.m = mix(state.m, g, decay)
    # Under a steady gradient, rounding can take the difference below zero.
    return np.maximum(state.v - state.m * state.m, 0.0)


@register
class TorchRMSprop(UpdaterConfig):
    """torch's RMSprop, plain, centred or with momentum."""

    learning_rate: LearningRate = 0.01
    alpha: Beta2 = 0.99
    epsilon: Epsilon = 1e-8
    momentum: ScheduledDecay = 0.0
    """The share of the velocity that each step keeps. At 0 there is no velocity."""
    centered: Centered = False
    weight_decay: CoupledDecay = 0.0

    def slots(self) -> Slots:
        return _slots(0.0, self.centered, self.momentum)

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        g = decayed(g, w, self.weight_decay)
        direction = g / (np.sqrt(_variance(g, state, self.alpha, self.centered)) + self.epsilon)
        if is_used(self.momentum):
            direction = state.velocity = self.momentum * state.velocity + direction
        return self.learning_rate * direction


@register
class OptaxRMSprop(UpdaterConfig):
    """optax's and Keras's RMSprop: epsilon under the root, and a velocity that holds the rate."""

    learning_rate: LearningRate = 1e-3
    decay: Beta2 = 0.9
    epsilon: Epsilon = 1e-8
    epsilon_in_root: bool = True
    """Add epsilon under the square root rather than after it."""
    initial_accumulator: InitialAccumulator = 0.0
    momentum: ScheduledDecay = 0.0
    """The share of the velocity that each step keeps. At 0 there is no velocity."""
    nesterov: Nesterov = False
    centered: Centered = False

    def slots(self) -> Slots:
        return _slots(self.initial_accumulator, self.centered, self.momentum)

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        v = _variance(g, state, self.decay, self.centered)
        size = np.sqrt(v + self.epsilon) if self.epsilon_in_root else np.sqrt(v) + self.epsilon
        change = -self.learning_rate * g / size
        if not is_used(self.momentum):
            return -change
        state.velocity = self.momentum * state.velocity + change
        return -(change + self.momentum * state.velocity if self.nesterov else state.velocity)
