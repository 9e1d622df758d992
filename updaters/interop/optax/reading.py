"""What a transformation's state says: the weights to evaluate at, and the rates."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from updaters.arrays import widened
from updaters.backends.jax.device import TRACED
from updaters.config.training import TrainingConfig
from updaters.config.updater import RuleState
from updaters.errors import LayoutError, brief
from updaters.interop.optax import state as states
from updaters.interop.optax.chains import own_state
from updaters.interop.optax.model import Model
from updaters.interop.optax.state import UpdatersState, number
from updaters.interop.optax.timing import Timing
from updaters.interop.optax.trees import by_name, changed
from updaters.interop.optax.values import with_values
from updaters.state.layout import ConfigLike
from updaters.step.plan import with_scheduled
from updaters.training.evaluate import trains_elsewhere


def _opened(
    config: ConfigLike, params: Any, state: Any, values: Mapping[str, Any] | None
) -> tuple[Model, UpdatersState]:
    """The model and the transformation's state by name, checked against the config."""
    if (found := own_state(state)) is None:
        raise LayoutError(f"expected a state of transformation(config), got {brief(state)}.")
    states.check_config(own := states.named(found), parsed := TrainingConfig.parse(config))
    return states.model_of(own, with_values(parsed, values), by_name(params)), own


def learning_rates(
    config: ConfigLike, state: Any, params: Any, *, values: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Each parameter's rate in the next update, by name. It works under `jit`.

    It is 0 for a frozen parameter, and NaN under a rule without a rate.
    """
    model, own = _opened(config, params, state, values)
    timing = Timing(model.config, own, own.iteration)
    return {name: number(0) if x.idle else timing.row(x)[0] for name, x in model.layout.items()}


def evaluation_params(config: ConfigLike, params: Any, state: Any) -> Any:
    """The weights to evaluate or export: the moving average, or the rule's own. It works under `jit`.

    `state` is that of `transformation(config)`, or of a chain that has it.
    """
    model, own = _opened(config, params, state, None)
    states.check_fits(model, own)
    timing = Timing(model.config, own, jnp.maximum(own.iteration - 1, 0))

    def average_of(name: str, w: Any) -> Any:
        parameter, wide = model.layout[name], widened(model.layout[name].dtype)
        if parameter.idle or (own.average is None and not trains_elsewhere(parameter)):
            return w
        if own.average is not None:
            average = own.average[name]
        else:
            master = (own.master or {}).get(name, w)
            precise = jnp.where(TRACED.namespace.astype(master, w.dtype) == w, master, w)
            held = {x: states.values_of(own, parameter, x).astype(wide) for x in parameter.slots}
            held |= {x: own.aside[name][x].ravel()[0] for x in parameter.updater.scalars()}
            rule = with_scheduled(parameter.settings, timing.row(parameter)).updater
            average = rule.evaluation_weight(precise, RuleState(held))
        return jnp.where(own.count > 0, average.astype(w.dtype), w)

    return changed(params, average_of)
