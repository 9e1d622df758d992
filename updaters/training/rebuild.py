"""Carries a run's state over to a changed model."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from updaters.arrays import Array, as_indices, flat_view, is_mapped, share_storage
from updaters.config.slots import row_axes, shares_state
from updaters.config.training import TrainingConfig
from updaters.config.updater import TensorRule
from updaters.drops import Drop, Drops
from updaters.errors import LayoutError, brief, bullets, listed, suggest
from updaters.state import coding
from updaters.state.catalog import Catalog, ConfigLike, Parameter
from updaters.state.clocks import History
from updaters.state.nesting import Nested, dotted
from updaters.state.values import initial_values
from updaters.training.create import from_values
from updaters.training.run import Run
from updaters.training.team import ALONE


@dataclass(frozen=True)
class RebuildReport:
    """What `Optimizer.rebuild` did with each parameter's state."""

    kept: tuple[str, ...]
    """Parameters that go on from their old state, by their new names."""
    new: tuple[str, ...]
    """Parameters that start afresh: added, unfrozen, or under a rule with other state."""
    dropped: tuple[str, ...]
    """Parameters whose state is gone, by their old names: removed, frozen, or under another rule."""
    new_rows: Mapping[str, int]
    """How many fresh rows each parameter with an index map has."""


def rebuilt(
    old: Run,
    params: Nested,
    rename: Mapping[str, str] | None,
    rows: Mapping[str, Any] | None,
    config: ConfigLike | None,
    buffers: Mapping[str, Array | None] | None,
    drop: Drop,
) -> tuple[Run, RebuildReport]:
    """Checks everything before it writes to the caller's buffers."""
    old.sync()
    values = initial_values(old.catalog.config if config is None else config, params, old.buffers)
    check_drops(old, values.catalog.config, Drops(drop))

    def make() -> Run:
        return from_values(values, ALONE, checked_buffers(old, buffers))

    return carried(old, values.catalog, rename, rows, make)


def check_drops(old: Run, config: TrainingConfig, drops: Drops) -> None:
    """What a rule's state loses is asked for by the new config, and is in the report."""
    plateau = old.tuning.plateau
    if old.catalog.config.ema is not None and config.ema is None:
        drops.add("ema", 'the moving average, since the new config has no "ema"')
    if plateau is not None and plateau.learning_rate != 1 and config.plateau is None:
        drops.add("plateau", f"its cuts to {plateau.learning_rate:.3g} of the rate")
    drops.check("rebuilding")


def carried(
    old: Run,
    catalog: Catalog,
    rename: Mapping[str, str] | None,
    rows: Mapping[str, Any] | None,
    make: Callable[[], Run],
) -> tuple[Run, RebuildReport]:
    """`make` gives the fresh run of `catalog`, once it is known that the state can go over."""
    old.check_training("rebuild")
    sources, maps = _matched(old, catalog, rename or {}, rows or {})
    new = make()
    new.torn_by = old.torn_by
    return new, old.occupied("rebuild", lambda: _carry_over(old, new, sources, maps))


def checked_buffers(old: Run, buffers: Mapping[str, Array | None] | None) -> dict[str, Array]:
    kinds, given = ("params", "grads", "state"), buffers or {}
    if not isinstance(given, Mapping) or given.keys() - kinds:
        raise LayoutError(
            f"buffers: expected arrays by the names {listed(kinds)}, got {brief(buffers)}."
        )
    arrays = {name: flat for name, flat in given.items() if flat is not None}
    for name, flat in arrays.items():
        new = flat_view(flat, f"the {name} buffer")
        if any(
            share_storage(new, x)
            for x in old.buffers.of_kind("params") + old.buffers.of_kind("state")
        ):
            raise LayoutError(
                f"the {name} buffer shares memory or a file with the old run's, which is still "
                "needed while the new one is filled. Give it other memory."
            )
    if left := [x for x in kinds if x not in given and any(map(is_mapped, old.buffers.of_kind(x)))]:
        raise LayoutError(
            f"cannot rebuild: {listed(left)} lie in a memory map or in shared memory, which the new "
            "optimizer would leave behind. Pass new ones in buffers=, sized by the new model's "
            f"Layout. To go on in RAM, pass buffers={dict.fromkeys(left)}."
        )
    return arrays


