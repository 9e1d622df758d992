"""Flat views of a torch model's tensors, which the run steps where they lie."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from updaters.arrays import Array, address, allocate, device_of
from updaters.backends.torch import is_fake
from updaters.errors import LayoutError
from updaters.interop.torch.arrays import any_overlap, as_tensor, guard, is_dtensor
from updaters.interop.torch.flat_tensor import FlatTensor, look_of
from updaters.interop.torch.names import Model
from updaters.interop.torch.roles import structures
from updaters.state.layout import ConfigLike, Layout

_GRAD, _REQUIRES_GRAD = attrgetter("grad"), attrgetter("requires_grad")


class Tensors:
    """Flat views of a model's parameters. It is made again when more than their addresses change."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._each = {tensor: FlatTensor(name, tensor) for tensor, name in model.names.items()}
        first = _first_of_each_memory(list(self._each.values()))
        self.by_name = {x.name: x for x in self._each.values() if x.name not in first}
        self.sharing = {name: [x.tensor] for name, x in self.by_name.items()}
        """Each parameter's tensors. Two over one memory are one parameter, with two gradients."""
        for name, other in first.items():
            self.sharing[other].append(model.parameters[name])
        self.names = {x: name for name, tensors in self.sharing.items() for x in tensors}
        self._tied = {
            x: self.names[y] for x, y in model.parameters.items() if x not in self.by_name
        }
        self.own_names, self._aliases = dict(model.names), dict(model.aliases)
        self.outside = model.outside
        self.copies = [x for x in self.by_name.values() if x.is_copy]
        self.unusual = [x for x in self._each.values() if not x.is_ordinary]
        self._ordinary = [x.tensor for x in self._each.values() if x.is_ordinary]
        self._addresses = [*map(Tensor.data_ptr, self._ordinary)]
        self._are_alike = guard(self._ordinary)

    @property
    def flats(self) -> dict[str, Array]:
        return {name: x.flat for name, x in self.by_name.items()}

    def has_moved(self) -> bool:
        are_alike = self._are_alike(*self._ordinary)
        doubtful = self.unusual if are_alike else self._each.values()
        if doubtful and any(look_of(x.tensor) != x.look for x in doubtful):
            return True
        if not are_alike:
            self._are_alike = guard(self._ordinary)
        return [*map(Tensor.data_ptr, self._ordinary)] != self._addresses

    def follow(self) -> dict[str, Array] | None:
        """Remake the views of the tensors that have new memory, as after `p.data = ...`, and return them.

        Returns None if more has changed, or if it takes the whole model to tell.
        """
        tensors = self._ordinary
        if self.unusual or len(self.by_name) < len(tensors) or not self._are_alike(*tensors):
            return None
        addresses = [*map(Tensor.data_ptr, tensors)]
        moved = [tensors[i] for i in np.flatnonzero(np.not_equal(addresses, self._addresses))]
        new = [FlatTensor(self.names[x], x) for x in moved]
        stay = all(
            x.is_ordinary and device_of(x.flat) is device_of(self._each[x.tensor].flat) for x in new
        )
        if not stay or any_overlap(tensors):
            return None
        for x in new:
            self._each[x.tensor] = self.by_name[x.name] = x
        self._addresses = addresses
        return {x.name: x.flat for x in new}

    def reshaped(self, old: "Tensors") -> list[str]:
        """The names of the parameters whose shape or shard differs from that in `old`."""
        return [
            name
            for name, x in self.by_name.items()
            if (then := old.by_name.get(name))
            and (x.geometry.shape, x.piece) != (then.geometry.shape, then.piece)
        ]

    def layout(
        self,
        config: ConfigLike,
        with_state: Collection[str] = (),
        before: Layout | None = None,
        roles: Mapping[str, Any] | None = None,
    ) -> Layout:
        """The layout of these tensors under a config.

        A parameter that needs no gradient gets no state, unless it is among those `with_state`. One that
        had the same shape `before` keeps its role.
        """
        shapes = {name: x.geometry.shape for name, x in self.by_name.items()}
        known = {
            name: x.structure for name, x in (before or {}).items() if shapes.get(name) == x.shape
        }
        if len(known) < len(shapes):
            known = structures(self._model, shapes) | known
        specs = [
            x.spec(name in with_state or needs_gradient(self.in_groups(name)), known.get(name))
            for name, x in self.by_name.items()
        ]
        aliases = {**(before.aliases if before else {}), **self._aliases}
        return Layout.of(config, specs, self._tied, aliases, roles)

    def in_groups(self, name: str) -> list[Tensor]:
        return [x for x in self.sharing[name] if x not in self.outside]

    def mesh(self) -> Any:
        """The largest device mesh that a parameter lies on, if any."""
        found: list[Any] = [x.tensor for x in self.unusual if is_dtensor(x.tensor)]
        return max((x.device_mesh for x in found), key=lambda mesh: mesh.size(), default=None)

    def why_not_one_array(self) -> str | None:
        examples = {x.flat.dtype: name for name, x in self.by_name.items()}
        if len(examples) > 1:
            return "but " + ", ".join(f"{name!r} is {dtype}" for dtype, name in examples.items())
        devices = {x.tensor.device: name for name, x in self.by_name.items()}
        if len(devices) > 1:
            return "but " + ", ".join(
                f"{name!r} is on {device}" for device, name in devices.items()
            )
        for name, x in self.by_name.items():
            if not x.can_train or is_dtensor(x.tensor) or x.tensor.is_complex():
                return f"but {name!r} is no plain tensor of real floats"
        return None

    def gather(self, layout: Layout) -> Array:
        """Move the tensors into one new array, and return it. These views are then out of date."""
        first = next(iter(self.by_name.values())).flat
        flat = allocate(layout.size, first.dtype, beside=first)
        for name, parameter in layout.items():
            old, own = self.by_name[name], flat[parameter.params]
            own[:] = old.flat
            view = as_tensor(parameter.geometry.view(own))
            for tensor in self.sharing[name]:
                # Along an axis of length 1, the stride still tells torch the memory format.
                keeps_strides = own.size and not old.is_copy
                tensor.data = (
                    view.as_strided(tensor.shape, tensor.stride()) if keeps_strides else view
                )
        return flat


