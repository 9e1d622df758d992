"""A sharded checkpoint is an index file, and one file per rank in a directory beside it.

The shards of one save share a token. They are deleted only if a marker calls them loose and no
index in the folder lists them, since an index may have been renamed or moved away.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from updaters.checkpoint import container
from updaters.checkpoint.container import Container
from updaters.checkpoint.contents import Contents
from updaters.checkpoint.records import SHARD_NAME, STORE_NAME, Manifest, ShardRecord
from updaters.checkpoint.storage import TEMPORARY, Place
from updaters.errors import CheckpointError, DamagedCheckpointError

SUFFIX = ".shards"
_LOOSE, _GENERATORS = ".loose", ".generators"
_OURS = re.compile(rf"{SHARD_NAME}|[0-9a-f]{{16}}(\{_LOOSE}|-[0-9]+\{_GENERATORS})")
_TOKEN = slice(16)

tokens_in_use: set[str] = set()
"""The tokens of this process's unfinished saves, which a signal handler's save must leave alone."""


def shard_file(place: Place, token: str, rank: int, ranks: int) -> Place:
    """Where a rank's shard goes. Each save has a new `token`, so it overwrites no earlier shard."""
    return place.beside(SUFFIX) / f"{token}-{rank}-of-{ranks}.shard"


def generators_file(place: Place, digest: int, rank: int) -> Place:
    return place.beside(SUFFIX) / f"{digest:016x}-{rank}{_GENERATORS}"


def write_shard(file: Place, contents: Contents) -> dict[str, object]:
    file.sibling("").make_directory()
    buffers = {buffer: contents.buffers[buffer] for buffer in contents.extents}
    checksum = container.write(file, {"extents": contents.extents}, buffers)
    return {"file": file.name, "checksum": checksum}


def write_index(place: Place, contents: Contents, shards: Sequence[dict[str, object]]) -> None:
    for shard in shards:  # or a save to disks that are not shared would replace a good one
        try:
            open_shard(place, ShardRecord.model_validate(shard)).close()
        except DamagedCheckpointError as error:
            raise CheckpointError(
                f"cannot save: all ranks must write to one path on a shared file system. {error}"
            ) from None
    shared = {name: flat for name, flat in contents.buffers.items() if name not in contents.extents}
    container.write(place, {"run": contents.run, "shards": shards}, shared)


def loosen(place: Place, token: str | None = None) -> None:
    """Mark the shards of a save that begins, and those of an index that is about to go."""
    directory = place.beside(SUFFIX)
    tokens = set() if token is None else {token}
    with suppress(CheckpointError):
        tokens |= tokens_of(place) if directory.entries() else set()
    for each in tokens:
        _mark(directory, each)


def _mark(directory: Place, token: str) -> None:
    directory.make_directory()
    with (directory / f"{token}{_LOOSE}").replacing() as file:
        file.write(b"These shards are deleted once no checkpoint lists them.\n")


def sweep(place: Place) -> None:
    """Delete what earlier, failed and killed saves left beside this place, and nothing else."""
    directory = place.beside(SUFFIX)
    with suppress(CheckpointError):
        if not (entries := directory.entries()):
            return directory.delete_if_empty() if place.seeks else None
        current = _claimed(place)
        names = [x for x in entries if _OURS.fullmatch(x) and x[_TOKEN] not in tokens_in_use]
        loose = {x[_TOKEN] for x in names if x.endswith((_LOOSE, _GENERATORS))}
        has_others = any(not x.endswith(_LOOSE) and x[_TOKEN] not in current for x in names)
        renamed = {*_of_renamed_indexes(place)} - current if has_others else set()
        for token in renamed & {x[_TOKEN] for x in names} - loose:
            _mark(directory, token)  # for when that index goes too
        for name in sorted(names, key=lambda name: name.endswith(_LOOSE)):  # markers go last
            token = name[_TOKEN]
            if name.endswith(_LOOSE) if token in current else token in loose - renamed:
                (directory / name).delete()
        for entry in entries:
            found = TEMPORARY.fullmatch(entry)
            if found and _OURS.fullmatch(found["name"]) and entry[1:][_TOKEN] not in tokens_in_use:
                (directory / entry).delete_if_abandoned()
        directory.delete_if_empty()


def _manifest(place: Place) -> Manifest | None:
    """A checkpoint's manifest, or None if it is absent or damaged. Any other failure raises."""
    if place.kind() == "file":
        with suppress(DamagedCheckpointError), closing(Container(place)) as file:
            return file.manifest
    return None


def _tokens(manifest: Manifest | None) -> set[str]:
    return {x.file[_TOKEN] for x in (manifest and manifest.shards) or ()}


def tokens_of(place: Place) -> set[str]:
    return _tokens(_manifest(place))


def _claimed(place: Place) -> set[str]:
    """The tokens of a checkpoint's shards, and of its replicas' generators."""
    manifest = _manifest(place)
    replica = manifest and manifest.run and manifest.run.replica
    return _tokens(manifest) | ({f"{replica.digest:016x}"} if replica else set())


def _of_renamed_indexes(place: Place) -> Iterator[str]:
    """The tokens that other indexes in the folder list, and have no shards of their own for."""
    for name, is_directory in place.sibling("").entries().items():
        if is_directory or name == place.name or name.startswith(".") or STORE_NAME.fullmatch(name):
            continue
        other = place.sibling(name)
        with suppress(CheckpointError):  # someone else's file
            if tokens := _claimed(other):
                yield from tokens - {x[_TOKEN] for x in other.beside(SUFFIX).entries()}


def open_shard(place: Place, record: ShardRecord) -> Container:
    own = place.beside(SUFFIX) / record.file
    if (file := found(place, own)) is None:
        raise DamagedCheckpointError(
            f"{place}: the shard {own} is missing. "
            f"Copy or move a sharded checkpoint together with its {SUFFIX} directory."
        )
    shard = Container(file)
    if shard.checksum != record.checksum or shard.manifest.extents is None:
        shard.close()
        raise DamagedCheckpointError(
            f"{place}: the shard {file} is foreign: another save or rank wrote it."
        )
    return shard


def found(place: Place, file: Place) -> Place | None:
    """Find a file that belongs to a checkpoint. After a rename, it is in the old name's directory."""
    if file.kind():
        return file
    with suppress(CheckpointError):
        for name, is_directory in place.sibling("").entries().items():
            if is_directory and name.endswith(SUFFIX) and (place.sibling(name) / file.name).kind():
                return place.sibling(name) / file.name
    return None
