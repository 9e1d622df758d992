"""Moves state to and from optax's sgd, adam, adamw, adagrad, rmsprop and lion.

An optax state holds no hyperparameters, so a config comes with it: see `updater`.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from updaters.arrays import Array
from updaters.config.base import differences
from updaters.config.updater import UpdaterConfig
from updaters.errors import ConfigError, LayoutError, listed, require, suggest, warn
from updaters.interop.named import left_behind
from updaters.state import coding
from updaters.state.catalog import ConfigLike
from updaters.training.optimizer import Optimizer
from updaters.training.run import run_of

__all__ = ["from_optax", "to_optax", "updater"]

_optax, _jax = require("optax", "optax"), require("jax", "optax")

_RULES = {
    "sgd": "Momentum", "adam": "Adam", "adamw": "AdamW", "adagrad": "OptaxAdagrad",
    "rmsprop": "OptaxRMSprop", "lion": "Lion",
}  # fmt: skip
_FIELDS = {
    "b1": "beta1", "b2": "beta2", "eps": "epsilon", "eps_in_sqrt": "epsilon_in_root",
    "initial_accumulator_value": "initial_accumulator", "initial_scale": "initial_accumulator",
}  # fmt: skip
# Our slot for each field of optax's states.
_SLOTS = {
    "ScaleByAdamState": {"mu": "m", "nu": "v"},
    "ScaleByLionState": {"mu": "m"},
    "ScaleByRssState": {"sum_of_squares": "squares"},
    "ScaleByRmsState": {"nu": "v"},
    "ScaleByRStdDevState": {"mu": "m", "nu": "v"},
    "TraceState": {"trace": "velocity"},
    "ScaleByScheduleState": {},
}


def updater(name: str, /, **arguments: Any) -> UpdaterConfig:
    """The config for `optax.<name>(**arguments)`, with optax's defaults. Give a schedule as ours."""
    if name not in _RULES:
        raise ConfigError(f"cannot carry over optax's {name!r}. {suggest(name, _RULES)}")
    signature = inspect.signature(getattr(_optax, name))
    try:
        bound = signature.bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"optax.{name}: {error}.") from None
    bound.apply_defaults()
    tag = "Sgd" if name == "sgd" and bound.arguments["momentum"] is None else _RULES[name]
    known = UpdaterConfig.registered()[tag].model_fields
    fields: dict[str, Any] = {"epsilon_mode": "corrected"} if tag == "Adam" else {}
    for key, value in bound.arguments.items():
        if _FIELDS.get(key, key) in known and value is not None:
            fields[_FIELDS.get(key, key)] = value
        elif value != signature.parameters[key].default:
            raise ConfigError(
                f"optax.{name}: {tag} has nothing like {key}. Leave it out"
                + (", and use a group to the same effect." if key == "mask" else ".")
            )
    return UpdaterConfig.parse({"type": tag, **fields})


def from_optax(
    config: ConfigLike, params: Any, state: Any, *, check: Any = None, iteration: int | None = None
) -> Optimizer:
    """An optimizer that continues from optax's `params` and `state`. Nested keys become dotted names.

    Pass the optax transformation as `check`, and trial steps of both must agree.
    `iteration` is for the states that hold no count.
    """
    optimizer = Optimizer(config, _by_name(params))
    run, counts = run_of(optimizer), []

    def take(slot: str, tree: Any) -> Any:
        for name, values in _by_name(tree).items():
            if not optimizer.layout[name].frozen:
                about, stored = run.catalog[name].slots[slot], run.buffers.parts[name].slots[slot]
                coding.assign(about, stored, about.geometry.flatten(values))
        return tree

    _check_fits(optimizer, params, state)
    _visit(state, take, lambda count: counts.append(int(count)))
    optimizer.iteration = max(counts, default=0) if iteration is None else iteration
    run_of(optimizer).clocks.counts[:] = optimizer.iteration
    if check is not None:
        _compare_trial_steps(optimizer, check, params, state)
    return optimizer


def to_optax(optimizer: Optimizer, params: Any, state: Any) -> tuple[Any, Any]:
    """The optimizer's parameters and state, in the form of optax's `params` and `state`."""
    run_of(optimizer).check_whole()
    _check_fits(optimizer, params, state)
    if frozen := [name for name, place in optimizer.layout.items() if place.frozen]:
        raise LayoutError(f"{listed(frozen)} are frozen, so they have no state to give to optax.")

    def filled(tree: Any, value_of: Callable[[str], Array]) -> Any:
        return _jax.tree_util.tree_map_with_path(
            lambda path, leaf: _jax.numpy.array(np.array(value_of(_name(path))), leaf.dtype), tree
        )

    def count_like(count: Any) -> Any:
        history = run_of(optimizer).clocks.history
        if behind := [n for n in optimizer.layout if history(n).counts != [optimizer.iteration]]:
            warn(f"optax has one count for all, so {listed(behind)} lose their own step counts.")
        return _jax.numpy.asarray(optimizer.iteration, count.dtype)

    if parts := left_behind(optimizer.config) + ["set_learning_rate"] * bool(
        run_of(optimizer).tuning.rates.entries
    ):
        warn(f"optax's state has no place for {listed(parts)}.")
    if run_of(optimizer).tuning.fields.entries:
        warn("optax's state has no place for the fields that were changed in mid-run.")
    new_state = _visit(
        state, lambda slot, tree: filled(tree, lambda n: optimizer.state[n][slot]), count_like
    )
    return filled(params, optimizer.params.__getitem__), new_state


