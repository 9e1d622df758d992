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
from updaters.config.updater import FROM_WEIGHTS
from updaters.errors import LayoutError, listed
from updaters.standalone.instantiate import initialize_slots
from updaters.state.layout import Layout, Placement

# The further buffers, which hold one value for each weight that is not frozen.
PER_WEIGHT = ("master", "average", "accumulator")


def buffer_plan(layout: Layout, dtype: DType) -> dict[str, tuple[DType, int]]:
    """The dtype and the whole length of every buffer that a run needs."""
    config, wide = layout.config, widened(dtype)
    needed = (dtype != wide, config.ema is not None, config.accumulate > 1)
    return {
        "params": (dtype, layout.size),
        "grads": (dtype, layout.size),
        "state": (
            float_dtype(config.state_dtype) if config.state_dtype else wide,
            layout.state_size,
        ),
        **{
            name: (wide, layout._trainable_size)
            for name, n in zip(PER_WEIGHT, needed, strict=True)
            if n
        },
    }


class Part(NamedTuple):
    """What this process holds of one parameter. Its arrays are flat, and cover `piece`."""

    piece: range
    weights: Array
    slots: dict[str, Array]
    per_weight: dict[str, Array]

    @property
    def precise_weights(self) -> Array:
        """The master weights where they still round to the 16-bit ones, as the kernels choose."""
        master = self.per_weight.get("master")
        if master is None:
            return self.weights
        return np.where(master.astype(self.weights.dtype) == self.weights, master, self.weights)

    def stretches(self, buffer: str, place: Placement) -> list[tuple[int, Array]]:
        """Its arrays in the state or a further buffer, each with its offset in the whole of that."""
        if buffer == "state":
            return [
                (place.slots[slot].start + self.piece.start, x) for slot, x in self.slots.items()
            ]
        if buffer not in self.per_weight:
            return []
        return [(place._trainable_start + self.piece.start, self.per_weight[buffer])]


class Buffers:
    """`owned` is the range of the flat parameters whose state this process holds."""

    def __init__(
        self,
        layout: Layout,
        dtype: DType,
        given: Mapping[str, Array] | None = None,
        owned: range | None = None,
    ) -> None:
        if not is_float(dtype):
            raise LayoutError(f"params: expected one of the dtypes {listed(FLOATS)}, got {dtype}.")
        self.layout, self.dtype = layout, dtype
        self.given = set(given or ())
        self.owned = range(layout.size) if owned is None else owned
        pieces = {name: self._piece(place) for name, place in layout.items()}
        slot_sizes = {name: _slot_sizes(place, pieces[name]) for name, place in layout.items()}
        trainable = sum(len(pieces[name]) for name, place in layout.items() if not place.frozen)
        held = dict.fromkeys(PER_WEIGHT, trainable)
        held["state"] = sum(sum(sizes.values()) for sizes in slot_sizes.values())

        self.flat: dict[str, Array] = {}
        for name, (wanted, whole) in buffer_plan(layout, dtype).items():
            size = held.get(name, whole)
            if given is not None and name in given:
                self.flat[name] = _checked(given[name], name, wanted, size)
            else:
                self.flat[name] = allocate(size, wanted)
        check_disjoint(self.flat)

        self.parts: dict[str, Part] = {}
        state_at = weight_at = 0
        for name, place in layout.items():
            piece, slots = pieces[name], {}
            for slot, size in slot_sizes[name].items():
                slots[slot] = self.flat["state"][state_at : state_at + size]
                state_at += size
            extras = () if place.frozen else [kind for kind in PER_WEIGHT if kind in self.flat]
            per_weight = {
                kind: self.flat[kind][weight_at : weight_at + len(piece)] for kind in extras
            }
            weight_at += 0 if place.frozen else len(piece)
            weights = self.flat["params"][place.params][piece.start : piece.stop]
            self.parts[name] = Part(piece, weights, slots, per_weight)

    def _piece(self, place: Placement) -> range:
        start = max(self.owned.start, place.params.start) - place.params.start
        stop = min(self.owned.stop, place.params.stop) - place.params.start
        return range(start, stop) if start < stop else range(0)

    def initialize(self, *, slots: bool = True) -> None:
        """Start everything from the present parameters."""
        for name, part in self.parts.items():
            if slots:
                initialize_slots(self.layout[name].updater, part.slots, part.weights)
            for kind, array in part.per_weight.items():
                if kind != "accumulator":  # it starts at zero, and untouched it costs nothing
                    array[...] = part.weights

    def follow_weights(self) -> None:
        """Start what starts at the weights anew, as they may have been loaded in the meantime."""
        self.restart_average()
        if "state" in self.given:  # the caller's, which may hold a run
            return
        for name, part in self.parts.items():
            for slot, initial in self.layout[name].updater.slots().items():
                if initial is FROM_WEIGHTS and slot in part.slots:
                    part.slots[slot][...] = part.precise_weights

    def restart_average(self) -> None:
        for part in self.parts.values():
            if "average" in part.per_weight:
                part.per_weight["average"][...] = part.precise_weights


def _slot_sizes(place: Placement, piece: range) -> dict[str, int]:
    whole = len(piece) == place._geometry.size
    return {slot: at.stop - at.start if whole else len(piece) for slot, at in place.slots.items()}


def _checked(given: Array, name: str, dtype: DType, size: int) -> Array:
    flat = flat_view(given, f"the {name} buffer")
    if given.shape != (size,) or flat.dtype != dtype:
        raise LayoutError(
            f"the {name} buffer: expected a flat array of {size} {dtype} values, got the shape "
            f"{given.shape} of {flat.dtype}. Size it by layout.size or layout.state_size."
        )
    return flat
