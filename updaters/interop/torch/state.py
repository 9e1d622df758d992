"""torch's `optimizer.state`: live tensors over the run's arrays, whose edits reach the run."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from updaters.errors import LayoutError, brief
from updaters.interop.torch.arrays import is_dtensor, same, unshare
from updaters.interop.torch.state_tensors import (
    CODES,
    PER_WEIGHT_KEYS,
    arrays_as_tensors,
    state_keys,
    tensors_of,
)
from updaters.interop.torch.tensors import Tensors
from updaters.interop.torch.twins import slot_keys
from updaters.training.run import Run


class ParameterState(dict[str, Any]):
    """One parameter's state, under torch's names for the slots. The rule's own names work too.

    A slot in 8 bits has its codes under a key of their own, and its name gives a read-only copy.
    """

    torch_keys: Mapping[str, str] = {}
    assigning: Callable[[str, Any], Any] | None = None
    """Called on each assignment. It returns the value to store."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value if self.assigning is None else self.assigning(key, value))

    def show(
        self,
        values: dict[str, Any],
        torch_keys: Mapping[str, str],
        decoded: Callable[[], dict[str, Tensor]],
        assigning: Callable[[str, Any], Any],
    ) -> None:
        self.clear()
        self.update(values)
        self.torch_keys, self.decoded, self.assigning = torch_keys, decoded, assigning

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


