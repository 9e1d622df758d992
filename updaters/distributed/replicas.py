"""Processes that each step a whole copy of the run, as under DistributedDataParallel.

Programs save on every rank or on one, so a save cannot wait for the others.
"""

import secrets
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from updaters.checkpoint.lineage import Job
from updaters.checkpoint.storage import Lock
from updaters.distributed import job
from updaters.distributed.ranks import Ranks
from updaters.errors import CheckpointError
from updaters.training.team import Team

_FREE = "free"


class Replicas(Team):
    """`group` is that of the DistributedDataParallel, if the model is known to be in one.

    `is_first` says that the model had no optimizer before, so that every rank is making this one.
    """

    def __init__(self, group: Any = None, is_first: bool = False) -> None:
        self._group, self._is_first = group, is_first
        job.current()  # while the group's store is sure to be there

    def job(self) -> Job | None:
        return job.current()

    def world_rank(self) -> int:
        return known.rank if (known := job.current()) else 0

    def replicas(self) -> Team | None:
        is_shared = self._group is not None and dist.is_initialized() and self._group.size() > 1
        return Ranks(self._group) if is_shared else None

    def starting_replicas(self) -> Team | None:
        return self.replicas() if self._is_first else None

    def check_same_start(self, model: str, topic: str, iteration: int) -> None:
        first = iteration
        with suppress(RuntimeError):
            if (known := job.current()) and (store := job.store()):
                among = topic if self._group is None else dist.get_process_group_ranks(self._group)
                key = f"updaters/{known.name}/start/{model}/{among}"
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


class _StoreLock:
    """In the job's key-value store. A restart has another name, and so finds it free.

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
