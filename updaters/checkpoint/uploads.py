"""Replaces a file on one of fsspec's file systems, so that a failure leaves the old one whole.

fsspec's own `autocommit=False` promises nothing: DBFS ignores it, WebHDFS drops the answer to its
rename, and the Hugging Face Hub may refuse it.
"""

import posixpath
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

from updaters.checkpoint.storage import may_be_left_over, temporary_name

# Files whose object appears whole when they are closed, and not before. Their subclasses do not
# count: gcsfs's for zonal buckets writes in place.
ATOMIC_FILES = {"S3File", "GCSFile", "AzureBlobFile", "OCIFile", "HfFileSystemFile"}
# File systems whose move replaces a file in one step.
_ATOMIC_MOVES = {"SFTPFileSystem", "MemoryFileSystem", "LocalFileSystem"}
_ASIDE = ".old"
_HEADER = 32  # bytes. In a checkpoint, they hold a checksum that covers all the rest.

_unfinished: set[str] = set()  # this process's temporary files, which no lock protects


class _Upload:
    """A file that is being written, and enough of what went into it to know it again."""

    def __init__(self, file: Any) -> None:
        self._file, self.size, self.header = file, 0, b""

    def write(self, data: Any) -> None:
        data = memoryview(data).cast("B")
        self.header += data[: _HEADER - len(self.header)]
        self.size += len(data)
        self._file.write(data)


@contextmanager
def replacing(system: Any, path: str) -> Iterator[BinaryIO]:
    folder, name = posixpath.split(path)
    temporary = posixpath.join(folder, temporary_name(name))
    if _is_atomic(system, temporary):
        with _uploading(system, path) as upload:
            yield cast(BinaryIO, upload)
        _check(system, path, upload, may_be_unreadable=True)
        return
    system.makedirs(folder, exist_ok=True)
    _recover(system, path)
    try:
        _unfinished.add(temporary)
        with _uploading(system, temporary) as upload:
            yield cast(BinaryIO, upload)
        _check(system, temporary, upload)
        _put_in_place(system, temporary, path, upload)
    except BaseException:
        with suppress(Exception):
            remove(system, temporary)
        raise
    finally:
        _unfinished.discard(temporary)


def _is_atomic(system: Any, temporary: str) -> bool:
    """Whether a file appears only once it is closed. It tries a temporary one, as opening empties."""
    try:
        probe = system.open(temporary, "wb")
    except OSError:  # its directory is not there yet
        return False
    _discard(probe)
    if type(probe).__name__ in ATOMIC_FILES:
        return True
    with suppress(Exception):
        remove(system, temporary)
    return False


@contextmanager
def _uploading(system: Any, path: str) -> Iterator[_Upload]:
    """Open a file that is discarded on failure. `with system.open(...)` would commit a partial one."""
    file = system.open(path, "wb")
    try:
        yield _Upload(file)
        file.close()
    except BaseException:
        _discard(file)
        raise


def _discard(file: Any) -> None:
    is_buffered = hasattr(file, "forced")  # as fsspec's own are
    with suppress(Exception):
        file.discard() if is_buffered else file.close()
    if is_buffered:
        file.closed = True  # or collecting it would upload what it still holds


def _check(system: Any, path: str, upload: _Upload, may_be_unreadable: bool = False) -> None:
    """Read back what was written. A bucket's key may have the right to write, and none to read."""
    is_there = True
    try:
        is_there = details(system, path)["size"] == upload.size
        if is_there and upload.size:
            header = system.cat_file(path, start=0, end=len(upload.header))
            is_there = header[:_HEADER] == upload.header
    except FileNotFoundError:
        is_there = False
    except Exception:
        if not may_be_unreadable:
            raise
    if not is_there:
        raise OSError("the file system reported no error, but does not hold what was written.")


