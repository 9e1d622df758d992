"""Penalties on the weights. They act around any rule, in DL4J's order."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from updaters.config.base import Tagged
from updaters.config.fields import AnyCase
from updaters.config.registry import register
from updaters.config.schedule import Scheduled

Coefficient = Annotated[Scheduled, Field(description="The strength: a number or a schedule.")]


class Regularization(Tagged):
    """A term added to the gradient before the rule, or to the update after it."""

    _family: ClassVar[str] = "regularization"
    _example = '{"type": "L2", "coefficient": 0.0001}'


@register
class L1(Regularization):
    """Adds coefficient * sign(w) to the gradient."""

    coefficient: Coefficient


@register
class L2(Regularization):
    """Adds coefficient * w to the gradient, so an adaptive rule rescales it."""

    coefficient: Coefficient


@register
class WeightDecay(Regularization):
    """Adds coefficient * learning_rate * w to the update, past the rule."""

    coefficient: Coefficient
    apply_lr: bool = True
    """Whether to multiply by the learning rate, which is 1 for a rule without one."""
    mode: Annotated[Literal["plain", "cautious", "corrected"], AnyCase] = "plain"
    """Cautious decay leaves out the weights that the rule moves away from 0. Corrected decay
    falls with the rate, as its share of the peak rate."""
