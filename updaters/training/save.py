"""Saves a run, after checking that the file will load and that it may replace what is there."""

import os
import secrets
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from updaters.checkpoint import container, health, replicas, shards
from updaters.checkpoint.contents import Contents
from updaters.checkpoint.records import LARGEST_COUNT, ProgressRecord, validated
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import Place, kind_in
from updaters.checkpoint.streams import Stream
from updaters.config import registry
from updaters.errors import CheckpointError, listed, warn
from updaters.file_kinds import Kind
from updaters.process import no_fork
from updaters.training.attachment import GENERATORS, all_attachments
from updaters.training.outline import outline_of
from updaters.training.read_manifest import snapshot_of
from updaters.training.run import Run
from updaters.training.team import Team
from updaters.training.write_manifest import contents_of

T = TypeVar("T")

_ADAPTERS = {".zip": "dl4j", ".safetensors": "safetensors"}
_PROGRESS = ProgressRecord.model_fields.keys()
_turns: set[tuple[str, int, int]] = set()  # a place, a run and a process


class Save(NamedTuple):
    """Everything that writing a checkpoint needs, so that another thread can do it."""

    contents: Contents
    team: Team
    generators: dict[str, bytes]
    """The random generators of a replica other than rank 0, if it has drawn from them."""
    diverged: list[str]
    """The model's tensors with a NaN, other than the trained weights."""
    loaded_with: set[object]
    """The layout's `Outline.loaded_with`."""


def save_run(run: Run, place: Place, extra: Any = None, frozen: bool = True) -> None:
    def work() -> None:
        if isinstance(place, Stream):
            return _save_to_stream(run, place, extra, frozen)
        run.team.first(lambda: _check_target(place))
        taken = take(run, extra, frozen)
        action = partial(write_save, place, taken)
        is_shared = "replica" in taken.contents.run
        warn_of_nonfinite(place, in_turn(place, run, action) if is_shared else action())

    run.reading(work, "save")
    if extra is not None:
        run.set_extra(extra)


def _save_to_stream(run: Run, place: Any, extra: Any, frozen: bool) -> None:
    run.check_whole()
    found, _, _, diverged, loaded_with = take(run, extra, frozen)
    found.run.pop("replica", None)
    _check_loads(place, found, loaded_with)
    names = health.nonfinite_among(found) + diverged
    found.run["attachments"][health.ATTACHMENT] = health.hint(names, found.run["iteration"])
    container.write(place, {"run": found.run}, found.buffers)
    warn_of_nonfinite(place, names)


def contents(run: Run, extra: Any = None, frozen: bool = True) -> Contents:
    """This rank's part of a checkpoint. Without `frozen`, unchanged base weights are only checksums."""
    team, model = run.team, run.model

    def own() -> Contents:
        attachments = all_attachments(run, frozen) | (
            {GENERATORS: dict(generators)} if model else {}
        )
        return contents_of(run, run.extra if extra is None else extra, attachments, absent)

    with run.changing("save"):
        team.together(run.pull)
        absent = {**({} if frozen else _base_checksums(run)), **run.absent}
        generators: Any = model and team.each(lambda: [team.world_rank(), model.generators()])
        return team.together(own)


def _base_checksums(run: Run) -> dict[str, int]:
    """The checksums of the untrained weights that have not changed on any rank."""
    base = run.base
    for names in run.team.each(lambda: [*base.notice_changes(run.memory)]):
        base.changed.update(names)
    idle = [name for name, x in run.layout.items() if x.idle and name not in base.changed]
    checksums = {name: weights_checksum(run, name) for name in idle}
    for names in run.team.each(
        lambda: [x for x, y in checksums.items() if base.checksums.setdefault(x, y) != y]
    ):
        base.changed.update(names)
    return {name: x for name, x in checksums.items() if name not in base.changed}


def weights_checksum(run: Run, name: str) -> int:
    """A checksum of a parameter's weights in row-major order, whatever their order in memory."""
    parameter = run.layout[name]
    values = parameter.geometry.view(run.team.whole(run.memory, parameter))
    return xxhash.xxh3_64_intdigest(np.ravel(values).view(np.uint8).data)


def take(run: Run, extra: Any, frozen: bool) -> Save:
    """Collect all that a save writes. Its arrays are still the live ones."""
    found, model, counts = contents(run, extra, frozen), run.model, run.progress.counts
    run.team.together(lambda: _check_counts(run))
    found.run.pop("changed", None)  # a file says that by holding those weights
    diverged = run.team.together(model.diverged) if model else []
    absent = [name for name, x in found.run["parameters"].items() if "checksum" in x]
    is_usual = 0 <= counts.min() <= counts.max() <= LARGEST_COUNT
    loaded_with = outline_of(run.layout, absent).loaded_with if is_usual else set()
    if (job := run.team.job()) is not None:
        found.run["replica"] = replicas.stamp(found, job, run.lineage.model)
    drawn = model.generators() if job and job.rank and model and model.has_drawn() else {}
    return Save(found, run.team, drawn, diverged, loaded_with)


