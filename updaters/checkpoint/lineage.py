"""Where a live run came from, so that a checkpoint directory can tell its files from another run's."""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

opened: dict[int, str | None] = {}
"""The checksum of each file that this process has loaded, with its directory's newest file then."""


class Job(NamedTuple):
    """One start of several processes that may each hold a copy of a run, as under DDP."""

    name: str
    rank: int


@dataclass
class Lineage:
    """A run's identity as a writer of checkpoints, and the checkpoints that it descends from."""

    model: str = ""
    """The same for this run's copies on all the ranks of a job, and for no other run there."""
    earlier: list[str] = field(default_factory=list)
    """The writers of the checkpoints that led to this run, oldest first."""
    source: int | None = None
    """The checksum of the file that it was restored from."""
    start: int = 0
    """The iteration at which it was restored, or taken over from another library."""
    is_stored: bool = False
    """Until a store has saved it, its files name no writer, so that equal runs give equal bytes."""
    _token: str = field(default_factory=lambda: secrets.token_hex(8))

    def writer(self, job: Job | None) -> str:
        """This run's name in its files. Its replicas, forks and rebuilds share it."""
        return (
            self._token
            if job is None
            else xxhash.xxh3_64_hexdigest(f"{job.name} {self.model}".encode())
        )

    def writers(self, job: Job | None) -> list[str]:
        own = [self.writer(job)] if self.is_stored else []
        return [x for x in self.earlier if x not in own] + own

    def note_stored(self) -> None:
        self.is_stored = True

    def began_at(self, iteration: int) -> None:
        self.start = iteration

    def resumed(self, iteration: int, earlier: list[str], source: int | None) -> None:
        self.start, self.earlier, self.source = iteration, earlier, source
