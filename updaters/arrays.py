"""How arrays lie in memory: dtypes, axis order, and checks that an array can be used in place."""

import math
import mmap
import operator
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from updaters.errors import LayoutError, brief

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = str | Sequence[int]

FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
BYTE = np.dtype("uint8")
FLOATS = ("float32", "float64", "float16", "bfloat16")

MAX_RANK = 32
_CACHE_LINE = 64


def float_dtype(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # it takes longer to import than all the rest

        return cast(DType, np.dtype(ml_dtypes.bfloat16))
    return np.dtype(name)


def is_bfloat16(dtype: DType) -> bool:
    return bool(dtype.type.__name__ == "bfloat16")


def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64, FLOAT16) or is_bfloat16(dtype)


def is_finite(array: Array) -> bool:
    """Whether all values are finite, checked without a temporary of the array's size."""
    blocks = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=2**16)
    return all(np.isfinite(block).all() for block in blocks)


def converted(array: Array, dtype: DType, name: str) -> Array:
    """The array in another float dtype. Raises if a finite value would overflow."""
    with np.errstate(over="ignore"):
        new = array.astype(dtype, copy=False)
    if not is_finite(new) and (np.isfinite(new) != np.isfinite(array)).any():
        raise LayoutError(f"{name!r} has values beyond the range of {dtype}. Choose a wider dtype.")
    return new


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on values of `dtype` is done in."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


class OnDevice:
    """Stands in for an `Array` whose memory is on another device. `DeviceArray` has the rest."""

    device: Any
    """The `Device` that it is on."""


def device_of(array: object) -> Any:
    """The device that an array is on, or None for the host."""
    return array.device if isinstance(array, OnDevice) else None


def where(condition: Array, first: Array, second: Any) -> Array:
    """`np.where`, on the device of `second`."""
    chosen: Array = (
        second.where(condition, first) if device_of(second) else np.where(condition, first, second)
    )
    return chosen


def allocate(size: int, dtype: DType, beside: Any = None) -> Array:
    """Zeros that start on a cache line, on the device of the array that they are `beside`.

    On the host, a large array takes no memory until it is touched.
    """
    if device_of(beside):
        return cast(Array, beside.zeros(size, dtype))
    raw = np.zeros(size * dtype.itemsize + _CACHE_LINE, np.uint8)
    skip = -address(raw) % _CACHE_LINE
    return raw[skip : skip + size * dtype.itemsize].view(dtype)


def address(array: Any) -> int:
    return int(array.address if device_of(array) else array.ctypes.data)


def spacing(addresses: Sequence[int]) -> int | None:
    """The distance from each to the next, if that is always the same and forwards."""
    distances = {second - first for first, second in pairwise(addresses)}
    return distances.pop() if len(distances) == 1 and min(distances) > 0 else None


