"""One call of `update`, by name: accumulate or step, and deal with a refusal."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from updaters.backends.jax.device import TRACED
from updaters.backends.jax.parameter import Parameter as Arrays
from updaters.backends.jax.step import Given, measured, step
from updaters.config.traced import traced_in, with_arrays
from updaters.errors import ConfigError, UpdatersError
from updaters.interop.optax.model import Model
from updaters.interop.optax.state import (
    UpdatersState,
    advanced,
    number,
    put_slot,
    slot_of,
    window_of,
)
from updaters.interop.optax.timing import Timing
from updaters.state.parameter import Parameter
from updaters.step.judge import refusal
from updaters.step.plan import AVERAGE, FIRST_SLOT, GRADIENT, MASTER, WEIGHTS
from updaters.step.rounding import seed_of
from updaters.step.spikes import is_spike
from updaters.training.hyperparameters import Hyperparameters

_STREAMS = {MASTER: "master", AVERAGE: "average"}


class Verdict(NamedTuple):
    """The checks on one call of `update`, which decide whether it goes ahead."""

    passed: Any
    """Whether the gradients passed the checks, such as that for NaN."""
    squares: Any
    """Each gradient's sum of squares."""
    usable: Any
    """Whether the traced numbers and the schedules' values were in range."""


class Update:
    """One call of `update` on a state by name, which accumulates the gradients or steps.

    `weights` is None if the caller gave none. `admits` says whether a verdict lets the call go ahead.
    """

    def __init__(
        self, model: Model, weights: dict[str, Any] | None, admits: Callable[[Verdict], Any]
    ) -> None:
        self._model, self._weights, self._admits = model, weights, admits
        self._plan = model.plan(writes_update=weights is None)

    def __call__(
        self,
        gradients: dict[str, Any],
        state: UpdatersState,
        examples: Any,
        unscale: Any,
        flush: Any,
    ) -> tuple[dict[str, Any], UpdatersState, Verdict]:
        """The trained parameters' updates by name, the new state and the verdict."""
        given = [gradients[parameter.name] for parameter in self._model.trained]
        if self._model.config.accumulate == 1:
            return self._step(given, state, unscale / examples, unscale)
        state, taken = self._added(given, state, examples, unscale)

        def from_sums() -> Any:
            sums = [state.accumulator[parameter.name] for parameter in self._model.trained]
            scales = (1 / number(state.window[x]) for x in ("examples", "gradients"))
            updates, new, verdict = self._step(sums, state, *scales)
            cleared = jax.tree.map(jnp.zeros_like, state.accumulator)
            new = new._replace(accumulator=cleared, window=new.window | window_of(0, 0, 0))
            squares = jnp.where(taken.passed, verdict.squares, taken.squares)
            return updates, new, Verdict(taken.passed & verdict.passed, squares, verdict.usable)

        def waiting() -> Any:
            updates = {
                x.name: jnp.zeros_like(state.accumulator[x.name], TRACED.dtype(x.dtype))
                for x in self._model.trained
            }
            return updates, state, taken

        calls = state.window["calls"]
        is_due = (calls >= self._model.config.accumulate) | (flush & (calls > 0))
        result: tuple[dict[str, Any], UpdatersState, Verdict] = jax.lax.cond(
            is_due, from_sums, waiting
        )
        return result

    def _added(
        self, gradients: list[Any], state: UpdatersState, examples: Any, unscale: Any
    ) -> tuple[UpdatersState, Verdict]:
        squares, _, _, passed, _ = measured(self._plan, gradients, unscale, unscale)
        verdict = Verdict(passed & (examples > 0), squares, jnp.array(True))
        passed = self._admits(verdict)
        sums = {}
        for parameter, g in zip(self._model.trained, gradients, strict=True):
            old = state.accumulator[parameter.name]
            sums[parameter.name] = jnp.where(
                passed, old + g.astype(old.dtype) * unscale.astype(old.dtype), old
            )
        window = dict(state.window)
        for name, added in window_of(1, 1, examples).items():
            window[name] = jnp.where(passed, window[name] + added, window[name])
        return state._replace(accumulator=sums, window=window), verdict

    def _step(
        self, gradients: list[Any], state: UpdatersState, divided: Any, undivided: Any
    ) -> tuple[dict[str, Any], UpdatersState, Verdict]:
        trained, timing = self._model.trained, Timing(self._model.config, state, state.iteration)
        seeds = [state.own.get(x.name, {}).get("seed", seed_of(x.name) >> 32) for x in trained]
        given = Given(state.iteration, state.count == 0, [*map(timing.row, trained)], seeds)
        measures, usable = measured(self._plan, gradients, divided, undivided), timing.are_usable()
        goes_ahead = self._admits(verdict := Verdict(measures.verdict, measures.squares, usable))
        if (guard := self._model.config.skip_spikes) is not None:
            norms, norm = state.window["norms"], number(measures.norm)
            skips = goes_ahead & is_spike(norm, norms, with_arrays(guard.deviations))
            norms = jnp.where(goes_ahead, jnp.append(norms[1:], norm), norms)
            state = state._replace(
                window=state.window | {"norms": norms}, skipped_steps=state.skipped_steps + skips
            )
            goes_ahead &= ~skips
        old = [self._parameter(x, g, state) for x, g in zip(trained, gradients, strict=True)]
        results = step(self._plan, old, measures._replace(verdict=goes_ahead), given)

        new = jax.tree.map(lambda x: x, state)  # with dicts of its own
        for parameter, (arrays, _, scalars, _) in zip(trained, results, strict=True):
            for stream in arrays.keys() & _STREAMS:
                getattr(new, _STREAMS[stream])[parameter.name] = arrays[stream]
            for stream, slot in enumerate(parameter.slots, FIRST_SLOT):
                if stream in arrays:
                    put_slot(new, parameter, slot, arrays[stream])
            for name, *values in zip(parameter.updater.scalars(), *scalars, strict=True):
                new.aside[parameter.name][name] = (
                    values[0] if len(values) == 1 else jnp.stack(values)
                )
        new = new._replace(
            iteration=advanced(state.iteration, goes_ahead), count=advanced(state.count, goes_ahead)
        )
        updates = {
            x.name: result.arrays[GRADIENT] for x, result in zip(trained, results, strict=True)
        }
        return updates, new, verdict

    def _parameter(self, parameter: Parameter, gradient: Any, state: UpdatersState) -> Arrays:
        name, own = parameter.name, state.own.get(parameter.name, {})
        arrays = {GRADIENT: gradient} | (
            {} if self._weights is None else {WEIGHTS: self._weights[name]}
        )
        for stream, kind in _STREAMS.items():
            if name in (getattr(state, kind) or ()):
                arrays[stream] = getattr(state, kind)[name]
        for stream, slot in enumerate(parameter.slots, FIRST_SLOT):
            arrays[stream] = slot_of(state, parameter, slot)
        counts = [*(state.count - own["behind"])] if "behind" in own else [state.count]
        columns = [state.aside[name][scalar] for scalar in parameter.updater.scalars()]
        scalars = [[x[clock] if x.ndim else x for x in columns] for clock in range(len(counts))]
        return Arrays(arrays, counts, scalars, own.get("row_clocks"))


def error_of(model: Model, verdict: Verdict, iteration: int, epoch: int) -> UpdatersError:
    """The error for a call that was refused, from its verdict as concrete values."""
    if verdict.usable:
        return refusal(model.plan().targets, np.asarray(verdict.squares))
    if traced_in(model.config):
        return ConfigError("a traced number, or a schedule's value, is outside its field's range.")
    try:
        Hyperparameters(model.layout).resolve().numbers.at(iteration, epoch)
    except ConfigError as error:
        return error
    return ConfigError("a schedule's value is not finite in float32. Change its fields.")
