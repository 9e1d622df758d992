"""Saves on a background thread, and reports a failure at exit if nobody has waited for it."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from updaters.process import uninterrupted

_unreported: list["BackgroundSave"] = []


def can_start() -> bool:
    """Whether a thread can still be started. In `atexit`, Python would not wait for it."""
    return threading.main_thread().is_alive()


@cache
def _watch_exit(process: int) -> None:
    import multiprocessing.util

    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _report_in_a_child, exitpriority=-1000)


class BackgroundSave:
    """Runs `work` on a thread. `work` returns a function, such as a warning, for `finish` to call."""

    def __init__(self, work: Callable[[], Callable[[], None]]) -> None:
        self._process, self._work = os.getpid(), work
        self._outcome: Callable[[], None] | BaseException | None = None
        # Unlike a daemon, it finishes its file before the interpreter exits.
        threading.Thread(target=self._run, name="updaters-save", daemon=False).start()
        _unreported.append(self)
        _watch_exit(os.getpid())

    def _run(self) -> None:
        try:
            self._outcome = self._work()
        except BaseException as error:
            self._outcome = error
        del self._work  # and with it the copy of the run

    @property
    def is_over(self) -> bool:
        """Whether there is nothing to wait for. A forked child leaves the save to its parent."""
        return self._outcome is not None or os.getpid() != self._process

    def finish(self) -> None:
        """Wait, and report the outcome if nobody has yet.

        It polls, since a signal handler that waits too would deadlock on a lock, and Ctrl-C makes
        `Thread.join` take a running thread for ended.
        """
        while not self.is_over:
            time.sleep(0.001)
        with uninterrupted():
            if self not in _unreported or os.getpid() != self._process:
                return
            _unreported.remove(self)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        self._outcome()


@atexit.register
def _report_at_exit() -> None:
    if _report():
        sys.stderr = _FailingAtExit(sys.stderr)


def _report_in_a_child() -> None:
    """Report failures in a child of multiprocessing, which exits without running `atexit`."""
    if _report():
        sys.stdout.flush()
        os._exit(1)


def _report() -> bool:
    """Wait for all saves, and print the failures not yet reported. Returns whether there were any."""
    has_failed = False
    for save in list(_unreported):
        try:
            save.finish()
        except Exception as error:
            print(f"updaters: a background save failed: {error}", file=sys.stderr, flush=True)
            has_failed = True
    return has_failed


class _FailingAtExit:
    """A stderr whose last flush fails, which makes Python exit with the status 120.

    `atexit` has no other way to set the status, and `os._exit` would skip the program's clean-up.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a background save failed")
