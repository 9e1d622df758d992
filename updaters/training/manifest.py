"""Turns a run into the contents of a checkpoint, and a checkpoint into a snapshot of a run."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from updaters.arrays import Array, DType, Geometry, is_float
from updaters.checkpoint import extras, health, upgrade
from updaters.checkpoint.contents import Contents, Joined
from updaters.checkpoint.records import Location, ParameterRecord, dtype_name
from updaters.checkpoint.source import Range, Source
from updaters.config import registry
from updaters.config.base import plain, tagged_in
from updaters.config.plateau import ReduceLROnPlateau
from updaters.config.problems import located
from updaters.config.schedule import to_setting
from updaters.config.settings import NARROW, matching
from updaters.config.slots import starts_at_weights
from updaters.config.structure import Structure
from updaters.config.text import check_limits
from updaters.config.updater import overrides
from updaters.errors import CheckpointError, ConfigError, LayoutError
from updaters.state.layout import Layout
from updaters.state.parameter import KINDS, Parameter, Spec, kind_of
from updaters.state.part import Part
from updaters.step.spikes import UNKNOWN
from updaters.training.hyperparameters import Hyperparameters
from updaters.training.progress import TOTALS, History, Progress
from updaters.training.run import Run
from updaters.training.transfer import Parts, Snapshot


@dataclass
class Outline:
    """The part of a checkpoint's manifest that depends only on the layout. It is computed once."""

    config: dict[str, Any]
    own_types: list[str]
    narrow_starts: bool
    evaluated_apart: bool
    sizes: dict[str, tuple[DType, int]] = field(default_factory=dict)
    """The dtype and length of each buffer in the file. There is one for each kind of array and dtype."""
    locations: dict[str, dict[str, Location]] = field(default_factory=dict)
    """Where each parameter's arrays lie in those buffers, by key."""
    starts: dict[str, dict[str, Location]] = field(default_factory=dict)
    """Where each parameter's first array of each kind lies."""
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each parameter's `ParameterRecord`, without its progress."""
    loaded_with: set[object] = field(default_factory=set)
    """The sets of user-defined types with which a save has passed a full check by reading it back."""


def outline_of(layout: Layout, absent: Collection[str] = ()) -> Outline:
    """A layout's `Outline`, cached. It leaves no room for the weights of `absent` parameters."""
    if (key := ("outline", *absent)) in layout.derived:
        known: Outline = layout.derived[key]
        return known
    config = layout.config.to_dict()
    with located("the config"):
        check_limits(config)
    kinds = {id(x.settings): x.settings for x in layout.values()}.values()
    narrows = any(x.state_dtype in NARROW and starts_at_weights(x.updater) for x in kinds)
    apart = any(overrides(type(x.updater), "evaluation_weight") and not x.frozen for x in kinds)
    outline = Outline(config, own_types(layout.config), narrows, apart)
    trained = [x for x in layout.values() if not x.idle]
    first = (trained or [*layout.values()])[0].dtypes
    # With one buffer of each kind, a file need not name them by parameter.
    is_plain = (
        layout.dtype is not None
        and is_float(layout.dtype)
        and not (layout.unallocated or absent)
        and is_float(first["state"])
        and ("master" in first or layout.dtype.itemsize > 2)
        and all(x.dtypes == first for x in trained)
    )
    if is_plain:  # it has these even where they are empty
        outline.sizes = {kind: (dtype, 0) for kind, dtype in first.items()}
    wanted = {
        name: {
            kind: dtype
            for kind, dtype in x.dtypes.items()
            if (name not in absent if kind == "params" else not x.idle)
        }
        for name, x in layout.items()
    }
    in_use = [kind for kind, _ in {pair for own in wanted.values() for pair in own.items()}]
    for name, parameter in layout.items():
        starts = outline.starts[name] = {}
        for kind, dtype in wanted[name].items():
            buffer = kind if in_use.count(kind) == 1 else f"{kind}/{dtype.name}"
            span = parameter.state if kind == "state" else parameter.params
            starts[kind] = Location(buffer, outline.sizes.get(buffer, (dtype, 0))[1])
            outline.sizes[buffer] = dtype, starts[kind].start + span.stop - span.start
        outline.locations[name] = own = dict(starts)
        for slot, at in parameter.slots.items():
            buffer, start = starts["state"]
            own[f"state/{slot}"] = Location(buffer, start + at.start - parameter.state.start)
        outline.records[name] = _record(parameter, own)
        if not is_plain:
            outline.records[name] |= {
                "dtype": dtype_name(parameter.dtype),
                "dormant": parameter.unallocated,
                "buffers": {kind: x.buffer for kind, x in starts.items()},
            }
    layout.derived[key] = outline
    return outline


