"""The numbered files in a directory of checkpoints, and which of them to keep."""

import math
import re
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field

from updaters.checkpoint import health, shards
from updaters.checkpoint.container import Container
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import TEMPORARY, Place
from updaters.config.fields import to_number
from updaters.config.problems import located
from updaters.errors import CheckpointError, ConfigError, DamagedCheckpointError, brief, warn

# Numbered by save, not by iteration, so that a run that was rolled back still resumes from its
# most recent save.
_NAME = re.compile(r"save-([0-9]{6,})-iteration-[0-9]+\.ckpt")


@dataclass
class Directory:
    place: Place
    keep_last: int | None
    keep_every: int | None
    keep_best: str | None
    minimize: bool
    set_aside: set[str] = field(default_factory=set)
    """Damaged files, and another run's. They are neither deleted nor counted as kept."""
    in_flight: set[str] = field(default_factory=set)
    """Files that are being written. A signal handler's save can begin and end meanwhile."""
    _saved: int = 0
    _metrics: dict[str, Mapping[str, float]] = field(default_factory=dict)
    _finite: dict[str, bool] = field(default_factory=dict)

    def names(self) -> list[str]:
        """Oldest first."""
        entries = self.place.entries().items()
        found = [
            name for name, is_directory in entries if _NAME.fullmatch(name) and not is_directory
        ]
        return sorted(found, key=lambda name: (_number(name), name))

    def last_number(self) -> int:
        return max(map(_number, self.names()), default=0)

    def reserve(self, listed: int, iteration: int) -> str:
        """The next name. `listed` is a `last_number`, which this process may have passed since."""
        number = 1 + max(listed, self._saved, *map(_number, self.in_flight))
        self.in_flight.add(name := f"save-{number:06}-iteration-{iteration}.ckpt")
        return name

    def note_saved(self, name: str) -> None:
        self._saved = max(self._saved, _number(name))

    def spare_another_run(self, iteration: int) -> None:
        """For a first save without a restore: files that are further on are not this run's."""
        own = list(self._own()) if self.keep_last is not None else []
        if own and _iteration(own[-1]) > iteration:
            self.set_aside.update(own)
            warn(
                f"{self.place} holds {own[-1]}, and this run, at iteration {iteration}, did not "
                "restore it. Those files stay for now, but the next restart will resume this run "
                "and prune them. Call restore_latest first, or use another directory."
            )

    def checked_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        if not isinstance(metrics, Mapping):
            raise ConfigError(
                f"metrics: expected numbers by name, such as {{'loss': 0.3}}, got {brief(metrics)}."
            )
        if metrics and self.keep_best is not None and self.keep_best not in metrics:
            raise ConfigError(
                f"keep_best needs the metric {self.keep_best!r}, got only {list(metrics)}."
            )
        with located("metrics"):
            return {str(name): to_number(value) for name, value in metrics.items()}

    def _own(self) -> dict[str, Mapping[str, float]]:
        """The files that a store saved under their present names, with their metrics."""
        names = [name for name in self.names() if name not in self.set_aside]
        for name in names:
            if name not in self._metrics:
                with suppress(CheckpointError), closing(Container(self.place / name)) as file:
                    run = file.manifest.run
                    if run and run.store and run.store.name == name:
                        self._metrics[name] = run.store.metrics
        return {name: self._metrics[name] for name in names if name in self._metrics}

    def is_finite(self, name: str) -> bool:
        """A damaged file counts as finite: restoring it is what reports damage."""
        if name not in self._finite:
            with suppress(DamagedCheckpointError), Source.open(self.place / name) as source:
                self._finite[name] = not health.nonfinite_in(source)
        return self._finite.get(name, True)

    def best(self) -> str | None:
        if self.keep_best is None:
            raise ConfigError("there is no metric to be best by. Give the store keep_best.")
        scores = {name: x.get(self.keep_best, math.nan) for name, x in self._own().items()}
        ranked = [name for name, score in scores.items() if not math.isnan(score)]
        return (min if self.minimize else max)(ranked, key=scores.__getitem__, default=None)

    def prune(self) -> None:
        """Called once a new file is durable."""
        if self.keep_last is not None:
            newest_first = list(self._own())[::-1]
            # A second save of one iteration stands in for the first, not for an earlier one.
            latest: dict[int, str] = {}
            for name in newest_first:
                latest.setdefault(_iteration(name), name)
            kept = {*list(latest.values())[: self.keep_last], *self.in_flight}
            kept.add(next(filter(self.is_finite, newest_first), ""))
            kept.add((self.best() if self.keep_best is not None else None) or "")
            for name in newest_first:
                if name not in kept and not (
                    self.keep_every and _number(name) % self.keep_every == 0
                ):
                    (self.place / name).delete()
        self._sweep()

    def _sweep(self) -> None:
        """Delete what killed saves left, and shards that have lost their index."""
        entries = self.place.entries()
        newest = max((_number(name) for name in entries if _NAME.fullmatch(name)), default=0)

        def is_over(name: str) -> bool:
            return (
                bool(_NAME.fullmatch(name))
                and _number(name) <= newest
                and (name in entries or name not in self.in_flight)
            )

        for entry in entries:
            temporary = re.fullmatch(TEMPORARY, entry)
            name = temporary["name"] if temporary else entry.removesuffix(shards.SUFFIX)
            if name != entry and is_over(name):
                if temporary:
                    (self.place / entry).delete()
                elif name not in entries:
                    shards.remove_shards(self.place / name)
        self.place.abandon_uploads(
            lambda key: is_over(key.split("/")[0].removesuffix(shards.SUFFIX))
        )


def _number(name: str) -> int:
    return int(name.split("-")[1])


def _iteration(name: str) -> int:
    return int(name.removesuffix(".ckpt").split("-")[3])
