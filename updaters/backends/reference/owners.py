"""Gives each whole-matrix job of a step to one rank, and exchanges what goes in and what comes out."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from updaters.arrays import Geometry
from updaters.backends.reference.streams import flattened, local_geometry, shaped
from updaters.step.plan import AnyArray, Exchange
from updaters.step.protocols import Device

_BATCH = 2**19  # values that an owner works on at once


class Held(NamedTuple):
    """One array of a job: this rank's part of it, and how all the ranks share it."""

    array: AnyArray
    geometry: Geometry
    shards: Sequence[range]


class Job(NamedTuple):
    """Work on one whole matrix, which one rank does for all."""

    function: Callable[..., Sequence[AnyArray]]
    """Takes a batch of each whole array, and returns a new batch for each."""
    arrays: Sequence[Held]
    kind: object
    """Jobs of one kind have the same function and shapes."""


def owners_of(jobs: Sequence[Job], ranks: int) -> list[int]:
    """Each job's rank: the costliest first, to the least loaded. Ties break alike on all ranks."""
    costs = [_cost(job.arrays[0].geometry) for job in jobs]
    loads, owners = [0] * ranks, [0] * len(jobs)
    for number in sorted(range(len(jobs)), key=lambda x: -costs[x]):
        owners[number] = owner = loads.index(min(loads))
        loads[owner] += costs[number]
    return owners


def _cost(geometry: Geometry) -> int:
    """The rough cost of a matrix's products: its size times its shorter side."""
    longest = max(geometry.shape, default=1)
    return geometry.size * min(longest, geometry.size // max(longest, 1))


def solved(jobs: Sequence[Job], exchange: Exchange, device: Device) -> list[list[AnyArray]]:
    """This rank's part of each job's results, by two exchanges at most. All ranks bring the same jobs."""
    owners, rank, ranks = owners_of(jobs, exchange.size), exchange.rank, range(exchange.size)
    owned = [[n for n, x in enumerate(owners) if x == owner] for owner in ranks]
    wholes = _gathered(jobs, owned, exchange, device)
    results = _worked(jobs, wholes, device)
    sent = [
        [
            flat[held.shards[to].start : held.shards[to].stop]
            for number in owned[rank]
            for held, flat in zip(jobs[number].arrays, results[number], strict=True)
        ]
        for to in ranks
    ]
    order = [(number, held) for each in owned for number in each for held in jobs[number].arrays]
    sizes = [[len(x.shards[rank]) for n in each for x in jobs[n].arrays] for each in owned]
    answers: list[list[AnyArray]] = [[] for _ in jobs]
    received = _exchanged(sent, sizes, jobs[0].arrays[0].array, exchange, device)
    for (number, held), flat in zip(order, received, strict=True):
        answers[number].append(
            shaped(flat, local_geometry(held.geometry, held.shards[rank]), device)
        )
    return answers


def _senders(held: Held, owner: int) -> list[int]:
    """One rank for each distinct shard, in order. Where several hold one, the owner's own is used."""
    first = {x: rank for rank, x in reversed([*enumerate(held.shards)])} | {
        held.shards[owner]: owner
    }
    return [first[x] for x in sorted(first, key=lambda x: x.start) if x]


def _gathered(
    jobs: Sequence[Job], owned: list[list[int]], exchange: Exchange, device: Device
) -> dict[int, list[AnyArray]]:
    """The whole arrays of this rank's jobs."""
    rank, xp = exchange.rank, device.namespace
    wanted = [
        [
            (n, at, held, _senders(held, owner))
            for n in each
            for at, held in enumerate(jobs[n].arrays)
        ]
        for owner, each in enumerate(owned)
    ]
    if all(senders in ([owner], []) for owner, each in enumerate(wanted) for *_, senders in each):
        # Each owner has its arrays whole already, as under DDP.
        return {n: [x.array for x in jobs[n].arrays] for n in owned[rank]}
    sent = [
        [
            flattened(held.array, local_geometry(held.geometry, held.shards[rank]), device)
            for _, _, held, senders in each
            if rank in senders
        ]
        for each in wanted
    ]
    coming = [[x for x in wanted[rank] if sender in x[3]] for sender in range(exchange.size)]
    sizes = [[len(x[2].shards[sender]) for x in each] for sender, each in enumerate(coming)]
    keys = [(n, at, sender) for sender, each in enumerate(coming) for n, at, _, _ in each]
    received = _exchanged(sent, sizes, jobs[0].arrays[0].array, exchange, device)
    pieces, wholes = dict(zip(keys, received, strict=True)), defaultdict(list)
    for number, at, held, senders in wanted[rank]:
        flat = xp.concat([pieces[number, at, sender] for sender in senders])
        wholes[number].append(shaped(flat, held.geometry, device))
    return wholes


def _worked(
    jobs: Sequence[Job], wholes: dict[int, list[AnyArray]], device: Device
) -> dict[int, list[AnyArray]]:
    """Each job's results, flat."""
    kinds, results = defaultdict[object, list[int]](list), {}
    for number in wholes:
        kinds[jobs[number].kind].append(number)
    for numbers in kinds.values():
        job = jobs[numbers[0]]
        count = math.ceil(_BATCH / max(job.arrays[0].geometry.size, 1))
        for batch in (numbers[at : at + count] for at in range(0, len(numbers), count)):
            stacks = zip(*map(wholes.pop, batch), strict=True)
            found = job.function(
                *(x[0][None] if len(x) == 1 else device.namespace.stack(x) for x in stacks)
            )
            for at, number in enumerate(batch):
                pairs = zip(found, job.arrays, strict=True)
                results[number] = [flattened(x[at], held.geometry, device) for x, held in pairs]
    return results


def _exchanged(
    sent: list[list[AnyArray]],
    sizes: list[list[int]],
    like: AnyArray,
    exchange: Exchange,
    device: Device,
) -> list[Any]:
    """Send each rank its flat arrays, and return those that come back, which have these `sizes`."""
    flats = [x for each in sent for x in each] or [device.namespace.reshape(like, (-1,))[:0]]
    counts = [sum(x.shape[0] for x in each) for each in sent]
    received = exchange.all_to_all(device.namespace.concat(flats), counts, [*map(sum, sizes)])
    return [*received.split([size for each in sizes for size in each])] if any(sizes) else []
