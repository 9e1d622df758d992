"""From optax's parameters and state to an `Optimizer`, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from updaters.checkpoint import upgrade
from updaters.config.fields import to_whole_number
from updaters.config.traced import substituted
from updaters.config.training import TrainingConfig
from updaters.drops import Drop, Drops
from updaters.errors import LayoutError, listed
from updaters.interop.optax import carrying, foreign
from updaters.interop.optax.chains import is_own, own_state
from updaters.interop.optax.checking import compare
from updaters.interop.optax.model import Model
from updaters.interop.optax.state import check_config, model_of
from updaters.interop.optax.trees import boxed_like, by_name, copied
from updaters.interop.optax.values import with_values
from updaters.state.layout import ConfigLike, Layout
from updaters.state.patterns import check_patterns
from updaters.training.create import from_values
from updaters.training.optimizer import Optimizer, over
from updaters.training.run import run_of
from updaters.training.team import ALONE


def from_optax(
    config: ConfigLike,
    params: Any,
    state: Any,
    *,
    check: Any = None,
    iteration: int | None = None,
    buffers: Any = None,
    values: Mapping[str, Any] | None = None,
    drop: Drop = (),
) -> Optimizer:
    """An optimizer that continues from optax's `params` and `state`. Nested keys become dotted names.

    Pass the optax transformation as `check`, and trial steps of both must agree.
    `iteration` is for the states that hold no count. What the config has no place for is an error,
    unless `drop` names it. `buffers` is a tree of what is saved but not trained, such as `batch_stats`.
    `values` are those that `update` was given, and are written into the optimizer's config.
    """
    arrays = {name: _on_host(name, x) for name, x in by_name(params).items()}
    parsed, own = TrainingConfig.parse(config), own_state(state)
    if own is not None:
        check_config(own, parsed)
    if values is not None:
        parsed = substituted(with_values(parsed, values), float)
    model = Model(parsed, arrays) if own is None else model_of(own, parsed, arrays)
    check_patterns(model.layout)
    run = from_values(model.layout, arrays, ALONE)
    iteration = None if iteration is None else to_whole_number(iteration, "iteration", least=0)
    drops = Drops(drop)
    if own is None:
        foreign.take(run, state, iteration, drops, check is not None)
    else:
        carrying.take(run, model, own)
        _note_the_chain(state, drops)
        if iteration is not None:
            run.take_over(iteration)
    drops.check("from_optax")
    optimizer = over(run, Optimizer)
    optimizer.buffers.update(
        {name: np.array(_on_host(name, x)) for name, x in by_name(buffers).items()}
    )
    if check is not None:
        compare(optimizer, check, params, state)
    return optimizer


def _on_host(name: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise LayoutError(
            f"{name!r} is a random key, not a parameter. Leave it out, as nnx.state(model, nnx.Param) does."
        )
    return np.asarray(leaf)


def to_optax(optimizer: Optimizer, params: Any, state: Any, *, drop: Drop = ()) -> tuple[Any, Any]:
    """The optimizer's parameters and state, in the form of optax's `params` and `state`.

    What that state has no place for is an error, unless `drop` names it.
    """
    run, drops = run_of(optimizer), Drops(drop)
    run.check_whole()
    run.check_training("hand the run to optax")
    run.pull()
    run.starter.follow()
    run.layout.answer_to(upgrade.unboxed_names(run.layout))
    foreign.check_shapes(run, "params", params)
    new = copied(params, run.params.__getitem__)
    if (given := own_state(state)) is None:
        theirs = foreign.given(run, state, drops)
        drops.check("to_optax")
        return new, theirs
    check_config(given, run.layout.config)
    weights = by_name(new)
    also_known = {old: name for old, name in run.layout.aliases.items() if name in weights}
    roles = tuple((x.name, x.structure) for x in run.layout.values())
    model = Model(run.layout.config, weights, aliases=also_known, roles=roles)
    _check_read_alike(model.layout, model_of(given, run.layout.config, weights).layout)
    own = type(given)(*carrying.given(run, model, new, weights, drops))
    if not isinstance(given.count, jax.Array):  # nnx.Optimizer keeps each array in a box
        own = boxed_like(own, given, given.count)
    _note_the_chain(state, drops)
    drops.check("to_optax")
    return new, jax.tree.map(lambda x: own if is_own(x) else x, state, is_leaf=is_own)


def _check_read_alike(ours: Layout, theirs: Layout) -> None:
    """Raise if the run and the transformation give a parameter different roles or axes."""
    pairs = ((x.settings, theirs[name].settings, name) for name, x in ours.items())
    if names := [name for x, y, name in pairs if (x.kind, x.axes) != (y.kind, y.axes)]:
        raise LayoutError(
            f"the run and the transformation give {listed(names)} other roles or axes, and would step "
            "them differently. Make it with transformation(optimizer.config, roles=optimizer.layout)."
        )


def _note_the_chain(state: Any, drops: Drops) -> None:
    if len(jax.tree.leaves(state, is_leaf=is_own)) > 1:
        drops.add("chain", "the state of the transformations around ours, which is yours to keep")
