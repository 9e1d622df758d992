"""Two ranks that each hold a whole run, and save it. Each check forks them anew, which is quick.

PYTHONPATH=tests/support python tests/workers/replicas_worker.py FOLDER [CHECK...]
"""

import datetime
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

from updaters.training.run import run_of

os.environ.update(GLOO_SOCKET_IFNAME="lo", UPDATERS_BACKEND="reference", OMP_NUM_THREADS="1")

import fsspec
import pytest
import torch
import torch._dynamo  # or each fork would import it again
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import updaters as up
from updaters.interop import torch as ut

warnings.simplefilter("error", up.UpdatersWarning)
STEPS = 24


class WithoutLocks(LocalFileSystem):
    """A folder that is reached as object storage is."""

    protocol = "far"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("far://"))


fsspec.register_implementation("far", WithoutLocks)


def start(work, disks=1, store=None):
    """Returns the ranks' exit codes. As torchrun does, it ends one when the other has died."""
    meeting = tempfile.mktemp(dir=FOLDER)

    def main(rank):
        own = dist.FileStore(meeting, 2) if store is None else store()
        limit = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=2, timeout=limit)
        (disk := Path(f"disk{rank % disks}")).mkdir(exist_ok=True)
        os.chdir(disk)
        work(rank)
        dist.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[x]) for x in (0, 1)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + 50
    while any(x.is_alive() for x in ranks) and not any(x.exitcode for x in ranks):
        time.sleep(0.01)
        if hangs := time.monotonic() > deadline:
            break
    codes = [x.exitcode for x in ranks]
    for rank in ranks:
        rank.kill()
        rank.join()
    assert not hangs
    return codes


def on_both(work, disks=1):
    assert start(work, disks) == [0, 0]


def replica(rank, *middle, wrapped=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), *middle, nn.Linear(8, 1))
    parallel = DistributedDataParallel(model)
    torch.manual_seed(100 + rank)
    return parallel, ut.Optimizer(parallel if wrapped else model, up.AdamW(learning_rate=0.01))


def step(model, optimizer, rank):
    batch = torch.arange(12.0).view(4, 3).add(7 * rank + optimizer.inner.iteration).sin()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def weights(model):
    return b"".join(x.detach().numpy().tobytes() for x in model.parameters())


def in_order(rank, first, action):
    for turn in (first, 1 - first):
        if rank == turn:
            action()
        dist.barrier()


def die_at_call(count):
    """In the middle of some save."""
    calls = iter(range(count))

    def dying(function):
        def call(*arguments, **options):
            if next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("fsync", "replace", "unlink", "fstat"):
        setattr(os, name, dying(getattr(os, name)))


def check_random_saves_delays_kills_and_restarts():
    def unbroken(rank):
        model, optimizer = replica(rank)
        for _ in range(STEPS):
            step(model, optimizer, rank)
        (FOLDER / "unbroken").write_bytes(weights(model))

    on_both(unbroken)
    for seed in range(8):
        os.chdir(tempfile.mkdtemp(dir=FOLDER))
        disks, kills = 1 + seed % 2, 0
        while (codes := start(lambda rank: attempt(rank, seed, kills), disks)) != [0, 0]:  # noqa: B023
            assert -signal.SIGKILL in codes, f"seed {seed}: {codes}"
            kills += 1
        assert kills >= 2, seed
        for disk in Path().glob("disk*"):
            assert sorted(os.listdir(disk)) == ["last.ckpt", "run"], seed
            # A rank keeps the file that it is writing, though the other has saved that step again.
            left = [up.load(x).iteration for x in (disk / "run").iterdir()]
            assert left in ([STEPS], [STEPS] * (3 - disks)), seed


