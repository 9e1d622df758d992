"""Dividing by the root of all squared gradients so far."""

import numpy as np

from updaters.arrays import Shape
from updaters.config.registry import register
from updaters.config.schedule import LearningRate, Scheduled
from updaters.config.slots import SumOfSquares
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import CoupledDecay, Epsilon, EpsilonRoot, InitialAccumulator, decayed


@register
class AdaGrad(UpdaterConfig):
    """DL4J's AdaGrad. Its history starts at 1e-6, whatever epsilon is."""

    learning_rate: LearningRate = 0.1
    epsilon: Epsilon = 1e-6

    def slots(self) -> Slots:
        return {"grad": SumOfSquares(1e-6)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.grad = state.grad + g * g
        return self.learning_rate * g / (np.sqrt(state.grad) + self.epsilon)


@register
class TorchAdagrad(UpdaterConfig):
    """torch's Adagrad."""

    learning_rate: LearningRate = 0.01
    learning_rate_decay: Scheduled = 0.0
    """The rate is divided by 1 + (t - 1) * learning_rate_decay."""
    epsilon: Epsilon = 1e-10
    initial_accumulator: InitialAccumulator = 0.0
    weight_decay: CoupledDecay = 0.0

    def slots(self) -> Slots:
        return {"squares": SumOfSquares(self.initial_accumulator)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        g = decayed(g, w, self.weight_decay)
        state.squares = state.squares + g * g
        rate = self.learning_rate / (1 + (clock.t - 1) * self.learning_rate_decay)
        return rate * g / (np.sqrt(state.squares) + self.epsilon)


@register
class OptaxAdagrad(UpdaterConfig):
    """optax's and Keras's Adagrad, with epsilon under the root; TensorFlow's at epsilon 0."""

    learning_rate: LearningRate = 1e-3
    epsilon: EpsilonRoot = 1e-7
    initial_accumulator: InitialAccumulator = 0.1

    def slots(self) -> Slots:
        return {"squares": SumOfSquares(self.initial_accumulator)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.squares = state.squares + g * g
        step = self.learning_rate * g / np.sqrt(state.squares + self.epsilon)
        return np.where(state.squares == 0, 0.0, step)


@register
class RowWiseAdagrad(UpdaterConfig):
    """torchrec's Adagrad for embedding tables, which keeps one value for each row."""

    learning_rate: LearningRate = 0.01
    epsilon: Epsilon = 1e-10
    initial_accumulator: InitialAccumulator = 0.0

    def slots(self) -> Slots:
        return {"squares": SumOfSquares(self.initial_accumulator)}

    def slot_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"squares": shape[:1] + (1,) * (len(shape) - 1)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.squares = state.squares + np.mean(g * g, tuple(range(1, g.ndim)), keepdims=True)
        return self.learning_rate / (np.sqrt(state.squares) + self.epsilon) * g
