"""Steps one parameter: load its streams, run `maths.step`, and round what comes back."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp

from updaters.arrays import FLOAT32, Shape
from updaters.backends.jax import narrow
from updaters.backends.jax.device import TRACED, as_batch, through_host
from updaters.backends.reference import whole
from updaters.backends.reference.computed import AwaitsOthers, Call, Computed, narrowed
from updaters.config.matrix import takes_batches
from updaters.config.schedule import Schedule
from updaters.config.settings import Settings
from updaters.config.slots import CODES
from updaters.config.traced import substituted
from updaters.config.updater import FROM_WEIGHTS, Clock, RuleState, UpdaterConfig, gets_arrays
from updaters.errors import ConfigError
from updaters.step import maths
from updaters.step.axes import broadcast
from updaters.step.plan import AVERAGE, FIRST_SLOT, GRADIENT, MASTER, WEIGHTS, AnyArray, Recipe


class Parameter(NamedTuple):
    """All that a step changes of one parameter, and what it reads of it."""

    arrays: dict[int, Any]
    """By stream. A step gives the update in place of the gradient, and leaves the weights out."""
    counts: list[AnyArray]
    """The updates so far on each of its clocks."""
    scalars: list[list[AnyArray]]
    """The rule's scalars, on each clock."""
    row_clocks: AnyArray = None


class Now(NamedTuple):
    """The numbers that one parameter's step is given beside its own arrays."""

    verdict: AnyArray
    """Whether the step goes ahead. If not, nothing changes."""
    iteration: AnyArray
    is_first: AnyArray
    """Whether no parameter has had an update."""
    scheduled: Sequence[AnyArray]
    scale: AnyArray
    norm: AnyArray
    keys: list[dict[int, AnyArray]]
    """The keys of the rounding noise, on each clock and by stream."""


class Waiting(NamedTuple):
    """The parameter's part of a sum that it shares with others, which it cannot go on without."""

    part: AnyArray


def stepped(
    recipe: Recipe, shape: Shape, old: Parameter, now: Now, shared: Sequence[AnyArray]
) -> Parameter | Waiting:
    held = {
        stream: narrow.decoded(x, kind) if (kind := recipe.roundings[stream] or "") in CODES else x
        for stream, x in old.arrays.items()
    }
    arrays: dict[int, Any] = {}
    scalars = []
    for clock in range(len(old.counts)):
        frame = Call(
            shape, recipe.work_dtype, device=TRACED, is_deferred=True, is_traced=True, shared=shared
        )
        try:
            new, numbers = _on_clock(recipe, frame, held, old, now, clock)
        except AwaitsOthers as waiting:
            return Waiting(waiting.own)
        except ConfigError as error:
            raise ConfigError(f"{recipe.settings.updater.type}.update: {error}") from error
        scalars.append(numbers)
        for stream, x in new.items():
            if not clock:
                arrays[stream] = x
            elif x.shape[:1] == shape[:1]:
                follows = (old.row_clocks == clock).reshape(-1, *[1] * (x.ndim - 1))
                arrays[stream] = jnp.where(follows, x, arrays[stream])
    for stream, x in arrays.items():
        if (kind := recipe.roundings[stream] or "") in CODES:
            arrays[stream] = narrow.encoded(x, kind)
    return old._replace(arrays=arrays, scalars=scalars)


