import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from helpers import ROOT, fingerprint, python, torchrun

import updaters as up

pytest.importorskip("torch")
pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Running the worker is itself the test of stepping, on three ranks. Two then resume."""
    folder = tmp_path_factory.mktemp("sharded")
    torchrun(3, "tests/workers/sharded_worker.py", folder)
    torchrun(2, "tests/workers/sharded_worker.py", folder, "check_saving_and_restoring")
    return folder


@pytest.mark.slow
def test_the_workers_checks_hold_on_two_ranks(tmp_path):
    torchrun(2, "tests/workers/sharded_worker.py", tmp_path)


def test_a_save_on_three_ranks_restores_on_two_and_on_one(folder):
    three, two = up.load(folder / "three.ckpt"), up.load(folder / "two.ckpt")
    one = up.Optimizer(three.config, {name: np.zeros(x.shape) for name, x in three.params.items()})
    assert up.Checkpoints(folder / "store").restore_latest(one)
    assert fingerprint(three) == fingerprint(two) == fingerprint(one)
    assert three.state.flat.tobytes() == two.state.flat.tobytes() and three.state.flat.any()
    assert len(os.listdir(folder / "three.ckpt.shards")) == 3
    assert len(os.listdir(folder / "store")) == 2  # one index, and its directory


def test_the_command_opens_shards_without_torch(folder):
    script = "import sys; sys.modules['torch'] = None; from updaters.cli import main; main()"
    assert json.loads(
        python("-c", script, "diff", folder / "three.ckpt", folder / "two.ckpt", "--json").stdout
    )["identical"]


@pytest.mark.parametrize("fault", ["missing", "damaged", "foreign"])
def test_a_bad_shard_is_named(folder, tmp_path, fault):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    first, shard, _ = sorted((tmp_path / "three.ckpt.shards").iterdir())
    content = bytearray(shard.read_bytes())
    content[-70] ^= 1
    shard.unlink()
    if fault != "missing":
        shard.write_bytes(content if fault == "damaged" else first.read_bytes())
    with pytest.raises(up.DamagedCheckpointError, match=f"{shard.name} is {fault}"):
        up.load(tmp_path / "three.ckpt")


# Rank 1 is killed once its shard of the second save is written, but not yet durable.
KILL_IN_SECOND_SAVE = """
import os, signal
from updaters.checkpoint import local
def sync(descriptor, saves=[]):
    saves.append(1)
    first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if first_attempt and os.environ["RANK"] == "1" and len(saves) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
local._sync = sync
"""


def test_when_a_rank_dies_in_a_save_the_others_fail_and_the_last_checkpoint_stands(tmp_path, path):
    script = (
        KILL_IN_SECOND_SAVE
        + f"""
import datetime, numpy as np, torch.distributed as dist, updaters as up
from updaters.distributed import ShardedOptimizer
store, timeout = {(tmp_path / "store").as_uri()!r}, datetime.timedelta(seconds=60)
dist.init_process_group("gloo", store, timeout, 2, int(os.environ["RANK"]))
opt = ShardedOptimizer(up.Adam(), {{"w": np.ones(9)}})
for opt.iteration in (1, 2):
    opt.save({str(path)!r})
"""
    )
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env={**os.environ, "RANK": rank, "GLOO_SOCKET_IFNAME": "lo"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert "lost contact with another rank" in errors[0] and ranks[1].returncode == -9
    assert up.load(path).iteration == 1


@functools.cache
def unbroken():
    with tempfile.TemporaryDirectory() as folder:
        return torchrun(2, ROOT / "examples" / "sharded.py", folder).stdout.splitlines()


@pytest.mark.slow
def test_the_example_survives_a_killed_rank_under_torchrun(tmp_path):
    example = ROOT / "examples" / "sharded.py"
    killed = tmp_path / "killed.py"
    killed.write_text(
        KILL_IN_SECOND_SAVE + f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')"
    )
    restarted = torchrun(2, killed, tmp_path / "b", restarts=1).stdout.splitlines()
    assert "resumed at iteration 50" in restarted and restarted[-1] == unbroken()[-1]


SIGNAL_IN_STEP = """
import os, runpy, signal
from updaters.distributed.reducer import Reducer
def reduce(*arguments, calls=[], original=Reducer.reduce):
    calls.append(1)
    if (os.environ["RANK"], len(calls)) == ("1", 73):
        signal.raise_signal(signal.SIGTERM)
    return original(*arguments)
Reducer.reduce = reduce
"""


@pytest.mark.slow
def test_the_example_stops_cleanly_when_one_rank_is_told_to(tmp_path):
    example, signalled = ROOT / "examples" / "sharded.py", tmp_path / "signalled.py"
    signalled.write_text(SIGNAL_IN_STEP + f"runpy.run_path({str(example)!r}, run_name='__main__')")
    assert torchrun(2, signalled, tmp_path / "a").stdout == "stopped at iteration 73\n"
    resumed = torchrun(2, example, tmp_path / "a").stdout.splitlines()
    assert resumed == ["resumed at iteration 73", *unbroken()]
