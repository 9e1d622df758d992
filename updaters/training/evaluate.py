"""Weights other than the training ones: averages, and rows that sparse steps left behind."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from updaters.arrays import Array, widened
from updaters.config.schedule import evaluate
from updaters.config.updater import Clock, RuleState, UpdaterConfig
from updaters.process import uninterrupted
from updaters.state.buffers import Part
from updaters.state.catalog import Parameter
from updaters.state.views import Views, views_like
from updaters.step.plan import cells_of, with_scheduled
from updaters.training.run import Run


def has_average(run: Run) -> bool:
    return run.catalog.config.ema is not None or any(map(trains_elsewhere, run.catalog.values()))


def trains_elsewhere(entry: Parameter) -> bool:
    """Whether its rule has weights of its own to evaluate at."""
    return not entry.frozen and _overrides(entry.updater, "evaluation_weight")


def evaluation_weights(run: Run, by_rule: bool = False) -> Views:
    """A copy of the parameters, with averages where there are any."""
    with run.turns.lock, uninterrupted():
        run.team.meet("evaluate")
        averages = run.team.together(lambda: _averages(run, by_rule))
        copy = views_like(run.buffers)
        for name, entry in run.catalog.items():
            copy[name] = run.params[name]
            if name in averages:
                part, view = run.buffers.parts[name], copy[name]
                flat = entry.geometry.flatten(view) if view.shape == entry.shape else view
                flat[part.piece.start - part.held_from :][: len(part.piece)] = averages[name]
        run.team.publish(run.catalog, copy)
        return copy


def _averages(run: Run, by_rule: bool) -> dict[str, Array]:
    """Over each piece. The moving average wins over a rule's own, unless those are asked for."""
    run.sync()
    if run.evaluating:
        return {}
    run.starter.follow()
    if run.catalog.config.ema is not None and not by_rule:
        parts = run.buffers.parts.items()
        return {name: x.per_weight["average"] for name, x in parts if "average" in x.per_weight}
    return {
        entry.name: rule.evaluation_weight(np.asarray(part.precise_weights), state)
        for entry, part, rule, state, _ in _defining(run, "evaluation_weight")
    }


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


def swap_in(run: Run, by_rule: bool = False) -> None:
    with run.turns.lock, uninterrupted():
        run.team.meet("evaluate")
        averages = run.team.together(lambda: _averages(run, by_rule))
        parts = run.buffers.parts
        # A borrowed base that does not train could be too large to copy.
        names = [x for x in parts if run.buffers.gathered is not None or not run.catalog[x].idle]
        run.training_weights = {name: parts[name].held.copy() for name in names}
        for name, average in averages.items():
            parts[name].weights[:] = average
        run.team.publish(run.catalog, run.params)
        run.weights_changed()


def swap_out(run: Run) -> None:
    with run.turns.lock, uninterrupted():
        if run.training_weights is not None:
            run.sync()
            for name, weights in run.training_weights.items():
                run.buffers.parts[name].held[:] = weights
            run.training_weights = None
            run.weights_changed()


def catch_up(run: Run) -> None:
    run.change("catch up", lambda: _catch_up(run))


def _catch_up(run: Run) -> None:
    run.team.meet("catch up")
    run.sync()
    for _, part, rule, state, clock in _defining(run, "caught_up_weight"):
        if clock.t:  # one that has never had a gradient is left wholly alone
            weights = rule.caught_up_weight(np.asarray(part.precise_weights), state, clock)
            part.weights[:] = weights
            if "master" in part.per_weight:
                part.per_weight["master"][:] = weights
    run.team.publish(run.catalog, run.params)
    run.weights_changed()


def _overrides(rule: UpdaterConfig, method: str) -> bool:
    return getattr(type(rule), method) is not getattr(UpdaterConfig, method)


def _defining(
    run: Run, method: str
) -> Iterator[tuple[Parameter, Part, UpdaterConfig, RuleState, Clock]]:
    """The parameters whose rule overrides `method`, each as it stood at the last update."""
    iteration = max(run.iteration.item() - 1, 0)
    for name, entry in run.catalog.items():
        part, history = run.buffers.parts[name], run.clocks.history(name)
        if entry.idle or not _overrides(entry.updater, method) or not part.piece:
            continue
        settings = run.tuning.settings_of(name)
        row = [run.tuning.rate_of(name, iteration, run.epoch)]
        row += [evaluate(cell.schedule, iteration, run.epoch) for cell in cells_of(settings)]
        slots = {
            slot: np.asarray(run.buffers.values_of(name, slot), widened(part.held.dtype))
            for slot in part.slots
        }
        scalars = {scalar: values[0] for scalar, values in history.scalars.items()}
        rule, clock = with_scheduled(settings, row).updater, Clock(history.counts[0], iteration)
        yield entry, part, rule, RuleState(slots | scalars), clock
