"""What checkpoints need of the place where they are kept. `places.locate` gives one."""

import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol, Self, TypeAlias

import numpy as np

from updaters.arrays import Array
from updaters.errors import CheckpointError
from updaters.file_kinds import TELLING_BYTES, Kind, kind_by

PathLike: TypeAlias = str | os.PathLike[str]

TEMPORARY = re.compile(r"\.(?P<name>.+)\.(?P<token>[0-9a-f]{16})\.tmp", re.DOTALL)
_LONGEST_NAME = 50  # characters of a file's name in that of its temporary file or lock

job: str | None = None
"""Eight hex digits that all the ranks of this job share, once that is known."""


def temporary_name(name: str) -> str:
    return hidden_name(name, f"{job or secrets.token_hex(4)}{secrets.token_hex(4)}.tmp")


def hidden_name(name: str, suffix: str) -> str:
    return f".{name[:_LONGEST_NAME]}.{suffix}"


def is_from_this_job(temporary: re.Match[str]) -> bool:
    """Whether this job is still writing a temporary file. Its lock may not show on this host."""
    return temporary["token"][:8] == job


def may_be_left_over(entry: str, name: str) -> bool:
    """Whether `entry` is a temporary file of `name` from another job."""
    found = TEMPORARY.fullmatch(entry)
    return bool(found and found["name"] == name[:_LONGEST_NAME] and not is_from_this_job(found))


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action}: {error.strerror or error}.") from error


class Lock(Protocol):
    """A lock that holds across processes."""

    def acquire(self) -> None: ...

    def release(self) -> None:
        """It does nothing unless the lock is held, so that it can be repeated after Ctrl-C."""


class Reader(Protocol):
    """An open file. Threads may read it side by side."""

    name: str
    size: int
    file: BinaryIO
    """A local file that holds all that has been read or fetched."""

    def fetch(self, start: int, stop: int) -> None:
        """Say that these bytes will be read, so that they can come in one request."""

    def read_into(self, data: Array, offset: int) -> int:
        """Read from `offset` into `data`, and return the number of bytes read."""

    def check_unchanged(self) -> None: ...

    def close(self) -> None: ...


def kind_in(reader: Reader) -> Kind | None:
    reader.read_into(start := np.zeros(TELLING_BYTES, np.uint8), 0)
    return kind_by(start.tobytes())


class Place(Protocol):
    """A file or a directory, which need not exist. Only "not found" ever counts as absence."""

    name: str
    seeks: bool
    """Whether a file that is being written can seek."""

    @property
    def shown(self) -> Any:
        """The place as users see it: a `Path`, or a URL as text."""

    def __truediv__(self, name: str) -> Self: ...

    def beside(self, suffix: str) -> Self: ...

    def sibling(self, name: str) -> Self:
        """Another entry of the directory that this one is in. For "", that directory."""

    def kind(self) -> str | None:
        """One of "file", "directory" and "other", or None."""

    def open(self) -> Reader: ...

    def as_local_file(self) -> AbstractContextManager[Path]:
        """A local path with the file's contents, for libraries that read nothing else."""

    def replacing(self) -> AbstractContextManager[BinaryIO]:
        """A file to write, which takes this place once it is whole and durable, or else never.

        It first deletes what killed writers of this place left.
        """

    def lock(self) -> Lock | None:
        """A lock for all processes that write here. None where the file system has no locks."""

    def entries(self) -> dict[str, bool]:
        """A directory's names, each with whether it is a directory."""

    def make_directory(self) -> None: ...

    def delete(self) -> None: ...

    def delete_if_abandoned(self) -> None:
        """Delete a temporary file or a lock, unless its holder is known to be alive."""

    def delete_if_empty(self) -> None: ...

    def abandon_uploads(self, is_stale: Callable[[str], bool]) -> None:
        """Drop what killed writers left below a directory, which a listing does not show."""
