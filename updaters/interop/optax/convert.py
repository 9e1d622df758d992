"""From optax's parameters and state to an `Optimizer`, and back."""

from typing import Any

import jax
import numpy as np

from updaters.config.fields import to_whole_number
from updaters.config.training import TrainingConfig
from updaters.errors import LayoutError, warn
from updaters.interop.optax import carrying, foreign
from updaters.interop.optax.chains import is_own, own_state
from updaters.interop.optax.checking import compare
from updaters.interop.optax.model import Model
from updaters.interop.optax.trees import aliases_of, boxed_like, by_name, copied
from updaters.state.catalog import ConfigLike
from updaters.state.values import InitialValues
from updaters.training import creating
from updaters.training.optimizer import Optimizer, over
from updaters.training.run import run_of
from updaters.training.team import ALONE


def from_optax(
    config: ConfigLike, params: Any, state: Any, *, check: Any = None, iteration: int | None = None
) -> Optimizer:
    """An optimizer that continues from optax's `params` and `state`. Nested keys become dotted names.

    Pass the optax transformation as `check`, and trial steps of both must agree.
    `iteration` is for the states that hold no count.
    """
    arrays = {name: _on_host(name, x) for name, x in by_name(params).items()}
    model = Model(TrainingConfig.parse(config), arrays, aliases_of(params))
    model.catalog.warn_of_patterns()
    run = creating.from_values(InitialValues(model.catalog, arrays), ALONE)
    iteration = None if iteration is None else to_whole_number(iteration, "iteration", least=0)
    if (own := own_state(state)) is None:
        foreign.take(run, state, iteration)
    else:
        carrying.take(run, model, own)
        _warn_of_other_parts(state)
        if iteration is not None:
            run.take_over(iteration)
    optimizer = over(run, Optimizer)
    if check is not None:
        compare(optimizer, check, params, state)
    return optimizer


def _on_host(name: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise LayoutError(
            f"{name!r} is a random key, not a parameter. Leave it out, as nnx.state(model, nnx.Param) does."
        )
    return np.asarray(leaf)


def to_optax(optimizer: Optimizer, params: Any, state: Any) -> tuple[Any, Any]:
    """The optimizer's parameters and state, in the form of optax's `params` and `state`."""
    run = run_of(optimizer)
    run.check_whole()
    run.check_training("hand the run to optax")
    run.sync()
    run.starter.follow()
    aliases = aliases_of(params)
    run.catalog.answer_to({name: old for old, name in aliases.items()})  # as a checkpoint has them
    foreign.check_shapes(run, "params", params)
    new = copied(params, run.params.__getitem__)
    if (given := own_state(state)) is None:
        return new, foreign.given(run, state)
    weights = by_name(new)
    also_known = {old: name for old, name in run.catalog.aliases.items() if name in weights}
    own = carrying.given(
        run, Model(run.catalog.config, weights, aliases | also_known), new, weights
    )
    if not isinstance(given.count, jax.Array):  # nnx.Optimizer keeps each array in a box
        own = boxed_like(own, given, given.count)
    _warn_of_other_parts(state)
    return new, jax.tree.map(lambda x: own if is_own(x) else x, state, is_leaf=is_own)


def _warn_of_other_parts(state: Any) -> None:
    if len(jax.tree.leaves(state, is_leaf=is_own)) > 1:
        warn(
            "only the state of transformation(config) is carried over, not that of the chain around it."
        )
