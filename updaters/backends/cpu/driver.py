"""The compiled step: measure the gradients, decide, apply. Every thread runs the same function.

Sums are kept per span and added in table order, so no result depends on who took which task.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from updaters.arrays import Array
from updaters.backends.cpu.codegen import LOOKAHEAD
from updaters.backends.cpu.compiler import compiled
from updaters.backends.cpu.intrinsics import (
    call_body,
    call_prelude,
    call_sum_of_squares,
    call_yield,
    clear,
    fetch_add,
    peek,
)
from updaters.step.maths import GRADIENT

# One row per parameter.
TARGET = np.dtype(
    [
        ("prelude", "i8"),  # addresses of machine code; 0 where there is none to run
        ("body", "i8"),
        ("sum_of_squares", "i8"),  # 0 for a frozen parameter
        ("recipe", "i8"),  # its row of `inputs`
        ("first_clock", "i8"),
        ("end_clock", "i8"),
        ("scope", "i8"),  # the norm that it shares with others, or -1
        ("max_norm", "f8"),  # NaN to scale that norm to 1
        ("sign", "f8"),
        ("divide_by_batch", "i8"),
        ("seed", "i8"),
        ("gradient_itemsize", "i8"),
        ("squares", "f8"),  # written by each step: its raw gradient's sum of squares
        ("scale", "f8"),  # written by each step: the factor on its gradient
    ]
)

_INTEGERS, _FLOATS = types.int64[::1], types.float64[::1]
_INTEGER_TABLE, _FLOAT_TABLE = types.int64[:, ::1], types.float64[:, ::1]
# Those of `step`.
ARGUMENTS = types.Tuple(
    [
        _INTEGERS, types.int64, types.float64, types.float64, _FLOATS, _INTEGERS,
        _INTEGER_TABLE, _INTEGERS, _FLOATS, numba.from_dtype(TARGET)[::1], _INTEGER_TABLE,
        _FLOATS, _FLOAT_TABLE, _FLOAT_TABLE, _INTEGERS, _FLOAT_TABLE, _INTEGERS, types.int64,
    ]
)  # fmt: skip

# What a call does.
MEASURE, APPLY, REFUSE_NONFINITE, ZERO_GRADIENTS = 1, 2, 4, 8
# The counters through which threads share a call, each on a cache line of its own.
_TO_MEASURE, _MEASURED, _DECIDERS, _VERDICT, _TO_APPLY, _APPLIED, _NORM = range(0, 56, 8)
SYNC_SIZE = 56
_GO, _STOP = 1, 2
_ROWS_AHEAD = 3
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_ZERO_NORM = 1e-5  # what DL4J divides by when a norm is exactly 0


@compiled
def _row(table: Array, index: int) -> int:
    return int(np.int64(table.ctypes.data)) + index * table.strides[0]


@compiled
def _await(sync: Array, counter: int, least: int, yield_address: int) -> Any:
    spins = 0
    while peek(sync, counter) < least:
        spins += 1
        if spins > 2000:  # whoever we wait for may need this core
            call_yield(yield_address, ())
    return peek(sync, counter)


@compiled
def _scale(targets: Array, streams: Array, norms: Array, divided: float, undivided: float) -> float:
    """Set each gradient's factor, and return the norm of them all before clipping."""
    total = 0.0
    norms[:] = 0.0
    for index in range(len(targets)):
        target = targets[index]
        if target["sum_of_squares"] and streams[index, GRADIENT]:
            target["scale"] = divided if target["divide_by_batch"] else undivided
            squares = target["squares"] * target["scale"] ** 2
            total += squares
            if target["scope"] >= 0:
                norms[target["scope"]] += squares
    for target in targets:
        if target["scope"] >= 0:
            norm = math.sqrt(norms[target["scope"]])
            if math.isnan(target["max_norm"]):
                target["scale"] /= norm if norm != 0 else _ZERO_NORM
                if target["gradient_itemsize"] < 8:  # the factor must fit a float32 too
                    target["scale"] = min(target["scale"], _LARGEST_FLOAT32)
            elif norm > target["max_norm"]:
                target["scale"] *= target["max_norm"] / norm
        target["scale"] *= target["sign"]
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
    targets: Array,
    streams: Array,
    rates: Array,
    rate_of: Array,
    inputs: Array,
    coefficients: Array,
    counts: Array,
    scalars: Array,
    iteration: Array,
) -> None:
    """Count the step for each parameter that has a gradient, and compute its coefficients."""
    for index in range(len(targets)):
        target = targets[index]
        if not (target["sum_of_squares"] and streams[index, GRADIENT]):
            continue
        for clock in range(target["first_clock"], target["end_clock"]):
            counts[clock] += 1
            if target["prelude"]:
                rows = (
                    _row(inputs, target["recipe"]),
                    _row(scalars, clock),
                    _row(coefficients, clock),
                )
                now = (counts[clock], iteration[0], rates[rate_of[index]], target["scale"])
                call_prelude(target["prelude"], rows + now)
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
            rows = (_row(streams, index), _row(coefficients, clock))
            # Short spans are a sparse step's rows, which no CPU can foresee.
            later = spans[min(span + _ROWS_AHEAD, len(spans) - 1)]
            ahead = later[2] if length < 2 * LOOKAHEAD and later[0] == index else start + LOOKAHEAD
            where = (start, gradient_start, length, (target["seed"] << 32) + counts[clock], ahead)
            call_body(target["body"], rows + where)
        elif target["sum_of_squares"]:
            continue  # a rule of whole tensors has yet to read this gradient
        if zero:
            itemsize = target["gradient_itemsize"]
            clear(gradient + gradient_start * itemsize, length * itemsize)


