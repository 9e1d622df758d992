"""torch's `optimizer.state`: live tensors over the run's arrays, whose edits reach the run."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from itertools import chain
from typing import Any

from torch import Tensor

from updaters.arrays import Array
from updaters.config.fields import to_number, to_whole_number
from updaters.config.problems import located
from updaters.config.slots import initialize_slots
from updaters.errors import LayoutError, brief
from updaters.interop.torch.equivalents import slot_keys
from updaters.interop.torch.groups import same
from updaters.interop.torch.lent import Lent
from updaters.interop.torch.loan import Loan
from updaters.interop.torch.tensors import as_array, as_tensor, is_dtensor
from updaters.state.buffers import Buffers
from updaters.training.run import Run

PER_WEIGHT_KEYS = {
    "master": "master_weights",
    "average": "average_weights",
    "accumulator": "accumulated_gradients",
}


class ParameterState(dict[str, Any]):
    """Its keys are torch's names for the slots. The rule's own names read the same tensors."""

    torch_keys: Mapping[str, str] = {}

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self[self.torch_keys[key]]

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or super().__contains__(self.torch_keys.get(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def arrays_of(buffers: Buffers, name: str) -> dict[str, tuple[str | None, Array]]:
    """By torch's key: the slot, if it is one, and the values of each array of a parameter's state."""
    part, keys = buffers.parts[name], slot_keys(buffers.catalog[name].updater)
    return {
        **{keys.get(slot, slot): (slot, flat) for slot, flat in part.slots.items()},
        **{PER_WEIGHT_KEYS[kind]: (None, flat) for kind, flat in part.per_weight.items()},
    }


def tensors_of(
    run: Run, lent: Lent, prepare: Callable[[Array], Array] = lambda x: x
) -> dict[str, Tensor]:
    """A parameter's state. A slot that another rank has a part of is flat, unless it is a DTensor."""
    entry, first = run.catalog[lent.name], run.clocks.ranges[lent.name].start
    tensors = {"step": as_tensor(prepare(run.clocks.counts[first, ...]))}
    for key, (slot, flat) in arrays_of(run.buffers, lent.name).items():
        if slot is not None and entry.is_aside(slot) and flat.size:
            tensors[key] = as_tensor(entry.slots[slot].geometry.view(prepare(flat)))
        elif flat.size == lent.flat.size and not entry.is_aside(slot):
            tensors[key] = lent.shaped(prepare(flat))
        else:
            tensors[key] = as_tensor(prepare(flat))
    for column, scalar in enumerate(entry.updater.scalars()):
        tensors[scalar] = as_tensor(prepare(run.clocks.scalars[first, column, ...]))
    return tensors


def assignment(buffers: Buffers, lent: Lent, values: Mapping[str, Any]) -> Callable[[Run], None]:
    """Checks new values by torch's keys, and gives what puts them in. None starts one afresh."""
    entry, part = buffers.catalog[lent.name], buffers.parts[lent.name]
    arrays, initial = arrays_of(buffers, lent.name), {"step": 0, **entry.updater.scalars()}
    copies, fresh, numbers = [], {}, {}
    for key, value in values.items():
        where = f"the state {key!r} of {lent.name!r}"
        if key in arrays and value is not None:
            slot, flat = arrays[key]
            copies.append((flat, _laid_out(buffers, lent, slot, flat, value, where)))
        elif key in arrays and (slot := arrays[key][0]) is not None:
            fresh[slot] = arrays[key][1]
        elif key in initial and key not in arrays:
            with located(where):
                number = initial[key] if value is None else to_number(value)
                numbers[key] = to_whole_number(number, least=0) if key == "step" else number

    def assign(run: Run) -> None:
        initialize_slots(entry.updater, fresh, part.precise_weights if fresh else None)
        for flat, new in copies:
            if flat.__array_interface__ != new.__array_interface__:
                flat[:] = new
        clocks = run.clocks.ranges[lent.name]
        for column, key in enumerate(initial, start=-1):
            table = run.clocks.counts if key == "step" else run.clocks.scalars[:, column]
            # A value that is as it was leaves the clocks of added rows alone.
            if key in numbers and numbers[key] != table[clocks.start]:
                table[clocks.start : clocks.stop] = numbers[key]

    return assign


def _laid_out(
    buffers: Buffers, lent: Lent, slot: str | None, flat: Array, value: Any, where: str
) -> Array:
    entry, part = buffers.catalog[lent.name], buffers.parts[lent.name]
    if not isinstance(value, Tensor):
        raise LayoutError(f"{where}: expected a tensor, got {brief(value)}.")
    if flat.size < part.held.size and value.shape == flat.shape and not is_dtensor(value):
        return as_array(value, where)  # this rank's share
    if slot is None or not entry.is_aside(slot):
        held = lent.flattened(value, where)
        return held[part.piece.start - part.held_from :][: flat.size]
    geometry, given = entry.slots[slot].geometry, value
    array = as_array(given.full_tensor() if is_dtensor(given) else given, where)  # type: ignore[attr-defined]
    if array.shape != geometry.shape:
        raise LayoutError(f"{where}: expected the shape {geometry.shape}, got {array.shape}.")
    return geometry.flatten(array)[: flat.size]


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

    def set_notes(
        self, state: MutableMapping[Tensor, Any], tensor: Tensor, notes: Mapping[str, Any]
    ) -> None:
        for key in self.notes(state, tensor):
            del state[tensor][key]
        if notes:
            state.setdefault(tensor, {}).update(notes)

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
                dropped = {*earlier.get(tensor, ()), *keys, *tensors}
                notes = {key: x for key, x in (own or {}).items() if key not in dropped}
                if not (tensors or notes):
                    state.pop(tensor, None)
                    continue
                if type(own) is not ParameterState:
                    own = state[tensor] = ParameterState()
                own.clear()
                own.update(tensors | notes)
                own.torch_keys, self._shown[tensor] = keys, tensors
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
