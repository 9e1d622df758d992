"""A sharded checkpoint is an index file, and one file per rank in a directory beside it."""

import re
from collections.abc import Sequence
from contextlib import suppress

from updaters.checkpoint import container
from updaters.checkpoint.container import Container
from updaters.checkpoint.records import SHARD_NAME, ShardRecord
from updaters.checkpoint.snapshot import Snapshot
from updaters.checkpoint.storage import TEMPORARY, Place
from updaters.errors import CheckpointError, DamagedCheckpointError

SUFFIX = ".shards"
tokens_in_use: set[str] = set()
"""Of this process's unfinished saves, which a signal handler's save must leave alone."""


def write_shard(
    place: Place, snapshot: Snapshot, token: str, rank: int, ranks: int
) -> dict[str, object]:
    """`token` is new for each save, so the shards of the previous one stay until the index moves."""
    directory, name = place.beside(SUFFIX), f"{token}-{rank}-of-{ranks}.shard"
    directory.make_directory()
    buffers = {buffer: snapshot.buffers[buffer] for buffer in snapshot.extents}
    checksum = container.write(directory / name, {"extents": snapshot.extents}, buffers)
    return {"file": name, "checksum": checksum}


def write_index(place: Place, snapshot: Snapshot, shards: Sequence[dict[str, object]]) -> None:
    for shard in shards:  # or a save to disks that are not shared would replace a good one
        try:
            open_shard(place, ShardRecord.model_validate(shard)).close()
        except DamagedCheckpointError as error:
            raise CheckpointError(
                f"cannot save: all ranks must write to one path on a shared file system. {error}"
            ) from None
    shared = {name: flat for name, flat in snapshot.buffers.items() if name not in snapshot.extents}
    container.write(place, {"run": snapshot.run, "shards": shards}, shared)
    remove_shards(place, keep=[shard["file"] for shard in shards])


def remove_shards(place: Place, keep: Sequence[object] = ()) -> None:
    """Delete the shards of earlier and of unfinished saves, and nothing else."""
    directory = place.beside(SUFFIX)
    with suppress(CheckpointError):
        for name in (names := directory.entries()):
            temporary = re.fullmatch(TEMPORARY, name)
            ours = re.fullmatch(SHARD_NAME, temporary["name"] if temporary else name)
            if ours and name not in keep and name.lstrip(".")[:16] not in tokens_in_use:
                (directory / name).delete()
        if place.seeks or names:
            directory.delete_if_empty()


def open_shard(place: Place, record: ShardRecord) -> Container:
    file = place.beside(SUFFIX) / record.file
    if file.kind() is None:
        raise DamagedCheckpointError(
            f"{place}: the shard {file} is missing. "
            f"Copy or rename a sharded checkpoint together with its {SUFFIX} directory."
        )
    shard = Container(file)
    if shard.checksum != record.checksum or shard.manifest.extents is None:
        shard.close()
        raise DamagedCheckpointError(
            f"{place}: the shard {file} is foreign: another save or rank wrote it."
        )
    return shard
