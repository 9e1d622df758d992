"""Interprets a checkpoint's manifest as a run, checking it against its own config."""

import numpy as np

from updaters.arrays import Array, is_float
from updaters.checkpoint import health, upgrade
from updaters.checkpoint.source import Source
from updaters.config import registry
from updaters.config.plateau import ReduceLROnPlateau
from updaters.config.schedule import to_setting
from updaters.errors import CheckpointError, ConfigError, LayoutError
from updaters.state.catalog import Catalog
from updaters.state.clocks import History
from updaters.state.shelves import KINDS, Shelves, kind_of
from updaters.training.tuning import Tuning


class SavedRun:
    """All of a saved run but its large buffers, none of which has been allocated yet."""

    def __init__(self, source: Source) -> None:
        self.source, self.record = source, source.run
        parameters = self.record.parameters
        try:
            self.catalog = Catalog(
                upgrade.config_of(self.record),
                {name: parameter.shape for name, parameter in parameters.items()},
                order={name: parameter.axes for name, parameter in parameters.items()},
                tied=self.record.tied,
                aliases=self.record.aliases,
                dormant=[name for name, parameter in parameters.items() if parameter.dormant],
                wide=[
                    name
                    for name, x in parameters.items()
                    if all(y.encoding == "float32" for y in x.slots.values())
                ],
            )
            with registry.with_own(self.record.own_types):
                self.tuning = self._tuning()
        except (ConfigError, LayoutError) as error:
            raise CheckpointError(f"{source.name}: cannot use its config: {error}") from None
        self.checksums = {
            name: x.checksum for name, x in parameters.items() if x.checksum is not None
        }
        """Of the weights that were left out."""
        try:
            self.shelves = Shelves(
                self.catalog, {x: source.dtype_of(x) for x in parameters}, self.checksums
            )
        except LayoutError as error:
            raise source.invalid(str(error).rstrip(".")) from None
        self._check_buffers()
        self.histories = {name: self._history(name) for name in parameters}
        self.pending_rows = {
            name: self._pending_rows(name) for name, p in parameters.items() if p.pending == "rows"
        }
        self.extra, self.attachments = source.extras()
        self.attachments.pop(health.ATTACHMENT, None)  # each save makes its own

    def _tuning(self) -> Tuning:
        rates = {
            None if entry.match is None else tuple(entry.match): to_setting(entry.learning_rate)
            for entry in self.record.learning_rates
        }
        plateau = self.record.plateau
        tuning = Tuning(
            self.catalog,
            rates,
            plateau=None if plateau is None else ReduceLROnPlateau.parse(plateau),
        )
        for saved in self.record.fields:
            names = tuning.fields.reach(patterns := tuple(saved.match))
            for example in {self.catalog[name].settings.groups: name for name in names}.values():
                tuning.set_fields(patterns, example, saved.fields)
        return tuning

    def is_unused(self, name: str) -> bool:
        """Whether the parameter has had no gradient, so that its state need not be made."""
        parameter = self.record.parameters[name]
        return not any(parameter.steps) and parameter.pending == "none"

    def _check_buffers(self) -> None:
        if list(self.catalog) != list(self.record.parameters):
            raise self.source.invalid("a layer's parameters do not lie together")
        for name, entry in self.catalog.items():
            saved = self.record.parameters[name]
            stored = (
                [
                    (slot, tuple(record.shape), record.encoding)
                    for slot, record in saved.slots.items()
                ],
                list(saved.scalars),
            )
            slots = [
                (slot, about.geometry.shape, about.encoding) for slot, about in entry.slots.items()
            ]
            declared = slots, list(History.fresh(entry).scalars)
            spots = self.record.spots[name]
            if stored == declared and (
                any(spots.get(kind) != spot for kind, spot in self.shelves.spots[name].items())
                or not (entry.idle or is_float(self.shelves.dtypes[name]))
            ):
                raise self.source.invalid(
                    f"the arrays of {name!r} are not those that its config needs"
                )
            if stored != declared:
                raise CheckpointError(
                    f"{self.source.name}: {name!r} was saved with the slots and scalars {stored}, but "
                    f"{entry.updater.type} now declares {declared}. Register the rule as it was."
                )
        window = self.record.accumulation
        plan = {
            x: size
            for x, size in self.shelves.sizes.items()
            if window.calls or kind_of(x) != "accumulator"
        }
        for name in {*plan, *(x for x in self.source.buffers if kind_of(x) in KINDS)}:
            if plan.get(name, ()) != self.source.buffers.get(name, ()):
                raise self.source.invalid(f"the buffer {name!r} is not what its config needs")
        started = bool(window.calls)
        if window.calls >= self.catalog.config.accumulate or {
            bool(window.gradients),
            bool(window.examples),
        } != {started}:
            raise self.source.invalid("its count of accumulated gradients is impossible")

    def _history(self, name: str) -> History:
        saved = self.record.parameters[name]
        if len(saved.steps) == 1:
            return History(saved.steps, saved.scalars)
        row_clocks = self._indices(f"row_clocks/{name}", len(saved.steps))
        if len(row_clocks) != saved.shape[0]:
            raise self.source.invalid(f"the row clocks of {name!r} do not match its rows")
        return History(saved.steps, saved.scalars, row_clocks)

    def _pending_rows(self, name: str) -> Array:
        if self.catalog[name].idle:
            raise self.source.invalid(f"the frozen {name!r} has accumulated gradients")
        return self._indices(f"pending_rows/{name}", self.catalog[name].shape[0])

    def _indices(self, buffer: str, limit: int) -> Array:
        """Engines index memory with these, unchecked."""
        indices = self.source.array(buffer)
        if indices.dtype != np.int64 or ((indices < 0) | (indices >= limit)).any():
            raise self.source.invalid(f"the buffer {buffer!r} is out of range")
        return indices
