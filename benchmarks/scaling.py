"""How costs grow with the model, and how long the first step takes."""

import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

from harness import duration, heading, model, race, row

import updaters as up

CONFIG = up.TrainingConfig.load(Path(__file__).parent.parent / "config" / "adamw.json").for_steps(
    10**6
)


def _first_step(weights):
    opt = up.Optimizer(CONFIG, weights)
    opt.step()
    return opt


def growth():
    heading(
        "Clipped AdamW as the model grows",
        "Values",
        "Tensors",
        "Step",
        "Construction and first step",
        "Save",
        "Allocated in a step",
    )
    with tempfile.TemporaryDirectory() as folder:
        for values, tensors in [(10**7, 100), (10**7, 1000), (10**7, 10_000), (10**8, 100)]:
            opt = _first_step(weights := model(values, tensors))
            opt.grads.flat = 1
            save = partial(opt.save, Path(folder) / "run.ckpt")
            times = race({"step": opt.step}) | race(
                {"build": partial(_first_step, weights), "save": save}, rounds=3
            )
            tracemalloc.start()
            opt.step()
            allocated = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            row(
                f"{values:,}",
                f"{tensors:,}",
                *map(duration, times.values()),
                f"{allocated:,} bytes",
            )


START = f"""
import time
start = time.perf_counter()
import updaters as up
config = up.TrainingConfig.parse({CONFIG.to_json()!r})
parsed = time.perf_counter()
up.Optimizer(config, {{"w": [[1.0]], "b": [1.0]}}).step()
print(parsed - start, time.perf_counter() - start)
"""


def start_up():
    heading(
        "A new process",
        "Import and parse a config",
        "That and the first step, warm cache",
        "The same, cold cache",
    )
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "NUMBA_CACHE_DIR": cache}
        cold, *warm = (
            list(
                map(float, subprocess.check_output([sys.executable, "-c", START], env=env).split())
            )
            for _ in range(8)
        )
    row(
        *(duration(statistics.median(times)) for times in zip(*warm, strict=True)),
        duration(cold[1]),
    )
