"""A new run, from initial values or over the caller's buffers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import FLOATS, Array, DType, check_writable, is_float
from updaters.config.fields import to_whole_number
from updaters.drops import Drop, Drops
from updaters.errors import LayoutError, brief, listed
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog
from updaters.state.clocks import History
from updaters.state.layout import Layout
from updaters.state.resuming import counts_by_name, scalars_by_name
from updaters.state.usage import check_possible
from updaters.state.values import InitialValues
from updaters.training.run import Run
from updaters.training.team import Team


class Resumed(NamedTuple):
    """What the caller says of the run that the buffers hold."""

    iteration: Any
    scalars: Any
    step_counts: Any
    drop: Drop


def from_values(values: InitialValues, team: Team, given: Mapping[str, Array] | None = None) -> Run:
    catalog, arrays = values
    team.check_agreement(catalog, values.dtypes)
    run = Run(Buffers(catalog, values.dtypes, given, team.pieces(catalog)), team)
    # A value that lies in the new buffers, but not in its own place, could be overwritten first.
    arrays = {
        name: x.copy() if given and _is_in_the_way(x, run, name) else x
        for name, x in arrays.items()
    }
    for name, array in arrays.items():
        run.params[name] = array
    team.start_alike(run.params)
    run.buffers.initialize()
    return run


def _is_in_the_way(array: Array, run: Run, name: str) -> bool:
    in_place = array.__array_interface__ == run.params[name].__array_interface__
    return not in_place and np.may_share_memory(array, run.params.flat)


def on_buffers(
    layout: Layout, given: dict[str, Array | None], initialize: bool, resumed: Resumed, team: Team
) -> Run:
    run = team.together(lambda: _checked_run(layout, given, initialize, resumed, team))
    team.check_agreement(run.catalog, run.buffers.dtypes)
    team.start_alike(run.params)
    run.buffers.initialize(slots=initialize)
    return run


def _checked_run(
    layout: Layout, given: dict[str, Array | None], initialize: bool, resumed: Resumed, team: Team
) -> Run:
    if not isinstance(layout, Layout):
        raise LayoutError(f"expected an updaters.Layout, got {brief(layout)}.")
    catalog, dtype = Catalog.like(layout), check_writable(given["params"], "params").dtype
    if not is_float(dtype):
        raise LayoutError(f"params: expected one of the dtypes {listed(FLOATS)}, got {dtype}.")
    dtypes = dict.fromkeys(catalog, dtype)
    arrays = {name: x for name, x in given.items() if x is not None}
    if not initialize and "state" not in arrays and catalog.state_size:
        raise LayoutError("initialize=False keeps the state, but none was given. Pass state=.")
    if team.size > 1 and getattr(arrays.get("state"), "size", None) == catalog.state_size > 0:
        _check_is_share(catalog, dtypes, team)
    run = Run(Buffers(catalog, dtypes, arrays, team.pieces(catalog)), team)
    run.layout = layout
    run.claim_state(initialize)
    run.take_over(to_whole_number(resumed.iteration, "iteration", least=0))
    if not initialize:
        _resume(run, resumed)
    elif resumed.scalars is not None or resumed.step_counts is not None:
        raise LayoutError(
            "scalars= and step_counts= describe state that is kept, which initialize=True would "
            "erase. Pass initialize=False."
        )
    return run


def _resume(run: Run, resumed: Resumed) -> None:
    catalog = run.catalog
    for name, entry in catalog.items():
        check_possible(entry.updater, repr(name), entry.slots, run.buffers.parts[name].slots)
    drops = Drops(resumed.drop)
    for part in ("ema", "plateau") if run.iteration[0] else ():
        if getattr(catalog.config, part) is not None:
            drops.add(part, "only a checkpoint holds it, so it would start again")
    drops.check("resuming from buffers")
    counts = counts_by_name(catalog, resumed.step_counts, run.iteration.item())
    scalars = scalars_by_name(
        catalog.values(), resumed.scalars, within_layer=False, required=any(counts.values())
    )
    run.set_histories(
        {
            name: History([counts[name]], {key: [x] for key, x in scalars[name].items()})
            for name, entry in catalog.items()
            if not entry.frozen
        }
    )
    if resumed.step_counts is None and (names := run.used_without_count()):
        raise LayoutError(
            f"the state of {listed(names)} is used, but comes with a step count of 0, so bias "
            "correction or a schedule would start again. Say how many steps it has seen: pass "
            "iteration=, or step_counts=. A worker that joins others may pass step_counts=0."
        )


def _check_is_share(catalog: Catalog, dtypes: Mapping[str, DType], team: Team) -> None:
    """A rank's slots do not lie together in the whole state, so it cannot step them there."""
    share = sum(
        x.size for x in Buffers(catalog, dtypes, None, team.pieces(catalog)).of_kind("state")
    )
    if share != catalog.state_size:
        raise LayoutError(
            f"the state buffer has the whole layout's size, but rank {team.rank} steps only its "
            f"share. Give it {share} values. To go on from a whole state, save it with "
            "Optimizer.from_buffers, and restore that file here."
        )
