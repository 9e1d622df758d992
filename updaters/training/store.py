"""A directory of checkpoints: when to save, what to keep, and which to resume from."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from updaters.arrays import Array
from updaters.checkpoint.directory import Directory
from updaters.checkpoint.places import Options, locate
from updaters.checkpoint.snapshot import Snapshot
from updaters.checkpoint.storage import PathLike
from updaters.config.fields import to_number, to_whole_number
from updaters.config.problems import located
from updaters.errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    bullets,
    listed,
    warn,
)
from updaters.process import Turns, uninterrupted
from updaters.training import background, restoring, saving, snapshots
from updaters.training.background import BackgroundSave
from updaters.training.restoring import Winner
from updaters.training.run import HasRun, Run, run_of
from updaters.training.stopping import StopRequest
from updaters.training.team import Team


class Checkpoints:
    """Saves numbered checkpoints into a directory, and deletes only those that it saved.

    It keeps the last `keep_last` (all, by default), every `keep_every`-th, and the best by the
    metric `keep_best`. `maybe_save` saves once any of the `every_...` intervals has passed, on a
    thread of its own if `background` is set. After a signal in `stop_on` it saves at once, and sets
    `should_stop`. If `directory` is a URL, paths are given as text. Without `frozen`, weights that
    do not train are left out, and only their checksums kept.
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
        stop_on: int | str | Sequence[int | str] = (),
        storage_options: Options = None,
        frozen: bool = True,
    ) -> None:
        def count(value: int | None, name: str) -> int | None:
            return None if value is None else to_whole_number(value, name, least=1)

        self._directory = Directory(
            locate(directory, storage_options),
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
        self._background, self._frozen, self._in_use = background, frozen, False
        self._pending: BackgroundSave | None = None
        self._copies: dict[str, Array] = {}
        self._counters, self._time = (0, 0), time.monotonic()
        self._turns, self._should_stop = Turns(), False
        self._resuming = False
        self._stop = StopRequest(stop_on)

    @property
    def should_stop(self) -> bool:
        """Whether a signal in `stop_on` has come, on any rank, and the run has been saved since."""
        return self._should_stop

    def paths(self) -> list[Any]:
        """The checkpoints in the directory, oldest first."""
        return [(self._directory.place / name).shown for name in self._directory.names()]

    def best(self) -> Any:
        """The checkpoint with the best value of the metric `keep_best`."""
        name = self._directory.best()
        return None if name is None else (self._directory.place / name).shown

    def save(
        self,
        optimizer: HasRun,
        *,
        metrics: Mapping[str, float] | None = None,
        extra: Any = None,
    ) -> Any:
        """Save now, and wait until the file is durable."""
        return self._save(run_of(optimizer), metrics, extra, in_background=False)

    def maybe_save(
        self,
        optimizer: HasRun,
        *,
        metrics: Mapping[str, float] | None = None,
        extra: Any = None,
    ) -> Any:
        """Save if an interval has passed since the last save or restore, or to stop."""
        run = run_of(optimizer)
        timed, stoppable = self._seconds < math.inf, bool(self._stop.signals)
        if self._intervals == (None, None) and not timed and not stoppable:
            raise ConfigError(
                "maybe_save needs every_iterations, every_epochs, every_seconds or stop_on."
            )
        now = run.counted().iteration.item(), run.epoch
        counters = zip(now, self._counters, self._intervals, strict=True)
        due = any(every and count // every != then // every for count, then, every in counters)
        if timed or stoppable:
            time_is_up, signalled = run.team.agree(
                str(self._directory.place),
                time.monotonic() - self._time >= self._seconds,
                self._stop.pending if stoppable else None,
            )
            if signalled:
                return self._save_to_stop(run, metrics, extra)
            due = due or time_is_up
        if self._pending is not None and self._pending.is_over:
            self.wait()
        return self._save(run, metrics, extra, self._background) if due else None

    def _save_to_stop(self, run: Run, metrics: Mapping[str, float] | None, extra: Any) -> Any:
        try:
            self.wait()
        except CheckpointError as error:  # this save may be the last chance, and makes up for it
            warn(f"an earlier background save failed: {error}")
        path = self._save(run, metrics, extra, in_background=False)
        self._stop.pending, self._should_stop = False, True
        return path

    def restore_latest(self, optimizer: HasRun, config: Winner = None) -> bool:
        """Restore the newest checkpoint that is whole, and finite if any is. False if there is none."""
        try:
            self._resuming = True
            self.wait()
            return self._restore_latest(run_of(optimizer), config)
        finally:
            self._resuming = False

    def _restore_latest(self, run: Run, config: Winner) -> bool:
        directory = self._directory
        damage: list[str] = []
        diverged: list[str] = []

        def candidates() -> Iterator[str]:
            for name in run.team.first(directory.names)[::-1]:
                if run.team.first(partial(directory.is_finite, name)):
                    yield name
                else:
                    diverged.append(name)
            while diverged:
                yield diverged.pop(0)

        for name in candidates():
            try:
                restoring.restore_file(run, directory.place / name, config)
            except DamagedCheckpointError as error:
                damage.append(str(error))
                directory.set_aside.add(name)
                continue
            self._mark(run)
            if damage:
                warn(f"resumed from {name}, past newer damaged checkpoints:{bullets(damage)}")
            if newer := [other for other in diverged if other > name]:
                warn(
                    f"resumed from {name}, past newer ones with non-finite weights: {listed(newer)}."
                )
            return True
        if damage:
            raise DamagedCheckpointError(
                f"every checkpoint in {directory.place} is damaged:{bullets(damage)}"
            )
        if others := [x for x in run.team.first(directory.place.entries) if x.endswith(".ckpt")]:
            warn(
                f"nothing was restored from {directory.place}, as no store named {listed(sorted(others))}. "
                "To resume from one, call the optimizer's restore."
            )
        return False

    def wait(self) -> None:
        """Wait for a background save, and raise its failure."""
        if (pending := self._pending) is not None:
            pending.finish()

    def close(self) -> None:
        """Wait for a background save, free its copy of the run, and give up the signals."""
        try:
            self.wait()
            self._copies = {}
        finally:
            self._stop.close()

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
        return f"Checkpoints({str(directory.place)!r}{given})"

    def _mark(self, run: Run) -> None:
        self._in_use = True
        self._counters, self._time = (run.counted().iteration.item(), run.epoch), time.monotonic()

    def _save(
        self, run: Run, metrics: Mapping[str, float] | None, extra: Any, in_background: bool
    ) -> Any:
        with run.turns.lock, self._turns.lock:
            self.wait()
            # A handler's save of a run not yet restored would bury the real one.
            if self._resuming and (paths := self.paths()):
                return paths[-1]
            # Collectives from a second thread would interleave with the step's.
            detached = in_background and run.team.size == 1 and background.can_start()
            place, save = self._directory.place, partial(self._save_in_turn, run, metrics, extra)
            name = run.team.once(
                f"{place} at {run.counted().iteration.item()}",
                lambda: run.occupied("save", lambda: save(detached)),
                lambda name: detached or (place / name).kind() is not None,
            )
            if extra is not None:
                run.extra = extra
            self._mark(run)
            return (place / name).shown

    def _save_in_turn(
        self, run: Run, metrics: Mapping[str, float] | None, extra: Any, detached: bool
    ) -> str:
        team, directory, iteration = run.team, self._directory, run.counted().iteration.item()
        numbers = team.first(lambda: directory.checked_metrics(metrics or {}))
        saving.warn_of_missing_counts(run)
        if not self._in_use:
            team.first(lambda: directory.spare_another_run(iteration))
        last, name = team.first(directory.last_number), ""
        try:
            with uninterrupted():  # so that the order of the names is that of the snapshots
                team.meet("save")
                snapshot = snapshots.snapshot(run, extra, self._frozen)
                name = directory.reserve(last, iteration)
                snapshot.run["store"] = {"name": name, "metrics": numbers}
                place = directory.place / name
                # A signal handler may have begun another since we waited.
                detached = detached and (self._pending is None or self._pending.is_over)
                if detached:
                    # The last save's memory is used again, since fresh pages cost more than the copy.
                    copy = snapshot.copied(self._copies)
                    self._copies = copy.buffers
                    self._pending = BackgroundSave(partial(self._write, name, copy, team))
                    name = ""  # its thread gives it up
            if not detached:
                self._write(name, snapshot, team)()
        finally:
            directory.in_flight.discard(name)
        return place.name

    def _write(self, name: str, snapshot: Snapshot, team: Team) -> Callable[[], None]:
        directory = self._directory
        try:
            team.first(directory.place.make_directory)
            nonfinite = saving.write(directory.place / name, snapshot, team)
            directory.note_saved(name)
            team.first(directory.prune)
        finally:
            directory.in_flight.discard(name)
        return partial(saving.warn_of_nonfinite, directory.place / name, nonfinite)
