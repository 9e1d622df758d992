"""Gives the ranks of one start of a job a name in common, without any of them waiting for another.

torchrun keeps its key-value store across restarts, so each rank counts its own starts there.
"""

import os
import secrets
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from updaters.checkpoint import storage
from updaters.checkpoint.lineage import Job


@dataclass
class _Membership:
    """What this process knows of the job that it has joined."""

    world: Any = lambda: None  # a weak reference to the default group that was joined
    process: int = 0
    start: int = 0
    job: Job | None = None


_member = _Membership()


def _world() -> Any:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def _after_fork() -> None:
    """A child that joined its parent's group would count as a restart."""
    if (world := _world()) is not None and world is not _member.world():
        _member.world, _member.job = weakref.ref(world), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def current() -> Job | None:
    """This process's job, or None if it is alone. It stays known after the process group has gone."""
    world = _world()
    if world is None:
        return _member.job
    with suppress(RuntimeError):
        if world is not _member.world():
            _member.world, _member.job = weakref.ref(world), None
            if dist.get_world_size() > 1:
                _member.start = world.get_group_store().add(f"updaters/starts/{dist.get_rank()}", 1)
                _member.process = os.getpid()
        if _member.process == os.getpid() and dist.get_world_size() > 1:
            store = world.get_group_store()
            while store.check([f"updaters/job/{_member.start + 1}"]):  # it missed a start
                _member.start += 1
            name = store.compare_set(f"updaters/job/{_member.start}", "", secrets.token_hex(8))
            _member.job = Job(name.decode(), dist.get_rank())
            storage.job = _member.job.name[:8]
    return _member.job


def store() -> Any:
    """The job's key-value store, or None. A forked child gets a connection of its own."""
    if (world := _world()) is None or _member.job is None:
        return None
    own = world.get_group_store()
    return own if _member.process == os.getpid() else own.clone()
