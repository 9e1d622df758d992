"""torch's `optimizer.state`: live tensors over the run's arrays, whose edits reach the run."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from updaters.arrays import Array, device_of
from updaters.config.fields import to_number, to_whole_number
from updaters.config.problems import located
from updaters.config.updater import UpdaterConfig
from updaters.errors import LayoutError, brief
from updaters.interop.torch.groups import same
from updaters.interop.torch.holding import unshare
from updaters.interop.torch.lent import Lent
from updaters.interop.torch.loan import Loan
from updaters.interop.torch.tensors import as_array, as_tensor, is_dtensor
from updaters.interop.torch.twins import slot_keys
from updaters.state import coding
from updaters.state.buffers import Buffers
from updaters.state.catalog import Parameter
from updaters.training.run import Run

CODES = "_8bit"  # ends the key of a slot that is stored so
PER_WEIGHT_KEYS = {
    "master": "master_weights",
    "average": "average_weights",
    "accumulator": "accumulated_gradients",
}


class ParameterState(dict[str, Any]):
    """Its keys are torch's names for the slots. The rule's own names read the same tensors.

    A slot in 8 bits has its codes under a key of their own, and its name gives a read-only copy.
    """

    torch_keys: Mapping[str, str] = {}
    decoded: Callable[[], dict[str, Tensor]]

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        if super().__contains__(key := self.torch_keys.get(key, key)):
            return self[key]
        with torch.inference_mode():
            return self.decoded()[key].clone()

    def __contains__(self, key: Any) -> bool:
        own = self.torch_keys.get(key, key)
        return any(map(super().__contains__, (key, own, f"{own}{CODES}")))

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def state_keys(rule: UpdaterConfig) -> set[str]:
    """All that the run may keep in a parameter's state."""
    keys = slot_keys(rule)
    return {
        "step",
        *PER_WEIGHT_KEYS.values(),
        *rule.scalars(),
        *(keys.get(x, x) + end for x in rule.slots() for end in ("", CODES)),
    }


def arrays_of(buffers: Buffers, name: str) -> dict[str, tuple[str | None, Array]]:
    """By torch's key: the slot, if it is one, and the values of each array of a parameter's state."""
    part, keys = buffers.parts[name], slot_keys(buffers.catalog[name].updater)
    return {
        **{keys.get(slot, slot): (slot, flat) for slot, flat in part.slots.items()},
        **{PER_WEIGHT_KEYS[kind]: (None, flat) for kind, flat in part.per_weight.items()},
    }


def tensors_of(
    run: Run, lent: Lent, prepare: Callable[[Array], Array] = lambda x: x, decode: bool = False
) -> dict[str, Tensor]:
    """A parameter's state. A slot that another rank has a part of is flat, unless it is a DTensor."""
    entry, first = run.catalog[lent.name], run.clocks.ranges[lent.name].start
    tensors = {"step": as_tensor(prepare(run.clocks.counts[first, ...]))}
    for key, (slot, flat) in arrays_of(run.buffers, lent.name).items():
        if slot is not None and entry.slots[slot].is_coded:
            if not decode:
                tensors[key + CODES] = lent.shaped_codes(prepare(flat))
                continue
            flat = run.buffers.values_of(lent.name, slot)
        if slot is not None and entry.is_aside(slot) and flat.size:
            tensors[key] = as_tensor(entry.slots[slot].geometry.view(prepare(flat)))
        elif flat.size == lent.flat.size and not entry.is_aside(slot):
            tensors[key] = lent.shaped(prepare(flat))
        else:
            tensors[key] = as_tensor(prepare(flat))
    for column, scalar in enumerate(entry.updater.scalars()):
        tensors[scalar] = as_tensor(prepare(run.clocks.scalars[first, column, ...]))
    return tensors


