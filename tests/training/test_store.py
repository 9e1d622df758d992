"""A directory of checkpoints."""

import math
import shutil
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import updaters as up
from updaters.checkpoint import container, health


@pytest.fixture
def opt():
    return up.Optimizer(up.Adam(), {"w": np.ones(100)})


def iterations(store):
    return [up.load(path).iteration for path in store.paths()]


def spoil(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(("minimize", "best"), [(True, 20), (False, 30)])
def test_it_keeps_the_last_every_kth_and_the_best_across_restarts(tmp_path, opt, minimize, best):
    for number, loss in enumerate([math.nan, 1, 9, 5, 5, 5, 5], start=1):
        store = up.Checkpoints(
            tmp_path / "a" / "b", keep_last=2, keep_every=4, keep_best="loss", minimize=minimize
        )
        opt.iteration = 10 * number
        store.save(opt, metrics={"loss": loss})
    assert iterations(store) == [best, 40, 60, 70]
    assert up.load(store.best()).iteration == best
    with pytest.raises(up.ConfigError, match="'loss'"):
        store.save(opt, metrics={"accuracy": 1})


def test_it_saves_at_its_intervals(tmp_path, opt, monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    intervals = {"iterations": 4, "epochs": 2, "seconds": 50}
    stores = [
        up.Checkpoints(tmp_path / unit, **{f"every_{unit}": n}) for unit, n in intervals.items()
    ]
    for step in range(1, 13):
        opt.iteration, opt.epoch, now = step, step // 3, 10 * step
        for store in stores * 2:
            store.maybe_save(opt)
    assert [iterations(store) for store in stores] == [[4, 8, 12], [6, 12], [5, 10]]


def test_it_falls_back_past_damage_and_never_prunes_the_last_good_file(tmp_path, opt):
    store = up.Checkpoints(tmp_path, keep_last=2)
    assert store.restore_latest(opt) is False
    for opt.iteration in (1, 2):
        newest = store.save(opt)
    spoil(newest)
    with pytest.warns(up.UpdatersWarning, match=newest.name):
        assert store.restore_latest(opt) is True
    assert opt.iteration == 1
    opt.iteration = 3
    store.save(opt)
    first, _, last = store.paths()
    spoil(first)
    spoil(last)
    with pytest.raises(up.CheckpointError, match="every checkpoint"):
        store.restore_latest(opt)


def test_a_mismatch_is_not_mistaken_for_damage(tmp_path, opt):
    store = up.Checkpoints(tmp_path)
    store.save(opt)
    store.save(opt.rebuild(opt.params, config=up.Sgd())[0])
    with pytest.raises(up.CheckpointError, match="another config"):
        store.restore_latest(opt)


def test_a_run_that_was_rolled_back_resumes_from_its_last_save(tmp_path, opt):
    store = up.Checkpoints(tmp_path, keep_last=1)
    for opt.iteration in (50, 20):
        store.save(opt)
    assert iterations(store) == [20]


def test_other_peoples_files_stay(tmp_path, opt):
    store = up.Checkpoints(tmp_path, keep_last=1)
    first = store.save(opt)
    shutil.copy(first, tmp_path / "best.ckpt")
    shutil.copy(first, tmp_path / "save-000000-iteration-7.ckpt")
    opt.save(tmp_path / "save-000000-iteration-8.ckpt")
    for name in ("save-000000-iteration-9.ckpt", "notes.tmp", ".other.ckpt.0123456789abcdef.tmp"):
        (tmp_path / name).write_text("mine")
    others = set(tmp_path.iterdir()) - {first}
    second = store.save(opt)
    assert set(tmp_path.iterdir()) == others | {second}


@pytest.fixture
def gate(monkeypatch):
    """Holds every write back until it is set, and then fails it if `error` is."""
    event, write = threading.Event(), container.write
    event.error = None

    def held(*arguments):
        assert event.wait(60)
        if event.error:
            raise event.error
        return write(*arguments)

    monkeypatch.setattr(container, "write", held)
    return event


def test_a_background_save_holds_the_run_as_it_was(tmp_path, opt, gate):
    opt.iteration, history = 1, [np.ones(2)]
    with up.Checkpoints(tmp_path, every_iterations=1, background=True) as store:
        path = store.maybe_save(opt, extra=history)
        opt.params.flat = history[0][:] = 5
        history.append(1)
        assert not path.exists()
        gate.set()
    loaded = up.load(path)
    assert (loaded.params.flat == 1).all() and np.array_equal(loaded.extra, [[1, 1]])


@pytest.mark.parametrize("next_call", [lambda s, opt: s.save(opt), lambda s, opt: s.close()])
def test_a_failed_background_save_is_raised_and_prunes_nothing(tmp_path, opt, gate, next_call):
    gate.set()
    store = up.Checkpoints(tmp_path, keep_last=1, every_iterations=1, background=True)
    store.save(opt)
    opt.iteration, gate.error = 1, up.CheckpointError("disk full")
    store.maybe_save(opt)
    with pytest.raises(up.CheckpointError, match="disk full"):
        next_call(store, opt)
    assert iterations(store) == [0]


def test_a_second_save_of_one_iteration_does_not_push_an_earlier_one_out(tmp_path, opt):
    store = up.Checkpoints(tmp_path, keep_last=2)
    for opt.iteration in (1, 2, 2):
        store.save(opt)
    assert iterations(store) == [1, 2]


def test_the_last_finite_checkpoint_is_kept_and_preferred(tmp_path, opt):
    store = up.Checkpoints(tmp_path, keep_last=2, every_iterations=1, background=True)
    opt.iteration = 1
    store.save(opt)
    opt.params["w"][7] = np.inf
    for opt.iteration in (2, 3, 4):
        with pytest.warns(up.UpdatersWarning, match="saved with NaN or infinite weights in 'w'"):
            store.maybe_save(opt)
            store.wait()
    finite, _, newest = store.paths()
    with pytest.warns(up.UpdatersWarning, match=f"non-finite weights: '{newest.name}'"):
        assert up.Checkpoints(tmp_path).restore_latest(opt) and opt.iteration == 1
    finite.unlink()
    with pytest.warns(up.UpdatersWarning, match="had diverged"):
        assert up.Checkpoints(tmp_path).restore_latest(opt) and opt.iteration == 4


def test_a_file_without_a_current_hint_is_scanned_and_a_frozen_mask_is_no_divergence(
    tmp_path, opt, monkeypatch
):
    masked = up.Optimizer(
        {"updater": up.Sgd(), "groups": [{"match": "m", "frozen": True}]}, {"m": -np.inf, "w": 1.0}
    )
    store = up.Checkpoints(tmp_path)
    store.save(masked)
    monkeypatch.setattr(health, "hint", lambda names, iteration: {"names": [], "iteration": -1})
    masked.params["w"], masked.iteration = np.nan, 1
    with pytest.warns(up.UpdatersWarning, match="in 'w':"):
        newest = store.save(masked)
    with pytest.warns(up.UpdatersWarning, match="had diverged"):
        up.load(newest)
    with pytest.warns(up.UpdatersWarning, match="past newer"):
        assert store.restore_latest(masked) and masked.params["w"] == 1


@pytest.mark.parametrize("name", ["best.ckpt", "model.bin"])
def test_a_checkpoint_that_no_store_named_is_not_passed_over(tmp_path, opt, name):
    (tmp_path / "notes.txt").write_text("no checkpoint")
    assert not up.Checkpoints(tmp_path).restore_latest(opt)
    opt.save(tmp_path / name)
    with pytest.raises(up.CheckpointError, match=f"restore.*{name}.*overwrite=True"):
        up.Checkpoints(tmp_path).restore_latest(opt)
    assert not up.Checkpoints(tmp_path, overwrite=True).restore_latest(opt)
    opt.restore(tmp_path / name)
    assert not up.Checkpoints(tmp_path).restore_latest(opt)


@pytest.mark.parametrize("name", ["loss", "val_loss", "eval/loss", "loss/val", "valLoss", "WER"])
def test_a_loss_needs_no_direction(tmp_path, opt, name):
    store = up.Checkpoints(tmp_path, keep_best=name)
    for opt.iteration in (1, 2):
        store.save(opt, metrics={name: opt.iteration})
    assert store.best() == store.paths()[0]


@pytest.mark.parametrize(
    "name", ["accuracy", "val", "neg_log_loss", "loss_scale", "error_free", ""]
)
def test_any_other_metric_does(tmp_path, name):
    with pytest.raises(up.ConfigError, match="minimize=False if higher"):
        up.Checkpoints(tmp_path, keep_best=name)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, [10, 14, 20, 30, 40]), ({"keep_last": 1, "keep_every": 2}, [14, 20, 40])],
)
def test_a_new_best_is_saved_between_saves_and_takes_no_place_of_theirs(
    tmp_path, opt, options, kept, background
):
    options |= {"keep_best": "score", "minimize": False, "every_iterations": 10}
    for steps in (range(1, 21), range(21, 41)):
        with up.Checkpoints(tmp_path, background=background, **options) as store:
            store.restore_latest(opt)
            for opt.iteration in steps:
                score = {"score": -abs(opt.iteration - 14)}
                store.maybe_save(opt, metrics=score if opt.iteration % 7 == 0 else None)
    assert iterations(store) == kept and up.load(store.best()).iteration == 14


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_a_store_that_was_never_due_saves_when_it_closes(tmp_path, opt, error):
    for steps in (range(1, 4), range(4, 6), [5]):
        with suppress(KeyboardInterrupt), up.Checkpoints(tmp_path, every_epochs=1) as store:
            store.restore_latest(opt)
            for opt.iteration in steps:
                assert store.maybe_save(opt, extra=opt.iteration) is None
            if error:
                raise error
    assert [up.load(path).extra for path in store.paths()] == [3, 5]


def test_a_metric_that_a_step_has_not_measured_is_none(tmp_path):
    opt = up.Optimizer(up.Sgd(), {"w": np.ones(1)})
    store = up.Checkpoints(tmp_path, every_iterations=3, keep_best="val_loss", keep_last=1)
    for opt.iteration in range(1, 10):
        store.maybe_save(opt, metrics={"loss": 1, "val_loss": {4: 0.1, 8: 0.2}.get(opt.iteration)})
    assert [up.load(x).iteration for x in (store.best(), store.paths()[-1])] == [4, 9]
    with pytest.raises(up.ConfigError, match="pass 'val_loss': None"):
        store.save(opt, metrics={"loss": 1})
