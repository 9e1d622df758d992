"""The arrays of a run, cut from a few large blocks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from updaters.arrays import Array, DType, allocate, check_disjoint, device_of, flat_view, where
from updaters.config.updater import TensorRule
from updaters.errors import LayoutError
from updaters.state.layout import Layout
from updaters.state.parameter import KINDS, Parameter, kind_of
from updaters.state.part import Part


def precise(master: Array, weights: Array) -> Array:
    """The master weights, except where the 16-bit weights were edited and no longer match them."""
    return where(master.astype(weights.dtype) == weights, master, weights)


class Memory:
    """Each parameter's weights and other arrays, cut from blocks of one kind, dtype and device.

    `pieces` has the range of each parameter that this process steps, if not all of it. The weights
    get a block too, unless they are `borrowed`: flat views of a framework's own tensors. The blocks
    may be `given` by the caller, by kind, or `mapped` from a file.

    All but the weights are allocated on first use, so that a model can be moved or sharded before.
    """

    def __init__(
        self,
        layout: Layout,
        pieces: Mapping[str, range] | None = None,
        borrowed: Mapping[str, Array] | None = None,
        given: Mapping[str, Array] | None = None,
        mapped: Mapping[str, Array] | None = None,
    ) -> None:
        self.layout, self.given = layout, dict(given or {})
        self.pieces = pieces or {
            name: range(x.params.stop - x.params.start) for name, x in layout.parameters.items()
        }
        self._supplied = {**(mapped or {}), **self.given}
        self.blocks: dict[str, list[Array]] = {kind: [] for kind in KINDS}
        self.is_compact = True
        """Whether the state lies in as few blocks as it can, in the layout's order."""
        self.held = self._own_weights() if borrowed is None else dict(borrowed)
        """Each parameter's flat weights in this process. Of a DTensor, that is this rank's shard."""
        if "grads" in self.given:
            self.given["grads"] = self._block("grads", layout.dtype, layout.size, None)
        if self._supplied and borrowed is None:
            self.allocate()

    def _own_weights(self) -> dict[str, Array]:
        sizes: Counter[DType] = Counter()
        ends = {}
        for name, x in self.layout.parameters.items():
            sizes[x.dtype] = ends[name] = sizes[x.dtype] + x.params.stop - x.params.start
        blocks = {dtype: self._block("params", dtype, size, None) for dtype, size in sizes.items()}
        self.blocks["params"] += blocks.values()
        return {
            name: blocks[x.dtype][ends[name] - (x.params.stop - x.params.start) : ends[name]]
            for name, x in self.layout.parameters.items()
        }

    def _block(self, kind: str, dtype: Any, size: int, beside: Array | None) -> Array:
        known = self._supplied
        if not known or (supplied := known.get(f"{kind}/{dtype}", known.get(kind))) is None:
            return allocate(size, dtype, beside)
        flat = flat_view(supplied, f"the {kind} buffer")
        if np.shape(supplied) != (size,) or flat.dtype != dtype:
            raise LayoutError(
                f"the {kind} buffer: expected a flat array of {size} {dtype} values, got the shape "
                f"{np.shape(supplied)} of {flat.dtype}. Size it by layout.size or layout.state_size."
            )
        return supplied if type(supplied) is np.ndarray else flat

    @cached_property
    def parts(self) -> dict[str, dict[str, Part]]:
        """Each parameter's arrays by key, other than its weights."""
        return self.allocate()

    @property
    def is_allocated(self) -> bool:
        return "parts" in vars(self)

    def allocate(
        self, kept: Mapping[str, Mapping[str, Part]] | None = None
    ) -> dict[str, dict[str, Part]]:
        """Allocate and initialize every array other than the weights and those that are `kept`."""
        parts: dict[str, dict[str, Any]] = {}
        wanted: defaultdict[tuple[str, DType, Any], list[tuple[Any, ...]]] = defaultdict(list)
        for name, parameter in self.layout.parameters.items():
            parts[name] = own = dict.fromkeys(parameter.arrays)
            del own["params"]
            own.update(kept[name] if kept else ())
            device = device_of(self.held[name])
            for key, part in own.items():
                if part is None:
                    slot, piece = parameter.arrays[key], self._piece_of(parameter, key)
                    length = slot.offset(piece.stop) - slot.offset(piece.start)
                    kind = kind_of(key)
                    wanted[kind, parameter.dtypes[kind], device].append(
                        (name, key, slot, piece, length)
                    )
        if "state" in self.given:
            self._check_state_buffer({x[1] for x in wanted if x[0] == "state"})
        for (kind, dtype, _), each in wanted.items():
            starts = [0, *accumulate([x[-1] for x in each])]
            block = self._block(kind, dtype, starts[-1], self.held[each[0][0]])
            self.blocks[kind].append(block)
            is_new = kind not in map(kind_of, self._supplied)
            for (name, key, slot, piece, length), start in zip(each, starts, strict=False):
                flat = block[start : start + length]
                part = parts[name][key] = Part(slot, piece, slot.typed(flat), block)
                if is_new and slot.initial and length:  # untouched zeros take no memory
                    part.initialize(self.weights(name))
        if len(self.given) > 1:
            check_disjoint(self.given)
        vars(self)["parts"] = parts
        return parts

    def unload(self) -> None:
        """Free all arrays but the weights. They are allocated again on their next use."""
        self.blocks |= {kind: [] for kind in KINDS[1:]}
        self.is_compact = True
        vars(self).pop("parts", None)

    def _check_state_buffer(self, dtypes: set[DType]) -> None:
        if len(dtypes) > 1:
            raise LayoutError(
                "the config's groups give the state several dtypes, so it cannot lie in one buffer "
                "of yours. Leave state= out, or give all groups one state_dtype."
            )
        if not dtypes:
            self.blocks["state"].append(self._block("state", self.layout.state_dtype, 0, None))

    def _piece_of(self, parameter: Parameter, key: str) -> range:
        """The range of one of a parameter's arrays that this process holds."""
        piece, geometry = self.pieces[parameter.name], parameter.arrays[key].geometry
        if geometry == parameter.geometry:
            return piece
        # Where every rank has all the weights, only one of them holds a TensorRule's state.
        size = parameter.geometry.size
        is_one_ranks = (
            isinstance(parameter.updater, TensorRule) and self.held[parameter.name].size == size
        )
        return range(0 if is_one_ranks and size and not piece else geometry.size)

    def following(
        self,
        layout: Layout,
        pieces: Mapping[str, range] | None,
        borrowed: Mapping[str, Array] | None = None,
        compact: bool = False,
    ) -> "Memory":
        """Memory for a changed layout, around the same weights or else the `borrowed` ones.

        It shares each array that stays as it is, so a parameter that starts late costs only its own
        state. With `compact`, the state is laid out anew in one block. Nothing is copied yet.
        """
        new = Memory(layout, pieces, borrowed or self.held, self.given)
        if borrowed is None or all(self.held.get(name) is x for name, x in borrowed.items()):
            new.blocks["params"] = self.blocks["params"] if len(new.held) == len(self.held) else []
        if self.is_allocated:
            anew = ["state"] if compact or "state" in self.given else []
            new.allocate(new._taken_from(self, anew))
        return new

    def _taken_from(self, old: "Memory", anew: Collection[str]) -> dict[str, dict[str, Part]]:
        """The old arrays that can be reused: those that still fit, in blocks that stay half full."""
        fitting, used = [], Counter[int]()
        for name in self.layout.parameters.keys() & old.parts.keys():
            before, after = old.layout.parameters[name], self.layout.parameters[name]
            if device_of(old.held[name]) is device_of(self.held[name]):
                for key, part in old.parts[name].items():
                    if (
                        (kind := kind_of(key)) not in anew
                        and part.slot[1:] == after.arrays.get(key, ())[1:]
                        and before.dtypes[kind] == after.dtypes[kind]
                        and part.piece == self._piece_of(after, key)
                    ):
                        fitting.append((name, key, part._replace(slot=after.arrays[key])))
                        used[id(part.block)] += part.flat.nbytes
        for kind in KINDS[1:]:
            self.blocks[kind] = [x for x in old.blocks[kind] if 2 * used.get(id(x), -1) >= x.nbytes]
        blocks = {id(x) for each in self.blocks.values() for x in each}
        kept: dict[str, dict[str, Part]] = {name: {} for name in self.layout}
        for name, key, part in fitting:
            if id(part.block) in blocks:
                kept[name][key] = part
        is_same = [(x.name, x.slots) for x in self.layout.values()] == [
            (x.name, x.slots) for x in old.layout.values()
        ]
        whole = len(self.blocks["state"]) == len(old.blocks["state"]) and all(
            f"state/{slot}" in kept[name] for name, x in self.layout.items() for slot in x.slots
        )
        self.is_compact = not self.blocks["state"] or (old.is_compact and is_same and whole)
        return kept

    def borrow(self, borrowed: Mapping[str, Array], block: Array | None = None) -> None:
        """Point at weights whose memory has moved. `block` is the array that holds them all, if any."""
        self.held.update(borrowed)
        self.blocks["params"] = [] if block is None else [block]

    def flat(self, kind: str) -> Array | None:
        """The one array that holds all of the "params" or the "state" in order, if there is one."""
        if kind == "state" and self.parts and not self.blocks[kind]:  # `parts` allocates the blocks
            return np.empty(0, self.layout.state_dtype)
        is_one = len(self.blocks[kind]) == 1 and (kind == "params" or self.is_compact)
        return self.blocks[kind][0] if is_one else None

    def held_part(self, name: str) -> Part:
        """All of a parameter's weights that this process holds, also those that it does not step."""
        slot, held = self.layout.parameters[name].arrays["params"], self.held[name]
        is_whole = held.size == slot.geometry.size
        return Part(slot, range(held.size) if is_whole else self.pieces[name], held)

    def weights(self, name: str) -> Array:
        """The weights that this process steps."""
        held, piece = self.held[name], self.pieces[name]
        return held if held.size == len(piece) else held[piece.start : piece.stop]

    def precise_weights(self, name: str) -> Array:
        master = self.parts[name].get("master")
        return self.weights(name) if master is None else precise(master.flat, self.weights(name))

    def slots(self, name: str) -> dict[str, Part]:
        """A parameter's slots, under the rule's names for them."""
        return {x: self.parts[name][f"state/{x}"] for x in self.layout.parameters[name].slots}

    def restart(
        self, kinds: Collection[str], keys: Mapping[str, Collection[str]] | None = None
    ) -> None:
        """Initialize the arrays of these `kinds` again, from the present weights.

        `keys` limits that to some arrays of some parameters.
        """
        for name, own in (self.parts if keys is None else keys).items():
            parts = self.parts[name]
            if "master" in own and "master" in kinds:
                parts["master"].initialize(self.weights(name))
            for key in own:
                if key != "master" and kind_of(key) in kinds and (part := parts[key]).piece:
                    is_number = isinstance(part.slot.initial, float | int)
                    part.initialize(None if is_number else self.precise_weights(name))

    def clear_accumulator(self) -> None:
        for sums in self.blocks["accumulator"]:
            sums[:] = 0
