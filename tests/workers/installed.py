"""Writes a recipe, trains and resumes, with a wheel that has no extras (make test-wheel)."""

import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

import updaters as up


def train(directory, until):
    config = up.TrainingConfig.load("config.json").for_steps(40)
    opt = up.Optimizer(config, {"hidden.weight": np.eye(4), "head.weight": np.eye(4)})
    with up.Checkpoints(directory, every_iterations=10) as store:
        store.restore_latest(opt)
        start = opt.iteration
        while opt.iteration < until:
            opt.step({name: weights - 1 for name, weights in opt.params.items()})
            store.maybe_save(opt)
    return start, opt.params.flat.tobytes()


assert Path(up.__file__).is_relative_to(sys.prefix), "this is the checkout, and not the wheel"
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    command = Path(sys.executable).with_name("updaters")
    subprocess.run([command, "init", "config.json", "--recipe", "muon"], check=True)
    (_, whole), (_, stopped) = train("whole", 40), train("stopped", 25)
    assert stopped != whole and train("stopped", 40) == (20, whole)
