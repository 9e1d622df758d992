"""Whether a checkpoint's weights are finite. A file says so itself, to spare its reader a scan."""

import math
from collections.abc import Iterable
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
    return [
        name
        for name, parameter in source.run.parameters.items()
        if not (parameter.frozen or parameter.dormant)
        and (spot := source.run.spots[name].get("params"))
        and not all(map(is_finite, source.blocks(*spot, math.prod(parameter.shape))))
    ]


def nonfinite_in(source: Source) -> list[str]:
    """It does not verify the file, so a scan of a damaged one may be wrong."""
    names = hinted(source.run)
    return scanned(source) if names is None else names
