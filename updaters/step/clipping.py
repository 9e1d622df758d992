"""Scales and clips one gradient, once the norms are known."""

import numpy as np

from updaters.arrays import FLOAT64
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
from updaters.step.plan import GRADIENT, LARGEST_FLOAT32, Recipe

_ZERO_NORM = 1e-5  # what DL4J divides by when a norm is exactly 0
_LEAST_UNIT_NORM = 1e-6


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
        within = axes_within_a_unit(clip, g.ndim, recipe.settings.axes)
        weights, size = (np.linalg.norm(x, axis=within, keepdims=True) for x in (w, g))
        limit = clip.threshold * np.maximum(weights, clip.epsilon)
        return g * np.where(size < limit, 1.0, limit / np.maximum(size, _LEAST_UNIT_NORM))
    return g
