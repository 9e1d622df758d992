"""Weights other than the training ones: averages, and rows that sparse steps left behind."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from updaters.arrays import Array, widened
from updaters.config.schedule import evaluate
from updaters.config.updater import Clock, RuleState, UpdaterConfig
from updaters.process import uninterrupted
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
    with run.turns.lock, uninterrupted():
        if run.evaluating:
            return run.params.flat.copy()
        run.team.meet("evaluate")
        flat = run.team.together(lambda: _averaged(run))
        run.team.publish(run.catalog, flat)
        return flat


def _averaged(run: Run) -> Array:
    flat = run.params.flat.copy()
    run.sync()
    run.starter.follow()
    if run.catalog.config.ema is not None:
        for name, part in run.buffers.parts.items():
            if "average" in part.per_weight:
                _piece_of(flat, run.catalog[name], part)[:] = part.per_weight["average"]
    else:
        for entry, part, rule, state, _ in _defining(run, "evaluation_weight"):
            _piece_of(flat, entry, part)[:] = rule.evaluation_weight(part.precise_weights, state)
    return flat


@contextmanager
def swapped_in(run: Run) -> Iterator[None]:
    if run.evaluating:
        yield
        return
    try:
        swap_in(run)
        yield
    finally:
        try:
            swap_out(run)
        finally:  # Ctrl-C may have come before that could hold it back
            swap_out(run)


def swap_in(run: Run) -> None:
    with run.turns.lock:
        weights = evaluation_weights(run)
        with uninterrupted():
            run.training_weights = run.params.flat.copy()
            run.params.flat[:] = weights
            run.weights_changed()


def swap_out(run: Run) -> None:
    with run.turns.lock, uninterrupted():
        if run.training_weights is not None:
            run.params.flat[:], run.training_weights = run.training_weights, None
            run.weights_changed()


def catch_up(run: Run) -> None:
    run.change("catch up", lambda: _catch_up(run))


def _catch_up(run: Run) -> None:
    run.team.meet("catch up")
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
        settings = run.tuning.settings_of(name)
        row = [run.tuning.rate_of(name, iteration, run.epoch)]
        row += [evaluate(schedule, iteration, run.epoch) for schedule in schedules_of(settings)]
        slots = {slot: np.asarray(values, wide) for slot, values in part.slots.items()}
        scalars = {scalar: values[0] for scalar, values in history.scalars.items()}
        rule, clock = with_scheduled(settings, row).updater, Clock(history.counts[0], iteration)
        yield entry, part, rule, RuleState(slots | scalars), clock
