"""`updaters inspect` of one file: what a checkpoint holds."""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from updaters.arrays import is_float
from updaters.checkpoint.source import Source
from updaters.cli.output import number, rate_text, say, size_text, table, tracked
from updaters.cli.scanning import Measure, arrays_of, combined, measured, model_buffers, values_of
from updaters.state.parameter import layer_of

_OF_THE_RUN = {"iteration", "epoch", "skipped_steps", "config", "learning_rates", "plateau", "tied"}
_OF_A_PARAMETER = {"shape", "updater", "frozen", "learning_rate", "steps"}
_IF_ANY = (
    "shards",
    "accumulated",
    "learning_rates",
    "tied",
    "metrics",
    "extra",
    "nonfinite_buffers",
    "config",
)


def report(source: Source) -> dict[str, Any]:
    run, parameters = source.run, []
    layers: defaultdict[str, defaultdict[str, list[Measure]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for name, saved in tracked(run.parameters.items(), "scanning"):
        found = {x: measured(values_of(source, name, x)) for x in arrays_of(source, name)}
        for array, measure in found.items():
            layers[layer_of(name)][array].append(measure)
        counts = {array: measure.nonfinite for array, measure in found.items()}
        counts |= {scalar: int((~np.isfinite(x)).sum()) for scalar, x in saved.scalars.items()}
        parameters.append(
            {
                "name": name,
                **saved.model_dump(include=_OF_A_PARAMETER),
                "slots": list(saved.slots),
                "nonfinite": {array: count for array, count in counts.items() if count},
                **_sizes(found),
                "trained": "params" in found and not (saved.frozen or saved.dormant),
            }
        )
    extra = source.decoded(run.extra)
    return {
        "file": source.name,
        "shards": max(len(source.files) - 1, 0),
        "dtype": " and ".join(dict.fromkeys(str(source.dtype_of(name)) for name in run.parameters)),
        "bytes": {
            name: d.itemsize * n for name, (d, n) in source.buffers.items() if name in run.sizes()
        },
        **run.model_dump(include=_OF_THE_RUN),
        "accumulated": run.accumulation.calls,
        "metrics": run.store.metrics if run.store else {},
        "extra": [str(key) for key in extra] if isinstance(extra, dict) else [type(extra).__name__],
        "parameters": parameters,
        "layers": [
            {"name": name, **_sizes({array: combined(each) for array, each in arrays.items()})}
            for name, arrays in layers.items()
        ],
        "nonfinite_buffers": [
            name
            for name, x in model_buffers(source).items()
            if is_float(x.dtype) and not np.isfinite(x).all()
        ],
    }


def _sizes(measures: dict[str, Measure]) -> dict[str, Any]:
    return {
        "norms": {array: measure.norm for array, measure in measures.items()},
        "largest": measures["params"].largest if "params" in measures else None,
    }


def nan_as_most(value: float) -> float:
    return math.inf if math.isnan(value) else value


def with_largest_weight(found: dict[str, Any]) -> dict[str, Any] | None:
    """Among the parameters that are trained, since a mask's infinities are meant."""
    trained = (x for x in found["parameters"] if x["trained"])
    return max(trained, key=lambda x: nan_as_most(x["largest"]), default=None)


def show(found: dict[str, Any]) -> None:
    sizes = ", ".join(f"{name} {size_text(size)}" for name, size in found["bytes"].items())
    say(f"{found['file']}:", f"{found['dtype']}, {sizes}")
    say(
        f"iteration {found['iteration']}, epoch {found['epoch']}, {found['skipped_steps']} skipped steps"
    )
    if most := with_largest_weight(found):
        say(f"largest trained weight: {number(most['largest'])}, in", most["name"])
    if plateau := found["plateau"]:
        say(
            f"plateau: rates scaled by {plateau.get('learning_rate')},",
            f"best {plateau.get('best')}",
        )
    for key in _IF_ANY:
        if found[key]:
            say(f"{key}: {json.dumps(found[key], ensure_ascii=False)}")
    say()
    table(("layer", "weight norm", "largest", "state norms"), map(_layer_row, found["layers"]))
    say()
    table(
        ("parameter", "shape", "updater", "rate", "steps", "non-finite"),
        map(_parameter_row, found["parameters"]),
    )


def _layer_row(layer: dict[str, Any]) -> tuple[str, ...]:
    norms = layer["norms"]
    state = ", ".join(f"{x} {number(norms[x])}" for x in norms if x not in ("params", "master"))
    return layer["name"], number(norms.get("params")), number(layer["largest"]), state or "-"


def _parameter_row(p: dict[str, Any]) -> tuple[object, ...]:
    return (
        p["name"], tuple(p["shape"]), p["updater"] if p["trained"] else "frozen",
        rate_text(p["learning_rate"]) if p["trained"] else "-", ", ".join(map(str, p["steps"])),
        ", ".join(f"{count} in {array}" for array, count in p["nonfinite"].items()) or "-",
    )  # fmt: skip
