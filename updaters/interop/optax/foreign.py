"""Moves a run between an `Optimizer` and the states of optax's own transformations."""

import math
from typing import Any

import jax
import numpy as np
import optax

from updaters.config.schedule import Schedule
from updaters.config.settings import exactly
from updaters.config.updater import rate_of
from updaters.drops import Drops
from updaters.errors import ConfigError, LayoutError, listed
from updaters.interop.named import left_behind
from updaters.interop.optax.carrying import assign_slot
from updaters.interop.optax.chains import Part, Role, parts_of, replaced
from updaters.interop.optax.configs import FIELDS, RULES
from updaters.interop.optax.trees import by_name, copied
from updaters.state.catalog import Parameter
from updaters.training.run import Run

# The parts of a config that a wrapper's state has a place for.
_WRAPPED = {Role.CALLS: "accumulate", Role.SKIPPED: "on_nonfinite"}


def take(run: Run, state: Any, iteration: int | None, drops: Drops, is_checked: bool) -> None:
    """Into a new run."""
    parts = _fitting_parts(run, state, drops)
    is_scheduled = any(isinstance(x.holder, optax.ScaleByScheduleState) for x in parts)
    if is_scheduled and not (is_checked or _schedules(run) or run.catalog.config.plateau):
        drops.add("schedule", "optax's, since the config has none")
    counts = {
        role: [int(x.value) for x in parts if x.role is role]
        for role in (Role.ITERATION, Role.STEPS)
    }
    if iteration is None:
        iteration = max(counts[Role.ITERATION] or counts[Role.STEPS], default=0)
    run.take_over(iteration)
    run.clocks.counts[:] = iteration
    for part in parts:
        if isinstance(part.role, str):
            for entry, values in _trained(run, part.value):
                assign_slot(run, entry.name, part.role, values)
        elif part.role is Role.STEPS:
            for entry, _ in _trained(run, part.holder.mu):
                run.clocks.counts[run.clocks.ranges[entry.name]] = int(part.value)
        elif part.role is Role.MEAN_GRADIENT:
            _take_window(run, part.value, int(part.holder.mini_step))
        elif part.role is Role.SKIPPED:
            run.skipped_steps = int(part.value)
        elif part.role is Role.HYPERPARAMETERS:
            _take_hyperparameters(run, part, drops)
    for role, field in _WRAPPED.items():
        if field not in left_behind(run.catalog.config) and any(x.role is role for x in parts):
            setting = '"accumulate"' if role is Role.CALLS else '"on_nonfinite": "skip"'
            drops.add(field, f"optax's wrapper, since the config has no {setting}")


def _schedules(run: Run) -> list[Schedule]:
    rates = (rate_of(x.updater) for x in run.catalog.values() if not x.idle)
    return [x for x in rates if isinstance(x, Schedule)]


def _trained(run: Run, tree: Any) -> list[tuple[Parameter, Any]]:
    return [
        (run.catalog[name], x) for name, x in by_name(tree).items() if not run.catalog[name].idle
    ]


def _take_window(run: Run, means: Any, calls: int) -> None:
    if calls >= (accumulate := run.catalog.config.accumulate):
        raise ConfigError(
            f"MultiSteps holds {calls} gradients, but the config's accumulate is {accumulate}. "
            "Set that to its every_k_schedule."
        )
    run.window.calls = run.window.gradients = calls
    run.window.examples = float(calls)
    for entry, mean in _trained(run, means) if calls else ():
        sums = run.buffers.parts[entry.name].per_weight["accumulator"]
        sums[:] = np.ravel(mean).astype(sums.dtype) * calls
        run.window.dense[entry.number] = True


def _served(run: Run, injected: Part) -> list[Parameter]:
    """Under a mask, only a slot tells which parameters these are."""
    if not injected.is_masked:
        return [entry for entry in run.catalog.values() if not entry.idle]
    trees = [x.value for x in parts_of(injected.holder.inner_state) if isinstance(x.role, str)]
    return [entry for tree in trees[:1] for entry, _ in _trained(run, tree)]


def _take_hyperparameters(run: Run, injected: Part, drops: Drops) -> None:
    """People change them by hand in mid-run. A rate that is no schedule's is carried over."""
    for key, value in injected.value.items():
        field = FIELDS.get(key, key)
        by_scale: dict[float, list[str]] = {}
        for entry in _served(run, injected):
            ours = getattr(entry.updater, field, None)
            scale = entry.settings.learning_rate_scale if field == "learning_rate" else 1
            if (
                isinstance(ours, float)
                and scale
                and not math.isclose(ours * scale, value, rel_tol=1e-6)
            ):
                by_scale.setdefault(scale, []).append(exactly(entry.name))
        if by_scale and (
            field != "learning_rate" or key in getattr(injected.holder, "hyperparams_states", ())
        ):
            drops.add(
                "hyperparameters", f"{key}={float(value):g}, where the config has another {field}"
            )
            continue
        for scale, patterns in by_scale.items():
            run.tuning.set_rate(
                float(value) / scale, None if len(patterns) == len(run.catalog) else patterns
            )


