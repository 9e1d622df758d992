"""One parameter as a flat array, and conversions between such arrays and tensors of its shape."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from updaters.arrays import Array, Geometry, address, device_of, is_float
from updaters.config.blocks import Blocks, bytes_for
from updaters.config.structure import Structure
from updaters.errors import LayoutError
from updaters.interop.torch.arrays import (
    as_tensor,
    is_dtensor,
    is_plain_array,
    local_of,
    memory_of,
    obstacle,
    resolved,
)
from updaters.state.parameter import Spec


class FlatTensor:
    """A parameter as the run steps it: `flat` is the tensor's own memory if possible, and else a copy.

    For a DTensor, it is this rank's shard. A complex tensor counts as a real one whose last axis is twice
    as long.
    """

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor, self._where = name, tensor, f"parameter {name!r}"
        self.look = look_of(tensor)
        self._cut = _cut_of(tensor) if is_dtensor(tensor) else None
        local = local_of(tensor)
        self.obstacle = obstacle(local)
        """Why its values cannot be read. It can then be held, but neither stepped nor saved."""
        if self.obstacle and (tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor)):
            raise LayoutError(f"{self._where} {self.obstacle}.")
        if not (self.obstacle or tensor.is_leaf or tensor.retains_grad):
            raise LayoutError(f"{self._where} is the result of an operation. Pass a leaf tensor.")
        array = np.empty(0, np.uint8) if self.obstacle else self._values(tensor, self._where)
        self.geometry = self._local_geometry = Geometry.of(array)
        self.piece = range(array.size)
        if self._cut is not None and not self.obstacle:
            axis, first = self._cut
            axes = (axis, *(x for x in range(tensor.ndim) if x != axis))
            self._local_geometry = Geometry(array.shape, axes)
            self.geometry = Geometry(tuple(tensor.shape), axes)
            start = first * math.prod(tensor.shape[x] for x in axes[1:])
            self.piece = range(start, start + array.size) or range(0)
        # A tensor that is mapped from a file may be unaligned, which is no reason to copy it.
        self.flat = array.transpose(self._local_geometry.axes).ravel()
        self.memory = None if self.obstacle else memory_of(local, self._where)
        self.is_copy = bool(array.size) and address(self.flat) != address(self.memory)
        self.is_copy |= not self.obstacle and (local.is_neg() or local.is_conj())
        if self.is_copy and tensor.requires_grad and 0 in local.squeeze().stride():
            raise LayoutError(f"{self._where} is expanded, so its values share memory. Clone it.")
        self.can_train = is_float(self.flat.dtype)
        self.is_ordinary = not (
            self.obstacle or self.is_copy or is_dtensor(tensor) or tensor.is_complex()
        )
        """Whether the run sees it just as torch does, so that its gradient needs no conversion."""
        self._is_plain = self.is_ordinary and not device_of(self.flat) and local.is_contiguous()

    def spec(self, has_state: bool, structure: Structure | None) -> Spec:
        # torch's shards may end where no block of 8-bit state does.
        wide = self._cut is not None and not Blocks.of(self.geometry).by_rows
        idle = not (has_state and self.can_train)
        return Spec(self.name, self.geometry, self.flat.dtype, idle, wide, structure)

    def _values(self, tensor: Any, where: str) -> Array:
        """The values that this rank holds, of a tensor shaped like the parameter."""
        own: Any = self.tensor
        if is_dtensor(tensor):
            with torch.no_grad():
                if self._cut is None:
                    tensor = tensor.full_tensor()
                elif (tensor.device_mesh, tensor.placements) == (own.device_mesh, own.placements):
                    tensor = tensor.to_local()
                else:
                    tensor = tensor.redistribute(own.device_mesh, own.placements).to_local()
            tensor = tensor.wait() if hasattr(tensor, "wait") else tensor
        elif self._cut is not None:
            tensor = tensor.narrow(*self._cut, local_of(own).shape[self._cut[0]])
        if tensor.is_complex():
            tensor = resolved(tensor, where).reshape(tensor.shape or 1).contiguous()
            tensor = tensor.view(tensor.dtype.to_real())
        return memory_of(tensor, where)

    def flattened(self, tensor: Tensor, where: str) -> Array:
        """The values of a tensor shaped like the parameter, laid out as `flat` is."""
        if self._is_plain and is_plain_array(tensor) and tensor.shape == self.geometry.shape:
            return tensor.numpy(force=True).ravel()
        if tuple(tensor.shape) not in (tuple(self.tensor.shape), self.geometry.shape):
            raise LayoutError(
                f"{where}: expected the shape {tuple(self.tensor.shape)}, got {tuple(tensor.shape)}."
            )
        if tensor.layout is not torch.strided:
            tensor = tensor.to_dense()
        array = self._values(tensor, where)
        if array.shape != self._local_geometry.shape:
            raise LayoutError(f"{where}: expected {self.tensor.dtype} values, got {tensor.dtype}.")
        return self._local_geometry.flatten(array)

    def shaped(self, flat: Array) -> Tensor:
        """A tensor like the parameter, over an array laid out as `flat` is."""
        own: Any = self.tensor
        tensor = as_tensor(self._local_geometry.view(flat))
        if own.is_complex() and tensor.dtype != torch.bfloat16:
            return tensor.view(tensor.dtype.to_complex()).view(own.shape)
        if self._cut is None:
            return tensor
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(
            tensor, own.device_mesh, own.placements, shape=own.shape, stride=own.stride()
        )

    def shaped_codes(self, codes: Array) -> Tensor:
        """The bytes of an 8-bit slot as a tensor. It is flat, but for a DTensor it is sharded by rows."""
        own: Any = self.tensor
        if self._cut is None:
            return as_tensor(codes)
        from torch.distributed.tensor import DTensor, Shard

        rows, width = own.shape[self._cut[0]], bytes_for(Blocks.of(self.geometry).width)
        placements = [x if x.is_replicate() else Shard(0) for x in own.placements]
        local = as_tensor(codes.reshape(-1, width))
        return DTensor.from_local(
            local, own.device_mesh, placements, shape=torch.Size([rows, width]), stride=(width, 1)
        )

    def refresh(self) -> None:
        """Copy the tensor's values into `flat`, where that is a copy."""
        self.flat[:] = self.flattened(self.tensor, self._where)

    @torch.no_grad()
    def write_back(self) -> None:
        """Copy `flat` back into the tensor, where it is a copy."""
        own: Any = self.tensor
        values = self.shaped(self.flat)
        if is_dtensor(own) and self._cut is None:
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(values, own.device_mesh, own.placements, src_data_rank=None)
        values = local_of(values)
        local_of(own).copy_(values if self.can_train else values.view(own.dtype))


def look_of(tensor: Tensor) -> tuple[object, ...]:
    """A fingerprint that changes when a tensor is moved, cast, transposed or resized."""
    local = local_of(tensor)
    if why := obstacle(local):
        return (why,)
    flags = local.is_neg(), local.is_conj()
    return local.data_ptr(), local.stride(), local.shape, local.dtype, local.device, flags


def _cut_of(tensor: Any) -> tuple[int, int] | None:
    """The axis that a DTensor is sharded along, and the index at which this rank's shard begins.

    None if it is replicated, or sharded in some other way. Each rank then steps the whole of it.
    """
    from torch.distributed.tensor import Shard

    cuts = {number: x for number, x in enumerate(tensor.placements) if not x.is_replicate()}
    if tensor.is_complex() or {type(x) for x in cuts.values()} != {Shard}:
        return None
    axis, *others = {x.dim % tensor.ndim for x in cuts.values()}
    first, length = 0, tensor.shape[axis]
    for number in cuts:
        each = -(-length // tensor.device_mesh.size(number))
        skipped = min(each * tensor.device_mesh.get_local_rank(number), length)
        first, length = first + skipped, min(each, length - skipped)
    return None if others else (axis, first)
