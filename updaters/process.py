"""What concerns the whole process: the thread count, and holding signals back."""

import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


# Ctrl-C, and what job schedulers send. Their handlers tend to save a checkpoint.
_HELD = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python handlers of those signals run after the block, instead of inside it."""
    if threading.current_thread() is not threading.main_thread():  # no handler runs here
        yield
        return
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _HELD}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived = []
    try:
        for number in handlers:
            signal.signal(number, lambda *arguments: arrived.append(arguments))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)


_FIRST_PROCESS = os.getpid()


def was_forked() -> bool:
    return os.getpid() != _FIRST_PROCESS