def attempt(rank, seed, kills):
    shared, own = random.Random(f"{seed} {kills}"), random.Random(f"{seed} {kills} {rank}")
    model, optimizer = replica(rank)
    with up.Checkpoints("run", keep_last=1, every_iterations=3, background=seed % 4 > 1) as store:
        store.restore_latest(optimizer)
        promised = [int(x.suffix[1:]) for x in Path("..").glob("saved.*")]
        assert optimizer.inner.iteration >= max(promised, default=0)
        if (shared.randrange(2), count := shared.randrange(25))[0] == rank and kills < 3:
            die_at_call(count)
        while (now := optimizer.inner.iteration + 1) <= STEPS:
            step(model, optimizer, rank)
            time.sleep(own.choice([0, 0, 0.003, 0.02]))
            callers, kind = shared.choice([[0], [1], [0, 1], [0, 1]]), shared.random()
            if kind < 0.3 and rank in callers:
                optimizer.save("last.ckpt")
                assert up.load("last.ckpt").iteration == now
            elif kind < 0.5 and rank in callers:
                assert up.load(store.save(optimizer)).iteration == now
                Path(f"../saved.{now}").touch()
            else:
                store.maybe_save(optimizer)
        optimizer.save("last.ckpt")
        store.save(optimizer)
    dist.barrier()
    assert weights(model) == (FOLDER / "unbroken").read_bytes()


def check_rank_zero_wins_whoever_comes_first():
    def work(rank):
        model, optimizer = replica(rank)
        for prefix in ("", f"far://{os.getcwd()}/far-"):
            store = up.Checkpoints(f"{prefix}run", keep_last=1, keep_best="loss")
            for first, losses in ((1, (1, 5)), (1, (2, 0)), (0, (3, 0))):
                step(model, optimizer, rank)
                metrics = {"loss": losses[rank]}
                in_order(rank, first, lambda: store.save(optimizer, metrics=metrics, extra=rank))  # noqa: B023
                in_order(rank, first, lambda: optimizer.save(f"{prefix}last.ckpt", extra=rank))  # noqa: B023
                assert up.load(f"{prefix}last.ckpt").extra == 0
            now, files = optimizer.inner.iteration, [up.load(x) for x in store.paths()]
            assert [(x.iteration, x.extra) for x in files] == [(now - 2, 0), (now, 0)]
            assert store.best() == store.paths()[0]
        means = [torch.empty(8), torch.empty(8)]
        dist.all_gather(means, model.module[1].running_mean)
        optimizer.restore("far-last.ckpt")
        assert model.module[1].running_mean.equal(means[0]) and not means[0].equal(means[1])

    on_both(work)


def check_ranks_that_save_at_once_to_a_place_without_locks():
    def work(rank):
        model, optimizer = replica(rank)
        for _ in range(10):
            step(model, optimizer, rank)
            optimizer.save(url := f"far://{os.getcwd()}/last.ckpt", extra=rank)
            dist.barrier()
            assert up.load(url).extra == 0 and os.listdir() == ["last.ckpt"]

    on_both(work)


def check_stages_cannot_overwrite_each_other():
    def work(rank):
        for name, first in ((f"stage{rank}", 0), (f"stage{rank}", 1), ("alike", 0), ("alike", 1)):
            torch.manual_seed(rank + 2 * first)
            optimizer = ut.Optimizer(nn.ModuleDict({name: nn.Linear(2, 2)}), up.AdamW())
            path = f"{name[:5]}{first}"

            def save(optimizer=optimizer, path=path, first=first):
                for call in (optimizer.save, lambda x: up.Checkpoints(f"{x}.d").save(optimizer)):
                    if rank == first:
                        call(path)
                        continue
                    with pytest.raises(up.CheckpointError, match="of its own|another run's"):
                        call(path)

            in_order(rank, first, save)
            if rank == first:
                assert up.load(path).params.flat.tolist() == optimizer.inner.params.flat.tolist()

    on_both(work)


