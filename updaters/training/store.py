"""A directory of checkpoints: when to save, what to keep, and which to resume from."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from updaters.arrays import Array
from updaters.checkpoint.atomic import PathLike, make_directory
from updaters.checkpoint.directory import Directory
from updaters.checkpoint.snapshot import Snapshot
from updaters.config.fields import to_number, to_whole_number
from updaters.config.problems import located
from updaters.errors import ConfigError, DamagedCheckpointError, bullets, warn
from updaters.training import restoring, saving
from updaters.training.restoring import Winner
from updaters.training.run import HasRun, Run, run_of


class Checkpoints:
    """Saves numbered checkpoints into a directory, and deletes only those that it saved.

    It keeps the last `keep_last` (all, by default), every `keep_every`-th, and the best by the
    metric `keep_best`. `maybe_save` saves once any of the `every_...` intervals has passed, on a
    thread of its own if `background` is set.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: str | None = None,
        minimize: bool = True,
        every_iterations: int | None = None,
        every_epochs: int | None = None,
        every_seconds: float | None = None,
        background: bool = False,
    ) -> None:
        def count(value: int | None, name: str) -> int | None:
            return None if value is None else to_whole_number(value, name, least=1)

        self._directory = Directory(
            Path(directory),
            count(keep_last, "keep_last"),
            count(keep_every, "keep_every"),
            keep_best,
            minimize,
        )
        self._intervals = (
            count(every_iterations, "every_iterations"),
            count(every_epochs, "every_epochs"),
        )
        with located("every_seconds"):
            self._seconds = math.inf if every_seconds is None else to_number(every_seconds)
            if not self._seconds >= 0:
                raise ConfigError(f"expected a time from 0, got {every_seconds}.")
        self._background, self._in_use = background, False
        self._pending: Future[None] | None = None
        self._copies: dict[str, Array] = {}
        self._counters, self._time = (0, 0), time.monotonic()

    def paths(self) -> list[Path]:
        """The checkpoints in the directory, oldest first."""
        return self._directory.paths()

    def best(self) -> Path | None:
        """The checkpoint with the best value of the metric `keep_best`."""
        return self._directory.best()

    def save(
        self,
        optimizer: HasRun,
        *,
        metrics: Mapping[str, float] | None = None,
        extra: Any = None,
    ) -> Path:
        """Save now, and wait until the file is durable."""
        return self._save(run_of(optimizer), metrics, extra, background=False)

    def maybe_save(
        self,
        optimizer: HasRun,
        *,
        metrics: Mapping[str, float] | None = None,
        extra: Any = None,
    ) -> Path | None:
        """Save if an interval has passed since the last save or restore."""
        run = run_of(optimizer)
        if self._intervals == (None, None) and self._seconds == math.inf:
            raise ConfigError("maybe_save needs every_iterations, every_epochs or every_seconds.")
        if self._pending is not None and self._pending.done():
            self.wait()
        counters = zip(
            (run.iteration.item(), run.epoch), self._counters, self._intervals, strict=True
        )
        due = any(every and now // every != then // every for now, then, every in counters)
        if not due and self._seconds < math.inf:  # by one clock, so that all ranks agree
            due = run.team.first(lambda: time.monotonic() - self._time >= self._seconds)
        return self._save(run, metrics, extra, self._background) if due else None

    def restore_latest(self, optimizer: HasRun, config: Winner = None) -> bool:
        """Restore the newest checkpoint that is whole. False if the directory has none at all."""
        self.wait()
        run, damage = run_of(optimizer), []
        for name in run.team.first(lambda: [path.name for path in reversed(self.paths())]):
            try:
                restoring.restore_file(run, self._directory.path / name, config)
            except DamagedCheckpointError as error:
                damage.append(str(error))
                self._directory.set_aside.add(name)
                continue
            self._mark(run)
            if damage:
                warn(f"resumed from {name}, past newer damaged checkpoints:{bullets(damage)}")
            return True
        if damage:
            raise DamagedCheckpointError(
                f"every checkpoint in {self._directory.path} is damaged:{bullets(damage)}"
            )
        return False

    def wait(self) -> None:
        """Wait for a background save, and raise its failure."""
        pending, self._pending = self._pending, None
        if pending is not None:
            try:
                pending.result()
            finally:  # after Ctrl-C it is still running, and still reading the copies
                self._pending = None if pending.done() else pending

    def close(self) -> None:
        """Wait for a background save, and free its copy of the run."""
        self.wait()
        self._copies = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        directory = self._directory
        options = {
            name: getattr(directory, name) for name in ("keep_last", "keep_every", "keep_best")
        }
        options |= zip(("every_iterations", "every_epochs"), self._intervals, strict=True)
        options["every_seconds"] = None if self._seconds == math.inf else self._seconds
        given = "".join(f", {name}={x!r}" for name, x in options.items() if x is not None)
        return f"Checkpoints({str(directory.path)!r}{given})"

    def _mark(self, run: Run) -> None:
        self._in_use = True
        self._counters, self._time = (run.iteration.item(), run.epoch), time.monotonic()

    def _save(
        self,
        run: Run,
        metrics: Mapping[str, float] | None,
        extra: Any,
        background: bool,
    ) -> Path:
        self.wait()
        team, directory = run.team, self._directory
        numbers = team.first(lambda: directory.checked_metrics(metrics or {}))
        saving.warn_of_missing_counts(run)
        snapshot = saving.snapshot(run, extra)
        if not self._in_use:
            team.first(lambda: directory.spare_another_run(run.iteration.item()))
        name = team.first(lambda: directory.next_name(run.iteration.item()))
        snapshot.run["store"] = {"name": name, "metrics": numbers}

        def write(snapshot: Snapshot) -> None:
            team.first(lambda: make_directory(directory.path))
            saving.write(directory.path / name, snapshot, team)
            team.first(directory.prune)

        # Collectives from a second thread would interleave with the step's.
        if background and team.size == 1:
            # Unlike a daemon, an executor's thread finishes its file before the interpreter exits.
            executor = ThreadPoolExecutor(1, "updaters-save")
            self._pending = executor.submit(write, self._copied(snapshot))
            executor.shutdown(wait=False)
        else:
            write(snapshot)
        if extra is not None:
            run.extra = extra
        self._mark(run)
        return directory.path / name

    def _copied(self, snapshot: Snapshot) -> Snapshot:
        """The last save's memory is used again, since fresh pages cost more than the copy."""
        spare, self._copies = self._copies, {}
        for name, flat in snapshot.buffers.items():
            copy = spare.pop(name, None)
            if copy is None or (copy.size, copy.dtype) != (flat.size, flat.dtype):
                copy = np.empty(flat.size, flat.dtype)
            copy[:] = flat
            self._copies[name] = copy
        return snapshot._replace(buffers=self._copies)
