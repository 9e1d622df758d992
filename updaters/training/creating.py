"""A new run, from initial values or over the caller's buffers."""

from updaters.arrays import Array, check_writable
from updaters.config.fields import to_whole_number
from updaters.errors import LayoutError, brief, warn
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog
from updaters.state.layout import Layout
from updaters.state.values import InitialValues
from updaters.training.run import Run
from updaters.training.team import Team


def from_values(values: InitialValues, team: Team) -> Run:
    catalog, dtype, arrays = values
    team.check_agreement(catalog, dtype)
    run = Run(Buffers(catalog, dtype, owned=team.owned(catalog)), team)
    for name, array in arrays.items():
        run.params[name] = array
    team.start_alike(run.params.flat)
    run.buffers.initialize()
    return run


def from_buffers(
    layout: Layout,
    given: dict[str, Array | None],
    initialize: bool,
    iteration: int,
    team: Team,
) -> Run:
    run = team.together(lambda: _checked_run(layout, given, initialize, iteration, team))
    team.check_agreement(run.catalog, run.buffers.dtype)
    team.start_alike(run.params.flat)
    run.buffers.initialize(slots=initialize)
    return run


def _checked_run(
    layout: Layout, given: dict[str, Array | None], initialize: bool, iteration: int, team: Team
) -> Run:
    if not isinstance(layout, Layout):
        raise LayoutError(f"expected an updaters.Layout, got {brief(layout)}.")
    catalog, dtype = Catalog.like(layout), check_writable(given["params"], "params").dtype
    arrays = {name: x for name, x in given.items() if x is not None}
    if not initialize and "state" not in arrays and catalog.state_size:
        raise LayoutError("initialize=False keeps the state, but none was given. Pass state=.")
    if team.size > 1 and getattr(arrays.get("state"), "size", None) == catalog.state_size > 0:
        buffers = _share_of(Buffers(catalog, dtype, arrays), team)
    else:
        buffers = Buffers(catalog, dtype, arrays, team.owned(catalog))
    run = Run(buffers, team)
    run.layout = layout
    run.iteration[0] = to_whole_number(iteration, "iteration", least=0)
    if not initialize:
        if iteration and run.clocks.scalars.size:
            raise LayoutError(
                "a rule here keeps scalars outside the flat state. Resume it with restore."
            )
        run.clocks.counts[:] = [0 if x.frozen else run.iteration[0] for x in catalog.values()]
    return run


def _share_of(whole: Buffers, team: Team) -> Buffers:
    """A rank's slots do not lie together in the whole state, so it needs a copy of them."""
    kept = {name: whole.flat[name] for name in whole.given - {"state"}}
    share = Buffers(whole.catalog, whole.dtype, kept, team.owned(whole.catalog))
    for name, part in share.parts.items():
        for slot, flat in part.slots.items():
            flat[:] = whole.parts[name].slots[slot][part.piece.start :][: flat.size]
    warn(
        f"the state buffer has the whole layout's size, so rank {team.rank} copied its share out, "
        f"and the buffer will not change. To step in place, give it {share.flat['state'].size} values."
    )
    return share
