"""A transformation's state, as a pytree and by name."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from updaters.arrays import FLOAT32, FLOAT64, widened
from updaters.backends.jax import narrow
from updaters.backends.jax.device import TRACED
from updaters.config.base import differences
from updaters.config.plateau import ReduceLROnPlateau
from updaters.config.slots import Slot
from updaters.config.structure import Structure
from updaters.config.training import TrainingConfig, as_stored, stored_as
from updaters.config.updater import FROM_WEIGHTS, UpdaterConfig
from updaters.errors import ConfigError, LayoutError, brief, bullets, listed
from updaters.interop.optax.meshes import beside, full_like
from updaters.interop.optax.model import Model, Roles, per_weight_arrays
from updaters.interop.optax.trees import by_name, filled
from updaters.state.parameter import PER_WEIGHT, Parameter
from updaters.step import spikes
from updaters.training.plateau import started
from updaters.training.progress import TOTALS

MOST_STEPS = 2**31 - 2


class UpdatersState(NamedTuple):
    """The state of `transformation`.

    Each tree in it has the parameters' structure, with None for those that have no such array.
    """

    iteration: Any
    """The updates so far, as schedules read them."""
    count: Any
    """The updates so far, as bias correction reads them."""
    epoch: Any
    skipped_steps: Any
    slots: dict[str, Any]
    """A tree for each slot. In 8 bits, these are the codes."""
    master: Any
    average: Any
    accumulator: Any
    window: dict[str, Any]
    """What has gone into the accumulator, and the recent "norms" of `skip_spikes`."""
    plateau: dict[str, Any]
    aside: dict[str, dict[str, Any]]
    """By parameter: slots of other shapes, the scales of those in 8 bits, and its rule's scalars."""
    own: dict[str, dict[str, Any]]
    """By parameter: what differs from the other parameters, in a run that came through `to_optax`.

    That is a "rate"; how far each of its clocks is "behind" the count, and its "row_clocks"; or the
    name that is the "key" of its rounding noise, and that name's "seed".
    """


def _class_for(config: TrainingConfig, roles: Roles) -> type[UpdatersState]:
    """The state's class for a config. The class holds the config, so that it adds no leaves or keys."""
    stored = stored_as(config)
    return _made(config, roles, (*stored.structures.items(),) if stored else ())


class _ByConfig(type):
    """A metaclass under which the states of matching configs have equal tree structures.

    As in optax, a state with injected numbers then matches one that has them written in.
    """

    config: TrainingConfig
    key: object

    def __eq__(cls, other: object) -> bool:
        is_alike = isinstance(other, _ByConfig) and cls.key == other.key
        return cls is other or (is_alike and not _conflicts(cls.config, cast(Any, other).config))

    def __hash__(cls) -> int:
        return hash(cls.key)


def _conflicts(then: TrainingConfig, now: TrainingConfig) -> list[tuple[str, Any, Any]]:
    """The differences between two configs. NaN stands for an injected number, and fits any other."""
    found = differences(then.to_dict(), now.to_dict())
    return [(path, x, y) for path, x, y in found if "NaN" not in (x, y)]


@cache
def _made(config: TrainingConfig, roles: Roles, stored: object) -> type[UpdatersState]:
    def reduce(self: UpdatersState) -> tuple[Any, ...]:
        return _state_of, (config, tuple(self), roles)

    members = {"__slots__": (), "config": config, "roles": roles, "__reduce__": reduce}
    members |= {"key": (roles, stored), "__module__": __name__}
    return cast(type[UpdatersState], _ByConfig(UpdatersState.__name__, (UpdatersState,), members))


def _state_of(config: TrainingConfig, fields: tuple[Any, ...], roles: Roles = ()) -> UpdatersState:
    return _class_for(config, roles)(*fields)


def model_of(
    state: UpdatersState,
    config: TrainingConfig,
    leaves: Mapping[str, Any],
    trained: Collection[str] | None = None,
) -> Model:
    """The model with the roles that the state was made with. An earlier release's state has none."""
    roles = getattr(state, "roles", None)
    if roles is None and not config.reads_roles:
        roles = tuple((name, Structure()) for name in leaves)
    config = as_stored(config, stored_as(getattr(state, "config", config)))
    return Model(config, leaves, trained, roles=roles or ())