class State:
    """Fills `values`, which is `optimizer.state`, once a user asks for it, and notices their edits.

    The user's own entries there are called notes, and are saved with the run.
    """

    def __init__(self) -> None:
        self.values: Any = defaultdict(dict)
        self.is_shown = False
        """Whether `values` has been filled. Until then, a step need not look for edits."""
        self._shown: dict[str, dict[str, Tensor]] = {}
        self._owners: dict[Tensor, str] = {}
        self._addresses: dict[int, int] = {}
        self._plain: list[Tensor] = []
        self._of: tuple[object, ...] = ()
        self._seen: list[Any] = []
        self._in_place: set[tuple[str, str]] = set()
        """The names and keys of the large tensors that have not been replaced."""
        self._is_unloaded = False

    def use(self, values: Any) -> None:
        """Use the mapping that the user has assigned to `optimizer.state`."""
        self.values = values

    def assigned(self, run: Run, tensors: Tensors, name: str, key: str, value: Any) -> Any:
        """Handle an assignment to a parameter's state, and return the value to store.

        Offloading replaces every large tensor, and the run's memory is then freed, as torch's would be.
        Each tensor that comes back is copied into new memory at once, so that the state never exists
        twice.
        """
        shown, view = self._shown.get(name, {}), tensors.by_name[name]
        if (
            key not in shown
            or value is shown[key]
            or not isinstance(value, Tensor)
            or not value.ndim
        ):
            return value
        if not self._is_unloaded:
            self._in_place.discard((name, key))
            if not self._in_place and not self.is_stale(run) and not run.memory.given:
                self._is_unloaded, self._plain, self._seen = True, [], []
                for own in self._shown.values():
                    own.update({x: None for x, y in own.items() if y is not None and y.ndim})  # type: ignore[misc]
                run.unload()
        elif value.device == view.tensor.device and not self.is_stale(run):
            place = tensors_of(run, view)[key]
            if (type(place), place.shape, place.dtype) == (type(value), value.shape, value.dtype):
                shown[key] = value = place.copy_(value.detach())
                self._addresses[id(place)] = 0 if is_dtensor(place) else place.data_ptr()
        return value

    def is_stale(self, run: Run) -> bool:
        """Whether the run has other arrays than those that are shown."""
        return self.is_shown and not same(self._of, (run.memory, run.progress.counts))

    def is_edited(self) -> bool:
        if self._is_unloaded:
            return True
        addresses = [*map(Tensor.data_ptr, self._plain)]
        return not same(self._contents(), self._seen) or addresses != [*self._addresses.values()]

    def edits(
        self, run: Run, tensors: Tensors, reshaped: Collection[str]
    ) -> dict[str, dict[str, Any]]:
        """What differs from the shown state, by parameter. None is a value that has gone."""
        found: dict[str, dict[str, Any]] = {}
        for tensor, name in tensors.names.items() if self.is_shown else ():
            own, shown = self.values.get(tensor) or {}, self._shown.get(name, {})
            if not isinstance(own, Mapping):
                raise LayoutError(f"the state of {name!r}: expected a dict, got {brief(own)}.")
            keys = slot_keys(run.layout[name].updater) if name in run.layout else {}
            given = {key: own[key] for key in own if key not in keys}
            given |= {keys[key]: own[key] for key in own if key in keys}
            for key, value in (dict.fromkeys(shown) | given).items():
                if key in PER_WEIGHT_KEYS.values() and (value is None or name in reshaped):
                    continue
                if name in reshaped or not self._is_as_shown(value, shown.get(key)):
                    if isinstance(value, Tensor) and not value.ndim:  # it may be a live count
                        value = value.clone()
                    found.setdefault(name, {})[key] = value
        return found

    def _is_as_shown(self, value: Any, shown: Tensor | None) -> bool:
        if shown is None or value is not shown:
            return False
        return is_dtensor(shown) or shown.data_ptr() == self._addresses[id(shown)]

    def was_replaced(self, tensor: Tensor, name: str) -> bool:
        """Whether none of a parameter's slots is still the one that was shown."""
        own = self.values.get(tensor) or {}
        return self.is_shown and not any(
            x is not None
            and x.ndim
            and key not in PER_WEIGHT_KEYS.values()
            and self._is_as_shown(own.get(key), x)
            for key, x in self._shown[name].items()
        )

    def let_go(self, edits: Mapping[str, Collection[str]]) -> None:
        """Give each replaced tensor its own memory, so that it keeps its values if the user holds it."""
        gone = [
            weakref.ref(shown[key])
            for name, keys in edits.items()
            for shown in [self._shown.get(name, {})]
            for key in shown.keys() & keys
            if self._is_as_shown(shown[key], shown[key])
        ]
        self._plain, self._seen = [], []
        for shown in self._shown.values():
            shown.update(dict.fromkeys(shown))  # type: ignore[arg-type]
        for reference in gone:
            if (tensor := reference()) is not None:
                unshare(tensor)

    def notes(self, tensor: Tensor) -> dict[str, Any]:
        """The user's own entries in a parameter's state."""
        shown = self._shown.get(self._owners.get(tensor, ""), {})
        return {key: x for key, x in self.values.get(tensor, {}).items() if key not in shown}

    def all_notes(self, tensors: Tensors) -> dict[str, dict[str, Any]]:
        """Each parameter's notes by name, and under "" the entries that belong to no parameter."""
        if not self.values:
            return {}
        notes = {name: self.notes(x.tensor) for name, x in tensors.by_name.items()}
        notes[""] = {key: x for key, x in self.values.items() if not isinstance(key, Tensor)}
        return {name: own for name, own in notes.items() if own}

    def set_notes(self, tensors: Tensors, notes: Mapping[str, Any]) -> None:
        def holder(name: str) -> Any:
            return self.values.setdefault(tensors.by_name[name].tensor, {}) if name else self.values

        for name, own in self.all_notes(tensors).items():
            for key in own:
                del holder(name)[key]
        for name, own in notes.items():
            if not name or name in tensors.by_name:
                holder(name).update(own)
        self._seen = self._contents()

    def show(self, run: Run, tensors: Tensors) -> None:
        """Fill `values` with tensors over the run's arrays, and keep the user's notes."""
        state, earlier, owners = self.values, self._shown, self._owners
        self._shown, self._owners, self._is_unloaded = {}, dict(tensors.names), False
        references = weakref.ref(self), weakref.ref(run)
        for tensor in owners.keys() - tensors.names.keys():
            state.pop(tensor, None)
        for name, parameter in run.layout.items():
            shown = self._shown[name] = (
                {} if parameter.idle else tensors_of(run, tensors.by_name[name])
            )
            keys = slot_keys(parameter.updater)
            ours = {*earlier.get(name, ()), *keys}
            if shown:
                ours |= state_keys(parameter.updater)
            decoded = partial(_decoded, parameter, references[1], tensors)
            assigning = partial(_assigning, *references, tensors, name)
            for tensor in tensors.sharing[name]:
                notes = {key: x for key, x in (state.get(tensor) or {}).items() if key not in ours}
                if not (shown or notes):
                    state.pop(tensor, None)
                    continue
                if type(state.get(tensor)) is not ParameterState:
                    state[tensor] = ParameterState()
                state[tensor].show(shown | notes, keys, decoded, assigning)
        self._plain = [x for own in self._shown.values() for x in own.values() if not is_dtensor(x)]
        self._in_place = {
            (name, x) for name, own in self._shown.items() for x in own if own[x].ndim
        }
        self._addresses = {id(x): x.data_ptr() for x in self._plain}
        self._of, self._seen = (run.memory, run.progress.counts), self._contents()
        self.is_shown = True

    def _contents(self) -> list[Any]:
        try:
            return [*self.values, *chain.from_iterable(map(dict.values, self.values.values()))]
        except TypeError:  # some entry is no dict
            return [*self.values, *self.values.values()]


def _decoded(parameter: Any, run: Any, tensors: Tensors) -> dict[str, Tensor]:
    parts = run().memory.parts[parameter.name]
    return arrays_as_tensors(parameter, parts, tensors.by_name[parameter.name], decode=True)


def _assigning(state: Any, run: Any, tensors: Tensors, name: str, key: str, value: Any) -> Any:
    return value if run() is None else state().assigned(run(), tensors, name, key, value)
