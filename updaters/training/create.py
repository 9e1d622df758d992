"""Makes a new run, from initial values or over the caller's buffers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import FLOATS, Array, check_writable, is_float
from updaters.config.fields import to_whole_number
from updaters.drops import Drop, Drops
from updaters.errors import LayoutError, brief, listed
from updaters.state.inputs import Nested, dotted, inputs_of
from updaters.state.layout import ConfigLike, Layout
from updaters.state.memory import Memory
from updaters.state.parameter import KINDS
from updaters.state.patterns import check_patterns
from updaters.state.resume import check_possible, counts_by_name, scalars_by_name
from updaters.training.run import Run
from updaters.training.team import Team


class Resumed(NamedTuple):
    """The arguments of `Optimizer.from_buffers` that say how far the run in the buffers has come."""

    iteration: Any
    scalars: Any
    step_counts: Any
    drop: Drop


def laid_out(
    config: ConfigLike, params: Nested, roles: Mapping[str, Any] | None
) -> tuple[Layout, dict[str, Array]]:
    """The layout of a user's arrays, and the arrays by name."""
    arrays, specs, tied = inputs_of(params, {})
    check_patterns(layout := Layout.of(config, specs, tied, roles=roles))
    return layout, arrays


def weights_for(layout: Layout, params: Nested) -> dict[str, Array]:
    """A user's values for all the parameters, as copies: they may be views of the run's own."""
    given = {layout[name].name: x for name, x in dotted(params, known=layout).items()}
    if missing := [name for name in layout if name not in given]:
        raise LayoutError(
            f"reset: expected values for every parameter, but {listed(missing)} have none."
        )
    arrays, specs, _ = inputs_of(
        {name: np.array(x) for name, x in given.items()}, layout.parameters
    )
    for spec in specs:
        if spec.shape != (shape := layout[spec.name].shape):
            raise LayoutError(
                f"reset: {spec.name!r} has the shape {shape}, got {spec.shape}. Use rebuild."
            )
    return arrays


def from_values(
    layout: Layout,
    arrays: Mapping[str, Array],
    team: Team,
    given: Mapping[str, Array] | None = None,
) -> Run:
    """A new run whose weights are copies of `arrays`, in the `given` buffers if there are any."""
    team.check_agreement(layout)
    run = Run(Memory(layout, team.pieces(layout), given=given), team)
    # A value that lies in the buffers, but not in its own place, could be overwritten first.
    if given:
        arrays = {
            name: x.copy() if _is_in_the_way(x, run, name) else x for name, x in arrays.items()
        }
    for name, array in arrays.items():
        layout.parameters[name].geometry.view(run.memory.held[name])[...] = array
    team.start_alike(run.params)
    if given:
        run.memory.restart(KINDS)
    else:
        run.memory.allocate()
    return run


def _is_in_the_way(array: Array, run: Run, name: str) -> bool:
    in_place = array.__array_interface__ == run.params[name].__array_interface__
    return not in_place and np.may_share_memory(array, run.params.flat)


def on_buffers(
    layout: Layout, given: dict[str, Array | None], initialize: bool, resumed: Resumed, team: Team
) -> Run:
    """A run over the caller's flat arrays, which already hold the weights."""
    run = team.together(lambda: _checked_run(layout, given, initialize, resumed, team))
    team.check_agreement(run.layout)
    team.start_alike(run.params)
    run.memory.restart(["master", "average", *["state"] * initialize])
    return run


def _checked_run(
    layout: Layout, given: dict[str, Array | None], initialize: bool, resumed: Resumed, team: Team
) -> Run:
    if not isinstance(layout, Layout):
        raise LayoutError(f"expected an updaters.Layout, got {brief(layout)}.")
    dtype = check_writable(given["params"], "params").dtype
    if not is_float(dtype):
        raise LayoutError(f"params: expected one of the dtypes {listed(FLOATS)}, got {dtype}.")
    if layout.dtype is None or layout.dtype != dtype:
        specs = [replace(x, dtype=dtype) for x in layout.values()]
        layout = Layout.of(layout.config, specs, layout.tied, layout.aliases)
    arrays = {name: x for name, x in given.items() if x is not None}
    if not initialize and "state" not in arrays and layout.state_size:
        raise LayoutError("initialize=False keeps the state, but none was given. Pass state=.")
    if team.size > 1 and getattr(arrays.get("state"), "size", None) == layout.state_size > 0:
        _check_is_share(layout, team)
    run = Run(Memory(layout, team.pieces(layout), given=arrays), team)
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
    layout, iteration = run.layout, run.progress.iteration.item()
    for name, parameter in layout.items():
        check_possible(parameter.updater, repr(name), run.memory.slots(name))
    drops = Drops(resumed.drop)
    for part in ("ema", "plateau") if iteration else ():
        if getattr(layout.config, part) is not None:
            drops.add(part, "only a checkpoint holds it, so it would start again")
    drops.check("resuming from buffers")
    counts = counts_by_name(layout, resumed.step_counts, iteration)
    scalars = scalars_by_name(
        layout.values(), resumed.scalars, within_layer=False, required=any(counts.values())
    )
    for name, parameter in layout.items():
        if not parameter.frozen:
            run.progress.set_clock(name, {"step": counts[name], **scalars[name]})
    if resumed.step_counts is None and (names := run.used_without_count()):
        raise LayoutError(
            f"the state of {listed(names)} is used, but comes with a step count of 0, so bias "
            "correction or a schedule would start again. Say how many steps it has seen: pass "
            "iteration=, or step_counts=. A worker that joins others may pass step_counts=0."
        )


def _check_is_share(layout: Layout, team: Team) -> None:
    """Refuse a buffer for the whole state on one rank, whose share of it would not be contiguous."""
    memory = Memory(layout, team.pieces(layout))
    nbytes = sum(x.flat.nbytes for name in layout for x in memory.slots(name).values())
    share = nbytes // layout.state_dtype.itemsize
    if share != layout.state_size:
        raise LayoutError(
            f"the state buffer has the whole layout's size, but rank {team.rank} steps only its "
            f"share. Give it {share} values. To go on from a whole state, save it with "
            "Optimizer.from_buffers, and restore that file here."
        )
