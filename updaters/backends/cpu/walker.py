"""The compiled side of a pass: walks one part of a job, and calls its loop for the runs in it."""

import numba
import numpy as np

from updaters.arrays import Array
from updaters.backends.cpu.caching import c_function, compiled
from updaters.backends.cpu.driver import TARGET, list_at, row_of, table_at
from updaters.backends.cpu.intrinsics import TASK, call_prelude, call_runs, pointer_to
from updaters.step.plan import GRADIENT

# One row for each pass over each parameter.
JOB = np.dtype(
    [
        (name, "i8")
        for name in (
            "target", "prelude", "runs",
            "inputs",  # an address
            "first", "end",  # the range of its domain that this process steps
            "parts", "granule",
            "walk",  # where its lengths, and then each array's strides, lie in `walks`
            "axes", "streams", "arrays",  # how many it has
            "sums",  # where its rows begin in `sums`
            "coefficients",  # how many
            "width",  # of 8-bit rows
        )
    ]
)  # fmt: skip
# The columns of `sums`: the total's address, and if each part has its own, theirs and their size.
_TOTAL, _OWN, _SIZE, _IS_ADDED_TO = range(4)


@compiled
def _walk(
    job: Array, part: int, walks: Array, places: Array, rows: Array, coefficients: int, key: int
) -> None:
    axes, arrays, granule = job["axes"], job["arrays"], job["granule"]
    lengths = walks[job["walk"] : job["walk"] + axes]
    strides = walks[job["walk"] + axes :][: arrays * axes].reshape(arrays, axes)
    first, end, sparse = job["first"], job["end"], len(rows) > 0
    if sparse:
        end = end // lengths[0] * len(rows)
    low, count = first // granule, (end + granule - 1) // granule - first // granule
    # Rows that share a block of 8-bit state cannot go to different threads.
    parts = 1 if sparse and granule != job["end"] // lengths[0] else job["parts"]
    at = max(first, (low + count * part // parts) * granule)
    end = min(end, (low + count * (part + 1) // parts) * granule)
    run = lengths[axes - 1]
    while at < end:
        rest, left = at, 1
        for array in range(arrays):
            places[array, 1], places[array, 2] = 0, strides[array, axes - 2]
        for axis in range(axes - 1, 0, -1):
            rest, index = divmod(rest, lengths[axis])
            left = lengths[axis] - index if axis == axes - 2 else left
            for array in range(arrays):
                places[array, 1] += index * strides[array, axis]
        # The loop follows the rows itself, where each of its runs is one.
        by_loop = sparse and axes == 2
        for array in range(arrays):
            if not (sparse and GRADIENT < array < job["streams"]):
                places[array, 1] += rest * strides[array, 0]
            elif not by_loop:
                places[array, 1] += rows[rest] * strides[array, 0]
        left = lengths[0] - rest if axes == 2 else left
        length = min(run - at % run, end - at)
        runs = min(left, (end - at) // run) if length == run else 1
        listed = row_of(rows, int(rest)) if by_loop else 0
        call_runs(
            job["runs"], (row_of(places, 0), coefficients, listed, length, runs, job["width"], key)
        )
        at += runs * length


def _task(data: int, task: int) -> None:
    index = numba.carray(pointer_to(data), (13, 3), np.int64)
    tasks, parts = list_at(index[0], np.int64), table_at(index[1], np.int64)
    jobs, walks = list_at(index[2], JOB), list_at(index[3], np.int64)
    sums = table_at(index[4], np.int64)
    listed, scales = table_at(index[5], np.int64), list_at(index[6], np.float64)
    targets, streams = list_at(index[7], TARGET), table_at(index[8], np.int64)
    norms, counts = list_at(index[9], np.float64), list_at(index[10], np.int64)
    scalars, scheduled = table_at(index[11], np.float64), table_at(index[12], np.float64)
    for number, part in parts[tasks[task] : tasks[task + 1]]:
        job = jobs[number]
        target, bases = targets[job["target"]], streams[job["target"]]
        if not bases[GRADIENT] or listed[job["target"], 1] < 0:
            continue
        places, totals = np.zeros((job["arrays"], 3), np.int64), np.zeros(job["arrays"])
        places[: job["streams"], 0] = bases[: job["streams"]]
        places[GRADIENT, 0] -= listed[job["target"], 2]
        for array in range(job["streams"], job["arrays"]):
            row = sums[job["sums"] + array - job["streams"]]
            places[array, 0] = row[_OWN] + part * row[_SIZE] * 8 if row[_OWN] else row[_TOTAL]
            if not row[_IS_ADDED_TO]:
                totals[array] = numba.carray(pointer_to(row[_TOTAL]), (1,), np.float64)[0]
        clock, coefficients = target["first_clock"], np.empty(job["coefficients"])
        addresses = (
            job["inputs"], row_of(scheduled, target["cohort"]), row_of(scalars, clock),
            row_of(coefficients, 0), row_of(totals, 0),
        )  # fmt: skip
        scale = scales[0] if target["divide_by_batch"] else scales[1]
        now = (counts[clock], scales[2], scale, np.sqrt(norms[target["scope"]]), 0)
        call_prelude(job["prelude"], addresses + now)
        rows = list_at(listed[job["target"]], np.int64)
        _walk(job, part, walks, places, rows, addresses[3], target["seed"] + counts[clock])
        _keep_alive(coefficients, totals)


@compiled
def _keep_alive(*arrays: Array) -> None:
    """numba frees an array after its last use by name, though its address may still be in use."""


@compiled
def merge(merges: Array, room: Array, totals: Array) -> None:
    """Add the parts' own sums up, in order. A row is a total's start, size, own start and parts."""
    for start, size, own, parts in merges:
        for part in range(parts):
            for at in range(size):
                totals[start + at] += room[own + part * size + at]
                room[own + part * size + at] = 0.0


RUN_TASK = c_function(_task, TASK)
