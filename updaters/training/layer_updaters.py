"""A parameter's or a layer's `GradientUpdater`, over a run's own state."""

from functools import partial

from updaters.arrays import Array, device_of
from updaters.config.settings import Settings
from updaters.errors import ConfigError, LayoutError
from updaters.standalone.layer import LayerUpdater, check_can_stand_alone
from updaters.standalone.updater import GradientUpdater
from updaters.state.layout import UnknownNameError
from updaters.state.views import state_slice
from updaters.step.numbers import Numbers
from updaters.training.run import Run


class _Owner:
    """The run, as its updaters see it."""

    def __init__(self, run: Run, names: list[str], counts: Array) -> None:
        self._run, self._names, self.counts = run, names, counts
        self._seen: object = None
        self._known: tuple[list[Settings], Numbers] | None = None

    def epoch(self) -> int:
        return self._run.progress.epoch

    def settings(self) -> tuple[list[Settings], Numbers]:
        found = self._run.progress.hyperparameters
        if (
            now := (found, found.version, *found.fields.entries.values())
        ) != self._seen or not self._known:
            settings = [*map(found.settings_of, self._names)]
            if self._known is not None and settings == self._known[0]:
                settings = self._known[0]  # or the engine would trace them again
            rates = [partial(found.rate_of, name) for name in self._names]
            self._seen, self._known = now, (settings, Numbers(settings, rates))
        return self._known


def updater_of(run: Run, name: str) -> GradientUpdater:
    run.pull()
    if not (names := [x.name for x in run.layout.named(name)]):
        raise UnknownNameError(name, "parameter or layer", [*run.layout, *run.layout.layers])
    run.allocate(names)
    state = run.state  # which may lay the state out anew
    layout, progress, memory = run.layout, run.progress, run.memory
    members = [layout[x] for x in names]
    if any(len(memory.pieces[x.name]) < x.geometry.size for x in members):
        raise LayoutError(f"{name!r} has no updater: some of its state is on another rank.")
    if device := next(filter(None, (device_of(memory.held[x]) for x in names)), None):
        raise LayoutError(f"{name!r} is on {device}, and an updater steps numpy arrays. Use step.")
    first = progress.clocks[names[0]].start
    rows, parameter = slice(first, first + len(names)), members[0]
    run.starter.follow()
    run.check_can_step()
    owner = _Owner(run, names, progress.counts[rows])
    if name in layout:
        slots = memory.slots(parameter.name)
        if parameter.frozen:
            raise LayoutError(f"{name!r} has no updater: it is frozen.")
        if any(x.slot.is_coded for x in slots.values()):
            raise LayoutError(f"{name!r} has 8-bit state, which only its layer's updater can step.")
        check_can_stand_alone(layout, members, follows_a_run=True)
        settings = progress.hyperparameters.settings_of(parameter.name)
        if settings.regularization or settings.clip or settings.maximize:
            raise ConfigError(
                f"the bare rule of {name!r} would leave out its regularization, clip or maximize. "
                "Take its layer's updater, from opt.updater or layout.instantiate."
            )
        flats = {slot: x.flat for slot, x in slots.items()}
        return GradientUpdater(
            parameter.updater, flats, progress.scalars[rows], parameter.geometry, owner
        )
    if progress.row_clocks.keys() & names:
        raise LayoutError(
            f"the layer {name!r} has added rows with step counts of their own, and an updater has "
            "only the iteration. Use opt.step."
        )
    return LayerUpdater(
        layout, name, state.flat[state_slice(memory, name)], progress.scalars[rows], owner
    )
