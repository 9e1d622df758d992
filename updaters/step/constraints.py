"""Applies a parameter's constraints to its new weights."""

import numpy as np

from updaters.config.constraints import MaxNorm, MinMaxNorm, NormConstraint, axes_of_norm
from updaters.config.settings import Settings
from updaters.config.updater import Value


def constrained(w: Value, settings: Settings) -> Value:
    for constraint in settings.constraints:
        if not isinstance(constraint, NormConstraint):
            w = np.where(w < 0, 0.0, w)
            continue
        norm = np.linalg.norm(
            w, axis=axes_of_norm(constraint, w.ndim, settings.axes), keepdims=True
        )
        if isinstance(constraint, MaxNorm | MinMaxNorm):
            allowed = np.clip(norm, getattr(constraint, "min_norm", 0.0), constraint.max_norm)
            w = w * (allowed / (norm + constraint.epsilon))
        else:
            w = w / np.where(norm > 0, norm, 1.0)
    return w
