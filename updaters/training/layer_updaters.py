"""A parameter's or a layer's `GradientUpdater`, over a run's own state."""

from functools import partial

from updaters.arrays import Array, device_of
from updaters.config.settings import Settings
from updaters.errors import ConfigError, LayoutError
from updaters.standalone.layer import LayerUpdater, check_can_stand_alone
from updaters.standalone.updater import GradientUpdater
from updaters.state.catalog import Catalog, Parameter, UnknownNameError
from updaters.state.views import layer_slices
from updaters.step.numbers import Numbers
from updaters.training import rearranging
from updaters.training.run import Run


class _Owner:
    """The run, as its updaters see it."""

    def __init__(self, run: Run, names: list[str], counts: Array) -> None:
        self._run, self._names, self.counts = run, names, counts
        self._known: tuple[object, tuple[list[Settings], Numbers]] | None = None

    def epoch(self) -> int:
        return self._run.epoch

    def settings(self) -> tuple[list[Settings], Numbers]:
        tuning = self._run.tuning
        resolved = tuning.resolved()  # another object after each change
        if self._known is None or self._known[0] is not resolved:
            settings = [*map(tuning.settings_of, self._names)]
            if self._known is not None and settings == self._known[1][0]:
                settings = self._known[1][0]  # or the engine would trace them again
            rates = [partial(tuning.rate_of, name) for name in self._names]
            self._known = resolved, (settings, Numbers(settings, rates))
        return self._known[1]


def updater_of(run: Run, name: str) -> GradientUpdater:
    run.sync()
    if dormant := [entry.name for entry in _entries(run.catalog, name) if entry.dormant]:
        rearranging.wake(run, dormant)
    catalog, clocks, parts = run.catalog, run.clocks, run.buffers.parts
    entries = _entries(catalog, name)
    if any(len(parts[entry.name].piece) < entry.geometry.size for entry in entries):
        raise LayoutError(f"{name!r} has no updater: some of its state is on another rank.")
    if device := next(filter(None, (device_of(parts[x.name].held) for x in entries)), None):
        raise LayoutError(f"{name!r} is on {device}, and an updater steps numpy arrays. Use step.")
    first = clocks.ranges[entries[0].name].start
    rows, entry = slice(first, first + len(entries)), entries[0]
    run.starter.follow()
    run.check_can_step()
    run.claim_state()
    owner = _Owner(run, [x.name for x in entries], clocks.counts[rows])
    if name in catalog:
        if entry.frozen:
            raise LayoutError(f"{name!r} has no updater: it is frozen.")
        if any(slot.is_coded for slot in entry.slots.values()):
            raise LayoutError(f"{name!r} has 8-bit state, which only its layer's updater can step.")
        check_can_stand_alone(catalog, entries, follows_a_run=True)
        settings = run.tuning.settings_of(entry.name)
        if settings.regularization or settings.clip or settings.maximize:
            raise ConfigError(
                f"the bare rule of {name!r} would leave out its regularization, clip or maximize. "
                "Take its layer's updater, from opt.updater or layout.instantiate."
            )
        slots = parts[entry.name].slots
        return GradientUpdater(entry.updater, slots, clocks.scalars[rows], entry.geometry, owner)
    if any(clocks.row_clocks[entry.name] is not None for entry in entries):
        raise LayoutError(
            f"the layer {name!r} has added rows with step counts of their own, and an updater has "
            "only the iteration. Use opt.step."
        )
    view = run.state.flat[layer_slices(run.buffers, name)[1]]
    return LayerUpdater(catalog, name, view, clocks.scalars[rows], owner)


def _entries(catalog: Catalog, name: str) -> list[Parameter]:
    if name not in catalog and name not in catalog.layers:
        raise UnknownNameError(name, "parameter or layer", [*catalog, *catalog.layers])
    return [catalog[name]] if name in catalog else catalog.layers[name]
