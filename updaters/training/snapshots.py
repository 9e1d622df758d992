"""From a live run to a snapshot."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash

from updaters.arrays import Array, device_of
from updaters.checkpoint import extras
from updaters.checkpoint.records import dtype_name
from updaters.checkpoint.snapshot import Joined, Snapshot
from updaters.config import registry
from updaters.config.base import plain, tagged_in
from updaters.config.problems import located
from updaters.config.settings import NARROW, matching
from updaters.config.slots import starts_at_weights
from updaters.config.text import check_limits
from updaters.errors import CheckpointError
from updaters.process import uninterrupted
from updaters.state.catalog import Catalog
from updaters.state.shelves import Shelves, kind_of
from updaters.training.run import Run
from updaters.training.window import TOTALS

GENERATORS = "generators"  # the attachment that holds each rank's


def snapshot(run: Run, extra: Any = None, frozen: bool = True) -> Snapshot:
    """It refers to the live buffers. Without `frozen`, unchanged base weights are only checksums."""

    def own_generators() -> list[Any]:
        return [[run.team.world_rank(), x.generators()] for x in run.companions.values()]

    def take() -> Snapshot:
        attachments = run.all_attachments(frozen) | ({GENERATORS: generators} if generators else {})
        return local_snapshot(run, run.extra if extra is None else extra, attachments, omitted)

    with run.turns.lock, uninterrupted():
        run.team.meet("save")
        run.team.together(run.sync)
        omitted = ({} if frozen else _base_checksums(run)) | run.absent
        each = run.team.each(own_generators) if run.companions else []
        generators = dict(pair for pairs in each for pair in pairs)
        return run.team.together(take)


def _base_checksums(run: Run) -> dict[str, int]:
    base = run.base
    for names in run.team.each(lambda: [*base.changed, *base.resampled(run.buffers)]):
        base.changed.update(names)
    idle = [name for name, x in run.catalog.items() if x.idle and name not in base.changed]
    checksums = {name: weights_checksum(run, name) for name in idle}
    for names in run.team.each(
        lambda: [x for x, y in checksums.items() if base.checksums.setdefault(x, y) != y]
    ):
        base.changed.update(names)
    return {name: x for name, x in checksums.items() if name not in base.changed}


def weights_checksum(run: Run, name: str) -> int:
    """Of the values in row-major order, however they lie."""
    entry = run.catalog[name]
    values = entry.geometry.view(run.team.whole(entry, run.buffers.parts[name]))
    return xxhash.xxh3_64_intdigest(np.ravel(values).view(np.uint8).data)


def local_snapshot(
    run: Run, extra: Any, attachments: Mapping[str, Any], omitted: Mapping[str, int]
) -> Snapshot:
    """This process's, without a word to the others. `omitted` has the checksums of absent weights."""
    if run.torn_by:
        raise CheckpointError(
            f"cannot save: {run.torn_by} failed half-way, so some parameters have moved and others "
            "have not. Restore a checkpoint first."
        )
    shelves = Shelves(run.catalog, run.buffers.dtypes, omitted) if omitted else run.buffers.shelves
    buffers, extents = _buffers(run, shelves, omitted)
    config = run.catalog.config.to_dict()
    with located("the config"):
        check_limits(config)
    sparse_rows = run.window.sparse_rows()
    rates = run.tuning.rates_to_report(run.iteration.item(), run.epoch)
    parameters = {}
    for name, entry in run.catalog.items():
        parameters[name] = _parameter(run, name, shelves) | {"learning_rate": rates[entry.number]}
        if name in omitted:
            parameters[name]["checksum"] = omitted[name]
        if (row_clocks := run.clocks.row_clocks[name]) is not None:
            buffers[f"row_clocks/{name}"] = row_clocks
        if entry.number in sparse_rows:
            parameters[name]["pending"] = "rows"
            buffers[f"pending_rows/{name}"] = sparse_rows[entry.number]
    record = {
        "config": config,
        "parameters": parameters,
        "tied": dict(run.catalog.tied),
        "iteration": run.iteration.item(),
        "epoch": run.epoch,
        "skipped_steps": run.skipped_steps,
        "learning_rates": [
            {"match": plain(patterns), "learning_rate": plain(rate)}
            for patterns, rate in run.tuning.rates.entries.items()
        ],
        "plateau": plain(run.tuning.plateau),
        "accumulation": dict(zip(TOTALS, run.window.totals(), strict=True)),
        "extra": extras.encode(extra, "extra", buffers),
        "attachments": {
            name: extras.encode(value, name, buffers) for name, value in attachments.items()
        },
    }
    record["own_types"] = own_types(
        run.catalog.config, *run.tuning.rates.entries.values(), *run.tuning.fields.entries.values()
    )
    if narrows_starts(run.catalog):
        record["narrow_starts"] = True
    if fields := run.tuning.fields.entries:
        record["fields"] = [{"match": plain(key), "fields": plain(x)} for key, x in fields.items()]
    if writers := run.lineage.writers(run.team.job() if run.lineage.is_stored else None):
        record["lineage"] = writers
    run.base.changed.update(run.base.resampled(run.buffers))
    if changed := [name for name, x in run.catalog.items() if x.idle and name in run.base.changed]:
        record["changed"] = changed
    if _aliases_matter(run):
        record["aliases"] = dict(run.catalog.aliases)
    return Snapshot(record, buffers, extents if run.team.size > 1 else {})