def check_config(state: UpdatersState, config: TrainingConfig) -> None:
    """Raise if the state was made under another config. An earlier release's pickle cannot tell."""
    if (own := getattr(state, "config", config)) is config or own == config:
        return
    if lines := [
        f"{path}: {brief(then)} in the state, {brief(now)} here"
        for path, then, now in _conflicts(own, config)
    ]:
        raise ConfigError(
            f"the state was made by the transformation of another config:{bullets(lines)}\nTo change "
            "the config, call from_optax with the old one, rebuild(params, config=), and then to_optax. "
            "To save a run that was given values=, pass the old config and those values to from_optax."
        )


def remapped(
    state: UpdatersState, change: Callable[[Any, Any], Any], other: Any = None
) -> UpdatersState:
    """The state with `change` applied to each tree, and to its counterpart in the `other` state."""
    other = other or state
    slots = {slot: change(tree, other.slots[slot]) for slot, tree in state.slots.items()}
    trees = {kind: getattr(state, kind) for kind in PER_WEIGHT}
    further = {kind: change(x, getattr(other, kind)) for kind, x in trees.items() if x is not None}
    return state._replace(slots=slots, **further)


def named(state: UpdatersState) -> UpdatersState:
    """The "state by name": each of its trees becomes a flat dict by parameter name."""
    return remapped(state, lambda tree, _: by_name(tree))


def nested(state: UpdatersState, like: UpdatersState) -> UpdatersState:
    """A state by name as trees again, with the structures of those in `like`."""
    return remapped(state, lambda arrays, tree: filled(tree, lambda name, _: arrays[name]), like)


def slot_of(state: UpdatersState, parameter: Parameter, slot: str) -> Any:
    """A parameter's slot as it is stored, from a state by name."""
    if parameter.is_aside(f"state/{slot}"):
        return state.aside[parameter.name][slot]
    array = state.slots[slot][parameter.name]
    is_coded = parameter.slot_specs[slot].is_coded
    return narrow.Coded(array, state.aside[parameter.name][slot]) if is_coded else array


def values_of(state: UpdatersState, parameter: Parameter, slot: str) -> Any:
    """A parameter's slot from a state by name, decoded if it is in 8 bits."""
    stored, about = slot_of(state, parameter, slot), parameter.slot_specs[slot]
    return narrow.decoded(stored, str(about.encoding)) if about.is_coded else stored


def put_slot(state: UpdatersState, parameter: Parameter, slot: str, stored: Any) -> None:
    """Write a parameter's slot into a state by name. This changes the state's dicts in place."""
    if parameter.slot_specs[slot].is_coded:
        stored, state.aside.setdefault(parameter.name, {})[slot] = stored
    if parameter.is_aside(f"state/{slot}"):
        state.aside.setdefault(parameter.name, {})[slot] = stored
    else:
        state.slots.setdefault(slot, {})[parameter.name] = stored


def slot_dtype(parameter: Parameter, about: Slot) -> Any:
    """The dtype of a slot's values, which is float32 if they are stored encoded."""
    return TRACED.dtype(FLOAT32 if about.encoding else parameter.dtypes["state"])


def number(value: Any) -> Any:
    return jnp.asarray(value, TRACED.dtype(FLOAT64))


def counter(value: Any) -> Any:
    return jnp.asarray(value, jnp.int32)


def advanced(count: Any, goes_ahead: Any) -> Any:
    """The count plus 1 if the step goes ahead. As in optax, it stops short of overflowing."""
    return count + (goes_ahead & (count < MOST_STEPS))


def window_of(calls: Any, gradients: Any, examples: Any) -> dict[str, Any]:
    return dict(zip(TOTALS, (counter(calls), counter(gradients), number(examples)), strict=True))


def whole_window(config: TrainingConfig, totals: Any, norms: Any) -> dict[str, Any]:
    window = window_of(*totals) if config.accumulate > 1 else {}
    if config.skip_spikes is not None:
        window["norms"] = number(spikes.window_of(config.skip_spikes, norms))
    return window


def progress_of(plateau: ReduceLROnPlateau) -> dict[str, Any]:
    """The plateau's state as arrays. Its `learning_rate` is the factor on all rates."""
    size, window = max(plateau.window_size, 1), plateau.metrics_window or (0.0,)
    return {
        "learning_rate": number(plateau.learning_rate),
        "best": number(plateau.best),
        "metrics_window": number(window[-size:]),
        "wait": counter(plateau.wait),
        "cooldown_counter": counter(plateau.cooldown_counter),
    }


def empty(config: TrainingConfig, roles: Roles) -> UpdatersState:
    """A state by name that has no parameters yet."""
    master: dict[str, Any] | None = {} if config.master_weights else None
    return _class_for(config, roles)(
        iteration=counter(0), count=counter(0), epoch=counter(0), skipped_steps=counter(0),
        slots={}, master=master, average=None if config.ema is None else {},
        accumulator={} if config.accumulate > 1 else None,
        window=whole_window(config, (0, 0, 0), ()),
        plateau={} if config.plateau is None else progress_of(started(config.plateau)),
        aside={}, own={},
    )  # fmt: skip


