"""What users see of a `Catalog`: sizes and slices."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from updaters.arrays import Array, Shape
from updaters.config.updater import UpdaterConfig
from updaters.errors import joined
from updaters.state.catalog import Catalog, ConfigLike, layer_of
from updaters.state.nesting import Nested, dotted

if TYPE_CHECKING:
    from updaters.standalone.layer import LayerUpdater


@dataclass(frozen=True)
class Placement:
    """One parameter's place in a `Layout`."""

    name: str
    params: slice
    """Its part of the flat parameters, and of the flat gradients."""
    state: slice
    """Its part of the flat state: all its slots, end to end."""
    slots: Mapping[str, slice]
    shape: Shape
    axes: tuple[int, ...]
    """Its axes in memory order, slowest first: (0, 1) is C order, and (1, 0) is F order."""
    updater: UpdaterConfig
    """Its rule, after all groups."""
    frozen: bool

    @property
    def layer(self) -> str:
        return layer_of(self.name)


class LayerSlices(NamedTuple):
    """One layer's part of the flat parameters or gradients, and of the flat state."""

    params: slice
    state: slice


class Layout(Mapping[str, Placement]):
    """Sizes and slices alone: a `Placement` by name, in the order of the flat arrays.

    Nested mappings, and lists of them, give dotted names.
    `order` is "C", "F" or a tuple of axes, for all parameters or by name. `tied` maps each further
    name of a parameter to its first.

    >>> layout = Layout({"type": "Adam"}, {"fc.weight": (3, 2), "fc.bias": (3,)})
    >>> layout.size, layout.state_size, layout["fc.bias"].slots["v"]
    (9, 18, slice(15, 18, None))
    """

    def __init__(
        self,
        config: ConfigLike,
        shapes: Nested,
        *,
        order: str | Mapping[str, Any] = "C",
        tied: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(shapes, Catalog):
            orders = dotted(order) if isinstance(order, Mapping) else order
            shapes = Catalog(config, dotted(shapes), orders, tied)
            shapes.check_patterns()
        self._catalog = shapes
        self.config, self.tied = self._catalog.config, self._catalog.tied
        self.size, self.state_size = self._catalog.size, self._catalog.state_size

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers' names, in the order of the flat arrays."""
        return tuple(self._catalog.layers)

    def instantiate(
        self,
        layer: str,
        view: Array | None,
        initialize: bool,
        *,
        params: Array | None = None,
        scalars: Mapping[str, Any] | None = None,
    ) -> "LayerUpdater":
        """One updater for a layer, whose state is `view`: the layer's slice of the flat state.

        `initialize` fills the state with its initial values; otherwise it is kept, and `scalars`
        takes the earlier updater's. State that starts at the weights takes them from `params`,
        or else from the first step.
        """
        from updaters.standalone.layer import LayerUpdater

        return LayerUpdater.instantiate(self._catalog, layer, view, initialize, params, scalars)

    def layer(self, name: str) -> LayerSlices:
        """The slices of a layer, which is a parameter's name up to its last dot."""
        entries = self._catalog.layer(name)
        first, last = entries[0], entries[-1]
        return LayerSlices(
            slice(first.params.start, last.params.stop), slice(first.state.start, last.state.stop)
        )

    def __getitem__(self, name: str) -> Placement:
        entry = self._catalog[name]
        slots = {
            slot: slice(start, start + entry.slots[slot].length)
            for slot, start in entry.slot_starts.items()
        }
        return Placement(
            entry.name, entry.params, entry.state, slots, entry.shape, entry.axes, entry.updater, entry.frozen
        )  # fmt: skip

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog)

    def __len__(self) -> int:
        return len(self._catalog)

    def __repr__(self) -> str:
        parts = joined(f"{name!r}: {x.shape} {x.rule_name}" for name, x in self._catalog.items())
        return f"<Layout of {self.size:,} values and {self.state_size:,} state values: {parts}>"


def layout_of(catalog: Catalog) -> Layout:
    return Layout(catalog.config, catalog)
