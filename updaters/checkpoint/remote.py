"""Any of fsspec's file systems as storage."""

import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from updaters import urls
from updaters.arrays import Array
from updaters.checkpoint import uploads
from updaters.checkpoint.local import LocalPlace, LocalReader
from updaters.checkpoint.storage import Place, failing_as
from updaters.errors import CheckpointError, MissingExtraError, UpdatersError, require

_fsspec = require("fsspec", "storage")

_CACHING = require("fsspec.implementations.cached", "storage").CachingFileSystem
_WEB = ("http://", "https://")
_LEAST_REQUEST, _LARGEST_REQUEST = 2**16, 2**25
_SECRET_OPTIONS = (
    "secret",
    "token",
    "password",
    "key",
    "credential",
    "connection",
    "authorization",
)


def locate_url(url: str, options: Mapping[str, Any]) -> Place:
    secrets = [*urls.secrets_in(url), *_secrets_among(options)]
    with _failing_as(f"open {urls.shown(url)}", secrets):
        system, path = _fsspec.core.url_to_fs(url, **options)
    while isinstance(system, _CACHING):  # it would answer with a file that has been replaced
        system = system.fs
    if url.lower().startswith(("file://", "local://")):
        return LocalPlace(path)
    return RemotePlace(system, path.rstrip("/"), url.rstrip("/"), secrets)


def _secrets_among(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_among(value)
        elif (
            isinstance(value, str)
            and value
            and any(x in str(name).lower() for x in _SECRET_OPTIONS)
        ):
            yield value


@contextmanager
def _failing_as(action: str, secrets: list[str]) -> Iterator[None]:
    """Turn any file system's error into ours, and hide the secrets that it may quote."""
    try:
        yield
    except UpdatersError:
        raise
    except Exception as error:
        text = str(error)
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, urls.HIDDEN)
        if isinstance(error, ImportError):
            failure: Exception = MissingExtraError(f"cannot {action}: {text}")
        elif isinstance(error, FileNotFoundError):
            failure = CheckpointError(f"cannot {action}: it was not found ({text}).")
        else:
            failure = CheckpointError(f"cannot {action}: {type(error).__name__}: {text}")
        raise failure from None if secrets else error  # a traceback prints the cause


class RemoteReader(LocalReader):
    """Downloads each byte once, when it is first needed, into a temporary file."""

    def __init__(self, name: str, size: int, download: Callable[[int, int], bytes]) -> None:
        with failing_as(f"make room for {name} in the temporary folder"):
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            file.truncate(size)
        super().__init__(name, file)
        self._download, self._missing = download, [range(size)]

    def fetch(self, start: int, stop: int) -> None:
        for gap in self._missing:
            end = min(stop, gap.stop)
            for at in range(max(start, gap.start), end, _LARGEST_REQUEST):
                if self._missing:
                    self._fill(at, min(at + _LARGEST_REQUEST, end))

    def _fill(self, start: int, stop: int) -> None:
        data = memoryview(self._download(start, stop))
        if len(data) == self.size:  # HTTP lets a server ignore the range, and send it all
            start, stop = 0, self.size
        if len(data) != stop - start:
            raise CheckpointError(f"{self.name} changed while it was read. Restore again.")
        with self._lock, failing_as(f"keep {self.name} in the temporary folder"):
            self.file.seek(start)
            while data:
                data = data[self.file.write(data) :]
            sides = [
                (range(gap.start, min(gap.stop, start)), range(max(gap.start, stop), gap.stop))
                for gap in self._missing
            ]
            self._missing = [gap for pair in sides for gap in pair if gap]

    def read_into(self, data: Array, offset: int) -> int:
        if any(gap.start < offset + data.size and offset < gap.stop for gap in self._missing):
            self.fetch(offset, offset + max(data.size, _LEAST_REQUEST))
        return super().read_into(data, offset)

    def check_unchanged(self) -> None:
        """Nothing to check: both verifying and reading use the local copy."""


class RemotePlace:
    """A `Place` on one of fsspec's file systems."""

    seeks = False

    def __init__(self, system: Any, path: str, url: str, secrets: list[str]) -> None:
        self._system, self._path, self._secrets = system, path, secrets
        self.shown = urls.Url(url)
        self.name = posixpath.basename(_around_query(path)[0])

    def __str__(self) -> str:
        return urls.shown(self.shown)

    def __truediv__(self, name: str) -> "RemotePlace":
        return self.beside(f"/{name}")

    def beside(self, suffix: str) -> "RemotePlace":
        return self._changed(lambda path: path + suffix)

    def sibling(self, name: str) -> "RemotePlace":
        return self._changed(lambda path: (path.removesuffix(self.name) + name).rstrip("/"))

    def _changed(self, change: Callable[[str], str]) -> "RemotePlace":
        path, url = (change(x) + query for x, query in map(_around_query, (self._path, self.shown)))
        return RemotePlace(self._system, path, url, self._secrets)

    def _failing_to(self, verb: str) -> Any:
        return _failing_as(f"{verb} {self}", self._secrets)

    def _find(self) -> tuple[str, dict[str, Any]]:
        """The path to read, which may be that of an old file set aside, and fsspec's info on it."""
        is_web = self._path.lower().startswith(_WEB)  # which we never write to
        path = self._path if is_web else uploads.surviving(self._system, self._path)
        return path, uploads.details(self._system, path)

    def kind(self) -> str | None:
        with self._failing_to("read"), suppress(FileNotFoundError):
            return str(self._find()[1]["type"])
        return None

    def open(self) -> RemoteReader:
        def download(start: int, stop: int) -> bytes:
            with self._failing_to("read"):
                return whole or cast(bytes, self._system.cat_file(path, start=start, end=stop))

        with self._failing_to("read"):
            path, details = self._find()
            if details["type"] == "directory":
                raise CheckpointError(
                    f"{self} is not a file. For a directory of checkpoints, name one in it."
                )
            # An HTTP server need not say a file's size beforehand.
            whole: bytes = self._system.cat_file(path) if details["size"] is None else b""
        return RemoteReader(str(self), details["size"] or len(whole), download)

    @contextmanager
    def as_local_file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder) / f"copy{Path(self.name).suffix}"
            with self._failing_to("read"):
                self._system.get_file(self._find()[0], str(local))
            yield local

    @contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        with self._failing_to("write"), uploads.replacing(self._system, self._path) as file:
            yield file

    def lock(self) -> None:
        return None

    def entries(self) -> dict[str, bool]:
        with self._failing_to("list"), suppress(FileNotFoundError):
            return uploads.listing(self._system, self._path)
        return {}

    def make_directory(self) -> None:
        """Nothing to do: writing a file creates its directory, where there are directories at all."""

    def delete(self) -> None:
        with self._failing_to("delete"):
            uploads.delete(self._system, self._path)

    delete_if_abandoned = delete

    def delete_if_empty(self) -> None:
        if "/" in self._path.strip("/"):  # never a bucket
            with suppress(Exception):
                if not self.entries():  # some file systems' rmdir takes the contents along
                    self._system.rmdir(self._path)

    def abandon_uploads(self, is_stale: Callable[[str], bool]) -> None:
        uploads.abandon(self._system, self._path, is_stale)


def _around_query(url: str) -> tuple[str, str]:
    """Split a web address before its query, where a signed one has its signature."""
    at = url.find("?") if url.lower().startswith(_WEB) else -1
    return (url, "") if at < 0 else (url[:at], url[at:])
