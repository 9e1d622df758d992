"""The flat arrays of a run, and the part of each that belongs to one parameter."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from updaters.arrays import (
    FLOATS,
    Array,
    DType,
    allocate,
    check_disjoint,
    flat_view,
    float_dtype,
    is_float,
    widened,
)
from updaters.config.slots import initialize_slots
from updaters.errors import LayoutError, listed
from updaters.state.catalog import Catalog, Entry

# The further buffers, which hold one value for each weight that is not frozen.
PER_WEIGHT = ("master", "average", "accumulator")


def buffer_plan(catalog: Catalog, dtype: DType) -> dict[str, tuple[DType, int]]:
    """The dtype and the whole length of every buffer that a run needs."""
    config, wide = catalog.config, widened(dtype)
    needed = (dtype != wide, config.ema is not None, config.accumulate > 1)
    return {
        "params": (dtype, catalog.size),
        "grads": (dtype, catalog.size),
        "state": (
            float_dtype(config.state_dtype) if config.state_dtype else wide,
            catalog.state_size,
        ),
        **{
            name: (wide, catalog.trainable_size)
            for name, n in zip(PER_WEIGHT, needed, strict=True)
            if n
        },
    }


class Part(NamedTuple):
    """What this process holds of one parameter. Its arrays are flat, and cover `piece`."""

    piece: range
    weights: Array
    state: slice
    """Where its slots lie in this process's flat state."""
    slots: dict[str, Array]
    per_weight: dict[str, Array]

    @property
    def precise_weights(self) -> Array:
        """The master weights where they still round to the 16-bit ones, as the kernels choose."""
        master = self.per_weight.get("master")
        if master is None:
            return self.weights
        return np.where(master.astype(self.weights.dtype) == self.weights, master, self.weights)

    def extents(self, buffer: str, entry: Entry) -> list[tuple[int, Array]]:
        """Its arrays in the state or a further buffer, each with its offset in the whole of that."""
        if buffer == "state":
            return [
                (entry.slot_starts[slot] + self.piece.start, x) for slot, x in self.slots.items()
            ]
        if buffer not in self.per_weight:
            return []
        return [(entry.trainable_start + self.piece.start, self.per_weight[buffer])]


class Buffers:
    """`owned` is the range of the flat parameters whose state this process holds."""

    def __init__(
        self,
        catalog: Catalog,
        dtype: DType,
        given: Mapping[str, Array] | None = None,
        owned: range | None = None,
    ) -> None:
        if not is_float(dtype):
            raise LayoutError(f"params: expected one of the dtypes {listed(FLOATS)}, got {dtype}.")
        self.catalog, self.dtype = catalog, dtype
        self.given = set(given or ())
        self.owned = range(catalog.size) if owned is None else owned
        pieces = {name: self._piece(entry) for name, entry in catalog.items()}
        slot_sizes = {name: _slot_sizes(entry, pieces[name]) for name, entry in catalog.items()}
        trainable = sum(len(pieces[name]) for name, entry in catalog.items() if not entry.frozen)
        held = dict.fromkeys(PER_WEIGHT, trainable)
        held["state"] = sum(sum(sizes.values()) for sizes in slot_sizes.values())

        self.flat: dict[str, Array] = {}
        for name, (wanted, whole) in buffer_plan(catalog, dtype).items():
            size = held.get(name, whole)
            if given is not None and name in given:
                self.flat[name] = _checked(given[name], name, wanted, size)
            else:
                self.flat[name] = allocate(size, wanted)
        check_disjoint(self.flat)

        self.parts: dict[str, Part] = {}
        state_at = weight_at = 0
        for name, entry in catalog.items():
            piece, slots, state_start = pieces[name], {}, state_at
            for slot, size in slot_sizes[name].items():
                slots[slot] = self.flat["state"][state_at : state_at + size]
                state_at += size
            extras = () if entry.frozen else [kind for kind in PER_WEIGHT if kind in self.flat]
            per_weight = {
                kind: self.flat[kind][weight_at : weight_at + len(piece)] for kind in extras
            }
            weight_at += 0 if entry.frozen else len(piece)
            weights = self.flat["params"][entry.params][piece.start : piece.stop]
            self.parts[name] = Part(piece, weights, slice(state_start, state_at), slots, per_weight)

    def _piece(self, entry: Entry) -> range:
        start = max(self.owned.start, entry.params.start) - entry.params.start
        stop = min(self.owned.stop, entry.params.stop) - entry.params.start
        return range(start, stop) if start < stop else range(0)

    def initialize(self, *, slots: bool = True) -> None:
        """Start everything from the present parameters."""
        for name, part in self.parts.items():
            if slots:
                initialize_slots(self.catalog[name].updater, part.slots, part.weights)
            for kind, array in part.per_weight.items():
                if kind != "accumulator":  # it starts at zero, and untouched it costs nothing
                    array[...] = part.weights

    def restart_average(self) -> None:
        for part in self.parts.values():
            if "average" in part.per_weight:
                part.per_weight["average"][...] = part.precise_weights


def _slot_sizes(entry: Entry, piece: range) -> dict[str, int]:
    whole = len(piece) == entry.geometry.size
    return {name: slot.geometry.size if whole else len(piece) for name, slot in entry.slots.items()}


def _checked(given: Array, name: str, dtype: DType, size: int) -> Array:
    flat = flat_view(given, f"the {name} buffer")
    if given.shape != (size,) or flat.dtype != dtype:
        raise LayoutError(
            f"the {name} buffer: expected a flat array of {size} {dtype} values, got the shape "
            f"{given.shape} of {flat.dtype}. Size it by layout.size or layout.state_size."
        )
    return flat
