"""`updaters verify`: whether files are whole, and their weights finite."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from updaters.checkpoint.places import locate
from updaters.cli.files import open_source
from updaters.cli.output import say, size_text, tracked
from updaters.cli.weights import Weights, nonfinite_in
from updaters.errors import UpdatersError, listed
from updaters.interop.model_files import files_of


def report(path: str, layers: Sequence[str]) -> dict[str, Any]:
    with open_source(path, layers) as source:
        size = sum(file.size for file in source.files)
        is_weights = isinstance(source, Weights)
        if not size:  # a zip or a safetensors model, which was converted in memory
            for file in files_of(locate(path)).files if is_weights else [locate(path)]:
                with closing(file.open()) as reader:
                    size += reader.size
        iteration = None if is_weights else source.run.iteration
        found = {"file": source.name, "ok": True, "bytes": size, "iteration": iteration}
        return found | {"nonfinite": nonfinite_in(source)}


def reports(paths: Sequence[str], layers: Sequence[str]) -> list[dict[str, Any]]:
    """A `report` on each file. A bad one gives its error, and does not hide those after it."""
    found = []
    for path in tracked(paths, "files"):
        try:
            found.append(report(path, layers))
        except UpdatersError as error:
            found.append({"file": path, "ok": False, "error": str(error)})
    return found


def show(found: dict[str, Any]) -> None:
    if not found["ok"]:
        say("FAILED:", found["error"])
        return
    names, iteration = found["nonfinite"], found["iteration"]
    say(
        found["file"],
        "is well formed (safetensors has no checksums):" if iteration is None else "is whole:",
        size_text(found["bytes"]) + ("," if iteration is None else f", iteration {iteration},"),
        f"but has non-finite weights in {listed(names)}" if names else "finite weights",
    )
