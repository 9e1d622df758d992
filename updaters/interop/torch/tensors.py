"""Tensors and numpy arrays over the same memory."""

import torch

from updaters.arrays import Array
from updaters.backends.torch import TORCH_CPU
from updaters.errors import LayoutError
from updaters.step.sparse import SparseRows


def as_array(tensor: torch.Tensor, where: str) -> Array:
    if not tensor.is_cpu:
        raise LayoutError(
            f"{where} is on {tensor.device}. updaters runs on the CPU: move it there."
        )
    return TORCH_CPU.to_host(tensor)


as_tensor = TORCH_CPU.from_host


def as_gradient(gradient: torch.Tensor, name: str) -> Array | SparseRows:
    where = f"the gradient of {name!r}"
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        # Only torch's private accessors give the rows of a tensor that is not coalesced.
        rows, values = gradient._indices()[0], gradient._values()  # noqa: SLF001
        return SparseRows(as_array(rows, where), as_array(values, where))
    return as_array(gradient.to_dense(), where)
