"""What concerns the whole process: the thread count, one caller at a time, and holding signals back."""

import _signal  # type: ignore[import-not-found]  # `signal` makes enums of its results, 20 times slower
import math
import os
import signal
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from updaters.config.fields import to_whole_number

_VARIABLE = "UPDATERS_NUM_THREADS"
_count: int | None = None


def get_num_threads() -> int:
    """How many threads a large step or a checkpoint uses."""
    global _count
    if _count is None:
        _count = to_whole_number(os.environ.get(_VARIABLE) or _usable_cpus(), _VARIABLE, least=1)
    return _count


def set_num_threads(count: int | None) -> None:
    """Set the thread count for this process; None returns to the default. Results do not change."""
    global _count
    _count = None if count is None else to_whole_number(count, "set_num_threads", least=1)


def _usable_cpus() -> int:
    """This process's share of the CPUs that its affinity and its container allow."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or no quota ("max")
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return max(1, cpus // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))  # set by torchrun


_FIRST_PROCESS = os.getpid()


def was_forked() -> bool:
    return os.getpid() != _FIRST_PROCESS


class Turns:
    """One caller at a time. A signal handler gets the turn of the code that it interrupted."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _all_turns.add(self)


_all_turns: "weakref.WeakSet[Turns]" = weakref.WeakSet()


def _renew_locks() -> None:
    _holds.clear()
    for turns in _all_turns:  # a thread that held one is not in the child
        turns.lock = threading.RLock()


no_fork = Turns()
"""Held while a thread may hold a lock of Python's or pydantic's, which a child would never get."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: no_fork.lock.acquire(),
        after_in_parent=lambda: no_fork.lock.release(),
        after_in_child=_renew_locks,
    )

_SIGNALS = sorted(map(int, signal.valid_signals()))
_holds: list["uninterrupted"] = []  # those in force, outermost first


class uninterrupted:
    """Every signal's Python handler runs after the block, instead of inside it.

    Masking would not do: Python runs a handler on the main thread, whichever thread got the signal.
    """

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrived: dict[int, Any] = {}  # as with the system's own, repeats count once
        if threading.current_thread() is not threading.main_thread():  # no handler runs here
            return
        if not _holds:
            try:
                for number, handler in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True):
                    if callable(handler):
                        self._handlers[number] = handler
                        _signal.signal(number, self._stand_in)
            except BaseException:
                self._give_back()
                raise
        _holds.append(self)

    def __exit__(self, *exception: object) -> None:
        if self in _holds:
            try:
                _holds.remove(self)
                self._give_back()
            finally:
                self._deliver()

    def _stand_in(self, number: int, frame: Any) -> None:
        if self in _holds:
            self._arrived.setdefault(number, frame)
        else:  # the block has not begun, or is over
            self._give_back()
            self._handlers[number](number, frame)

    def _give_back(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._stand_in:  # or the block has set another
                _signal.signal(number, handler)

    def _deliver(self) -> None:
        if self._arrived:
            frame = self._arrived.pop(number := next(iter(self._arrived)))
            try:
                self._handlers[number](number, frame)
            finally:
                self._deliver()


def let_signals_in() -> None:
    """Run the handlers that are due, in a block that has changed nothing yet and is in no other."""
    if len(_holds) == 1 and threading.current_thread() is threading.main_thread():
        hold = _holds[0]
        try:
            hold.__exit__()
        finally:
            hold.__enter__()
