"""A directory belongs to one run, and `frozen=False` leaves out only what a restart will have."""

import copy
import pickle
import shutil
import threading

import numpy as np
import pytest
from helpers import ROOT, fingerprint, train

import updaters as up
from updaters.checkpoint import container

ANOTHERS = "another run's.*restore_latest.*overwrite=True"


def new(iteration=0, value=1.0):
    opt = up.Optimizer(up.Adam(), {"w": np.full(2, value)})
    opt.iteration = iteration
    return opt


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def iterations(folder):
    return [up.load(path).iteration for path in up.Checkpoints(folder).paths()]


@pytest.mark.parametrize("iteration", [5, 10, 20])
@pytest.mark.parametrize("options", [{}, {"keep_last": 1}, {"background": True}])
def test_a_script_that_starts_again_is_refused_before_its_first_save(tmp_path, iteration, options):
    first = up.Checkpoints(tmp_path, every_iterations=10, **options)
    first.save(new(10))
    before = contents(tmp_path)
    for store in (first, up.Checkpoints(tmp_path, every_iterations=1000, **options)):
        with pytest.raises(up.CheckpointError, match=ANOTHERS):
            store.save(new(iteration))
    with pytest.raises(up.CheckpointError, match=ANOTHERS):
        store.maybe_save(new(1))
    assert contents(tmp_path) == before


def test_overwrite_deletes_the_other_run_once_its_own_first_file_is_whole(tmp_path, monkeypatch):
    old, store = new(), up.Checkpoints(tmp_path, keep_best="loss")
    for old.iteration in (10, 20):
        store.save(old, metrics={"loss": 0})
    opt, store = new(), up.Checkpoints(tmp_path, keep_best="loss", overwrite=True)
    assert not store.restore_latest(opt)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(container, "write", lambda *_: 1 / 0)
        store.save(opt)
    assert iterations(tmp_path) == [10, 20]
    for opt.iteration in (1, 2):
        store.save(opt, metrics={"loss": opt.iteration})
    assert iterations(tmp_path) == [1, 2] and store.best() == store.paths()[0]
    assert store.restore_latest(new())
    with pytest.raises(up.CheckpointError, match=ANOTHERS):
        store.save(new(3))


def test_of_two_runs_that_start_together_one_is_refused(tmp_path, monkeypatch):
    writing, go, write = threading.Event(), threading.Event(), container.write

    def held(*arguments):
        writing.set()
        assert go.wait(60)
        return write(*arguments)

    monkeypatch.setattr(container, "write", held)
    with up.Checkpoints(tmp_path, every_iterations=1, background=True) as first:
        first.maybe_save(new(1))
        assert writing.wait(60)
        threading.Timer(0.05, go.set).start()
        with pytest.raises(up.CheckpointError, match=ANOTHERS):
            up.Checkpoints(tmp_path).save(new(2))
    assert iterations(tmp_path) == [1] and len(contents(tmp_path)) == 1


def test_of_two_runs_that_resume_one_directory_only_the_first_to_save_goes_on(tmp_path):
    up.Checkpoints(tmp_path).save(new(1))
    (a, first), (b, second) = runs = [(new(), up.Checkpoints(tmp_path)) for _ in range(2)]
    for opt, store in runs:
        assert store.restore_latest(opt)
    first.save(train(a, 1))
    with pytest.raises(up.CheckpointError, match=ANOTHERS):
        second.save(train(b, 2))
    first.save(train(a, 1))
    assert iterations(tmp_path) == [1, 2, 3]


def restored(path):
    (opt := new()).restore(path)
    return opt


@pytest.mark.parametrize(
    "descend",
    [
        lambda opt, first, elsewhere: up.load(first),
        lambda opt, first, elsewhere: restored(shutil.copy(first, elsewhere)),
        lambda opt, first, elsewhere: opt.save(elsewhere) or restored(elsewhere),
        lambda opt, first, elsewhere: restored(up.Checkpoints(elsewhere).save(opt)),
        lambda opt, first, elsewhere: opt.rebuild(opt.params, config=up.Sgd())[0],
        lambda opt, first, elsewhere: copy.deepcopy(opt),
        lambda opt, first, elsewhere: pickle.loads(pickle.dumps(opt)),
    ],
    ids=[
        "an earlier file",
        "a copy",
        "a plain save",
        "a second store",
        "rebuilt",
        "copied",
        "pickled",
    ],
)
def test_a_run_that_came_from_the_directory_goes_on_in_it(tmp_path, descend):
    opt, store = new(), up.Checkpoints(tmp_path / "run")
    first, _ = (store.save(opt) for opt.iteration in (1, 2))
    later = descend(opt, first, tmp_path / "elsewhere")
    for later.iteration in (3, 4):
        up.Checkpoints(tmp_path / "run", keep_last=2).save(later)
    assert iterations(tmp_path / "run") == [3, 4]


