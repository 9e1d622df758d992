"""The middle of a step: from the gradients' norms, whether it goes ahead and how each is clipped."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import Array
from updaters.config.clipping import (
    ClipL2PerLayer,
    ClipL2PerParamType,
    GlobalNorm,
    RenormalizeL2PerLayer,
    RenormalizeL2PerParamType,
)
from updaters.config.updater import Value
from updaters.errors import GradientError, listed
from updaters.step.plan import AnyArray, Target
from updaters.step.spikes import Guard, spike_limit


class Verdict(NamedTuple):
    """What `judge` found. Its numbers lie on the device that the gradients were measured on."""

    norm: Value
    """The norm of all the scaled gradients."""
    norms: AnyArray
    """The norm of each scope, which is a set of gradients that are clipped together."""
    goes_ahead: Value
    """Whether the step is applied. None if that is certain."""


def judge(
    xp: Any,
    scaled: AnyArray,
    by_scope: Callable[[AnyArray], AnyArray],
    scale: Value,
    largest: float | None,
    guard: Guard | None = None,
) -> Verdict:
    """Work out the norms, and whether the step goes ahead.

    `scaled` has each scaled gradient's sum of squares, and `by_scope` adds up each scope's.
    `scale` and `largest` are passed to `goes_ahead`. Without `largest`, nothing is checked.
    """
    # On the host it adds in order, as the compiled step does.
    norm = xp.sqrt(np.cumsum(scaled)[-1] if xp is np else xp.sum(scaled))
    passed = None if largest is None else goes_ahead(norm, scale, largest)
    if guard is not None:
        limit, counts = spike_limit(*guard)  # on the host, which will judge the norm again
        passed = passed & (norm <= float(limit)) if counts else passed
    return Verdict(norm, xp.sqrt(by_scope(scaled)), passed)


def goes_ahead(norm: Value, scale: Value, largest: float) -> Value:
    """Whether the gradients are finite. The CPU's compiled step calls this too.

    Their norm is a float64, so a `scale` above 1 could take a finite gradient past the `largest`
    number of the step's arithmetic unnoticed.
    """
    return (norm < math.inf) & ((scale <= 1) | ((norm <= largest) & (scale <= largest)))


def refusal(targets: Sequence[Target], squares: Array) -> GradientError:
    names = [targets[i].name for i in np.flatnonzero(~np.isfinite(squares)).tolist()]
    return GradientError(
        f"the gradient of {listed(names) or 'the model'} holds a NaN or an infinity, or is so "
        "large, after grad_scale and batch_size, that its norm is one. Nothing was changed. To "
        'pass over such steps, set "on_nonfinite": "skip" in a training config.'
    )


def scopes_of(targets: Sequence[Target]) -> list[int]:
    """Each target's scope number. Those with the same are clipped by one norm, and 0 needs none."""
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
