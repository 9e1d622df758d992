"""What a model's `state_dict` holds beside its parameters: buffers, extra state and the like."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from updaters.checkpoint import extras
from updaters.config.base import differences
from updaters.errors import CheckpointError, LayoutError, listed, warn
from updaters.interop.torch.naming import Model, clean_names, same_name
from updaters.interop.torch.tensors import as_array, as_tensor, is_dtensor, obstacle

_TENSOR = "a torch tensor"  # the key of a dict that stands for one


def stored(value: Any, depth: int = 0) -> Any:
    """In the types that a checkpoint holds, as far as it can be."""
    if isinstance(value, Tensor):
        whole = value.full_tensor() if is_dtensor(value) else value  # type: ignore[attr-defined]
        return {_TENSOR: str(value.dtype).removeprefix("torch."), "values": as_array(whole, "it")}
    if depth <= extras.MAX_DEPTH and isinstance(value, Mapping):
        return {key: stored(item, depth + 1) for key, item in value.items()}
    if depth <= extras.MAX_DEPTH and type(value) in (list, tuple):
        return type(value)(stored(item, depth + 1) for item in value)
    return float(value) if isinstance(value, float) else value


def revived(value: Any) -> Any:
    match value:
        case {"a torch tensor": str(name), "values": np.ndarray() as array}:
            if not isinstance(dtype := vars(torch).get(name), torch.dtype):
                raise CheckpointError(f"the checkpoint has a tensor of the unknown dtype {name!r}.")
            return as_tensor(array.copy()).view(dtype)
        case dict():
            return {key: revived(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(revived, value))
    return value


def storable(values: Mapping[str, Any], lost: list[str]) -> dict[str, Any]:
    """Those that a checkpoint can hold. The others' keys are added to `lost`."""
    kept = {}
    for key, value in values.items():
        try:
            extras.encode({key: (plain := stored(value))}, "", {})
            kept[key] = plain
        except (CheckpointError, LayoutError):
            lost.append(key)
    return kept


class ModelState:
    def __init__(self, model: Model) -> None:
        self._model, self._module = model, model.module
        self._whole = {} if self._module is None else self._module.state_dict(keep_vars=True)
        held = {id(x) for x in self._whole.values()}
        named = (
            [] if self._module is None else list(self._module.named_buffers(remove_duplicate=False))
        )
        clean = {} if self._module is None else clean_names(self._module, named)
        self.buffers = {clean[name]: x for name, x in named if id(x) in held and not obstacle(x)}
        known = {*map(id, model.current().values()), *map(id, self.buffers.values())}
        self._other_keys = {
            same_name(key): key for key, x in self._whole.items() if id(x) not in known
        }

    def capture(self, lost: list[str]) -> dict[str, Any]:
        current = self._model.current()
        if added := [name for name, x in current.items() if x not in self._model.names]:
            warn(
                f"{listed(added)} joined the model later, and are not saved. Use optimizer.rebuild(model)."
            )
        others = storable({name: self._whole[key] for name, key in self._other_keys.items()}, lost)
        buffers = {name: as_array(x, f"buffer {name!r}") for name, x in self.buffers.items()}
        return {"buffers": buffers, "others": others}

    def faults(self, saved: Mapping[str, Any]) -> Iterator[str]:
        def described(arrays: Mapping[str, Any]) -> dict[str, str]:
            return {same_name(name): f"{x.dtype} of shape {x.shape}" for name, x in arrays.items()}

        if self._module is None:
            return
        here = described({name: as_array(x, name) for name, x in self.buffers.items()})
        for name, now, then in differences(here, described(saved["buffers"])):
            now, then = now or "absent", then or "absent"
            yield f"the buffer {name!r} is {now} in the model, and {then} in the checkpoint"
        for name in revived(saved["others"]).keys() - self._other_keys.keys():
            yield f"{name!r} is in the checkpoint, but not in the model's state_dict"

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Any]) -> None:
        if self._module is None:
            if unused := [*saved["buffers"], *saved["others"]]:
                warn(f"{listed(unused)} were not restored. Give the optimizer the model itself.")
            return
        arrays = {same_name(name): array for name, array in saved["buffers"].items()}
        for name, buffer in self.buffers.items():
            buffer.copy_(as_tensor(arrays[same_name(name)]).view(buffer.dtype))
        if others := revived(saved["others"]):
            # Only the module knows where they go, and it may want its other keys with them.
            self._whole.update({self._other_keys[name]: value for name, value in others.items()})
            self._module.load_state_dict(self._whole, strict=False)
        if missing := [name for name in self._other_keys if name not in others]:
            warn(f"the checkpoint lacks the model's {listed(missing)}, which stay as they were.")