def test_two_runs_that_began_from_one_base_are_two(tmp_path):
    base = up.Checkpoints(tmp_path / "base").save(opt := new(5))
    for folder, first in (("tuned", restored(base)), ("same process", opt)):
        up.Checkpoints(tmp_path / folder).save(train(first, 2))
        with pytest.raises(up.CheckpointError, match=ANOTHERS):
            up.Checkpoints(tmp_path / folder).save(train(restored(base), 3))


def test_a_directory_of_an_earlier_release_is_resumed_and_is_no_new_runs(tmp_path):
    shutil.copy(
        ROOT / "state" / "v2" / "rules.ckpt", old := tmp_path / "save-000001-iteration-3.ckpt"
    )
    with pytest.raises(up.CheckpointError, match=ANOTHERS):
        up.Checkpoints(tmp_path).save(new(9))
    up.Checkpoints(tmp_path).save(train(up.load(old), 1))
    assert iterations(tmp_path) == [3, 4]


def test_a_run_that_is_taken_over_for_each_save_as_from_jax_is_one(tmp_path):
    def taken_over(iteration):
        layout = up.Layout(up.Sgd(), {"w": 1})
        return up.Optimizer.from_buffers(
            layout, params=np.ones(1), initialize=False, iteration=iteration
        )

    store = up.Checkpoints(tmp_path)
    for iteration in (10, 20):
        store.save(taken_over(iteration))
    for each, iteration in ((store, 10), (up.Checkpoints(tmp_path), 30)):
        with pytest.raises(up.CheckpointError, match=ANOTHERS):
            each.save(taken_over(iteration))
    up.load(store.paths()[-1])
    up.Checkpoints(tmp_path).save(taken_over(30))
    assert iterations(tmp_path) == [10, 20, 30]


def test_equal_runs_that_no_store_has_saved_give_equal_files(tmp_path):
    train(new(), 2).save(tmp_path / "a")
    train(new(), 1).save(tmp_path / "b")
    train(restored(tmp_path / "b"), 1, start=1).save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


START = {"base.w": np.ones(1000), "body.w": np.ones(1000), "head.w": np.ones(3)}
FROZEN = {"updater": up.Adam(), "groups": [{"match": ["base.*", "body.*"], "frozen": True}]}


def trained_and_then_frozen(store):
    opt = train(up.Optimizer({**FROZEN, "groups": [{"match": "base.*", "frozen": True}]}, START), 1)
    return opt.rebuild(opt.params, config=FROZEN)[0]


def written_to(store):
    opt = train(up.Optimizer(FROZEN, START), 1)
    opt.params["body.w"] *= 0.99
    return opt


def written_to_in_one_place(store):
    store.save(opt := up.Optimizer(FROZEN, START))
    opt.params["body.w"][1] = 0
    return opt


def resumed(store):
    store.save(trained_and_then_frozen(store))
    store.restore_latest(opt := up.Optimizer(FROZEN, START))
    return opt


@pytest.mark.parametrize(
    "make", [trained_and_then_frozen, written_to, written_to_in_one_place, resumed]
)
def test_frozen_weights_that_have_changed_stay_in_a_checkpoint(tmp_path, make):
    store = up.Checkpoints(tmp_path, keep_last=1, frozen=False)
    opt = copy.deepcopy(make(store)) if make is resumed else make(store)
    path = store.save(train(opt, 1))
    store.restore_latest(restarted := up.Optimizer(FROZEN, START))
    assert fingerprint(restarted) == fingerprint(opt)
    assert 8000 < path.stat().st_size < 16000  # the base is still left out


def test_frozen_weights_that_came_from_a_checkpoint_stay_too(tmp_path):
    up.Optimizer(FROZEN, {name: 2 * x for name, x in START.items()}).save(tmp_path / "tuned.ckpt")
    (opt := up.Optimizer(FROZEN, START)).restore(tmp_path / "tuned.ckpt")
    assert (
        up.load(up.Checkpoints(tmp_path / "run", frozen=False).save(opt)).params.flat == 2
    ).all()


def test_a_best_at_a_scheduled_iteration_does_not_count_twice_towards_keep_every(tmp_path):
    opt = new()
    with up.Checkpoints(
        tmp_path, keep_last=1, keep_every=2, keep_best="loss", every_iterations=10
    ) as store:
        for opt.iteration in range(10, 61, 10):
            store.maybe_save(opt)
            store.maybe_save(opt, metrics={"loss": 1 / opt.iteration})
    assert iterations(tmp_path) == [20, 40, 60]


def test_closing_does_not_pair_a_later_step_with_the_extra_of_an_earlier_one(tmp_path):
    up.Checkpoints(tmp_path).save(new(20), extra={"epoch": 2})
    with up.Checkpoints(tmp_path, keep_last=1, every_iterations=20) as store:
        store.restore_latest(opt := new())
        store.maybe_save(train(opt, 10), extra={"epoch": 3})
        train(opt, 7)
    assert iterations(tmp_path) == [20]
