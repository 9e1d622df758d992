"""One file: a header, a manifest and aligned buffers, with every byte under a checksum."""

import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import msgpack
import numpy as np
import xxhash

from updaters.arrays import Array, DType
from updaters.checkpoint.contents import Flat, read
from updaters.checkpoint.records import (
    VERSIONS,
    Manifest,
    dtype_name,
    named_dtype,
    validated,
)
from updaters.checkpoint.storage import Place, failing_as
from updaters.errors import CheckpointError, DamagedCheckpointError
from updaters.file_kinds import MAGIC, kind_by

CHUNK = 2**20
MAX_MANIFEST = 64 * 2**20
_ALIGNMENT = 64
# Magic, version, manifest length, manifest checksum; then a checksum of those. The same in every
# version, so that a newer file can be told from a damaged one.
_HEADER = struct.Struct("<8sIIQ")
_HEADER_SIZE = _HEADER.size + 8
_WRITEBACK = 16 * CHUNK


def checksum(data: Any) -> int:
    hasher = xxhash.xxh3_64()
    hasher.update(data)  # unlike the one-call form, this always lets other threads run
    return hasher.intdigest()


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def _chunk_count(length: int) -> int:
    return -(-length // CHUNK)


def pack(manifest: Mapping[str, Any]) -> bytes:
    try:
        return _within_limit(msgpack.packb(manifest))
    except (ValueError, OverflowError) as error:
        raise CheckpointError(f"cannot save: {error}. Nothing was written.") from None


def _within_limit(packed: bytes) -> bytes:
    if len(packed) > MAX_MANIFEST:
        raise CheckpointError(
            f"cannot save: the manifest would pass its limit of {MAX_MANIFEST // 2**20} MiB. "
            "Keep large extras in numpy arrays. Nothing was written."
        )
    return packed


def unpack(packed: bytes, source: str) -> Any:
    try:
        # Skipping allocates nothing, so a list that claims more items than follow is caught first.
        walker = msgpack.Unpacker(max_buffer_size=MAX_MANIFEST)
        walker.feed(packed)
        walker.skip()
        return msgpack.unpackb(packed, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        reason = str(error) or type(error).__name__
        raise DamagedCheckpointError(f"{source}: the manifest is not msgpack: {reason}.") from None


def write(place: Place, fields: Mapping[str, Any], buffers: Mapping[str, Flat]) -> int:
    """Write a file atomically, and return its manifest's checksum, which covers all of it.

    The caller has checked that `fields["run"]` loads; the rest is checked here.
    """
    table: dict[str, dict[str, Any]] = {}
    end = 0
    for name, flat in buffers.items():
        blank = bytes(8 * _chunk_count(flat.nbytes))
        table[name] = {
            "dtype": dtype_name(flat.dtype), "size": flat.size, "offset": end, "checksums": blank
        }  # fmt: skip
        end = _aligned(end + flat.nbytes)
    with refusing_to_save():
        small = pack({"buffers": table, **fields, "run": None})
        validated(Manifest, unpack(small, str(place)), str(place))
    # The fields are packed once. A map of under 16 keys has one byte before them, which counts them.
    rest = pack(fields)[1:]

    def manifest() -> bytes:
        return _within_limit(bytes([0x81 + len(fields)]) + pack({"buffers": table})[1:] + rest)

    manifest()  # refuses one that is too large, before anything is written

    def front() -> bytes:
        packed = manifest()
        header = _HEADER.pack(MAGIC, VERSIONS[-1], len(packed), checksum(packed))
        whole = header + checksum(header).to_bytes(8, "little") + packed
        return whole.ljust(_aligned(len(whole)), b"\0")

    # The checksums come first in the file. Where it cannot seek back, they take a pass of their own.
    for name in () if place.seeks else buffers:
        each = chunks(buffers[name])
        table[name]["checksums"] = b"".join(checksum(x).to_bytes(8, "little") for x in each)
    with place.replacing() as file:
        file.write(front())
        for name, flat in buffers.items():
            checksums = _write_chunks(file, flat, place.seeks)
            if not place.seeks and checksums != table[name]["checksums"]:
                raise CheckpointError(
                    f"cannot write {place}: the buffer {name!r} changed during the upload. If other "
                    "processes step it, save a copy, as Checkpoints(background=True) does."
                )
            table[name]["checksums"] = checksums
            file.write(bytes(-flat.nbytes % _ALIGNMENT))
        if place.seeks:
            file.seek(0)
            file.write(front())
    return checksum(manifest())


@contextmanager
def refusing_to_save() -> Iterator[None]:
    """Turn a failed load check, made before a save, into an error that says nothing was written."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot save, since the file could not be loaded. Nothing was written. {error}"
        ) from None


def chunks(flat: Flat) -> Iterator[Array]:
    """A buffer's bytes, chunk by chunk.

    Each is a copy, so what is hashed is what is written, even if another process steps the buffer.
    """
    itemsize = flat.dtype.itemsize
    staging = np.empty(min(CHUNK // itemsize + 2, flat.size), flat.dtype)
    for start in range(0, flat.nbytes, CHUNK):
        first, skip = divmod(start, itemsize)
        values = read(flat, first, staging[: flat.size - first])
        yield values.view(np.uint8)[skip : skip + CHUNK]


def _write_chunks(file: BinaryIO, flat: Flat, local: bool) -> bytes:
    checksums = bytearray()
    for number, chunk in enumerate(chunks(flat)):
        checksums += checksum(chunk).to_bytes(8, "little")
        file.write(chunk.data)
        if (
            local
            and (number * CHUNK + chunk.size) % _WRITEBACK == 0
            and hasattr(os, "posix_fadvise")
        ):
            # This sets the disk to work now, beside the hashing, instead of at the final fsync.
            written = file.tell() - _WRITEBACK
            with suppress(OSError):  # it is only advice
                os.posix_fadvise(file.fileno(), written, _WRITEBACK, os.POSIX_FADV_DONTNEED)
    return bytes(checksums)


class Container:
    """An open file. Everything but the buffers' own bytes has been checked."""

    def __init__(self, place: Place) -> None:
        self._reader = place.open()
        try:
            self.name, self.size = self._reader.name, self._reader.size
            self._read_manifest()
            self._check_table()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._reader.close()

    def _damaged(self, what: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.name} is damaged: {what}. Use an earlier checkpoint.")

    def _read_manifest(self) -> None:
        header = self._bytes(0, min(_HEADER_SIZE, self.size))
        if not MAGIC.startswith(header[:8]):
            kind = kind_by(header)
            doubt = (
                f": it looks like {kind}" if kind else ", or its header's magic number is damaged"
            )
            raise DamagedCheckpointError(f"{self.name} is not an updaters checkpoint{doubt}.")
        if len(header) < _HEADER_SIZE:
            raise self._damaged(f"it is cut short in its header, at {len(header)} bytes")
        if checksum(header[:-8]) != int.from_bytes(header[-8:], "little"):
            raise self._damaged("its header fails its checksum")
        _, version, length, self.checksum = _HEADER.unpack(header[:-8])
        if version not in VERSIONS:
            raise CheckpointError(
                f"{self.name} has format version {version}, and this release reads up to "
                f"version {VERSIONS[-1]}. A newer release wrote it: upgrade updaters."
            )
        if length > MAX_MANIFEST:
            raise self._damaged(
                f"its manifest claims {length} bytes, past the limit of {MAX_MANIFEST}"
            )
        self._manifest_end = _HEADER_SIZE + length
        if self._manifest_end > self.size:
            raise self._damaged(f"it is cut short in its manifest, at {self.size} bytes")
        packed = self._bytes(_HEADER_SIZE, length)
        if checksum(packed) != self.checksum:
            raise self._damaged("its manifest fails its checksum")
        self.manifest = validated(Manifest, unpack(packed, self.name), self.name)

    def _check_table(self) -> None:
        self._data_start = _aligned(self._manifest_end)
        self.buffers: dict[str, tuple[DType, int]] = {}
        end = self._pad(self._manifest_end, "its manifest")
        for name, record in self.manifest.buffers.items():
            dtype = named_dtype(record.dtype)
            length = record.size * dtype.itemsize
            if self._start(name) != end or len(record.checksums) != 8 * _chunk_count(length):
                raise self._damaged(f"its manifest misplaces the buffer {name!r}")
            self.buffers[name] = dtype, record.size
            end = self._pad(end + length, f"the buffer {name!r}")
        if end != self.size:
            raise self._damaged(f"{self.size - end} stray bytes follow its last buffer")

    def _pad(self, end: int, after: str) -> int:
        if _aligned(end) > self.size:
            raise self._damaged(f"it is cut short in {after}, at {self.size} bytes")
        if any(self._bytes(end, _aligned(end) - end)):
            raise self._damaged(f"the padding after {after} is not zero")
        return _aligned(end)

    def _start(self, name: str) -> int:
        return self._data_start + self.manifest.buffers[name].offset

    def fetch(self, name: str, first_chunk: int, last_chunk: int) -> None:
        dtype, size = self.buffers[name]
        stop = min((last_chunk + 1) * CHUNK, size * dtype.itemsize)
        self._reader.fetch(self._start(name) + first_chunk * CHUNK, self._start(name) + stop)

    def chunk_is_whole(self, name: str, chunk: int, scratch: Array) -> bool:
        dtype, size = self.buffers[name]
        data = scratch[: size * dtype.itemsize - chunk * CHUNK]
        self._fill(data, self._start(name) + chunk * CHUNK)
        recorded = self.manifest.buffers[name].checksums[8 * chunk : 8 * chunk + 8]
        return checksum(data) == int.from_bytes(recorded, "little")

    def read(self, name: str, start: int, out: Array) -> None:
        self._fill(out.view(np.uint8), self._start(name) + start * out.itemsize)

    def mapped(self, name: str) -> Array:
        """A buffer mapped copy-on-write: changing the array never changes the file."""
        dtype, size = self.buffers[name]
        if not size:
            return np.empty(0, dtype)
        with failing_as(f"map {self.name}"):
            return np.memmap(self._reader.file, dtype, "c", self._start(name), size)

    def check_unchanged(self) -> None:
        self._reader.check_unchanged()

    def _bytes(self, offset: int, length: int) -> bytes:
        self._fill(data := np.empty(length, np.uint8), offset)
        return data.tobytes()

    def _fill(self, data: Array, offset: int) -> None:
        done = 0
        while done < data.size:
            if not (count := self._reader.read_into(data[done:], offset + done)):
                raise self._damaged(f"it is cut short at {offset + done} bytes")
            done += count
