"""Moves state by name from a snapshot into memory. Restores, rebuilds and state dicts all use this."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from updaters.arrays import FLOAT32, Array
from updaters.checkpoint.source import Range, Source
from updaters.config.slots import row_axes, shares_state
from updaters.state.layout import Layout
from updaters.state.memory import Memory
from updaters.state.parameter import KINDS, Parameter
from updaters.state.part import Part
from updaters.training.progress import Progress

Parts: TypeAlias = Mapping[str, Part]
# Takes a parameter in the snapshot, the parameter that it becomes, and the arrays wanted, by key.
# Returns those that the snapshot has, and raises for any that do not fit.
Reader: TypeAlias = Callable[[Parameter, Parameter, Parts], Parts]


@dataclass
class Snapshot:
    """A run at one moment. A live run, a file, a state dict and an optax state each give one."""

    name: str
    """Its name in error messages."""
    layout: Layout
    progress: Progress
    read: Reader | None
    """Reads a parameter's arrays. None if there is no state yet."""
    extra: Any = field(default_factory=dict)
    attachments: dict[str, Any] = field(default_factory=dict)
    absent: Mapping[str, int] = field(default_factory=dict)
    """The checksums of the weights that it lacks."""
    source: Source | None = None


@dataclass
class Change:
    """A transfer that has passed its checks, and has written nothing yet."""

    memory: Memory
    progress: Progress
    kept: list[str] = field(default_factory=list)
    """The parameters that keep their state."""
    copies: list[tuple[Array, Any]] = field(default_factory=list)
    conversions: list[tuple[Part, Part, Array | None, Sequence[int]]] = field(default_factory=list)
    restarts: dict[str, list[str]] = field(default_factory=dict)

    def ranges(self) -> list[Range]:
        """The ranges of a file that `write` will read."""
        flats = [x for _, x in self.copies] + [x[0].flat for x in self.conversions]
        return [x for x in flats if type(x) is Range]

    def write(self) -> None:
        reads = [(source, target) for target, source in self.copies if type(source) is Range]
        if reads:
            reads[0][0].source.copy(reads)
        for target, source in self.copies:
            if type(source) is not Range:
                target[:] = source
        for conversion in self.conversions:
            _convert(*conversion)
        self.memory.restart(KINDS, self.restarts)


def transfer(
    snapshot: Snapshot,
    memory: Memory,
    sources: Mapping[str, str],
    rows: Mapping[str, Array] | None = None,
    *,
    resumes: bool,
    progress: Progress | None = None,
) -> Change:
    """Plan to fill `memory` from a snapshot. `sources` maps its parameters' names to the snapshot's.

    With `resumes`, the weights are copied too, and an array that the snapshot lacks is initialized
    again. Without it, the memory is new, and such an array stays as it is. `rows` has the old row of
    each new row, by parameter. `progress` replaces the snapshot's.
    """
    rows, layout, read = rows or {}, memory.layout, snapshot.read
    change = Change(memory, progress or snapshot.progress)
    for name, source in sources.items():
        before, after = snapshot.layout.parameters[source], layout.parameters[name]
        if keeps := before is after or keeps_state(before, after):
            change.kept.append(name)
        if read is None and not (resumes and memory.is_allocated):
            continue
        targets = memory.parts[name]
        if resumes:
            targets = {"params": memory.held_part(name), **targets}
        found = {} if read is None else read(before, after, targets)
        for key, here in targets.items():
            there = found.get(key) if keeps or not key.startswith("state/") else None
            if there is None:
                if resumes and key != "params":
                    change.restarts.setdefault(name, []).append(key)
            elif there.flat is here.flat or not here.piece:
                continue
            elif name in rows:
                axes = row_axes(before.updater, before.shape, key[6:]) if "/" in key else [0]
                change.conversions.append((there, here, rows[name], axes))
            elif there.slot[1:] == here.slot[1:] and there.flat.dtype == here.flat.dtype:
                change.copies.append((here.flat, there.within(here.piece)))
            else:
                change.conversions.append((there, here, None, ()))
    is_same = layout is snapshot.layout and [*sources] == [*sources.values()] == [*layout]
    if progress is None and not is_same:
        change.progress = snapshot.progress.carried_to(layout, sources, change.kept, rows, resumes)
    return change


def keeps_state(before: Parameter, after: Parameter) -> bool:
    """Whether the slots and the scalars mean the same under both parameters' rules."""
    then, now = before.settings, after.settings
    return then.frozen == now.frozen and (
        now.frozen
        or now.updater is then.updater
        or shares_state(now.updater, then.updater, after.shape)
    )


def same_names(names: Collection[str]) -> dict[str, str]:
    return dict(zip(names, names, strict=True))


def _convert(there: Part, here: Part, rows: Array | None, axes: Sequence[int]) -> None:
    """Copy an array into another dtype, encoding or memory order, or with its `rows` rearranged."""
    if type(there.flat) is Range:
        there = there._replace(flat=there.flat.read())
    then, now, piece = there.slot.geometry, here.slot.geometry, here.piece
    if then == now and rows is None:
        here.assign(there.values()[piece.start - there.piece.start :][: len(piece)])
    elif here.is_whole and not here.slot.is_coded:
        _copy(then.view(there.values()), now.view(here.flat), rows, axes)
    else:
        whole = np.zeros(now.size, FLOAT32 if here.slot.is_coded else here.flat.dtype)
        whole[piece.start : piece.stop] = here.values()
        _copy(then.view(np.asarray(there.values())), now.view(whole), rows, axes)
        here.assign(whole[piece.start : piece.stop])


def _copy(source: Array, target: Array, rows: Array | None, axes: Sequence[int]) -> None:
    """Copy `source` to `target`, rearranged by the index map `rows` along these `axes`."""
    if rows is None or not axes:
        target[...] = source
        return
    carried, first = np.flatnonzero(rows >= 0), range(len(axes))
    source, target = (np.moveaxis(x, axes, first) for x in (source, target))
    others = [carried] * (len(axes) - 1)
    # In blocks, since a mapped table may be larger than memory.
    for some in np.array_split(carried, 1 + target.size // 2**20):
        target[np.ix_(some, *others)] = source[np.ix_(*(rows[x] for x in (some, *others)))]
