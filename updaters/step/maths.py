"""One step of one parameter: scale, clip, regularize, the rule, decay, subtract, constrain, average.

Every back end runs this function: the reference on numbers, and the others once, on placeholders.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from updaters.arrays import DType, widened
from updaters.config.regularization import L1, L2, WeightDecay
from updaters.config.settings import Settings
from updaters.config.training import Ema
from updaters.config.updater import Clock, RuleState, UpdaterConfig, Value
from updaters.errors import ConfigError
from updaters.step.axes import fits
from updaters.step.clipping import clipped
from updaters.step.constraints import constrained
from updaters.step.plan import (
    AVERAGE,
    FIRST_SLOT,
    GRADIENT,
    MASTER,
    WEIGHTS,
    Recipe,
    with_scheduled,
)

Update = Callable[[UpdaterConfig, Value, Value, RuleState, Clock], Value]


class Moment(NamedTuple):
    """What differs from one step to the next, other than the arrays."""

    clock: Clock
    scheduled: Sequence[Value]
    """A row of `Values.scheduled`."""
    scale: Value
    """What the gradient is multiplied by before clipping."""
    norm: Value
    """The norm of the scaled gradients that are clipped together with this one."""


def step(
    recipe: Recipe,
    loaded: Mapping[int, Value],
    scalars: Sequence[Value],
    now: Moment,
    call: Update = lambda rule, *arguments: rule.update(*arguments),
) -> tuple[dict[int, Value], list[Value]]:
    """The new value of each stream that changes, and the rule's new scalars."""
    settings = with_scheduled(recipe.settings, now.scheduled)
    rule, w = settings.updater, loaded[WEIGHTS]
    slots = dict(enumerate(recipe.slots, start=FIRST_SLOT))
    state = RuleState(
        {name: loaded[stream] for stream, name in slots.items()}
        | dict(zip(rule.scalars(), scalars, strict=True))
    )
    if MASTER in loaded:
        # A 16-bit weight that is no longer its master's rounding was set by the user, and wins.
        rounded = w.computed(f"round_to_{recipe.dtypes[WEIGHTS]}", loaded[MASTER])
        rounded.axes = w.axes
        w = np.where(rounded == w, loaded[MASTER], w)

    g = clipped(loaded[GRADIENT], w, recipe, now.scale, now.norm)
    for penalty in settings.regularization:
        if isinstance(penalty, L1 | L2):
            g = g + penalty.coefficient * (np.sign(w) if isinstance(penalty, L1) else w)
    update = call(rule, w, g, state, now.clock)
    if update is None:
        raise ConfigError("update() must return the amount to subtract from the weight.")
    update, w = w.lift(update), w.lift(w)
    ruled = update
    for penalty in settings.regularization:
        if isinstance(penalty, WeightDecay):
            update = update + _decay(penalty, w, ruled, now.scheduled[0], settings)

    assigned = update.difference and update.difference[0] is w
    if recipe.writes_update and settings.constraints:
        stores = {GRADIENT: w - constrained(w - update, settings)}
    elif recipe.writes_update:
        stores = {GRADIENT: update}
    else:
        w = constrained(update.difference[1] if assigned else w - update, settings)
        stores = {stream: w for stream in (WEIGHTS, MASTER) if stream in loaded}
        if settings.ema is not None and AVERAGE in loaded:
            stores[AVERAGE] = _averaged(settings.ema, loaded[AVERAGE], w, now.clock.t)
    for stream, name in slots.items():
        if (new := w.lift(getattr(state, name))) is not loaded[stream]:
            stores[stream] = _flushed(new, recipe.dtypes[stream])
    for stream, value in stores.items():
        if not fits(value.axes, loaded[stream].axes):
            what = f"state.{slots[stream]}" if stream in slots else "the weights"
            raise ConfigError(
                f"a value of the shape {value.shape} does not fit {what}, of {loaded[stream].shape}."
            )
    scalars = [w.lift(getattr(state, name)) for name in rule.scalars()]
    if any(scalar.varies for scalar in scalars):
        raise ConfigError("a scalar can depend on w, g or a slot only by a sum. Make it a slot.")
    return stores, scalars


def _decay(penalty: WeightDecay, w: Value, update: Value, rate: Value, settings: Settings) -> Value:
    """The weight decay to add to the rule's `update`."""
    rule = settings.updater
    factor = penalty.coefficient * (rate if penalty.apply_lr and rule.has_learning_rate else 1.0)
    if penalty.mode == "corrected":
        factor = factor * rate / settings.peak_rate
    if penalty.mode == "cautious":  # by the sign of w, since update * w can underflow
        return np.where(update * np.copysign(1.0, w) < 0, 0.0, factor * w)
    return factor * w


def _averaged(ema: Ema, average: Value, w: Value, t: Value) -> Value:
    decay = np.minimum(ema.decay, (1 + t) / (10 + t)) if ema.warmup else ema.decay
    return average + (1 - decay) * (w - average)


def _flushed(x: Value, dtype: DType | None) -> Value:
    """`x` with subnormal numbers set to 0, since they would slow every later step."""
    assert dtype is not None
    return x.zeroed_below(float(np.finfo(widened(dtype)).tiny))
