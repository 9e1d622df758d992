"""What a model's `state_dict` holds beside its parameters: buffers, extra state and the like."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from updaters.checkpoint import extras
from updaters.config.base import differences
from updaters.errors import CheckpointError, LayoutError, listed, warn
from updaters.interop.torch.arrays import as_array, as_tensor, is_dtensor, local_of, obstacle
from updaters.interop.torch.names import Model, clean_names, plain_name

# The keys of dicts that stand for a tensor.
_TENSOR, _SPARSE = "a torch tensor", "a sparse torch tensor"
LEAVE_THEM_OUT = "Pass frozen=False, which leaves out the weights that never trained."
PASS_THE_MODEL = "Pass the module too: ut.Optimizer(params, config, model=model)."


def _stored(value: Any) -> Any:
    if isinstance(value, Tensor) and value.layout in (torch.sparse_coo, torch.sparse_csr):
        rows = value.to_sparse(layout=torch.sparse_coo).coalesce()
        parts = [*map(_stored, (rows.indices(), rows.values())), tuple(rows.shape)]
        return {_SPARSE: value.layout is torch.sparse_csr, "parts": parts}
    if isinstance(value, Tensor):
        whole = value.full_tensor() if is_dtensor(value) else value  # type: ignore[attr-defined]
        return {_TENSOR: str(value.dtype).removeprefix("torch."), "values": as_array(whole, "it")}
    if isinstance(value, Mapping):
        return {key: _stored(item) for key, item in value.items()}
    if type(value) in (list, tuple, torch.Size):
        return (list if type(value) is list else tuple)(map(_stored, value))
    return float(value) if isinstance(value, float) else value


def _is_packed(value: Any) -> bool:
    """Whether a value is in a form of torch's own, as the weights of quantized layers are."""
    if isinstance(value, tuple | list):
        return any(isinstance(x, Tensor) and x.is_quantized for x in value)
    if isinstance(value, Tensor):
        return value.is_quantized or (type(value) is not Tensor and bool(obstacle(local_of(value))))
    return isinstance(value, torch.dtype | torch.ScriptObject)


