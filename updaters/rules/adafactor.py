"""Adafactor (arXiv 1804.04235)."""

import math
from typing import Annotated, Any

import numpy as np

from updaters.arrays import Shape
from updaters.config.fields import NonPositive
from updaters.config.registry import register
from updaters.config.schedule import Bounds, LearningRate, Scheduled
from updaters.config.slots import MeanSquare
from updaters.config.updater import Clock, RuleState, Slots, TensorRule, Value
from updaters.rules.common import DecoupledDecay, decayed, mix


def _rms(x: Value) -> Value:
    return np.linalg.norm(x) / math.sqrt(x.size)


@register
class Adafactor(TensorRule):
    """torch's Adafactor, which keeps a matrix's second moment as one row and one column."""

    learning_rate: LearningRate = 0.01
    beta2_decay: NonPositive = -0.8
    """Step t moves the second moment by the share t**beta2_decay."""
    epsilon: Scheduled | None = None
    """A floor on the gradient's size. Defaults to the dtype's machine epsilon."""
    min_scale: Scheduled = 1e-3
    """A floor on the size of the weights, which steps are proportional to (torch's eps[1])."""
    clip_threshold: Annotated[Any, Bounds(least=1)] = 1.0
    """The largest root mean square of a direction (torch's d)."""
    weight_decay: DecoupledDecay = 0.0

    def slots(self) -> Slots:
        return dict.fromkeys(("row", "column", "v"), MeanSquare(0))

    def slot_shapes(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) < 2:
            return {"v": shape}
        return {"row": (*shape[:-1], 1), "column": (*shape[:-2], 1, shape[-1])}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        floor = float(np.finfo(g.dtype).eps) if self.epsilon is None else self.epsilon
        decay, squares = 1 - clock.t**self.beta2_decay, g * g
        if g.ndim < 2:
            variance = state.v = mix(state.v, squares, decay)
        else:
            state.row = mix(state.row, squares.mean(axis=-1, keepdims=True), decay)
            state.column = mix(state.column, squares.mean(axis=-2, keepdims=True), decay)
            overall = np.maximum(state.row.mean(axis=-2, keepdims=True), floor)
            variance = state.row / overall * state.column
        direction = g / np.sqrt(np.maximum(variance, floor * floor))
        size = np.maximum(self.min_scale, _rms(w)) * np.minimum(self.learning_rate, clock.t**-0.5)
        step = size / np.maximum(1.0, _rms(direction) / self.clip_threshold) * direction
        return decayed(step, w, self.weight_decay, self.learning_rate)
