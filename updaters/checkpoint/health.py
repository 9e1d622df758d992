"""Whether a checkpoint's weights are finite. A file says so itself, to spare its reader a scan."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from updaters.arrays import is_finite
from updaters.checkpoint.records import RunRecord
from updaters.checkpoint.source import Source
from updaters.errors import MOST_LISTED

ATTACHMENT = "nonfinite weights"


def hint(names: Iterable[str], iteration: int) -> dict[str, Any]:
    """An earlier release carries an attachment along unread, so it says when it was true."""
    return {"names": list(dict.fromkeys(names))[: MOST_LISTED + 1], "iteration": iteration}


def hinted(run: RunRecord) -> list[str] | None:
    match run.attachments.get(ATTACHMENT):
        case {"names": list(names), "iteration": run.iteration}:
            return [str(name) for name in names]
    return None


def scanned(source: Source) -> list[str]:
    """The trained parameters that hold a NaN or an infinity. Another may be a mask, which means to."""
    parameters, spots = source.run.parameters, source.run.spots

    def trained_in(name: str) -> str | None:
        spot, parameter = spots[name].get("params"), parameters[name]
        return None if spot is None or parameter.frozen or parameter.dormant else spot.buffer

    def are_finite(neighbours: list[str]) -> bool:
        size = sum(math.prod(parameters[name].shape) for name in neighbours)
        return all(map(is_finite, source.blocks(*spots[neighbours[0]]["params"], size)))

    # Neighbours are read as one, since a read costs more than the scan of a small tensor.
    stretches = [list(names) for buffer, names in groupby(parameters, trained_in) if buffer]
    return [x for names in stretches if not are_finite(names) for x in names if not are_finite([x])]


def nonfinite_in(source: Source) -> list[str]:
    """It does not verify the file, so a scan of a damaged one may be wrong."""
    names = hinted(source.run)
    return scanned(source) if names is None else names
