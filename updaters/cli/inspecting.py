"""`updaters inspect` of one file: what a checkpoint holds."""

import json
import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from updaters.arrays import is_float
from updaters.checkpoint.source import Source
from updaters.cli.output import number, rows, say, size_text, tracked
from updaters.cli.scanning import Measure, arrays_of, combined, measured, model_buffers, values_of
from updaters.cli.weights import Weights, tensors_of
from updaters.errors import listed
from updaters.state.parameter import layer_of

_RUN_FIELDS = {"iteration", "epoch", "skipped_steps", "config", "learning_rates", "plateau", "tied"}
_PARAMETER_FIELDS = {"shape", "updater", "frozen", "learning_rate", "steps"}
_SHOWN_UNLESS_EMPTY = (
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
    if isinstance(source, Weights):
        return _of_weights(source)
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
                **saved.model_dump(include=_PARAMETER_FIELDS),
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
        **run.model_dump(include=_RUN_FIELDS),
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


def _of_weights(source: Source) -> dict[str, Any]:
    tensors = []
    for name, (geometry, dtype, values) in tracked(tensors_of(source).items(), "scanning"):
        sizes = measured(values())._asdict() if is_float(dtype) else dict.fromkeys(Measure._fields)
        tensors.append({"name": name, "shape": geometry.shape, "dtype": str(dtype), **sizes})
    return {"file": source.name, "tensors": tensors}


def _show_weights(found: dict[str, Any]) -> None:
    tensors, counts = found["tensors"], Counter[str]()
    for x in tensors:
        counts[x["dtype"]] += math.prod(x["shape"])
    say(
        f"{found['file']}:", f"weights alone, in {len(tensors)} tensors:",
        ", ".join(f"{count:,} {dtype}" for dtype, count in counts.items()),
    )  # fmt: skip
    if names := [x["name"] for x in tensors if x["nonfinite"]]:
        say("not finite:", listed(names))
    say()
    rows(
        ("tensor", "shape", "dtype", "norm", "largest"),
        (
            (x["name"], x["shape"], x["dtype"], number(x["norm"]), number(x["largest"]))
            for x in tensors
        ),
    )


def _sizes(measures: dict[str, Measure]) -> dict[str, Any]:
    return {
        "norms": {array: measure.norm for array, measure in measures.items()},
        "largest": measures["params"].largest if "params" in measures else None,
    }


def nan_as_most(value: float) -> float:
    """A sort key that ranks NaN above every finite number."""
    return math.inf if math.isnan(value) else value


def with_largest_weight(found: dict[str, Any]) -> dict[str, Any] | None:
    """The trained parameter with the largest weight. A frozen mask's infinities are intended."""
    trained = (x for x in found["parameters"] if x["trained"])
    return max(trained, key=lambda x: nan_as_most(x["largest"]), default=None)


def show(found: dict[str, Any]) -> None:
    if "tensors" in found:
        _show_weights(found)
        return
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
    for key in _SHOWN_UNLESS_EMPTY:
        if found[key]:
            say(f"{key}: {json.dumps(found[key], ensure_ascii=False)}")
    for x in found["parameters"]:
        if counts := [f"{count} in {array}" for array, count in x["nonfinite"].items()]:
            say("not finite:", f"{x['name']},", ", ".join(counts))
    say()
    arrays = dict.fromkeys(x for layer in found["layers"] for x in layer["norms"])
    state = [x for x in arrays if x not in ("params", "master")]
    rows(
        ("layer", "weight norm", "largest", *(f"{x} norm" for x in state)),
        (
            (
                x["name"],
                *map(number, (x["norms"].get("params"), x["largest"], *map(x["norms"].get, state))),
            )
            for x in found["layers"]
        ),
    )
    say()
    rows(
        ("parameter", "shape", "updater", "rate", "steps"), map(_parameter_row, found["parameters"])
    )


def _parameter_row(p: dict[str, Any]) -> tuple[object, ...]:
    least, most = min(p["steps"], default=0), max(p["steps"], default=0)
    has_rate = p["trained"] and not math.isnan(p["learning_rate"])  # NaN if its rule has none
    return (
        p["name"], tuple(p["shape"]), p["updater"] if p["trained"] else "frozen",
        number(p["learning_rate"] if has_rate else None),
        most if least == most else f"{least}-{most}",
    )  # fmt: skip