def in_turn(place: Place, run: Run, action: Callable[[], T]) -> T:
    """Do `action` while other processes' saves wait. A signal handler's save shares its run's lock."""
    key, team = (str(place), id(run), os.getpid()), run.team
    if key in _turns:
        return action()
    lock = None if team.rank else place.lock() or team.lock(str(place))

    def acquire() -> None:
        _turns.add(key)
        if lock is not None:
            lock.acquire()

    def release() -> None:
        if lock is not None:
            lock.release()
        _turns.discard(key)

    try:
        team.together(acquire)
        return action()
    finally:
        try:
            release()
        finally:  # Ctrl-C may have come before that could hold it back
            release()


def _check_target(place: Place) -> None:
    """Refuse to replace a model in another format, or to save under such a format's suffix."""
    if found := _foreign_model(place):
        raise CheckpointError(
            f"cannot save: {place} is a {found} model, which a checkpoint would replace. Choose "
            f"another name, or write that format with updaters.interop.{found}.save."
        )
    if adapter := _ADAPTERS.get(PurePath(place.name).suffix.lower()):
        raise CheckpointError(
            f"cannot save: {place} would be a checkpoint under the name of another format. End the "
            f"name in .ckpt, or write that format with updaters.interop.{adapter}.save."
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


def _check_counts(run: Run) -> None:
    """Refuse used state with a step count of 0, as when other processes stepped the caller's buffers."""
    if "state" in run.memory.given and (names := run.used_without_count()):
        raise CheckpointError(
            f"cannot save: the state of {listed(names)} is used, but has a step count of 0, so bias "
            "correction would start again. If other processes stepped these buffers, say how often: "
            "Optimizer.from_buffers(..., initialize=False, step_counts=...)."
        )


def write_save(place: Place, taken: Save) -> list[str]:
    """Write a checkpoint, and return the names of the non-finite weights.

    If the file could not be loaded, this raises before anything is written.
    """
    found, team, generators, diverged, loaded_with = taken
    record = found.run

    def examine() -> list[str]:
        _check_loads(place, found, loaded_with)
        return health.nonfinite_among(found) + diverged

    names = [name for own in team.each(examine) for name in own]
    record["attachments"][health.ATTACHMENT] = health.hint(names, record["iteration"])
    if names:
        team.first(lambda: _spare_finite(place, names))
    if found.extents:
        _write_sharded(place, found, team)
    elif "replica" not in record or replicas.must_write(place, record):
        shards.loosen(place)
        container.write(place, {"run": record}, found.buffers)
        shards.sweep(place)
    if generators:
        replicas.write_generators(place, record["replica"], generators)
    return names


def _spare_finite(place: Place, names: list[str]) -> None:
    """Refuse to replace a finite checkpoint by one that has diverged."""
    is_finite = False
    with suppress(CheckpointError), Source.open(place) as source:
        is_finite = not health.nonfinite_in(source)
    if is_finite:
        raise _diverged(place, names)


def check_export(place: Place, run: Run) -> None:
    """Refuse to export diverged weights over an existing file."""
    if (names := run.nonfinite_weights()) and place.kind() is not None:
        raise _diverged(place, names)


def _diverged(place: Place, names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"cannot save: the run has diverged, with NaN or infinite weights in {listed(names)}, and "
        f"would replace the earlier weights in {place}. Go back to those, or save under another name."
    )


def _write_sharded(place: Place, found: Contents, team: Team) -> None:
    def begin() -> str:
        shards.sweep(place)
        shards.loosen(place, token := secrets.token_hex(8))
        return token

    def give_up() -> None:
        """Each rank deletes its own, since their disks may not be the same."""
        with suppress(CheckpointError):
            if not is_listed:
                file.delete()

    token = team.first(begin)
    file = shards.shard_file(place, token, team.rank, team.size)
    try:
        shards.tokens_in_use.add(token)
        written = team.each(lambda: shards.write_shard(file, found))
        team.first(lambda: shards.write_index(place, found, written))
    except CheckpointError:  # on all ranks, and so none is still writing
        is_listed = team.first(lambda: token in shards.tokens_of(place))
        team.each(give_up)
        raise
    finally:
        shards.tokens_in_use.discard(token)
        if not team.rank:
            shards.sweep(place)
    team.together(lambda: None)  # so that the old shards are gone when any rank returns


def _check_loads(place: Place, found: Contents, loaded_with: set[object]) -> None:
    """Check the contents as a load would. After a layout has passed once, only the progress is checked."""
    record, where = found.run, str(place)
    own = record["own_types"]
    types = own and (
        *own,
        *registry.types_of("updater").values(),
        *registry.types_of("schedule").values(),
    )
    with container.refusing_to_save(), no_fork.lock:
        if (types or None) in loaded_with:
            validated(ProgressRecord, {x: record[x] for x in record.keys() & _PROGRESS}, where)
            return
        record = container.unpack(container.pack(record), where)
        source = Source.of(found._replace(run=record), where, copies=False)
        unknown = registry.unregistered(own)
        source.extras() if unknown else snapshot_of(source)
    if unknown:
        warn(
            f"{place} will not load until {listed(sorted(unknown))} is registered, with @updaters.register."
        )
    else:
        loaded_with.add(types or None)
