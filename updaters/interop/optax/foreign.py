"""Moves a run between an `Optimizer` and the states of optax's own transformations."""

import math
from collections import defaultdict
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
from updaters.interop.optax.carrying import fill
from updaters.interop.optax.chains import Part, Role, parts_of, replaced
from updaters.interop.optax.configs import FIELDS, RULES
from updaters.interop.optax.trees import by_name, copied, is_complex
from updaters.state.parameter import Parameter
from updaters.training.run import Run

# The parts of a config that a wrapper's state has a place for.
_WRAPPED = {Role.CALLS: "accumulate", Role.SKIPPED: "on_nonfinite"}


def take(run: Run, state: Any, iteration: int | None, drops: Drops, is_checked: bool) -> None:
    """Copy the state of optax's own transformations into a new run."""
    parts = _fitting_parts(run, state, drops)
    is_scheduled = any(isinstance(x.holder, optax.ScaleByScheduleState) for x in parts)
    if is_scheduled and not (is_checked or _schedules(run) or run.layout.config.plateau):
        drops.add("schedule", "optax's, since the config has none")
    counts = {
        role: [int(x.value) for x in parts if x.role is role]
        for role in (Role.ITERATION, Role.STEPS)
    }
    if iteration is None:
        iteration = max(counts[Role.ITERATION] or counts[Role.STEPS], default=0)
    run.take_over(iteration)
    progress, arrays = run.progress, defaultdict[str, dict[str, Any]](dict)
    progress.counts[:] = iteration
    for part in parts:
        if isinstance(part.role, str):
            for parameter, values in _trained(run, part.value):
                arrays[parameter.name][f"state/{part.role}"] = values
        elif part.role is Role.STEPS:
            for parameter, _ in _trained(run, part.holder.mu):
                progress.set_clock(parameter.name, {"step": int(part.value)})
        elif part.role is Role.MEAN_GRADIENT and (calls := _checked_calls(run, part)):
            means = _trained(run, part.value)
            progress.accumulation.reset(calls, calls, float(calls), [x.number for x, _ in means])
            for parameter, mean in means:
                arrays[parameter.name]["accumulator"] = (
                    np.asarray(mean, parameter.dtypes["accumulator"]) * calls
                )
        elif part.role is Role.SKIPPED:
            progress.set(skipped_steps=int(part.value))
        elif part.role is Role.HYPERPARAMETERS:
            _take_hyperparameters(run, part, drops)
    fill(run, arrays, progress)
    for role, field in _WRAPPED.items():
        if field not in left_behind(run.layout.config) and any(x.role is role for x in parts):
            setting = '"accumulate"' if role is Role.CALLS else '"on_nonfinite": "skip"'
            drops.add(field, f"optax's wrapper, since the config has no {setting}")


def _schedules(run: Run) -> list[Schedule]:
    rates = (rate_of(x.updater) for x in run.layout.values() if not x.idle)
    return [x for x in rates if isinstance(x, Schedule)]


def _trained(run: Run, tree: Any) -> list[tuple[Parameter, Any]]:
    return [(run.layout[name], x) for name, x in by_name(tree).items() if not run.layout[name].idle]


def _checked_calls(run: Run, part: Part) -> int:
    calls = int(part.holder.mini_step)
    if calls >= (accumulate := run.layout.config.accumulate):
        raise ConfigError(
            f"MultiSteps holds {calls} gradients, but the config's accumulate is {accumulate}. "
            "Set that to its every_k_schedule."
        )
    return calls


def _served(run: Run, injected: Part) -> list[Parameter]:
    """The parameters that injected hyperparameters apply to. Under a mask, only a slot's tree tells."""
    if not injected.is_masked:
        return [parameter for parameter in run.layout.values() if not parameter.idle]
    trees = [x.value for x in parts_of(injected.holder.inner_state) if isinstance(x.role, str)]
    return [parameter for tree in trees[:1] for parameter, _ in _trained(run, tree)]


def _take_hyperparameters(run: Run, injected: Part, drops: Drops) -> None:
    """Carry over an injected rate that was changed by hand. Any other difference goes into `drops`."""
    for key, value in injected.value.items():
        field = FIELDS.get(key, key)
        by_scale: dict[float, list[str]] = {}
        for parameter in _served(run, injected):
            ours = getattr(parameter.updater, field, None)
            scale = parameter.settings.learning_rate_scale if field == "learning_rate" else 1
            if (
                isinstance(ours, float)
                and scale
                and not math.isclose(ours * scale, value, rel_tol=1e-6)
            ):
                by_scale.setdefault(scale, []).append(exactly(parameter.name))
        if by_scale and (
            field != "learning_rate" or key in getattr(injected.holder, "hyperparams_states", ())
        ):
            drops.add(
                "hyperparameters", f"{key}={float(value):g}, where the config has another {field}"
            )
            continue
        for scale, patterns in by_scale.items():
            run.progress.hyperparameters.set_rate(
                float(value) / scale, None if len(patterns) == len(run.layout) else patterns
            )


