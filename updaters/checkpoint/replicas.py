"""Lets ranks that each hold a whole run save it to one place, without waiting for each other.

Each rank takes the place's lock, and writes unless the file there has the same contents. Rank 0
also replaces another rank's copy, so that its buffers and metrics win.
"""

from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import xxhash

from updaters.checkpoint import container, shards
from updaters.checkpoint.container import Container
from updaters.checkpoint.contents import Contents
from updaters.checkpoint.lineage import Job
from updaters.checkpoint.records import ReplicaRecord, RunRecord, validated
from updaters.checkpoint.storage import Place
from updaters.errors import CheckpointError
from updaters.state.parameter import KINDS, kind_of

_SHARED = ("config", "parameters", "iteration", "epoch", "learning_rates", "fields", "plateau")

layouts: dict[str, int] = {}
"""How many runs of each layout this process has made."""
_saved: dict[int, int] = {}
"""The digest of each set of weights that this process has saved, with its step count."""


def model_name(layout: object) -> str:
    """A name for a new run. It is the same on all ranks that make their optimizers in the same order."""
    digest = xxhash.xxh3_64_hexdigest(repr(layout).encode())
    layouts[digest] = layouts.get(digest, 0) + 1
    return f"{digest}-{layouts[digest]}"


def stamp(contents: Contents, job: Job, model: str) -> dict[str, Any]:
    """A `ReplicaRecord`. Its digests leave out what differs by rank, such as buffers and `extra`."""
    run = contents.run
    weights = xxhash.xxh3_64(
        container.pack({x: y.get("checksum") for x, y in run["parameters"].items()})
    )
    rest = xxhash.xxh3_64(container.pack({key: run.get(key) for key in _SHARED}))
    for name, flat in contents.buffers.items():
        for chunk in container.chunks(flat) if kind_of(name) in KINDS else ():
            (weights if kind_of(name) == "params" else rest).update(chunk.data)
    rest.update(weights.digest())
    _saved[weights.intdigest()] = steps = run["iteration"] + run["skipped_steps"]
    return {
        "job": job.name,
        "rank": job.rank,
        "layout": model.partition("-")[0],
        "steps": steps,
        "weights": [x for x, then in _saved.items() if then == steps],
        "digest": rest.intdigest(),
    }


def must_write(place: Place, run: Mapping[str, Any]) -> bool:
    """Whether this rank has to write the file. Call it with the place's lock held.

    Raises if the file holds a different model from another rank.
    """
    mine, found = validated(ReplicaRecord, run["replica"], str(place)), _run_at(place)
    theirs = found and found.replica
    if not theirs or theirs.job != mine.job or theirs.rank == mine.rank:
        return True
    if theirs.digest == mine.digest:
        return mine.rank == 0
    check_same_model(place, run, theirs)
    return True


def check_same_model(place: Place, run: Mapping[str, Any], theirs: ReplicaRecord) -> None:
    """Refuse to replace another rank's file, unless that rank is a replica of this one.

    Replicas have the same layout, and the same weights after the same number of steps.
    """
    is_same_step = theirs.steps == run["replica"]["steps"]
    if (is_same_step and _saved.keys().isdisjoint(theirs.weights)) or theirs.layout not in layouts:
        raise CheckpointError(
            f"cannot save: rank {theirs.rank} has saved to {place}, and holds other weights than "
            f"rank {run['replica']['rank']}, as pipeline stages do. Give each a path of its own, "
            'such as f"run-{rank}.ckpt". Nothing was written.'
        )


def _run_at(place: Place) -> RunRecord | None:
    with suppress(CheckpointError), closing(Container(place)) as file:
        return file.manifest.run
    return None


def write_generators(place: Place, stamped: Mapping[str, Any], states: Mapping[str, bytes]) -> None:
    """Save this rank's random generators beside the checkpoint, which holds only its writer's."""
    file = shards.generators_file(place, stamped["digest"], stamped["rank"])
    file.sibling("").make_directory()
    container.write(file, {"generators": dict(states)}, {})


def read_generators(place: Place, run: RunRecord, rank: int) -> dict[str, bytes] | None:
    """A rank's random generators. None if it did not save, or had drawn no random numbers."""
    if run.replica is None:
        return None
    file = shards.found(place, shards.generators_file(place, run.replica.digest, rank))
    if file is None:
        return None
    with closing(Container(file)) as opened:
        return opened.manifest.generators
