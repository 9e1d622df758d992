"""torch's CPU tensors as a `Device`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from updaters.arrays import Array, DType, allocate, float_dtype, is_bfloat16, spacing
from updaters.backends import compiles
from updaters.backends.reference.engine import ReferenceEngine
from updaters.step.plan import Plan
from updaters.step.protocols import Engine


class TorchCpu:
    @cached_property
    def namespace(self) -> Any:
        import array_api_compat.torch

        return array_api_compat.torch

    def dtype(self, dtype: DType) -> Any:
        return getattr(torch, dtype.type.__name__.rstrip("_"))

    def zeros(self, size: int, dtype: DType) -> torch.Tensor:
        return self.from_host(allocate(size, dtype))  # torch.zeros would touch every page

    def count_up(self, size: int) -> torch.Tensor:
        return torch.arange(size, dtype=torch.int32)

    def from_host(self, array: Array) -> torch.Tensor:
        if not array.flags.writeable or min(array.strides, default=0) < 0:  # torch has neither
            array = array.copy("K")
        if is_bfloat16(array.dtype):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def to_host(self, array: torch.Tensor) -> Array:
        tensor = array.detach().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(float_dtype("bfloat16"))
        return tensor.numpy()

    def as_rows(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor | None:
        if (distance := spacing([*map(torch.Tensor.data_ptr, arrays)])) is None:
            return None
        first = self.to_host(arrays[0])  # torch would see only this one's part of the buffer
        rows = as_strided(first.view(np.uint8), (len(arrays), first.nbytes), (distance, 1))
        return self.from_host(rows.view(first.dtype))

    def spread(self, rows: torch.Tensor, arrays: Sequence[torch.Tensor]) -> None:
        torch.split_with_sizes_copy(
            rows.reshape(-1), [rows.shape[1]] * len(arrays), out=list(arrays)
        )

    def engine(self, plan: Plan) -> Engine:
        if not compiles():
            return ReferenceEngine(plan, self)
        from updaters.backends.cpu.engine import CpuEngine
        from updaters.backends.cpu.torch_threads import torch_threads

        return CpuEngine(plan, self, torch.Tensor.data_ptr, torch_threads)


TORCH_CPU = TorchCpu()
