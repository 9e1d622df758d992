"""Prints reports, 80 columns wide. Text from a user's file is never taken for markup or codes."""

import json
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import zip_longest
from typing import TypeVar

from rich import progress as bars
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.filesize import decimal

from updaters.checkpoint.batches import Reporter
from updaters.config.base import plain
from updaters.errors import printable
from updaters.urls import without_secrets

T = TypeVar("T")
WIDTH = 80
_INDENT = "  "
_LEAST_NAME = {"start": 36, "end": 32}  # a save is known by its number, and a parameter by its end
size_text = decimal


def _shown(text: object) -> str:
    """The text, with control codes and characters that the terminal lacks escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(str(text)).encode(encoding, "backslashreplace").decode(encoding)


def say(*clauses: str) -> None:
    """Print wrapped text. A line breaks between clauses if it can, and else between words."""
    print(*_wrapped([*map(_shown, clauses)], WIDTH, _INDENT), sep="\n")


def _wrapped(clauses: Iterable[str], width: int, indent: str = "") -> list[str]:
    room, lines = width - len(indent), [""]
    for clause in clauses:
        for unit in [clause] if cell_len(clause) <= room else clause.split(" "):
            for piece in chop_cells(unit, room):
                if not lines[-1]:
                    lines[-1] = piece
                elif cell_len(lines[-1]) + 1 + cell_len(piece) <= width:
                    lines[-1] += " " + piece
                else:
                    lines.append(indent + piece)
    return lines


def print_json(data: object) -> None:
    print(json.dumps(_public(plain(data)), indent=2, allow_nan=False))


def _public(data: object) -> object:
    if isinstance(data, dict):
        return {without_secrets(key): _public(value) for key, value in data.items()}
    if isinstance(data, list):
        return [*map(_public, data)]
    return without_secrets(data) if isinstance(data, str) else data


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _print_padded(cells: Iterable[str], widths: Sequence[int]) -> None:
    """Print one line of a table, without the cells that have no width."""
    padded = (x + " " * (n - cell_len(x)) for x, n in zip(cells, widths, strict=False))
    print("  ".join(padded).rstrip())


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table that wraps its cells and cuts nothing.

    A first cell that is too long gets a line of its own, so that it can be searched for.
    """
    lines = [[*map(_shown, row)] for row in (headings, *rows)]
    first, *widths = (max(map(cell_len, column)) for column in zip(*lines, strict=True))
    while (room := WIDTH - sum(widths) - 2 * len(widths)) < min(first, len(headings[0])):
        widest = widths.index(max(widths))
        widths[widest] = min(widths[widest] - 1, WIDTH)
    widths.insert(0, min(first, room))
    for line in lines:
        if cell_len(line[0]) > widths[0]:
            print(*chop_cells(line[0], WIDTH), sep="\n")
            line[0] = ""
        cells = [_wrapped([cell], width) for cell, width in zip(line, widths, strict=True)]
        for parts in zip_longest(*cells, fillvalue=""):
            _print_padded(parts, widths)


def rows(headings: Sequence[str], cells: Iterable[Sequence[object]], keep: str = "end") -> None:
    """Print a table with one line for each row.

    To fit, it shortens first cells, keeping their "start" or "end", and then drops the last columns.
    """
    lines = [[*map(_shown, row)] for row in (headings, *cells)]
    first, *widths = (max(map(cell_len, column)) for column in zip(*lines, strict=True))
    least = min(first, _LEAST_NAME[keep])
    while (room := WIDTH - sum(widths) - 2 * len(widths)) < least:
        widths.pop()
    widths.insert(0, min(first, room))
    for name, *others in lines:
        if cell_len(name) > widths[0]:
            step = -1 if keep == "end" else 1
            name = (chop_cells(name[::step], widths[0] - 3)[0] + "...")[::step]
        _print_padded((name, *others), widths)
    if left := headings[len(widths) :]:
        say("--json also has:", ", ".join(left))


@cache
def _bars() -> bars.Progress:
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def progress(label: str) -> Iterator[Reporter]:
    """Show a progress bar on a terminal. It pulses until its first report, and bars may nest."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    shown = _bars()
    task = shown.add_task(label, total=None)
    try:
        shown.start()
        yield lambda done, total: shown.update(task, completed=done, total=total)
    finally:
        shown.remove_task(task)
        if not shown.tasks:
            shown.stop()


def tracked(items: Collection[T], label: str) -> Iterator[T]:
    with progress(label) as report:
        for done, item in enumerate(items):
            report(done, len(items))
            yield item
