"""Schedule-free AdamW (arXiv 2405.15682)."""

import numpy as np

from updaters.config.fields import Count, NonNegative, PositiveDecay
from updaters.config.registry import register
from updaters.config.schedule import LearningRate
from updaters.config.slots import MeanSquare
from updaters.config.updater import FROM_WEIGHTS, Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import Beta2, DecoupledDecay, Epsilon, decayed, mix


@register
class ScheduleFreeAdamW(UpdaterConfig):
    """optax's schedule-free AdamW, which averages its iterates instead of decaying the rate.

    The weights lie between the iterate z and the average. Evaluate at the average, with
    `Optimizer.evaluating`.
    """

    learning_rate: LearningRate = 0.0025
    warmup_steps: Count = 0
    """Steps over which the rate rises from 0."""
    beta1: PositiveDecay = 0.9
    """Where the weights lie between the iterate (0) and the average (1). It takes no schedule,
    since the average is worked out from the weights by it."""
    beta2: Beta2 = 0.999
    epsilon: Epsilon = 1e-8
    weight_decay: DecoupledDecay = 0.0
    weight_lr_power: NonNegative = 2.0
    """An iterate counts in the average by the highest rate so far, to this power."""

    def slots(self) -> Slots:
        return {"z": FROM_WEIGHTS, "v": MeanSquare(0)}

    def scalars(self) -> dict[str, float]:
        return {"max_rate": 0.0, "weight_sum": 0.0}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.max_rate = np.maximum(state.max_rate, self._warmed_rate(clock.t))
        weight = state.max_rate**self.weight_lr_power
        state.weight_sum = state.weight_sum + weight
        share = np.where(state.weight_sum > 0, weight / state.weight_sum, 0.0)

        average = self.evaluation_weight(w, state)
        state.v = mix(state.v, g * g, self.beta2)
        direction = g / (np.sqrt(1 / (1 - self.beta2**clock.t) * state.v) + self.epsilon)
        state.z = state.z - self._warmed_rate(clock.t - 1) * decayed(
            direction, w, self.weight_decay
        )
        average = average + share * (state.z - average)
        return w - (state.z + self.beta1 * (average - state.z))

    def evaluation_weight(self, w: Value, state: RuleState) -> Value:
        return state.z + 1 / self.beta1 * (w - state.z)

    def _warmed_rate(self, steps: Value) -> Value:
        return self.learning_rate * (
            np.minimum(steps / self.warmup_steps, 1) if self.warmup_steps else 1
        )
