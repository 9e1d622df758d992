"""The flat arrays of a run, and the part of each that belongs to one parameter."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from updaters.arrays import (
    BYTE,
    Array,
    DType,
    allocate,
    check_disjoint,
    device_of,
    flat_view,
    where,
)
from updaters.config.updater import TensorRule
from updaters.errors import LayoutError
from updaters.state import coding
from updaters.state.catalog import Catalog, Parameter
from updaters.state.shelves import PER_WEIGHT, Shelves, Spot, kind_of


class Part(NamedTuple):
    """What this process holds of one parameter. Its arrays are flat, and cover `piece`."""

    piece: range
    held: Array
    """All the weights that are here: the whole parameter, or for a DTensor only the piece."""
    held_from: int
    state: slice
    """Where its slots lie in this process's flat state."""
    slots: dict[str, Array]
    per_weight: dict[str, Array]

    @property
    def weights(self) -> Array:
        return self.held[self.piece.start - self.held_from :][: len(self.piece)]

    @property
    def precise_weights(self) -> Array:
        master = self.per_weight.get("master")
        return self.weights if master is None else precise(master, self.weights)


def precise(master: Array, weights: Array) -> Array:
    """The master weights where they still round to the 16-bit ones, as a step chooses."""
    return where(master.astype(weights.dtype) == weights, master, weights)


