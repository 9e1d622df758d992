"""Processes that each step a whole copy of the run, as under DistributedDataParallel.

Programs save on every rank or on one, so a save cannot wait for the others. Ranks that save to one
place find each other in the process group's key-value store instead.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from updaters.distributed.ranks import Ranks, talking
from updaters.errors import CheckpointError
from updaters.process import was_forked
from updaters.training.team import Team

T = TypeVar("T")

_HEAD_START = 2.0  # seconds for rank 0, whose buffers are the ones that DDP goes on with
_saves: Counter[str] = Counter()


class Replicas(Team):
    """`group` is that of the DistributedDataParallel, if the model is known to be in one."""

    def __init__(self, group: Any = None) -> None:
        self._group = group

    def _store(self) -> Any:
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return None
        if was_forked() and self._group is None:  # the store's connection may be the parent's
            return None
        group: Any = self._group or dist.group.WORLD
        return group.get_group_store()

    def once(self, topic: str, write: Callable[[], T], is_here: Callable[[T], bool]) -> T:
        if (store := self._store()) is None:
            return write()
        _saves[topic] += 1
        claim = f"updaters: {topic}, save {_saves[topic]}"
        outcome, leads = f"{claim}, outcome", dist.get_rank(self._group) == 0
        with talking():
            deadline = time.monotonic() + _HEAD_START
            while not (leads or store.check([claim]) or time.monotonic() > deadline):
                time.sleep(0.005)
            reported = None if store.add(claim, 1) == 1 else json.loads(store.get(outcome))
        if reported is not None:
            result: T = reported.get("result")
            if "failure" in reported and not leads:
                raise CheckpointError(f"on another rank: {reported['failure']}")
            return result if not leads and is_here(result) else write()
        try:
            result = write()
        except BaseException as error:
            store.set(outcome, json.dumps({"failure": str(error)}))
            raise
        store.set(outcome, json.dumps({"result": result}))
        return result

    def agree(self, topic: str, time_is_up: bool, signalled: bool | None) -> tuple[bool, bool]:
        if (store := self._store()) is None:
            return time_is_up, bool(signalled)
        if signalled is not None and self._group is not None:
            return Ranks(self._group).agree(topic, time_is_up, signalled)
        if dist.get_rank(self._group) != 0:
            return time_is_up and not store.check([topic]), bool(signalled)
        if not _saves[topic]:  # from now on, saves by the clock are this rank's alone
            _saves[topic] = store.add(topic, 1)
        return time_is_up, bool(signalled)