def assignment(
    buffers: Buffers, lent: Lent, values: Mapping[str, Any], saved: Parameter | None = None
) -> Callable[[Run], None]:
    """Checks new values by torch's keys, and gives what puts them in. None starts one afresh.

    `saved` says how any codes among them are laid out, if not as here.
    """
    entry, part = buffers.catalog[lent.name], buffers.parts[lent.name]
    arrays, initial = arrays_of(buffers, lent.name), {"step": 0, **entry.updater.scalars()}
    copies, fresh, numbers = [], {}, {}
    for key, value in values.items():
        if not isinstance(key, str):
            continue
        where = f"the state {key!r} of {lent.name!r}"
        key, are_codes = key.removesuffix(CODES), key.endswith(CODES)
        if key in arrays and value is not None:
            slot, flat = arrays[key]
            if not isinstance(value, Tensor):
                raise LayoutError(f"{where}: expected a tensor, got {brief(value)}.")
            if slot is not None and are_codes:
                copies.append((flat, _codes(buffers, lent, slot, value, where, saved or entry)))
                continue
            new = _laid_out(buffers, lent, slot, value, where)
            if slot is not None and entry.slots[slot].is_coded:
                coding.assign(entry.slots[slot], codes := np.empty_like(flat), new)
                new = codes
            copies.append((flat, new))
        elif key in arrays and (slot := arrays[key][0]) is not None:
            fresh[slot] = arrays[key][1]
        elif key in initial and key not in arrays:
            with located(where):
                number = initial[key] if value is None else to_number(value)
                numbers[key] = to_whole_number(number, least=0) if key == "step" else number

    def assign(run: Run) -> None:
        coding.initialize(
            entry.slots, fresh, part.precise_weights if fresh else None, len(part.piece)
        )
        for flat, new in copies:
            if (
                device_of(flat)
                or device_of(new)
                or flat.__array_interface__ != new.__array_interface__
            ):
                flat[:] = new
        clocks = run.clocks.ranges[lent.name]
        for column, key in enumerate(initial, start=-1):
            table = run.clocks.counts if key == "step" else run.clocks.scalars[:, column]
            # A value that is as it was leaves the clocks of added rows alone.
            if key in numbers and numbers[key] != table[clocks.start]:
                table[clocks.start : clocks.stop] = numbers[key]

    return assign


def _laid_out(buffers: Buffers, lent: Lent, slot: str | None, value: Any, where: str) -> Array:
    entry, part = buffers.catalog[lent.name], buffers.parts[lent.name]
    if slot is None or not entry.is_aside(slot):
        if len(part.piece) < part.held.size and value.shape == (len(part.piece),):
            return as_array(value, where)  # this rank's share
        return lent.flattened(value, where)[part.piece.start - part.held_from :][: len(part.piece)]
    geometry, size = entry.slots[slot].geometry, part.slots[slot].size
    array = as_array(value.full_tensor() if is_dtensor(value) else value, where)
    if array.shape != geometry.shape and (size or array.size):
        raise LayoutError(f"{where}: expected the shape {geometry.shape}, got {array.shape}.")
    return geometry.flatten(array)[:size] if size else array.reshape(-1)[:0]


def _codes(
    buffers: Buffers, lent: Lent, slot: str, value: Any, where: str, saved: Parameter
) -> Array:
    """What to store for a slot that comes in 8 bits, as a whole or as this rank's piece."""
    piece, stored = buffers.parts[lent.name].piece, buffers.parts[lent.name].slots[slot]
    here, there = buffers.catalog[lent.name].slots[slot], saved.slots.get(slot)
    is_alike = there is not None and (here.geometry, here.encoding) == (
        there.geometry,
        there.encoding,
    )
    if is_dtensor(value):
        value = value.to_local() if is_alike else value.full_tensor()
    codes = as_array(value, where).reshape(-1)
    if (
        there is None
        or not there.is_coded
        or codes.dtype != np.uint8
        or codes.size not in (there.length, *[stored.size] * is_alike)
    ):
        raise LayoutError(f"{where}: these are not the bytes of its 8-bit state.")
    if is_alike:
        return (
            codes if codes.size == stored.size else codes[here.offset(piece.start) :][: stored.size]
        )
    values = here.geometry.flatten(there.geometry.view(coding.values_of(there, codes)))
    coding.assign(here, new := np.empty_like(stored), values[piece.start : piece.stop])
    return new


