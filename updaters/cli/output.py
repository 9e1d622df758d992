"""Prints reports. Text from a user's file is never taken for markup or for terminal codes."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress as Bar

from updaters.checkpoint.batches import Progress
from updaters.config.base import plain

size_text = decimal


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text))


def print_json(data: object) -> None:
    print(json.dumps(plain(data), indent=2, allow_nan=False))


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.6g}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never wrapped or cut, so that names can be searched for."""
    lines = [list(headings), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), 80) for column in zip(*lines, strict=True)]
    for line in lines:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        )


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """A bar on a terminal, from the first report on: small files make none."""
    bar = Bar(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task(label)

    def report(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
