"""The numbered files in a directory of checkpoints: whose they are, and which of them to keep."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from updaters.checkpoint import health, lineage, replicas, shards
from updaters.checkpoint.container import Container
from updaters.checkpoint.lineage import Lineage
from updaters.checkpoint.records import STORE_NAME, ReplicaRecord, StoreRecord
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import TEMPORARY, Place, is_from_this_job, kind_in
from updaters.errors import CheckpointError, DamagedCheckpointError
from updaters.file_kinds import Kind


class Position(NamedTuple):
    """The save number and iteration in a file's name.

    It sorts by save number first, so that a run that was rolled back resumes from its last save.
    """

    number: int
    iteration: int

    @classmethod
    def of(cls, name: str) -> "Position":
        found = STORE_NAME.fullmatch(name)
        assert found is not None
        return cls(*map(int, found.groups()))

    @property
    def name(self) -> str:
        return f"save-{self.number:06}-iteration-{self.iteration}.ckpt"


def note_opened(place: Place, checksum: int) -> None:
    """Record that a file was loaded, and the newest file beside it. A later one is another process's."""
    lineage.opened[checksum] = None
    with suppress(CheckpointError):
        if STORE_NAME.fullmatch(place.name):
            names = filter(STORE_NAME.fullmatch, place.sibling("").entries())
            lineage.opened[checksum] = max(names, key=Position.of, default=None)


_BEFORE_ALL = Position(-1, 0)


class Saved(NamedTuple):
    """What a file's manifest says of where it came from."""

    name: str
    checksum: int
    writer: str | None
    replica: ReplicaRecord | None
    store: StoreRecord | None
    """None unless a store saved it under its present name."""

    @property
    def rank(self) -> int:
        return 0 if self.replica is None else self.replica.rank


