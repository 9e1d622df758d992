"""`updaters inspect` of a directory: a run over time, and where it went wrong."""

import math
from typing import Any

from updaters.checkpoint.places import locate
from updaters.cli import inspecting
from updaters.cli.files import expanded, open_source
from updaters.cli.inspecting import nan_as_most
from updaters.cli.output import number, say, table, tracked
from updaters.errors import CheckpointError

_GROWTH = 10
_KEPT = ("file", "iteration", "epoch", "skipped_steps", "metrics", "layers")


def report(directory: str) -> dict[str, Any]:
    checkpoints: list[dict[str, Any]] = []
    unreadable = []
    for path in tracked(expanded([directory]), "checkpoints"):
        try:
            with open_source(path) as source:
                found = inspecting.report(source)
        except CheckpointError as error:
            unreadable.append({"file": path, "error": str(error)})
            continue
        trained = [x for x in found["parameters"] if x["trained"]]
        checkpoints.append(
            {key: found[key] for key in _KEPT}
            | {"largest": {x["name"]: x["largest"] for x in trained}}
            | {"rates": {x["name"]: x["learning_rate"] for x in trained}}
        )
    checkpoints.sort(key=lambda x: x["iteration"])
    return {"checkpoints": checkpoints, "unreadable": unreadable, "grown": _grown(checkpoints)}


def _grown(checkpoints: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The parameters whose largest weight grew tenfold or is not finite, earliest first.

    Growth counts from 1 at least, or any bias that starts near 0 would stand out.
    """
    first: dict[str, tuple[float, int]] = {}
    grown: dict[str, dict[str, Any]] = {}
    for checkpoint in checkpoints:
        for name, largest in checkpoint["largest"].items():
            start, since = first.setdefault(name, (largest, checkpoint["iteration"]))
            if name not in grown and (
                not math.isfinite(largest) or largest >= _GROWTH * max(start, 1)
            ):
                grown[name] = {
                    "parameter": name, "iteration": checkpoint["iteration"], "since": since,
                    "from": start, "to": largest
                }  # fmt: skip
    return sorted(grown.values(), key=lambda x: (x["iteration"], -nan_as_most(x["to"])))


def show(found: dict[str, Any]) -> None:
    if grown := found["grown"]:
        first, others = grown[0], len(grown) - 1
        say(
            f"{first['parameter']} stands out at iteration {first['iteration']}:",
            f"its largest weight is {number(first['to'])},",
            f"and was {number(first['from'])} at iteration {first['since']}.",
            *[f"Others that did so, then or later: {others}."] * bool(others),
        )
        say()
    table(
        ("checkpoint", "iteration", "top rate", "top weight", "metrics"),
        map(_row, found["checkpoints"]),
    )
    for file in found["unreadable"]:
        say(file["error"])


def _row(checkpoint: dict[str, Any]) -> tuple[object, ...]:
    metrics, rates = checkpoint["metrics"], checkpoint["rates"].values()
    return (
        locate(checkpoint["file"]).name,
        checkpoint["iteration"],
        number(max((x for x in rates if not math.isnan(x)), default=None)),
        number(max(checkpoint["largest"].values(), key=nan_as_most, default=None)),
        ", ".join(f"{metric} {number(value)}" for metric, value in metrics.items()) or "-",
    )