def _aside(path: str) -> str:
    """Where the old file waits, while a new one takes its place."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}{_ASIDE}")


def surviving(system: Any, path: str) -> str:
    """The path to read. After a kill, it may be the old file that was set aside.

    A copy that was cut short is the smaller of the two.
    """
    with suppress(Exception):
        if (_size(system, _aside(path)) or 0) > 0 and _is_cut_short(system, path):
            return _aside(path)
    return path


def _is_cut_short(system: Any, path: str) -> bool:
    return (_size(system, path) or 0) < (_size(system, _aside(path)) or 0)


def _put_in_place(system: Any, temporary: str, path: str, upload: _Upload) -> None:
    """Move the new file over the old one. Unless moves are atomic, the old one is set aside first."""
    steps_aside = type(system).__name__ not in _ATOMIC_MOVES and _size(system, path) is not None
    try:
        if steps_aside:
            _move(system, path, _aside(path))
        _move(system, temporary, path)
        _check(system, path, upload)
    except BaseException:
        with suppress(Exception):
            if steps_aside:
                _undo(system, path)
        raise
    if steps_aside:
        remove(system, _aside(path))


def _undo(system: Any, path: str) -> None:
    if _size(system, _aside(path)) is not None:
        with suppress(FileNotFoundError):
            remove(system, path)
        _move(system, _aside(path), path)


def _recover(system: Any, path: str) -> None:
    """Tidy up after a writer that was killed."""
    folder, name = posixpath.split(path)
    if _size(system, _aside(path)) is not None:
        if _is_cut_short(system, path):
            _undo(system, path)
        else:
            remove(system, _aside(path))
    with suppress(FileNotFoundError):
        for entry in entries(system, folder):
            if may_be_left_over(entry, name) and posixpath.join(folder, entry) not in _unfinished:
                remove(system, posixpath.join(folder, entry))


def _move(system: Any, source: str, target: str) -> None:
    """Move a file, leaving no part of `target` on failure. It must be absent, unless moves are atomic."""
    size = _size(system, source)
    try:
        try:
            system.mv(source, target)
        except NotImplementedError:
            with _uploading(system, target) as upload, system.open(source, "rb") as file:
                shutil.copyfileobj(file, upload)
            remove(system, source)
        if _size(system, target) != size:
            raise OSError("the file system reported no error, but did not move the file.")
    except BaseException:
        with suppress(Exception):
            if type(system).__name__ not in _ATOMIC_MOVES and _size(system, source) == size:
                remove(system, target)
        raise


def _forget(system: Any, path: str) -> None:
    """Drop fsspec's cached listings, as another process may have written since.

    Some file systems answer from the parent's listing, so that goes too.
    """
    for listed in (path, posixpath.dirname(path)):
        system.invalidate_cache(listed)
        system.dircache.pop(listed, None)


def details(system: Any, path: str) -> dict[str, Any]:
    _forget(system, path)
    return cast(dict[str, Any], system.info(path))


def _size(system: Any, path: str) -> int | None:
    with suppress(FileNotFoundError):
        return int(details(system, path)["size"])
    return None


def entries(system: Any, path: str) -> dict[str, bool]:
    _forget(system, path)
    return {
        posixpath.basename(x["name"].rstrip("/")): x["type"] == "directory"
        for x in system.ls(path, detail=True)
    }


def listing(system: Any, path: str) -> dict[str, bool]:
    """The `entries`, with each file that was set aside also under its own name."""
    found = entries(system, path)
    aside = (x[1:].removesuffix(_ASIDE) for x in found if x.startswith(".") and x.endswith(_ASIDE))
    return dict.fromkeys(aside, False) | found


def delete(system: Any, path: str) -> None:
    for each in (_aside(path), path) if _size(system, _aside(path)) is not None else (path,):
        with suppress(FileNotFoundError):
            remove(system, each)


def remove(system: Any, path: str) -> None:
    try:
        system.rm_file(path)
    except NotImplementedError:  # DBFS has only this one
        system.rm(path)


def abandon(system: Any, folder: str, is_stale: Callable[[str], bool]) -> None:
    """Abort stale multipart uploads, which S3 bills for. Only s3fs can list them."""
    with suppress(Exception):  # another file system, or no permission
        bucket, prefix, _ = system.split_path(folder)
        prefix = prefix and f"{prefix}/"
        found = system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in found.get("Uploads", ()):
            if is_stale(upload["Key"].removeprefix(prefix)):
                system.call_s3(
                    "abort_multipart_upload",
                    Bucket=bucket,
                    Key=upload["Key"],
                    UploadId=upload["UploadId"],
                )
