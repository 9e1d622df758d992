"""One step of one parameter: scale, clip, regularize, the rule, decay, subtract, average.

It is written once, for traced elements and for whole numpy arrays alike.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from updaters.arrays import DType
from updaters.config.schedule import Schedule, with_values
from updaters.config.settings import Settings
from updaters.config.training import Ema
from updaters.config.updater import Clock, RuleState, UpdaterConfig, Value
from updaters.errors import ConfigError
from updaters.step.expression import Expression, Trace, compile_trace, lift

# The arrays that a step reads and writes, as columns of the table of addresses.
GRADIENT, WEIGHTS, MASTER, AVERAGE, FIRST_SLOT = range(5)


class Recipe(NamedTuple):
    """What decides a kernel."""

    settings: Settings
    ema: Ema | None
    dtypes: tuple[DType | None, ...]
    """Of each stream; None for one that is absent."""
    work_dtype: DType
    writes_update: bool
    """Write the update over the gradient, and leave the weights alone."""


def at_rate(
    rule: UpdaterConfig, rate: Value, value_of: Callable[[Schedule], Value]
) -> UpdaterConfig:
    """The rule as its maths sees it during one step."""
    return with_values(
        rule, value_of, **({"learning_rate": rate} if rule.has_learning_rate else {})
    )


def step(
    recipe: Recipe,
    loaded: Mapping[int, Value],
    state: RuleState,
    clock: Clock,
    rate: Value,
    scale: Value,
    value_of: Callable[[Schedule], Value],
) -> dict[int, Value]:
    """The new value of each stream but the slots, which are assigned in `state`."""
    settings, w = recipe.settings, loaded[WEIGHTS]
    if MASTER in loaded:
        # A 16-bit weight that is no longer its master's rounding was set by the user, and wins.
        w = np.where(_rounded(loaded[MASTER], recipe.dtypes[WEIGHTS]) == w, loaded[MASTER], w)
    g = loaded[GRADIENT] * scale
    if settings.clip is not None:
        g = settings.clip._each_element(g)
    penalties = [with_values(penalty, value_of) for penalty in settings.regularization]
    for penalty in penalties:
        g = penalty._before_rule(w, g)
    update = at_rate(settings.updater, rate, value_of).update(w, g, state, clock)
    if update is None:
        raise ConfigError("update() must return the amount to subtract from the weight.")
    for penalty in penalties:
        update = penalty._after_rule(w, update, rate if settings.updater.has_learning_rate else 1.0)
    if recipe.writes_update:
        return {GRADIENT: update}

    assigned = isinstance(update, Expression) and update.operation == "subtract"
    w = update.operands[1] if assigned and update.operands[0] is lift(w) else w - update
    stores = {WEIGHTS: w, **({MASTER: w} if MASTER in loaded else {})}
    if recipe.ema is not None:
        stores[AVERAGE] = recipe.ema._blend(loaded[AVERAGE], w, clock)
    return stores


def _rounded(value: Value, dtype: DType | None) -> Value:
    if isinstance(value, Expression):
        return Expression(f"round_to_{dtype}", value)
    return value.astype(dtype).astype(value.dtype)


def trace(recipe: Recipe) -> Trace:
    rule = recipe.settings.updater
    loaded = {
        stream: Expression("load", stream)
        for stream, dtype in enumerate(recipe.dtypes)
        if dtype is not None
    }
    slots = {name: FIRST_SLOT + index for index, name in enumerate(rule.slots())}
    scalars = {name: Expression("scalar", index) for index, name in enumerate(rule.scalars())}
    state = RuleState({name: loaded[stream] for name, stream in slots.items()} | scalars)
    t, iteration, rate, scale = (Expression("argument", index) for index in range(4))
    stores = step(recipe, loaded, state, Clock(t, iteration), rate, scale, lift)
    stores |= {stream: getattr(state, name) for name, stream in slots.items()}
    return compile_trace(stores, {i: getattr(state, name) for i, name in enumerate(scalars)})