def _record(parameter: Parameter, locations: Mapping[str, Location]) -> dict[str, Any]:
    return {
        "shape": list(parameter.shape),
        "axes": list(parameter.order),
        "offset": locations["params"].start if "params" in locations else 0,
        "slots": {
            name: {"shape": list(slot.geometry.shape), "offset": locations[f"state/{name}"].start}
            | ({"encoding": slot.encoding} if slot.encoding else {})
            for name, slot in parameter.slot_specs.items()
        },
        **dict.fromkeys(["steps", "scalars", "pending"]),
        "updater": parameter.updater.type,
        "frozen": parameter.frozen,
        **_structure(parameter.structure),
    }


def _structure(structure: Structure) -> dict[str, Any]:
    """A parameter's role, axes and depth as the file has them, with defaults left out."""
    role, (outputs, stacked), depth, is_stated = structure
    fields = {
        "role": role,
        "outputs": [*outputs],
        "stacked": [*stacked],
        "depth": depth,
        "stated": is_stated,
    }
    return {
        key: x
        for key, x in fields.items()
        if x is not None and x is not False and x != ([0] if key == "outputs" else [])
    }


def is_own_config(layout: Layout, stored: Any) -> bool:
    """Whether a stored config, as JSON text or as data, is this layout's."""
    own = outline_of(layout).config
    return stored in (own, json.dumps(own)) or upgrade.is_config(stored, layout.config)


def own_types(*configs: object) -> list[str]:
    """The names of the user's own rules and schedules among these."""
    return sorted({x.type for x in tagged_in(configs) if not registry.is_built_in(type(x))})


def contents_of(
    run: Run,
    extra: Any,
    attachments: Mapping[str, Any],
    absent: Mapping[str, int],
    with_arrays: bool = True,
) -> Contents:
    """This process's part of a checkpoint, over the live arrays. `absent` weights are only checksums."""
    run.check_not_torn()
    layout, progress, hyperparameters = run.layout, run.progress, run.progress.hyperparameters
    outline, waiting = outline_of(layout, absent), progress.accumulation
    buffers, extents = _buffers(run, outline, with_arrays)
    sparse_rows, dense = waiting.sparse_rows(), waiting.dense.tolist()
    rates = hyperparameters.rates_to_report(progress.iteration.item(), progress.epoch)
    parameters = {}
    for number, (name, parameter) in enumerate(layout.parameters.items()):
        counts, scalars, row_clocks = progress.history(name)
        own = parameters[name] = outline.records[name].copy()
        own["steps"], own["scalars"] = counts, scalars
        own["pending"] = "all" if dense[number] else "none"
        if name in progress.rounding_keys and _is_rounded(layout, parameter):
            own["key"] = progress.rounding_keys[name]
        own["learning_rate"] = rates[number]
        if name in absent:
            own["checksum"] = absent[name]
        if row_clocks is not None:
            buffers[f"row_clocks/{name}"] = row_clocks
        if number in sparse_rows:
            own["pending"], buffers[f"pending_rows/{name}"] = "rows", sparse_rows[number]
    set_rates, set_fields = hyperparameters.rates.entries, hyperparameters.fields.entries
    record = {
        "config": outline.config,
        "parameters": parameters,
        "tied": dict(layout.tied),
        "iteration": progress.iteration.item(),
        "epoch": progress.epoch,
        "skipped_steps": progress.skipped_steps,
        "learning_rates": [
            {"match": None if patterns is None else [*patterns], "learning_rate": plain(rate)}
            for patterns, rate in set_rates.items()
        ],
        "plateau": plain(hyperparameters.plateau),
        "accumulation": dict(zip(TOTALS, waiting.totals(), strict=True)),
        "extra": extras.encode(extra, "extra", buffers),
        "attachments": {name: extras.encode(x, name, buffers) for name, x in attachments.items()},
        "own_types": sorted(
            {*outline.own_types, *own_types(*set_rates.values(), *set_fields.values())}
        ),
    }
    changed = run.base.notice_changes(run.memory)
    optional = {
        "narrow_starts": outline.narrow_starts,
        "evaluated_apart": outline.evaluated_apart,
        "since_best": hyperparameters.since_best,
        "recent_norms": [x for x in progress.recent_norms.tolist() if x != UNKNOWN],
        "fields": [{"match": [*(key or ())], "fields": plain(x)} for key, x in set_fields.items()],
        "lineage": run.lineage.writers(run.team.job() if run.lineage.is_stored else None),
        "changed": changed and [name for name, x in layout.items() if x.idle and name in changed],
        "aliases": layout.aliases and _aliases_matter(layout, set_rates) and dict(layout.aliases),
    }
    record |= {key: value for key, value in optional.items() if value}
    return Contents(record, buffers, extents if run.team.size > 1 else {})


