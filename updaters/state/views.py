"""What the user sees of the flat arrays: shaped views by name."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from updaters.arrays import Array, allocate
from updaters.errors import LayoutError, brief, joined
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog, Parameter
from updaters.state.coding import values_of

V = TypeVar("V")


class _ByName(Mapping[str, V]):
    def __init__(self, layout: Catalog, flat: Array | None, *, list_tied: bool = True) -> None:
        self._catalog, self._flat = layout, flat
        self._names = [*layout, *(layout.tied if list_tied else ())]
        self._views: dict[str, V] = {}

    @abstractmethod
    def _view(self, entry: Parameter) -> V: ...

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": {}}  # a copy makes its own, of its own array

    @property
    def flat(self) -> Array:
        """The one array that all the views are of."""
        if self._flat is None:
            raise LayoutError(
                "these do not lie in one flat array, since they have several dtypes or devices, or "
                "are shards of DTensors. Take them by name."
            )
        return self._flat

    @flat.setter
    def flat(self, values: Any) -> None:
        _assign(self.flat, values, "flat")

    def __getitem__(self, name: str) -> V:
        if name not in self._views:
            entry = self._catalog[name]
            self._views[name] = self._view(entry) if entry.name == name else self[entry.name]
        return self._views[name]

    def __repr__(self) -> str:
        parts = joined(f"{name!r}: {_shapes(self[name])}" for name in self)
        size = "" if self._flat is None else f" of {self._flat.size:,} {self._flat.dtype} values"
        return f"<{type(self).__name__}{size}: {parts}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Views(_ByName[Array]):
    """Each parameter's shaped view of one flat array. Assigning to a name copies into its view."""

    def _view(self, entry: Parameter) -> Array:
        return entry.geometry.view(self.flat[entry.params])

    def __setitem__(self, name: str, values: Any) -> None:
        _assign(self[name], values, repr(name))


class LooseViews(Views):
    """Of flat arrays that lie apart. A DTensor's shard has no shape."""

    def __init__(
        self, catalog: Catalog, arrays: Mapping[str, Array], *, list_tied: bool = True
    ) -> None:
        super().__init__(catalog, None, list_tied=list_tied)
        self._arrays = arrays

    def _view(self, entry: Parameter) -> Array:
        flat = self._arrays[entry.name]
        return entry.geometry.view(flat) if flat.size == entry.geometry.size else flat


def weight_views(buffers: Buffers) -> Views:
    if buffers.gathered is not None:
        return Views(buffers.catalog, buffers.gathered)
    return LooseViews(buffers.catalog, {name: part.held for name, part in buffers.parts.items()})


def views_like(buffers: Buffers, *, list_tied: bool = True) -> Views:
    """Of zeros laid out like the weights, and in one flat array if those could be."""
    catalog, dtype, parts = buffers.catalog, buffers.shelves.dtype, buffers.parts
    if dtype is not None and sum(part.held.size for part in parts.values()) == catalog.size:
        return Views(catalog, allocate(catalog.size, dtype), list_tied=list_tied)
    arrays = {name: allocate(part.held.size, part.held.dtype) for name, part in parts.items()}
    return LooseViews(catalog, arrays, list_tied=list_tied)


class StateViews(_ByName[Mapping[str, Array]]):
    """Each parameter's slots, as shaped views of the flat state."""

    def __init__(self, buffers: Buffers) -> None:
        flats = buffers.of_kind("state") or [np.empty(0, np.float32)]
        super().__init__(buffers.catalog, flats[0] if len(flats) == 1 else None)
        self._buffers = buffers

    def _view(self, entry: Parameter) -> Mapping[str, Array]:
        part = self._buffers.parts[entry.name]
        return slot_views(entry, part.slots, len(part.piece))


def slot_views(entry: Parameter, stored: Mapping[str, Array], count: int) -> Mapping[str, Array]:
    """A shard's piece has no shape. A coded slot is decoded at each look, and read-only."""

    def view(name: str) -> Array:
        slot = entry.slots[name]
        flat = values_of(slot, stored[name], count)
        return slot.geometry.view(flat) if flat.size == slot.geometry.size else flat

    if any(slot.is_coded for slot in entry.slots.values()):
        return _Decoding(entry.slots, view)
    return MappingProxyType({name: view(name) for name in stored})


class _Decoding(Mapping[str, Array]):
    def __init__(self, names: Collection[str], view: Callable[[str], Array]) -> None:
        self._names, self._view = names, view

    def __getitem__(self, name: str) -> Array:
        return self._view(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))


class LayerViews(NamedTuple):
    """One layer's contiguous slice of each flat array."""

    params: Array
    grads: Array
    state: Array


def layer_slices(buffers: Buffers, name: str) -> tuple[slice, slice]:
    """In the flat parameters, and in the flat state, of which a rank has only its pieces."""
    entries = buffers.catalog.layer(name)
    first, last = buffers.parts[entries[0].name], buffers.parts[entries[-1].name]
    params = slice(entries[0].params.start, entries[-1].params.stop)
    return params, slice(first.state.start, last.state.stop)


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
