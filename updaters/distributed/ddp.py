"""Processes that each step a whole copy of the run, as under DistributedDataParallel.

Programs save on every rank or on one, so a save cannot wait for the others.
"""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from updaters.checkpoint.lineage import Job, Lineage
from updaters.checkpoint.storage import Lock
from updaters.distributed import job
from updaters.distributed.ranks import Ranks
from updaters.errors import CheckpointError, ConfigError
from updaters.state.parameter import Parameter
from updaters.step.plan import Exchange
from updaters.training.team import Team

_FREE, _RESUMES = "free", "resumes"


def _key(known: Job, name: str, rank: int) -> str:
    return f"updaters/{known.name}/begins/{name}/{rank}"


def announce(name: str, what: str) -> str:
    """Tell the other ranks whether this one resumes or trains. The first word stands, and is returned."""
    with suppress(RuntimeError):
        if (known := job.current()) and (store := job.store()):
            return str(store.compare_set(_key(known, name, known.rank), "", what).decode())
    return what


class FirstForward:
    """A hook that announces this rank's first forward pass, so that none waits for it to resume."""

    def __init__(self, wrapper: Any, name: str) -> None:
        self._name, self._handle = name, wrapper.register_forward_pre_hook(self)

    def __call__(self, *_: object) -> None:
        torch.compiler.disable(self._announce)()  # type: ignore[no-untyped-call]

    def _announce(self) -> None:
        self._handle.remove()
        announce(self._name, "trains")


class Ddp(Team):
    """The team of a process that steps a whole copy of the run, while other ranks may step theirs.

    If the model is known to be in a DistributedDataParallel, `wrapper` is a weak reference to that,
    and `group` is its process group. `name` is given if that model had no optimizer before, so that
    every rank is sure to be making this one.
    """

    def __init__(self, group: Any = None, name: str | None = None, wrapper: Any = None) -> None:
        self._group, self._name, self._wrapper, self._observations = group, name, wrapper, 0
        job.current()  # while the group's store is sure to be there

    def job(self) -> Job | None:
        return job.current()

    def world_rank(self) -> int:
        return known.rank if (known := job.current()) else 0

    def replicas(self) -> Team | None:
        is_shared = self._group is not None and dist.is_initialized() and self._group.size() > 1
        return Ranks(self._group) if is_shared else None

    def exchange(self) -> Exchange | None:
        return _Replicas(self._group, self._wrapper) if self._wrapper and self.replicas() else None

    def shards(self, parameter: Parameter) -> tuple[range, ...]:
        is_shared = self._wrapper and self._group is not None and self._group.size() > 1
        return (range(parameter.geometry.size),) * self._group.size() if is_shared else ()

    def starting_replicas(self) -> Team | None:
        return None if self._name is None else self.replicas()

    def all_resume(self) -> bool:
        known, store = job.current(), job.store()
        if known is None or store is None or self._name is None:
            return True
        if announce(self._name, _RESUMES) != _RESUMES:  # all have made a forward pass already
            return True
        keys = [_key(known, self._name, x) for x in dist.get_process_group_ranks(self._group)]
        try:
            return all(store.get(key).decode() == _RESUMES for key in keys)
        except RuntimeError as error:
            raise CheckpointError(
                f"another rank has not come to restore_latest ({error}). Call it on every rank."
            ) from None

    def agreed(self, model: str, metric: Callable[[], float]) -> float:
        """The replicas' mean metric. Without their group it cannot be taken, so a difference raises."""
        if (replicas := self.replicas()) is not None:
            return replicas.agreed(model, metric)
        value, number = metric(), self._observations + 1
        mine = latest = f"{number} {value!r}"
        with suppress(RuntimeError):
            if (known := job.current()) and (store := job.store()):
                key = f"updaters/{known.name}/metric/{model}"
                latest = store.compare_set(key, "", mine).decode()
                if int(latest.split()[0]) < number:
                    latest = store.compare_set(key, latest, mine).decode()
        if latest != mine and int(latest.split()[0]) == number:
            raise ConfigError(
                f"observe got {value} on this rank and {latest.split()[1]} on another, so their rates "
                "would part. Give the optimizer the DistributedDataParallel, and it takes their "
                "mean. Or reduce the metric first."
            )
        self._observations = number
        return value

    def check_same_start(self, run: Lineage, topic: str, iteration: int) -> None:
        first = iteration
        with suppress(RuntimeError):
            if (known := job.current()) and (store := job.store()):
                among = topic  # replicas may have their disks under different paths
                if self._group is not None:
                    among = f"{dist.get_process_group_ranks(self._group)} {os.path.basename(topic)}"
                key = f"updaters/{known.name}/start/{run.model}/{run.start}/{among}"
                first = int(store.compare_set(key, "", str(iteration)))
        if first != iteration:
            raise CheckpointError(
                f"{topic} starts this rank at iteration {iteration}, and another at {first}, so the "
                "replicas would part. Copy the newer checkpoint to each disk. restore_latest does "
                "that itself, if the optimizer is given the DistributedDataParallel."
            )

    def lock(self, topic: str) -> Lock | None:
        with suppress(RuntimeError):
            if (known := job.current()) and (store := job.store()):
                return _StoreLock(store, known, topic)
        return None


class _Replicas(Ranks):
    """The ranks of a DistributedDataParallel, when they share out the work on whole matrices."""

    def __init__(self, group: Any, wrapper: Any) -> None:
        super().__init__(group)
        self._wrapper = wrapper

    def are_in_step(self) -> bool:
        """Whether all ranks step with the same gradients: not under `join`, nor after `no_sync`."""
        wrapper = self._wrapper()
        joins = getattr(getattr(wrapper, "_join_config", None), "enable", False)
        return wrapper is not None and wrapper.require_forward_param_sync and not joins


class _StoreLock:
    """A lock in the job's key-value store. A restarted job has another name, and so finds it free.

    Rank 0 may have left and taken the store along, after which there is nobody to wait for.
    """

    def __init__(self, store: Any, known: Job, topic: str) -> None:
        self._store, self._topic = store, topic
        self._key, self._mine = f"updaters/{known.name}/lock/{topic}", secrets.token_hex(8)

    def acquire(self) -> None:
        store, holder, since = self._store, None, 0.0
        with suppress(RuntimeError):
            store.compare_set(self._key, "", _FREE)
            while (found := store.compare_set(self._key, _FREE, self._mine).decode()) != self._mine:
                if found != holder:
                    holder, since = found, time.monotonic()
                elif time.monotonic() - since > store.timeout.total_seconds():
                    raise CheckpointError(
                        f"cannot save: another rank began to write {self._topic}, and did not finish "
                        "within the process group's timeout. If it has died, restart all ranks."
                    )
                time.sleep(0.01)

    def release(self) -> None:
        with suppress(RuntimeError):
            self._store.compare_set(self._key, self._mine, _FREE)
