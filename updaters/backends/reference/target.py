"""Steps one parameter: load its streams, run `maths.step`, and store what comes back."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from updaters.arrays import FLOAT32, Array, Geometry, is_bfloat16
from updaters.backends.reference.computed import Computed, narrowed
from updaters.config.slots import slots_of
from updaters.config.updater import Clock, RuleState, TensorRule, UpdaterConfig
from updaters.step import maths, rounding
from updaters.step.plan import FIRST_SLOT, GRADIENT, WEIGHTS, DeviceArray, Plan, Target, Values
from updaters.step.protocols import Device


def step_target(
    plan: Plan,
    device: Device,
    index: int,
    gradient: DeviceArray,
    rows: Array | None,
    values: Values,
    norm: float,
    before_storing: Callable[[], None] = lambda: None,
) -> None:
    """The counters already count this step. `gradient` is flat; a sparse one is row after row."""
    target, counters, xp = plan.targets[index], plan.counters, device.namespace
    recipe = plan.recipe(target, values.settings[target.cohort])
    rule, arrays = recipe.settings.updater, [*target.arrays()]
    if values.weights is not None:
        arrays[WEIGHTS] = values.weights[index]
    whole = isinstance(rule, TensorRule)
    if whole and not target.piece and target.gather is None:
        return
    operand = partial(Computed, device=device, work_dtype=recipe.work_dtype, varies=True)
    number = operand(None).number

    for clock, picked, positions in _selections(target, rows):
        at = ... if positions is None else device.from_host(positions - target.piece.start)
        streams = {stream: (x, at) for stream, x in enumerate(arrays) if x is not None}
        streams[GRADIENT] = gradient, ... if picked is None else device.from_host(picked)
        work = device.dtype(recipe.work_dtype)
        # Slots are copied, since a rule may assign one to another. The rest is only read.
        loaded = {
            stream: operand(xp.astype(array[where], work, copy=stream >= FIRST_SLOT))
            for stream, (array, where) in streams.items()
        }
        loaded.setdefault(WEIGHTS, loaded[GRADIENT])  # absent only if the rule does not read them
        t, scalars = counters.counts.item(clock), counters.scalars[clock, : len(rule.scalars())]
        now = maths.Moment(
            Clock(number(t), number(counters.iteration.item() - 1)),
            [number(value) for value in values.scheduled[target.cohort]],
            number(values.scale_of(target)),
            number(norm),
        )
        call = (partial(_update_on_host, target),) if whole else ()
        stores, new_scalars = maths.step(recipe, loaded, [*map(number, scalars)], now, *call)

        before_storing()
        scalars[:] = [scalar.value for scalar in new_scalars]
        for stream, value in reversed(stores.items()):  # a slot may be given w or g as it lies
            (array, where), dtype, result = (
                streams[stream],
                recipe.dtypes[stream],
                value.on_device(),
            )
            assert dtype is not None
            if stream >= FIRST_SLOT and is_bfloat16(dtype):
                seed, key_stream = rounding.seed_of(target.key or target.name) + t, stream
                if whole:  # stored runs of such rules go on with these keys
                    seed, key_stream = seed + (stream << 56), FIRST_SLOT
                first = target.piece.start if is_cut(target, recipe, stream) else 0
                dense = first + np.arange(array.shape[0])
                key = rounding.key_of(seed, key_stream)
                result = _with_noise(result, dense if positions is None else positions, key, device)
            array[where] = narrowed(result, dtype, device)


def is_cut(target: Target, recipe: Any, stream: int) -> bool:
    slots = slots_of(recipe.settings.updater, target.geometry)
    return slots[recipe.slots[stream - FIRST_SLOT]].geometry == target.geometry


def _selections(
    target: Target, rows: Array | None
) -> Iterator[tuple[int, Array | None, Array | None]]:
    """Each clock, with the gradient's values that follow it and their positions. None is all."""
    if rows is None and target.row_clocks is None:
        yield target.clocks.start, None, None
        return
    shape, axes = target.geometry
    strides = [
        math.prod(shape[x] for x in axes[axes.index(axis) + 1 :]) for axis in range(len(axes))
    ]
    if rows is None:
        positions = np.arange(target.piece.start, target.piece.stop)
    else:
        grid = np.ix_(rows, *map(np.arange, shape[1:]))
        positions = np.ravel(sum(x * stride for x, stride in zip(grid, strides, strict=True)))
    followed = np.zeros(len(positions), np.int64)
    if target.row_clocks is not None and len(positions):
        followed = target.row_clocks[positions // strides[0] % shape[0]]
    for number, clock in enumerate(target.clocks):
        picked = np.flatnonzero(followed == number)
        yield clock, picked, positions[picked]


def _with_noise(array: DeviceArray, positions: Array, key: int, device: Device) -> DeviceArray:
    """float32 values that bfloat16 holds exactly, rounded as `step.rounding` describes."""
    xp = device.namespace
    noise = (positions.astype(np.uint32) * np.uint32(rounding.STRIDE) + np.uint32(key)) >> 16
    single = narrowed(array, FLOAT32, device)
    bits = (single.view(xp.int32) + device.from_host(noise.astype(np.int32))) & ~0xFFFF
    return xp.where(xp.isnan(single), single, bits.view(xp.float32))


def _update_on_host(
    target: Target,
    rule: UpdaterConfig,
    w: Computed,
    g: Computed,
    state: RuleState,
    clock: Clock,
) -> Computed | None:
    """A `TensorRule` gets shaped numpy arrays and Python numbers, whatever the device."""
    geometry, gather = target.geometry, target.gather
    shapes = {name: slot.geometry for name, slot in slots_of(rule, geometry).items()}

    def plain(x: Computed, shape: Geometry | None) -> Any:
        if shape is None:
            return float(x.value)
        flat = w.device.to_host(x.value)
        return shape.view(gather(flat) if gather and shape == geometry else flat)

    def operand(x: Any, shape: Geometry | None) -> Computed:
        if shape is None:
            return w.number(float(x))
        array = np.broadcast_to(np.asarray(x, np.result_type(x, w.work_dtype)), shape.shape)
        flat = shape.flatten(array)
        if gather and shape == geometry:
            flat = flat[target.piece.start : target.piece.stop]
        return Computed(w.device.from_host(flat), w.device, w.work_dtype, True)

    fields = {name: plain(x, None) for name, x in rule if isinstance(x, Computed)}
    own = RuleState({name: plain(x, shapes.get(name)) for name, x in vars(state).items()})
    weights = plain(w, geometry)
    weights.flags.writeable = False  # a rule returns its update
    update = rule.model_copy(update=fields).update(
        weights, plain(g, geometry), own, Clock(*(int(x.value) for x in clock))
    )
    for name, x in vars(own).items():
        setattr(state, name, operand(x, shapes.get(name)))
    return None if update is None else operand(update, geometry)


def flattened(gradient: DeviceArray, geometry: Geometry, device: Device) -> DeviceArray:
    """A view of a dense gradient, in the order of the target's arrays."""
    xp = device.namespace
    if gradient.ndim > 1:
        gradient = xp.permute_dims(gradient, geometry.axes)
    return xp.reshape(gradient.detach() if hasattr(gradient, "detach") else gradient, (-1,))
