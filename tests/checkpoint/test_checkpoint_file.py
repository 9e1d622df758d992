"""The file: damage, crashes, extras, and manifests that lie."""

import copy
import errno
import gc
import io
import math
import os
import random
import struct
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import msgpack
import numpy as np
import pytest
import xxhash
from helpers import ON_WINDOWS, RECORDED, fingerprint, needs_posix, python, random_arrays, train
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import updaters as up
from updaters.checkpoint import local

SHAPES = {"a.w": (3, 2), "a.b": (3,)}


def small(steps=2):
    return train(up.Optimizer(up.Adam(), random_arrays(SHAPES)), steps)


@pytest.mark.parametrize("bits_per_byte", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_every_flipped_bit_and_every_cut_is_refused_and_named(path, bits_per_byte):
    small().save(path, extra={"x": np.arange(3)})
    whole, live = path.read_bytes(), small(5)
    before = fingerprint(live)
    flips = [
        whole[:at] + bytes([whole[at] ^ 1 << (at + bit) % 8]) + whole[at + 1 :]
        for at in range(len(whole))
        for bit in range(bits_per_byte)
    ]
    parts = "header|manifest|buffer '(params|state|array/2)'|stray bytes"
    for damaged in (*flips, *(whole[:length] for length in range(len(whole))), whole + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(up.DamagedCheckpointError, match=parts):
            live.restore(path)
    assert fingerprint(live) == before


@pytest.mark.parametrize("open_it", [up.load, lambda path: up.load(path, mmap=True)])
def test_damage_in_a_large_file_names_the_parameter(path, open_it):
    up.Optimizer(up.Adam(), {"first": np.ones(10**6), "second": np.ones(10**6)}).save(path)
    with path.open("r+b") as file:
        file.seek(-(10**6), os.SEEK_END)
        file.write(b"\1")
    with pytest.raises(up.CheckpointError, match=r"buffer 'state' \(in 'second'\)"):
        open_it(path)


def test_a_failure_in_any_system_call_of_a_save_leaves_a_whole_file(path, monkeypatch):
    old, new = (train(up.Optimizer(up.Sgd(), {"w": np.ones(400_000)}), steps) for steps in (0, 1))
    calls, fail_at = [], None

    def failing(name, function):
        def call(*arguments, **options):
            calls.append(name)
            if len(calls) - 1 == fail_at:
                if name == "file.close":  # one that fails still gives up the handle
                    function(*arguments)
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return call

    methods = {
        name: failing(f"file.{name}", getattr(io.FileIO, name))
        for name in ("write", "seek", "close")
    }
    file_type = type("File", (io.FileIO,), methods)
    opener = failing("open", lambda name, mode: io.BufferedWriter(file_type(name, mode)))
    writing = opener

    def opener(name, mode, **options):
        return open(name, mode, **options) if mode == "rb" else writing(name, mode)

    def save():
        calls.clear()
        with monkeypatch.context() as patch:
            patch.setattr(local, "open", opener, raising=False)
            for name in {"open", "close", "fsync", "replace"} & set(dir(os)):
                patch.setattr(os, name, failing(f"os.{name}", getattr(os, name)))
            new.save(path)

    old.save(path)
    save()
    sequence = list(calls)
    assert [name for name in sequence if name in ("os.fsync", "os.replace")] == [
        "os.fsync",
        "os.replace",
        *["os.fsync"] * (not ON_WINDOWS),  # of the directory
    ]
    for fail_at in range(len(sequence)):
        old.save(path)
        with pytest.raises(up.CheckpointError, match="No space left"):
            save()
        survivor = new if fail_at > sequence.index("os.replace") else old
        assert fingerprint(up.load(path)) == fingerprint(survivor)
        assert os.listdir(path.parent) == [path.name]


WRITER = """
import sys, numpy as np, updaters as up
opt = up.Optimizer(up.Adam(), {"w": np.zeros(500_000)})
opt.step()
store = up.Checkpoints(sys.argv[1], keep_last=1)
store.restore_latest(opt)
while True:
    opt.iteration += 1
    opt.params.flat = opt.state.flat = opt.iteration
    opt.save(sys.argv[2])
    store.save(opt)
    print(opt.iteration, flush=True)
"""


@pytest.mark.parametrize("kills", [3, pytest.param(12, marks=pytest.mark.slow)])
def test_a_writer_that_is_killed_again_and_again_loses_nothing(path, tmp_path, kills):
    opt, store = (
        up.Optimizer(up.Adam(), {"w": np.zeros(500_000)}),
        up.Checkpoints(tmp_path / "store"),
    )
    for delay in np.random.default_rng(0).uniform(0, 0.08, kills):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path / "store", path], stdout=subprocess.PIPE
        ) as writer:
            first = writer.stdout.readline()
            time.sleep(delay)
            writer.kill()
            acknowledged = int((first + writer.stdout.read()).split()[-1])
        assert store.restore_latest(opt)
        for survivor in (opt, up.load(path)):
            assert survivor.iteration >= acknowledged
            assert (survivor.params.flat == survivor.iteration).all()
            assert (survivor.state.flat == survivor.iteration).all()
    store.save(opt)
    assert sorted((tmp_path / "store").iterdir()) == store.paths()


