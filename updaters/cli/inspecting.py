"""`updaters inspect`: what a checkpoint holds."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from updaters.arrays import Array, Geometry, is_float
from updaters.checkpoint.source import Source
from updaters.cli.output import number, progress, say, size_text, table

LARGE = 2**23  # values from which a progress bar is worth showing


def size_of(source: Source) -> int:
    return sum(math.prod(parameter.shape) for parameter in source.run.parameters.values())


def arrays_of(source: Source, name: str) -> dict[str, Geometry]:
    """Each array that a parameter has: its slots by name, and the others by kind."""
    parameter = source.run.parameters[name]
    arrays: dict[str, Geometry] = {}
    for kind, (buffer, _) in source.run.spots[name].items():
        if kind == "state":
            arrays |= {slot: parameter.slot(slot).geometry for slot in parameter.slots}
        elif buffer in source.buffers:
            arrays[kind] = parameter.geometry
    return arrays


def values_of(source: Source, name: str, array: str) -> Iterator[Array]:
    """In their stored order, a little at a time."""
    parameter = source.run.parameters[name]
    if array in parameter.slots:
        return source.slot_values(name, array)
    return source.blocks(*source.run.spots[name][array], parameter.geometry.size)


def model_buffers(source: Source) -> dict[str, Array]:
    """Tensors that adapters carry beside the parameters, such as batch norm statistics."""
    found: dict[str, Array] = {}
    for attachment in source.extras()[1].values():
        match attachment:
            case {"buffers": dict(buffers)}:
                found |= {name: x for name, x in buffers.items() if isinstance(x, np.ndarray)}
    return found


def report(source: Source) -> dict[str, Any]:
    run, parameters, done, total = source.run, [], 0, size_of(source)
    with progress("scanning") as advance:
        for name, saved in run.parameters.items():
            counts = {
                array: sum(int((~np.isfinite(x)).sum()) for x in values_of(source, name, array))
                for array in arrays_of(source, name)
            }
            counts |= {scalar: int((~np.isfinite(x)).sum()) for scalar, x in saved.scalars.items()}
            parameters.append(
                {
                    "name": name,
                    **saved.model_dump(
                        include={"shape", "updater", "frozen", "learning_rate", "steps"}
                    ),
                    "slots": list(saved.slots),
                    "nonfinite": {array: count for array, count in counts.items() if count},
                }
            )
            if total > LARGE:
                advance(done := done + math.prod(saved.shape), total)
    extra = source.decoded(run.extra)
    return {
        "file": source.name,
        "shards": max(len(source.files) - 1, 0),
        "dtype": " and ".join(dict.fromkeys(str(source.dtype_of(name)) for name in run.parameters)),
        "bytes": {
            name: d.itemsize * n for name, (d, n) in source.buffers.items() if name in run.sizes()
        },
        **run.model_dump(
            include={
                "iteration",
                "epoch",
                "skipped_steps",
                "config",
                "learning_rates",
                "plateau",
                "tied",
            }
        ),
        "accumulated": run.accumulation.calls,
        "metrics": run.store.metrics if run.store else {},
        "extra": [str(key) for key in extra] if isinstance(extra, dict) else [type(extra).__name__],
        "parameters": parameters,
        "nonfinite_buffers": [
            name
            for name, x in model_buffers(source).items()
            if is_float(x.dtype) and not np.isfinite(x).all()
        ],
    }


def show(found: dict[str, Any]) -> None:
    sizes = ", ".join(f"{name} {size_text(size)}" for name, size in found["bytes"].items())
    say(f"{found['file']}: {found['dtype']}, {sizes}")
    say(
        f"iteration {found['iteration']}, epoch {found['epoch']}, {found['skipped_steps']} skipped steps"
    )
    if found["plateau"]:
        say(
            f"plateau: rates scaled by {found['plateau'].get('learning_rate')}, "
            f"best {found['plateau'].get('best')}"
        )
    for key in (
        "shards",
        "accumulated",
        "learning_rates",
        "tied",
        "metrics",
        "extra",
        "nonfinite_buffers",
        "config",
    ):
        if found[key]:
            say(f"{key}: {json.dumps(found[key], ensure_ascii=False)}")
    say()
    table(
        ("parameter", "shape", "updater", "rate", "steps", "slots", "non-finite"),
        (
            (
                p["name"], tuple(p["shape"]), "frozen" if p["frozen"] else p["updater"],
                number(p["learning_rate"]), ",".join(map(str, p["steps"])), ",".join(p["slots"]) or "-",
                ", ".join(f"{count} in {array}" for array, count in p["nonfinite"].items()) or "-",
            )
            for p in found["parameters"]
        ),
    )  # fmt: skip