def as_shape(shape: int | Sequence[int], where: str) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if len(sizes) <= MAX_RANK and all(size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise LayoutError(
        f"{where}: expected a count or a shape of up to {MAX_RANK} whole numbers from 0, "
        f"got {brief(shape)}."
    )


def as_indices(given: object) -> Array:
    """An array to check further. A ragged list gives one of objects, which no check passes."""
    try:
        return np.asarray(given)
    except ValueError:
        return np.array([None])


class Geometry(NamedTuple):
    """A shape, and the order of its axes in memory, slowest first."""

    shape: Shape
    axes: tuple[int, ...]

    @classmethod
    def ordered(cls, shape: Shape, order: Order = "C") -> "Geometry":
        """`order` is "C", "F", or the axes themselves."""
        ascending = tuple(range(len(shape)))
        if isinstance(order, str):
            axes = {"C": ascending, "F": ascending[::-1]}.get(order.upper())
        else:
            axes = tuple(order) if isinstance(order, Iterable) else None
        if axes is None or tuple(sorted(axes)) != ascending:
            raise LayoutError(
                f"expected the order 'C', 'F' or a permutation of the axes of {shape}, "
                f"got {brief(order)}."
            )
        return cls(shape, axes)

    @classmethod
    def of(cls, array: Array) -> "Geometry":
        """The array's own order if it has no gaps, else C order."""
        if not array.flags.c_contiguous:
            if array.flags.f_contiguous:
                return cls.ordered(array.shape, "F")
            axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            if array.transpose(axes).flags.c_contiguous:
                return cls(array.shape, tuple(axes))
        return cls.ordered(array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, flat: Array) -> Array:
        """The shaped view of a flat array."""
        stored = flat.reshape([self.shape[axis] for axis in self.axes])
        return stored.transpose([self.axes.index(axis) for axis in range(len(self.axes))])

    def describes(self, array: Array) -> bool:
        """Whether `array` lies in memory in this order, without gaps."""
        return array.transpose(self.axes).flags.c_contiguous and array.flags.aligned

    def flatten(self, array: Array) -> Array:
        """The values in this order: a view where the array already lies so, else a copy."""
        ordered = array.transpose(self.axes)
        if device_of(array):
            return ordered.ravel()
        return np.require(ordered, requirements=("C", "A", "E")).reshape(-1)


def check_writable(array: object, where: str) -> Array:
    if not isinstance(array, np.ndarray):
        raise LayoutError(
            f"{where}: expected a numpy array to change in place, got {type(array).__name__}."
        )
    if not array.flags.writeable:
        raise LayoutError(f"{where}: the array is read-only. Pass a writable one.")
    return array


def flat_view(array: object, where: str, geometry: Geometry | None = None) -> Array:
    """The caller's own memory as a flat array, or an error if that would take a copy."""
    array = check_writable(array, where)
    if geometry is None or array.shape != geometry.shape:
        geometry = Geometry.ordered(array.shape)
    if not geometry.describes(array):
        raise LayoutError(
            f"{where}: expected aligned, contiguous memory with axes in the order {geometry.axes}, "
            f"got strides {array.strides}. Using it would need a copy, which the caller would "
            "never see change. Pass a contiguous array, or state its order."
        )
    return geometry.flatten(array)


def owners(array: Any) -> Iterator[Any]:
    """The array, the one that it is a view of, and so on."""
    while array is not None:
        yield array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)


def is_mapped(array: Array) -> bool:
    """Whether it lies in a memory map or in shared memory."""
    return any(isinstance(owner, mmap.mmap) for owner in owners(array))


def share_storage(first: Array, second: Array) -> bool:
    """Whether two flat arrays overlap in memory, or in a file that both map."""

    def in_file(array: Array) -> tuple[object, int]:
        maps = [x for x in owners(array) if isinstance(x, np.memmap) and x.filename]
        if not maps:
            return None, address(array)
        base = maps[-1]
        return os.path.realpath(str(base.filename)), base.offset + address(array) - address(base)

    (file, start), (other_file, other) = in_file(first), in_file(second)
    return file == other_file and max(start, other) < min(
        start + first.nbytes, other + second.nbytes
    )


def _takes_memory(flat: Array) -> bool:
    return bool(flat.size) and not device_of(flat)


class Footprint:
    """The host's memory of some flat arrays that do not overlap each other."""

    def __init__(self, flats: Iterable[Array] = ()) -> None:
        self._places = sorted((address(flat), flat.nbytes) for flat in flats if _takes_memory(flat))

    def overlaps(self, array: Array) -> bool:
        """Whether a contiguous array shares memory with any of them."""
        start = address(array)
        index = bisect_left(self._places, (start + array.nbytes, 0))
        return index > 0 and not device_of(array) and start < sum(self._places[index - 1])


def check_disjoint(flats: Mapping[str, Array]) -> None:
    """Refuse flat arrays that overlap, since writing one would corrupt another."""
    places = sorted(
        (address(flat), flat.nbytes, name) for name, flat in flats.items() if _takes_memory(flat)
    )
    for (start, length, first), (following, _, second) in pairwise(places):
        if following < start + length:
            raise LayoutError(f"{first} and {second} share memory. Give each its own.")
