"""The fields and the small pieces of maths that several rules share."""

from typing import Annotated, Any, Literal

from pydantic import Field

from updaters.config.fields import AnyCase, Decay, NonNegative
from updaters.config.schedule import ScheduledDecay
from updaters.config.updater import Value


def _about(text: str) -> Any:
    return Field(description=text)


Beta1 = Annotated[Decay, _about("The decay of the mean gradient. Higher remembers longer.")]
Beta2 = Annotated[Decay, _about("The decay of the gradient's typical size. Higher is steadier.")]
Epsilon = Annotated[NonNegative, _about("Added to the divisor, to keep it away from zero.")]
EpsilonRoot = Annotated[NonNegative, _about("Added under the square root.")]
EpsilonMode = Annotated[
    Literal["raw", "corrected"],
    AnyCase,
    _about("Add epsilon before bias correction (DL4J, TensorFlow) or after it (torch, optax)."),
]
MomentumFactor = Annotated[
    ScheduledDecay, _about("The share of the velocity that each step keeps; may be a schedule.")
]
Nesterov = Annotated[bool, _about("Step from where the momentum is about to lead.")]
DecoupledDecay = Annotated[
    NonNegative, _about("Each step shrinks the weights by learning_rate * weight_decay.")
]
CoupledDecay = Annotated[NonNegative, _about("weight_decay * w is added to the gradient.")]
InitialAccumulator = Annotated[NonNegative, _about("Where the squared gradients start from.")]


def mix(mean: Value, sample: Value, decay: Value) -> Value:
    """One step of a running mean."""
    return decay * mean + (1 - decay) * sample


def decayed(value: Value, w: Value, weight_decay: float, rate: Value = 1.0) -> Value:
    """`value + rate * weight_decay * w`. Without decay the weights are not even read."""
    return value + rate * weight_decay * w if weight_decay else value
