"""Moves a run between an `Optimizer` and the state of `transformation`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from updaters.arrays import FLOAT32, widened
from updaters.backends.jax import narrow
from updaters.config.schedule import Schedule
from updaters.config.settings import exactly
from updaters.drops import Drops
from updaters.errors import listed
from updaters.interop.optax import state as states
from updaters.interop.optax.meshes import placed_like
from updaters.interop.optax.model import Model
from updaters.interop.optax.state import UpdatersState, counter, number
from updaters.state import coding
from updaters.state.catalog import Parameter
from updaters.state.clocks import History
from updaters.step.rounding import seed_of
from updaters.training.run import Run
from updaters.training.window import TOTALS


def assign_slot(run: Run, name: str, slot: str, values: Any) -> None:
    about = run.catalog[name].slots[slot]
    coding.assign(
        about, run.buffers.parts[name].slots[slot], about.geometry.flatten(np.asarray(values))
    )


def take(run: Run, model: Model, state: UpdatersState) -> None:
    """Into a new run on that model."""
    state = states.named(state)
    states.check_fits(model, state)
    histories, rates = {}, defaultdict(list)
    for entry in model.entries:
        name, own = entry.name, jax.device_get(state.own.get(entry.name, {}))
        for slot in entry.slots:
            assign_slot(run, name, slot, states.values_of(state, entry, slot))
        for kind, flat in run.buffers.parts[name].per_weight.items():
            flat[:] = np.ravel(getattr(state, kind)[name])
        counts = np.ravel(int(state.count) - own.get("behind", 0)).tolist()
        scalars = {x: np.ravel(state.aside[name][x]).tolist() for x in entry.updater.scalars()}
        histories[name] = History(counts, scalars, own.get("row_clocks"))
        if "rate" in own:
            rates[float(own["rate"])].append(exactly(name))
        if "key" in own:
            run.rounding_keys[name] = own["key"].tobytes().decode()
        run.window.dense[entry.number] = bool(state.window and state.window["calls"])
    run.set_histories(histories)
    for rate, patterns in rates.items():
        run.tuning.set_rate(rate, None if len(patterns) == len(model.entries) else patterns)
    run.take_over(int(state.iteration))
    run.epoch = int(state.epoch)
    run.skipped_steps = int(state.skipped_steps)
    for field in TOTALS if state.window else ():
        setattr(run.window, field, state.window[field].item())
    if run.tuning.plateau is not None:
        progress = {field: x.tolist() for field, x in state.plateau.items()}
        run.tuning.plateau = run.tuning.plateau.replace(**progress)


def given(
    run: Run, model: Model, params: Any, weights: Mapping[str, Any], drops: Drops
) -> UpdatersState:
    """The run's state, for `params`, whose arrays by name are `weights`."""
    state = states.empty(model.config)
    count = int(run.clocks.counts.max())
    for entry in model.entries:
        name, there = entry.name, run.catalog[entry.name]
        w, part = weights[name], run.buffers.parts[there.name]
        history = run.clocks.history(there.name)
        if there.dormant:
            states.start(state, model, entry, w)
        for slot, about in () if there.dormant else entry.slots.items():
            values = jnp.array(
                np.asarray(run.state[there.name][slot]), states.slot_dtype(model, entry, about)
            )
            stored = (
                narrow.encoded(values.astype(FLOAT32), str(about.encoding))
                if about.is_coded
                else values
            )
            states.put_slot(
                state, entry, slot, jax.tree.map(lambda x, w=w: placed_like(x, w), stored)
            )
        for kind in () if there.dormant else model.further(entry):
            flat = np.asarray(part.per_weight.get(kind, part.weights))
            getattr(state, kind)[name] = placed_like(
                jnp.array(there.geometry.view(flat), widened(w.dtype)), w
            )
        for scalar, each in history.scalars.items():
            state.aside.setdefault(name, {})[scalar] = number(each if len(each) > 1 else each[0])
        if own := _own(run, model, entry, count):
            state.own[name] = own
    for name in run.catalog:  # those that are no numbers, and so no arrays
        if isinstance(run.tuning.rates.of(name), Schedule):
            drops.add("set_learning_rate", f"the schedule of {name!r}")
        if fields := run.tuning.fields.of(name):
            drops.add("fields", f"{listed(fields)} as set in mid-run")
    state = state._replace(
        iteration=counter(run.iteration.item()), count=counter(count), epoch=counter(run.epoch),
        skipped_steps=counter(run.skipped_steps), master=state.master or None,
        window=state.window and states.window_of(*run.window.totals()),
        plateau=states.progress_of(run.tuning.plateau) if run.tuning.plateau else {},
    )  # fmt: skip
    return states.as_tree(state, params)


def _own(run: Run, model: Model, entry: Parameter, count: int) -> dict[str, Any]:
    name, own = run.catalog[entry.name].name, {}
    history, key = run.clocks.history(name), run.rounding_keys.get(name, name)
    if history.counts != [count]:
        own["behind"] = counter([count - x for x in history.counts])
    if len(history.counts) > 1:
        own["row_clocks"] = counter(history.row_clocks)
    if isinstance(rate := run.tuning.rates.of(name), float):
        own["rate"] = number(rate)
    is_rounded = not model.config.master_weights or model.kinds(entry)["state"].itemsize <= 2
    if is_rounded and key != entry.name:
        own["key"], own["seed"] = jnp.array([*key.encode()], jnp.uint8), counter(seed_of(key) >> 32)
    return own