def _is_rounded(layout: Layout, parameter: Parameter) -> bool:
    is_narrow = any(
        x.is_coded or parameter.dtypes["state"].itemsize == 2 for x in parameter.slot_specs.values()
    )
    return is_narrow or not layout.config.master_weights


def _aliases_matter(layout: Layout, overrides: Iterable[Any]) -> bool:
    """Whether a pattern reaches a parameter only by its earlier name."""
    names, patterns = layout.parameters, [*(x.match for x in layout.config.groups), *overrides]
    return any(matching(x, names, layout.aliases) != matching(x, names) for x in patterns if x)


def _buffers(
    run: Run, outline: Outline, with_arrays: bool
) -> tuple[dict[str, Any], dict[str, list[list[int]]]]:
    """This process's pieces of each buffer, and where they belong in the whole."""
    memory, team, swapped = run.memory, run.team, run.training_weights or {}
    # An empty accumulator is all zeros.
    names = [
        x for x in outline.sizes if run.progress.accumulation.calls or kind_of(x) != "accumulator"
    ]
    pieces: dict[str, list[Array]] = {buffer: [] for buffer in names}
    extents: dict[str, list[list[int]]] = {buffer: [] for buffer in names}
    for name, parameter in run.layout.parameters.items() if with_arrays else ():
        piece, locations = memory.pieces[name], outline.locations[name]
        weights = memory.held_part(name)
        weights = weights._replace(flat=swapped[name]) if name in swapped else weights
        parts = {"params": Part(weights.slot, piece, weights.within(piece)), **memory.parts[name]}
        for key, (slot, piece, flat, _) in parts.items():
            buffer, start = locations.get(key, ("", 0))
            if buffer not in pieces or not flat.size:
                continue
            flat = flat.view(np.uint8) if slot.encoding else flat
            if team.size > 1:
                if not team.writes_part(memory, parameter, key):
                    continue
                start += slot.offset(piece.start)
                if not extents[buffer] or sum(extents[buffer][-1]) != start:
                    extents[buffer].append([start, 0])
                extents[buffer][-1][1] += flat.size
            pieces[buffer].append(flat)
    # One large copy is much faster than many small ones.
    for kind in ("params", "state") if with_arrays and team.size == 1 and not swapped else ():
        whole = memory.flat(kind)
        if whole is not None and (whole.dtype, whole.size) == outline.sizes.get(kind):
            pieces[kind] = [whole]
    return {x: Joined(outline.sizes[x][0], pieces[x]) for x in names}, extents


def snapshot_of(source: Source, live: Layout | None = None) -> Snapshot:
    """Read a checkpoint's manifest, and check it against its own config. No large buffer is read yet.

    If its layout equals the `live` one, the snapshot uses that same object.
    """
    record, waiting = source.run, source.run.accumulation
    absent = {name: x.checksum for name, x in record.parameters.items() if x.checksum is not None}
    try:
        layout = _layout_of(source, live)
        with registry.with_own(record.own_types):
            hyperparameters = _hyperparameters(source, layout)
        outline = outline_of(layout, absent)
    except (ConfigError, LayoutError) as error:
        raise CheckpointError(f"{source.name}: cannot use its config: {error}") from None
    _check_buffers(source, layout, outline)
    histories = {name: _history(source, name, x) for name, x in record.parameters.items()}
    keys = {name: x.key for name, x in record.parameters.items() if x.key}
    progress = Progress(layout, histories, hyperparameters, keys, record.recent_norms)
    progress.set(record.iteration, record.epoch, record.skipped_steps)
    pending = [x.pending for x in record.parameters.values()]
    dense = [number for number, x in enumerate(pending) if x == "all"]
    progress.accumulation.reset(waiting.calls, waiting.gradients, waiting.examples, dense)
    for parameter in layout.values() if "rows" in pending else ():
        if pending[parameter.number] == "rows":
            if parameter.idle:
                raise source.invalid(f"the frozen {parameter.name!r} has accumulated gradients")
            rows = _indices(source, f"pending_rows/{parameter.name}", parameter.shape[0])
            progress.accumulation.rows[parameter.number] = [rows]
    extra, attachments = source.extras()
    attachments.pop(health.ATTACHMENT, None)  # each save makes its own

    def read(before: Parameter, after: Parameter, wanted: Parts) -> Parts:
        found = {}
        for key, (buffer, start) in outline.locations[before.name].items():
            if key in wanted and buffer in source.buffers:
                slot = before.arrays[key]
                flat = Range.of(source, buffer, start, slot)
                found[key] = Part(slot, range(slot.geometry.size), flat)
        return found

    return Snapshot(source.name, layout, progress, read, extra, attachments, absent, source)


