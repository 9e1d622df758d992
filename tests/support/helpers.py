"""What several test files need."""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import updaters as up
from updaters.training.run import run_of

ROOT = Path(__file__).parents[2]
RECORDED = ROOT / "tests" / "recorded"
ON_WINDOWS = sys.platform == "win32"
needs_posix = pytest.mark.skipif(
    ON_WINDOWS, reason="needs POSIX's links, limits or way with open files"
)
RULES = {
    name: rule
    for name, rule in up.UpdaterConfig.registered().items()
    if rule.__module__.startswith("updaters.")
}
# What the contract tests run: each rule, and those settings that take another path.
VARIANTS = RULES | {
    "cautious AdamW": partial(up.AdamW, cautious=True),
    # A factor of low rank has a basis that rounding decides, so the longer axes get none.
    "SOAP": partial(up.SOAP, precondition_every=2, max_precondition_size=5),
}
BY_ROWS = {
    name: rule
    for name, rule in RULES.items()
    if not issubclass(rule, up.TensorRule | up.StableAdamW | up.Prodigy)
}
FALLING = up.Exponential(initial_value=0.1, gamma=0.8)
NORMS = {"min_norm": 0.8, "max_norm": 1.2}
FEATURES = {
    **{
        name: {"clip": clip(**({"max_norm": 0.5} if name == "GlobalNorm" else {}))}
        for name, clip in up.Clip.registered().items()
    },
    **{
        name: {"regularization": penalty(coefficient=FALLING)}
        for name, penalty in up.Regularization.registered().items()
    },
    "accumulate": {"accumulate": 2, "clip": up.GlobalNorm(max_norm=0.5)},
    "ema": {"ema": {"decay": 0.7, "warmup": True}},
    "ema_schedule": {
        "ema": {"decay": {"type": "Linear", "initial_value": 0.5, "end_value": 1, "steps": 4}}
    },
    **{
        mode: {"regularization": up.WeightDecay(coefficient=0.3, mode=mode)}
        for mode in ("cautious", "corrected")
    },
    **{
        name: {
            "groups": {
                "match": "*",
                "constraints": kind(**{x: y for x, y in NORMS.items() if x in kind.model_fields}),
            }
        }
        for name, kind in up.Constraint.registered().items()
    },
    "skip_spikes": {"skip_spikes": {"window": 4, "deviations": 0.01}},  # which skips every rise
    "skip": {"on_nonfinite": "skip"},
    "ignore": {"on_nonfinite": "ignore"},
    "groups": {
        "groups": [
            {"match": "a.v", "frozen": True},
            {"match": "b.*", "maximize": True, "divide_by_batch": False, "learning_rate_scale": 2},
        ]
    },
}


def takes_rows(config):
    return config.updater.type in BY_ROWS and not getattr(config.updater, "cautious", False)


def schedulable(rule):
    """Its float fields that take a schedule, each with a value other than 0."""
    # These say where state starts, or are exponents. Schedule-free's beta1 defines its average.
    fixed = ("initial_", "learning_rate_power", "beta2_decay", "weight_lr_power")
    fixed += ("beta1",) * isinstance(rule, up.ScheduleFreeAdamW)
    return {x: y or 0.25 for x, y in rule if isinstance(y, float) and not x.startswith(fixed)}


def cases(file):
    return json.loads((RECORDED / "vectors" / f"{file}.json").read_text())["cases"]


def case_name(case):
    return case["name"]


def random_arrays(shapes, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def train(opt, steps, start=0):
    """Each step's gradients depend on its number alone, whatever the order of the parameters."""
    shapes = {name: opt.layout[name].shape for name in sorted(opt.layout)}
    for step in range(start, start + steps):
        opt.step(random_arrays(shapes, 1000 + step, opt.params.flat.dtype))
    return opt


def fingerprint(opt):
    """Everything that later steps depend on, by name, and whatever the order in memory."""
    run = run_of(opt)
    run.pull()
    waiting_rows = run.progress.accumulation.sparse_rows()

    def of_parameter(name, entry):
        history = run.progress.history(name)
        # Until the first update, the average is made anew from the weights.
        kinds = ["master", "accumulator", *["average"] * bool(run.progress.counts.any())]
        per_weight = {key: x.shaped() for key, x in run.memory.parts[name].items() if key in kinds}
        return {
            "weights": np.asarray(opt.params[name]).tobytes(),
            "slots": {slot: np.asarray(x).tobytes() for slot, x in opt.state[name].items()},
            **{kind: np.asarray(x).tobytes() for kind, x in per_weight.items()},
            "counts": (history.counts, np.asarray(history.row_clocks).tolist()),
            "scalars": repr(history.scalars),
            "waiting": (
                bool(run.progress.accumulation.dense[entry.number]) and not entry.idle,
                np.asarray(waiting_rows.get(entry.number)).tolist(),
            ),
            "rate": (
                repr(opt.learning_rate(name)),
                repr(run.progress.hyperparameters.source_of(name)),
            ),
            "changed fields": run.progress.hyperparameters.fields.of(name),
        }

    return {
        "counters": (opt.iteration, opt.epoch, opt.skipped_steps),
        "accumulation": run.progress.accumulation.totals(),
        "recent norms": run.progress.recent_norms.tolist(),
        "plateau": repr(run.progress.hyperparameters.plateau),
        **{name: of_parameter(name, entry) for name, entry in run.layout.items()},
    }


def python(*arguments, env=(), check=True, cwd=ROOT, timeout=240):
    paths = str(Path(__file__).parent), os.environ.get("PYTHONPATH")
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=timeout,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **dict(env)},
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments, restarts=0, env=(), check=True):
    """Real processes, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [
        f"--nproc-per-node={ranks}",
        f"--max-restarts={restarts}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **dict(env)}
    return python("-m", "torch.distributed.run", *options, *arguments, env=env, check=check)
