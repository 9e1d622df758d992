"""ND4J's binary array: two big-endian buffers, the shape info and then the data."""

import math
import struct
from typing import IO

import numpy as np

from updaters.arrays import Array, DType, float_dtype

# Our name for each dtype, and ND4J's flag for it in the shape info.
_DTYPES = {
    "FLOAT": ("float32", 8192),
    "DOUBLE": ("float64", 16384),
    "HALF": ("float16", 4096),
    "BFLOAT16": ("bfloat16", 2048),
}
_COUNT_FORMATS = {
    "JAVACPP": ">i",
    "DIRECT": ">i",
    "HEAP": ">i",
    "LONG_SHAPE": ">q",
    "MIXED_DATA_TYPES": ">q",
}
_MAX_RANK = 32
MAX_HEADER = 1024
_BLOCK = 2**18


def dtype_named(kind: str) -> DType:
    """The dtype that ND4J calls `kind`. Raises ValueError unless it is one of floats."""
    if kind not in _DTYPES:
        raise ValueError(f"expected one of the dtypes {list(_DTYPES)}, got {kind[:20]!r}")
    return float_dtype(_DTYPES[kind][0])


def read_vector(file: IO[bytes], count: int) -> Array:
    """Raises ValueError unless the file holds exactly `count` floats."""
    length, kind = _read_header(file)
    if kind not in ("INT", "LONG") or not 4 <= length <= 2 * _MAX_RANK + 4:
        raise ValueError("it does not begin with an ND4J shape")
    integer = np.dtype(">i4" if kind == "INT" else ">i8")
    rank, *info = np.frombuffer(_exactly(file, length * integer.itemsize), integer).tolist()
    shape, strides = info[:rank], info[rank : 2 * rank]
    length, kind = _read_header(file)
    dtype = dtype_named(kind)
    if length != count or math.prod(shape) != count:
        raise ValueError(f"the configuration implies {count} values, but it holds {length}")
    if [stride for size, stride in zip(shape, strides, strict=True) if size != 1] not in ([], [1]):
        raise ValueError(f"expected a vector, got the shape {shape} with strides {strides}")
    flat = np.empty(count, dtype)
    bits = flat.view(f"u{flat.itemsize}")
    for start in range(0, count, _BLOCK):
        block = bits[start : start + _BLOCK]
        block[:] = np.frombuffer(_exactly(file, block.nbytes), f">u{flat.itemsize}")
    if file.read(1):  # reaching the end also has zipfile check the CRC
        raise ValueError("stray bytes follow its values")
    return flat


def write_vector(file: IO[bytes], flat: Array) -> None:
    kind, flag = next(
        (kind, flag) for kind, (name, flag) in _DTYPES.items() if name == flat.dtype.name
    )
    shape_info = [2, 1, flat.size, 1, 1, flag, 1, ord("c")]  # M2 fails on rank 1
    file.write(_header(len(shape_info), "LONG") + struct.pack(">8q", *shape_info))
    file.write(_header(flat.size, kind))
    bits = flat.view(f"u{flat.itemsize}")
    for start in range(0, flat.size, _BLOCK):
        file.write(bits[start : start + _BLOCK].astype(f">u{flat.itemsize}").tobytes())


def _exactly(file: IO[bytes], length: int) -> bytes:
    if len(data := file.read(length)) < length:
        raise ValueError("it is cut short")
    return data


def _read_header(file: IO[bytes]) -> tuple[int, str]:
    def text() -> str:
        return _exactly(file, int.from_bytes(_exactly(file, 2))).decode()

    count_format = _COUNT_FORMATS.get(text())
    if count_format is None:
        raise ValueError("it is not an ND4J array")
    return struct.unpack(count_format, _exactly(file, struct.calcsize(count_format)))[0], text()


def _header(count: int, kind: str) -> bytes:
    def text(value: str) -> bytes:
        return len(value).to_bytes(2) + value.encode()

    return text("MIXED_DATA_TYPES") + struct.pack(">q", count) + text(kind)