def revived(value: Any) -> Any:
    """A value that `stored` wrote, with its tensors made again."""
    match value:
        case {"a torch tensor": str(name), "values": np.ndarray() as array}:
            if not isinstance(dtype := vars(torch).get(name), torch.dtype):
                raise CheckpointError(f"the checkpoint has a tensor of the unknown dtype {name!r}.")
            return as_tensor(array.copy()).view(dtype)
        case {"a sparse torch tensor": bool(by_rows), "parts": [_, _, _] as parts}:
            try:
                rows = torch.sparse_coo_tensor(*revived(parts), check_invariants=True).coalesce()
            except (RuntimeError, TypeError) as error:
                raise CheckpointError(f"the checkpoint has a bad sparse tensor: {error}") from None
            return rows.to_sparse_csr() if by_rows else rows
        case dict():
            return {key: revived(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(revived, value))
    return value


def stored(
    values: Mapping[str, Any], where: str, given: Collection[Any] | None = None
) -> dict[str, Any]:
    """The values in the types that a checkpoint holds. Raises for one that it cannot hold.

    For a param group, functions and the values that were `given` may be left out, since the program makes
    them again.
    """
    kept: dict[str, Any] = {}
    for key, value in values.items():
        try:
            extras.check_size({key: value}, where)
            extras.encode(plain := {key: _stored(value)}, where, {})
            kept |= plain
        except LayoutError as error:
            raise CheckpointError(f"cannot save {where}[{key!r}]: {error}") from None
        except CheckpointError:
            if given is None or not (callable(value) or any(value is x for x in given)):
                raise
    return kept


class ModelState:
    """The module's `state_dict` as it is now, without the parameters."""

    def __init__(self, model: Model) -> None:
        self._model, self._module = model, model.module
        module = torch.nn.Module() if model.module is None else model.module
        self._whole = module.state_dict(keep_vars=True)
        held = {id(x) for x in self._whole.values()}
        named = list(module.named_buffers(remove_duplicate=False))
        clean = clean_names(module, named)
        self.buffers = {clean[name]: x for name, x in named if id(x) in held and not obstacle(x)}
        self._unread = {
            id(getattr(x, "num_batches_tracked", x))
            for x in module.modules()
            if getattr(x, "momentum", None) is not None
        }
        known = {*map(id, model.current().values()), *map(id, self.buffers.values())}
        self._other_keys = {
            plain_name(key): key for key, x in self._whole.items() if id(x) not in known
        }

    def _counts(self) -> set[str]:
        """The names of the `num_batches_tracked` buffers that are never read, and that flax lacks."""
        return {plain_name(name) for name, x in self.buffers.items() if id(x) in self._unread}

    def capture(self, frozen: bool) -> dict[str, Any]:
        if self._module is None and (unseen := self._model.beside_parameters()):
            raise CheckpointError(
                "cannot save: the optimizer was given only parameters, and their model may also have "
                f"{listed(unseen)}, which the checkpoint would lack. {PASS_THE_MODEL} To go on from "
                "here, call optimizer.rebuild(model)."
            )
        others = {name: self._whole[key] for name, key in self._other_keys.items()}
        packed = [name for name, x in others.items() if _is_packed(x)]
        if packed and frozen:
            raise CheckpointError(f"cannot save the quantized {listed(packed)}. {LEAVE_THEM_OUT}")
        return {
            "buffers": {name: as_array(x, f"buffer {name!r}") for name, x in self.buffers.items()},
            "others": stored(
                {x: y for x, y in others.items() if x not in packed}, "the model's state_dict"
            ),
            "left_out": packed,
            "is_whole": True,
        }

    def faults(self, saved: Mapping[str, Any]) -> Iterator[str]:
        """Each way in which the saved state does not fit the model.

        Before format 3, a save left out what it could not see or hold.
        """

        def described(arrays: Mapping[str, Any]) -> dict[str, str]:
            return {plain_name(name): f"{x.dtype} of shape {x.shape}" for name, x in arrays.items()}

        if self._module is None:
            if unused := [*saved["buffers"], *saved["others"]]:
                yield f"the optimizer cannot reach the model's {listed(unused)}. {PASS_THE_MODEL}"
            return
        here = described({name: as_array(x, name) for name, x in self.buffers.items()})
        spared = () if saved["is_whole"] else self._counts()
        if saved["is_whole"] or saved["buffers"] or self._model.is_given_whole:
            for name, now, then in differences(here, described(saved["buffers"])):
                if name in spared:
                    continue
                now, then = now or "absent", then or "absent"
                yield f"the buffer {name!r} is {now} in the model, and {then} in the checkpoint"
        others = revived(saved["others"])
        for name in others.keys() - self._other_keys.keys():
            yield f"{name!r} is in the checkpoint, but not in the model's state_dict"
        if saved["is_whole"]:
            for name in self._other_keys.keys() - {*others, *saved["left_out"]}:
                yield f"{name!r} is in the model's state_dict, but not in the checkpoint"

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Any]) -> None:
        if self._module is None:
            return
        arrays = {plain_name(name): array for name, array in saved["buffers"].items()}
        for name, buffer in self.buffers.items():
            if (array := arrays.get(plain_name(name))) is not None and array.size == buffer.numel():
                values = as_tensor(array)
                buffer.copy_(
                    values.view(buffer.dtype) if values.itemsize == buffer.itemsize else values
                )
        if others := revived(saved["others"]):
            # Only the module knows where they go, and it may want its other keys with them.
            self._whole.update({self._other_keys[name]: value for name, value in others.items()})
            self._module.load_state_dict(self._whole, strict=False)
        names = [*map(plain_name, self.buffers), *(self._other_keys.keys() - saved["left_out"])]
        known = {*others, *arrays, *self._counts()}
        if missing := [name for name in names if name not in known]:
            warn(
                f"the checkpoint never held the model's {listed(missing)}, which stay as they are."
            )