@needs_posix
def test_two_writers_to_one_path_leave_one_whole_file(path):
    def write(value):
        for _ in range(10):
            up.Optimizer(up.Sgd(), {"w": np.full(300_000, value)}).save(path)
            assert len(set(up.load(path).params.flat)) == 1

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [1.0, 2.0]))
    assert os.listdir(path.parent) == [path.name]


@needs_posix
def test_a_save_keeps_links_and_permissions(path, tmp_path):
    small(1).save(path)
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    small(2).save(tmp_path / "link")
    assert up.load(path).iteration == 2 and path.stat().st_mode & 0o777 == 0o600
    for unusable in (tmp_path, tmp_path / "absent" / "run.ckpt"):
        with pytest.raises(up.CheckpointError, match="cannot write"):
            small().save(unusable)


@needs_posix
def test_a_save_keeps_the_files_group_or_else_gives_its_own_no_rights(path, monkeypatch):
    other = (
        1234 if os.geteuid() == 0 else next((x for x in os.getgroups() if x != os.getegid()), None)
    )
    if other is None:
        pytest.skip("there is no second group to try")
    small().save(path)
    os.chown(path, -1, other)
    path.chmod(0o640)
    small().save(path)
    assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (other, 0o640)
    monkeypatch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))
    small().save(path)
    assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (os.getegid(), 0o600)


@pytest.mark.parametrize("save", ["opt.save('run/a.ckpt')", "up.Checkpoints('run').save(opt)"])
def test_killed_saves_do_not_pile_up(tmp_path, save):
    (tmp_path / "run").mkdir()
    script = "import os, sys, updaters as up; opt = up.Optimizer(up.Sgd(), {'w': 1.0})\n"
    for iteration in (1, 2):
        dying = f"opt.iteration, os.fsync = {iteration}, lambda _: os._exit(9)\n"
        assert python("-c", script + dying + save, cwd=tmp_path, check=False).returncode == 9
        assert len([*(tmp_path / "run").glob(".*.tmp")]) == 1
    python("-c", script + save, cwd=tmp_path)
    assert len(os.listdir(tmp_path / "run")) == 1


