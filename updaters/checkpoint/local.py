"""Replaces a file so that a crash at any point leaves either the old one or the new one."""

import errno
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from updaters.errors import CheckpointError

PathLike: TypeAlias = str | os.PathLike[str]

TEMPORARY = r"\.(?P<name>.+)\.[0-9a-f]{16}\.tmp"


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on disk."""
    with failing_as(f"write {os.fspath(path)}"):
        target = Path(os.path.realpath(path))  # write through a link, not over it
        if target.exists() and not target.is_file():
            raise CheckpointError(f"cannot write {path}: it exists, and is not a regular file.")
        temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(8)}.tmp")
        try:
            with open(temporary, "xb") as file:
                with suppress(FileNotFoundError, PermissionError):
                    shutil.copymode(target, temporary)
                yield file
                file.flush()
                _sync(file.fileno())
            os.replace(temporary, target)
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise
        sync_directory(target.parent)


def make_directory(directory: Path) -> None:
    """Create it and its parents durably: a file is only as safe as the path to it."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    with failing_as(f"create the directory {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        for path in missing:
            sync_directory(path.parent)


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
