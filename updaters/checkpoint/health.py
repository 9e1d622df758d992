"""Whether a checkpoint's weights are finite. A file says so itself, to spare its reader a scan."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy as np

from updaters.arrays import is_finite, is_float
from updaters.checkpoint.contents import Contents, read
from updaters.checkpoint.records import RunRecord
from updaters.checkpoint.source import Source
from updaters.errors import MOST_LISTED
from updaters.state.parameter import kind_of

ATTACHMENT = "nonfinite weights"


def hint(names: Iterable[str], iteration: int) -> dict[str, Any]:
    """The attachment that lists non-finite weights.

    It names its iteration, since an earlier release would copy it unread into later saves.
    """
    return {"names": list(dict.fromkeys(names))[: MOST_LISTED + 1], "iteration": iteration}


def hinted(run: RunRecord) -> list[str] | None:
    """The non-finite weights that the file lists, or None if it has no list for this iteration."""
    match run.attachments.get(ATTACHMENT):
        case {"names": list(names), "iteration": run.iteration}:
            return [str(name) for name in names]
    return None


def scanned(source: Source) -> list[str]:
    """The trained parameters that hold a NaN or an infinity. A frozen mask may do so on purpose."""
    parameters, locations = source.run.parameters, source.run.locations

    def trained_in(name: str) -> str | None:
        location, parameter = locations[name].get("params"), parameters[name]
        return (
            None if location is None or parameter.frozen or parameter.dormant else location.buffer
        )

    def are_finite(neighbours: list[str]) -> bool:
        size = sum(math.prod(parameters[name].shape) for name in neighbours)
        return all(map(is_finite, source.blocks(*locations[neighbours[0]]["params"], size)))

    # Neighbours are read as one, since a read costs more than the scan of a small tensor.
    stretches = [list(names) for buffer, names in groupby(parameters, trained_in) if buffer]
    return [x for names in stretches if not are_finite(names) for x in names if not are_finite([x])]


def nonfinite_among(contents: Contents) -> list[str]:
    """`scanned` for contents in memory. It is quick if all weights are finite, the frozen ones too."""
    for name, flat in contents.buffers.items():
        if kind_of(name) == "params" and is_float(flat.dtype):
            staging = np.empty(min(flat.size, 2**18), flat.dtype)
            for at in range(0, flat.size, 2**18):
                if not np.isfinite(read(flat, at, staging[: flat.size - at])).all():
                    return scanned(Source.of(contents, copies=False))
    return []


def nonfinite_in(source: Source) -> list[str]:
    """The file's own list, or else a scan. It does not verify, so a damaged file may mislead it."""
    names = hinted(source.run)
    return scanned(source) if names is None else names
