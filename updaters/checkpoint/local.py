"""Local files as storage. A crash at any point leaves either the old file or the new one."""

import errno
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from updaters.arrays import Array
from updaters.checkpoint import locks
from updaters.checkpoint.storage import failing_as, hidden_name, may_be_left_over, temporary_name
from updaters.errors import CheckpointError

_ACCESS_LIST = "system.posix_acl_access"


class LocalReader:
    """A `Reader` of a local file."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self.file = name, file
        self._opened, self._lock = os.fstat(file.fileno()), threading.RLock()
        self.size = self._opened.st_size

    def fetch(self, start: int, stop: int) -> None:
        pass

    def read_into(self, data: Array, offset: int) -> int:
        with failing_as(f"read {self.name}"):
            if hasattr(os, "preadv"):  # lets threads read side by side
                return os.preadv(self.file.fileno(), [data.data], offset)
            with self._lock:
                self.file.seek(offset)
                return int(self.file.readinto(data.data))  # type: ignore[attr-defined]

    def check_unchanged(self) -> None:
        now = os.fstat(self.file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise CheckpointError(f"{self.name} was overwritten while it was read. Restore again.")

    def close(self) -> None:
        self.file.close()


class LocalPlace:
    """A `Place` on a local or mounted file system."""

    seeks = True

    def __init__(self, path: str | Path) -> None:
        self.shown, self.name = Path(path), Path(path).name
        self._text = str(path)

    def __str__(self) -> str:
        return self._text

    def __truediv__(self, name: str) -> "LocalPlace":
        return LocalPlace(self.shown / name)

    def beside(self, suffix: str) -> "LocalPlace":
        return LocalPlace(f"{self._target()}{suffix}")

    def sibling(self, name: str) -> "LocalPlace":
        return LocalPlace(self._target().parent / name)

    def _target(self) -> Path:
        """The path with its links resolved, so that a save writes through a link and not over it."""
        return Path(os.path.realpath(self.shown))

    def kind(self) -> str | None:
        # `Path.exists` would take any error, such as a lost mount, for absence.
        with failing_as(f"read {self}"), suppress(FileNotFoundError):
            mode = os.stat(self.shown).st_mode
            return "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other"
        return None

    def open(self) -> LocalReader:
        if self.kind() not in (None, "file"):
            raise CheckpointError(
                f"{self} is not a file. For a directory of checkpoints, name one in it."
            )
        with failing_as(f"read {self}"):
            return LocalReader(str(self), open(self.shown, "rb", buffering=0))

    @contextmanager
    def as_local_file(self) -> Iterator[Path]:
        yield self.shown

    @contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        if self.kind() not in (None, "file"):
            raise CheckpointError(f"cannot write {self}: it exists, and is not a regular file.")
        with failing_as(f"write {self}"):
            target = self._target()
            with suppress(OSError):  # a directory may be writable, and yet not be listed
                for entry in os.listdir(target.parent):
                    if may_be_left_over(entry, target.name):
                        locks.delete_unless_held(target.with_name(entry))
            with _temporary_for(target) as (file, temporary):
                _copy_access(target, temporary)
                yield file
                file.flush()
                _sync(file.fileno())
                if sys.platform == "win32":  # it cannot rename an open file
                    file.close()
                os.replace(temporary, target)
            sync_directory(target.parent)

    def lock(self) -> locks.FileLock:
        target = self._target()
        return locks.FileLock(target.with_name(hidden_name(target.name, "lock")), f"write {self}")

    def entries(self) -> dict[str, bool]:
        with (
            failing_as(f"list {self}"),
            suppress(FileNotFoundError),
            os.scandir(self.shown) as found,
        ):
            return {entry.name: entry.is_dir() for entry in found}
        return {}

    def make_directory(self) -> None:
        """Create it and its parents durably: a file is only as safe as the path to it."""
        missing = [path for path in (self.shown, *self.shown.parents) if not os.path.exists(path)]
        with failing_as(f"create the directory {self}"):
            self.shown.mkdir(parents=True, exist_ok=True)
            for path in missing:
                sync_directory(path.parent)

    def delete(self) -> None:
        with failing_as(f"delete {self}"):
            self.shown.unlink(missing_ok=True)

    def delete_if_abandoned(self) -> None:
        locks.delete_unless_held(self.shown)

    def delete_if_empty(self) -> None:
        with suppress(OSError):
            self.shown.rmdir()

    def abandon_uploads(self, is_stale: object) -> None:
        pass


@contextmanager
def _temporary_for(target: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """A new file. Its lock tells other saves that its writer is alive."""
    # Until it has the old file's group and mode, nobody else may open it.
    opener = partial(os.open, mode=0o600 if os.path.exists(target) else 0o666)
    while True:
        path = target.with_name(temporary_name(target.name))
        try:
            with open(path, "xb", opener=opener) as file:
                # Another save may take it for abandoned, just before the lock.
                if locks.try_lock(file, path):
                    yield file, path
                    return
        except BaseException:
            with suppress(OSError):
                path.unlink()
            raise


def _copy_access(old: Path, new: Path) -> None:
    """Give the new file the old one's owner, group, mode and access list, as far as that is allowed."""
    with suppress(OSError):  # there is no old file, or the file system has no modes
        was = os.stat(old)
        for owner in (was.st_uid, -1) if hasattr(os, "chown") else ():
            with suppress(OSError):
                os.chown(new, owner, was.st_gid)
                break
        mode = stat.S_IMODE(was.st_mode)
        if os.stat(new).st_gid != was.st_gid:  # this group gets no more than everyone had
            os.chmod(new, mode & ~0o070 | mode & (mode << 3) & 0o070)
            return
        os.chmod(new, mode)
        if hasattr(os, "getxattr"):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))


def sync_directory(directory: Path) -> None:
    if sys.platform == "win32":  # it cannot open a directory
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
            raise
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
