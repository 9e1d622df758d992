"""The weights to evaluate with: averages, and rows that sparse steps have not brought up to date."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from updaters.arrays import Array, widened
from updaters.config.schedule import evaluate
from updaters.config.updater import Clock, RuleState, UpdaterConfig, overrides
from updaters.state.parameter import Parameter
from updaters.state.views import Views, views_like
from updaters.step.plan import cells_of, with_scheduled
from updaters.training.run import Run


def has_average(run: Run) -> bool:
    return run.layout.config.ema is not None or any(map(trains_elsewhere, run.layout.values()))


def trains_elsewhere(parameter: Parameter) -> bool:
    """Whether a parameter's rule evaluates at other weights than it trains at, as schedule-free does."""
    return not parameter.frozen and overrides(type(parameter.updater), "evaluation_weight")


def evaluation_weights(run: Run, by_rule: bool = False) -> Views:
    """A copy of the parameters, with averages where there are any."""
    with run.changing("evaluate"):
        averages = run.team.together(lambda: _averages(run, by_rule))
        copy = views_like(run.memory)
        for name, parameter in run.layout.items():
            copy[name] = run.params[name]
            if name in averages:
                view, held = copy[name], run.memory.held_part(name)
                flat = parameter.geometry.flatten(view) if held.is_whole else view
                held._replace(flat=flat).within(run.memory.pieces[name])[:] = averages[name]
        run.team.publish(run.layout, copy)
        return copy


def _averages(run: Run, by_rule: bool) -> dict[str, Array]:
    """The evaluation weights of this process's pieces, for the parameters that have any.

    The moving average wins over a rule's own, unless `by_rule`.
    """
    run.pull()
    if run.training_weights is not None:
        return {}
    run.starter.follow()
    if run.layout.config.ema is not None and not by_rule:
        return {name: x["average"].flat for name, x in run.memory.parts.items() if "average" in x}
    return {
        name: rule.evaluation_weight(weights, state)
        for name, weights, rule, state, _ in _defining(run, "evaluation_weight")
    }


@contextmanager
def swapped_in(run: Run) -> Iterator[None]:
    if run.training_weights is not None:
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
    with run.changing("evaluate"):
        averages, memory = run.team.together(lambda: _averages(run, by_rule)), run.memory
        # A framework's frozen weights, such as a LoRA base model, could be too large to copy.
        is_flat = memory.flat("params") is not None
        names = [name for name, x in run.layout.items() if is_flat or not x.idle]
        run.set_training_weights({name: memory.held[name].copy() for name in names})
        for name, average in averages.items():
            memory.weights(name)[:] = average
        run.team.publish(run.layout, run.params)
        run.push()


def swap_out(run: Run) -> None:
    with run.changing():
        if run.training_weights is not None:
            run.pull()
            for name, weights in run.training_weights.items():
                run.memory.held[name][:] = weights
            run.set_training_weights(None)
            run.push()


def catch_up(run: Run) -> None:
    with run.changing("catch up", exclusive=True):
        run.pull()
        for name, weights, rule, state, clock in _defining(run, "caught_up_weight"):
            if clock.t:  # one that has never had a gradient is left wholly alone
                run.memory.weights(name)[:] = weights = rule.caught_up_weight(weights, state, clock)
                if master := run.memory.parts[name].get("master"):
                    master.assign(weights)
        run.team.publish(run.layout, run.params)
        run.push()


def _defining(
    run: Run, method: str
) -> Iterator[tuple[str, Array, UpdaterConfig, RuleState, Clock]]:
    """Each parameter whose rule overrides `method`, with its weights, rule, state and clock.

    Scheduled fields have the values of the last update.
    """
    memory, progress = run.memory, run.progress
    iteration = max(progress.iteration.item() - 1, 0)
    for name, parameter in run.layout.items():
        is_stepped_here = not parameter.idle and memory.pieces[name]
        if not (is_stepped_here and overrides(type(parameter.updater), method)):
            continue
        settings, history = progress.hyperparameters.settings_of(name), progress.history(name)
        row = [progress.hyperparameters.rate_of(name, iteration, progress.epoch)]
        row += [evaluate(cell.schedule, iteration, progress.epoch) for cell in cells_of(settings)]
        wide = widened(parameter.dtype)
        slots = {slot: np.asarray(x.values(), wide) for slot, x in memory.slots(name).items()}
        state = RuleState(slots | {scalar: x[0] for scalar, x in history.scalars.items()})
        rule, clock = with_scheduled(settings, row).updater, Clock(history.counts[0], iteration)
        yield name, np.asarray(memory.precise_weights(name)), rule, state, clock
