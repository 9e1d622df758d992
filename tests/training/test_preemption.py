"""Signals, Ctrl-C, threads, forks and exit: nothing ever meets half a change."""

import contextlib
import copy
import itertools
import os
import shutil
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest
from helpers import ROOT, fingerprint, python, random_arrays, train

import updaters as up
from updaters.checkpoint import local

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR2"), reason="needs POSIX signals")

SHAPES = {"a.w": (2, 2), "b.w": (2, 2)}
GRADIENTS = random_arrays(SHAPES, 7)
PLAIN = {
    "updater": up.ScheduleFreeAdamW(),
    "plateau": {"window_size": 1, "patience": 0, "cooldown": 0, "best": 0},
}
DIVISIBLE = {
    "updater": up.AdagradDA(l1=0.1), "groups": [{"match": "b.*", "updater": up.Muon()}],
    "accumulate": 2, "ema": {"decay": 0.5},
}  # fmt: skip


def evaluate(opt, store):
    with opt.evaluating():
        pass


def save_in_background(opt, store):
    store.maybe_save(opt)
    store.wait()


def look(opt, store):
    opt.evaluation_params(), opt.learning_rate("a.w"), opt.step_count("a.w"), opt.layer("a")
    opt.updater("a.w"), repr(opt), store.paths(), store.best(), store.should_stop


CALLS = {
    "step": (PLAIN, lambda opt, store: opt.step(GRADIENTS)),
    "step from sums": (DIVISIBLE, lambda opt, store: opt.step(GRADIENTS, zero_grads=False)),
    "flush": (DIVISIBLE, lambda opt, store: opt.flush()),
    "set_learning_rate": (PLAIN, lambda opt, store: opt.set_learning_rate(0.5, "a.*")),
    "observe": (PLAIN, lambda opt, store: opt.observe(1.0)),
    "end_epoch": (PLAIN, lambda opt, store: opt.end_epoch()),
    "evaluating": (DIVISIBLE, evaluate),
    "catch_up": (DIVISIBLE, lambda opt, store: opt.catch_up()),
    "looking": (PLAIN, look),
    "rebuild": (PLAIN, lambda opt, store: opt.rebuild(opt.params)),
    "save": (PLAIN, lambda opt, store: opt.save(store.paths()[0].with_name("plain.ckpt"))),
    "restore": (
        DIVISIBLE,
        lambda opt, store: opt.restore(store.paths()[0].parent.parent / "first.ckpt"),
    ),
    "store.save": (PLAIN, lambda opt, store: store.save(opt)),
    "store.maybe_save": (PLAIN, save_in_background),
    "store.restore_latest": (PLAIN, lambda opt, store: store.restore_latest(opt)),
    "store.close": (PLAIN, lambda opt, store: store.close()),
}


@contextlib.contextmanager
def handling(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def signalled(call, number, handler, first=0, once=True):
    """Makes the call, with the signal raised at each function entry from the `first` on.

    With `once` that ends when the handler has run, and the next entry's number is returned.
    """
    watched = (str(ROOT / "updaters"), contextlib.__file__, threading.__file__)
    count, handled_at, busy = 0, None, False

    def profile(frame, event, _):
        nonlocal count
        if event == "call" and frame.f_code.co_filename.startswith(watched) and not busy:
            count += 1
            if count > first and not (once and handled_at):
                signal.raise_signal(number)

    def handle(*arguments):
        nonlocal handled_at, busy
        handled_at, busy = count, True
        try:
            handler(*arguments)
        finally:
            busy = False

    with handling(number, handle), contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)
    return handled_at


def future_of(opt):
    """Where a run ends up."""
    opt.step(GRADIENTS), opt.step(GRADIENTS)
    return repr(fingerprint(opt)) + repr(opt.evaluation_params().flat.tobytes())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in generators