class States:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._shown: dict[Tensor, dict[str, Tensor]] = {}
        self._shown_by_name: dict[str, dict[str, Tensor]] = {}
        self._plain: list[Tensor] = []
        self._plain_addresses: list[int] = []
        self._addresses: dict[int, int] = {}
        self._of: tuple[object, ...] = ()
        self._seen: list[Any] = []

    def is_stale(self) -> bool:
        """Whether the run has other arrays than those that are shown."""
        return not same(self._of, (self._run.buffers, self._run.clocks))

    def is_edited(self, state: Mapping[Tensor, Any]) -> bool:
        return (
            not same(_contents(state), self._seen)
            or [*map(Tensor.data_ptr, self._plain)] != self._plain_addresses
        )

    def edits(
        self, state: Mapping[Tensor, Any], loan: Loan, reshaped: Collection[str] = ()
    ) -> dict[str, dict[str, Any]]:
        """Copies of what differs from the shown state, by parameter. None is a value that has gone."""
        found: dict[str, dict[str, Any]] = {}
        for tensor, name in loan.names.items():
            own = state.get(tensor) or {}
            if not isinstance(own, Mapping):
                raise LayoutError(f"the state of {name!r}: expected a dict, got {brief(own)}.")
            keys = slot_keys(self._run.catalog[name].updater) if name in self._run.catalog else {}
            given = {key: own[key] for key in own if key not in keys}
            given |= {keys[key]: own[key] for key in own if key in keys}
            shown = self._shown.get(tensor) or self._shown_by_name.get(name, {})
            changed = {
                key: value.clone() if isinstance(value, Tensor) else value
                for key, value in (dict.fromkeys(shown) | given).items()
                if name in reshaped or not self._is_as_shown(value, shown.get(key))
            }
            if name in reshaped:
                changed = {x: changed[x] for x in changed if x not in PER_WEIGHT_KEYS.values()}
            if changed:
                found.setdefault(name, {}).update(changed)
        return found

    def _is_as_shown(self, value: Any, shown: Tensor | None) -> bool:
        if shown is None or value is not shown:
            return False
        return is_dtensor(shown) or shown.data_ptr() == self._addresses[id(shown)]

    def notes(self, state: Mapping[Tensor, Any], tensor: Tensor) -> dict[str, Any]:
        """What the user keeps in a parameter's state, beside what the rule does."""
        shown = self._shown.get(tensor, {})
        return {key: x for key, x in state.get(tensor, {}).items() if key not in shown}

    def all_notes(self, state: Mapping[Any, Any], loan: Loan) -> dict[str, dict[str, Any]]:
        """By parameter, and under "" the entries of the state that belong to none."""
        notes = {name: self.notes(state, lent.tensor) for name, lent in loan.lent.items()}
        notes[""] = {key: x for key, x in state.items() if not isinstance(key, Tensor)}
        return {name: own for name, own in notes.items() if own}

    def set_notes(
        self, state: MutableMapping[Any, Any], loan: Loan, notes: Mapping[str, Any]
    ) -> None:
        for name, own in self.all_notes(state, loan).items():
            for key in own:
                del (state[loan.lent[name].tensor] if name else state)[key]
        for name, own in notes.items():
            if not name or name in loan.lent:
                (state.setdefault(loan.lent[name].tensor, {}) if name else state).update(own)
        self._seen = _contents(state)

    def let_go(self, name: str, keys: Collection[str]) -> None:
        """Tensors that were taken out of the state keep their values, as they may be put back."""
        shown = self._shown_by_name.get(name, {})
        for key in shown.keys() & keys:
            unshare(shown[key])

    def was_replaced(self, state: Mapping[Tensor, Any], loan: Loan, name: str) -> bool:
        """Whether none of a parameter's slots is still the one that was shown."""
        own, shown = state.get(loan.lent[name].tensor) or {}, self._shown_by_name[name]
        return not any(
            x.ndim and key not in PER_WEIGHT_KEYS.values() and self._is_as_shown(own.get(key), x)
            for key, x in shown.items()
        )

    def show(self, state: MutableMapping[Tensor, Any], loan: Loan) -> None:
        run, earlier = self._run, self._shown
        self._shown, self._shown_by_name = {}, {}
        for name, entry in run.catalog.items():
            tensors = self._shown_by_name[name] = (
                {} if entry.idle else tensors_of(run, loan.lent[name])
            )
            for tensor in loan.tensors[name]:
                own, keys = state.get(tensor), slot_keys(entry.updater)
                dropped = {
                    *earlier.get(tensor, ()),
                    *keys,
                    *(state_keys(entry.updater) if tensors else ()),
                }
                notes = {key: x for key, x in (own or {}).items() if key not in dropped}
                if not (tensors or notes):
                    state.pop(tensor, None)
                    continue
                if type(own) is not ParameterState:
                    own = state[tensor] = ParameterState()
                own.clear()
                own.update(tensors | notes)
                own.torch_keys, self._shown[tensor] = keys, tensors
                own.decoded = partial(tensors_of, run, loan.lent[name], decode=True)
        shown = [x for tensors in self._shown.values() for x in tensors.values()]
        self._plain = [x for x in shown if not is_dtensor(x)]
        self._plain_addresses = [*map(Tensor.data_ptr, self._plain)]
        self._addresses = dict(zip(map(id, self._plain), self._plain_addresses, strict=True))
        self._of, self._seen = (run.buffers, run.clocks), _contents(state)


def _contents(state: Mapping[Tensor, Any]) -> list[Any]:
    try:
        return [*state, *chain.from_iterable(map(dict.values, state.values()))]
    except TypeError:  # some entry is no dict
        return [*state, *state.values()]
