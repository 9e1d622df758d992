"""Muon: momentum, orthogonalised by Newton-Schulz steps."""

import math
from typing import Annotated, Literal

from pydantic import Field

from updaters.arrays import Array, Shape
from updaters.config.fields import AnyCase, Count, Finite
from updaters.config.registry import register
from updaters.config.schedule import LearningRate
from updaters.config.slots import Mean
from updaters.config.updater import Clock, RuleState, Slots, TensorRule, Value
from updaters.errors import LayoutError
from updaters.rules.common import (
    DecoupledDecay,
    Epsilon,
    MomentumFactor,
    Nesterov,
    decayed,
    mix,
    norm,
)


@register
class Muon(TensorRule):
    """torch's Muon, for matrices. It orthogonalises in the working dtype, not in bfloat16."""

    learning_rate: LearningRate = 1e-3
    momentum: MomentumFactor = 0.95
    nesterov: Nesterov = True
    weight_decay: DecoupledDecay = 0.1
    epsilon: Epsilon = 1e-7
    ns_steps: Annotated[Count, Field(lt=100)] = 5
    """How many Newton-Schulz steps to take."""
    ns_coefficients: tuple[Finite, Finite, Finite] = (3.4445, -4.775, 2.0315)
    """The coefficients of x, x**3 and x**5 in each of those steps."""
    adjust_learning_rate: Annotated[Literal["original", "match_rms_adamw"], AnyCase] = "original"
    """How a matrix's shape scales its rate; match_rms_adamw lets you reuse AdamW's rate."""

    def slots(self) -> Slots:
        return {"m": Mean(0)}

    def slot_shapes(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) != 2:
            raise LayoutError(
                f"Muon needs a matrix, got the shape {shape}. "
                'Give it a group with "ndim": 2, and the other parameters another rule.'
            )
        return super().slot_shapes(shape)

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.m = mix(state.m, g, self.momentum)
        direction = mix(state.m, g, self.momentum) if self.nesterov else state.m
        rows, columns = g.shape
        if self.adjust_learning_rate == "original":
            scale = math.sqrt(max(1, rows / columns))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        step = self.learning_rate * scale * self._orthogonalise(direction)
        return decayed(step, w, self.weight_decay, self.learning_rate)

    def _orthogonalise(self, x: Array) -> Array:
        if x.shape[0] > x.shape[1]:  # keeps the Gram matrix small
            return self._orthogonalise(x.T).T
        a, b, c = self.ns_coefficients
        x = x / max(norm(x), self.epsilon)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x
