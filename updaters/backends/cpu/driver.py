"""The compiled step: measure the gradients, decide, apply. Every thread runs the same function.

Sums are kept per span and added in table order, so no result depends on who took which task.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from updaters.arrays import Array, address
from updaters.backends.cpu.caching import compiled
from updaters.backends.cpu.codegen import LOOKAHEAD
from updaters.backends.cpu.intrinsics import (
    call_body,
    call_prelude,
    call_sum_of_squares,
    call_task,
    call_yield,
    clear,
    fetch_add,
    peek,
    pointer_to,
)
from updaters.backends.cpu.spans import EVERY_CLOCK
from updaters.step.judge import goes_ahead
from updaters.step.plan import GRADIENT
from updaters.step.spikes import is_spike, note, spike_limit

# One row per parameter.
TARGET = np.dtype(
    [
        ("prelude", "i8"),  # addresses of machine code; 0 where there is none to run
        ("body", "i8"),
        ("sum_of_squares", "i8"),  # 0 for a frozen parameter
        ("recipe", "i8"),  # its row of `inputs`
        ("cohort", "i8"),  # its row of `scheduled`
        ("first_clock", "i8"),
        ("end_clock", "i8"),
        ("scope", "i8"),  # its place in `norms`
        ("divide_by_batch", "i8"),
        ("seed", "i8"),
        ("gradient_itemsize", "i8"),
    ]
)

# Those of `step`.
ARGUMENTS = types.Tuple(
    [
        types.int64,
        types.int64[::1],
        *[types.float64] * 3,
        types.float64[:, ::1],
        types.int64[:, ::1],
    ]
)

# What a call does.
MEASURE, APPLY, CHECK, ZERO_GRADIENTS, HELPER, CALL, GIVEN_NORMS = 1, 2, 4, 8, 16, 32, 64
# The counters through which threads share a call, each on a cache line of its own.
_BEGUN, _TO_MEASURE, _MEASURED, _DECIDERS, _VERDICT, _TO_APPLY, _APPLIED, _NORM = range(0, 64, 8)
SYNC_SIZE = 64
_GO, _STOP = 1, 2
_ROWS_AHEAD = 3
_SPINS = 2000  # before a waiting thread offers its core to the one that it waits for

for shared in (goes_ahead, spike_limit, is_spike, note):
    register_jitable(shared)


def index_of(*arrays: Array) -> Array:
    """Their addresses and shapes. Handing each over as an argument would double a small step."""
    return np.array([(address(x), *x.shape, 0)[:3] for x in arrays], np.int64)


@compiled
def list_at(row: Array, dtype: Any) -> Any:
    return numba.carray(pointer_to(row[0]), (row[1],), dtype)


@compiled
def table_at(row: Array, dtype: Any) -> Any:
    return numba.carray(pointer_to(row[0]), (row[1], row[2]), dtype)


@compiled
def row_of(table: Array, index: int) -> int:
    return int(np.int64(table.ctypes.data)) + index * table.strides[0]


@compiled
def _await(sync: Array, counter: int, least: int, yield_address: int, patience: int = -1) -> Any:
    spins = 0
    while peek(sync, counter) < least and spins != patience:
        spins += 1
        if spins > _SPINS:
            call_yield(yield_address, ())
    return peek(sync, counter)


@compiled
def _norms(targets: Array, squares: Array, norms: Array, divided: float, undivided: float) -> float:
    """Put each scope's squared norm into `norms`, and return the norm of them all."""
    total = 0.0
    norms[:] = 0.0
    for index in range(len(targets)):
        scaled = squares[index] * (divided if targets[index]["divide_by_batch"] else undivided) ** 2
        total += scaled
        norms[targets[index]["scope"]] += scaled
    return math.sqrt(total)


@compiled
def _measure(spans: Array, partials: Array, targets: Array, streams: Array) -> None:
    for span in range(len(spans)):
        index, _, _, gradient_start, length = spans[span]
        code, gradient = targets[index]["sum_of_squares"], streams[index, GRADIENT]
        live = code != 0 and gradient != 0
        partials[span] = (
            call_sum_of_squares(code, (gradient, gradient_start, length)) if live else 0.0
        )


@compiled
def _advance_clocks(
    targets: Array, streams: Array, divided: float, undivided: float, norms: Array, scheduled: Array,
    inputs: Array, coefficients: Array, counts: Array, scalars: Array, iteration: Array,
) -> None:  # fmt: skip
    """Count the step for each parameter that has a gradient, and compute its coefficients."""
    for index in range(len(targets)):
        target = targets[index]
        if not (target["sum_of_squares"] and streams[index, GRADIENT]):
            continue
        scale = divided if target["divide_by_batch"] else undivided
        for clock in range(target["first_clock"], target["end_clock"]):
            counts[clock] += 1
            if target["prelude"]:
                rows = (
                    row_of(inputs, target["recipe"]),
                    row_of(scheduled, target["cohort"]),
                    row_of(scalars, clock),
                    row_of(coefficients, clock),
                    0,
                )
                now = (counts[clock], iteration[0], scale, math.sqrt(norms[target["scope"]]))
                call_prelude(target["prelude"], rows + now + (clock - target["first_clock"],))
    iteration[0] += 1


