"""A parameter's state as tensors under torch's keys, and such tensors as the run's arrays."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import repeat
from operator import contains
from typing import Any

import numpy as np
from torch import Tensor

from updaters.arrays import Array, address
from updaters.backends.torch import is_fake
from updaters.config.fields import to_number, to_whole_number
from updaters.config.problems import located
from updaters.config.slots import CODES as CODED
from updaters.config.slots import Slot
from updaters.config.updater import UpdaterConfig
from updaters.errors import LayoutError, brief
from updaters.interop.torch.arrays import as_array, as_tensor, is_dtensor
from updaters.interop.torch.flat_tensor import FlatTensor
from updaters.interop.torch.tensors import Tensors
from updaters.interop.torch.twins import SLOT_KEYS, slot_keys
from updaters.state.parameter import Parameter
from updaters.state.part import Part
from updaters.training.run import Run
from updaters.training.transfer import Parts

CODES = "_8bit"  # the suffix of the key of a slot that is stored in 8 bits
PER_WEIGHT_KEYS = {
    "master": "master_weights",
    "average": "average_weights",
    "accumulator": "accumulated_gradients",
}


def state_keys(rule: UpdaterConfig) -> set[str]:
    """All the keys that the run may put into the state of a parameter with this rule."""
    keys = slot_keys(rule)
    slots = (keys.get(x, x) + end for x in rule.slots() for end in ("", CODES))
    return {"step", *PER_WEIGHT_KEYS.values(), *rule.scalars(), *slots}


def torch_keys(parameter: Parameter) -> dict[str, str]:
    """torch's key for each of a parameter's arrays, other than its weights."""
    return _torch_keys(type(parameter.settings.updater).__name__, *parameter.arrays)


@cache
def _torch_keys(rule: str, *keys: str) -> dict[str, str]:
    known = SLOT_KEYS.get(rule, {})
    slots = {key: key.removeprefix("state/") for key in keys if key != "params"}
    return {key: PER_WEIGHT_KEYS.get(key) or known.get(slot, slot) for key, slot in slots.items()}


def tensors_of(
    run: Run,
    view: FlatTensor,
    prepare: Callable[[Array], Array] = lambda x: x,
    decode: bool = False,
) -> dict[str, Tensor]:
    """A parameter's state as tensors, by torch's keys. `prepare` may copy each array."""
    parameter, progress = run.layout[view.name], run.progress
    first = progress.clocks[view.name].start
    tensors = {"step": as_tensor(prepare(progress.counts[first, ...]))}
    tensors |= arrays_as_tensors(parameter, run.memory.parts[view.name], view, prepare, decode)
    for column, scalar in enumerate(parameter.updater.scalars()):
        tensors[scalar] = as_tensor(prepare(progress.scalars[first, column, ...]))
    return tensors


def arrays_as_tensors(
    parameter: Parameter,
    parts: Parts,
    view: FlatTensor,
    prepare: Callable[[Array], Array] = lambda x: x,
    decode: bool = False,
) -> dict[str, Tensor]:
    """A parameter's arrays as tensors. A slot that ranks share is flat, unless it is a DTensor."""
    tensors, keys = {}, torch_keys(parameter)
    for key, part in parts.items():
        if part.slot.is_coded and not decode:
            tensors[keys[key] + CODES] = view.shaped_codes(prepare(part.flat))
            continue
        flat, is_aside = prepare(part.values()), parameter.is_aside(key)
        if is_aside or flat.size != view.flat.size:
            tensors[keys[key]] = as_tensor(
                part.slot.geometry.view(flat) if is_aside and flat.size else flat
            )
        else:
            tensors[keys[key]] = view.shaped(flat)
    return tensors


