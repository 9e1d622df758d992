"""Carries a run's state over to a changed model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import Array, Shape, as_indices, flat_view, is_mapped, share_storage
from updaters.config.settings import matching
from updaters.config.slots import row_axes
from updaters.config.structure import Structure
from updaters.config.training import TrainingConfig
from updaters.drops import Drop, Drops
from updaters.errors import LayoutError, brief, bullets, listed, suggest
from updaters.state.inputs import Nested, dotted, inputs_of
from updaters.state.layout import ConfigLike, Layout
from updaters.state.parameter import Parameter, Spec
from updaters.state.patterns import check_patterns
from updaters.state.roles import by_names
from updaters.training import transposing
from updaters.training.attachment import buffers_of, rename_buffers
from updaters.training.create import from_values
from updaters.training.renaming import Renaming
from updaters.training.run import Run
from updaters.training.team import Team
from updaters.training.transfer import keeps_state, transfer
from updaters.training.transposing import Transposition, transposed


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


class Correspondence(NamedTuple):
    """The arguments of `Optimizer.rebuild` that say how the two models correspond."""

    rename: Mapping[str, Any] | None = None
    rows: Mapping[str, Any] | None = None
    transpose: Mapping[str, Any] | None = None
    roles: Mapping[str, Any] | None = None
    keep_weights: bool = False


class Matching(NamedTuple):
    """For each parameter of the new model: its old name, and how its rows or axes have moved."""

    sources: Mapping[str, str]
    rows: Mapping[str, Array] = {}
    transpositions: Mapping[str, Transposition] = {}
    renaming: Renaming | None = None


def rebuilt(
    old: Run,
    team: Team,
    params: Nested,
    options: Correspondence,
    config: ConfigLike | None,
    buffers: Mapping[str, Array | None] | None,
    drop: Drop,
) -> tuple[Run, RebuildReport]:
    """A new run for this `team`. Everything is checked before the caller's buffers are written."""

    def planned() -> tuple[Layout, dict[str, Array], Matching]:
        arrays, specs, tied = inputs_of(params, old.layout.parameters)
        found = by_names(tuple((x.name, x.shape) for x in specs))
        new = {x.name: replace(x, structure=found[x.name]) for x in specs}
        matching = matched(old, new, tied, options, {} if options.keep_weights else arrays)
        # What is known of a parameter stays known, whatever it is called now.
        roles: dict[str, Any] = {}
        for name, source in matching.sources.items():
            structure, how = old.layout[source].structure, matching.transpositions.get(name)
            axes = structure.axes if how is None else how.axes(structure.axes) or found[name].axes
            roles[name] = structure._replace(axes=axes)
        wanted = TrainingConfig.parse(old.layout.config if config is None else config)
        if wanted.reads_roles:  # an earlier release's run has none
            roles = {name: x for name, x in roles.items() if x.role}
        layout = Layout.of(wanted, specs, tied, roles={**roles, **(options.roles or {})})
        check_patterns(layout, old.layout)
        if options.keep_weights:
            arrays |= _old_weights(old, arrays, matching)
        return layout, arrays, matching

    old.pull()
    layout, arrays, matching = team.together(planned)
    check_drops(old, layout.config, Drops(drop))
    given = team.together(lambda: _checked_buffers(old, buffers))
    return carried(old, layout, matching, lambda: from_values(layout, arrays, team, given))


def _old_weights(old: Run, given: Mapping[str, Array], matching: Matching) -> dict[str, Array]:
    """The old run's weights, in the new model's names and shapes. Fresh rows keep the `given` values."""
    weights = {}
    for name, source in matching.sources.items():
        array, how = np.asarray(old.params[source]), matching.transpositions.get(name)
        weights[name] = array if how is None else how(array)
        if (rows := matching.rows.get(name)) is not None:
            whole = given[name].copy()
            whole[rows >= 0] = weights[name][rows[rows >= 0]]
            weights[name] = whole
    return weights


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
    matching: Matching,
    make: Callable[[], Run],
    is_same_model: bool = False,
) -> tuple[Run, RebuildReport]:
    """Carry the old run's state into a new run, which `make` creates once the checks have passed.

    Accumulated gradients can go only to the same model.
    """
    old.check_training("rebuild")
    if (calls := old.progress.accumulation.calls) and not is_same_model:
        raise LayoutError(
            f"cannot rebuild with {calls} of {old.layout.config.accumulate} gradients "
            "accumulated. Call flush() first."
        )
    sources, maps, transpositions, renaming = matching
    old.team.together(lambda: _check_slots(old, layout, matching))
    new = make()

    def carry_over() -> list[str]:
        old.starter.follow()
        snapshot = transposed(old.snapshot(gather=old.team.size > 1), transpositions)
        new.commit(change := transfer(snapshot, new.memory, sources, maps, resumes=False))
        new.inherit(old, sources)
        if renaming is not None:
            rename_buffers(new, lambda name: renaming.candidates(name)[0])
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