def _matched(
    old: Run, new: Catalog, rename: Mapping[str, str], rows: Mapping[str, Any]
) -> tuple[dict[str, str], dict[str, Array]]:
    """Each new parameter's old name, and the index maps."""
    if not (isinstance(rename, Mapping) and isinstance(rows, Mapping)):
        raise LayoutError("rename and rows are mappings by name, such as {'old.w': 'new.w'}.")
    rows = {new.aliases.get(name, name): x for name, x in dotted(rows).items()}
    rename = {old.catalog.aliases.get(x, x): new.aliases.get(y, y) for x, y in rename.items()}
    if old.window.calls:
        raise LayoutError(
            f"cannot rebuild with {old.window.calls} of {old.catalog.config.accumulate} gradients "
            "accumulated. Call flush() first."
        )
    sources, faults = _sources(old.catalog, new, rename)
    maps = {}
    for name, index_map in rows.items():
        if name not in sources:
            faults.append(f"rows: {name!r} is not in both models. {_hint(name, sources, faults)}")
        elif fault := _map_fault(as_indices(index_map), old.catalog[sources[name]], new[name]):
            faults.append(f"rows[{name!r}]: {fault}")
        else:
            maps[name] = np.asarray(index_map, np.int64)
    faults += [
        f"{name!r} had the shape {old.catalog[source].shape} and now has {new[name].shape}. "
        "Say in rows= where each row comes from, or give it a new name to start afresh."
        for name, source in sources.items()
        if name not in rows and old.catalog[source].shape != new[name].shape
    ]
    if faults:
        raise LayoutError(f"cannot rebuild:{bullets(faults)}")
    return sources, maps


def _carry_over(
    old: Run, new: Run, sources: Mapping[str, str], maps: Mapping[str, Array]
) -> RebuildReport:
    """Fill `new`, which is freshly initialised."""
    old.starter.follow()
    histories = {}
    for name, source in sources.items():
        before, entry, index_map = old.catalog[source], new.catalog[name], maps.get(name)
        _copy_per_weight(old, before, new, entry, index_map)
        if _keeps_state(before, entry):
            _copy_slots(old, before, new, entry, index_map)
            histories[name] = _history(old.clocks.history(source), entry, index_map)
    new.set_histories(histories)
    new.iteration[0], new.epoch, new.skipped_steps = old.iteration[0], old.epoch, old.skipped_steps
    trained = {name for name, x in old.catalog.items() if not x.idle and old.iteration[0]}
    new.lineage, new.base = copy.copy(old.lineage), old.base.carried(sources, trained)
    new.extra, new.attachments = copy.deepcopy(old.extra), dict(old.attachments)
    new.rounding_keys = {
        name: old.rounding_keys[name]
        for name, x in sources.items()
        if x == name and x in old.rounding_keys
    }
    new.tuning = old.tuning.carried_to(new.catalog, sources)
    newly_frozen = {name for name in sources if new.catalog[name].frozen}
    survivors = {
        source
        for name, source in sources.items()
        if name in histories or old.catalog[source].frozen
    }
    return RebuildReport(
        kept=tuple(histories),
        new=tuple(
            name for name in new.catalog if name not in histories and name not in newly_frozen
        ),
        dropped=tuple(name for name in old.catalog if name not in survivors),
        new_rows={name: int((index_map < 0).sum()) for name, index_map in maps.items()},
    )