def _name(path: Any) -> str:
    keys = (
        next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)) for key in path
    )
    return ".".join(map(str, keys)) or "params"


def _by_name(tree: Any) -> dict[str, Array]:
    leaves = _jax.tree_util.tree_flatten_with_path(tree)[0]
    # Copies, since equal leaves may share memory without being one tied parameter.
    arrays = {_name(path): np.array(leaf) for path, leaf in leaves}
    if len(arrays) < len(leaves):
        raise LayoutError("two leaves get the same dotted name. Rename a key that has a dot in it.")
    return arrays


def _visit(state: Any, on_slot: Callable[[str, Any], Any], on_count: Callable[[Any], Any]) -> Any:
    """A copy of an optax state, with each slot's tree and each count passed through a function."""
    kind = type(state).__name__
    if kind in _SLOTS:
        changes = {
            field: on_slot(slot, getattr(state, field)) for field, slot in _SLOTS[kind].items()
        }
        return state._replace(
            **changes, **({"count": on_count(state.count)} if "count" in state._fields else {})
        )
    if type(state) in (tuple, list):
        return type(state)(_visit(part, on_slot, on_count) for part in state)
    if _jax.tree_util.tree_leaves(state):
        raise ConfigError(
            f"cannot carry over optax's {kind}. Expected the state of one of {listed(_RULES)}."
        )
    return state


def _check_fits(optimizer: Optimizer, params: Any, state: Any) -> None:
    def shapes(tree: Any) -> dict[str, tuple[int, ...]]:
        return {
            _name(path): np.shape(x) for path, x in _jax.tree_util.tree_flatten_with_path(tree)[0]
        }

    trees: list[tuple[str, Any]] = []
    _visit(state, lambda slot, tree: trees.append((slot, tree)), lambda count: count)
    expected = {name: place.shape for name, place in optimizer.layout.items()}
    for what, tree in [("params", params), *trees]:
        if faults := [name for name, _, _ in differences(expected, shapes(tree))]:
            raise LayoutError(
                f"optax's {what} differ from the optimizer's in the name or shape of {listed(faults)}."
            )
    slots = sorted(slot for slot, _ in trees)
    for name, place in optimizer.layout.items():
        rule = place.updater
        if not place.frozen and (
            sorted(place.slots) != slots or rule.type not in (*_RULES.values(), "Sgd")
        ):
            raise ConfigError(
                f"{name!r} uses {rule.type} with the slots {list(place.slots)}, but optax's state "
                f"has {slots}. Make the config with updaters.interop.optax.updater."
            )
    if raw := [
        n for n, p in optimizer.layout.items() if getattr(p.updater, "epsilon_mode", "") == "raw"
    ]:
        warn(
            f"{listed(raw)} use Adam's raw epsilon_mode, while optax's adam has the corrected one."
        )


def _compare_trial_steps(
    optimizer: Optimizer, transformation: Any, params: Any, state: Any
) -> None:
    """Gradients of several sizes bring out the betas and epsilon, as well as the rate."""
    rng, trial = np.random.default_rng(0), copy.deepcopy(optimizer)
    for size in (1e-7, 1, 0.1, 1):
        gradients = _jax.tree_util.tree_map(
            lambda x, size=size: _jax.numpy.asarray(rng.normal(0, size, np.shape(x)), x.dtype),
            params,
        )
        before = {name: x.copy() for name, x in trial.params.items()}
        trial.step(_by_name(gradients))
        updates, state = transformation.update(gradients, state, params)
        params = _optax.apply_updates(params, updates)
        for name, update in _by_name(updates).items():
            precision = float(_jax.numpy.finfo(update.dtype).eps)
            share = np.clip(2000 * precision, 1e-5, 0.25)  # optax's schedules are float32 at best
            allowed = 2 * precision * np.abs(before[name]) + share * np.abs(update).max(initial=0)
            if (np.abs(trial.params[name] - before[name] - update) > allowed).any():
                raise ConfigError(
                    f"a trial step of {name!r} differs between the config and the optax "
                    "transformation. Check the rate, the hyperparameters, and any clipping or mask."
                )
