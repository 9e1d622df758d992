"""A directory of checkpoints: when to save, what to keep, and which to resume from."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

from updaters.arrays import Array
from updaters.checkpoint.directory import Directory
from updaters.checkpoint.places import Options, locate
from updaters.checkpoint.storage import PathLike
from updaters.config.fields import to_number, to_whole_number
from updaters.config.metrics import direction_needed, is_loss
from updaters.config.problems import located
from updaters.errors import CheckpointError, ConfigError, brief, warn
from updaters.process import Turns
from updaters.training import background
from updaters.training.background import BackgroundSave
from updaters.training.latest import restore_latest
from updaters.training.run import HasRun, Run, Winner, run_of
from updaters.training.save import Save, contents, in_turn, take, warn_of_nonfinite, write_save
from updaters.training.stop_signals import StopRequest

Metrics: TypeAlias = Mapping[str, float | None] | None


class _Call(NamedTuple):
    """A call of `maybe_save` that saved nothing."""

    run: Run
    metrics: Metrics
    extra: Any
    iteration: int
    process: int


class Checkpoints:
    """Saves one run's numbered checkpoints into a directory, and deletes only those.

    It keeps the last `keep_last` (all, by default), every `keep_every`-th, and the best by the
    metric `keep_best`. `maybe_save` saves once any of the `every_...` intervals has passed, on a
    thread of its own if `background` is set. After a signal in `stop_on` it saves at once, and sets
    `should_stop`. If `directory` is a URL, paths are given as text. Without `frozen`, base weights
    that never changed are left out. With `overwrite`, the first save deletes another run's files.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: str | None = None,
        minimize: bool | None = None,
        every_iterations: int | None = None,
        every_epochs: int | None = None,
        every_seconds: float | None = None,
        background: bool = False,
        stop_on: int | str | Sequence[int | str] = (),
        storage_options: Options = None,
        frozen: bool = True,
        overwrite: bool = False,
    ) -> None:
        def count(value: int | None, name: str) -> int | None:
            return None if value is None else to_whole_number(value, name, least=1)

        if keep_best is not None and not isinstance(keep_best, str):
            raise ConfigError(f"keep_best: expected a metric's name, got {brief(keep_best)}.")
        if minimize not in (None, True, False):
            raise ConfigError(f"minimize: expected True or False, got {brief(minimize)}.")
        if keep_best is not None and minimize is None and not is_loss(keep_best):
            with located("keep_best"):
                raise direction_needed(keep_best, "minimize=False", "minimize=True")
        self._directory = Directory(
            locate(directory, storage_options),
            count(keep_last, "keep_last"),
            count(keep_every, "keep_every"),
            keep_best,
            minimize is None or bool(minimize),
        )
        self._intervals = (
            count(every_iterations, "every_iterations"),
            count(every_epochs, "every_epochs"),
        )
        with located("every_seconds"):
            self._seconds = math.inf if every_seconds is None else to_number(every_seconds)
            if not self._seconds >= 0:
                raise ConfigError(f"expected a time from 0, got {every_seconds}.")
        self._background, self._frozen, self._overwrite = background, frozen, overwrite
        self._has_saved = self._has_restored = False
        self._unsaved: _Call | None = None
        """The last call of `maybe_save`, until a first save. `close` saves from it."""
        self._to_beat: float | None = None
        """The best score so far, once that has been looked up."""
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
        if self._directory.keep_best is None:
            raise ConfigError("there is no metric to be best by. Give the store keep_best.")
        best = self._directory.best()
        return None if best is None else (self._directory.place / best.name).shown

    def save(self, optimizer: HasRun, *, metrics: Metrics = None, extra: Any = None) -> Any:
        """Save now, and wait until the file is durable."""
        return self._save(run_of(optimizer), metrics, extra, in_background=False)

    def maybe_save(self, optimizer: HasRun, *, metrics: Metrics = None, extra: Any = None) -> Any:
        """Save if an interval has passed since the last save or restore, for a new best, or to stop."""
        run, stoppable = run_of(optimizer), bool(self._stop.signals)
        needs_vote = stoppable or self._seconds < math.inf or self._directory.keep_best is not None
        if self._intervals == (None, None) and not needs_vote:
            raise ConfigError(
                "maybe_save needs every_iterations, every_epochs, every_seconds, keep_best or stop_on."
            )
        if self._pending is not None and self._pending.is_over and not self._stop.pending:
            self.wait()
        now = run.counted().iteration.item(), run.progress.epoch
        counters = zip(now, self._counters, self._intervals, strict=True)
        due = any(every and count // every != then // every for count, then, every in counters)
        is_best = False
        if needs_vote:
            voters = (run.team.replicas() if stoppable else None) or run.team

            def vote() -> list[bool]:
                if voters.rank:  # the first one's clock and metrics decide
                    return [self._stop.pending]
                return [self._stop.pending, self._time_is_up(run), self._is_best(run, metrics)]

            votes = voters.each(vote)
            if any(own[0] for own in votes):
                return self._save_to_stop(run, metrics, extra)
            due, is_best = due or votes[0][1], votes[0][2]
        if due or is_best:
            return self._save(run, metrics, extra, self._background, for_best=not due)
        if not self._has_saved:
            if self._unsaved is None:  # what would refuse the first save says so now
                run.team.first(lambda: self._foreign_files(run, self._directory.names()))
                run.reading(lambda: contents(run, extra, self._frozen), "save")
            self._unsaved = _Call(run, metrics, extra, now[0], os.getpid())
        return None

    def _time_is_up(self, run: Run) -> bool:
        if time.monotonic() - self._time < self._seconds:
            return False
        job = run.team.job()
        if job and job.rank and self._directory.was_saved_by_rank_zero(run.writer, job.rank):
            self._time = time.monotonic()  # on a shared disk, one clock is enough
            return False
        return True

    def _is_best(self, run: Run, metrics: Metrics) -> bool:
        directory = self._directory
        if not (
            isinstance(metrics, Mapping) and metrics.get(directory.keep_best or "") is not None
        ):
            return False
        score = directory.score(self._numbers(metrics))
        if self._to_beat is not None and not score < self._to_beat:
            return False
        job = run.team.job()
        if self._to_beat is None or (job and job.rank):
            best = None if self._overwrite else directory.best()
            if best and best.store and (not best.rank or (job and job.rank)):
                # Where rank 0 saves, its metrics alone count.
                is_decided = job and job.rank and not best.rank
                self._to_beat = -math.inf if is_decided else directory.score(best.store.metrics)
            elif self._to_beat is None:
                self._to_beat = math.inf
        return score < self._to_beat

    def _numbers(self, metrics: Metrics) -> dict[str, float]:
        metrics, wanted = {} if metrics is None else metrics, self._directory.keep_best
        if not isinstance(metrics, Mapping):
            raise ConfigError(
                f"metrics: expected numbers by name, such as {{'loss': 0.3}}, got {brief(metrics)}."
            )
        if metrics and wanted is not None and wanted not in metrics:
            raise ConfigError(
                f"keep_best needs the metric {wanted!r}, got only {list(metrics)}. "
                f"In a step that has not measured it, pass {wanted!r}: None."
            )
        with located("metrics"):
            return {
                str(name): to_number(value) for name, value in metrics.items() if value is not None
            }

    def _save_to_stop(self, run: Run, metrics: Metrics, extra: Any) -> Any:
        try:
            self.wait()
        except CheckpointError as error:  # this save may be the last chance, and makes up for it
            warn(f"an earlier background save failed: {error}")
        path = self._save(run, metrics, extra, in_background=False)
        self._stop.clear()
        self._should_stop = True
        return path

    def restore_latest(self, optimizer: HasRun, config: Winner = None) -> bool:
        """Restore the newest checkpoint that is whole, and finite if any is. False if there is none.

        With `overwrite`, there is none until this store has saved.
        """
        try:
            self._resuming = True
            self.wait()
            if self._overwrite or not restore_latest(self._directory, run_of(optimizer), config):
                return False
            self._mark(run_of(optimizer))
            self._has_restored = True
            return True
        finally:
            self._resuming = False

    def wait(self) -> None:
        """Wait for a background save, and raise its failure."""
        if (pending := self._pending) is not None:
            pending.finish()

    def close(self) -> None:
        """Wait for a background save, and give up the signals. If no save was ever due, save now."""
        try:
            self.wait()
            self._copies, last, self._unsaved = {}, self._unsaved, None
            if last is not None and last.process == os.getpid():
                self._save_at_last(last)
        finally:
            self._stop.close()

    def _save_at_last(self, last: _Call) -> None:
        """Save on closing, since no call of `maybe_save` was ever due."""
        run, iteration = last.run, last.run.counted().iteration.item()
        is_as_it_was = iteration == last.iteration
        # Later weights may not go with the last `extra`, and must not push out a file that does.
        if self._has_restored and not (
            is_as_it_was and (iteration, run.progress.epoch) != self._counters
        ):
            return
        has_metric = is_as_it_was and self._directory.keep_best in (None, *(last.metrics or ()))
        self._save(run, last.metrics if has_metric else None, last.extra, in_background=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._unsaved is not None:
            run = self._unsaved.run
            if run.team.size > 1 or run.torn_by:  # the other ranks may never come
                self._unsaved = None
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
        """Start the intervals of `maybe_save` again from now."""
        self._counters = run.counted().iteration.item(), run.progress.epoch
        self._time = time.monotonic()

    def _foreign_files(self, run: Run, names: list[str]) -> list[str]:
        """The files of another run, which `overwrite` will delete. Without it, they are an error."""
        if self._directory.are_own(names, run.lineage, run.writer):
            return []
        if self._overwrite:
            return names
        raise CheckpointError(
            f"cannot save: {self._directory.place} holds another run's checkpoints, up to "
            f"{names[-1]}. To go on with that run, call restore_latest first. To begin again, use "
            "another directory, or pass overwrite=True, which deletes them."
        )

    def _save(
        self, run: Run, metrics: Metrics, extra: Any, in_background: bool, for_best: bool = False
    ) -> Any:
        def work() -> Any:
            with self._turns.lock:
                self.wait()
                # A handler's save of a run not yet restored would bury the real one.
                if self._resuming and (paths := self.paths()):
                    return paths[-1]
                # Collectives from a second thread would interleave with the step's.
                detached = in_background and run.team.size == 1 and background.can_start()
                name = self._save_in_turn(run, metrics, extra, detached, for_best)
                if extra is not None:
                    run.set_extra(extra)
                self._has_saved, self._unsaved = True, None
                if not for_best:
                    self._mark(run)
                return (self._directory.place / name).shown

        return run.reading(work, "save")

    def _save_in_turn(
        self, run: Run, metrics: Metrics, extra: Any, detached: bool, for_best: bool
    ) -> str:
        """Name the next checkpoint and write it, on a thread if `detached`. Returns the name."""
        team, directory = run.team, self._directory
        numbers = team.first(lambda: self._numbers(metrics))
        names = team.first(directory.names)
        team.first(lambda: self._foreign_files(run, names))
        name, owned = "", True
        try:
            with run.changing("save"):  # so that the order of the names is that of the contents
                run.lineage.note_stored()
                taken = take(run, extra, self._frozen)
                name, for_best = team.first(
                    partial(directory.reserve, names, taken.contents.run, for_best)
                )
                taken.contents.run["store"] = {
                    "name": name,
                    "metrics": numbers,
                    "for_best": for_best,
                    "keep_best": directory.keep_best,
                    "minimize": directory.minimize,
                }
                if self._to_beat is not None and directory.score(numbers) < self._to_beat:
                    self._to_beat = directory.score(numbers)
                # A signal handler may have begun another since we waited.
                if detached and (self._pending is None or self._pending.is_over):
                    # The last save's memory is used again, since fresh pages cost more than the copy.
                    copy = taken._replace(contents=taken.contents.copied(self._copies))
                    self._copies = copy.contents.buffers
                    self._pending = BackgroundSave(partial(self._write, run, name, copy))
                    owned = False  # its thread gives the name up
            if owned:
                self._write(run, name, taken)()
        finally:
            if owned:
                directory.in_flight.discard(name)
        return name

    def _write(self, run: Run, name: str, taken: Save) -> Callable[[], None]:
        directory, team = self._directory, taken.team

        def begin() -> list[str]:
            foreign = self._foreign_files(run, directory.names())  # one may have come meanwhile
            directory.sweep()
            return foreign

        def tidy(foreign: list[str]) -> None:
            directory.delete([x for x in foreign if x != name])
            directory.prune()
            directory.sweep()

        def write() -> list[str]:
            foreign = team.first(begin)
            nonfinite = write_save(directory.place / name, taken)
            directory.note(taken.contents.run["lineage"][-1], name)
            self._overwrite = False
            team.first(lambda: tidy(foreign))
            return nonfinite

        try:
            team.first(directory.place.make_directory)
            nonfinite = in_turn(directory.place / "save", run, write)
        except BaseException:
            self._to_beat = None
            raise
        finally:
            directory.in_flight.discard(name)
        return partial(warn_of_nonfinite, directory.place / name, nonfinite)
