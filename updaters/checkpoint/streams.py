"""A binary file object or some bytes, as the place of one checkpoint."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias, cast

from updaters.arrays import Array
from updaters.checkpoint.places import Options, locate
from updaters.checkpoint.storage import PathLike, Place, failing_as
from updaters.errors import CheckpointError

Destination: TypeAlias = PathLike | BinaryIO
Origin: TypeAlias = Destination | bytes | bytearray | memoryview


def place_of(given: Origin, options: Options) -> Place:
    if isinstance(given, io.TextIOBase):
        raise CheckpointError('a checkpoint is binary. Open its file with "rb" or "wb".')
    if isinstance(given, bytes | bytearray | memoryview):
        return cast(Place, Stream(io.BytesIO(given), "the bytes"))
    if hasattr(given, "read") or hasattr(given, "write"):
        return cast(Place, Stream(given, "the file object"))
    return locate(given, options)


class _BorrowingWriter(io.BufferedWriter):
    """A buffer that leaves the caller's file open, even if it is collected after a failed write."""

    def close(self) -> None:
        pass


class Stream:
    """A file object as both a `Place` and its `Reader`. The checkpoint starts at its current position."""

    seeks = False  # in append mode, a file would say that it does

    def __init__(self, file: Any, name: str) -> None:
        self.file, self.name, self._lock = file, name, threading.RLock()

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        with failing_as(f"write to {self}"):
            buffered = _BorrowingWriter(self.file) if isinstance(self.file, io.RawIOBase) else None
            yield buffered or self.file  # a raw one may take only a part of each write
            if buffered is not None:
                buffered.detach()

    def open(self) -> "Stream":
        with failing_as(f"read {self}"):
            if not (hasattr(self.file, "readinto") and self.file.seekable()):
                self.file = io.BytesIO(self.file.read())
            self._start = self.file.tell()
            self.size = self.file.seek(0, io.SEEK_END) - self._start
        if self._start and not self.size:
            raise CheckpointError(f"{self} stands at its end. Call seek(0) on it first.")
        return self

    def fetch(self, start: int, stop: int) -> None:
        pass

    def read_into(self, data: Array, offset: int) -> int:
        with failing_as(f"read {self}"), self._lock:
            self.file.seek(self._start + offset)
            return int(self.file.readinto(data.data))

    def check_unchanged(self) -> None:
        pass

    def close(self) -> None:
        """The file stays open, since it is the caller's."""
