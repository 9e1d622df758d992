"""From a live run to a snapshot, and from that to disk."""

import secrets
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from updaters.arrays import Array
from updaters.checkpoint import container, extras, health, shards
from updaters.checkpoint.snapshot import Snapshot
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import Place
from updaters.config import registry
from updaters.config.base import plain
from updaters.config.problems import located
from updaters.config.text import check_limits
from updaters.errors import CheckpointError, listed, warn
from updaters.process import uninterrupted
from updaters.training.run import Run
from updaters.training.saved import SavedRun
from updaters.training.team import Team


def save(run: Run, place: Place, extra: Any = None) -> None:
    def work() -> None:
        run.team.first(lambda: _check_target(place))
        warn_of_missing_counts(run)
        warn_of_nonfinite(place, write(place, snapshot(run, extra), run.team))
        if extra is not None:
            run.extra = extra

    run.occupied("save", work)


def _check_target(place: Place) -> None:
    """A model in another format is never replaced by ours."""
    adapters = {".zip": "dl4j", ".safetensors": "safetensors"}
    if found := _foreign_model(place):
        raise CheckpointError(
            f"cannot save: {place} is a {found} model, which a checkpoint would replace. Choose "
            f"another name, or write that format with updaters.interop.{found}.save."
        )
    if adapter := adapters.get(PurePath(place.name).suffix.lower()):
        warn(
            f"{place} will be an updaters checkpoint, whatever its name says. For that format, use "
            f"updaters.interop.{adapter}.save."
        )


def _foreign_model(place: Place) -> str | None:
    # What cannot be read may still be writable, and writing reports its own errors.
    with suppress(CheckpointError, zipfile.BadZipFile, OSError), closing(place.open()) as reader:
        start = np.zeros(9, np.uint8)
        reader.read_into(start, 0)
        kind = container.other_kind(start.tobytes())
        if kind == container.ZIP:
            reader.fetch(max(reader.size - 2**20, 0), reader.size)  # where a zip lists its entries
            return "dl4j" if "coefficients.bin" in zipfile.ZipFile(reader.file).namelist() else None
        return "safetensors" if kind == container.SAFETENSORS else None
    return None


def warn_of_nonfinite(place: Place, names: list[str]) -> None:
    if names:
        warn(
            f"{place} was saved with NaN or infinite weights in {listed(names)}: the run has diverged."
        )


def warn_of_missing_counts(run: Run) -> None:
    if names := run.used_without_count():
        warn(
            f"the state of {listed(names)} is used, but is saved with a step count of 0, so bias "
            "correction would start again. If other processes stepped these buffers, say how often: "
            "Optimizer.from_buffers(..., initialize=False, step_counts=...)."
        )


def snapshot(run: Run, extra: Any = None) -> Snapshot:
    """It refers to the live buffers."""

    def take() -> Snapshot:
        with run.turns.lock, uninterrupted():
            return local_snapshot(run, run.extra if extra is None else extra, run.all_attachments())

    return run.team.together(take)


def local_snapshot(run: Run, extra: Any, attachments: Mapping[str, Any]) -> Snapshot:
    """This process's, without a word to the others."""
    if run.torn_by:
        raise CheckpointError(
            f"cannot save: {run.torn_by} failed half-way, so some parameters have moved and others "
            "have not. Restore a checkpoint first."
        )
    run.sync()
    sharded = run.team.size > 1
    buffers = {name: flat for name, flat in run.buffers.flat.items() if name != "grads"}
    if run.training_weights is not None:
        buffers["params"] = run.training_weights
    if not run.window.calls:
        buffers.pop("accumulator", None)  # all zeros
    extents = {name: _extents(run, name) for name in buffers} if sharded else {}
    if sharded:  # every process has all the parameters, and writes its own range
        buffers["params"] = buffers["params"][run.buffers.owned.start : run.buffers.owned.stop]
    config = run.catalog.config.to_dict()
    with located("the config"):
        check_limits(config)
    record = {
        "config": config,
        "parameters": dict(_parameters(run, buffers)),
        "tied": dict(run.catalog.tied),
        "iteration": run.iteration.item(),
        "epoch": run.epoch,
        "skipped_steps": run.skipped_steps,
        "learning_rates": [
            {"match": plain(patterns), "learning_rate": plain(rate)}
            for patterns, rate in run.tuning.rates.entries.items()
        ],
        "plateau": plain(run.tuning.plateau),
        "accumulation": {
            name: getattr(run.window, name) for name in ("calls", "gradients", "examples")
        },
        "extra": extras.encode(extra, "extra", buffers),
        "attachments": {
            name: extras.encode(value, name, buffers) for name, value in attachments.items()
        },
    }
    if fields := run.tuning.fields.entries:
        record["fields"] = [{"match": plain(key), "fields": plain(x)} for key, x in fields.items()]
    return Snapshot(record, buffers, extents)


