"""torch's devices, each as a `Device`."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from updaters.arrays import Array, DType, allocate, float_dtype, is_bfloat16, spacing
from updaters.backends import chosen, compiles
from updaters.backends.device_array import DeviceArray
from updaters.backends.reference.engine import ReferenceEngine
from updaters.config.updater import gets_arrays
from updaters.step.plan import Plan
from updaters.step.protocols import Engine

_MOST_PINNED = 2**22  # bytes. A copy from pinned memory does not wait, but torch keeps that memory.


def is_fake(tensor: object) -> bool:
    """Whether it is a FakeTensor. One is stepped like any other, so torch's tools can plan a run."""
    return type(tensor).__name__ == "FakeTensor"  # the class is private


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether numpy can use its memory. With "triton", even a CPU tensor goes a GPU's way."""
    return not is_fake(tensor) and tensor.is_cpu and chosen() != "triton"


class _Torch:
    """What all of torch's devices have in common."""

    @cached_property
    def namespace(self) -> Any:
        import array_api_compat.torch

        return array_api_compat.torch

    def dtype(self, dtype: DType) -> Any:
        return getattr(torch, dtype.type.__name__.rstrip("_"))

    def spread(self, rows: torch.Tensor, arrays: Sequence[torch.Tensor]) -> None:
        torch.split_with_sizes_copy(
            rows.reshape(-1), [rows.shape[1]] * len(arrays), out=list(arrays)
        )


class TorchCpu(_Torch):
    """torch's CPU. Its `to_host` wraps a tensor of another device as a `DeviceArray`."""

    def zeros(self, size: int, dtype: DType) -> torch.Tensor:
        return self.from_host(allocate(size, dtype))  # torch.zeros would touch every page

    def count_up(self, size: int) -> torch.Tensor:
        return torch.arange(size, dtype=torch.int32)

    def from_host(self, array: Array | DeviceArray) -> torch.Tensor:
        if isinstance(array, DeviceArray):
            return array.tensor.detach()
        if not array.flags.writeable or min(array.strides, default=0) < 0:  # torch has neither
            array = array.copy("K")
        if is_bfloat16(array.dtype):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def to_host(self, array: torch.Tensor) -> Array:
        tensor = array.detach().resolve_neg()
        return (
            _shared(tensor)
            if is_on_host(tensor)
            else cast(Array, DeviceArray(tensor, torch_device(tensor.device)))
        )

    def adopt(self, array: torch.Tensor) -> torch.Tensor:
        return array.cpu()

    def in_float64(self, array: torch.Tensor) -> torch.Tensor:
        return array.double()

    def as_rows(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor | None:
        if (distance := spacing([*map(torch.Tensor.data_ptr, arrays)])) is None:
            return None
        first = self.to_host(arrays[0])  # torch would see only this one's part of the buffer
        rows = as_strided(first.view(np.uint8), (len(arrays), first.nbytes), (distance, 1))
        return self.from_host(rows.view(first.dtype))

    def engine(self, plan: Plan) -> Engine:
        if not compiles():
            return ReferenceEngine(plan, self)
        from updaters.backends.cpu.engine import CpuEngine
        from updaters.backends.cpu.torch_threads import torch_threads

        return CpuEngine(plan, self, torch.Tensor.data_ptr, torch_threads)


TORCH_CPU = TorchCpu()


class TorchDevice(_Torch):
    """A torch device other than the CPU. All its work goes onto the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.place, self.has_float64 = device, device.type != "mps"

    def __str__(self) -> str:
        return str(self.place)

    def __reduce__(self) -> Any:
        return torch_device, (self.place,)

    def zeros(self, size: int, dtype: DType) -> torch.Tensor:
        with torch.inference_mode(False):  # or no later step could change them
            return torch.zeros(size, dtype=self.dtype(dtype), device=self.place)

    def count_up(self, size: int) -> torch.Tensor:
        return torch.arange(size, dtype=torch.int32, device=self.place)

    def from_host(self, array: Array) -> torch.Tensor:
        if not array.ndim:  # a copy would wait for the device
            return torch.full((), array.item(), dtype=self.dtype(array.dtype), device=self.place)
        tensor = TORCH_CPU.from_host(array)
        is_quick = self.place.type == "cuda" and array.nbytes <= _MOST_PINNED
        if is_quick and not is_fake(tensor):
            return tensor.pin_memory().to(self.place, non_blocking=True)
        return tensor.to(self.place, copy=True)

    def to_host(self, array: torch.Tensor) -> Array:
        return _shared(array.detach().to("cpu", copy=True))

    def fetch(self, array: torch.Tensor) -> Callable[[], Array]:
        """Begin a copy to the host. What it returns waits for that alone, and not for later work."""
        if self.place.type != "cuda":
            return partial(self.to_host, array)
        copy = array.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream(self.place).record_event()
        return lambda: done.synchronize() or _shared(copy)

    def adopt(self, array: torch.Tensor) -> torch.Tensor:
        return array if array.device == self.place else array.to(self.place)

    def in_float64(self, array: torch.Tensor) -> torch.Tensor:
        return (array if self.has_float64 else array.cpu()).double()

    def as_rows(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor | None:
        distance = spacing([int(x.storage_offset()) for x in arrays])
        if distance is None or len({id(x.untyped_storage()) for x in arrays}) > 1:
            return None
        return arrays[0].as_strided((len(arrays), len(arrays[0])), (distance, 1))

    def engine(self, plan: Plan) -> Engine:
        stepped = [target for target in plan.targets if not target.settings.frozen]
        if not self.has_float64 or any(
            x.device is not self or gets_arrays(x.settings.updater) for x in stepped
        ):
            return ReferenceEngine(plan, self)
        wanted = chosen() == "triton" or (chosen() != "reference" and self.place.type == "cuda")
        if not wanted or is_fake(stepped[0].weights):
            return ReferenceEngine(plan, self, self.fetch)
        from updaters.backends.triton.engine import TritonEngine

        return TritonEngine(plan, self)


@cache
def torch_device(device: torch.device) -> TorchDevice:
    return TorchDevice(device)


def _shared(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(float_dtype("bfloat16"))
    return tensor.numpy()
