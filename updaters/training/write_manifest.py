"""Turns a run into the contents of a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from updaters.arrays import Array
from updaters.checkpoint import extras
from updaters.checkpoint.contents import Contents, Joined
from updaters.config.base import plain
from updaters.config.settings import matching
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter, kind_of
from updaters.state.part import Part
from updaters.step.spikes import UNKNOWN
from updaters.training.outline import Outline, outline_of, own_types
from updaters.training.progress import TOTALS
from updaters.training.run import Run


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
