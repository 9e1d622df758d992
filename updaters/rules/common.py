"""The fields and the small pieces of maths that several rules share."""

from typing import Annotated, Any, Literal

from pydantic import Field

from updaters.config.fields import AnyCase, NonNegative
from updaters.config.schedule import Scheduled, ScheduledDecay
from updaters.config.updater import Value


def _about(text: str) -> Any:
    return Field(description=text)


Beta1 = Annotated[
    ScheduledDecay, _about("The decay of the mean gradient. Higher remembers longer.")
]
Beta2 = Annotated[
    ScheduledDecay, _about("The decay of the gradient's typical size. Higher is steadier.")
]
Epsilon = Annotated[Scheduled, _about("Added to the divisor, to keep it away from zero.")]
EpsilonRoot = Annotated[Scheduled, _about("Added under the square root.")]
EpsilonMode = Annotated[
    Literal["raw", "corrected"],
    AnyCase,
    _about("Add epsilon before bias correction (DL4J, TensorFlow) or after it (torch, optax)."),
]
MomentumFactor = Annotated[
    ScheduledDecay, _about("The share of the velocity that each step keeps.")
]
Nesterov = Annotated[bool, _about("Step from where the momentum is about to lead.")]
DecoupledDecay = Annotated[
    Scheduled, _about("Each step shrinks the weights by learning_rate * weight_decay.")
]
CoupledDecay = Annotated[Scheduled, _about("weight_decay * w is added to the gradient.")]
InitialAccumulator = Annotated[NonNegative, _about("Where the squared gradients start from.")]


def mix(mean: Value, sample: Value, decay: Value) -> Value:
    """One step of a running mean."""
    return decay * mean + (1 - decay) * sample


def is_used(setting: Value) -> bool:
    """False for a constant 0, whose term can be left out. A schedule's value may be anything."""
    return not isinstance(setting, int | float) or setting != 0


def decayed(value: Value, w: Value, weight_decay: Value, rate: Value = 1.0) -> Value:
    """`value + rate * weight_decay * w`. Without decay the weights are not even read."""
    return value + rate * weight_decay * w if is_used(weight_decay) else value
