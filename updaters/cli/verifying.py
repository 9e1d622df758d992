"""`updaters verify`: whether files are whole, and their weights finite."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from updaters.checkpoint import health
from updaters.checkpoint.places import locate
from updaters.cli.files import open_source
from updaters.cli.output import say, size_text, tracked
from updaters.errors import UpdatersError, listed


def report(path: str, layers: Sequence[str]) -> dict[str, Any]:
    with open_source(path, layers) as source:
        size = sum(file.size for file in source.files)
        if not size:  # a zip
            with closing(locate(path).open()) as reader:
                size = reader.size
        found = {"file": source.name, "ok": True, "bytes": size, "iteration": source.run.iteration}
        return found | {"nonfinite": health.scanned(source)}


def reports(paths: Sequence[str], layers: Sequence[str]) -> list[dict[str, Any]]:
    """A bad file does not hide those after it."""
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
    names = found["nonfinite"]
    say(
        found["file"],
        "is whole:",
        f"{size_text(found['bytes'])}, iteration {found['iteration']},",
        f"but has non-finite weights in {listed(names)}" if names else "finite weights",
    )
