"""From a live run to a snapshot, and from that to disk."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from updaters.arrays import Array
from updaters.checkpoint import container, extras, shards
from updaters.checkpoint.atomic import PathLike
from updaters.checkpoint.snapshot import Snapshot
from updaters.config import registry
from updaters.config.base import plain
from updaters.config.problems import located
from updaters.config.text import check_limits
from updaters.errors import listed, warn
from updaters.training.run import Run
from updaters.training.team import Team


def save(run: Run, path: PathLike, extra: Any = None) -> None:
    warn_of_missing_counts(run)
    write(path, snapshot(run, extra), run.team)
    if extra is not None:
        run.extra = extra


def warn_of_missing_counts(run: Run) -> None:
    if names := run.used_without_count():
        warn(
            f"the state of {listed(names)} is used, but is saved with a step count of 0, so bias "
            "correction would start again. If other processes stepped these buffers, say how often: "
            "Optimizer.from_buffers(..., initialize=False, step_counts=...)."
        )


def snapshot(run: Run, extra: Any = None) -> Snapshot:
    """It refers to the live buffers. Raises, before anything is written, if it could not be read."""

    def take() -> Snapshot:
        run.check_training("save")
        return local_snapshot(run, run.extra if extra is None else extra, run.all_attachments())

    return run.team.together(take)


def local_snapshot(run: Run, extra: Any, attachments: Mapping[str, Any]) -> Snapshot:
    """This process's, without a word to the others."""
    run.sync()
    sharded = run.team.size > 1
    buffers = {name: flat for name, flat in run.buffers.flat.items() if name != "grads"}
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


def write(path: PathLike, snapshot: Snapshot, team: Team) -> None:
    if unknown := registry.unregistered([snapshot.run["config"], snapshot.run["learning_rates"]]):
        warn(
            f"{path} will not load until {listed(sorted(unknown))} is registered, with @updaters.register."
        )
    if not snapshot.extents:
        container.write(path, {"run": snapshot.run}, snapshot.buffers)
        shards.remove_shards(path)
        return
    token = team.first(lambda: secrets.token_hex(8))
    written = team.each(lambda: shards.write_shard(path, snapshot, token, team.rank, team.size))
    team.first(lambda: shards.write_index(path, snapshot, written))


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
