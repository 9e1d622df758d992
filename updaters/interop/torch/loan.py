"""A model's parameters as the run borrows them: stepped where they lie, and followed if they move."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from updaters.arrays import Array, DType, address, allocate, device_of
from updaters.backends.torch import is_fake
from updaters.errors import LayoutError
from updaters.interop.torch.lent import Lent, look_of
from updaters.interop.torch.names import Model
from updaters.interop.torch.tensors import as_tensor, guard, is_dtensor
from updaters.state.catalog import Catalog, ConfigLike

_GRAD, _REQUIRES_GRAD = attrgetter("grad"), attrgetter("requires_grad")


class Loan:
    """It is made anew whenever a tensor has moved."""

    def __init__(self, model: Model) -> None:
        each = {tensor: Lent(name, tensor) for tensor, name in model.names.items()}
        first = _first_of_each_memory(list(each.values()))
        self.lent = {x.name: x for x in each.values() if x.name not in first}
        self.tensors = {name: [x.tensor] for name, x in self.lent.items()}
        """Two tensors over one memory are one parameter, with two gradients."""
        for name, other in first.items():
            self.tensors[other].append(model.parameters[name])
        self.names = {x: name for name, tensors in self.tensors.items() for x in tensors}
        self._tied = {x: self.names[y] for x, y in model.parameters.items() if x not in self.lent}
        self.own_names = dict(model.names)
        self._aliases, self.outside = dict(model.aliases), model.outside
        self.copies = [x for x in self.lent.values() if x.is_copy]
        self._unusual = [x for x in each.values() if not x.is_ordinary]
        self._all = list(each.values())
        self._ordinary = [x.tensor for x in each.values() if x.is_ordinary]
        self._addresses = [*map(Tensor.data_ptr, self._ordinary)]
        self._are_alike = guard(self._ordinary)

    @property
    def dtypes(self) -> dict[str, DType]:
        return {name: x.flat.dtype for name, x in self.lent.items()}

    @property
    def flats(self) -> dict[str, Array]:
        return {name: x.flat for name, x in self.lent.items()}

    @property
    def homes(self) -> dict[str, Any]:
        return {name: device_of(x.flat) for name, x in self.lent.items()}

    def has_moved(self) -> bool:
        doubtful = self._unusual if self._are_alike(*self._ordinary) else self._all
        if doubtful and any(look_of(x.tensor) != x.look for x in doubtful):
            return True
        if doubtful is self._all:
            self._are_alike = guard(self._ordinary)
        return [*map(Tensor.data_ptr, self._ordinary)] != self._addresses

    def catalog(
        self,
        config: ConfigLike,
        awake: Collection[str] = (),
        aliases: Mapping[str, str] | None = None,
    ) -> Catalog:
        """Parameters that need no gradient are dormant, unless they are `awake` already."""
        dormant = [
            name
            for name, x in self.lent.items()
            if not x.can_train or not (name in awake or needs_gradient(self.in_groups(name)))
        ]
        shapes = {name: x.geometry.shape for name, x in self.lent.items()}
        order = {name: x.geometry.axes for name, x in self.lent.items()}
        wide = [name for name, x in self.lent.items() if x.is_cut_within_blocks]
        return Catalog(
            config, shapes, order, self._tied, {**(aliases or {}), **self._aliases}, dormant, wide
        )

    def in_groups(self, name: str) -> list[Tensor]:
        return [x for x in self.tensors[name] if x not in self.outside]

    def mesh(self) -> Any:
        """The largest one that a parameter lies on, if any."""
        found: list[Any] = [x.tensor for x in self._unusual if is_dtensor(x.tensor)]
        return max((x.device_mesh for x in found), key=lambda mesh: mesh.size(), default=None)

    def why_not_one_array(self) -> str | None:
        examples = {x.flat.dtype: name for name, x in self.lent.items()}
        if len(examples) > 1:
            return "but " + ", ".join(f"{name!r} is {dtype}" for dtype, name in examples.items())
        homes = {x.tensor.device: name for name, x in self.lent.items()}
        if len(homes) > 1:
            return "but " + ", ".join(f"{name!r} is on {home}" for home, name in homes.items())
        for name, x in self.lent.items():
            if not x.can_train or is_dtensor(x.tensor) or x.tensor.is_complex():
                return f"but {name!r} is no plain tensor of real floats"
        return None

    def gather(self, catalog: Catalog) -> Array:
        """Point the tensors at one new array. This loan is then out of date."""
        first = next(iter(self.flats.values()))
        flat = allocate(catalog.size, first.dtype, beside=first)
        for name, entry in catalog.items():
            lent, own = self.lent[name], flat[entry.params]
            own[:] = lent.flat
            view = as_tensor(entry.geometry.view(own))
            for tensor in self.tensors[name]:
                # Along an axis of length 1, the stride still tells torch the memory format.
                keeps_strides = own.size and not lent.is_copy
                tensor.data = (
                    view.as_strided(tensor.shape, tensor.stride()) if keeps_strides else view
                )
        return flat


def needs_gradient(tensors: list[Tensor]) -> bool:
    return any(map(_REQUIRES_GRAD, tensors)) or any(g is not None for g in map(_GRAD, tensors))


def _first_of_each_memory(each: list[Lent]) -> dict[str, str]:
    """For each parameter that is just what an earlier one is, that one. Other overlaps are refused."""
    spaces: defaultdict[object, list[tuple[tuple[int, int], Lent, Array]]] = defaultdict(list)
    for lent in each:
        if lent.memory is not None and lent.memory.size and not is_fake(lent.tensor):
            space, memory = _located(lent.memory)
            spaces[space].append((_bounds(memory), lent, memory))
    return {x: y for placed in spaces.values() for x, y in _repeats(placed).items()}


def _located(memory: Array) -> tuple[object, Array]:
    """The space that its addresses are in, and a numpy array at those, which must never be read."""
    if not device_of(memory):
        return None, memory
    tensor = as_tensor(memory)
    interface = {
        "version": 3, "data": (address(memory), True), "typestr": f"V{memory.itemsize}",
        "shape": memory.shape, "strides": memory.strides,
    }  # fmt: skip
    space = tensor.device, tensor.untyped_storage().data_ptr()
    return space, np.asarray(SimpleNamespace(__array_interface__=interface))


def _repeats(placed: list[tuple[tuple[int, int], Lent, Array]]) -> dict[str, str]:
    first: dict[str, str] = {}
    reaching: list[tuple[int, Lent, Array]] = []
    for (start, stop), lent, memory in sorted(placed, key=lambda item: item[0]):
        reaching = [item for item in reaching if item[0] > start]
        for _, other, others_memory in reaching:
            if lent.look == other.look:
                first[lent.name] = other.name
                break
            if np.shares_memory(memory, others_memory):
                raise LayoutError(
                    f"{other.name!r} and {lent.name!r} overlap in memory without being the same view, "
                    "so stepping one would move the other. Clone one, or use one parameter and take "
                    "the view in forward."
                )
        else:
            reaching.append((stop, lent, memory))
    return first


def _bounds(array: Array) -> tuple[int, int]:
    reach = sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
    return address(array), address(array) + reach + array.itemsize
