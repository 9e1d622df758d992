"""A parameter's or a layer's `GradientUpdater`, over a run's own state."""

from updaters.arrays import home_of
from updaters.errors import LayoutError
from updaters.standalone.layer import LayerUpdater
from updaters.standalone.updater import GradientUpdater, counting_in
from updaters.state.catalog import Catalog, Entry, UnknownNameError
from updaters.state.views import layer_slices
from updaters.training import rearranging
from updaters.training.run import Run


def updater_of(run: Run, name: str) -> GradientUpdater:
    run.sync()
    if dormant := [entry.name for entry in _entries(run.catalog, name) if entry.dormant]:
        rearranging.wake(run, dormant)
    catalog, clocks, parts = run.catalog, run.clocks, run.buffers.parts
    entries = _entries(catalog, name)
    if any(len(parts[entry.name].piece) < entry.geometry.size for entry in entries):
        raise LayoutError(f"{name!r} has no updater: some of its state is on another rank.")
    if home := next(filter(None, (home_of(parts[x.name].held) for x in entries)), None):
        raise LayoutError(f"{name!r} is on {home}, and an updater steps numpy arrays. Use step.")
    first = clocks.ranges[entries[0].name].start
    rows, entry = slice(first, first + len(entries)), entries[0]
    run.starter.follow()
    if name in catalog:
        if entry.frozen:
            raise LayoutError(f"{name!r} has no updater: it is frozen.")
        if any(slot.is_coded for slot in entry.slots.values()):
            raise LayoutError(f"{name!r} has 8-bit state, which only its layer's updater can step.")
        slots = parts[entry.name].slots
        updater = GradientUpdater(entry.updater, slots, clocks.scalars[rows], entry.geometry)
    elif any(clocks.row_clocks[entry.name] is not None for entry in entries):
        raise LayoutError(
            f"the layer {name!r} has added rows with step counts of their own, and an updater has "
            "only the iteration. Use opt.step."
        )
    else:
        updater = LayerUpdater(
            catalog, name, run.state.flat[layer_slices(run.buffers, name)[1]], clocks.scalars[rows]
        )
    return counting_in(updater, clocks.counts[rows])


def _entries(catalog: Catalog, name: str) -> list[Entry]:
    if name not in catalog and name not in catalog.layers:
        raise UnknownNameError(name, "parameter or layer", [*catalog, *catalog.layers])
    return [catalog[name]] if name in catalog else catalog.layers[name]
