"""Constraints on the weights, as DL4J and Keras have them. They act after each update."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from updaters.config.base import Tagged
from updaters.config.fields import Integer, ItemByItem, OneOrMany, Positive
from updaters.config.fields import NonNegative as FromZero
from updaters.config.registry import register
from updaters.config.structure import Axes
from updaters.errors import LayoutError

Largest = Annotated[Positive, Field(description="The largest norm.")]
Epsilon = Annotated[Positive, Field(description="Added to the norm that divides the weights.")]


class Constraint(Tagged):
    """Brings a parameter back into an allowed set, once it has been updated."""

    _family: ClassVar[str] = "constraint"
    _example = '{"type": "MaxNorm", "max_norm": 2.0}'


class NormConstraint(Constraint):
    """A constraint on the norms of a parameter's weights."""

    axes: Annotated[tuple[Integer, ...], ItemByItem, OneOrMany] | None = None
    """Those that a norm is taken over. By default there is one norm for each output."""


@register
class MaxNorm(NormConstraint):
    """Scales weights whose norm is above max_norm down to it."""

    max_norm: Largest
    epsilon: Epsilon = 1e-6


@register
class MinMaxNorm(NormConstraint):
    """Scales weights to the nearest norm from min_norm to max_norm."""

    min_norm: FromZero
    """The smallest norm."""
    max_norm: Largest
    epsilon: Epsilon = 1e-6

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min_norm > self.max_norm:
            raise ValueError(
                f"min_norm ({self.min_norm}) must be at most max_norm ({self.max_norm})."
            )
        return self


@register
class UnitNorm(NormConstraint):
    """Scales weights to a norm of 1. Those that are all 0 stay so."""


@register
class NonNegative(Constraint):
    """Sets negative weights to 0."""


def axes_of_norm(constraint: NormConstraint, ndim: int, axes: Axes) -> tuple[int, ...]:
    if constraint.axes is None:
        return axes.within_a_unit(ndim)
    if not all(-ndim <= x < ndim for x in constraint.axes):
        raise LayoutError(
            f"it has {ndim} axes, so {constraint.type} cannot take the axes {list(constraint.axes)}. "
            "Select only parameters that have them."
        )
    return tuple(sorted({x % ndim for x in constraint.axes}))