def fresh(model: Model, leaves: dict[str, Any], config: TrainingConfig) -> UpdatersState:
    """The initial state by name. `config` is the one that its class keeps."""
    state = _class_for(config, model.roles)(*empty(model.config, model.roles))
    for parameter in model.trained:
        start(state, parameter, jnp.asarray(leaves[parameter.name]))
    return state._replace(master=state.master or None)


def start(state: UpdatersState, parameter: Parameter, w: Any) -> None:
    """Put a parameter's initial arrays into a state by name."""
    starts = (*parameter.updater.slots().values(), *parameter.updater.scalars().values())
    if any(x != x for x in starts):
        raise ConfigError(
            f"{parameter.updater.type}'s state starts at a number that is being traced. Call init "
            "outside jit, or list that number in inject_hyperparams' static_args."
        )
    for slot, about in parameter.slot_specs.items():
        put_slot(state, parameter, slot, _initial(about, w, slot_dtype(parameter, about)))
    for kind in per_weight_arrays(parameter):
        wide = widened(w.dtype)
        getattr(state, kind)[parameter.name] = (
            full_like(w, 0, wide) if kind == "accumulator" else jnp.array(w, wide)
        )
    for name, value in parameter.updater.scalars().items():
        state.aside.setdefault(parameter.name, {})[name] = number(value)


def _initial(about: Slot, w: Any, dtype: Any) -> Any:
    shape = about.geometry.shape
    if about.initial is FROM_WEIGHTS:
        return jnp.array(w, dtype)
    if about.is_coded:
        code, scales = narrow.constant(about.initial, shape, str(about.encoding))
        return narrow.Coded(full_like(w, code, code.dtype), scales)
    value = float(about.initial)
    return full_like(w, value, dtype) if shape == w.shape else jnp.full(shape, value, dtype)


def as_tree(state: UpdatersState, params: Any) -> UpdatersState:
    """A state by name as trees with the structure of `params`, on their devices."""
    return remapped(
        beside(state, params), lambda arrays, _: filled(params, lambda name, _: arrays.get(name))
    )


def outline(state: UpdatersState) -> UpdatersState:
    """The state with 0 in place of each tree and array, which shows only which of them it has."""
    unknown: Any = 0  # a leaf stands for whatever `to_optax` may put there
    return remapped(jax.tree.map(lambda _: 0, state), lambda *_: 0)._replace(own=unknown)


def guessed_outline(config: TrainingConfig, roles: Roles) -> UpdatersState:
    """An `outline` for when `init` has seen no parameters.

    It assumes a model of matrices and vectors, of which each group selects some.
    """
    rules = [config.updater, *(x.updater for x in config.groups)]
    slots: dict[str, Any] = {}
    for rule, shape in product(rules, [(2, 3), (2,)]):
        with suppress(LayoutError):
            shapes = rule.slot_shapes(shape) if isinstance(rule, UpdaterConfig) else {}
            slots |= {slot: 0 for slot, own in shapes.items() if own == shape}
    unknown: Any = 0
    return outline(empty(config, roles)._replace(slots=slots, master=None))._replace(aside=unknown)


def check_fits(model: Model, state: UpdatersState) -> None:
    """Raise unless a state by name is one that `init` could have made."""
    found = {name: jnp.shape(x) for name, x in by_name(state._replace(own={})).items()}
    expected = {name: x.shape for name, x in by_name(empty(model.config, model.roles)).items()}
    for parameter in model.trained:
        name, own = parameter.name, state.own.get(parameter.name, {})
        expected |= {f"{kind}.{name}": parameter.shape for kind in per_weight_arrays(parameter)}
        clocks = own["behind"].shape if "row_clocks" in own else ()
        expected |= {f"aside.{name}.{scalar}": clocks for scalar in parameter.updater.scalars()}
        for slot, about in parameter.slot_specs.items():
            aside = f"aside.{name}.{slot}"
            place = aside if parameter.is_aside(f"state/{slot}") else f"slots.{slot}.{name}"
            expected[place] = about.geometry.shape
            if about.is_coded:
                expected[aside] = narrow.shape_of_scales(parameter.shape)
    if faults := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise LayoutError(
            f"the state does not fit this config and these parameters, in {listed(faults[:5])}. "
            "Make it with this config's init, and give a gradient for all that is trained."
        )
