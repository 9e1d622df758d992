"""`updaters diff`: how two runs differ, by name."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from updaters.arrays import Array, Geometry
from updaters.checkpoint.source import Source
from updaters.cli.inspecting import LARGE, arrays_of, model_buffers, size_of
from updaters.cli.output import number, progress, say, table
from updaters.config.base import differences, plain
from updaters.errors import brief

BLOCK = 2**20


def report(first: Source, second: Source) -> dict[str, Any]:
    fields = [
        {"field": path, "a": a, "b": b} for path, a, b in differences(_facts(first), _facts(second))
    ]
    values = []
    ours, theirs = arrays_of(first), arrays_of(second)
    large = size_of(first) > LARGE
    with progress("comparing") as advance:
        for done, name in enumerate(ours):
            for array, here in ours[name].items():
                there = theirs.get(name, {}).get(array)
                if there is not None and here[2] == there[2]:
                    axes = [source.run.parameters[name].axes for source in (first, second)]
                    found = _compare(
                        _values(first, name, here, axes[0]),
                        _values(second, name, there, axes[0], axes[0] != axes[1]),
                    )
                    if found["count"]:
                        values.append({"parameter": name, "array": array, **found})
            if large:
                advance(done, len(ours))
    return {"identical": not fields and not values, "fields": fields, "values": values}


def _facts(source: Source) -> Any:
    """Everything but the large arrays, and but where things lie in the file."""
    run = source.run
    facts = run.model_dump(exclude={"parameters", "extra", "attachments", "store"})
    facts["dtypes"] = {
        name: str(source.buffers[name][0]) for name in run.sizes() if name in source.buffers
    }
    facts["parameters"] = {
        name: {
            **saved.model_dump(exclude={"offset", "axes", "slots", "buffers"}),
            "slots": list(saved.slots),
        }
        for name, saved in run.parameters.items()
    }
    facts["rows"] = {
        name: source.array(name)
        for name in source.buffers
        if name.startswith(("row_clocks/", "pending_rows/"))
    }
    return plain(
        _summarised({**facts, "buffers": model_buffers(source), "extra": source.decoded(run.extra)})
    )


def _summarised(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _summarised(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_summarised(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | bytes) or (
        isinstance(value, int) and value.bit_length() > 1000
    ):
        array = np.asarray(hex(value) if isinstance(value, int) else value)
        return f"{array.dtype} {array.shape} #{xxhash.xxh3_64_hexdigest(array.tobytes())[:8]}"
    return value


def _values(
    source: Source,
    name: str,
    where: tuple[str, int, list[int]],
    axes: list[int],
    reorder: bool = False,
) -> Iterator[Array]:
    buffer, start, shape = where
    saved = source.run.parameters[name]
    if not reorder or shape != saved.shape:
        size = math.prod(shape)
        return (
            source.read(buffer, start + at, min(BLOCK, size - at)) for at in range(0, size, BLOCK)
        )
    flat = Geometry(tuple(shape), tuple(axes)).flatten(
        saved.geometry.view(source.read(buffer, start, math.prod(shape)))
    )
    return (flat[at : at + BLOCK] for at in range(0, flat.size, BLOCK))


def _compare(first: Iterator[Array], second: Iterator[Array]) -> dict[str, Any]:
    count, largest = 0, 0.0
    for pair in zip(first, second, strict=True):
        a, b = (block.astype(np.float64) for block in pair)
        differing = (a != b) & ~(np.isnan(a) & np.isnan(b))
        count += int(differing.sum())
        largest = float(np.abs(a[differing] - b[differing]).max(initial=largest))
    return {"count": count, "largest": largest}


def show(found: dict[str, Any]) -> None:
    if found["identical"]:
        say("no differences")
    if found["fields"]:
        cells = (
            [row["field"], *("absent" if row[side] is None else brief(row[side]) for side in "ab")]
            for row in found["fields"]
        )
        table(("field", "A", "B"), cells)
    if found["fields"] and found["values"]:
        say()
    if found["values"]:
        table(
            ("parameter", "array", "values that differ", "largest difference"),
            (
                (row["parameter"], row["array"], row["count"], number(row["largest"]))
                for row in found["values"]
            ),
        )