def test_a_diverged_run_replaces_no_finite_file(tmp_path):
    opt, saves = small(), {"run.ckpt": up.Optimizer.save}
    with suppress(up.MissingExtraError):
        from updaters.interop import safetensors

        saves["run.safetensors"] = safetensors.save
    for name, save in saves.items():
        save(small(), tmp_path / name)
        before, opt.params["a.b"][0] = (tmp_path / name).read_bytes(), np.inf
        with pytest.raises(up.CheckpointError, match="diverged.*'a.b'.*another name"):
            save(opt, tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    for _ in range(2):
        with pytest.warns(up.UpdatersWarning, match="diverged"):
            opt.save(tmp_path / "diverged.ckpt")


def test_an_extra_that_shares_its_items_is_measured_once_for_each(path):
    class Counting(list):
        looks = 0

        def __iter__(self):
            Counting.looks += 1
            return super().__iter__()

    extra = Counting([0] * 10)
    for _ in range(12):
        extra = Counting([extra] * 10)
    with pytest.raises(up.CheckpointError, match="over 64 MiB"):
        small().save(path, extra=extra)
    assert Counting.looks == 13


def test_saving_and_loading_need_nothing_that_only_posix_has(path, monkeypatch):
    for name in ("preadv", "posix_fadvise", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    opt = train(up.Optimizer(up.Adam(), {"w": np.ones(2_500_000)}), 1)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        opt.save(path)
    assert fingerprint(up.load(path)) == fingerprint(opt)


def extra_memory(*actions):
    tracemalloc.start()
    for action in actions:
        action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_saving_and_restoring_stream(path):
    opt = up.Optimizer(up.Adam(), {"w": np.ones(5_000_000)})
    assert extra_memory(lambda: opt.save(path), lambda: opt.restore(path)) < 16 * 2**20


@pytest.mark.slow
def test_a_buffer_over_4_gib(path):
    size = 2**30 + 2**20
    opt = up.Optimizer(up.NoOp(), {"w": np.broadcast_to(np.float32(1), size)})
    opt.grads["w"][[0, size - 1]] = 3, 5
    opt.step()
    assert (
        extra_memory(
            lambda: opt.save(path), lambda: opt.params.flat.fill(0), lambda: opt.restore(path)
        )
        < 64 * 2**20
    )
    assert opt.params["w"][[0, 2**30, size - 1]].tolist() == [-2, 1, -4]
    assert opt.params["w"].sum(dtype="f8") == size - 8
    path.unlink()


def test_a_mapped_checkpoint_trains_without_changing_its_file(path):
    small().save(path)
    before, mapped = path.read_bytes(), up.load(path, mmap=True)
    assert not mapped.params.flat.flags.owndata
    assert fingerprint(train(mapped, 2, start=2)) == fingerprint(small(4))
    assert path.read_bytes() == before
    path = path.with_suffix(".new") if ON_WINDOWS else path  # which cannot replace a mapped file
    mapped.save(path)
    assert fingerprint(up.load(path)) == fingerprint(train(mapped, 0))


def test_extras_come_back_as_they_went(path):
    generators = [
        np.random.Generator(kind(1))
        for kind in (np.random.PCG64, np.random.MT19937, np.random.Philox)
    ]
    pythons = random.Random(2)
    data = {
        1: [None, True, -(2**200), 2**64, math.inf, "é", b"\0", (), ((1,), [2])],
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.zeros((0, 2), bool),
            np.array(["ab"]),
            np.array(2.5),
            np.ones(2, ">i2"),
        ],
        "scalars": [
            np.float32(0.1),
            np.float64(0.1),
            np.uint8(3),
            np.bool_(True),
            bfloat16(1.5),
            np.datetime64("2020-01-01"),
        ],
    }
    opt = small()
    opt.save(
        path,
        extra={
            "data": data,
            "numpy": [g.bit_generator.state for g in generators],
            "python": pythons.getstate(),
        },
    )
    opt.save(path)  # without extra, it keeps the last
    extra = up.load(path).extra
    assert repr(extra["data"]) == repr(data)
    for generator, state in zip(generators, extra["numpy"], strict=True):
        expected, generator.bit_generator.state = generator.random(), state
        assert generator.random() == expected
    expected = pythons.random()
    pythons.setstate(extra["python"])
    assert pythons.random() == expected


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        print,
        np.array([None]),
        np.ma.masked_array([1]),
        {(1, 2): 3},
        "\ud800",
        CYCLE,
        np.zeros(1, "i4,i4"),
    ],
    ids=["set", "function", "objects", "masked", "key", "surrogate", "cycle", "record"],
)
def test_other_extras_are_refused_before_a_byte_is_written(path, value):
    opt = small()
    with pytest.raises(up.CheckpointError, match="cannot save"):
        opt.save(path, extra={"x": value})
    assert not os.listdir(path.parent) and opt.extra == {}


