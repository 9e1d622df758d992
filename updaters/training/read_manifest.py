"""Turns a checkpoint into a snapshot of a run."""

import numpy as np

from updaters.arrays import Array, Geometry, is_float
from updaters.checkpoint import health, upgrade
from updaters.checkpoint.records import ParameterRecord
from updaters.checkpoint.source import Range, Source
from updaters.config import registry
from updaters.config.plateau import ReduceLROnPlateau
from updaters.config.schedule import to_setting
from updaters.errors import CheckpointError, ConfigError, LayoutError
from updaters.state.layout import Layout
from updaters.state.parameter import KINDS, Parameter, Spec, kind_of
from updaters.state.part import Part
from updaters.training.hyperparameters import Hyperparameters
from updaters.training.outline import Outline, outline_of
from updaters.training.progress import History, Progress
from updaters.training.transfer import Parts, Snapshot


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
