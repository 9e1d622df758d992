"""Reads a checkpoint as whole buffers, whether it is one file, shards, or a snapshot in memory."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from updaters.arrays import Array, DType, is_float
from updaters.checkpoint import extras, shards
from updaters.checkpoint.atomic import PathLike
from updaters.checkpoint.container import CHUNK, Container
from updaters.checkpoint.records import RunRecord, validated
from updaters.checkpoint.snapshot import Snapshot
from updaters.errors import CheckpointError, DamagedCheckpointError, listed
from updaters.process import get_num_threads

T = TypeVar("T")
Progress = Callable[[int, int], None]

_BATCH = 16 * CHUNK  # bytes that a thread takes on at a time


class Transfer(NamedTuple):
    """Fill `out`, in its row-major order, from the elements of a buffer that begin at `start`."""

    buffer: str
    start: int
    out: Array


class _Memory:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self.buffers = {name: (flat.dtype, flat.size) for name, flat in arrays.items()}

    def read(self, name: str, start: int, out: Array) -> None:
        out[:] = self._arrays[name][start : start + out.size]


class _Stretch(NamedTuple):
    start: int
    size: int
    holder: Container | _Memory
    held_at: int


class Source:
    """`copy` trusts the bytes, so `verify` them first."""

    def __init__(self, name: str, run: RunRecord) -> None:
        self.name, self.run = name, run
        self.files: list[Container] = []
        self.buffers: dict[str, tuple[DType, int]] = {}
        self._stretches: defaultdict[str, list[_Stretch]] = defaultdict(list)
        self._arrays: dict[str, Array] = {}

    @classmethod
    def of(cls, snapshot: Snapshot, name: str = "the snapshot") -> "Source":
        source = cls(name, validated(RunRecord, snapshot.run, name))
        source._add(_Memory(snapshot.buffers), snapshot.extents)
        return source

    @classmethod
    @contextmanager
    def open(cls, path: PathLike) -> Iterator["Source"]:
        with ExitStack() as stack:
            file = stack.enter_context(closing(Container(path)))
            if file.manifest.run is None:
                raise CheckpointError(
                    f"{file.name} is one shard of a checkpoint. Open the file beside its directory."
                )
            source = cls(file.name, file.manifest.run)
            source._add(file, {})
            for record in file.manifest.shards or ():
                shard = stack.enter_context(closing(shards.open_shard(path, record)))
                source._add(shard, shard.manifest.extents or {})
            source._check_coverage()
            yield source

    def invalid(self, what: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.name}: the manifest is invalid: {what}.")

    def _add(self, holder: Container | _Memory, extents: Mapping[str, list[list[int]]]) -> None:
        if isinstance(holder, Container):
            self.files.append(holder)
        sizes = self.run.sizes()
        for name, (dtype, held) in holder.buffers.items():
            whole = dtype, sizes.get(name, held)
            if self.buffers.setdefault(name, whole) != whole:
                raise self.invalid(f"its shards disagree about the buffer {name!r}")
            if name in sizes and not is_float(dtype):
                raise self.invalid(f"the buffer {name!r} has the dtype {dtype}")
            at = 0
            for start, size in extents.get(name, [[0, held]]):
                if size:
                    self._stretches[name].append(_Stretch(start, size, holder, at))
                at += size
            if at != held:
                raise self.invalid(f"the extents of the buffer {name!r} do not add up")
            self._stretches[name].sort(key=lambda stretch: stretch.start)

    def _check_coverage(self) -> None:
        if not {"params", "state"} <= self.buffers.keys():
            raise self.invalid("it lacks the params or the state buffer")
        for name, (_, size) in self.buffers.items():
            stretches = self._stretches[name]
            if [0, *(s.start + s.size for s in stretches)] != [*(s.start for s in stretches), size]:
                raise self.invalid(f"the buffer {name!r} does not hold exactly its {size} values")

    def _locate(
        self, name: str, start: int, size: int
    ) -> Iterator[tuple[Container | _Memory, int, int]]:
        """The holder, the place in it and the length of each part of a range."""
        stretches, stop = self._stretches[name], start + size
        while start < stop:
            index = bisect_right(stretches, start, key=lambda stretch: stretch.start) - 1
            if index < 0 or start >= stretches[index].start + stretches[index].size:
                raise CheckpointError(
                    f"{self.name} holds another rank's share of {name!r}. To change the number of "
                    "ranks, use save and restore."
                )
            stretch = stretches[index]
            length = min(stop, stretch.start + stretch.size) - start
            yield stretch.holder, stretch.held_at + start - stretch.start, length
            start += length

    def verify(
        self, only: Iterable[Transfer] | None = None, progress: Progress | None = None
    ) -> None:
        """Check every chunk, or only those that some transfers will read."""
        ranges = [(name, 0, size) for name, (_, size) in self.buffers.items()]
        if only is not None:
            ranges = [(name, start, out.size) for name, start, out in only]
        chunks: dict[tuple[Container, str, int], None] = {}
        for name, start, size in ranges:
            itemsize = self.buffers[name][0].itemsize
            for holder, at, length in self._locate(name, start, size):
                if isinstance(holder, Container):
                    first, last = at * itemsize // CHUNK, ((at + length) * itemsize - 1) // CHUNK
                    chunks.update(dict.fromkeys((holder, name, c) for c in range(first, last + 1)))

        def check(batch: Sequence[tuple[Container, str, int]]) -> None:
            scratch = np.empty(CHUNK, np.uint8)
            for file, name, chunk in batch:
                if not file.chunk_is_whole(name, chunk, scratch):
                    raise DamagedCheckpointError(
                        f"{file.name} is damaged: chunk {chunk} of the buffer {name!r}"
                        f"{self._owners(file, name, chunk)} fails its checksum. "
                        "Use an earlier checkpoint."
                    )

        _in_batches(check, [(chunk, CHUNK) for chunk in chunks], progress)

    def _owners(self, file: Container, buffer: str, chunk: int) -> str:
        """The parameters that have values in a chunk, for a message."""
        if buffer not in ("params", "state"):
            return ""
        per_chunk = CHUNK // self.buffers[buffer][0].itemsize
        hit = [
            (
                s.start + max(chunk * per_chunk - s.held_at, 0),
                s.start + min((chunk + 1) * per_chunk - s.held_at, s.size),
            )
            for s in self._stretches[buffer]
            if s.holder is file
        ]
        names = [
            name
            for name, parameter in self.run.parameters.items()
            if any(
                max(start, part.offset) < min(stop, part.offset + math.prod(part.shape))
                for part in ([parameter] if buffer == "params" else [*parameter.slots.values()])
                for start, stop in hit
            )
        ]
        return f" (in {listed(names)})"

    def copy(self, transfers: Iterable[Transfer]) -> None:
        def fill(batch: Sequence[tuple[Transfer, int, int]]) -> None:
            for (name, start, out), begin, end in batch:
                direct = out.flags.c_contiguous
                flat = out.reshape(-1)[begin:end] if direct else np.empty(end - begin, out.dtype)
                done = 0
                for holder, at, length in self._locate(name, start + begin, end - begin):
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
        _in_batches(fill, jobs, None)
        for file in self.files:
            file.check_unchanged()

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

    def decoded(self, value: Any) -> Any:
        """`extra`, or an attachment."""
        try:
            return extras.decode(value, self.array)
        except ValueError as error:
            raise self.invalid(f"in its extras, {error}") from None


def _in_batches(
    work: Callable[[Sequence[T]], None], jobs: Sequence[tuple[T, int]], progress: Progress | None
) -> None:
    """Share jobs, each given with its size in bytes, between threads."""
    batches: list[list[T]] = [[]]
    filled = 0
    for job, size in jobs:
        if filled >= _BATCH:
            batches.append([])
            filled = 0
        batches[-1].append(job)
        filled += size
    if len(batches) == 1:
        return work(batches[0])
    pool = ThreadPoolExecutor(min(get_num_threads(), 8))
    try:
        for done, _ in enumerate(pool.map(work, batches), start=1):
            if progress is not None:
                progress(done, len(batches))
    finally:
        pool.shutdown(cancel_futures=True)