@compiled
def _apply(
    spans: Array, targets: Array, streams: Array, coefficients: Array, counts: Array, zero: bool
) -> None:
    for span in range(len(spans)):
        index, clock, start, gradient_start, length = spans[span]
        target, gradient = targets[index], streams[index, GRADIENT]
        if not gradient:
            continue
        if target["body"]:
            # Short spans are a sparse step's rows, which no CPU can foresee.
            later = spans[min(span + _ROWS_AHEAD, len(spans) - 1)]
            ahead = later[2] if length < 2 * LOOKAHEAD and later[0] == index else start + LOOKAHEAD
            first, end = (
                (clock, clock + 1)
                if clock != EVERY_CLOCK
                else (target["first_clock"], target["end_clock"])
            )
            for clock in range(first, end):
                rows = (row_of(streams, index), row_of(coefficients, clock))
                where = (start, gradient_start, length, target["seed"] + counts[clock], ahead)
                call_body(target["body"], rows + where)
        elif target["sum_of_squares"]:
            continue  # a rule that is not elementwise has yet to read this gradient
        if zero:
            itemsize = target["gradient_itemsize"]
            clear(gradient + gradient_start * itemsize, length * itemsize)


@compiled
def _call_for_each_task(
    sync: Array, function: int, data: int, count: int, yield_address: int
) -> None:
    task = fetch_add(sync, _TO_APPLY, 1)
    while task < count:
        call_task(function, (data, task))
        fetch_add(sync, _APPLIED, 1)
        task = fetch_add(sync, _TO_APPLY, 1)
    _await(sync, _APPLIED, count, yield_address)


@compiled
def step(
    flags: int, sync: Array, divided: float, undivided: float, largest: float, scheduled: Array,
    index: Array,
) -> tuple[float, bool]:  # fmt: skip
    """Returns the gradients' norm, and whether the step was applied.

    All counters advance in here, and no helper begins before the caller. So Python, where signal
    handlers run, never sees half a step. With CALL, the threads only share out another function's
    tasks.
    """
    if flags & CALL:
        _call_for_each_task(sync, index[0, 0], index[0, 1], index[0, 2], index[1, 0])
        return 0.0, True
    spans, tasks = table_at(index[0], np.int64), list_at(index[1], np.int64)
    partials = list_at(index[2], np.float64)
    targets, streams = list_at(index[3], TARGET), table_at(index[4], np.int64)
    squares, norms = list_at(index[5], np.float64), list_at(index[6], np.float64)
    inputs, coefficients = table_at(index[7], np.float64), table_at(index[8], np.float64)
    counts, scalars = list_at(index[9], np.int64), table_at(index[10], np.float64)
    iteration, yield_address = list_at(index[11], np.int64), index[14, 0]
    window, deviations = list_at(index[12], np.float64), list_at(index[13], np.float64)

    if not flags & HELPER:
        fetch_add(sync, _BEGUN, 1)
    elif not _await(sync, _BEGUN, 1, yield_address, 2 * _SPINS):
        return 0.0, False
    task_count = len(tasks) - 1
    if flags & MEASURE:
        task = fetch_add(sync, _TO_MEASURE, 1)
        while task < task_count:
            first, end = tasks[task], tasks[task + 1]
            _measure(spans[first:end], partials[first:end], targets, streams)
            fetch_add(sync, _MEASURED, 1)
            task = fetch_add(sync, _TO_MEASURE, 1)
        _await(sync, _MEASURED, task_count, yield_address)

    if fetch_add(sync, _DECIDERS, 1) == 0:
        if flags & MEASURE:
            squares[:] = 0.0
            for span in range(len(spans)):
                squares[spans[span, 0]] += partials[span]
        norm = 0.0 if flags & GIVEN_NORMS else _norms(targets, squares, norms, divided, undivided)
        sync[_NORM] = np.float64(norm).view(np.int64)
        go = flags & APPLY != 0 and (
            flags & CHECK == 0 or goes_ahead(norm, max(divided, undivided), largest)
        )
        if len(window) and flags & APPLY and flags & CHECK:
            go = go and not is_spike(norm, window, deviations[0])
            note(norm, window)
        if go:
            _advance_clocks(
                targets, streams, divided, undivided, norms, scheduled,
                inputs, coefficients, counts, scalars, iteration,
            )  # fmt: skip
        fetch_add(sync, _VERDICT, _GO if go else _STOP)

    applied = _await(sync, _VERDICT, _GO, yield_address) == _GO
    if applied:
        zero = flags & ZERO_GRADIENTS != 0
        task = fetch_add(sync, _TO_APPLY, 1)
        while task < task_count:
            first, end = tasks[task], tasks[task + 1]
            _apply(spans[first:end], targets, streams, coefficients, counts, zero)
            fetch_add(sync, _APPLIED, 1)
            task = fetch_add(sync, _TO_APPLY, 1)
        _await(sync, _APPLIED, task_count, yield_address)
    return float(np.int64(sync[_NORM]).view(np.float64)), applied


# `step` without numba's look-up of its types, which is a sixth of a small model's step. Nothing
# checks the arguments' dtypes here, so they must be exactly ARGUMENTS.
call_step: Callable[..., tuple[float, bool]] = step.compile(ARGUMENTS.types)  # type: ignore[attr-defined]
