"""Shares the reading of a large checkpoint between threads."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from updaters.process import get_num_threads

T = TypeVar("T")
Reporter = Callable[[int, int], None]

_BATCH = 16 * 2**20  # bytes that a thread takes on at a time


def in_batches(
    work: Callable[[Sequence[T]], None],
    jobs: Sequence[tuple[T, int]],
    progress: Reporter | None = None,
) -> None:
    """Each job comes with its size in bytes. Unlike an executor, this works while Python exits."""
    batches: list[list[T]] = [[]]
    filled = 0
    for job, size in jobs:
        if filled >= _BATCH:
            batches.append([])
            filled = 0
        batches[-1].append(job)
        filled += size
    queue = iter(enumerate(batches, start=1))
    failures: list[BaseException] = []

    def serve(report: Reporter | None = None) -> None:
        try:
            for number, batch in queue:
                if failures:
                    return
                work(batch)
                if report is not None and len(batches) > 1:
                    report(number, len(batches))
        except BaseException as error:
            failures.append(error)

    helpers = []
    with suppress(RuntimeError):  # no thread can be started
        for _ in range(min(get_num_threads(), 8, len(batches)) - 1):
            (helper := threading.Thread(target=serve, name="updaters-read")).start()
            helpers.append(helper)
    serve(progress)
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
