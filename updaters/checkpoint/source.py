"""Reads a checkpoint as whole buffers, whether it is one file, shards, or contents in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from updaters.arrays import BYTE, FLOAT32, Array, DType, OnDevice, is_float
from updaters.checkpoint import extras, shards
from updaters.checkpoint.batches import Reporter, in_batches
from updaters.checkpoint.container import CHUNK, Container
from updaters.checkpoint.contents import Contents
from updaters.checkpoint.extents import Extent, Extents, Holder, InMemory
from updaters.checkpoint.records import RunRecord, named_dtype, validated
from updaters.checkpoint.storage import Place
from updaters.checkpoint.verifying import verify_ranges
from updaters.config.blocks import Blocks
from updaters.config.slots import Slot
from updaters.errors import CheckpointError, DamagedCheckpointError
from updaters.state.parameter import kind_of
from updaters.state.part import Part

_BLOCK = 2**18


@dataclass(slots=True)
class Range:
    """A flat array that is still in a checkpoint. It can be sliced without being read."""

    source: "Source"
    buffer: str
    start: int
    size: int
    """Counted in the buffer's own values, as `start` is."""
    dtype: DType
    """The buffer's, except that a buffer of bytes may hold float32."""

    @classmethod
    def of(cls, source: "Source", buffer: str, start: int, slot: Slot) -> "Range":
        dtype = FLOAT32 if slot.encoding == "float32" else source.buffers[buffer][0]
        return cls(source, buffer, start, slot.length, dtype)

    def __getitem__(self, at: slice) -> "Range":
        width = self.dtype.itemsize // self.source.buffers[self.buffer][0].itemsize
        return replace(self, start=self.start + at.start * width, size=(at.stop - at.start) * width)

    def read(self) -> Array:
        return self.source.read(self.buffer, self.start, self.size).view(self.dtype)


