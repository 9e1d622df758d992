"""Any of fsspec's file systems as storage. An object is replaced whole, or not at all."""

import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from updaters.arrays import Array
from updaters.checkpoint.local import LocalPlace, LocalReader
from updaters.checkpoint.storage import Place, failing_as, temporary_name
from updaters.errors import CheckpointError, MissingExtraError, UpdatersError, require

_fsspec = require("fsspec", "storage")

_LEAST_REQUEST, _LARGEST_REQUEST = 2**16, 2**25


def locate_url(url: str, options: Mapping[str, Any]) -> Place:
    with _failing_as(f"open {_without_password(url)}"):
        system, path = _fsspec.core.url_to_fs(url, **options)
    if url.lower().startswith(("file://", "local://")):
        return LocalPlace(path)
    return RemotePlace(system, path.rstrip("/"), url.rstrip("/"))


def _without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url)


@contextmanager
def _failing_as(action: str) -> Iterator[None]:
    """Each file system raises errors of its own."""
    try:
        yield
    except UpdatersError:
        raise
    except ImportError as error:
        raise MissingExtraError(f"cannot {action}: {error}") from error
    except FileNotFoundError as error:
        raise CheckpointError(f"cannot {action}: it was not found ({error}).") from error
    except Exception as error:
        raise CheckpointError(f"cannot {action}: {type(error).__name__}: {error}") from error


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
                self._fill(at, min(at + _LARGEST_REQUEST, end))

    def _fill(self, start: int, stop: int) -> None:
        with _failing_as(f"read {self.name}"):
            data = memoryview(self._download(start, stop))
            if len(data) != stop - start:
                raise CheckpointError(f"{self.name} changed while it was read. Restore again.")
            with self._lock:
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
        """What was verified is what is read, since both are the local copy."""


class RemotePlace:
    seeks = False

    def __init__(self, system: Any, path: str, url: str) -> None:
        self._system, self._path, self.shown = system, path, url
        self.name = posixpath.basename(path)

    def __str__(self) -> str:
        return _without_password(self.shown)

    def __truediv__(self, name: str) -> "RemotePlace":
        return self.beside(f"/{name}")

    def beside(self, suffix: str) -> "RemotePlace":
        return RemotePlace(self._system, self._path + suffix, self.shown + suffix)

    def _info(self) -> dict[str, Any]:
        self._system.invalidate_cache(self._path)  # another process may have written since
        info: dict[str, Any] = self._system.info(self._path)
        return info

    def kind(self) -> str | None:
        with _failing_as(f"read {self}"), suppress(FileNotFoundError):
            return str(self._info()["type"])
        return None

    def open(self) -> RemoteReader:
        with _failing_as(f"read {self}"):
            info = self._info()
        if info["type"] == "directory":
            raise CheckpointError(
                f"{self} is not a file. For a directory of checkpoints, name one in it."
            )
        return RemoteReader(
            str(self),
            info["size"],
            lambda start, stop: self._system.cat_file(self._path, start=start, end=stop),
        )

    @contextmanager
    def as_local_file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder) / f"copy{Path(self.name).suffix}"
            with _failing_as(f"read {self}"):
                self._system.get_file(self._path, str(local))
            yield local

    @contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        """Leaving `with system.open(...)` by an exception would commit the part that was written."""
        system, folder = self._system, posixpath.dirname(self._path)
        temporary, file, commits = posixpath.join(folder, temporary_name(self.name)), None, False
        with _failing_as(f"write {self}"):
            try:
                # Opening an object of some file systems replaces it, so another name is tried first.
                file = system.open(temporary, "wb", autocommit=False)
                commits = isinstance(file, _fsspec.spec.AbstractBufferedFile)
                _discard(file)
                file = None
                if commits:
                    file = system.open(self._path, "wb", autocommit=False)
                else:
                    system.makedirs(folder, exist_ok=True)
                    file = system.open(temporary, "wb")
                yield file
                file.close()
                file.commit() if commits else system.mv(temporary, self._path)
            except BaseException:
                with suppress(Exception):
                    _discard(file)
                with suppress(Exception):
                    if not commits:
                        system.rm_file(temporary)
                raise
            finally:
                system.invalidate_cache(self._path)

    def entries(self) -> dict[str, bool]:
        with _failing_as(f"list {self}"), suppress(FileNotFoundError):
            self._system.invalidate_cache(self._path)
            return {
                posixpath.basename(info["name"].rstrip("/")): info["type"] == "directory"
                for info in self._system.ls(self._path, detail=True)
            }
        return {}

    def make_directory(self) -> None:
        """Writing a file does that, where there are directories at all."""

    def delete(self) -> None:
        with _failing_as(f"delete {self}"), suppress(FileNotFoundError):
            self._system.rm_file(self._path)

    def delete_if_empty(self) -> None:
        if "/" in self._path.strip("/"):  # never a bucket
            with suppress(Exception):
                self._system.rmdir(self._path)

    def abandon_uploads(self, is_stale: Callable[[str], bool]) -> None:
        """S3 bills for the parts of an upload that was never completed. Of all, only s3fs lists them."""
        with suppress(Exception):  # another file system, or no permission
            bucket, prefix, _ = self._system.split_path(self._path)
            prefix = prefix and f"{prefix}/"
            found = self._system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in found.get("Uploads", ()):
                if is_stale(upload["Key"].removeprefix(prefix)):
                    self._system.call_s3(
                        "abort_multipart_upload",
                        Bucket=bucket,
                        Key=upload["Key"],
                        UploadId=upload["UploadId"],
                    )


def _discard(file: Any) -> None:
    if not isinstance(file, _fsspec.spec.AbstractBufferedFile):
        return file and file.close()  # type: ignore[no-any-return]
    try:
        file.discard()
    finally:
        file.closed = True  # or collecting it would upload what it still holds