class Buffers:
    """Weights are owned, in a flat array, or else `borrowed` where they lie, each as a flat view.

    `pieces` are the values of each parameter that this process steps, if not all.
    """

    def __init__(
        self,
        catalog: Catalog,
        dtypes: Mapping[str, DType],
        given: Mapping[str, Array] | None = None,
        pieces: Mapping[str, range] | None = None,
        borrowed: Mapping[str, Array] | None = None,
    ) -> None:
        self.catalog, self.shelves = catalog, Shelves(catalog, dtypes)
        self.dtypes, self.given = self.shelves.dtypes, set(given or ())
        pieces = pieces or {name: range(x.geometry.size) for name, x in catalog.items()}
        lengths = {
            name: _lengths(entry, pieces[name], borrowed[name].size if borrowed else None)
            for name, entry in catalog.items()
        }
        homes = {name: device_of(flat) for name, flat in (borrowed or {}).items()}

        def own(name: str, spot: Spot) -> str:
            """Each device has a buffer of its own."""
            return f"{spot.buffer}/{homes[name]}" if homes.get(name) else spot.buffer

        sizes: Counter[str] = Counter()
        held_as = {} if any(homes.values()) else {x: y for x, (y, _) in self.shelves.sizes.items()}
        beside: dict[str, Array | None] = {}
        for name, spots in self.shelves.spots.items():
            for kind, spot in spots.items():
                buffer = own(name, spot)
                sizes[buffer] += sum(lengths[name][kind].values())
                held_as[buffer] = self.shelves.sizes[spot.buffer][0]
                beside[buffer] = borrowed[name] if borrowed else None

        wanted = {
            buffer: (dtype, sizes[buffer])
            for buffer, dtype in held_as.items()
            if borrowed is None or kind_of(buffer) != "params"
        }
        if "grads" in self.given:  # or else the run makes them when they are first needed
            wanted["grads"] = self.shelves.sizes["params"]
        if "state" in self.given and "state" not in wanted:
            raise LayoutError(
                "the config's groups give the state several dtypes, so it cannot lie in one buffer "
                "of yours. Leave state= out, or give all groups one state_dtype."
            )
        self.flat = {
            buffer: _checked(given[buffer], buffer, dtype, size)
            if given and buffer in given
            else allocate(size, dtype, beside.get(buffer))
            for buffer, (dtype, size) in wanted.items()
        }
        check_disjoint(self.flat)

        self.gathered = self.flat.get("params")
        """The one array that all the weights lie in, if there is one."""
        self.parts: dict[str, Part] = {}
        ends: Counter[str] = Counter()

        def take(buffer: str, length: int) -> Array:
            ends[buffer] += length
            return self.flat[buffer][ends[buffer] - length : ends[buffer]]

        for name, entry in catalog.items():
            buffers = {kind: own(name, spot) for kind, spot in self.shelves.spots[name].items()}
            piece = pieces[name]
            held = borrowed[name] if borrowed else take(buffers["params"], entry.geometry.size)
            state = buffers.get("state", "state")
            start = ends[state]
            slots = {
                slot: entry.slots[slot].typed(take(buffers["state"], n))
                for slot, n in lengths[name]["state"].items()
            }
            self.parts[name] = Part(
                piece, held, 0 if held.size == entry.geometry.size else piece.start,
                slice(start, ends[state]), slots,
                {kind: take(buffers[kind], len(piece)) for kind in PER_WEIGHT if kind in buffers},
            )  # fmt: skip

    @property
    def borrowed(self) -> dict[str, Array] | None:
        owns = any(kind_of(buffer) == "params" for buffer in self.flat)
        return None if owns else {name: part.held for name, part in self.parts.items()}

    def borrow(self, borrowed: Mapping[str, Array], flat: Array | None = None) -> None:
        """Follow weights that have moved, perhaps into one `flat` array."""
        self.parts = {name: part._replace(held=borrowed[name]) for name, part in self.parts.items()}
        self.gathered = flat

    def of_kind(self, kind: str) -> list[Array]:
        return [flat for buffer, flat in self.flat.items() if kind_of(buffer) == kind]

    def arrays(self, name: str) -> Iterator[tuple[str, str | None, Spot, Array]]:
        """The kind, the slot, the spot and the stored form of each piece that it has here."""
        entry, part, spots = self.catalog[name], self.parts[name], self.shelves.spots[name]

        def spot(kind: str, offset: int = part.piece.start) -> Spot:
            return Spot(spots[kind].buffer, spots[kind].start + offset)

        yield "params", None, spot("params"), part.weights
        for slot, flat in part.slots.items():
            stored = flat.view(BYTE) if entry.slots[slot].encoding else flat
            yield "state", slot, spot("state", entry.stored(slot, part.piece).start), stored
        for kind, flat in part.per_weight.items():
            yield kind, None, spot(kind), flat

    def values_of(self, name: str, slot: str) -> Array:
        """This process's piece of a slot: flat, and decoded if need be."""
        part = self.parts[name]
        return coding.values_of(self.catalog[name].slots[slot], part.slots[slot], len(part.piece))

    def initialize(self, *, slots: bool = True, only: str | None = None) -> None:
        """Start everything from the present parameters."""
        for name, part in self.parts.items() if only is None else [(only, self.parts[only])]:
            if slots:
                coding.initialize(
                    self.catalog[name].slots, part.slots, part.weights, len(part.piece)
                )
            for kind, array in part.per_weight.items():
                if kind != "accumulator":  # it starts at zero, and untouched it costs nothing
                    array[...] = part.weights

    def clear_accumulator(self) -> None:
        for sums in self.of_kind("accumulator"):
            sums[:] = 0

    def restart_average(self) -> None:
        for part in self.parts.values():
            if "average" in part.per_weight:
                part.per_weight["average"][...] = part.precise_weights


def _lengths(entry: Parameter, piece: range, held: int | None) -> dict[str, dict[str, int]]:
    """Of each of its arrays in this process, by kind."""
    size = entry.geometry.size
    # Only where ranks have all the weights does a rule of whole tensors fall to one of them.
    is_one_ranks = isinstance(entry.updater, TensorRule) and held in (None, size)
    takes_part = bool(piece) or not size or not is_one_ranks
    return {
        "params": {"": size},
        "state": {name: len(entry.stored(name, piece)) * takes_part for name in entry.slots},
        **{kind: {"": len(piece)} for kind in PER_WEIGHT},
    }


def _checked(given: Array, name: str, dtype: DType, size: int) -> Array:
    flat = flat_view(given, f"the {name} buffer")
    if given.shape != (size,) or flat.dtype != dtype:
        raise LayoutError(
            f"the {name} buffer: expected a flat array of {size} {dtype} values, got the shape "
            f"{given.shape} of {flat.dtype}. Size it by layout.size or layout.state_size."
        )
    return given if type(given) is np.ndarray else flat
