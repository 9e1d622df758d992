"""Moves a live run onto new buffers, when parameters wake, join, or change their dtype or order."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from updaters.arrays import Array, DType, Geometry
from updaters.process import uninterrupted
from updaters.state import coding
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog
from updaters.state.shelves import kind_of
from updaters.training.window import Window

if TYPE_CHECKING:
    from updaters.training.run import Run


def wake(run: "Run", names: Collection[str]) -> None:
    """Give dormant parameters their state."""
    catalog = Catalog.like(run.catalog, dormant=run.catalog.dormant - set(names))
    rearrange(run, catalog, run.buffers.dtypes, run.buffers.borrowed)


def relaid(
    run: "Run",
    catalog: Catalog,
    dtypes: Mapping[str, DType],
    borrowed: Mapping[str, Array] | None,
    reused: Collection[str] = (),
) -> Buffers:
    """Buffers around the same weights and gradients, which are fresh but for those `reused`."""
    old = run.buffers
    kept = {
        x: flat for x, flat in old.flat.items() if x in reused or kind_of(x) in ("params", "grads")
    }
    buffers = Buffers(catalog, dtypes, kept, run.team.pieces(catalog), borrowed)
    buffers.given = old.given & kept.keys()
    if borrowed and all(
        x in old.parts and old.parts[x].held is flat for x, flat in borrowed.items()
    ):
        buffers.gathered = old.gathered
    return buffers


def rearrange(
    run: "Run", catalog: Catalog, dtypes: Mapping[str, DType], borrowed: Mapping[str, Array] | None
) -> None:
    """A parameter keeps what it has by name, unless its shape or its piece has changed."""
    old, new = run.buffers, relaid(run, catalog, dtypes, borrowed)
    new.initialize()
    kept = [
        name
        for name in catalog
        if name in old.parts
        and (old.catalog[name].shape, old.parts[name].piece)
        == (catalog[name].shape, new.parts[name].piece)
    ]
    window = Window.empty(len(catalog))
    window.calls, window.gradients, window.examples = run.window.totals()
    for name in kept:
        before, entry = old.catalog[name], catalog[name]
        source, target = old.parts[name], new.parts[name]
        for kind in source.per_weight.keys() & target.per_weight.keys():
            _copy(source.per_weight[kind], target.per_weight[kind], before.geometry, entry.geometry)
        for slot in source.slots.keys() & target.slots.keys():
            there, here = before.slots[slot], entry.slots[slot]
            if (there.geometry, there.encoding) == (here.geometry, here.encoding):
                target.slots[slot][:] = source.slots[slot]
            else:
                values = here.geometry.flatten(there.geometry.view(old.values_of(name, slot)))
                coding.assign(here, target.slots[slot], values)
        window.dense[entry.number] = run.window.dense[before.number]
        if before.number in run.window.rows:
            window.rows[entry.number] = run.window.rows[before.number]
    with run.turns.lock, uninterrupted():
        run.tuning = run.tuning.carried_to(catalog, {name: name for name in kept})
        run.set_buffers(new, {name: run.clocks.history(name) for name in kept})
        run.window = window
        if (swapped := run.training_weights) is not None:
            run.training_weights = {name: new.parts[name].held.copy() for name in swapped}
            for name in swapped.keys() & kept:
                shapes = (x[name].geometry for x in (old.catalog, catalog))
                _copy(swapped[name], run.training_weights[name], *shapes)


def _copy(source: Array, target: Array, there: Geometry, here: Geometry) -> None:
    if there.axes == here.axes:
        target[:] = source
    else:
        here.view(target)[...] = there.view(source)
