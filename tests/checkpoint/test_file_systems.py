"""File systems that promise less than S3 does, and URLs that hold secrets."""

import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

import numpy as np
import pytest

import updaters as up
from updaters.interop import dl4j

fsspec = pytest.importorskip("fsspec")


class Killed(BaseException):
    """After it, the file system takes no more calls."""


class InPlace(fsspec.spec.AbstractBufferedFile):
    """As DBFS's: it empties its file at once, whatever `autocommit` says."""

    def _initiate_upload(self):
        self.fs.act()
        self.fs.files[self.path] = b""

    def _upload_chunk(self, final=False):
        self.fs.act()
        self.fs.files[self.path] += self.buffer.getvalue()

    def _fetch_range(self, start, end):
        return self.fs.files[self.path][start:end]


class Plain(fsspec.AbstractFileSystem):
    """It has no move, and answers from cached listings as adlfs does."""

    protocol, files = "plain", {}
    faults: ClassVar = iter(())

    def act(self):
        if fault := next(Plain.faults, None):
            raise fault

    def _open(self, path, mode="rb", **_):
        return InPlace(self, path, mode, block_size=2**20)

    def ls(self, path, detail=True, **_):
        if path not in self.dircache:
            inside = [x for x in self.files if x.rpartition("/")[0] == path]
            self.dircache[path] = [
                {"name": x, "size": len(self.files[x]), "type": "file"} for x in inside
            ]
        if not self.dircache[path]:
            raise FileNotFoundError(path)
        return self.dircache[path]

    def rm_file(self, path):
        self.act()
        if self.files.pop(path, None) is None:
            raise FileNotFoundError(path)


class Renaming(Plain):
    """As WebHDFS: a rename onto a file does nothing, and says nothing."""

    def mv(self, source, target):
        self.act()
        if target not in self.files:
            self.files[target] = self.files.pop(source)


class Forgetful(Plain):
    def mv(self, source, target):
        if source.endswith(".tmp"):
            self.files[target] = bytes(len(self.files.pop(source)))
        else:
            self.files[target] = self.files.pop(source)


def use(system):
    fsspec.register_implementation("plain", system, clobber=True)
    system.clear_instance_cache()
    Plain.files.clear()
    Plain.faults = iter(())


def save(number, url="plain://b/run.ckpt"):
    up.Optimizer(up.Sgd(), {"w": np.ones(200_000)}).save(url, extra=number)


@pytest.mark.parametrize("system", [Plain, Renaming])
@pytest.mark.parametrize("fault", [ConnectionError, Killed])
def test_a_failure_or_a_kill_at_any_call_leaves_a_whole_file_and_no_pile(system, fault):
    use(system)
    for calls in range(41):
        save(0)
        faults = [fault] * (1 if fault is ConnectionError else 1000)
        Plain.faults = iter([None] * calls + faults)
        try:
            save(1)
        except (up.CheckpointError, Killed):
            allowed = (0, 1)
        else:
            allowed = (1,)
        was_unreached, Plain.faults = len([*Plain.faults]) >= len(faults), iter(())
        assert up.load("plain://b/run.ckpt").extra in allowed
        save(2)
        assert list(Plain.files) == ["b/run.ckpt"] and up.load("plain://b/run.ckpt").extra == 2
        if was_unreached:
            break
    assert 5 < calls < 40


def test_a_save_that_the_file_system_loses_is_an_error_and_leaves_the_old_file():
    use(Renaming)
    save(0)
    fsspec.register_implementation("plain", Forgetful, clobber=True)
    with pytest.raises(up.CheckpointError, match="does not hold what was written"):
        save(1)
    assert list(Plain.files) == ["b/run.ckpt"] and up.load("plain://b/run.ckpt").extra == 0


def test_a_cached_listing_hides_no_file():
    use(Renaming)
    first = (store := up.Checkpoints("plain://b/run")).save(up.Optimizer(up.Sgd(), {"w": 1.0}))
    assert store.paths() == [first]
    Plain.files["b/run/save-000002-iteration-0.ckpt"] = Plain.files[first.removeprefix("plain://")]
    assert up.load(first.replace("001", "002")).iteration == 0 and len(store.paths()) == 2


