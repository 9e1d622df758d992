"""`updaters diff`: how two runs differ, by name."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from updaters.arrays import Array
from updaters.checkpoint.source import Source
from updaters.cli.inspecting import LARGE, arrays_of, model_buffers, size_of, values_of
from updaters.cli.output import number, progress, say, table
from updaters.config.base import differences, plain
from updaters.errors import brief

BLOCK = 2**18


def report(first: Source, second: Source) -> dict[str, Any]:
    fields = [
        {"field": path, "a": a, "b": b} for path, a, b in differences(_facts(first), _facts(second))
    ]
    values = []
    names, large = first.run.parameters, size_of(first) > LARGE
    with progress("comparing") as advance:
        for done, name in enumerate(names):
            theirs = arrays_of(second, name) if name in second.run.parameters else {}
            for array, here in arrays_of(first, name).items():
                if array in theirs and here.shape == (there := theirs[array]).shape:
                    others = values_of(second, name, array)
                    if here != there and here.size:
                        others = iter([here.flatten(there.view(np.concatenate([*others])))])
                    found = _compare(_evenly(values_of(first, name, array)), _evenly(others))
                    if found["count"]:
                        values.append({"parameter": name, "array": array, **found})
            if large:
                advance(done, len(names))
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


def _evenly(blocks: Iterator[Array]) -> Iterator[Array]:
    """The same values, in blocks of one length."""
    rest = np.empty(0)
    for block in blocks:
        rest = np.concatenate([rest, block.astype(np.float64)])
        while rest.size >= BLOCK:
            yield rest[:BLOCK]
            rest = rest[BLOCK:]
    yield rest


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
