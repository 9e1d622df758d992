"""Carries a run's state over to a changed model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from updaters.arrays import Array, as_indices, flat_view, is_mapped, share_storage
from updaters.config.slots import row_axes
from updaters.config.training import TrainingConfig
from updaters.drops import Drop, Drops
from updaters.errors import LayoutError, brief, bullets, listed, suggest
from updaters.state.inputs import Nested, dotted
from updaters.state.layout import ConfigLike, Layout
from updaters.state.parameter import Parameter
from updaters.training.create import from_values, laid_out
from updaters.training.run import Run
from updaters.training.team import Team
from updaters.training.transfer import keeps_state, transfer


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
    team: Team,
    params: Nested,
    rename: Mapping[str, str] | None,
    rows: Mapping[str, Any] | None,
    config: ConfigLike | None,
    buffers: Mapping[str, Array | None] | None,
    drop: Drop,
) -> tuple[Run, RebuildReport]:
    """A new run for this `team`. Everything is checked before the caller's buffers are written."""
    old.pull()
    wanted = old.layout.config if config is None else config
    layout, arrays = team.together(lambda: laid_out(wanted, params, old.layout))
    check_drops(old, layout.config, Drops(drop))
    given = team.together(lambda: _checked_buffers(old, buffers))
    return carried(old, layout, rename, rows, lambda: from_values(layout, arrays, team, given))


def check_drops(old: Run, config: TrainingConfig, drops: Drops) -> None:
    """Refuse to lose an average or a plateau's cuts. A rule's lost state is in the report instead."""
    plateau = old.progress.hyperparameters.plateau
    if old.layout.config.ema is not None and config.ema is None:
        drops.add("ema", 'the moving average, since the new config has no "ema"')
    if plateau is not None and plateau.learning_rate != 1 and config.plateau is None:
        drops.add("plateau", f"its cuts to {plateau.learning_rate:.3g} of the rate")
    drops.check("rebuilding")


def carried(
    old: Run,
    layout: Layout,
    rename: Mapping[str, str] | None,
    rows: Mapping[str, Any] | None,
    make: Callable[[], Run],
    is_same_model: bool = False,
) -> tuple[Run, RebuildReport]:
    """`make` gives the fresh run of `layout`, once it is known that the state can go over.

    Accumulated gradients can go only to the same model.
    """
    old.check_training("rebuild")
    if (calls := old.progress.accumulation.calls) and not is_same_model:
        raise LayoutError(
            f"cannot rebuild with {calls} of {old.layout.config.accumulate} gradients "
            "accumulated. Call flush() first."
        )
    sources, maps = old.team.together(
        lambda: _matched(old.layout, layout, rename or {}, rows or {})
    )
    new = make()

    def carry_over() -> list[str]:
        old.starter.follow()
        snapshot = old.snapshot(gather=old.team.size > 1)
        new.commit(change := transfer(snapshot, new.memory, sources, maps, resumes=False))
        new.inherit(old, sources)
        return change.kept

    kept = dict.fromkeys(old.reading(carry_over, "rebuild"))
    survivors = {x for name, x in sources.items() if name in kept or old.layout[x].frozen}
    return new, RebuildReport(
        kept=tuple(kept),
        new=tuple(x for x in layout if x not in kept and not (x in sources and layout[x].frozen)),
        dropped=tuple(name for name in old.layout if name not in survivors),
        new_rows={name: int((index_map < 0).sum()) for name, index_map in maps.items()},
    )


def _checked_buffers(old: Run, buffers: Mapping[str, Array | None] | None) -> dict[str, Array]:
    blocks = old.memory.blocks | {
        "grads": [x for kind, x in old.memory.given.items() if kind == "grads"]
    }
    blocks["params"] = blocks["params"] or [*old.memory.held.values()]
    kinds, given = ("params", "grads", "state"), buffers or {}
    if not isinstance(given, Mapping) or given.keys() - kinds:
        raise LayoutError(
            f"buffers: expected arrays by the names {listed(kinds)}, got {brief(buffers)}."
        )
    arrays = {name: flat for name, flat in given.items() if flat is not None}
    for name, flat in arrays.items():
        new = flat_view(flat, f"the {name} buffer")
        if any(share_storage(new, x) for x in blocks["params"] + blocks["state"]):
            raise LayoutError(
                f"the {name} buffer shares memory or a file with the old run's, which is still "
                "needed while the new one is filled. Give it other memory."
            )
    if left := [x for x in kinds if x not in given and any(map(is_mapped, blocks[x]))]:
        raise LayoutError(
            f"cannot rebuild: {listed(left)} lie in a memory map or in shared memory, which the new "
            "optimizer would leave behind. Pass new ones in buffers=, sized by the new model's "
            f"Layout. To go on in RAM, pass buffers={dict.fromkeys(left)}."
        )
    return arrays


