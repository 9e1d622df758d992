"""A parameter's or a layer's `GradientUpdater`, over a run's own state."""

from functools import partial
from typing import Any

import numpy as np

from updaters.arrays import Array, device_of
from updaters.config.settings import Settings
from updaters.errors import ConfigError, LayoutError
from updaters.standalone.layer import LayerUpdater, check_can_stand_alone
from updaters.standalone.updater import GradientUpdater
from updaters.state.layout import UnknownNameError
from updaters.state.views import layer_views
from updaters.step.numbers import Numbers
from updaters.training.run import Run
from updaters.training.stepping import LayerStep


class _Owner:
    """An updater's link to its run, from which it gets the current settings, rates and counts."""

    def __init__(self, run: Run, name: str, names: list[str], counts: Array, is_bare: bool) -> None:
        self._run, self._name, self._names, self.counts = run, name, names, counts
        self._is_bare = is_bare
        self._seen: object = None
        self._known: tuple[list[Settings], Numbers] | None = None

    def epoch(self) -> int:
        return self._run.progress.epoch

    def takes(self, params: Any, gradient: Any) -> bool:
        if is_open := isinstance(step := self._run.stepper.opened, LayerStep):
            step.take(self._name, self._names, params, gradient)
        return is_open

    def settings(self) -> tuple[list[Settings], Numbers]:
        found = self._run.progress.hyperparameters
        if self._run.stepper.opened is not None:
            raise ConfigError("inside stepping(), call an updater's step, and not its apply.")
        now = found, found.version, *found.fields.entries.values()
        if now != self._seen or not self._known:
            settings = [*map(found.settings_of, self._names)]
            self._check_can_stand_alone(settings[0])
            if self._known is not None and settings == self._known[0]:
                settings = self._known[0]  # or the engine would trace them again
            rates = [partial(found.rate_of, name) for name in self._names]
            self._seen, self._known = now, (settings, Numbers(settings, rates))
        return self._known

    def _check_can_stand_alone(self, first: Settings) -> None:
        layout, name = self._run.layout, self._name
        check_can_stand_alone(layout, [layout[x] for x in self._names], follows_a_run=True)
        if self._is_bare and (
            first.regularization or first.clip or first.constraints or first.maximize
        ):
            raise ConfigError(
                f"the bare rule of {name!r} would leave out its regularization, clip, constraints or "
                "maximize. Step it inside opt.stepping(), or take its layer's updater."
            )
        if not self._is_bare and self._run.progress.row_clocks.keys() & self._names:
            raise LayoutError(
                f"the layer {name!r} has added rows with step counts of their own, and an updater has "
                "only the iteration. Step it inside opt.stepping()."
            )


def updater_of(run: Run, name: str) -> GradientUpdater:
    is_open = run.stepper.opened is not None
    if not is_open:
        run.pull()
    if not (names := [x.name for x in run.layout.named(name)]):
        raise UnknownNameError(name, "parameter or layer", [*run.layout, *run.layout.layers])
    if not is_open:
        run.allocate(names)
        run.state  # noqa: B018  # which may lay the state out anew
        run.starter.follow()
        run.check_can_step()
    layout, progress, memory = run.layout, run.progress, run.memory
    if any(len(memory.pieces[x]) < layout[x].geometry.size for x in names):
        raise LayoutError(f"{name!r} has no updater: some of its state is on another rank.")
    if device := next(filter(None, (device_of(memory.held[x]) for x in names)), None):
        raise LayoutError(f"{name!r} is on {device}, and an updater steps numpy arrays. Use step.")
    first, parameter = progress.clocks[names[0]].start, layout[names[0]]
    rows, slots = slice(first, first + len(names)), memory.slots(parameter.name)
    is_bare = name in layout and not (
        parameter.frozen or any(x.slot.is_coded for x in slots.values())
    )
    owner = _Owner(run, name, names, progress.counts[rows], is_bare)
    if is_bare:
        flats = {slot: x.flat for slot, x in slots.items()}
        return GradientUpdater(
            parameter.updater, flats, progress.scalars[rows], parameter.geometry, owner
        )
    if name in layout and [x.name for x in layout.members(parameter.layer)] != names:
        why = "it is frozen" if parameter.frozen else "only its layer's can step its 8-bit state"
        raise LayoutError(f"{name!r} has no updater: {why}.")
    state = layer_views(memory, None, names).state
    view = np.empty(0) if state is None else state
    return LayerUpdater(layout, parameter.layer, view, progress.scalars[rows], owner)
