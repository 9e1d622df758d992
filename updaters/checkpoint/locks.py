"""Locks on local files, which the system releases when their holder dies."""

import errno
import os
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

from updaters.checkpoint.storage import failing_as
from updaters.process import uninterrupted

_files: WeakSet[BinaryIO] = WeakSet()  # that may hold a lock


def _leave_to_the_parent() -> None:
    """Drop the locks that a forked child inherits, or they would outlive the parent."""
    for file in _files:
        with suppress(OSError, ValueError), open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)


def try_lock(file: BinaryIO, path: Path) -> bool:
    """Lock a file until it is closed. False if another process has locked or deleted it."""
    if sys.platform == "win32":  # there, an open file cannot be deleted or opened as new
        return True
    import fcntl

    try:
        _files.add(file)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES, errno.ENOENT):
            return False
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # it has no locks
            return True
        raise


class FileLock:
    """A lock whose file exists only while it is held. It waits by polling, so signal handlers run."""

    def __init__(self, path: Path, purpose: str) -> None:
        self._path, self._purpose = path, purpose
        self._file: BinaryIO | None = None
        self._holder: int | None = None

    def acquire(self) -> None:
        with failing_as(self._purpose):
            while not self._try():
                self.release()
                time.sleep(0.002)

    def _try(self) -> bool:
        with uninterrupted(), suppress(FileExistsError):
            self._file = open(self._path, "ab", buffering=0, opener=_open_lock)  # noqa: SIM115
            if try_lock(self._file, self._path):
                self._holder = os.getpid()
        return self._holder is not None

    def release(self) -> None:
        """Release it if it is held. Calling this again does nothing."""
        with uninterrupted(), suppress(OSError):
            file, is_mine = self._file, self._holder == os.getpid()
            self._file = self._holder = None
            with file or nullcontext():
                if is_mine:
                    self._path.unlink()


def _open_lock(path: str, flags: int) -> int:
    if sys.platform == "win32":  # the file is the lock, and goes with its last handle
        flags |= os.O_EXCL | os.O_TEMPORARY
    return os.open(path, flags, 0o666)


def delete_unless_held(path: Path) -> None:
    """Delete a file that a killed process left, unless a live one has it locked."""
    with suppress(OSError):
        if sys.platform == "win32":
            return path.unlink()
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb", buffering=0) as file:
            if try_lock(file, path):
                path.unlink()