def check_a_second_run_of_one_job_is_refused_on_every_rank():
    def work(rank):
        model, optimizer = replica(rank)
        step(model, optimizer, rank)
        up.Checkpoints("run", keep_last=1).save(optimizer)
        _, second = replica(rank)
        with pytest.raises(up.CheckpointError, match="another run's"):
            up.Checkpoints("run", keep_last=1).save(second)
        dist.barrier()
        store = up.Checkpoints("run", overwrite=True)
        in_order(rank, 1, lambda: store.save(second))
        assert [up.load(x).iteration for x in store.paths()] == [0]

    on_both(work)


def check_a_rank_that_is_behind_does_not_bury_a_later_save():
    def work(rank):
        torch.manual_seed(0)
        optimizer, store = (
            ut.Optimizer(nn.Linear(1, 1), up.Sgd()),
            up.Checkpoints("run", keep_last=1),
        )

        def save():
            for optimizer.inner.iteration in (1, 2)[: 2 - rank]:
                assert up.load(store.save(optimizer)).iteration == optimizer.inner.iteration

        in_order(rank, 0, save)
        assert up.load(store.paths()[-1]).iteration == 2

    on_both(work)


def check_each_rank_gets_its_own_dropout_back():
    def train(rank, steps, callers=()):
        model, optimizer = replica(rank, nn.Dropout())
        store = up.Checkpoints(f"run{len(callers)}", keep_last=1)
        seeded = torch.get_rng_state()
        if store.restore_latest(optimizer) and rank not in callers:
            assert torch.get_rng_state().equal(seeded)
        while optimizer.inner.iteration < steps:
            step(model, optimizer, rank)
            if rank in callers:
                store.save(optimizer)
        dist.barrier()
        return weights(model)

    def work(rank):
        train(rank, 3, (0, 1)), train(rank, 3, (0,))
        assert train(rank, 6, (0, 1)) == train(rank, 6) != train(rank, 6, (0,))
        assert len([*Path("run2").rglob("*.generators")]) <= 1

    for disks in (1, 2):
        os.chdir(tempfile.mkdtemp(dir=FOLDER))
        on_both(work, disks)


def check_disks_that_differ_are_brought_together_or_refused():
    def save(rank):
        model, optimizer = replica(rank)
        for _ in range(2):
            step(model, optimizer, rank)
            if rank or optimizer.inner.iteration == 1:
                up.Checkpoints("run", keep_last=1).save(optimizer)

    def resume(rank):
        _, optimizer = replica(rank, wrapped=False)

        def restore():
            with pytest.raises(up.CheckpointError, match="would part") if rank else nullcontext():
                up.Checkpoints("run").restore_latest(optimizer)

        in_order(rank, 0, restore)
        assert optimizer.inner.iteration == 1 - rank
        _, optimizer = replica(rank)
        assert (store := up.Checkpoints("run")).restore_latest(optimizer)
        assert up.load(store.save(optimizer)).iteration == 2

    on_both(save, disks=2)
    on_both(resume, disks=2)


def check_a_store_on_one_rank_starts_a_run_and_cannot_resume_it_alone():
    def work(rank):
        model, optimizer = replica(rank)
        store, is_resumed = up.Checkpoints("run"), os.path.exists("saved")
        refused = pytest.raises(up.CheckpointError, match="every rank")
        with refused if is_resumed and rank == 0 else nullcontext():
            assert rank or not store.restore_latest(optimizer)
        step(model, optimizer, rank)
        if rank == 0 and not is_resumed:
            store.save(optimizer)
            Path("saved").touch()

    on_both(work)
    on_both(work)


def check_a_base_that_was_restored_first_does_not_hide_a_rank_that_is_behind():
    def save(rank):
        model, optimizer = replica(rank)
        for number in range(3):
            step(model, optimizer, rank)
            if number == 0:
                optimizer.save("base.ckpt")
            elif number == 1 or rank == 0:
                up.Checkpoints("run").save(optimizer)

    def resume(rank):
        _, optimizer = replica(rank)
        optimizer.restore("base.ckpt")
        assert up.Checkpoints("run").restore_latest(optimizer) and optimizer.inner.iteration == 3

    on_both(save, disks=2)
    on_both(resume, disks=2)