class Source:
    """A checkpoint that is open for reading. `copy` trusts its bytes, so `verify` them first."""

    def __init__(self, name: str, run: RunRecord) -> None:
        self.name, self.run = name, run
        self.files: list[Container] = []
        self.buffers: dict[str, tuple[DType, int]] = {}
        self._extents = Extents(name)
        self._arrays: dict[str, Array] = {}

    @classmethod
    def of(cls, contents: Contents, name: str = "the copy", *, copies: bool = True) -> "Source":
        """A source over contents in memory. Without `copies`, its extras share their arrays with those."""
        source: Source = cls(name, validated(RunRecord, contents.run, name))
        source._arrays = {} if copies else dict(contents.buffers)
        source._add(InMemory(contents.buffers), contents.extents)
        return source

    @classmethod
    @contextmanager
    def open(cls, place: Place) -> Iterator["Source"]:
        with ExitStack() as stack:
            file = stack.enter_context(closing(Container(place)))
            if file.manifest.run is None:
                raise CheckpointError(
                    f"{file.name} is one shard of a checkpoint. Open the file beside its directory."
                )
            source = cls(file.name, file.manifest.run)
            source._add(file, {})
            for record in file.manifest.shards or ():
                shard = stack.enter_context(closing(shards.open_shard(place, record)))
                source._add(shard, shard.manifest.extents or {})
            source._check_coverage()
            yield source

    def invalid(self, what: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.name}: the manifest is invalid: {what}.")

    def _add(self, holder: Holder, extents: Mapping[str, list[list[int]]]) -> None:
        if isinstance(holder, Container):
            self.files.append(holder)
        sizes = self.run.sizes()
        for name, (dtype, held) in holder.buffers.items():
            whole = dtype, sizes.get(name, held)
            if self.buffers.setdefault(name, whole) != whole:
                raise self.invalid(f"its shards disagree about the buffer {name!r}")
            if (
                name in sizes
                and not is_float(dtype)
                and kind_of(name) != "params"
                and (kind_of(name), dtype) != ("state", BYTE)
            ):
                raise self.invalid(f"the buffer {name!r} has the dtype {dtype}")
            at = 0
            for start, size in extents.get(name, [[0, held]]):
                if size:
                    self._extents.add(name, Extent(start, size, holder, at))
                at += size
            if at != held:
                raise self.invalid(f"the extents of the buffer {name!r} do not add up")

    def _check_coverage(self) -> None:
        if any(
            kind_of(x) in ("params", "state") and x not in self.buffers for x in self.run.sizes()
        ):
            raise self.invalid("it lacks the params or the state buffer")
        for name, (_, size) in self.buffers.items():
            if not self._extents.cover(name, size):
                raise self.invalid(f"the buffer {name!r} does not hold exactly its {size} values")

    def verify(self, only: Iterable[Range] | None = None, progress: Reporter | None = None) -> None:
        """Check every chunk, or only those that some ranges lie in."""
        ranges = [(name, 0, size) for name, (_, size) in self.buffers.items()]
        if only is not None:
            ranges = [(x.buffer, x.start, x.size) for x in only]
        verify_ranges(self.run, self._extents, ranges, progress)

    def copy(self, reads: Iterable[tuple[Range, Array]]) -> None:
        """Fill each flat array from its range."""

        def fill(batch: Sequence[tuple[str, int, Array]]) -> None:
            for name, start, out in batch:
                flat, done = out if type(out) is np.ndarray else np.empty(out.size, out.dtype), 0
                for holder, at, length in self._extents.locate(name, start, out.size):
                    holder.read(name, at, flat[done : done + length])
                    done += length
                if flat is not out:
                    out[:] = flat

        jobs = []
        for wanted, target in reads:
            out = target if target.size == wanted.size else target.view(BYTE)
            step = max(CHUNK // out.itemsize, 1)
            for at in range(0, out.size, step):
                chunk = out[at : at + step]
                jobs.append(((wanted.buffer, wanted.start + at, chunk), chunk.nbytes))
        if any(isinstance(job[2], OnDevice) for job, _ in jobs):
            fill([job for job, _ in jobs])  # another thread would not be on the caller's stream
        else:
            in_batches(fill, jobs)
        for file in self.files:
            file.check_unchanged()

    def dtype_of(self, name: str) -> DType:
        stated = self.run.parameters[name].dtype
        if stated is None and "params" not in self.buffers:
            raise self.invalid(f"{name!r} has no dtype")
        return self.buffers["params"][0] if stated is None else named_dtype(stated)

    def blocks(self, buffer: str, start: int, size: int) -> Iterator[Array]:
        """The values in a range, a little at a time. Those that another rank holds are left out."""
        for first, last in self._extents.held(buffer, start, start + size):
            for at in range(first, last, _BLOCK):
                yield self.read(buffer, at, min(_BLOCK, last - at))

    def slot_values(self, name: str, slot: str) -> Iterator[Array]:
        """A slot's values in their stored order, decoded, and a little at a time."""
        parameter, buffer = self.run.parameters[name], self.run.locations[name]["state"].buffer
        about, start = parameter.slot(slot), parameter.slots[slot].offset
        if (about.encoding is not None) != (self.buffers[buffer][0] == BYTE):
            raise self.invalid(f"the encoding of {slot!r} of {name!r} is not its buffer's")
        unit = Blocks.of(about.geometry).unit if about.is_coded else 1
        step, size = max(_BLOCK // unit, 1) * unit, about.geometry.size
        for at in range(0, size, step):
            first, last = about.offset(at), about.offset(min(at + step, size))
            stored = about.typed(self.read(buffer, start + first, last - first))
            yield Part(about, range(at, min(at + step, size)), stored).values()

    def read(self, buffer: str, start: int, size: int) -> Array:
        out = np.empty(size, self.buffers[buffer][0])
        self.copy([(Range(self, buffer, start, size, out.dtype), out)])
        return out

    def array(self, name: str) -> Array:
        """A whole small buffer, verified, and read only once however often it is referred to."""
        if name not in self.buffers:
            raise self.invalid(f"it refers to the buffer {name!r}, which is not there")
        if name not in self._arrays:
            dtype, size = self.buffers[name]
            self.verify([whole := Range(self, name, 0, size, dtype)])
            self._arrays[name] = whole.read()
        return self._arrays[name]

    def extras(self) -> tuple[Any, dict[str, Any]]:
        """The user's `extra`, and the attachments."""
        attachments = self.run.attachments.items()
        return self.decoded(self.run.extra), {name: self.decoded(x) for name, x in attachments}

    def decoded(self, value: Any) -> Any:
        """Decode the stored form of `extra` or of an attachment."""
        try:
            return extras.decode(value, self.array)
        except ValueError as error:
            raise self.invalid(f"in its extras, {error}") from None