def clock_in(parameter: Parameter, values: Mapping[str, Any]) -> dict[str, float]:
    """The step count and the rule's scalars among these values, checked. None gives the initial value."""
    numbers = {}
    for key, initial in {"step": 0, **parameter.settings.updater.scalars()}.items():
        if key in values:
            with located(f"the state {key!r} of {parameter.name!r}"):
                number = initial if values[key] is None else to_number(values[key])
                numbers[key] = to_whole_number(number, least=0) if key == "step" else number
    return numbers


class TensorReader:
    """Reads a snapshot's arrays from tensors. `values_of` gives a parameter's, by torch's keys.

    None starts an array afresh, and a key that is left out keeps it as it is.
    """

    def __init__(
        self, run: Run, tensors: Tensors, values_of: Callable[[Parameter], Mapping[str, Any]]
    ) -> None:
        self._tensors, self._values_of = tensors, values_of
        blocks = [x for kind, each in run.memory.blocks.items() if kind != "params" for x in each]
        self._written = [
            range(address(x), address(x) + x.nbytes)
            for x in blocks
            if not is_fake(getattr(x, "tensor", x))
        ]

    def __call__(self, before: Parameter, after: Parameter, wanted: Parts) -> Parts:
        if after.idle:
            return {}
        found, values, view = {}, self._values_of(after), self._tensors.by_name[after.name]
        for key, name in torch_keys(after).items():
            target = wanted[key]
            given = (
                name if values.get(name) is not None or name + CODES not in values else name + CODES
            )
            if given not in values:
                found[key] = target
            elif (value := values[given]) is not None:
                where = f"the state {given!r} of {after.name!r}"
                if not isinstance(value, Tensor):
                    raise LayoutError(f"{where}: expected a tensor, got {brief(value)}.")
                if given == name:
                    part = _values(view, after.is_aside(key), target, value, where)
                else:
                    part = _codes(before.arrays.get(key), target, value, where)
                is_apart = type(value) is Tensor and not any(
                    map(contains, self._written, repeat(value.data_ptr()))
                )
                found[key] = part if is_apart else self._apart(part, target)
        return found

    def _apart(self, part: Part, target: Part) -> Part:
        """Copy a part that lies in the run's own memory, where it could be overwritten before it is read."""
        start = address(part.flat) if self._written else 0
        if not any(start in block for block in self._written):
            return part
        is_alike = (part.flat.dtype, part.piece) == (target.flat.dtype, target.piece)
        is_in_place = is_alike and start == address(target.flat)
        return target if is_in_place else part._replace(flat=part.flat.copy())


def _values(view: FlatTensor, is_aside: bool, target: Part, value: Any, where: str) -> Part:
    slot, piece = target.slot, target.piece
    if slot.encoding in CODED:
        slot = slot._replace(encoding=None)
    if not is_aside:
        if len(piece) < view.flat.size and value.shape == (len(piece),):
            return Part(slot, piece, as_array(value, where))  # this rank's share
        return Part(slot, view.piece, view.flattened(value, where))
    array = as_array(value.full_tensor() if is_dtensor(value) else value, where)
    if array.shape != slot.geometry.shape and (piece or array.size):
        raise LayoutError(f"{where}: expected the shape {slot.geometry.shape}, got {array.shape}.")
    return Part(slot, piece, slot.geometry.flatten(array)) if piece else target


def _codes(saved: Slot | None, target: Part, value: Any, where: str) -> Part:
    """Read a slot that comes in 8 bits, laid out as it was `saved`: whole, or as this rank's piece."""
    is_alike = saved is not None and saved[1:] == target.slot[1:]
    if is_dtensor(value):
        value = value.to_local() if is_alike else value.full_tensor()
    codes = as_array(value, where).reshape(-1)
    if saved is not None and saved.is_coded and codes.dtype == np.uint8:
        if is_alike and codes.size == target.flat.size:
            return Part(saved, target.piece, codes)
        if codes.size == saved.length:
            return Part.whole(saved, codes)
    raise LayoutError(f"{where}: these are not the bytes of its 8-bit state.")
