"""The pool of helpers that join a step."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple


class OpenMpTeam(NamedTuple):
    """Another library's threads."""

    parallel: int
    """The address of its runtime's GOMP_parallel."""
    size: int


class _Pool:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        self.size = 0

    def serve(self) -> None:
        while True:
            function, arguments = self.jobs.get()
            function(*arguments)
            del function, arguments  # or an idle helper would keep the last step's arrays alive


_pool = _Pool()


def _renew_pool() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_pool)  # a child has none of its parent's threads


def run_together(function: Callable[..., Any], arguments: tuple[Any, ...], helpers: int) -> Any:
    """Call `function` here and on `helpers` more threads. The calls share the work out themselves.

    Nothing waits for a helper to wake: one that comes late finds the work done.
    """
    pool = _pool
    while pool.size < helpers:
        threading.Thread(target=pool.serve, name="updaters", daemon=True).start()
        pool.size += 1
    try:
        for _ in range(helpers):
            pool.jobs.put((function, arguments))
    finally:  # even on Ctrl-C, work that a helper may have begun is finished before returning
        result = function(*arguments)
    return result
