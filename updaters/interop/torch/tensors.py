"""Tensors and numpy arrays over the same memory."""

import numpy as np
import torch

from updaters.arrays import Array, float_dtype, is_bfloat16
from updaters.errors import LayoutError
from updaters.step.sparse import SparseRows


def as_array(tensor: torch.Tensor, where: str) -> Array:
    if not tensor.is_cpu:
        raise LayoutError(
            f"{where} is on {tensor.device}. updaters runs on the CPU: move it there."
        )
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(float_dtype("bfloat16"))
    return tensor.resolve_neg().numpy()


def as_tensor(array: Array) -> torch.Tensor:
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_gradient(gradient: torch.Tensor, name: str) -> Array | SparseRows:
    where = f"the gradient of {name!r}"
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        return SparseRows(
            as_array(gradient._indices()[0], where), as_array(gradient._values(), where)
        )
    return as_array(gradient.to_dense(), where)