def given(run: Run, state: Any, drops: Drops) -> Any:
    """The run as a state of optax's own transformations, with the structure of `state`."""
    parts = _fitting_parts(run, state, drops)
    held = {name for x in parts if isinstance(x.role, str) for name in by_name(x.value)}
    if frozen := sorted(name for name in held if run.layout[name].frozen):
        raise LayoutError(f"{listed(frozen)} are frozen, so they have no state to give to optax.")
    _note_losses(run, parts, drops)
    accumulation = run.progress.accumulation

    def mean_gradient(name: str) -> Any:
        parameter = run.layout[name]
        sums = run.memory.parts[parameter.name].get("accumulator")
        if sums is None or not accumulation.calls:
            return np.zeros(parameter.shape)
        by_batch = parameter.settings.divide_by_batch
        divisor = accumulation.examples if by_batch else accumulation.gradients
        return np.asarray(sums.shaped()) / divisor

    def value_of(part: Part) -> Any:
        role = part.role
        if isinstance(role, str):
            return copied(
                part.value, lambda name: run.memory.slots(run.layout[name].name)[role].shaped()
            )
        if role is Role.MEAN_GRADIENT:
            return copied(part.value, mean_gradient)
        if role is Role.HYPERPARAMETERS:
            rate, served = part.value.get("learning_rate"), _served(run, part)
            if rate is None or not served:
                return part.value
            return part.value | {
                "learning_rate": copied(rate, lambda _: run.progress.rate_of(served[0].name))
            }
        numbers = {
            Role.ITERATION: run.progress.iteration.item(),
            Role.CALLS: accumulation.calls,
            Role.SKIPPED: run.progress.skipped_steps,
        }
        return copied(
            part.value, lambda _: _count(run, part, drops) if role is Role.STEPS else numbers[role]
        )

    return replaced(state, value_of)


def _count(run: Run, steps: Part, drops: Drops) -> int:
    """The one step count that optax keeps for these parameters, which is their highest."""
    counts = {
        x.name: run.progress.history(x.name).counts for x, _ in _trained(run, steps.holder.mu)
    }
    most = max(map(max, counts.values()), default=run.progress.iteration.item())
    if behind := [name for name, own in counts.items() if own != [most]]:
        drops.add("step_counts", f"those of {listed(behind)}, as optax has one for all")
    return int(most)


def _note_losses(run: Run, parts: list[Part], drops: Drops) -> None:
    """Add to `drops` each part of the run that optax's state has no place for."""
    kept = {_WRAPPED[x.role] for x in parts if x.role in _WRAPPED}
    for field, what in left_behind(run.layout.config).items():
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
    if any("master" in x.arrays for x in run.layout.values()):
        drops.add("master_weights", "the float32 copy of 16-bit weights")
    rates = {name: run.progress.hyperparameters.rates.of(name) for name in run.layout}
    for part in parts:
        if part.role is Role.HYPERPARAMETERS and "learning_rate" in part.value:
            served = [parameter.name for parameter in _served(run, part)]
            if len(set(map(run.progress.rate_of, served))) == 1:
                rates |= {x: None for x in served if not isinstance(rates[x], Schedule)}
    if any(x is not None and not run.layout[name].frozen for name, x in rates.items()):
        drops.add("set_learning_rate", "the rates that were set in mid-run")
    for fields in run.progress.hyperparameters.fields.entries.values():
        drops.add("fields", f"{listed(fields)} as set in mid-run")


def check_shapes(run: Run, what: str, tree: Any) -> None:
    """Raise unless the tree has each parameter once, by any of its names, or a mask hides it."""
    if what != "params" and any(map(is_complex, jax.tree.leaves(tree))):
        raise LayoutError(
            "optax's state for complex parameters means something else than ours, which takes each "
            "as two real ones. Start afresh, with transformation(config).init."
        )

    def first_name(name: str) -> str:
        return run.layout[name].name if name in run.layout and name not in run.layout.tied else name

    def is_mask(x: Any) -> bool:
        return isinstance(x, optax.MaskedNode)

    shown = by_name(jax.tree.map(lambda x: ... if is_mask(x) else x, tree, is_leaf=is_mask))
    found = {first_name(name): np.shape(x) for name, x in shown.items() if x is not ...}
    masks = [first_name(name) for name, x in shown.items() if x is ...]
    hidden = tuple(f"{name}." for name in masks)  # a mask may stand for a whole subtree
    expected = {
        name: parameter.shape
        for name, parameter in run.layout.items()
        if not (f"{name}.".startswith(hidden) or shown.get("params") is ...)
    }
    if faults := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise LayoutError(
            f"optax's {what} differ from the optimizer's in the name or shape of {listed(faults)}."
        )


def _fitting_parts(run: Run, state: Any, drops: Drops) -> list[Part]:
    """The parts of optax's state, checked against the run's rules and shapes."""
    parts = parts_of(state)
    slots: dict[str, list[str]] = {name: [] for name in run.layout}
    for part in parts:
        if isinstance(part.role, str):
            check_shapes(run, part.role, part.value)
            for name in by_name(part.value):
                slots[run.layout[name].name].append(part.role)
    for name, parameter in run.layout.items():
        if parameter.idle:
            continue
        rule, theirs = parameter.updater, sorted(slots[name])
        if sorted(parameter.slots) != theirs or rule.type not in (*RULES.values(), "Sgd"):
            raise ConfigError(
                f"{name!r} uses {rule.type} with the slots {list(parameter.slots)}, but optax's state "
                f"has {theirs}. Make the config with updaters.interop.optax.updater."
            )
        now = run.progress.hyperparameters.settings_of(name).updater
        if getattr(now, "epsilon_mode", "") == "raw":
            drops.add("epsilon_mode", 'optax\'s is "corrected", and the config\'s "raw"')
    return parts
