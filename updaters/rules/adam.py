"""Adam, and the rules that differ from it in one line."""

import numpy as np

from updaters.config.registry import register
from updaters.config.schedule import LearningRate
from updaters.config.slots import Mean, MeanSquare, SumOfSquares
from updaters.config.updater import Clock, RuleState, Slots, UpdaterConfig, Value
from updaters.rules.common import Beta1, Beta2, DecoupledDecay, Epsilon, EpsilonMode, decayed, mix


class AdamMoments(UpdaterConfig):
    """The fields and the two running means of Adam's family."""

    _state_family = "Adam"

    learning_rate: LearningRate = 1e-3
    beta1: Beta1 = 0.9
    beta2: Beta2 = 0.999
    epsilon: Epsilon = 1e-8

    def slots(self) -> Slots:
        return {"m": Mean(0), "v": MeanSquare(0)}

    def _track(self, g: Value, state: RuleState) -> None:
        state.m = mix(state.m, g, self.beta1)
        state.v = mix(state.v, g * g, self.beta2)

    def _adam_step(self, m: Value, v: Value, t: Value, epsilon_mode: str) -> Value:
        root_correction = np.sqrt(1 - self.beta2**t)
        epsilon = self.epsilon * (root_correction if epsilon_mode == "corrected" else 1.0)
        step_size = self.learning_rate * root_correction / (1 - self.beta1**t)
        return step_size * m / (np.sqrt(v) + epsilon)


@register
class Adam(AdamMoments):
    """Step along the mean gradient, scaled by its typical size (arXiv 1412.6980).

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w -= learning_rate * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + epsilon)

    Whatever the gradient's size, the first update is about the rate:

    >>> gradient = np.array([50.0, -0.5])
    >>> Adam(learning_rate=0.1).instantiate(np.empty(4), initialize=True).apply(gradient, 0)
    >>> gradient.round(6).tolist()
    [0.1, -0.1]
    """

    epsilon_mode: EpsilonMode = "raw"

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        self._track(g, state)
        return self._adam_step(state.m, state.v, clock.t, self.epsilon_mode)


@register
class AMSGrad(AdamMoments):
    """Adam that divides by the largest second moment so far."""

    epsilon_mode: EpsilonMode = "raw"

    def slots(self) -> Slots:
        return {**super().slots(), "v_hat": SumOfSquares(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        self._track(g, state)
        state.v_hat = np.maximum(state.v_hat, state.v)
        return self._adam_step(state.m, state.v_hat, clock.t, self.epsilon_mode)


@register
class AdamW(AdamMoments):
    """torch's AdamW: Adam with the corrected epsilon, and weight decay outside the moments."""

    weight_decay: DecoupledDecay = 0.01
    amsgrad: bool = False
    """Divide by the largest second moment so far, at the cost of a third slot."""
    cautious: bool = False
    """Move only the weights whose mean gradient agrees in sign with this one (arXiv 2411.16085)."""

    def slots(self) -> Slots:
        return {**super().slots(), **({"v_hat": SumOfSquares(0)} if self.amsgrad else {})}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        self._track(g, state)
        m, v = state.m, state.v
        if self.cautious:
            agrees = np.where(m * g > 0, 1.0, 0.0)
            m = 1 / np.maximum(np.mean(agrees), 1e-3) * agrees * m
        if self.amsgrad:
            v = state.v_hat = np.maximum(state.v_hat, v)
        step = self._adam_step(m, v, clock.t, "corrected")
        return decayed(step, w, self.weight_decay, self.learning_rate)


@register
class AdaBelief(AdamMoments):
    """DL4J's AdaBelief: Adam that divides by how far gradients stray from their mean."""

    epsilon: Epsilon = 1e-14

    def slots(self) -> Slots:
        return {"m": Mean(0), "s": MeanSquare(0)}

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.m = mix(state.m, g, self.beta1)
        state.s = mix(state.s, (g - state.m) ** 2, self.beta2) + self.epsilon
        return self._adam_step(state.m, state.s, clock.t, "raw")
