"""Clipping and normalization of gradients: DL4J's five, one over the model, and one by unit."""

from typing import Annotated, ClassVar

from pydantic import Field

from updaters.config.base import Tagged
from updaters.config.fields import Integer, Limit, NonNegative
from updaters.config.registry import register
from updaters.config.structure import Axes
from updaters.errors import LayoutError

Threshold = Annotated[Limit, Field(description="The largest size that passes unchanged.")]


class Clip(Tagged):
    """Bounds gradients after they are divided by the batch size, and before regularization."""

    _family: ClassVar[str] = "clip"
    _example = '{"type": "GlobalNorm", "max_norm": 1.0}'


@register
class GlobalNorm(Clip):
    """Scales all the gradients that it covers together, down to a norm of at most max_norm."""

    max_norm: Threshold


@register
class ClipL2PerLayer(Clip):
    """Scales each layer's gradients together, down to a norm of at most threshold."""

    threshold: Threshold = 1.0


@register
class ClipL2PerParamType(Clip):
    """Scales each parameter's gradient down to a norm of at most threshold."""

    threshold: Threshold = 1.0


@register
class RenormalizeL2PerLayer(Clip):
    """Divides each layer's gradients by their joint norm."""


@register
class RenormalizeL2PerParamType(Clip):
    """Divides each parameter's gradient by its norm."""


@register
class ClipElementWiseAbsoluteValue(Clip):
    """Clamps each element of the gradient to [-threshold, threshold]."""

    threshold: Threshold = 1.0


@register
class AdaptiveClip(Clip):
    """Bounds each unit's gradient by the norm of that unit's weights (arXiv 2102.06171)."""

    threshold: NonNegative = 0.01
    """The largest norm of a unit's gradient, as a share of its weights'."""
    epsilon: NonNegative = 1e-3
    """A floor on the weights' norm, so that weights of zero can move."""
    axis: Integer | None = None
    """The axis along which the units lie; by default the parameter's outputs. A vector is one unit."""


def axes_within_a_unit(clip: AdaptiveClip, ndim: int, axes: Axes) -> tuple[int, ...]:
    if clip.axis is None:
        return axes.within_a_unit(ndim)
    if ndim > 1 and not -ndim <= clip.axis < ndim:
        raise LayoutError(f"it has {ndim} axes, so AdaptiveClip cannot take the axis {clip.axis}.")
    return tuple(axis for axis in range(ndim) if ndim < 2 or axis != clip.axis % ndim)
