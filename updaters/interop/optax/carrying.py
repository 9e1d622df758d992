"""Moves a run between an `Optimizer` and the state of `transformation`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from updaters.arrays import FLOAT32, Geometry, widened
from updaters.backends.jax import narrow
from updaters.config.schedule import Schedule
from updaters.config.settings import exactly
from updaters.config.slots import Slot
from updaters.drops import Drops
from updaters.errors import listed
from updaters.interop.optax import state as states
from updaters.interop.optax.meshes import placed_like
from updaters.interop.optax.model import Model, per_weight_arrays
from updaters.interop.optax.state import UpdatersState, counter, number
from updaters.state.parameter import Parameter
from updaters.state.part import Part
from updaters.step.rounding import seed_of
from updaters.training.progress import TOTALS, History, Progress
from updaters.training.run import Run
from updaters.training.transfer import Parts, Snapshot, same_names, transfer


def fill(run: Run, arrays: Mapping[str, Mapping[str, Any]], progress: Progress) -> None:
    """Put arrays, by parameter and key, into a new run."""

    def read(before: Parameter, after: Parameter, wanted: Parts) -> Parts:
        return {
            key: Part.whole(Slot(0.0, Geometry.ordered(np.shape(x))), np.ravel(np.asarray(x)))
            for key, x in arrays.get(before.name, {}).items()
        }

    snapshot = Snapshot("optax's state", run.layout, progress, read)
    with run.changing():
        run.commit(transfer(snapshot, run.memory, same_names(run.layout), resumes=False))


def take(run: Run, model: Model, state: UpdatersState) -> None:
    """Copy the state of `transformation` into a new run on that model."""
    state = states.named(state)
    states.check_fits(model, state)
    arrays, histories, keys, rates = {}, {}, {}, defaultdict(list)
    for parameter in model.trained:
        name, own = parameter.name, jax.device_get(state.own.get(parameter.name, {}))
        arrays[name] = {
            f"state/{x}": states.values_of(state, parameter, x) for x in parameter.slots
        }
        arrays[name] |= {kind: getattr(state, kind)[name] for kind in per_weight_arrays(parameter)}
        counts = np.ravel(int(state.count) - own.get("behind", 0)).tolist()
        scalars = {x: np.ravel(state.aside[name][x]).tolist() for x in parameter.updater.scalars()}
        histories[name] = History(counts, scalars, own.get("row_clocks"))
        if "rate" in own:
            rates[float(own["rate"])].append(exactly(name))
        if "key" in own:
            keys[name] = own["key"].tobytes().decode()
    norms = np.asarray(state.window.get("norms", ())).tolist()
    progress = Progress(run.layout, histories, rounding_keys=keys, recent_norms=norms)
    progress.set(epoch=int(state.epoch), skipped_steps=int(state.skipped_steps))
    if state.window.get("calls"):
        calls, gradients, examples = (state.window[field].item() for field in TOTALS)
        progress.accumulation.reset(calls, gradients, examples, [x.number for x in model.trained])
    hyperparameters = progress.hyperparameters
    for rate, patterns in rates.items():
        hyperparameters.set_rate(rate, None if len(patterns) == len(model.trained) else patterns)
    if (plateau := hyperparameters.plateau) is not None:
        hyperparameters.set_plateau(
            plateau.replace(**{x: y.tolist() for x, y in state.plateau.items()})
        )
    fill(run, arrays, progress)
    run.take_over(int(state.iteration))


def given(
    run: Run, model: Model, params: Any, weights: Mapping[str, Any], drops: Drops
) -> UpdatersState:
    """The run as a state of `transformation`, for `params`. `weights` has their arrays by name."""
    state = states.empty(model.config, model.roles)
    count = int(run.progress.counts.max())
    for parameter in model.trained:
        name, there = parameter.name, run.layout[parameter.name]
        if there.unallocated:
            states.start(state, parameter, weights[name])
        else:
            _copy_arrays(run, state, parameter, weights[name])
        for scalar, each in run.progress.history(there.name).scalars.items():
            state.aside.setdefault(name, {})[scalar] = number(each if len(each) > 1 else each[0])
        if own := _own(run, model, parameter, count):
            state.own[name] = own
    for name in run.layout:  # a JAX state has no place for these overrides
        if isinstance(run.progress.hyperparameters.rates.of(name), Schedule):
            drops.add("set_learning_rate", f"the schedule of {name!r}")
        if fields := run.progress.hyperparameters.fields.of(name):
            drops.add("fields", f"{listed(fields)} as set in mid-run")
    progress, plateau = run.progress, run.progress.hyperparameters.plateau
    state = state._replace(
        iteration=counter(progress.iteration.item()), count=counter(count), epoch=counter(progress.epoch),
        skipped_steps=counter(progress.skipped_steps), master=state.master or None,
        window=states.whole_window(model.config, progress.accumulation.totals(), progress.recent_norms),
        plateau=states.progress_of(plateau) if plateau else {},
    )  # fmt: skip
    return states.as_tree(state, params)


def _copy_arrays(run: Run, state: UpdatersState, parameter: Parameter, w: Any) -> None:
    """Copy one parameter's arrays from the run into a state by name, sharded like its weights `w`."""
    there = run.layout[parameter.name]
    parts = run.memory.parts[there.name]
    for slot, about in parameter.slot_specs.items():
        values = np.asarray(parts[f"state/{slot}"].shaped())
        stored: Any = jnp.array(values, states.slot_dtype(parameter, about))
        if about.is_coded:
            stored = narrow.encoded(stored.astype(FLOAT32), str(about.encoding))
        states.put_slot(state, parameter, slot, jax.tree.map(lambda x: placed_like(x, w), stored))
    for kind in per_weight_arrays(parameter):
        flat = np.asarray(parts.get(kind, run.memory.held_part(there.name)).flat)
        wide = jnp.array(there.geometry.view(flat), widened(w.dtype))
        getattr(state, kind)[parameter.name] = placed_like(wide, w)


def _own(run: Run, model: Model, parameter: Parameter, count: int) -> dict[str, Any]:
    """A parameter's entry in `UpdatersState.own`."""
    name, own = run.layout[parameter.name].name, {}
    history, key = run.progress.history(name), run.progress.rounding_keys.get(name, name)
    if history.counts != [count]:
        own["behind"] = counter([count - x for x in history.counts])
    if len(history.counts) > 1:
        own["row_clocks"] = counter(history.row_clocks)
    if isinstance(rate := run.progress.hyperparameters.rates.of(name), float):
        own["rate"] = number(rate)
    is_rounded = not model.config.master_weights or parameter.dtypes["state"].itemsize <= 2
    if is_rounded and key != parameter.name:
        own["key"], own["seed"] = jnp.array([*key.encode()], jnp.uint8), counter(seed_of(key) >> 32)
    return own
