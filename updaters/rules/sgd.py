"""Gradient descent, plain and with momentum."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from updaters.config.registry import register
from updaters.config.schedule import Bounds, LearningRate
from updaters.config.slots import Mean
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import CoupledDecay, MomentumFactor, Nesterov, decayed


@register
class Sgd(UpdaterConfig):
    """Step against the gradient: w -= learning_rate * g."""

    learning_rate: LearningRate = 1e-3

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        return self.learning_rate * g


@register
class NoOp(UpdaterConfig):
    """Subtract the gradient as it is. As in DL4J this freezes nothing: for that, use a group."""

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        return g


@register
class Nesterovs(UpdaterConfig):
    """DL4J's and Keras's Nesterov momentum, whose velocity already holds the rate."""

    learning_rate: LearningRate = 0.1
    momentum: MomentumFactor = 0.9

    def slots(self) -> Slots:
        return {"v": Mean(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        carried = self.momentum * state.v
        state.v = carried - self.learning_rate * g
        return carried - (1 + self.momentum) * state.v


@register
class Momentum(UpdaterConfig):
    """torch's SGD with momentum, whose velocity sums gradients, so a new rate acts at once."""

    learning_rate: LearningRate = 1e-3
    momentum: MomentumFactor = 0.9
    dampening: Annotated[Any, Bounds(most=1, excludes_most=False)] = 0.0
    """The share of each gradient after the first that is left out of the velocity."""
    nesterov: Nesterov = False
    weight_decay: CoupledDecay = 0.0

    @model_validator(mode="after")
    def _nesterov_is_undamped(self) -> Self:
        if self.nesterov and self.dampening:
            raise ValueError(f"nesterov needs a dampening of 0, got {self.dampening}.")
        return self

    def slots(self) -> Slots:
        return {"velocity": Mean(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        g = decayed(g, w, self.weight_decay)
        damped = (clock.t > 1) * (self.momentum > 0)
        state.velocity = self.momentum * state.velocity + (1 - damped * self.dampening) * g
        direction = g + self.momentum * state.velocity if self.nesterov else state.velocity
        return self.learning_rate * direction