@compiled
def step(
    sync: Array, flags: int, divided: float, undivided: float, rates: Array, rate_of: Array,
    spans: Array, tasks: Array, partials: Array, targets: Array, streams: Array, norms: Array,
    inputs: Array, coefficients: Array, counts: Array, scalars: Array, iteration: Array,
    yield_address: int,
) -> float:  # fmt: skip
    """Returns the gradients' norm. All counters advance in here, so Ctrl-C cannot split a step."""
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
            for target in targets:
                target["squares"] = 0.0
            for span in range(len(spans)):
                targets[spans[span, 0]]["squares"] += partials[span]
        norm = _scale(targets, streams, norms, divided, undivided)
        sync[_NORM] = np.float64(norm).view(np.int64)
        go = flags & APPLY != 0 and (math.isfinite(norm) or flags & REFUSE_NONFINITE == 0)
        if go:
            _advance_clocks(
                targets, streams, rates, rate_of, inputs, coefficients, counts, scalars, iteration
            )
        fetch_add(sync, _VERDICT, _GO if go else _STOP)

    if _await(sync, _VERDICT, _GO, yield_address) == _GO:
        zero = flags & ZERO_GRADIENTS != 0
        task = fetch_add(sync, _TO_APPLY, 1)
        while task < task_count:
            first, end = tasks[task], tasks[task + 1]
            _apply(spans[first:end], targets, streams, coefficients, counts, zero)
            fetch_add(sync, _APPLIED, 1)
            task = fetch_add(sync, _TO_APPLY, 1)
        _await(sync, _APPLIED, task_count, yield_address)
    return float(np.int64(sync[_NORM]).view(np.float64))


# `step` without numba's look-up of its types, which is a sixth of a small model's step. Nothing
# checks the arguments' dtypes here, so they must be exactly ARGUMENTS.
call_step: Callable[..., float] = step.compile(ARGUMENTS.types)  # type: ignore[attr-defined]


@compiled
def add_rows(totals: Array, rows: Array, order: Array, is_first: Array) -> None:
    """Take `rows` in the given order, starting a new total wherever `is_first` says."""
    place = -1
    for position in range(len(order)):
        place += is_first[position]
        total, row = totals[place], rows[order[position]]
        if is_first[position]:
            for column in range(len(row)):
                total[column] = row[column]
        else:
            for column in range(len(row)):
                total[column] += row[column]