def _layout_of(source: Source, live: Layout | None) -> Layout:
    record = source.run
    specs = [
        (name, tuple(x.shape), tuple(x.axes), source.dtype_of(name), x.dormant)
        for name, x in record.parameters.items()
    ]
    wide = {
        name
        for name, x in record.parameters.items()
        if x.slots and {y.encoding for y in x.slots.values()} == {"float32"}
    }
    if live is not None:
        outline = outline_of(live)
        is_alike = (record.config, record.own_types, record.narrow_starts, record.tied) == (
            outline.config, outline.own_types, outline.narrow_starts, live.tied,
        )  # fmt: skip
        if (
            is_alike
            and [x.structure for x in record.parameters.values()]
            == [x.structure for x in live.values()]
            and record.aliases in ({}, live.aliases)
            and specs == [(x.name, *x.geometry, x.dtype, x.unallocated) for x in live.values()]
            and not any(
                x.wide != (x.name in wide) and (x.wide or _has_codes(x)) for x in live.values()
            )
        ):
            return live
    return Layout.of(
        upgrade.config_of(record),
        [
            Spec(name, Geometry(shape, axes), dtype, idle, name in wide)
            for name, shape, axes, dtype, idle in specs
        ],
        record.tied,
        record.aliases,
    )


def _has_codes(parameter: Parameter) -> bool:
    return any(slot.is_coded for slot in parameter.arrays.values())


def _hyperparameters(source: Source, layout: Layout) -> Hyperparameters:
    record = source.run
    rates = {
        None if x.match is None else tuple(x.match): to_setting(x.learning_rate)
        for x in record.learning_rates
    }
    plateau = None if record.plateau is None else ReduceLROnPlateau.parse(record.plateau)
    found = Hyperparameters(layout, rates, plateau=plateau, since_best=record.since_best)
    for saved in record.fields:
        names = found.fields.reach(patterns := tuple(saved.match))
        for example in {layout[name].settings.groups: name for name in names}.values():
            found.set_fields(patterns, example, saved.fields)
    return found


def _check_buffers(source: Source, layout: Layout, outline: Outline) -> None:
    record = source.run
    if [*layout.parameters] != [*record.parameters]:
        raise source.invalid("a layer's parameters do not lie together")
    scalars: dict[int, list[str]] = {}
    for name, saved in record.parameters.items():
        parameter, slots = layout.parameters[name], outline.records[name]["slots"]
        if id(parameter.settings) not in scalars:
            scalars[id(parameter.settings)] = [*History.fresh(parameter).scalars]
        stored = [(slot, x.shape, x.encoding) for slot, x in saved.slots.items()]
        declared = [(slot, x["shape"], x.get("encoding")) for slot, x in slots.items()]
        then, now = (stored, [*saved.scalars]), (declared, scalars[id(parameter.settings)])
        if then != now:
            raise CheckpointError(
                f"{source.name}: {name!r} was saved with the slots and scalars {then}, but "
                f"{parameter.updater.type} now declares {now}. Register the rule as it was."
            )
        there, is_right = record.locations[name], parameter.idle or is_float(parameter.dtype)
        if not (is_right and outline.starts[name].items() <= there.items()):
            raise source.invalid(f"the arrays of {name!r} are not those that its config needs")
    waiting = record.accumulation
    sizes = {x: y for x, y in outline.sizes.items() if waiting.calls or kind_of(x) != "accumulator"}
    for name in {*sizes, *(x for x in source.buffers if kind_of(x) in KINDS)}:
        if sizes.get(name, ()) != source.buffers.get(name, ()):
            raise source.invalid(f"the buffer {name!r} is not what its config needs")
    totals = {bool(waiting.calls), bool(waiting.gradients), bool(waiting.examples)}
    if waiting.calls >= layout.config.accumulate or len(totals) > 1:
        raise source.invalid("its count of accumulated gradients is impossible")


def _history(source: Source, name: str, saved: ParameterRecord) -> History:
    if len(saved.steps) == 1:
        return History(saved.steps, saved.scalars)
    row_clocks = _indices(source, f"row_clocks/{name}", len(saved.steps))
    if len(row_clocks) != saved.shape[0]:
        raise source.invalid(f"the row clocks of {name!r} do not match its rows")
    return History(saved.steps, saved.scalars, row_clocks)


def _indices(source: Source, buffer: str, limit: int) -> Array:
    """Read and check row numbers, which engines index memory with."""
    indices = source.array(buffer)
    if indices.dtype != np.int64 or ((indices < 0) | (indices >= limit)).any():
        raise source.invalid(f"the buffer {buffer!r} is out of range")
    return indices
