"""What users see of a run's flat arrays: shaped views by name."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from updaters.arrays import Array, address, allocate
from updaters.errors import LayoutError, brief, joined, listed
from updaters.state.layout import Layout
from updaters.state.memory import Memory
from updaters.state.parameter import Parameter
from updaters.state.part import Part

V = TypeVar("V")


class _ByName(Mapping[str, V]):
    """A mapping from parameters' names to views, each of which is made on first use."""

    def __init__(self, layout: Layout, flat: Array | None, *, list_tied: bool = True) -> None:
        self._layout, self._flat = layout, flat
        self._names = [*layout, *(layout.tied if list_tied else ())]
        self._views: dict[str, V] = {}

    @abstractmethod
    def _view(self, parameter: Parameter) -> V: ...

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": {}}  # a copy makes its own, of its own array

    @property
    def flat(self) -> Array:
        """The flat array behind all the views."""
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
            parameter = self._layout[name]
            self._views[name] = (
                self._view(parameter) if parameter.name == name else self[parameter.name]
            )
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

    def _view(self, parameter: Parameter) -> Array:
        flat = self.flat_of(parameter)
        return parameter.geometry.view(flat) if flat.size == parameter.geometry.size else flat

    def flat_of(self, parameter: Parameter) -> Array:
        return self.flat[parameter.params]

    def __setitem__(self, name: str, values: Any) -> None:
        _assign(self[name], values, repr(name))


class LooseViews(Views):
    """Views of one separate flat array for each parameter. A DTensor's shard stays flat."""

    def __init__(
        self, layout: Layout, arrays: Mapping[str, Array], *, list_tied: bool = True
    ) -> None:
        super().__init__(layout, None, list_tied=list_tied)
        self._arrays = arrays

    def flat_of(self, parameter: Parameter) -> Array:
        return self._arrays[parameter.name]


def weight_views(memory: Memory) -> Views:
    flat = memory.flat("params")
    return (
        LooseViews(memory.layout, dict(memory.held)) if flat is None else Views(memory.layout, flat)
    )


def views_like(memory: Memory, *, list_tied: bool = True) -> Views:
    """Zeros that are laid out like the weights, in one flat array if those could be."""
    layout = memory.layout
    if layout.dtype is not None and sum(x.size for x in memory.held.values()) == layout.size:
        return Views(layout, allocate(layout.size, layout.dtype), list_tied=list_tied)
    arrays: dict[str, Array] = {}
    for dtype, run in groupby(memory.held.items(), lambda item: item[1].dtype):
        sizes = {name: x.size for name, x in run}
        parts = np.split(allocate(sum(sizes.values()), dtype), np.cumsum([*sizes.values()]))
        arrays |= dict(zip(sizes, parts, strict=False))
    return LooseViews(layout, arrays, list_tied=list_tied)


class StateViews(_ByName[Mapping[str, Array]]):
    """Each parameter's slots, as shaped views of the flat state."""

    def __init__(
        self, layout: Layout, flat: Array | None, parts: Mapping[str, Mapping[str, Part]]
    ) -> None:
        super().__init__(layout, flat)
        self._parts = parts

    def _view(self, parameter: Parameter) -> Mapping[str, Array]:
        return slot_views({x: self._parts[parameter.name][f"state/{x}"] for x in parameter.slots})


def slot_views(slots: Mapping[str, Part]) -> Mapping[str, Array]:
    if any(part.slot.is_coded for part in slots.values()):
        return _Decoding(slots)
    return MappingProxyType({name: part.shaped() for name, part in slots.items()})


class _Decoding(Mapping[str, Array]):
    """A parameter's 8-bit slots by name. Each look-up gives a decoded, read-only copy."""

    def __init__(self, slots: Mapping[str, Part]) -> None:
        self._slots = slots

    def __getitem__(self, name: str) -> Array:
        return self._slots[name].shaped()

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return repr(dict(self))


class LayerViews(NamedTuple):
    """One layer's contiguous slice of each flat array."""

    params: Array
    grads: Array
    state: Array
    """None if the layer's state has several dtypes."""


def layer_views(memory: Memory, grads: Views | None, names: Sequence[str]) -> LayerViews:
    """The flat slices of these consecutive parameters. Without `grads`, the weights stand in for those."""
    layout, parts = memory.layout.parameters, memory.parts
    flats = [memory.held[x] for x in names]
    gradients = flats if grads is None else [grads.flat_of(layout[x]) for x in names]
    slots = [parts[name][f"state/{x}"] for name in names for x in layout[name].slots]
    if (params := _joined(flats)) is None or (joined := _joined(gradients)) is None:
        raise LayoutError(
            f"{listed(names)} do not lie in one flat array, since they have several dtypes or devices. "
            "Take them by name."
        )
    state = [x.flat.view(np.uint8) if x.slot.encoding else x.flat for x in slots] or [
        np.empty(0, memory.layout.state_dtype)
    ]
    return LayerViews(params, joined, _joined(state))  # type: ignore[arg-type]


def _joined(flats: Sequence[Array]) -> Array | None:
    """One view over flat arrays that follow each other in memory, or None if they do not."""
    first, *others = [x for x in flats if x.size] or flats[:1]
    if not others:
        return first
    if not all(isinstance(x, np.ndarray) and x.dtype == first.dtype for x in (first, *others)):
        return None
    pairs = pairwise((first, *others))
    if any(address(x) + x.nbytes != address(y) for x, y in pairs):
        return None
    return as_strided(first.view(np.uint8), (sum(x.nbytes for x in flats),), (1,)).view(first.dtype)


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