def check_stages_are_told_apart_though_one_has_skipped_a_step():
    def work(rank):
        torch.manual_seed(rank)
        model = nn.Linear(2, 2)
        optimizer = ut.Optimizer(model, {"updater": up.Adam(), "on_nonfinite": "skip"})
        for value in (1, 1 if rank else torch.inf):
            model.bias.grad = torch.full((2,), float(value))
            optimizer.step()

        def save():
            with pytest.raises(up.CheckpointError, match="of its own") if rank else nullcontext():
                optimizer.save("last.ckpt")

        in_order(rank, 0, save)

    on_both(work)


def check_a_renamed_file_keeps_each_ranks_generators():
    def work(rank):
        model, optimizer = replica(rank, nn.Dropout())
        step(model, optimizer, rank)
        optimizer.save("last.ckpt")
        dist.barrier()
        in_order(rank, 0, lambda: rank or os.rename("last.ckpt", "best.ckpt"))
        expected = torch.rand(1)
        optimizer.restore("best.ckpt")
        assert torch.rand(1) == expected

    on_both(work)


def check_replicas_observe_one_metric():
    config = {"updater": up.Sgd(learning_rate=1), "plateau": {"window_size": 1, "patience": 1}}

    def work(rank):
        model, _ = replica(rank)
        taken_over = ut.from_torch(model, torch.optim.SGD(model.parameters(), lr=1))
        assert run_of(taken_over).team.exchange() is not None
        inner = ut.Optimizer(model, config).inner
        for losses in ((4, 4), (1, 5), (5, 0)):  # only their mean keeps falling
            inner.observe(float(losses[rank]))
        assert inner.learning_rate("0.weight") == 1
        inner = ut.Optimizer(model.module, config).inner
        inner.observe(4.0)
        dist.barrier()

        def observe():
            with pytest.raises(up.ConfigError, match="would part") if rank else nullcontext():
                inner.observe(float(rank))

        in_order(rank, 0, observe)

    on_both(work)


def check_a_forked_child_saves_for_its_rank():
    def work(rank):
        model, optimizer = replica(rank)
        for _ in range(2):
            step(model, optimizer, rank)
            if not (child := os.fork()):
                up.Checkpoints("run").save(optimizer, extra=rank)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            dist.barrier()
        up.Checkpoints("run").save(optimizer, extra=rank)
        dist.barrier()
        assert [(x.iteration, x.extra) for x in map(up.load, up.Checkpoints("run").paths())][
            :2
        ] == [
            (1, 0),
            (2, 0),
        ]

    on_both(work)


def check_a_restart_is_another_job_though_the_store_outlives_it():
    """As torchrun's does. Rank 0 dies with the lock, and in the first start before it is counted."""
    shared = str(FOLDER / "kept")

    def attempt(number):
        def work(rank):
            dist.ProcessGroup.get_group_store = lambda _: dist.FileStore(shared)
            if number == 0:
                if rank:
                    ut.Optimizer(nn.Linear(1, 1), up.Sgd())
                return
            model, optimizer = replica(rank)
            step(model, optimizer, rank)
            if number == 1 and rank == 0:
                WithoutLocks.mv = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            store = up.Checkpoints(f"far://{os.getcwd()}/run")
            in_order(rank, number - 1, lambda: store.save(optimizer))
            assert os.listdir("run") == ["save-000001-iteration-1.ckpt"]

        return start(work)

    keeper = dist.FileStore(shared)
    assert [attempt(number)[0] for number in range(3)] == [0, -signal.SIGKILL, 0], keeper


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1]).absolute()
    for name, check in list(globals().items()):
        if name.startswith("check_") and name in (sys.argv[2:] or [name]):
            os.chdir(tempfile.mkdtemp(dir=FOLDER))
            print(name, flush=True)
            check()