def narrows_starts(catalog: Catalog) -> bool:
    return any(
        x.settings.state_dtype in NARROW and starts_at_weights(x.updater) for x in catalog.values()
    )


def own_types(*configs: object) -> list[str]:
    """The names of the user's own rules and schedules among these."""
    return sorted({x.type for x in tagged_in(configs) if not registry.is_built_in(type(x))})


def _buffers(
    run: Run, shelves: Shelves, omitted: Collection[str]
) -> tuple[dict[str, Any], dict[str, list[list[int]]]]:
    """This process's pieces of each buffer, and where they belong in the whole."""
    # An empty accumulator is all zeros.
    names = [x for x in shelves.sizes if run.window.calls or kind_of(x) != "accumulator"]
    pieces: dict[str, list[Array]] = {buffer: [] for buffer in names}
    extents: dict[str, list[list[int]]] = {buffer: [] for buffer in names}
    for name, entry in run.catalog.items():
        if name in omitted or not run.team.writes(name):
            continue
        part = run.buffers.parts[name]
        for kind, slot, (buffer, start), flat in run.buffers.arrays(name):
            if entry.is_aside(slot) and entry.geometry.size and 0 not in part.piece:
                continue  # it goes with the first piece
            if kind == "params":
                buffer, start = shelves.spots[name][kind]
                held = (run.training_weights or {}).get(name, part.held)
                start, flat = start + part.piece.start, part._replace(held=held).weights
            if buffer in pieces and flat.size:
                pieces[buffer].append(flat)
                if not extents[buffer] or sum(extents[buffer][-1]) != start:
                    extents[buffer].append([start, 0])
                extents[buffer][-1][1] += flat.size
    return {
        x: Joined(shelves.sizes[x][0], _fewest(pieces[x], run.buffers.flat.get(x))) for x in names
    }, extents


def _fewest(pieces: list[Array], whole: Array | None) -> list[Array]:
    """`whole`, if the pieces are just that: one large copy is much faster than many small ones."""
    if whole is None or device_of(whole) or whole.size != sum(x.size for x in pieces):
        return pieces
    return [whole] if all(np.may_share_memory(x, whole) for x in pieces) else pieces


def _parameter(run: Run, name: str, shelves: Shelves) -> dict[str, Any]:
    entry, history, spots = run.catalog[name], run.clocks.history(name), shelves.spots[name]
    shift = spots["state"].start - entry.state.start if entry.slots else 0
    record = {
        "shape": list(entry.shape),
        "axes": list(entry.axes),
        "offset": spots["params"].start if "params" in spots else 0,
        "slots": {
            slot: {"shape": list(entry.slots[slot].geometry.shape), "offset": start + shift}
            | ({"encoding": entry.slots[slot].encoding} if entry.slots[slot].encoding else {})
            for slot, start in entry.slot_starts.items()
        },
        "steps": history.counts,
        "scalars": history.scalars,
        "pending": "all" if run.window.dense[entry.number] else "none",
        "updater": entry.updater.type,
        "frozen": entry.frozen,
    }
    if not shelves.is_plain:
        record["dtype"], record["dormant"] = dtype_name(shelves.dtypes[name]), entry.dormant
        record["buffers"] = {kind: spot.buffer for kind, spot in spots.items()}
    is_rounded = not run.catalog.config.master_weights or any(
        x.itemsize <= 2 for x in run.buffers.parts[name].slots.values()
    )
    if is_rounded and name in run.rounding_keys:
        record["key"] = run.rounding_keys[name]
    return record


def _aliases_matter(run: Run) -> bool:
    """Whether a pattern reaches a parameter only by its earlier name."""
    names, aliases = run.catalog.entries, run.catalog.aliases
    patterns = [*(group.match for group in run.catalog.config.groups), *run.tuning.rates.entries]
    return bool(aliases) and any(
        matching(x, names, aliases) != matching(x, names) for x in patterns if x
    )
