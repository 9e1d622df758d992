"""From what a user calls a path or a URL to a `Place`."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias

from updaters.checkpoint.local import LocalPlace
from updaters.checkpoint.storage import PathLike, Place, failing_as
from updaters.errors import CheckpointError, brief

Options: TypeAlias = Mapping[str, Any] | None

_URL = re.compile(r"[A-Za-z][\w+.:-]+://")
_MANGLED_URL = re.compile(r"[A-Za-z][\w+.-]+:(?=[/\\])")  # a Path drops one of the slashes


def locate(path: PathLike, options: Options = None) -> Place:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise CheckpointError(f"expected a path or a URL, got {brief(path)}.")
    if _URL.match(text):
        from updaters.checkpoint.remote import locate_url

        return locate_url(text, options or {})
    if (scheme := _MANGLED_URL.match(text)) and not os.path.isdir(scheme[0]):
        raise CheckpointError(
            f"{text} looks like a URL that lost a slash, as in a pathlib.Path. Pass the URL as a "
            "string, or begin a local path with ./ and pass that as one."
        )
    return LocalPlace(os.path.expanduser(text))


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """As `Place.replacing`, for the files of other libraries, which may need to seek."""
    place = locate(path)
    if place.seeks:
        with place.replacing() as file:
            yield file
        return
    with failing_as(f"write {place}"), tempfile.TemporaryFile() as staged:
        yield staged
        staged.seek(0)
        with place.replacing() as file:
            shutil.copyfileobj(staged, file)