def write(place: Place, snapshot: Snapshot, team: Team) -> list[str]:
    """Raises, before anything is written, if it could not be loaded. Returns `health.nonfinite`."""
    record, weights = snapshot.run, snapshot.buffers["params"]
    start = snapshot.extents["params"][0][0] if snapshot.extents else 0

    def examine() -> list[str]:
        _check_loads(place, snapshot)
        held = range(start, start + weights.size)
        return health.nonfinite(record["parameters"], held, lambda at, n: weights[at - start :][:n])

    names = [name for found in team.each(examine) for name in found]
    record["attachments"][health.ATTACHMENT] = health.hint(names, record["iteration"])
    if not snapshot.extents:
        container.write(place, {"run": record}, snapshot.buffers)
        shards.remove_shards(place)
        return names
    token = team.first(lambda: secrets.token_hex(8))
    try:
        shards.tokens_in_use.add(token)
        written = team.each(
            lambda: shards.write_shard(place, snapshot, token, team.rank, team.size)
        )
        team.first(lambda: shards.write_index(place, snapshot, written))
    finally:
        shards.tokens_in_use.discard(token)
    return names


def _check_loads(place: Place, snapshot: Snapshot) -> None:
    unknown = registry.unregistered([snapshot.run[key] for key in ("config", "learning_rates")])
    # Packed and unpacked, it is what a reader will see.
    packed = container.pack(snapshot.run)
    with container.refusing_to_save():
        record = container.unpack(packed, str(place))
        source = Source.of(snapshot._replace(run=record), str(place), copies=False)
        source.extras() if unknown else SavedRun(source)
    if unknown:
        warn(
            f"{place} will not load until {listed(sorted(unknown))} is registered, with @updaters.register."
        )


def _parameters(run: Run, buffers: dict[str, Array]) -> Iterator[tuple[str, dict[str, Any]]]:
    sparse_rows = run.window.sparse_rows()
    rates = run.tuning.rates_to_report(run.iteration.item(), run.epoch)
    for index, (name, entry) in enumerate(run.catalog.items()):
        history = run.clocks.history(name)
        if history.row_clocks is not None:
            buffers[f"row_clocks/{name}"] = history.row_clocks
        pending = "all" if run.window.dense[index] else "rows" if index in sparse_rows else "none"
        if pending == "rows":
            buffers[f"pending_rows/{name}"] = sparse_rows[index]
        yield (
            name,
            {
                "shape": list(entry.shape),
                "axes": list(entry.axes),
                "offset": entry.params.start,
                "slots": {
                    slot: {"shape": list(entry.slots[slot].geometry.shape), "offset": start}
                    for slot, start in entry.slot_starts.items()
                },
                "steps": history.counts,
                "scalars": history.scalars,
                "pending": pending,
                "updater": entry.updater.type,
                "frozen": entry.frozen,
                "learning_rate": rates[index],
            },
        )


def _extents(run: Run, buffer: str) -> list[list[int]]:
    """Which ranges of a whole buffer this process's array holds."""
    if buffer == "params":
        return [[run.buffers.owned.start, len(run.buffers.owned)]]
    extents: list[list[int]] = []
    for name, entry in run.catalog.items():
        for start, flat in run.buffers.parts[name].extents(buffer, entry):
            if extents and sum(extents[-1]) == start:
                extents[-1][1] += flat.size
            elif flat.size:
                extents.append([start, flat.size])
    return extents
