"""What the user sees of the flat arrays: shaped views by name."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from updaters.arrays import Array
from updaters.errors import LayoutError, brief, joined
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog, Entry

V = TypeVar("V")


class _ByName(Mapping[str, V]):
    def __init__(self, layout: Catalog, flat: Array, *, list_tied: bool = True) -> None:
        self._catalog, self._flat = layout, flat
        self._names = [*layout, *(layout.tied if list_tied else ())]
        self._views: dict[str, V] = {}

    @abstractmethod
    def _view(self, entry: Entry) -> V: ...

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": {}}  # a copy makes its own, of its own array

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_layout" in state:  # as the first release pickled it
            self._catalog = Catalog.like(state["_layout"])

    @property
    def flat(self) -> Array:
        """The one array that all the views are of."""
        return self._flat

    @flat.setter
    def flat(self, values: Any) -> None:
        _assign(self._flat, values, "flat")

    def __getitem__(self, name: str) -> V:
        if name not in self._views:
            entry = self._catalog[name]
            self._views[name] = self._view(entry) if entry.name == name else self[entry.name]
        return self._views[name]

    def __repr__(self) -> str:
        parts = joined(f"{name!r}: {_shapes(self[name])}" for name in self)
        return f"<{type(self).__name__} of {self._flat.size:,} {self._flat.dtype} values: {parts}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Views(_ByName[Array]):
    """Each parameter's shaped view of one flat array. Assigning to a name copies into its view."""

    def _view(self, entry: Entry) -> Array:
        return entry.geometry.view(self._flat[entry.params])

    def __setitem__(self, name: str, values: Any) -> None:
        _assign(self[name], values, repr(name))


class StateViews(_ByName[Mapping[str, Array]]):
    """Each parameter's slots, as shaped views of the flat state."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers.catalog, buffers.flat["state"])
        self._buffers = buffers

    def _view(self, entry: Entry) -> Mapping[str, Array]:
        part = self._buffers.parts[entry.name]
        if len(part.piece) < entry.geometry.size:  # a shard's piece has no shape
            return MappingProxyType(part.slots)
        return MappingProxyType(
            {slot: entry.slots[slot].geometry.view(x) for slot, x in part.slots.items()}
        )


class LayerViews(NamedTuple):
    """One layer's contiguous slice of each flat array."""

    params: Array
    grads: Array
    state: Array


def layer_views(buffers: Buffers, name: str) -> LayerViews:
    entries, flat = buffers.catalog.layer(name), buffers.flat
    params = slice(entries[0].params.start, entries[-1].params.stop)
    # A rank has only its pieces of the layer's state.
    state = slice(
        buffers.parts[entries[0].name].state.start, buffers.parts[entries[-1].name].state.stop
    )
    return LayerViews(flat["params"][params], flat["grads"][params], flat["state"][state])


def _shapes(view: Any) -> str:
    if isinstance(view, Mapping):
        return ", ".join(f"{slot} {x.shape}" for slot, x in view.items()) or "no slots"
    return str(view.shape)


def _assign(view: Array, values: Any, where: str) -> None:
    if values is view:  # `views[name] += x` has already done its work
        return
    if np.shape(values) not in ((), view.shape) or values is None:
        got = "None" if values is None else np.shape(values)
        raise LayoutError(f"{where}: expected a number or the shape {view.shape}, got {got}.")
    try:
        view[...] = values
    except (TypeError, ValueError):
        raise LayoutError(f"{where}: expected numbers, got {brief(values)}.") from None
