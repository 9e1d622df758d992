"""Checkpoints in object storage: `memory://`, and a file system whose uploads can fail."""

import gc
import os
import threading
from collections import Counter
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from helpers import RECORDED, ROOT, fingerprint, needs_posix, train

import updaters as up
from updaters.cli import main
from updaters.interop import dl4j

fsspec = pytest.importorskip("fsspec")


class S3File(fsspec.spec.AbstractBufferedFile):
    """Like S3's: its parts are invisible until it is committed."""

    def _initiate_upload(self):
        self.fs.uploads[id(self)] = bytearray()

    def _upload_chunk(self, final=False):
        self.fs.uploads[id(self)] += self.buffer.getvalue()
        self.fs.on_part()
        if final and self.autocommit:
            self.commit()
        return True

    def commit(self):
        self.fs.objects[self.path] = bytes(self.fs.uploads.pop(id(self)))

    def discard(self):
        self.fs.uploads.pop(id(self), None)


COUNTING = threading.Lock()


class Bucket(fsspec.AbstractFileSystem):
    protocol, cachable = "bucket", False
    objects: ClassVar = {}
    uploads: ClassVar = {}
    downloaded: ClassVar = Counter()

    def __init__(self, on_part=lambda: None, reachable=True):
        super().__init__()
        self.on_part, self.reachable = on_part, reachable

    def _open(self, path, mode="rb", autocommit=True, **_):
        return S3File(self, path, mode, block_size=2**20, autocommit=autocommit)

    def cat_file(self, path, start=None, end=None):
        data = self.objects[path][start:end]
        with COUNTING:  # several threads read
            self.downloaded[path] += len(data)
        return data

    def ls(self, path, detail=True, **_):
        if not self.reachable:
            raise ConnectionError("no route")
        found = [
            {"name": name, "size": len(data), "type": "file"}
            for name, data in self.objects.items()
            if path in (name, name.rpartition("/")[0])
        ]
        if not found:
            raise FileNotFoundError(path)
        return found

    def rm_file(self, path):
        del self.objects[path]


@pytest.fixture(autouse=True)
def _in_an_empty_world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    for held in (
        Bucket.objects,
        Bucket.uploads,
        Bucket.downloaded,
        fsspec.filesystem("memory").store,
    ):
        held.clear()


def large(steps=1):
    return train(up.Optimizer(up.Adam(), {"w": np.ones(1_500_000)}), steps)


@pytest.mark.parametrize("url", ["memory://b/run.ckpt", "bucket://b/run.ckpt"])
def test_a_url_gets_the_same_bytes_as_a_file(url):
    opt = large()
    opt.save("local.ckpt", extra={"x": np.arange(3)})
    opt.save(url)
    system, path = fsspec.core.url_to_fs(url)
    assert system.cat_file(path) == Path("local.ckpt").read_bytes()
    (other := large(0)).restore(url)
    assert fingerprint(other) == fingerprint(up.load(url, mmap=True)) == fingerprint(opt)
    assert os.listdir() == ["local.ckpt"] and len(system.ls("b")) == 1


def test_each_byte_is_downloaded_once():
    large().save("bucket://b/run.ckpt")
    Bucket.downloaded.clear()
    up.load("bucket://b/run.ckpt")
    assert Bucket.downloaded["b/run.ckpt"] == len(Bucket.objects["b/run.ckpt"])


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_an_upload_that_fails_at_any_part_leaves_the_old_object_and_no_parts(error):
    old, new, parts = (
        up.Optimizer(up.Sgd(), {"w": 1.0}),
        up.Optimizer(up.Sgd(), {"w": np.ones(400_000)}),
        [],
    )
    new.save("bucket://b/count", storage_options={"on_part": lambda: parts.append(1)})
    old.save("bucket://b/run.ckpt")
    assert len(parts) > 3
    for fail_at in range(len(parts)):
        left = iter(range(fail_at))

        def on_part(left=left):
            if next(left, None) is None:
                raise error

        with pytest.raises(up.CheckpointError if error is ConnectionError else error):
            new.save("bucket://b/run.ckpt", storage_options={"on_part": on_part})
        gc.collect()
        assert up.load("bucket://b/run.ckpt").params.flat.size == 1 and not Bucket.uploads


def test_weights_that_change_during_an_upload_are_not_committed():
    opt = large()
    with pytest.raises(up.CheckpointError, match="changed during the upload"):
        opt.save("bucket://b/x", storage_options={"on_part": lambda: opt.params.flat.fill(2)})
    assert not Bucket.objects


@pytest.mark.parametrize("url", ["memory://b/run", "bucket://b/run/"])
def test_a_store_keeps_prunes_and_resumes(url):
    opt = up.Optimizer(up.Adam(), {"w": np.ones(3)})
    with up.Checkpoints(
        url, keep_last=2, keep_best="loss", every_iterations=1, background=True
    ) as store:
        assert not store.restore_latest(opt)
        for step in range(5):
            store.maybe_save(train(opt, 1, step), metrics={"loss": abs(step - 1)})
    assert [up.load(path).iteration for path in store.paths()] == [2, 4, 5]
    assert store.best() == f"{url.rstrip('/')}/save-000002-iteration-2.ckpt"
    resumed = up.Optimizer(up.Adam(), {"w": np.ones(3)})
    assert up.Checkpoints(url).restore_latest(resumed) and fingerprint(resumed) == fingerprint(opt)
    assert not os.listdir()


@needs_posix
def test_only_not_found_means_that_there_are_no_checkpoints(tmp_path):
    opt = up.Optimizer(up.Sgd(), {"w": 1.0})
    with pytest.raises(up.CheckpointError, match="no route"):
        up.Checkpoints("bucket://b/run", storage_options={"reachable": False}).restore_latest(opt)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(up.CheckpointError, match="cannot list"):
        up.Checkpoints(tmp_path / "loop" / "run").restore_latest(opt)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (Path("s3://bucket/run"), "lost a slash"),
        ("nowhere://a/b", "nowhere"),
        (None, "a path or a URL"),
        ("a\0b", "a path or a URL"),
    ],
)
def test_what_is_no_place_is_never_taken_for_a_local_one(path, message):
    with pytest.raises(up.CheckpointError, match=message):
        up.Checkpoints(path).save(up.Optimizer(up.Sgd(), {"w": 1.0}))
    assert not os.listdir()


def test_home_and_file_urls_are_local(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    saved = up.Checkpoints("~/run").save(up.Optimizer(up.Sgd(), {"w": 3.0}))
    assert saved.parent == tmp_path / "run" and up.load(saved.as_uri()).params["w"] == 3


def test_the_command_takes_urls(monkeypatch, capsys):
    system = fsspec.filesystem("memory")
    system.put_file(RECORDED / "dl4j-runs" / "mlp_blocks.zip", "/in.bin")
    system.put_file(ROOT / "config" / "sgd-plateau.json", "/c.json")
    for line in (
        "convert memory://in.bin memory://a.ckpt",
        "convert memory://a.ckpt memory://out.zip",
        "check memory://c.json --model memory://a.ckpt",
        "verify memory://a.ckpt",
        "diff memory://a.ckpt memory://out.zip --exit-code",
    ):
        monkeypatch.setattr("sys.argv", ["updaters", *line.split()])
        with pytest.raises(SystemExit, match="0"):
            main()
    assert "is whole" in capsys.readouterr().out and not os.listdir()
    assert fingerprint(dl4j.load("memory://out.zip")) == fingerprint(up.load("memory://a.ckpt"))