@pytest.mark.parametrize(("config", "call"), CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("skipped", [20, pytest.param(0, marks=pytest.mark.slow)])
def test_a_saving_handler_and_then_ctrl_c_at_every_function_entry(
    config, call, skipped, tmp_path, monkeypatch
):
    monkeypatch.setattr(local, "_sync", lambda descriptor: None)  # durability is not at stake here
    monkeypatch.setattr(local, "sync_directory", lambda directory: None)
    opt = train(up.Optimizer(config, random_arrays(SHAPES)), 2)
    first = up.Checkpoints(tmp_path / "first").save(opt)
    opt.save(tmp_path / "first.ckpt")
    opt.step({"a.w": up.SparseRows([0], [[1.0, 2.0]])})
    opt.save(start := tmp_path / "start.ckpt")

    def begin():
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        shutil.copytree(first.parent, tmp_path / "store")
        opt.restore(start)
        if config is PLAIN:  # so that the call meets a step that holds no signals
            opt.step({})
        options = {"keep_last": 3, "keep_best": "loss", "every_iterations": 1, "background": True}
        return up.Checkpoints(tmp_path / "store", **options)

    store = begin()
    before = future_of(copy.deepcopy(opt))
    call(opt, store)
    allowed, checked = {before, future_of(copy.deepcopy(opt))}, set()

    def check(path):
        if (content := path.read_bytes().replace(path.name.encode(), b"")[32:]) not in checked:
            assert future_of(up.load(path)) in allowed
            checked.add(content)

    def save(*_):
        check(store.save(opt))

    store = begin()
    signalled(partial(call, opt, store), signal.SIGUSR2, save, once=False)
    assert checked and future_of(opt) in allowed

    entry = 0
    while entry is not None:
        store = begin()
        entry = signalled(
            partial(call, opt, store), signal.SIGINT, signal.default_int_handler, entry
        )
        entry = entry and entry + skipped
        store.save(opt)
        for path in store.paths()[1:]:
            check(path)
        assert {*os.listdir(tmp_path / "store")} - {"plain.ckpt"} == {x.name for x in store.paths()}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_never_meets_a_step_that_helpers_have_begun(path):
    up.set_num_threads(2)
    opt, seen = up.Optimizer(up.NoOp(), {"w": np.zeros(600_000)}), set()
    opt.grads.flat = -1
    opt.step()

    def look(*_):
        threading.Event().wait(0.002)  # time for a helper to get going
        seen.add(opt.params.flat.min() == opt.params.flat.max() == opt.iteration)

    signalled(opt.step, signal.SIGUSR2, look, once=False)
    assert seen == {True} and opt.iteration == 2


def test_a_handler_that_would_disturb_a_save_is_refused_and_the_save_is_whole(path, monkeypatch):
    opt = train(up.Optimizer(up.Adam(), random_arrays(SHAPES)), 1)
    monkeypatch.setattr(local, "_sync", lambda descriptor: signal.raise_signal(signal.SIGUSR2))

    def step(*_):
        with pytest.raises(up.UpdatersError, match="in the middle of a save"):
            opt.step()

    with handling(signal.SIGUSR2, step):
        opt.save(path)
    assert fingerprint(up.load(path)) == fingerprint(opt) and opt.iteration == 1


def test_a_handlers_save_does_not_bury_the_run_that_is_being_resumed(tmp_path):
    store, fresh = up.Checkpoints(tmp_path, keep_last=1), up.Optimizer(up.Adam(), GRADIENTS)
    store.save(train(copy.deepcopy(fresh), 3))

    signalled(
        lambda: store.restore_latest(fresh),
        signal.SIGUSR2,
        lambda *_: store.save(fresh),
        first=1,
        once=False,
    )
    assert up.load(store.paths()[-1]).iteration == fresh.iteration == 3


def test_a_save_while_evaluating_stores_the_training_weights(path):
    opt = up.Optimizer({"updater": up.NoOp(), "ema": {"decay": 0.5}}, {"w": 0.0})
    opt.step({"w": -2.0})
    with opt.evaluating():
        opt.save(path)
        assert opt.params["w"] == 1
    assert up.load(path).params["w"] == 2 and up.load(path).evaluation_params()["w"] == 1


def test_a_store_saves_and_asks_to_stop_after_its_signal(tmp_path):
    opt, own = up.Optimizer(up.Sgd(), {"w": 0.0}), []
    with handling(signal.SIGTERM, handler := lambda *_: own.append(1)):
        with up.Checkpoints(tmp_path, stop_on=[signal.SIGTERM, "SIGINT"], background=True) as store:
            for step in itertools.count():
                opt.step()
                if step == 3:
                    signal.raise_signal(signal.SIGTERM)
                if saved := store.maybe_save(opt):
                    break
                assert not store.should_stop
            assert store.should_stop and up.load(saved).iteration == 4 and own == [1]
            signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGTERM) is handler
    with pytest.raises(up.ConfigError, match="can be caught"):
        up.Checkpoints(tmp_path, stop_on=signal.SIGKILL)