@dataclass
class Directory:
    """A directory of numbered checkpoints, and the policy for which of them to keep."""

    place: Place
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: str | None = None
    minimize: bool = True
    set_aside: set[str] = field(default_factory=set)
    """Damaged files. They are neither deleted nor counted as kept."""
    in_flight: set[str] = field(default_factory=set)
    """Files that are being written. A signal handler's save can begin and end meanwhile."""
    _writer: str | None = None
    _known: Position = _BEFORE_ALL
    """The newest file that `_writer` has saved here, or that was here when it was restored."""
    _files: dict[str, Saved] = field(default_factory=dict)
    _finite: dict[str, bool] = field(default_factory=dict)

    def names(self) -> list[str]:
        """The numbered checkpoints, oldest first."""
        entries = self.place.entries().items()
        found = [x for x, is_directory in entries if STORE_NAME.fullmatch(x) and not is_directory]
        return sorted(found, key=Position.of)

    def unnumbered(self) -> list[str]:
        """The other checkpoints here, which `Checkpoints` did not name."""

        def is_checkpoint(name: str) -> bool:
            with suppress(CheckpointError), closing((self.place / name).open()) as reader:
                return kind_in(reader) == Kind.CHECKPOINT
            return False

        entries = self.place.entries().items()
        others = (x for x, is_directory in entries if not (is_directory or x.startswith(".")))
        return sorted(x for x in others if x.lower().endswith(".ckpt") or is_checkpoint(x))

    def read(self, name: str) -> Saved | None:
        with suppress(CheckpointError), closing(Container(self.place / name)) as file:
            if run := file.manifest.run:
                store = run.store if run.store and run.store.name == name else None
                writer = run.lineage[-1] if run.lineage and store else None
                return Saved(name, file.checksum, writer, run.replica, store)
        return None

    def _newest_first(self, names: list[str]) -> Iterator[Saved]:
        return filter(None, map(self.read, reversed(names)))

    def note(self, writer: str, name: str | None) -> None:
        """Record that this run has saved `name`, or was restored when that was the newest file."""
        self._writer = writer
        if name is not None:
            self._known = max(self._known, Position.of(name))

    def are_own(self, names: list[str], run: Lineage, writer: str) -> bool:
        """Whether a run may go on saving after these files."""
        if not names:
            return True
        newest = next(self._newest_first(names), None)
        if newest and (newest.writer == writer or newest.checksum == run.source):
            return True
        last = Position.of(names[-1])

        def is_unchanged_since(source: int) -> bool:
            return last <= Position.of(lineage.opened.get(source) or names[-1])

        if writer == self._writer:  # anything newer is from a second process that resumed here
            return last <= self._known
        if run.source is not None and any(
            x.checksum == run.source for x in self._newest_first(names)
        ):
            return is_unchanged_since(run.source)
        if newest and newest.writer in run.earlier:  # it was restored from a save elsewhere
            return last.iteration <= run.start
        if run.source is not None or not run.start:
            return False
        # It came from another library, whose state names no writer. So does each save from JAX.
        return (last <= self._known and last.iteration <= run.start) or any(
            x.checksum in lineage.opened
            and is_unchanged_since(x.checksum)
            and Position.of(x.name).iteration <= run.start
            for x in self._newest_first(names)
        )

    def reserve(self, names: list[str], run: Mapping[str, Any], for_best: bool) -> tuple[str, bool]:
        """Choose the next file's name, and say whether it is saved only for being the best.

        `run` is the manifest's record. `names` is a listing, which may lack this process's latest saves.
        """
        iteration, replica = run["iteration"], run.get("replica")
        last = max([self._known, *map(Position.of, [*names, *self.in_flight])])
        # A save for the best alone takes no number, or it would shift those that keep_every counts.
        for_best = for_best and iteration >= last.iteration and last.name not in self.in_flight
        position = Position(max(last.number, 0) + (not for_best), iteration)
        if position == last:  # this save replaces that file, to give it a metric
            self._files.pop(last.name, None)
            self._finite.pop(last.name, None)
            for_best = bool((file := self.read(last.name)) and file.store and file.store.for_best)
        others = self._by_other_ranks(names, run["lineage"][-1], replica["rank"]) if replica else ()
        for file in others:
            theirs = Position.of(file.name)
            assert file.replica is not None
            replicas.check_same_model(self.place, run, file.replica)
            if file.replica.digest == run["replica"]["digest"]:
                position = theirs
            elif theirs.iteration > iteration:  # that rank is ahead, and stays the latest
                position = Position(theirs.number, iteration)
        self.in_flight.add(position.name)
        return position.name, for_best

    def _by_other_ranks(self, names: list[str], writer: str, rank: int) -> Iterator[Saved]:
        """What this run's replicas have saved since this rank did, newest first."""
        unseen = self._newest_first([x for x in names if Position.of(x) > self._known])
        return takewhile(lambda x: x.writer == writer and x.replica and x.rank != rank, unseen)

    def was_saved_by_rank_zero(self, writer: str, rank: int) -> bool:
        """Whether rank 0 has saved a file that this rank has not yet seen."""
        files = [x for x in self._by_other_ranks(self.names(), writer, rank) if not x.rank]
        if files:
            self.note(writer, files[0].name)
        return bool(files)

    def _own(self) -> list[tuple[Saved, StoreRecord]]:
        """The files that a store saved under their present names, oldest first."""
        names = [name for name in self.names() if name not in self.set_aside]
        # Rank 0 may yet replace another rank's file.
        files = (
            known if (known := self._files.get(name)) and not known.rank else self.read(name)
            for name in names
        )
        self._files = {x.name: x for x in files if x}
        return [(x, x.store) for x in self._files.values() if x.store]

    def is_finite(self, name: str) -> bool:
        """Whether a file's weights are finite. A damaged one passes, as restoring it reports the damage."""
        if name not in self._finite:
            with suppress(DamagedCheckpointError), Source.open(self.place / name) as source:
                self._finite[name] = not health.nonfinite_in(source)
        return self._finite.get(name, True)

    def score(self, metrics: Mapping[str, float]) -> float:
        """The metric `keep_best`, with the sign by which lower is better. NaN if it is absent."""
        return metrics.get(self.keep_best or "", math.nan) * (1 if self.minimize else -1)

    def best(self) -> Saved | None:
        """The file with the best metric, among rank 0's files if it has saved any."""
        ranked = [
            (bool(file.rank), score, index, file)
            for index, (file, store) in enumerate(self._own())
            if not math.isnan(score := self.score(store.metrics))
        ]
        return min(ranked)[-1] if ranked else None

    def prune(self) -> None:
        """Delete the files that the policy does not keep. Call it once a new file is durable."""
        if self.keep_last is None and self.keep_best is None:
            return
        own = self._own()[::-1]
        newest_first = [file.name for file, _ in own]
        scheduled = [file.name for file, store in own if not store.for_best]
        kept = {*newest_first[:1], *self.in_flight}
        if self.keep_last is None:
            kept.update(scheduled)
        else:
            # A second save of one iteration stands in for the first, not for an earlier one.
            latest: dict[int, str] = {}
            for name in scheduled:
                latest.setdefault(Position.of(name).iteration, name)
            kept.update(list(latest.values())[: self.keep_last])
        if self.keep_every:
            kept.update(x for x in scheduled if Position.of(x).number % self.keep_every == 0)
        if self.keep_best is not None and (best := self.best()):
            kept.add(best.name)
        kept.add(next(filter(self.is_finite, newest_first), ""))
        self.delete([name for name in newest_first if name not in kept])

    def delete(self, names: list[str]) -> None:
        for name in names:
            shards.loosen(self.place / name)
            (self.place / name).delete()

    def sweep(self) -> None:
        """Delete what killed saves left, and the shards of deleted checkpoints."""
        entries = self.place.entries()

        def is_over(name: str) -> bool:
            is_ours = STORE_NAME.fullmatch(name) is not None
            return is_ours and (name in entries or name not in self.in_flight)

        for entry in entries:
            if temporary := TEMPORARY.fullmatch(entry):
                if is_over(temporary["name"]) and not is_from_this_job(temporary):
                    (self.place / entry).delete_if_abandoned()
            elif (name := entry.removesuffix(shards.SUFFIX)) not in entries and is_over(name):
                shards.sweep(self.place / name)
        self.place.abandon_uploads(
            lambda key: is_over(key.split("/")[0].removesuffix(shards.SUFFIX))
        )
