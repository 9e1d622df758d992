"""Reads a checkpoint as whole buffers, whether it is one file, shards, or a snapshot in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import BYTE, Array, DType, device_of, is_float
from updaters.checkpoint import extras, shards
from updaters.checkpoint.batches import Progress, in_batches
from updaters.checkpoint.container import CHUNK, Container
from updaters.checkpoint.extents import Extent, Extents, Holder, Memory
from updaters.checkpoint.records import RunRecord, named_dtype, validated
from updaters.checkpoint.snapshot import Snapshot
from updaters.checkpoint.storage import Place
from updaters.checkpoint.verifying import verify_ranges
from updaters.config.blocks import Blocks
from updaters.errors import CheckpointError, DamagedCheckpointError
from updaters.state.coding import values_of
from updaters.state.shelves import kind_of

_BLOCK = 2**18


class Transfer(NamedTuple):
    """Fill `out`, in its row-major order, from the elements of a buffer that begin at `start`."""

    buffer: str
    start: int
    out: Array


class Source:
    """`copy` trusts the bytes, so `verify` them first."""

    def __init__(self, name: str, run: RunRecord) -> None:
        self.name, self.run = name, run
        self.files: list[Container] = []
        self.buffers: dict[str, tuple[DType, int]] = {}
        self._extents = Extents(name)
        self._arrays: dict[str, Array] = {}

    @classmethod
    def of(cls, snapshot: Snapshot, name: str = "the snapshot", *, copies: bool = True) -> "Source":
        """Without `copies`, the arrays in its extras are the snapshot's own."""
        source: Source = cls(name, validated(RunRecord, snapshot.run, name))
        source._arrays = {} if copies else dict(snapshot.buffers)
        source._add(Memory(snapshot.buffers), snapshot.extents)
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

    def verify(
        self, only: Iterable[Transfer] | None = None, progress: Progress | None = None
    ) -> None:
        """Check every chunk, or only those that some transfers will read."""
        ranges = [(name, 0, size) for name, (_, size) in self.buffers.items()]
        if only is not None:
            ranges = [(name, start, out.size) for name, start, out in only]
        verify_ranges(self.run, self._extents, ranges, progress)

    def copy(self, transfers: Iterable[Transfer]) -> None:
        def fill(batch: Sequence[tuple[Transfer, int, int]]) -> None:
            for (name, start, out), begin, end in batch:
                direct = out.flags.c_contiguous and not device_of(out)
                flat = out.reshape(-1)[begin:end] if direct else np.empty(end - begin, out.dtype)
                done = 0
                for holder, at, length in self._extents.locate(name, start + begin, end - begin):
                    holder.read(name, at, flat[done : done + length])
                    done += length
                if not direct:
                    out.flat[begin:end] = flat

        jobs = []
        for transfer in transfers:
            size, itemsize = transfer.out.size, transfer.out.itemsize
            step = max(CHUNK // itemsize, 1)
            for begin in range(0, size, step):
                end = min(begin + step, size)
                jobs.append(((transfer, begin, end), (end - begin) * itemsize))
        if any(device_of(transfer.out) for (transfer, _, _), _ in jobs):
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
        parameter, buffer = self.run.parameters[name], self.run.spots[name]["state"].buffer
        about, start = parameter.slot(slot), parameter.slots[slot].offset
        if (about.encoding is not None) != (self.buffers[buffer][0] == BYTE):
            raise self.invalid(f"the encoding of {slot!r} of {name!r} is not its buffer's")
        unit = Blocks.of(about.geometry).unit if about.is_coded else 1
        step, size = max(_BLOCK // unit, 1) * unit, about.geometry.size
        for at in range(0, size, step):
            first, last = about.offset(at), about.offset(min(at + step, size))
            stored = about.typed(self.read(buffer, start + first, last - first))
            yield values_of(about, stored, min(step, size - at))

    def read(self, buffer: str, start: int, size: int) -> Array:
        self.copy([Transfer(buffer, start, out := np.empty(size, self.buffers[buffer][0]))])
        return out

    def array(self, name: str) -> Array:
        """A whole small buffer, verified, and read only once however often it is referred to."""
        if name not in self.buffers:
            raise self.invalid(f"it refers to the buffer {name!r}, which is not there")
        if name not in self._arrays:
            transfer = Transfer(name, 0, np.empty(self.buffers[name][1], self.buffers[name][0]))
            self.verify([transfer])
            self.copy([transfer])
            self._arrays[name] = transfer.out
        return self._arrays[name]

    def extras(self) -> tuple[Any, dict[str, Any]]:
        """The user's `extra`, and the attachments."""
        attachments = self.run.attachments.items()
        return self.decoded(self.run.extra), {name: self.decoded(x) for name, x in attachments}

    def decoded(self, value: Any) -> Any:
        """`extra`, or an attachment."""
        try:
            return extras.decode(value, self.array)
        except ValueError as error:
            raise self.invalid(f"in its extras, {error}") from None
