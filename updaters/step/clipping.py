"""What follows from the gradients' norms: the factor on each, and whether the step goes ahead."""

from collections.abc import Sequence

import numpy as np

from updaters.arrays import FLOAT64, Array
from updaters.config.clipping import (
    AdaptiveClip,
    ClipElementWiseAbsoluteValue,
    ClipL2PerLayer,
    ClipL2PerParamType,
    GlobalNorm,
    RenormalizeL2PerLayer,
    RenormalizeL2PerParamType,
    axes_within_a_unit,
)
from updaters.config.updater import Value
from updaters.errors import GradientError, listed
from updaters.step.plan import GRADIENT, LARGEST_FLOAT32, Recipe, Target

_ZERO_NORM = 1e-5  # what DL4J divides by when a norm is exactly 0
_LEAST_UNIT_NORM = 1e-6


def goes_ahead(norm: Value, scale: Value, largest: float) -> Value:
    """The verdict, from the norm of all the scaled gradients.

    That is a float64, so a scale above 1 could take a finite gradient past the `largest` number
    of the step's arithmetic unnoticed.
    """
    return np.isfinite(norm) & ((scale <= 1) | (np.maximum(norm, scale) <= largest))


def refusal(targets: Sequence[Target], squares: Array) -> GradientError:
    names = [targets[i].name for i in np.flatnonzero(~np.isfinite(squares)).tolist()]
    return GradientError(
        f"the gradient of {listed(names) or 'the model'} holds a NaN or an infinity, or is so "
        "large, after grad_scale and batch_size, that its norm is one. Nothing was changed. To "
        'pass over such steps, set "on_nonfinite": "skip" in a training config.'
    )


def scopes_of(targets: Sequence[Target]) -> list[int]:
    """Targets with the same number are clipped by one norm. Those with 0 need none."""
    numbers: dict[object, int] = {None: 0}
    return [numbers.setdefault(_scope(target), len(numbers)) for target in targets]


def _scope(target: Target) -> object:
    match None if target.settings.frozen else target.settings.clip:
        case GlobalNorm():
            return "model", target.settings.clip_group
        case ClipL2PerLayer(threshold=threshold):
            return "layer", target.layer, threshold
        case RenormalizeL2PerLayer():
            return "layer", target.layer
        case ClipL2PerParamType() | RenormalizeL2PerParamType():
            return "parameter", target.name
    return None


def clipped(g: Value, w: Value, recipe: Recipe, scale: Value, norm: Value) -> Value:
    clip = recipe.settings.clip
    match clip:
        case (
            GlobalNorm(max_norm=limit)
            | ClipL2PerLayer(threshold=limit)
            | ClipL2PerParamType(threshold=limit)
        ):
            scale = np.where(norm > limit, scale * (limit / norm), scale)
        case RenormalizeL2PerLayer() | RenormalizeL2PerParamType():
            scale = scale / np.where(norm != 0, norm, _ZERO_NORM)
            if recipe.dtypes[GRADIENT] != FLOAT64:
                scale = np.minimum(scale, LARGEST_FLOAT32)
    g = g * (-scale if recipe.settings.maximize else scale)
    if isinstance(clip, ClipElementWiseAbsoluteValue):
        return np.clip(g, -clip.threshold, clip.threshold)
    if isinstance(clip, AdaptiveClip):
        within = axes_within_a_unit(clip, g.ndim)
        weights, size = (np.linalg.norm(x, axis=within, keepdims=True) for x in (w, g))
        limit = clip.threshold * np.maximum(weights, clip.epsilon)
        return g * np.where(size < limit, 1.0, limit / np.maximum(size, _LEAST_UNIT_NORM))
    return g
