"""The pool of helpers that join a step."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple


class OpenMpThreads(NamedTuple):
    """Another library's threads."""

    parallel: int
    """The address of its runtime's GOMP_parallel."""
    size: int


class _Pool:
    """The helper threads' queue of jobs, and how many of them there are."""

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


def call_on_helpers(function: Callable[..., Any], arguments: tuple[Any, ...], helpers: int) -> None:
    """Nothing waits for a helper to wake: one that comes late finds the work done."""
    pool = _pool
    with suppress(RuntimeError):  # no thread can be started, as when the interpreter is exiting
        while pool.size < helpers:
            threading.Thread(target=pool.serve, name="updaters", daemon=True).start()
            pool.size += 1
    for _ in range(min(helpers, pool.size)):
        pool.jobs.put((function, arguments))