def test_the_hub_gets_one_commit(monkeypatch):
    hub, uploads = pytest.importorskip("huggingface_hub"), []

    def info(self, path, **_):
        if not uploads or not path.endswith("run.ckpt"):
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": len(uploads[-1])}

    def upload(self, *, path_or_fileobj, **_):
        with open(path_or_fileobj, "rb") as file:
            uploads.append(file.read())

    for name, mock in {
        "_repo_and_revision_exist": lambda *_: (True, None),
        "info": info,
        "ls": lambda *_, **__: [],
        "cat_file": lambda _, path, start, end: uploads[-1][start:end],
    }.items():
        monkeypatch.setattr(hub.HfFileSystem, name, mock)
    monkeypatch.setattr(hub.HfApi, "upload_file", upload)
    save(7, "hf://owner/model/run.ckpt")
    assert len(uploads) == 1 and up.load("hf://owner/model/run.ckpt").extra == 7


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Python's own server, which ignores ranges."""
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_signed_address_on_a_server_without_ranges(served, tmp_path, run):
    save(3, tmp_path / "run.ckpt")
    url = f"http://user:SECRET@{served}/run.ckpt?signature=SECRET"
    assert up.load(url).extra == 3
    shown = [run("inspect", url), run("verify", url), str(run("verify", url, "--json"))]
    with pytest.raises(up.CheckpointError, match="absent.ckpt") as caught:
        up.load(url.replace("run.ckpt", "absent.ckpt"))
    assert "SECRET" not in "".join(shown + traceback.format_exception(caught.value)[-1:])
    assert caught.value.__cause__ is None and caught.value.__suppress_context__


@pytest.mark.parametrize(
    "base",
    [
        "memory://user:SECRET@bucket/{}",
        "memory://user:a/b@SECRET:c@bucket/{}",
        "memory://SECRET_SECRET_SECRET_1@bucket/{}",
        "memory://bucket/{}?sig=SECRET&se=1",
        "memory://user:it's_SECRET@bucket/{}",
        "memory://me@example.org:SECRET@bucket/{}",
        "nowhere://user:SECRET@bucket/{}",
        "dir::memory://user:SECRET@bucket/{}",
        "s3:/user:SECRET@bucket/{}",
    ],
)
def test_no_message_shows_a_secret(base, run):
    opt, shown = up.Optimizer(up.Sgd(), {"w": 1.0}), []
    calls = [up.load, opt.restore, dl4j.load, up.TrainingConfig.load, up.TrainingConfig.parse]
    calls += [lambda x: shown.append(repr(store := up.Checkpoints(x)) + repr(store.save(opt)))]
    for call in calls:
        try:
            call(base.format("a.json"))
        except up.UpdatersError as error:
            shown += [str(error), repr(error), str(error.__cause__)]
    shown.append(run("inspect", base.format("absent.ckpt"), code=1))
    assert len(shown) > 12 and "SECRET" not in "".join(shown)


def test_nor_one_that_came_as_an_option(monkeypatch):
    use(Renaming)
    monkeypatch.setattr(Plain, "ls", lambda *_, **__: int("the token SECRET was refused"))
    with pytest.raises(up.CheckpointError, match=r"token \*\*\* was"):
        up.load("plain://b/a.ckpt", storage_options={"client": {"token": "SECRET"}})


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_in_the_url_hides_no_later_save(cache, tmp_path):
    for number in range(3):
        save(number, url := f"{cache}::memory://{tmp_path.name}/run.ckpt")
        assert up.load(url).extra == number


def test_a_file_that_a_killed_save_set_aside_is_listed_and_is_only_its_own():
    use(Renaming)
    stem = "plain://b/" + "resnet50-imagenet-" * 5
    save(1, stem + "last.ckpt")
    up.Checkpoints("plain://b/run").save(up.Optimizer(up.Sgd(), {"w": 1.0}))
    for name in [*Plain.files]:
        folder, _, file = name.rpartition("/")
        Plain.files[f"{folder}/.{file}.old"] = Plain.files.pop(name)
    save(2, stem + "best.ckpt")
    assert up.load(stem + "last.ckpt").extra == 1
    assert up.Checkpoints("plain://b/run").restore_latest(up.Optimizer(up.Sgd(), {"w": 0.0}))