def _on_clock(
    recipe: Recipe, frame: Call, held: dict[int, Any], old: Parameter, now: Now, clock: int
) -> tuple[dict[int, Any], list[AnyArray]]:
    rule, count, verdict = recipe.settings.updater, old.counts[clock], now.verdict
    work, axes = TRACED.dtype(recipe.work_dtype), recipe.axes(frame.shape)
    values = {
        x: y.astype(work) for x, y in _started(recipe, held, count == 0, now.is_first).items()
    }
    call: maths.Update = partial(_holding, verdict)
    if takes_arrays := takes_batches(rule) or gets_arrays(rule):
        call = partial(whole.on_device, as_batch if takes_batches(rule) else through_host)
        values[GRADIENT] = jnp.where(verdict, values[GRADIENT], 0)  # it might warn of a NaN
    loaded = {stream: Computed(x, frame, True, axes[stream]) for stream, x in values.items()}
    w = loaded.setdefault(WEIGHTS, loaded[GRADIENT])  # absent only if the rule does not read them
    number, before = w.number, old.scalars[clock]
    moment = maths.Moment(
        Clock(number(count + 1), number(now.iteration)),
        [*map(number, now.scheduled)],
        number(now.scale),
        number(jnp.where(verdict, now.norm, 1)),
    )
    fields = {
        name: substituted(x, lambda traced: number(traced.array), but=Schedule)
        for name, x in vars(recipe.settings).items()
    }
    recipe = recipe._replace(settings=Settings(**fields))
    stores, scalars = maths.step(recipe, loaded, [*map(number, before)], moment, call)

    def stored(stream: int) -> AnyArray:
        new = stores[stream].on_device()
        dtype, kind = recipe.dtypes[stream], recipe.roundings[stream]
        assert dtype is not None
        if stream < FIRST_SLOT or takes_arrays:
            new = jnp.where(verdict, new, values[stream])
        if kind is not None:
            new = narrow.rounded(new, now.keys[clock][stream], kind)
        return new if kind in CODES else narrowed(new, dtype, TRACED)

    arrays = {stream: stored(stream) for stream in stores.keys() - {GRADIENT, WEIGHTS}}
    if recipe.writes_update:
        arrays[GRADIENT] = jnp.where(
            verdict, -stores[GRADIENT].on_device(), jnp.zeros_like(w.value)
        )
    elif held[WEIGHTS].dtype.itemsize == 2:
        arrays |= _narrow_update(held[WEIGHTS], stored(WEIGHTS), arrays.get(MASTER))
    else:
        new = stores[WEIGHTS]
        update = -new.difference[1] if new.difference and new.difference[0] is w else new - w
        update = jnp.where(verdict, update.on_device(), jnp.zeros_like(w.value))
        arrays[GRADIENT] = update.astype(held[WEIGHTS].dtype)
    pairs = zip(scalars, before, strict=True)
    return arrays, [jnp.where(verdict, new.value, x).astype(x.dtype) for new, x in pairs]


def _narrow_update(old: AnyArray, new: AnyArray, master: AnyArray) -> dict[int, AnyArray]:
    """The update in the weights' own 16 bits.

    Where a step is larger than the weight, no such number may lead exactly to the new weight.
    The master then follows the weight that does result.
    """
    start = old.astype(FLOAT32)
    update = narrowed(new.astype(FLOAT32) - start, old.dtype, TRACED)
    if master is None:
        return {GRADIENT: update}
    result = narrowed(start + update.astype(FLOAT32), old.dtype, TRACED)
    return {GRADIENT: update, MASTER: jnp.where(result == new, master, result.astype(master.dtype))}


def _started(
    recipe: Recipe, held: dict[int, Any], is_new: AnyArray, is_first: AnyArray
) -> dict[int, Any]:
    """The streams, with those that start at the weights set to them at the first update.

    That is not done earlier, as weights may be loaded after the state is made.
    """
    initial = recipe.settings.updater.slots()
    when = {AVERAGE: is_first} | {
        stream: is_new
        for stream, slot in enumerate(recipe.slots, FIRST_SLOT)
        if initial[slot] is FROM_WEIGHTS
    }
    return {
        stream: jnp.where(when[stream], narrowed(held[WEIGHTS], x.dtype, TRACED), x)
        if stream in when
        else x
        for stream, x in held.items()
    }


def _holding(
    verdict: AnyArray,
    rule: UpdaterConfig,
    w: Computed,
    g: Computed,
    state: RuleState,
    clock: Clock,
) -> Any:
    """Choose between a slot's new and old values as it is assigned, so that the update uses the choice.

    If the update and the choice both read the old values, XLA copies them, and takes twice as long.
    """
    old = dict(vars(state))

    class Holding(RuleState):
        """A state whose slots keep their old values if the step is skipped."""

        def __setattr__(self, name: str, value: Any) -> None:
            if getattr(self, name) is not value and old[name].varies:
                new = w.lift(value)
                chosen = jnp.where(verdict, new.on_device(), old[name].value)
                value = Computed(chosen, w.frame, True, broadcast(new.axes, old[name].axes))
            super().__setattr__(name, value)

    holding = Holding(old)
    update = rule.update(w, g, holding, clock)
    vars(state).update(vars(holding))
    return update