def given(run: Run, state: Any, drops: Drops) -> Any:
    """The run's state, in the form of this one."""
    parts = _fitting_parts(run, state, drops)
    held = {name for x in parts if isinstance(x.role, str) for name in by_name(x.value)}
    if frozen := sorted(name for name in held if run.catalog[name].frozen):
        raise LayoutError(f"{listed(frozen)} are frozen, so they have no state to give to optax.")
    _note_losses(run, parts, drops)

    def mean_gradient(name: str) -> Any:
        entry = run.catalog[name]
        sums = run.buffers.parts[entry.name].per_weight.get("accumulator")
        if sums is None or not run.window.calls:
            return np.zeros(entry.shape)
        divisor = run.window.examples if entry.settings.divide_by_batch else run.window.gradients
        return entry.geometry.view(np.asarray(sums)) / divisor

    def value_of(part: Part) -> Any:
        role = part.role
        if isinstance(role, str):
            return copied(part.value, lambda name: run.state[name][role])
        if role is Role.MEAN_GRADIENT:
            return copied(part.value, mean_gradient)
        if role is Role.HYPERPARAMETERS:
            rate, served = part.value.get("learning_rate"), _served(run, part)
            if rate is None or not served:
                return part.value
            return part.value | {
                "learning_rate": copied(rate, lambda _: run.rate_of(served[0].name))
            }
        numbers = {
            Role.ITERATION: run.iteration.item(),
            Role.CALLS: run.window.calls,
            Role.SKIPPED: run.skipped_steps,
        }
        return copied(
            part.value, lambda _: _count(run, part, drops) if role is Role.STEPS else numbers[role]
        )

    return replaced(state, value_of)


def _count(run: Run, steps: Part, drops: Drops) -> int:
    counts = {x.name: run.clocks.history(x.name).counts for x, _ in _trained(run, steps.holder.mu)}
    most = max(map(max, counts.values()), default=run.iteration.item())
    if behind := [name for name, own in counts.items() if own != [most]]:
        drops.add("step_counts", f"those of {listed(behind)}, as optax has one for all")
    return int(most)


def _note_losses(run: Run, parts: list[Part], drops: Drops) -> None:
    kept = {_WRAPPED[x.role] for x in parts if x.role in _WRAPPED}
    for field, what in left_behind(run.catalog.config).items():
        if field not in kept:
            drops.add(field, what)
    can_vary = (
        optax.ScaleByScheduleState,
        optax.InjectHyperparamsState,
        optax.InjectStatefulHyperparamsState,
    )
    for schedule in () if any(isinstance(x.holder, can_vary) for x in parts) else _schedules(run):
        drops.add(
            "schedule", f"the {schedule.type}, since optax's state counts no schedule's steps"
        )
    if run.buffers.of_kind("master"):
        drops.add("master_weights", "the float32 copy of 16-bit weights")
    rates = {name: run.tuning.rates.of(name) for name in run.catalog}
    for part in parts:
        if part.role is Role.HYPERPARAMETERS and "learning_rate" in part.value:
            served = [entry.name for entry in _served(run, part)]
            if len(set(map(run.rate_of, served))) == 1:
                rates |= {x: None for x in served if not isinstance(rates[x], Schedule)}
    if any(x is not None and not run.catalog[name].frozen for name, x in rates.items()):
        drops.add("set_learning_rate", "the rates that were set in mid-run")
    for fields in run.tuning.fields.entries.values():
        drops.add("fields", f"{listed(fields)} as set in mid-run")


def check_shapes(run: Run, what: str, tree: Any) -> None:
    """Whether it has each parameter once, by any of its names, unless a mask hides it."""

    def first_name(name: str) -> str:
        return (
            run.catalog[name].name if name in run.catalog and name not in run.catalog.tied else name
        )

    def is_mask(x: Any) -> bool:
        return isinstance(x, optax.MaskedNode)

    shown = by_name(jax.tree.map(lambda x: ... if is_mask(x) else x, tree, is_leaf=is_mask))
    found = {first_name(name): np.shape(x) for name, x in shown.items() if x is not ...}
    masks = [first_name(name) for name, x in shown.items() if x is ...]
    hidden = tuple(f"{name}." for name in masks)  # a mask may stand for a whole subtree
    expected = {
        name: entry.shape
        for name, entry in run.catalog.items()
        if not (f"{name}.".startswith(hidden) or shown.get("params") is ...)
    }
    if faults := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise LayoutError(
            f"optax's {what} differ from the optimizer's in the name or shape of {listed(faults)}."
        )


def _fitting_parts(run: Run, state: Any, drops: Drops) -> list[Part]:
    parts = parts_of(state)
    slots: dict[str, list[str]] = {name: [] for name in run.catalog}
    for part in parts:
        if isinstance(part.role, str):
            check_shapes(run, part.role, part.value)
            for name in by_name(part.value):
                slots[run.catalog[name].name].append(part.role)
    for name, entry in run.catalog.items():
        rule, theirs = entry.updater, sorted(slots[name])
        if not entry.idle and (
            sorted(entry.slots) != theirs or rule.type not in (*RULES.values(), "Sgd")
        ):
            raise ConfigError(
                f"{name!r} uses {rule.type} with the slots {list(entry.slots)}, but optax's state "
                f"has {theirs}. Make the config with updaters.interop.optax.updater."
            )
        if (
            not entry.idle
            and getattr(run.tuning.settings_of(name).updater, "epsilon_mode", "") == "raw"
        ):
            drops.add("epsilon_mode", 'optax\'s is "corrected", and the config\'s "raw"')
    return parts
