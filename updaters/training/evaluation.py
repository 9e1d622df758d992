"""Weights other than the training ones: averages, and rows that sparse steps left behind."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from updaters.arrays import Array, widened
from updaters.config.schedule import evaluate
from updaters.config.updater import Clock, RuleState, UpdaterConfig
from updaters.state.buffers import Part
from updaters.state.catalog import Entry
from updaters.step.plan import schedules_of, with_scheduled
from updaters.training.run import Run


def has_average(run: Run) -> bool:
    return run.catalog.config.ema is not None or any(
        _overrides(entry.updater, "evaluation_weight") for entry in run.catalog.values()
    )


def evaluation_weights(run: Run) -> Array:
    """A copy of the flat parameters, with averages where there are any."""
    flat = run.params.flat.copy()
    if run.evaluating:
        return flat
    run.sync()
    run.starter.follow()
    if run.catalog.config.ema is not None:
        for name, part in run.buffers.parts.items():
            if "average" in part.per_weight:
                _piece_of(flat, run.catalog[name], part)[:] = part.per_weight["average"]
    else:
        for entry, part, rule, state, _ in _defining(run, "evaluation_weight"):
            _piece_of(flat, entry, part)[:] = rule.evaluation_weight(part.precise_weights, state)
    run.team.publish(run.catalog, flat)
    return flat


@contextmanager
def swapped_in(run: Run) -> Iterator[None]:
    training, nested = run.params.flat.copy(), run.evaluating
    try:
        run.params.flat[:] = evaluation_weights(run)
        run.evaluating = True
        run.weights_changed()
        yield
    finally:
        run.params.flat[:], run.evaluating = training, nested
        run.weights_changed()


def catch_up(run: Run) -> None:
    run.check_training("catch up")
    run.sync()
    for _, part, rule, state, clock in _defining(run, "caught_up_weight"):
        if clock.t:  # one that has never had a gradient is left wholly alone
            weights = rule.caught_up_weight(part.precise_weights, state, clock)
            part.weights[:] = weights
            if "master" in part.per_weight:
                part.per_weight["master"][:] = weights
    run.team.publish(run.catalog, run.params.flat)
    run.weights_changed()


def _overrides(rule: UpdaterConfig, method: str) -> bool:
    return getattr(type(rule), method) is not getattr(UpdaterConfig, method)


def _piece_of(flat: Array, entry: Entry, part: Part) -> Array:
    return flat[entry.params][part.piece.start : part.piece.stop]


def _defining(
    run: Run, method: str
) -> Iterator[tuple[Entry, Part, UpdaterConfig, RuleState, Clock]]:
    """The parameters whose rule overrides `method`, each as it stood at the last update."""
    iteration, wide = max(run.iteration.item() - 1, 0), widened(run.buffers.dtype)
    for name, entry in run.catalog.items():
        part, history = run.buffers.parts[name], run.clocks.history(name)
        if entry.frozen or not _overrides(entry.updater, method) or not part.piece:
            continue
        settings = run.tuning.settings[run.tuning.cohorts.of[entry.number]]
        row = [run.tuning.rate_of(name, iteration, run.epoch)]
        row += [evaluate(schedule, iteration, run.epoch) for schedule in schedules_of(settings)]
        slots = {slot: np.asarray(values, wide) for slot, values in part.slots.items()}
        scalars = {scalar: values[0] for scalar, values in history.scalars.items()}
        rule, clock = with_scheduled(settings, row).updater, Clock(history.counts[0], iteration)
        yield entry, part, rule, RuleState(slots | scalars), clock
