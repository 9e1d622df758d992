"""`updaters inspect` of directories: a run over time and where it went wrong, or several side by side."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from updaters.checkpoint.places import locate
from updaters.cli import inspecting
from updaters.cli.files import best_in, expanded, is_directory, kind_of, open_source
from updaters.cli.inspecting import nan_as_most
from updaters.cli.output import number, rows, say, table, tracked
from updaters.cli.trainer_folders import saves_in, state_of
from updaters.config.base import differences
from updaters.errors import CheckpointError, ConfigError, brief
from updaters.file_kinds import Kind
from updaters.state.parameter import layer_of

_GROWTH = 10
_KEPT = ("file", "iteration", "epoch", "skipped_steps", "metrics", "layers")


def report(directory: str, layers: Sequence[str] = ()) -> dict[str, Any]:
    """A summary of each checkpoint in a directory. A single file counts as a run of one."""
    is_trainers = bool(saves := saves_in(directory))
    if kind_of(directory) is Kind.SAFETENSORS and not is_trainers:
        raise ConfigError(f"{directory} holds weights alone, and no run. Compare it by diff.")
    checkpoints: list[dict[str, Any]] = []
    unreadable, config = [], None
    for path in tracked(saves or expanded([directory]), "checkpoints"):
        try:
            with open_source(path, layers) as source:
                found = inspecting.report(source)
            if is_trainers:
                checkpoints.append(_of_trainer(path, found["tensors"]))
                continue
        except CheckpointError as error:
            unreadable.append({"file": path, "error": str(error)})
            continue
        config, trained = found["config"], [x for x in found["parameters"] if x["trained"]]
        checkpoints.append(
            {key: found[key] for key in _KEPT}
            | {"largest": {x["name"]: x["largest"] for x in trained}}
            | {"rates": {x["name"]: x["learning_rate"] for x in trained}}
        )
    checkpoints.sort(key=lambda x: x["iteration"])
    best = best_in(directory) if is_trainers or is_directory(directory) else None
    return {
        "run": directory, "config": config, "checkpoints": checkpoints, "unreadable": unreadable,
        "grown": _grown(checkpoints), "best": best and {"file": best[0], "metric": best[1]},
    }  # fmt: skip


def _of_trainer(save: str, tensors: list[dict[str, Any]]) -> dict[str, Any]:
    """The summary of a Trainer's save, from its weights and its log. Its optimizer is a pickle."""
    state, floats = state_of(save), [x for x in tensors if x["norm"] is not None]
    norms: defaultdict[str, list[float]] = defaultdict(list)
    for x in floats:
        norms[layer_of(x["name"])].append(x["norm"])
    return {
        "file": save,
        "iteration": state.global_step,
        "epoch": int(state.epoch or 0),
        "skipped_steps": None,
        "metrics": state.metrics(),
        "layers": [
            {"name": name, "norms": {"params": math.hypot(*x)}} for name, x in norms.items()
        ],
        "largest": {x["name"]: x["largest"] for x in floats},
        "rates": {"the log": state.logged().get("learning_rate", math.nan)},
    }


def best_of(found: dict[str, Any]) -> dict[str, Any] | None:
    """The best checkpoint in a `report`, if it names one."""
    file = found["best"] and found["best"]["file"]
    return next((x for x in found["checkpoints"] if x["file"] == file), None)


def top_rate(checkpoint: dict[str, Any]) -> float | None:
    return max((x for x in checkpoint["rates"].values() if not math.isnan(x)), default=None)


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
    best, checkpoints = best_of(found), found["checkpoints"]
    names = [
        ("* " if x is best else "  ") * bool(best) + locate(x["file"]).name for x in checkpoints
    ]
    _table("checkpoint", names, checkpoints, [found], "start")
    if best:
        say("* has the best", found["best"]["metric"])
    for file in found["unreadable"]:
        say(file["error"])


def show_several(runs: list[dict[str, Any]]) -> None:
    """Each run's last checkpoint and its best, and then how their configs differ."""
    whole = [x for x in runs if x["checkpoints"]]
    say("the last checkpoint of each:")
    _table("run", [x["run"] for x in whole], [x["checkpoints"][-1] for x in whole], whole, "end")
    if having := [(x, best) for x in whole if (best := best_of(x))]:
        say()
        say("the best of each:")
        _table("run", [x["run"] for x, _ in having], [x for _, x in having], whole, "end")
    changes = [
        (path, run["run"], brief(first), brief(own))
        for run in whole[1:]
        if whole[0]["config"] and run["config"]
        for path, first, own in differences(whole[0]["config"], run["config"])
    ]
    if changes:
        say()
        table(("config", "run", "in the first", "in this one"), changes)
    for run in runs:
        for grown in run["grown"][:1]:
            say(
                f"{run['run']}:",
                f"{grown['parameter']} stands out at iteration {grown['iteration']}",
            )
        for file in run["unreadable"]:
            say(file["error"])


def _table(
    heading: str,
    names: list[str],
    checkpoints: list[dict[str, Any]],
    runs: list[dict[str, Any]],
    keep: str,
) -> None:
    """Print one row for each checkpoint. Ranking metrics come first, as later columns may not fit."""
    ranking = [x["best"]["metric"] for x in runs if x["best"]]
    metrics = dict.fromkeys([*ranking, *(name for x in checkpoints for name in x["metrics"])])
    cells = (
        (
            name, x["iteration"], number(top_rate(x)),
            number(max(x["largest"].values(), key=nan_as_most, default=None)),
            *map(number, map(x["metrics"].get, metrics)),
        )
        for name, x in zip(names, checkpoints, strict=True)
    )  # fmt: skip
    rows((heading, "iteration", "top rate", "top weight", *metrics), cells, keep)
