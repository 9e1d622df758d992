"""Checks a checkpoint's buffers against their checksums, and names what a bad chunk held."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from updaters.checkpoint.batches import Reporter, in_batches
from updaters.checkpoint.container import CHUNK, Container
from updaters.checkpoint.extents import Extents
from updaters.checkpoint.records import ParameterRecord, RunRecord
from updaters.errors import DamagedCheckpointError, listed
from updaters.state.parameter import kind_of


def verify_ranges(
    run: RunRecord,
    extents: Extents,
    ranges: Iterable[tuple[str, int, int]],
    progress: Reporter | None,
) -> None:
    """Each range is a buffer, a start and a size."""
    chunks: dict[tuple[Container, str, int], None] = {}
    for name, start, size in ranges:
        for holder, at, length in extents.locate(name, start, size):
            if isinstance(holder, Container):
                itemsize = holder.buffers[name][0].itemsize
                first, last = at * itemsize // CHUNK, ((at + length) * itemsize - 1) // CHUNK
                chunks.update(dict.fromkeys((holder, name, c) for c in range(first, last + 1)))

    def check(batch: Sequence[tuple[Container, str, int]]) -> None:
        scratch = np.empty(CHUNK, np.uint8)
        # Consecutive chunks of one buffer have the same key.
        for _, run_of_chunks in groupby(enumerate(batch), lambda x: (*x[1][:2], x[1][2] - x[0])):
            (file, name, first), *rest = (job for _, job in run_of_chunks)
            file.fetch(name, first, first + len(rest))
        for file, name, chunk in batch:
            if not file.chunk_is_whole(name, chunk, scratch):
                raise DamagedCheckpointError(
                    f"{file.name} is damaged: chunk {chunk} of the buffer {name!r}"
                    f"{_owners(run, extents, file, name, chunk)} fails its checksum. "
                    "Use an earlier checkpoint."
                )

    in_batches(check, [(chunk, CHUNK) for chunk in chunks], progress)


def _owners(run: RunRecord, extents: Extents, file: Container, buffer: str, chunk: int) -> str:
    """The parameters that have values in a chunk, for a message."""
    if (kind := kind_of(buffer)) not in ("params", "state"):
        return ""
    per_chunk = CHUNK // file.buffers[buffer][0].itemsize
    hit = [
        (
            x.start + max(chunk * per_chunk - x.held_at, 0),
            x.start + min((chunk + 1) * per_chunk - x.held_at, x.size),
        )
        for x in extents.of[buffer]
        if x.holder is file
    ]
    names = [
        name
        for name, parameter in run.parameters.items()
        if run.locations[name].get(kind, ("",))[0] == buffer
        and any(
            max(start, offset) < min(stop, offset + length)
            for offset, length in _ranges(parameter, kind)
            for start, stop in hit
        )
    ]
    return f" (in {listed(names)})"


def _ranges(parameter: ParameterRecord, kind: str) -> list[tuple[int, int]]:
    if kind == "params":
        return [(parameter.offset, math.prod(parameter.shape))]
    return [
        (record.offset, parameter.slot(name).length) for name, record in parameter.slots.items()
    ]
