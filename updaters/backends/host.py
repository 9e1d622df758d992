"""numpy arrays as a `Device`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from updaters.arrays import Array, DType, address, allocate, spacing
from updaters.backends import compiles
from updaters.backends.reference.engine import ReferenceEngine
from updaters.step.plan import Plan
from updaters.step.protocols import Engine


class Host:
    """The CPU, with numpy arrays."""

    @cached_property
    def namespace(self) -> Any:
        import array_api_compat.numpy  # slow to import, and compiled steps never need it

        return array_api_compat.numpy

    def dtype(self, dtype: DType) -> DType:
        return dtype

    def zeros(self, size: int, dtype: DType) -> Array:
        return allocate(size, dtype)

    def count_up(self, size: int) -> Array:
        return np.arange(size, dtype=np.int32)

    def from_host(self, array: Array) -> Array:
        return array

    to_host = adopt = from_host

    def in_float64(self, array: Array) -> Array:
        return array.astype(np.float64, copy=False)

    def as_rows(self, arrays: Sequence[Array]) -> Array | None:
        if (distance := spacing([*map(address, arrays)])) is None:
            return None
        return as_strided(arrays[0], (len(arrays), arrays[0].size), (distance, arrays[0].itemsize))

    def spread(self, rows: Array, arrays: Sequence[Array]) -> None:
        for row, array in zip(rows, arrays, strict=True):
            array[:] = row

    def engine(self, plan: Plan) -> Engine:
        if not compiles():
            return ReferenceEngine(plan, self)
        from updaters.backends.cpu.engine import CpuEngine  # only now is numba imported

        return CpuEngine(plan, self, address)


HOST = Host()
