"""A model's zip. No entry is inflated before its declared size has been checked."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

import numpy as np

from updaters.arrays import Array
from updaters.checkpoint.places import locate, replacing
from updaters.checkpoint.storage import PathLike, failing_as, kind_in
from updaters.errors import CheckpointError
from updaters.file_kinds import Kind
from updaters.interop.dl4j import nd4j

CONFIGURATION, COEFFICIENTS, STATE = "configuration.json", "coefficients.bin", "updaterState.bin"
MAX_CONFIGURATION = 64 * 2**20
MAX_OTHER_ENTRIES = 256 * 2**20
_MAX_DEFLATION = 1032  # no deflate stream inflates by more
_TORCHS = (
    "is a torch.save file, whose pickle only torch can read. Pass an optimizer's state to "
    "load_state_dict of an updaters.interop.torch optimizer, and save that. Write a model's weights "
    "as safetensors."
)


class Archive:
    """An open DL4J zip, whose entries are checked before they are read."""

    def __init__(self, file: zipfile.ZipFile, name: str, size: int) -> None:
        self._file, self.name = file, name
        self.entries = {info.filename: info for info in file.infolist()}
        for entry in (CONFIGURATION, COEFFICIENTS):
            if entry not in self.entries:
                if any(x.endswith("/data.pkl") for x in self.entries):
                    raise CheckpointError(f"{name} {_TORCHS}")
                raise CheckpointError(f"{name} is a zip, but not a DL4J model: it has no {entry}.")
        for info in file.infolist():
            known = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if not known or info.file_size > _MAX_DEFLATION * min(info.compress_size, size):
                raise CheckpointError(
                    f"{name}: {info.filename!r} is not a plain stored or deflated entry."
                )

    def configuration(self) -> bytes:
        if self.entries[CONFIGURATION].file_size > MAX_CONFIGURATION:
            raise CheckpointError(
                f"{self.name}: {CONFIGURATION} is past the limit of {MAX_CONFIGURATION >> 20} MiB."
            )
        return self._read(CONFIGURATION)

    def vector(self, entry: str, count: int) -> Array:
        try:
            size = self.entries[entry].file_size
            if not 2 * count <= size <= 8 * count + nd4j.MAX_HEADER:
                raise ValueError(
                    f"the configuration implies {count} values, but it has {size} bytes"
                )
            with self._file.open(entry) as file:
                return nd4j.read_vector(file, count)
        except ValueError as error:
            raise CheckpointError(f"{self.name}: cannot read {entry}: {error}.") from None

    def others(self) -> dict[str, Array]:
        """Normalizers, serialized Java objects and the like, as bytes that are never interpreted."""
        names = [name for name in self.entries if name not in (CONFIGURATION, COEFFICIENTS, STATE)]
        if sum(self.entries[name].file_size for name in names) > MAX_OTHER_ENTRIES:
            raise CheckpointError(
                f"{self.name}: its other entries are past the limit of {MAX_OTHER_ENTRIES >> 20} MiB."
            )
        return {name: np.frombuffer(self._read(name), np.uint8) for name in names}

    def _read(self, entry: str) -> bytes:
        with self._file.open(entry) as file:
            return file.read(self.entries[entry].file_size + 1)  # a plain read() trusts the stream


@contextmanager
def reading(path: PathLike) -> Iterator[Archive]:
    name = str(place := locate(path))
    try:
        with (
            place.as_local_file() as local,
            failing_as(f"read {name}"),
            zipfile.ZipFile(local) as file,
        ):
            yield Archive(file, name, os.path.getsize(local))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        with closing(place.open()) as reader:
            if (kind := kind_in(reader)) not in (Kind.ZIP, None):
                raise CheckpointError(f"{name} is not a DL4J zip: it looks like {kind}.") from None
        raise CheckpointError(f"{name} is damaged, or is not a DL4J zip: {error}.") from None


def write(
    path: PathLike, configuration: str, params: Array, state: Array, others: Mapping[str, Array]
) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def entry(name: str, size: int) -> zipfile.ZipInfo:
            info = zipfile.ZipInfo(name)  # without a date, so that equal runs give equal files
            info.compress_type, info.file_size = zipfile.ZIP_DEFLATED, size
            return info

        archive.writestr(entry(CONFIGURATION, 0), configuration)
        for name, flat in ((COEFFICIENTS, params), (STATE, state)):
            if flat.size:
                with archive.open(entry(name, flat.nbytes), "w") as member:
                    nd4j.write_vector(member, flat)
        for name, content in others.items():
            archive.writestr(entry(name, 0), content.tobytes())