def matched(
    old: Run,
    new: Mapping[str, Spec],
    aliases: Mapping[str, str],
    options: Correspondence,
    values: Mapping[str, Array],
) -> Matching:
    """Match the new model's parameters to the old run's, or raise with all that does not fit.

    `values` are the new weights, if they may be used to tell a transposition.
    """
    rows, transpose = ({} if x is None else x for x in (options.rows, options.transpose))
    if not (isinstance(rows, Mapping) and isinstance(transpose, Mapping)):
        raise LayoutError(
            "rename, rows and transpose are mappings by name, such as {'old.w': 'new.w'}."
        )
    renaming = Renaming(options.rename, old.layout)
    sources = renaming.sources(new, aliases, buffers_of(old))
    rows = {aliases.get(name, name): x for name, x in dotted(rows).items()}
    faults = [
        f"rows: {x!r} is not in both models. {suggest(x, sources)}"
        for x in rows
        if x not in sources
    ][:5]
    orders: dict[str, Any] = {}
    for key, order in transpose.items():
        names = (
            {key}
            if key in sources
            else matching([str(key)], sources) or {x for x in sources if sources[x] == key}
        )
        faults += [f"transpose: {brief(key)} is not in both models."] * (not names)
        orders |= dict.fromkeys(names, order)
    maps, transpositions = {}, {}
    for name, source in sources.items():
        before, after = old.layout[source], new[name]
        try:
            if name in rows and name in orders:
                raise LayoutError("rows= cannot go with it. Rebuild twice.")
            if name in rows:
                maps[name] = _index_map(as_indices(rows[name]), before.shape, after.shape)
                continue
            how = (
                transposing.stated(orders[name], before.shape, after.shape)
                if name in orders
                else _transposition(old, before, after, values.get(name))
            )
        except LayoutError as error:
            faults.append(f"{'transpose' if name in orders else 'rows'}[{name!r}]: {error}")
            continue
        if how is not None and how.order != tuple(range(len(after.shape))):
            transpositions[name] = how
        elif before.shape != after.shape:
            faults.append(
                f"{name!r} had the shape {before.shape} and now has {after.shape}. Say in rows= where "
                "each row comes from, or in transpose= each axis, or give it a new name to start afresh."
            )
    if faults:
        raise LayoutError(f"cannot rebuild:{bullets(faults)}")
    return Matching(sources, maps, transpositions, renaming)


def _transposition(
    old: Run, before: Parameter, after: Spec, values: Array | None
) -> Transposition | None:
    """Guess how a parameter was transposed, from what its axes mean and from its `values`."""
    then, now, guess = before.structure, after.structure or Structure(), None
    if (before.short_name, before.shape) != (after.short_name, after.shape):
        if then.role is None:
            then = by_names(tuple((name, x.shape) for name, x in old.layout.items()))[before.name]
        has_changed = (then.axes, before.name) != (now.axes, after.name)
        if has_changed and "other" not in (then.role, now.role):
            guess = transposing.by_axes(before.shape, then.axes, after.shape, now.axes)
    if guess is not None and guess.order == tuple(range(len(after.shape))):
        guess = None
    could_be_either = after.shape == (before.shape if guess else before.shape[::-1])
    if (
        values is None
        or not could_be_either
        or len(after.shape) < 2
        or not old.memory.held_part(before.name).is_whole
    ):
        return guess
    return transposing.by_values(old.params[before.name], values, guess)


def _index_map(rows: Array, old: Shape, new: Shape) -> Array:
    if not old or not new or old[1:] != new[1:]:
        raise LayoutError(f"only the first axis can change, but the shape {old} became {new}.")
    if rows.shape != new[:1] or (rows.size and rows.dtype.kind not in "iu"):
        raise LayoutError(
            f"expected {new[0]} integers, one for each new row, got {rows.dtype} of shape {rows.shape}."
        )
    if (outside := rows[(rows < -1) | (rows >= old[0])]).size:
        raise LayoutError(f"expected -1 or an old row from 0 to {old[0] - 1}, got {outside[0]}.")
    return rows.astype(np.int64)


def _check_slots(old: Run, layout: Layout, matching: Matching) -> None:
    """Raise for each slot whose new shape the index map or the transposition does not explain."""
    faults = []
    for name, source in matching.sources.items():
        before, after = old.layout[source], layout[name]
        if (how := matching.transpositions.get(name)) is not None:
            try:
                transposing.arrays_from(before, after, how)
                if source in old.progress.row_clocks and (how.order or (1,))[0]:
                    raise LayoutError(
                        "its added rows have step counts of their own, so they must stay rows."
                    )
            except LayoutError as error:
                faults.append(f"{name!r}: {error}")
            continue
        for slot in before.slots.keys() & after.slots.keys() if keeps_state(before, after) else ():
            then, now = (x.arrays[f"state/{slot}"].geometry.shape for x in (before, after))
            axes = row_axes(before.updater, before.shape, slot) if name in matching.rows else []
            if list(now) != [after.shape[0] if axis in axes else n for axis, n in enumerate(then)]:
                faults.append(
                    f"{f'rows[{name!r}]: ' * (name in matching.rows)}the slot {slot!r} of {name!r} had the "
                    f"shape {then} and now has {now}, which rows cannot explain. Give the parameter a "
                    "new name to start afresh."
                )
                break
    if faults:
        raise LayoutError(f"cannot rebuild:{bullets(faults)}")
