"""Weights other than the training ones: averages, and rows that sparse steps left behind."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from updaters.arrays import Array, widened
from updaters.config.schedule import evaluate
from updaters.config.updater import Clock, RuleState, UpdaterConfig
from updaters.state.buffers import Part
from updaters.state.layout import Placement
from updaters.step.maths import at_rate
from updaters.training.run import Run


def has_average(run: Run) -> bool:
    return run.layout.config.ema is not None or any(
        _overrides(place.updater, "evaluation_weight") for place in run.layout.values()
    )


def evaluation_weights(run: Run) -> Array:
    """A copy of the flat parameters, with averages in this process's range."""
    run.begin()
    flat = run.buffers.flat["params"].copy()
    if run.layout.config.ema is not None:
        for name, part in run.buffers.parts.items():
            if "average" in part.per_weight:
                _piece_of(flat, run.layout[name], part)[:] = part.per_weight["average"]
        return flat
    for place, part, rule, state, _ in _defining(run, "evaluation_weight"):
        _piece_of(flat, place, part)[:] = rule.evaluation_weight(part.precise_weights, state)
    return flat


def catch_up(run: Run) -> None:
    for _, part, rule, state, clock in _defining(run, "caught_up_weight"):
        if clock.t:  # one that has never had a gradient is left wholly alone
            weights = rule.caught_up_weight(part.precise_weights, state, clock)
            part.weights[:] = weights
            if "master" in part.per_weight:
                part.per_weight["master"][:] = weights


def _overrides(rule: UpdaterConfig, method: str) -> bool:
    return getattr(type(rule), method) is not getattr(UpdaterConfig, method)


def _piece_of(flat: Array, place: Placement, part: Part) -> Array:
    return flat[place.params][part.piece.start : part.piece.stop]


def _defining(
    run: Run, method: str
) -> Iterator[tuple[Placement, Part, UpdaterConfig, RuleState, Clock]]:
    """The parameters whose rule overrides `method`, each as it stood at the last update."""
    iteration, wide = max(run.iteration.item() - 1, 0), widened(run.buffers.dtype)
    for name, place in run.layout.items():
        part, history = run.buffers.parts[name], run.clocks.history(name)
        if place.frozen or not _overrides(place.updater, method) or not part.piece:
            continue
        rate = run.rates.of(name, iteration, run.epoch)
        rule = at_rate(place.updater, rate, partial(evaluate, iteration=iteration, epoch=run.epoch))
        slots = {slot: np.asarray(values, wide) for slot, values in part.slots.items()}
        scalars = {scalar: values[0] for scalar, values in history.scalars.items()}
        yield place, part, rule, RuleState(slots | scalars), Clock(history.counts[0], iteration)