def needs_gradient(tensors: list[Tensor]) -> bool:
    return any(map(_REQUIRES_GRAD, tensors)) or any(g is not None for g in map(_GRAD, tensors))


def _first_of_each_memory(each: list[FlatTensor]) -> dict[str, str]:
    """Maps each parameter that is the same view as an earlier one to that one. Other overlaps raise."""
    spaces: defaultdict[object, list[tuple[tuple[int, int], FlatTensor, Array]]] = defaultdict(list)
    for flat in each:
        if flat.memory is not None and flat.memory.size and not is_fake(flat.tensor):
            space, memory = _located(flat.memory)
            spaces[space].append((_bounds(memory), flat, memory))
    return {x: y for placed in spaces.values() for x, y in _repeats(placed).items()}


def _located(memory: Array) -> tuple[object, Array]:
    """An array's address space, and a numpy array at its addresses, which must never be read."""
    if not device_of(memory):
        return None, memory
    tensor = as_tensor(memory)
    interface = {
        "version": 3, "data": (address(memory), True), "typestr": f"V{memory.itemsize}",
        "shape": memory.shape, "strides": memory.strides,
    }  # fmt: skip
    space = tensor.device, tensor.untyped_storage().data_ptr()
    return space, np.asarray(SimpleNamespace(__array_interface__=interface))


def _repeats(placed: list[tuple[tuple[int, int], FlatTensor, Array]]) -> dict[str, str]:
    first: dict[str, str] = {}
    reaching: list[tuple[int, FlatTensor, Array]] = []
    for (start, stop), flat, memory in sorted(placed, key=lambda item: item[0]):
        reaching = [item for item in reaching if item[0] > start]
        for _, other, others_memory in reaching:
            if flat.look == other.look:
                first[flat.name] = other.name
                break
            if np.shares_memory(memory, others_memory):
                raise LayoutError(
                    f"{other.name!r} and {flat.name!r} overlap in memory without being the same view, "
                    "so stepping one would move the other. Clone one, or use one parameter and take "
                    "the view in forward."
                )
        else:
            reaching.append((stop, flat, memory))
    return first


def _bounds(array: Array) -> tuple[int, int]:
    reach = sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
    return address(array), address(array) + reach + array.itemsize
