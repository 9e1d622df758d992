"""Writes a snapshot, if it could be loaded again."""

import secrets
import zipfile
from contextlib import closing, suppress
from pathlib import PurePath
from typing import Any

from updaters.checkpoint import container, health, shards
from updaters.checkpoint.snapshot import Snapshot
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import Place, kind_in
from updaters.config import registry
from updaters.errors import CheckpointError, listed, warn
from updaters.file_kinds import Kind
from updaters.training.run import Run
from updaters.training.saved import SavedRun
from updaters.training.snapshots import snapshot
from updaters.training.team import Team


def save(run: Run, place: Place, extra: Any = None, idle_weights: bool = True) -> None:
    def work() -> None:
        run.team.first(lambda: _check_target(place))
        warn_of_missing_counts(run)
        warn_of_nonfinite(place, write(place, snapshot(run, extra, idle_weights), run.team))

    run.team.once(
        f"{place} at {run.counted().iteration.item()}",
        lambda: run.occupied("save", work),
        lambda _: place.kind() is not None,
    )
    if extra is not None:
        run.extra = extra


def _check_target(place: Place) -> None:
    """A model in another format is never replaced by ours."""
    adapters = {".zip": "dl4j", ".safetensors": "safetensors"}
    if found := _foreign_model(place):
        raise CheckpointError(
            f"cannot save: {place} is a {found} model, which a checkpoint would replace. Choose "
            f"another name, or write that format with updaters.interop.{found}.save."
        )
    if adapter := adapters.get(PurePath(place.name).suffix.lower()):
        warn(
            f"{place} will be an updaters checkpoint, whatever its name says. For that format, use "
            f"updaters.interop.{adapter}.save."
        )


def _foreign_model(place: Place) -> str | None:
    # What cannot be read may still be writable, and writing reports its own errors.
    with suppress(CheckpointError, zipfile.BadZipFile, OSError), closing(place.open()) as reader:
        kind = kind_in(reader)
        if kind == Kind.ZIP:
            reader.fetch(max(reader.size - 2**20, 0), reader.size)  # where a zip lists its entries
            return "dl4j" if "coefficients.bin" in zipfile.ZipFile(reader.file).namelist() else None
        return "safetensors" if kind == Kind.SAFETENSORS else None
    return None


def warn_of_nonfinite(place: Place, names: list[str]) -> None:
    if names:
        warn(
            f"{place} was saved with NaN or infinite weights in {listed(names)}: the run has diverged."
        )


def warn_of_missing_counts(run: Run) -> None:
    if names := run.used_without_count():
        warn(
            f"the state of {listed(names)} is used, but is saved with a step count of 0, so bias "
            "correction would start again. If other processes stepped these buffers, say how often: "
            "Optimizer.from_buffers(..., initialize=False, step_counts=...)."
        )


def write(place: Place, snapshot: Snapshot, team: Team) -> list[str]:
    """Raises, before anything is written, if it could not be loaded. Returns `health.scanned`."""
    record = snapshot.run

    def examine() -> list[str]:
        return health.scanned(_check_loads(place, snapshot))

    names = [name for found in team.each(examine) for name in found]
    record["attachments"][health.ATTACHMENT] = health.hint(names, record["iteration"])
    if not snapshot.extents:
        container.write(place, {"run": record}, snapshot.buffers)
        shards.remove_shards(place)
        return names
    token = team.first(lambda: secrets.token_hex(8))
    try:
        shards.tokens_in_use.add(token)
        written = team.each(
            lambda: shards.write_shard(place, snapshot, token, team.rank, team.size)
        )
        team.first(lambda: shards.write_index(place, snapshot, written))
    finally:
        shards.tokens_in_use.discard(token)
    return names


def _check_loads(place: Place, snapshot: Snapshot) -> Source:
    unknown = registry.unregistered([snapshot.run[key] for key in ("config", "learning_rates")])
    # Packed and unpacked, it is what a reader will see.
    packed = container.pack(snapshot.run)
    with container.refusing_to_save():
        record = container.unpack(packed, str(place))
        source = Source.of(snapshot._replace(run=record), str(place), copies=False)
        source.extras() if unknown else SavedRun(source)
    if unknown:
        warn(
            f"{place} will not load until {listed(sorted(unknown))} is registered, with @updaters.register."
        )
    return source