def _sources(
    old: Catalog, new: Catalog, rename: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The old name of each new parameter that has one. `rename` takes layers as well."""
    renamed = {}
    faults: list[str] = []
    for name, entry in old.items():
        if name in rename:
            renamed[name] = rename[name]
        elif entry.layer in rename:
            renamed[name] = rename[entry.layer] + name.removeprefix(entry.layer)
    for name in rename:
        if name not in old.entries and name not in old.layers:
            faults.append(f"rename: the old model has no {name!r}. {_hint(name, old, faults)}")
    sources = {name: name for name in old if name not in renamed}
    taken: dict[str, str] = {}
    for name, target in renamed.items():
        if target not in new.entries:
            faults.append(f"rename: the new model has no {target!r}. {_hint(target, new, faults)}")
        elif taken.setdefault(target, name) != name:
            faults.append(f"rename: {listed([taken[target], name])} both become {target!r}.")
    sources |= taken
    return {name: sources[name] for name in new if name in sources}, faults


def _hint(name: str, names: Iterable[str], faults: list[str]) -> str:
    return suggest(name, names) if len(faults) < 5 else ""  # each costs a pass over all the names


def _keeps_state(before: Parameter, entry: Parameter) -> bool:
    return before.frozen == entry.frozen and (
        entry.frozen or shares_state(entry.updater, before.updater, entry.shape)
    )


def _map_fault(index_map: Array, before: Parameter, entry: Parameter) -> str | None:
    if not before.shape or not entry.shape or before.shape[1:] != entry.shape[1:]:
        return f"only the first axis can change, but the shape {before.shape} became {entry.shape}."
    if index_map.shape != entry.shape[:1] or (index_map.size and index_map.dtype.kind not in "iu"):
        return (
            f"expected {entry.shape[0]} integers, one for each new row, "
            f"got {index_map.dtype} of shape {index_map.shape}."
        )
    outside = index_map[(index_map < -1) | (index_map >= before.shape[0])]
    if outside.size:
        return f"expected -1 or an old row from 0 to {before.shape[0] - 1}, got {outside[0]}."
    for slot in before.slots.keys() & entry.slots.keys() if _keeps_state(before, entry) else ():
        then, now = (x.slots[slot].geometry.shape for x in (before, entry))
        axes = row_axes(before.updater, before.shape, slot)
        if list(now) != [entry.shape[0] if axis in axes else n for axis, n in enumerate(then)]:
            return (
                f"the slot {slot!r} of {entry.name!r} had the shape {then} and now has {now}, which "
                "rows cannot explain. Give the parameter a new name to start afresh."
            )
    return None


def _copy(
    source: Array, target: Array, index_map: Array | None, axes: Sequence[int] = (0,)
) -> None:
    """`axes` are those that follow the rows."""
    if index_map is None or not axes:
        target[...] = source
        return
    carried, first = np.flatnonzero(index_map >= 0), range(len(axes))
    source, target = (np.moveaxis(x, axes, first) for x in (source, target))
    others = [carried] * (len(axes) - 1)
    # In blocks, since a mapped table may be larger than memory.
    for rows in np.array_split(carried, 1 + target.size // 2**20):
        target[np.ix_(rows, *others)] = source[np.ix_(*(index_map[x] for x in (rows, *others)))]


def _copy_per_weight(
    old: Run, before: Parameter, new: Run, entry: Parameter, index_map: Array | None
) -> None:
    sources, targets = (
        old.buffers.parts[before.name].per_weight,
        new.buffers.parts[entry.name].per_weight,
    )
    for kind in sources.keys() & targets.keys() - {"accumulator"}:
        _copy(before.geometry.view(sources[kind]), entry.geometry.view(targets[kind]), index_map)


def _copy_slots(
    old: Run, before: Parameter, new: Run, entry: Parameter, index_map: Array | None
) -> None:
    for slot, flat in () if before.dormant else new.buffers.parts[entry.name].slots.items():
        source = before.slots[slot].geometry.view(old.buffers.values_of(before.name, slot))
        values = (
            new.buffers.values_of(entry.name, slot).copy() if entry.slots[slot].is_coded else flat
        )
        axes = [] if index_map is None else row_axes(before.updater, before.shape, slot)
        _copy(source, entry.slots[slot].geometry.view(values), index_map, axes)
        if values is not flat:
            coding.assign(entry.slots[slot], flat, values)


def _history(history: History, entry: Parameter, index_map: Array | None) -> History:
    """Fresh rows get a clock of their own, so that they step as a new optimizer would."""
    if entry.frozen or isinstance(entry.updater, TensorRule):
        return History(history.counts[:1], {name: x[:1] for name, x in history.scalars.items()})
    if index_map is None or not index_map.size:
        return history if index_map is None else History.fresh(entry)
    fresh = History.fresh(entry)
    row_clocks = np.full(len(index_map), len(history.counts))
    carried = index_map >= 0
    row_clocks[carried] = (
        0 if history.row_clocks is None else history.row_clocks[index_map[carried]]
    )
    used, row_clocks = np.unique(row_clocks, return_inverse=True)
    return History(
        np.take(history.counts + fresh.counts, used).tolist(),
        {
            name: np.take(x + fresh.scalars[name], used).tolist()
            for name, x in history.scalars.items()
        },
        row_clocks.astype(np.int64) if len(used) > 1 else None,
    )
