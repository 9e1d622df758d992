"""Against a real S3 server, through s3fs."""

import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import python, torchrun

import updaters as up

pytestmark = [pytest.mark.s3, pytest.mark.xdist_group("s3")]
SIZE = 6_000_000  # with Adam's state, three parts of an upload


@pytest.fixture(scope="module")
def s3():
    from s3_server import s3_server

    with s3_server() as system:
        yield system


def unfinished(s3, prefix):
    return s3.call_s3("list_multipart_uploads", Bucket="runs", Prefix=prefix).get("Uploads", [])


WRITER = f"""
import numpy as np, updaters as up
opt = up.Optimizer(up.Adam(), {{"w": np.zeros({SIZE})}})
opt.step()
store = up.Checkpoints("s3://runs/killed", keep_last=1)
store.restore_latest(opt)
while True:
    opt.iteration += 1
    opt.params.flat = opt.state.flat = opt.iteration
    store.save(opt)
    print(opt.iteration, flush=True)
"""


def test_a_writer_that_is_killed_in_ten_uploads_always_leaves_a_latest_checkpoint(s3):
    opt, store = (
        up.Optimizer(up.Adam(), {"w": np.zeros(SIZE)}),
        up.Checkpoints("s3://runs/killed", keep_last=1),
    )
    kills = 0
    for delay in np.random.default_rng(0).uniform(0, 0.3, 30):
        with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) as writer:
            first, deadline = writer.stdout.readline(), time.monotonic() + 60
            while not unfinished(s3, "killed") and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(delay)
            writer.kill()
            acknowledged = int((first + writer.stdout.read()).split()[-1])
        assert store.restore_latest(opt) and opt.iteration >= acknowledged
        assert (opt.params.flat == opt.iteration).all() and (opt.state.flat == opt.iteration).all()
        if (kills := kills + bool(unfinished(s3, "killed"))) == 10:
            break
    assert kills == 10
    store.save(opt)
    assert not unfinished(s3, "killed") and len(store.paths()) == 1


def test_an_interrupted_upload_leaves_the_old_object_and_no_parts(s3, monkeypatch):
    up.Optimizer(up.Sgd(), {"w": 1.0}).save("s3://runs/one.ckpt")
    from s3fs.core import S3File

    def write(self, data, original=S3File.write):
        if self.tell() > 10**8:
            assert unfinished(s3, "one")
            raise KeyboardInterrupt
        return original(self, data)

    monkeypatch.setattr(S3File, "write", write)
    with pytest.raises(KeyboardInterrupt):
        up.Optimizer(up.Adam(), {"w": np.zeros(SIZE)}).save("s3://runs/one.ckpt")
    assert up.load("s3://runs/one.ckpt").params["w"] == 1 and not unfinished(s3, "one")


def test_a_background_save_ends_before_python_does(s3):
    script = f"""import numpy as np, updaters as up
opt = up.Optimizer(up.Adam(), {{"w": np.ones({SIZE})}})
up.Checkpoints("s3://runs/late", every_seconds=0, background=True).maybe_save(opt)"""
    assert python("-c", script).stderr == ""
    [path] = up.Checkpoints("s3://runs/late").paths()
    assert "is whole" in python("-m", "updaters", "verify", path).stdout


def test_ranks_save_shards_there_and_resume(s3, tmp_path):
    local = torchrun(2, "examples/sharded.py", tmp_path).stdout.splitlines()
    remote = [
        torchrun(2, "examples/sharded.py", "s3://runs/sharded").stdout.splitlines()
        for _ in range(2)
    ]
    assert remote[0][-1] == local[-1] == remote[1][-1] and "resumed at iteration 200" in remote[1]
    assert len(s3.find("runs/sharded")) == 2 * 3
