"""Wraps a tensor that numpy cannot reach, with as much of an array's interface as a run needs."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from updaters.arrays import Array, DType, OnDevice, Shape, float_dtype

if TYPE_CHECKING:
    from updaters.backends.torch import TorchDevice

_ON_THE_DEVICE: dict[np.ufunc, Any] = {np.add: torch.add, np.equal: torch.eq}


class _Flags(NamedTuple):
    """The part of `ndarray.flags` that `Geometry` reads."""

    c_contiguous: bool
    f_contiguous: bool
    aligned: bool = True


class DeviceArray(OnDevice, NDArrayOperatorsMixin):
    """A device's tensor that passes for a numpy array.

    Views, copies and assignments stay on the device. All else works on a copy on the host.
    """

    def __init__(self, tensor: torch.Tensor, device: "TorchDevice") -> None:
        self.tensor = tensor
        self.device: TorchDevice = device
        self.dtype: DType = float_dtype(str(tensor.dtype).removeprefix("torch."))
        self.shape: Shape = tuple(tensor.shape)
        self.size, self.ndim, self.itemsize = tensor.numel(), tensor.ndim, tensor.itemsize
        self.nbytes = self.size * self.itemsize

    def _over(self, tensor: torch.Tensor) -> "DeviceArray":
        return DeviceArray(tensor, self.device)

    def _here(self, values: Any) -> torch.Tensor:
        if isinstance(values, DeviceArray):
            return values.tensor.to(self.tensor.device)
        array = np.asarray(values)
        if array.dtype.kind == "f":  # the device may have no float64
            array = array.astype(self.dtype, copy=False)
        return self.device.from_host(array)

    @property
    def address(self) -> int:
        return self.tensor.data_ptr()

    @property
    def strides(self) -> Shape:
        return tuple(step * self.itemsize for step in self.tensor.stride())

    @property
    def flags(self) -> _Flags:
        backwards = self.tensor.permute(tuple(range(self.ndim))[::-1])
        return _Flags(self.tensor.is_contiguous(), backwards.is_contiguous())

    def reshape(self, *shape: Any) -> "DeviceArray":
        return self._over(self.tensor.reshape(*shape))

    def ravel(self) -> "DeviceArray":
        # torch calls one value or none contiguous whatever its stride, yet cannot view it as bytes.
        return self._over(self.tensor.contiguous().as_strided((self.size,), (1,)))

    def transpose(self, axes: Any) -> "DeviceArray":
        return self._over(self.tensor.permute(tuple(axes)))

    def view(self, dtype: Any) -> "DeviceArray":
        return self._over(self.tensor.view(self.device.dtype(np.dtype(dtype))))

    def astype(self, dtype: DType) -> "DeviceArray":
        with torch.inference_mode(False):
            return self._over(self.tensor.to(self.device.dtype(dtype), copy=True))

    def copy(self) -> "DeviceArray":
        return self.astype(self.dtype)

    def zeros(self, size: int, dtype: DType) -> "DeviceArray":
        return self._over(self.device.zeros(size, dtype))

    def where(self, condition: Any, first: Any) -> "DeviceArray":
        return self._over(torch.where(self._here(condition), self._here(first), self.tensor))

    def __getitem__(self, key: Any) -> "DeviceArray":
        return self._over(self.tensor[key])

    def __setitem__(self, key: Any, values: Any) -> None:
        self.tensor[key] = self._here(values).to(self.tensor.dtype)

    def item(self) -> Any:
        return self.tensor.item()

    def tobytes(self) -> bytes:
        return np.asarray(self).tobytes()

    def __len__(self) -> int:
        return len(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Read-only unless a copy is asked for, since a write would never reach the device."""
        if copy is False:
            raise ValueError(f"this array is on {self.device}, so numpy can only have a copy.")
        array = np.asarray(self.device.to_host(self.tensor), dtype)
        array.flags.writeable = bool(copy)
        return array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", [None])
        if ufunc in _ON_THE_DEVICE and all(isinstance(x, DeviceArray) for x in inputs):
            dtype = self.device.dtype(options.get("dtype") or np.result_type(*inputs))
            result = self._over(_ON_THE_DEVICE[ufunc](*(self._here(x).to(dtype) for x in inputs)))
        else:
            on_host = [np.asarray(x) if isinstance(x, DeviceArray) else x for x in inputs]
            result = getattr(ufunc, method)(*on_host, **options)
        if out is None:
            return result
        out[...] = result
        return out

    def __repr__(self) -> str:
        return f"<{self.dtype} values of the shape {self.shape}, on {self.device}>"
