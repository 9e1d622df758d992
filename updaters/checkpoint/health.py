"""Whether a checkpoint's weights are finite. A file says so itself, to spare its reader a scan."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from updaters.arrays import Array, is_finite
from updaters.checkpoint.records import RunRecord
from updaters.checkpoint.source import Source

ATTACHMENT = "nonfinite weights"
_BLOCK = 2**18
_MOST_NAMES = 51


def nonfinite(
    parameters: Mapping[str, Mapping[str, Any]], held: range, read: Callable[[int, int], Array]
) -> list[str]:
    """The trained parameters with a NaN or an infinity in the range of the flat ones that is `held`.

    A frozen one may be a mask, whose infinities are meant.
    """
    names = []
    for name, record in parameters.items():
        start = max(record["offset"], held.start)
        stop = min(record["offset"] + math.prod(record["shape"]), held.stop)
        blocks = (read(at, min(_BLOCK, stop - at)) for at in range(start, stop, _BLOCK))
        if not record["frozen"] and not all(map(is_finite, blocks)):
            names.append(name)
    return names


def hint(names: Iterable[str], iteration: int) -> dict[str, Any]:
    """An earlier release carries an attachment along unread, so it says when it was true."""
    return {"names": list(dict.fromkeys(names))[:_MOST_NAMES], "iteration": iteration}


def hinted(run: RunRecord) -> list[str] | None:
    match run.attachments.get(ATTACHMENT):
        case {"names": list(names), "iteration": run.iteration}:
            return [str(name) for name in names]
    return None


def scanned(source: Source) -> list[str]:
    size = source.buffers["params"][1]
    parameters = {name: dict(record) for name, record in source.run.parameters.items()}
    return nonfinite(parameters, range(size), lambda at, count: source.read("params", at, count))


def nonfinite_in(source: Source) -> list[str]:
    """It does not verify the file, so a scan of a damaged one may be wrong."""
    names = hinted(source.run)
    return scanned(source) if names is None else names
