"""`updaters diff`: how two runs differ, by name."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from updaters.arrays import Array
from updaters.checkpoint import upgrade
from updaters.checkpoint.source import Source
from updaters.cli.inspecting import nan_as_most
from updaters.cli.output import number, say, table, tracked
from updaters.cli.scanning import Tensor, model_buffers, tensors_for
from updaters.cli.weights import Weights, tensors_of
from updaters.config.base import differences, plain
from updaters.errors import ConfigError, brief

BLOCK = 2**18

# Fields that say how a file was saved, and not what state its run is in.
_FILE_FIELDS = (
    "store",
    "lineage",
    "replica",
    "changed",
    "own_types",
    "narrow_starts",
    "evaluated_apart",
)


def report(first: Source, second: Source) -> dict[str, Any]:
    """The fields and arrays that differ. If either is safetensors, only weights and buffers count."""
    if isinstance(first, Weights) or isinstance(second, Weights):
        facts, arrays = _tensor_facts, _tensors
    else:
        facts, arrays = _facts, _arrays
    fields = [{"field": x, "a": a, "b": b} for x, a, b in differences(facts(first), facts(second))]
    values, theirs = [], arrays(second)
    for (name, array), here in tracked(arrays(first).items(), "comparing"):
        if (there := theirs.get((name, array))) and here.geometry.shape == there.geometry.shape:
            others = there.values()
            if here.geometry != there.geometry and here.geometry.size:
                others = iter([here.geometry.flatten(there.whole())])
            found = _compare(_evenly(here.values()), _evenly(others))
            if found["count"]:
                values.append({"parameter": name, "array": array, **found})
    return {"identical": not fields and not values, "fields": fields, "values": values}


def _arrays(source: Source) -> dict[tuple[str, str], Tensor]:
    return {
        (name, array): tensor
        for name in source.run.parameters
        for array, tensor in tensors_for(source, name).items()
    }


def _tensors(source: Source) -> dict[tuple[str, str], Tensor]:
    return {(name, "params"): x for name, x in tensors_of(source).items()}


def _tensor_facts(source: Source) -> Any:
    tensors = tensors_of(source).items()
    return {
        "parameters": {k: {"shape": [*x.geometry.shape], "dtype": str(x.dtype)} for k, x in tensors}
    }


def _facts(source: Source) -> Any:
    """The run's fields as JSON data, without its large arrays and their offsets in the file."""
    run = source.run
    facts = run.model_dump(exclude={"parameters", "extra", "attachments", *_FILE_FIELDS})
    with suppress(ConfigError):  # its rules need not be registered
        facts["config"] = upgrade.config_of(run).to_dict()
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
    """The same values, in float64 blocks of one length."""
    rest = np.empty(0)
    for block in blocks:
        rest = np.concatenate([rest, block.astype(np.float64)])
        while rest.size >= BLOCK:
            yield rest[:BLOCK]
            rest = rest[BLOCK:]
    yield rest


def _compare(first: Iterator[Array], second: Iterator[Array]) -> dict[str, Any]:
    count, largest = 0, 0.0
    for a, b in zip(first, second, strict=True):
        differing = (a != b) & ~(np.isnan(a) & np.isnan(b))
        count += int(differing.sum())
        largest = float(np.abs(a[differing] - b[differing]).max(initial=largest))
    return {"count": count, "largest": largest}


def show(found: dict[str, Any]) -> None:
    """Print the differences, causes first: the model, the config and the counters, then the arrays."""
    if found["identical"]:
        say("no differences")
        return
    values = sorted(
        found["values"], key=lambda x: (x["array"] != "params", -nan_as_most(x["largest"]))
    )
    if weights := [x for x in values if x["array"] == "params"]:
        say(
            f"weights differ in {len(weights)} parameters," if weights[1:] else "weights differ,",
            f"by up to {number(most)} in"
            if math.isfinite(most := weights[0]["largest"])
            else "and are not finite in",
            weights[0]["parameter"],
        )
    else:
        say("the weights that both have are the same")
    if found["fields"]:
        say()
        table(("field", "A", "B"), _field_rows(found["fields"]))
    if values:
        say()
        table(
            ("parameter", "array", "values that differ", "largest difference"),
            ((x["parameter"], x["array"], x["count"], number(x["largest"])) for x in values),
        )


def _field_rows(fields: list[dict[str, Any]]) -> Iterator[tuple[str, str, str]]:
    """A difference that many parameters share, such as their step count, is one row."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for row in sorted(fields, key=_importance):
        path, (a, b) = row["field"], (_cell(row["field"], row[side]) for side in "ab")
        shared = re.fullmatch(
            r"parameters\..+\.(steps(?:\[0\])?|learning_rate|updater|slots|frozen|dormant|checksum|dtype)",
            path,
        )
        alike.setdefault((shared[1].removesuffix("[0]") if shared else path, a, b), []).append(path)
    for (field, a, b), paths in alike.items():
        yield f"{field} of {len(paths)} parameters" if paths[1:] else paths[0], a, b


def _cell(path: str, value: Any) -> str:
    if path.startswith("parameters.") and isinstance(value, dict) and "shape" in value:
        return f"shape {tuple(value['shape'])}"
    if path.startswith("parameters.") and path.endswith(".checksum"):
        return "none" if value is None else "in place of the weights"
    return "absent" if value is None else brief(value)


def _importance(row: dict[str, Any]) -> int:
    path = row["field"]
    if path.startswith("parameters."):
        return 0 if None in (row["a"], row["b"]) or re.search(r"\.shape(\[\d+\])?$", path) else 3
    return 1 if path.startswith("config.") else 4 if path.startswith(("extra", "buffers.")) else 2