def test_threads_that_step_and_save_take_turns(tmp_path):
    opt = up.Optimizer(up.NoOp(), {"w": np.zeros((20_000, 16))})

    def step(rows):
        for _ in range(100):
            opt.step({"w": up.SparseRows(np.arange(rows), -np.ones((rows, 16)))})

    threads = [threading.Thread(target=step, args=(rows,)) for rows in (2, 20_000)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        opt.save(tmp_path / "run.ckpt")
        saved = up.load(tmp_path / "run.ckpt")
        assert (saved.params["w"][:2] == saved.iteration).all() and np.ptp(
            saved.params["w"][2:]
        ) == 0
    assert (opt.params["w"][0, 0], opt.params["w"][-1, -1]) == (200, 100)


class Failing(up.TensorRule):
    def update(self, w, g, state, clock):
        if g.sum() == 13:
            raise ZeroDivisionError("unlucky")
        return g


def test_a_rule_that_raises_in_mid_step_stops_saves_until_a_restore(path, backend):
    up.register(Failing)
    opt = up.Optimizer(Failing(), {"a": 0.0, "b": 0.0})
    opt.save(path)
    with pytest.raises(ZeroDivisionError):
        opt.step({"a": 1.0, "b": 13.0})
    for torn in (opt, opt.rebuild(opt.params)[0]):
        with pytest.raises(up.CheckpointError, match="unlucky.*Restore"):
            torn.save(path)
    opt.restore(path)
    opt.save(path)
    assert not up.load(path).params.flat.any()


SETUP = """
import atexit, os, resource, signal, threading, numpy as np, updaters as up
opt = up.Optimizer(up.Adam(), {"w": np.ones(2_000_000)})
store = up.Checkpoints("run", every_seconds=0, background=True)
"""


@pytest.mark.parametrize("in_a_child", [False, True])
def test_a_failed_last_save_fails_the_program_after_its_clean_up(tmp_path, in_a_child):
    script = """def main():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    store.maybe_save(opt)
"""
    child = """(child := __import__("multiprocessing").get_context("fork").Process(target=main)).start()
child.join()
raise SystemExit(child.exitcode)"""
    first = "import atexit; atexit.register(print, 'cleaned up', flush=True)"
    script = first + SETUP + script + (child if in_a_child else "main()")
    done = python("-c", script, cwd=tmp_path, check=False)
    assert done.returncode and done.stdout == "cleaned up\n"
    assert done.stderr.startswith("updaters: a background save failed: cannot write")


def test_a_forked_child_leaves_its_parents_save_alone(tmp_path):
    script = """store.maybe_save(opt)
if not os.fork():
    signal.alarm(20)
    store.close(), opt.save("child.ckpt")
    raise SystemExit
assert os.wait()[1] == 0
store.close()
assert len(store.paths()) == 1"""
    python("-c", SETUP + script, cwd=tmp_path)


@pytest.mark.parametrize(
    "when",
    [
        "atexit.register(work)",
        "threading.Thread(target=lambda: work(threading.main_thread().join())).start()",
    ],
)
def test_saves_and_loads_work_as_python_exits(when, tmp_path):
    script = f"""def work(_=None):
    print(up.load(store.maybe_save(opt)).params.flat.size, store.restore_latest(opt))
{when}"""
    assert python("-c", SETUP + script, cwd=tmp_path).stdout == "2000000 True\n"