def _matched(
    old: Layout, new: Layout, rename: Mapping[str, str], rows: Mapping[str, Any]
) -> tuple[dict[str, str], dict[str, Array]]:
    """Each new parameter's old name, and the index maps."""
    if not (isinstance(rename, Mapping) and isinstance(rows, Mapping)):
        raise LayoutError("rename and rows are mappings by name, such as {'old.w': 'new.w'}.")
    rows = {new.aliases.get(name, name): x for name, x in dotted(rows).items()}
    rename = {old.aliases.get(x, x): new.aliases.get(y, y) for x, y in rename.items()}
    sources, faults = _sources(old, new, rename)
    maps = {}
    for name, index_map in rows.items():
        if name not in sources:
            faults.append(f"rows: {name!r} is not in both models. {_hint(name, sources, faults)}")
        elif fault := _map_fault(as_indices(index_map), old[sources[name]], new[name]):
            faults.append(f"rows[{name!r}]: {fault}")
        else:
            maps[name] = np.asarray(index_map, np.int64)
    faults += [
        f"{name!r} had the shape {old[source].shape} and now has {new[name].shape}. "
        "Say in rows= where each row comes from, or give it a new name to start afresh."
        for name, source in sources.items()
        if name not in rows and old[source].shape != new[name].shape
    ]
    if faults:
        raise LayoutError(f"cannot rebuild:{bullets(faults)}")
    return sources, maps


def _sources(
    old: Layout, new: Layout, rename: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The old name of each new parameter that has one. `rename` takes layers as well."""
    renamed, layers = {}, set(old.layers)
    faults: list[str] = []
    for name, parameter in old.items():
        if name in rename:
            renamed[name] = rename[name]
        elif parameter.layer in rename:
            renamed[name] = rename[parameter.layer] + name.removeprefix(parameter.layer)
    for name in rename:
        if name not in old.parameters and name not in layers:
            faults.append(f"rename: the old model has no {name!r}. {_hint(name, old, faults)}")
    sources = {name: name for name in old if name not in renamed}
    taken: dict[str, str] = {}
    for name, target in renamed.items():
        if target not in new.parameters:
            faults.append(f"rename: the new model has no {target!r}. {_hint(target, new, faults)}")
        elif taken.setdefault(target, name) != name:
            faults.append(f"rename: {listed([taken[target], name])} both become {target!r}.")
    sources |= taken
    return {name: sources[name] for name in new if name in sources}, faults


def _hint(name: str, names: Iterable[str], faults: list[str]) -> str:
    return suggest(name, names) if len(faults) < 5 else ""  # each costs a pass over all the names


def _map_fault(index_map: Array, before: Parameter, parameter: Parameter) -> str | None:
    if not before.shape or not parameter.shape or before.shape[1:] != parameter.shape[1:]:
        return f"only the first axis can change, but the shape {before.shape} became {parameter.shape}."
    if index_map.shape != parameter.shape[:1] or (
        index_map.size and index_map.dtype.kind not in "iu"
    ):
        return (
            f"expected {parameter.shape[0]} integers, one for each new row, "
            f"got {index_map.dtype} of shape {index_map.shape}."
        )
    outside = index_map[(index_map < -1) | (index_map >= before.shape[0])]
    if outside.size:
        return f"expected -1 or an old row from 0 to {before.shape[0] - 1}, got {outside[0]}."
    for slot in (
        before.slots.keys() & parameter.slots.keys() if keeps_state(before, parameter) else ()
    ):
        then, now = (x.slot_specs[slot].geometry.shape for x in (before, parameter))
        axes = row_axes(before.updater, before.shape, slot)
        if list(now) != [parameter.shape[0] if axis in axes else n for axis, n in enumerate(then)]:
            return (
                f"the slot {slot!r} of {parameter.name!r} had the shape {then} and now has {now}, which "
                "rows cannot explain. Give the parameter a new name to start afresh."
            )
    return None