def split(content):
    length = int.from_bytes(content[12:16], "little")
    return msgpack.unpackb(content[32 : 32 + length], strict_map_key=False), content[
        -(-(32 + length) // 64) * 64 :
    ]


def forged(manifest, data, version=1):
    """A file with valid checksums, whatever its manifest says."""
    packed = manifest if isinstance(manifest, bytes) else msgpack.packb(manifest)
    header = struct.pack(
        "<8sIIQ", b"\x89UPD\r\n\x1a\n", version, len(packed), xxhash.xxh3_64_intdigest(packed)
    )
    front = header + struct.pack("<Q", xxhash.xxh3_64_intdigest(header)) + packed
    return front + bytes(-len(front) % 64) + data


@pytest.fixture(scope="module")
def rich_file(tmp_path_factory):
    config = {"updater": up.TorchNAdam(), "plateau": {"window_size": 2}, "accumulate": 2, "ema": {}}
    old = train(up.Optimizer(config, random_arrays(SHAPES)), 2)
    opt, _ = old.rebuild(dict(old.params), rows={"a.w": [0, -1, 2]})
    opt.set_learning_rate(0.5, match="a.b")
    opt.step({"a.w": up.SparseRows([1], np.ones((1, 2))), "a.b": np.ones(3)})
    opt.save(path := tmp_path_factory.mktemp("rich") / "run.ckpt", extra={"x": (np.ones(2), 2**70)})
    return path, *split(path.read_bytes())


def places(tree, path=()):
    children = tree.items() if type(tree) is dict else enumerate(tree) if type(tree) is list else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def load_and_step_or_refuse(path):
    try:
        opt = up.load(path)
    except up.CheckpointError:
        return False
    path.unlink()  # a run that diverges would not replace it
    train(opt, 2).save(path)
    return True


@pytest.mark.filterwarnings("ignore:.*(diverged|step count of 0)")
def test_no_single_lie_in_a_manifest_gets_past_the_reader(rich_file):
    path, manifest, data = rich_file
    lies = [
        None,
        -1,
        0,
        3,
        2**40,
        2**63,
        math.nan,
        "O",
        "",
        [],
        [2**40, 2**40],
        {},
        msgpack.ExtType(3, b'["state",[99]]'),
    ]
    outcomes = []
    for place in places(manifest):
        for lie in lies:
            parent = changed = copy.deepcopy(manifest)
            for key in place[:-1]:
                parent = parent[key]
            parent[place[-1]] = lie
            path.write_bytes(forged(changed, data))
            outcomes.append(load_and_step_or_refuse(path))
    assert 0 < sum(outcomes) < len(outcomes) / 4


@pytest.mark.filterwarnings("ignore:.*(diverged|step count of 0)")
@given(st.data())
def test_a_manifest_with_random_bytes_loads_or_is_refused(rich_file, draws):
    path, manifest, data = rich_file
    packed = bytearray(msgpack.packb(manifest))
    at = draws.draw(st.integers(0, len(packed)))
    packed[at : at + draws.draw(st.integers(0, 4))] = draws.draw(st.binary(max_size=6))
    path.write_bytes(forged(bytes(packed), data))
    load_and_step_or_refuse(path)


def unregistered(manifest):
    return {**manifest, "run": {**manifest["run"], "config": {"updater": {"type": "os.system"}}}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda m, d: forged(m, d, version=4), "format version 4.*upgrade"),
        (lambda m, d: forged(unregistered(m), d), "'os.system' is not a registered"),
        (lambda m, d: forged(b"\x91" * 5000 + b"\0", d), "not msgpack"),
        (lambda m, d: forged(b"\xdd\x00\x10\x00\x00" * 900 + bytes(2**20), d), "not msgpack"),
        (lambda m, d: b"PK\3\4" + bytes(99), "not an updaters checkpoint.*zip"),
        (lambda m, d: b'{"type": "Adam"}', "JSON"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(rich_file, content, message):
    path, manifest, data = rich_file
    path.write_bytes(content(manifest, data))
    with pytest.raises(up.CheckpointError, match=message):
        up.load(path)


def past_the_limit(opt):
    opt.iteration = 2**53
    opt.step()


@pytest.mark.parametrize(
    "spoil",
    [past_the_limit, lambda opt: setattr(opt, "extra", np.empty((0, 2**30, 2**30), bool))],
    ids=["counter", "shape"],
)
def test_a_file_that_would_not_load_never_replaces_one_that_does(spoil, path):
    (opt := small()).save(path)
    spoil(opt)
    with pytest.raises(up.CheckpointError, match="could not be loaded"):
        opt.save(path)
    assert up.load(path).iteration == 2


@pytest.mark.parametrize("spoiled", ["a", "b", "c", "d", "bd"])
def test_a_save_names_exactly_the_trained_weights_that_are_not_finite(spoiled, path):
    names = "a", "b", "mask", "c", "d"
    config = {"updater": up.Sgd(), "groups": [{"match": "mask", "frozen": True}]}
    opt = up.Optimizer(config, {name: np.ones(3) for name in names})
    for name in ("mask", *spoiled):
        opt.params[name][-1] = -np.inf
    with pytest.warns(up.UpdatersWarning, match="infinite weights") as caught:
        opt.save(path)
    assert [name for name in names if repr(name) in str(caught[0].message)] == [*spoiled]


def test_another_formats_model_is_not_replaced(tmp_path):
    header = b'{"__metadata__":{}}'
    for name, content in (
        ("dl4j", (RECORDED / "dl4j-runs" / "frozen.zip").read_bytes()),
        ("safetensors", len(header).to_bytes(8, "little") + header),
    ):
        (tmp_path / "model.bin").write_bytes(content)
        with pytest.raises(up.CheckpointError, match=f"interop.{name}.save"):
            small().save(tmp_path / "model.bin")
        assert (tmp_path / "model.bin").read_bytes() == content
    for name, adapter in (("new.zip", "dl4j"), ("new.SafeTensors", "safetensors")):
        with pytest.raises(up.CheckpointError, match=f"{adapter}.save"):
            small().save(tmp_path / name)
    assert os.listdir(tmp_path) == ["model.bin"]


def test_a_file_system_without_modes_does_not_fail_a_save(path, monkeypatch):
    def chmod(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    small(1).save(path)
    monkeypatch.setattr(os, "chmod", chmod)
    small(2).save(path)
    assert up.load(path).iteration == 2


@pytest.mark.parametrize(
    "lie",
    [
        {"parameters": dict.fromkeys(map(str, range(200_000)), 1)},
        {"learning_rates": [1] * 200_000},
        {"config": {"groups": [b""] * 200_000}},
        dict.fromkeys(map(str, range(200_000))),
    ],
    ids=["parameters", "list", "config", "keys"],
)
def test_a_manifest_with_many_faults_is_refused_in_little_memory(rich_file, lie):
    path, manifest, data = rich_file
    path.write_bytes(forged({**manifest, "run": manifest["run"] | lie}, data))

    def load():
        with pytest.raises(up.CheckpointError, match="invalid"):
            up.load(path)

    # Python's table of interned keys grows by what other tests have left in it, so it grows first.
    interned = [sys.intern(str(number)) for number in range(200_000)]
    assert extra_memory(load) < 40 * 2**20 and interned


def test_a_failed_save_leaves_the_callers_unbuffered_file_open():
    class Full(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    opt, file = up.Optimizer(up.Adam(), {"w": np.ones(3, np.float32)}), Full()
    with pytest.raises(up.CheckpointError, match="No space left"):
        opt.save(file)
    gc.collect()
    assert not file.closed


def test_an_unbuffered_file_gets_the_whole_checkpoint(tmp_path):
    opt = up.Optimizer(up.Adam(), {"w": np.ones(3, np.float32)})
    with open(tmp_path / "run.ckpt", "wb", buffering=0) as file:
        opt.save(file)
        assert not file.closed
    assert fingerprint(up.load(tmp_path / "run.ckpt")) == fingerprint(opt)
