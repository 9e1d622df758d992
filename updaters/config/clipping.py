"""Clipping and normalization of gradients: DL4J's five, and one over the whole model."""

from typing import Annotated, ClassVar

from pydantic import Field

from updaters.config.base import Tagged
from updaters.config.fields import Limit
from updaters.config.registry import register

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
