"""What users see of a `Catalog`: sizes and slices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from updaters.arrays import Geometry, Order, Shape
from updaters.config.settings import Settings
from updaters.config.updater import UpdaterConfig
from updaters.state.catalog import Catalog, ConfigLike, layer_of


@dataclass(frozen=True)
class Placement:
    """One parameter's place in a `Layout`."""

    name: str
    params: slice
    """Its part of the flat parameters, and of the flat gradients."""
    state: slice
    """Its part of the flat state: all its slots, end to end."""
    slots: Mapping[str, slice]
    _geometry: Geometry
    _slot_geometries: Mapping[str, Geometry]
    _settings: Settings
    _index: int
    _trainable_start: int

    @property
    def shape(self) -> Shape:
        return self._geometry.shape

    @property
    def axes(self) -> tuple[int, ...]:
        """Its axes in memory order, slowest first: (0, 1) is C order, and (1, 0) is F order."""
        return self._geometry.axes

    @property
    def layer(self) -> str:
        return layer_of(self.name)

    @property
    def updater(self) -> UpdaterConfig:
        """Its rule, after all groups."""
        return self._settings.updater

    @property
    def frozen(self) -> bool:
        return self._settings.frozen


class LayerSlices(NamedTuple):
    """One layer's part of the flat parameters or gradients, and of the flat state."""

    params: slice
    state: slice


class Layout(Mapping[str, Placement]):
    """Sizes and slices alone: a `Placement` by name, in the order of the flat arrays.

    `order` is "C", "F" or a tuple of axes, for all parameters or by name. `tied` maps each further
    name of a parameter to its first.

    >>> layout = Layout({"type": "Adam"}, {"fc.weight": (3, 2), "fc.bias": (3,)})
    >>> layout.size, layout.state_size, layout["fc.bias"].slots["v"]
    (9, 18, slice(15, 18, None))
    """

    def __init__(
        self,
        config: ConfigLike,
        shapes: Mapping[str, int | Sequence[int]],
        *,
        order: str | Mapping[str, Order] = "C",
        tied: Mapping[str, str] | None = None,
    ) -> None:
        self._catalog = (
            shapes if isinstance(shapes, Catalog) else Catalog(config, shapes, order, tied)
        )
        self.config, self.tied = self._catalog.config, self._catalog.tied
        self.size, self.state_size = self._catalog.size, self._catalog.state_size

    def layer(self, name: str) -> LayerSlices:
        """The slices of a layer, which is a parameter's name up to its last dot."""
        entries = self._catalog.layer(name)
        first, last = entries[0], entries[-1]
        return LayerSlices(
            slice(first.params.start, last.params.stop), slice(first.state.start, last.state.stop)
        )

    def __getitem__(self, name: str) -> Placement:
        entry = self._catalog[name]
        geometries = {name: slot.geometry for name, slot in entry.slots.items()}
        slots = {
            slot: slice(start, start + geometries[slot].size)
            for slot, start in entry.slot_starts.items()
        }
        return Placement(
            entry.name, entry.params, entry.state, slots, entry.geometry, geometries, entry.settings,
            entry.number, entry.trainable_start,
        )  # fmt: skip

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog)

    def __len__(self) -> int:
        return len(self._catalog)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if places := vars(self).pop("_placements", None):  # as the first release pickled it
            shapes = {name: place.shape for name, place in places.items()}
            order = {name: place.axes for name, place in places.items()}
            self._catalog = Catalog(self.config, shapes, order, self.tied)


def layout_of(catalog: Catalog) -> Layout:
    return Layout(catalog.config, cast(Any, catalog))
