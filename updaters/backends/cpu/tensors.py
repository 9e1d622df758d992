"""Steps the rules that need a whole tensor, in numpy."""

import ctypes
from collections.abc import Callable

import numpy as np

from updaters.arrays import (
    FLOAT32,
    Array,
    DType,
    Geometry,
    address,
    is_bfloat16,
)
from updaters.backends.cpu import compiler
from updaters.config.schedule import Schedule
from updaters.config.updater import Clock, RuleState
from updaters.step import maths
from updaters.step.expression import Expression, compile_trace
from updaters.step.maths import FIRST_SLOT, GRADIENT, MASTER, WEIGHTS, Recipe
from updaters.step.target import Target

_Body = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)


def array_at(start: int, geometry: Geometry, dtype: DType) -> Array:
    memory = (ctypes.c_char * (geometry.size * dtype.itemsize)).from_address(int(start))
    return geometry.view(np.frombuffer(memoryview(memory), dtype))


def step_tensor(
    target: Target,
    recipe: Recipe,
    streams: Array,
    scalars: Array,
    clock: Clock,
    rate: float,
    scale: float,
    value_of: Callable[[Schedule], float],
    key: int,
) -> None:
    rule = recipe.settings.updater
    slots = rule._slot_geometries(target.geometry)
    geometries = [target.geometry] * FIRST_SLOT + list(slots.values())
    stored = {
        stream: array_at(streams[stream], geometry, dtype)
        for stream, (geometry, dtype) in enumerate(zip(geometries, recipe.dtypes, strict=True))
        if dtype is not None
    }
    # The rule gets copies of its slots, since it may assign one to another.
    loaded = {
        stream: array.astype(recipe.work_dtype, copy=stream != GRADIENT)
        for stream, array in stored.items()
    }
    for stream in loaded.keys() & {WEIGHTS, MASTER}:
        loaded[stream].flags.writeable = False  # a rule returns its update
    slot_streams = {name: FIRST_SLOT + index for index, name in enumerate(slots)}
    state = RuleState(
        {name: loaded[stream] for name, stream in slot_streams.items()}
        | dict(zip(rule.scalars(), scalars.tolist(), strict=False))
    )
    with np.errstate(all="ignore"):  # as in the compiled loops
        for stream, value in maths.step(
            recipe, loaded, state, clock, rate, scale, value_of
        ).items():
            stored[stream][...] = value
        for name, stream in slot_streams.items():
            _store_slot(getattr(state, name), stored[stream], slots[name], key + (stream << 56))
    for index, name in enumerate(rule.scalars()):
        scalars[index] = getattr(state, name)


def _store_slot(value: Array, slot: Array, geometry: Geometry, key: int) -> None:
    """Store through a compiled loop, which flushes subnormals and rounds bfloat16 without bias."""
    source_dtype = FLOAT32 if is_bfloat16(slot.dtype) else slot.dtype
    source = geometry.flatten(np.broadcast_to(np.asarray(value, source_dtype), geometry.shape))
    copy = compile_trace({FIRST_SLOT: Expression("load", GRADIENT)}, {}).body
    code = compiler.body(copy, (source_dtype,) * FIRST_SLOT + (slot.dtype,), source_dtype)
    streams = np.array([address(source)] * FIRST_SLOT + [address(slot)], np.int64)
    _Body(code)(address(streams), 0, 0, 0, slot.size, key, 0)
