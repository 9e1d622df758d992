"""Encodes the user's `extra` as msgpack data, with its arrays set aside as buffers."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgpack import ExtType

from updaters.arrays import MAX_RANK, Array
from updaters.checkpoint.container import MAX_MANIFEST
from updaters.checkpoint.records import MAX_ELEMENTS, count_of, dtype_name
from updaters.errors import CheckpointError, brief

MAX_DEPTH = 64
_TUPLE, _BIG_INTEGER, _ARRAY, _SCALAR = 1, 2, 3, 4
_PLAIN = (type(None), bool, float, str, bytes)
_ALLOWED = "None, bool, int, float, str, bytes, list, tuple, dict, numpy arrays and scalars, and JAX arrays"


def check_size(value: object, where: str) -> None:
    """Refuse data too large or too deep for a manifest. A list that recurs is measured only once."""
    known: dict[int, tuple[int, int]] = {}

    def measure(item: Any, depth: int) -> tuple[int, int]:
        """Its least size in bytes, and how deep it nests."""
        if not isinstance(item, Mapping | list | tuple):
            return 1 + (len(item) if isinstance(item, str | bytes) else 0), 0
        if id(item) not in known:
            size, height = len(item), 0
            children = [*item, *item.values()] if isinstance(item, Mapping) else item
            if size <= MAX_MANIFEST and depth <= MAX_DEPTH:
                size = 1
                for child in children:
                    own, nesting = measure(child, depth + 1)
                    size, height = size + own, max(height, nesting + 1)
                    if size > MAX_MANIFEST:
                        break
            known[id(item)] = size, height
        size, height = known[id(item)]
        if size > MAX_MANIFEST or depth + height > MAX_DEPTH:
            raise CheckpointError(
                f"cannot save {where}: it takes over {MAX_MANIFEST // 2**20} MiB, nests deeper than "
                f"{MAX_DEPTH} or holds itself. Keep large data in numpy arrays. Nothing was written."
            )
        return size, height

    measure(value, 0)


def encode(value: object, where: str, buffers: dict[str, Array]) -> Any:
    """The value as msgpack data, with its arrays moved into `buffers`.

    It takes exact types only, since a subclass would come back as something else.
    """
    check_size(value, where)

    def walk(item: Any, path: tuple[object, ...]) -> Any:
        kind = type(item)
        if kind in _PLAIN or (kind is int and _fits(item)):
            return item
        if kind is int:
            return ExtType(
                _BIG_INTEGER, item.to_bytes(item.bit_length() // 8 + 1, "little", signed=True)
            )
        if kind in (list, tuple):
            items = [walk(child, (*path, index)) for index, child in enumerate(item)]
            return items if kind is list else [ExtType(_TUPLE, b""), *items]
        if kind is dict:
            for key in item:
                if not (type(key) is str or (type(key) is int and _fits(key))):
                    raise refusal(path, f"expected str or 64-bit int keys, got {brief(key)}")
            return {key: walk(child, (*path, key)) for key, child in item.items()}
        is_jax = kind.__module__.startswith("jax") and hasattr(item, "dtype")
        if kind in (np.ndarray, np.memmap) or isinstance(item, np.generic) or is_jax:
            if str(item.dtype).startswith("key<"):
                raise refusal(path, "it is a typed random key. Store jax.random.key_data of it")
            array = np.asarray(item)
            if dtype_name(array.dtype) is None or array.ndim > MAX_RANK:
                raise refusal(path, f"cannot store {array.ndim} axes of the dtype {array.dtype}")
            if math.prod(size or 1 for size in array.shape) > MAX_ELEMENTS:
                raise refusal(path, f"the shape {array.shape} could not be loaded")
            name = f"array/{len(buffers)}"
            buffers[name] = np.ravel(array)
            code = _SCALAR if isinstance(item, np.generic) else _ARRAY
            return ExtType(code, json.dumps([name, array.shape]).encode())
        raise refusal(path, f"expected one of {_ALLOWED}, got {kind.__name__}")

    def refusal(path: tuple[object, ...], why: str) -> CheckpointError:
        place = where + "".join(f"[{brief(key)}]" for key in path)
        return CheckpointError(f"cannot save {place}: {why}. Convert it; nothing was written.")

    return walk(value, ())


def decode(value: Any, array_named: Callable[[str], Array], depth: int = 0) -> Any:
    """The inverse of `encode`. Raises ValueError for anything that it does not write."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH}")
    if type(value) in (*_PLAIN, int):
        return value
    if type(value) is list:
        is_tuple = value[:1] == [ExtType(_TUPLE, b"")]
        items = [decode(item, array_named, depth + 1) for item in value[is_tuple:]]
        return tuple(items) if is_tuple else items
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {key: decode(item, array_named, depth + 1) for key, item in value.items()}
    if type(value) is ExtType and value.code == _BIG_INTEGER:
        return int.from_bytes(value.data, "little", signed=True)
    if type(value) is ExtType and value.code in (_ARRAY, _SCALAR) and len(value.data) < 800:
        match json.loads(value.data):
            case [str(name), list(shape)] if all(type(size) is int and size >= 0 for size in shape):
                count_of(shape)
                array = array_named(name).reshape(shape)
                return array[()] if value.code == _SCALAR else array
    raise ValueError(f"it holds {brief(value)}, which is not part of the format")


def _fits(integer: int) -> bool:
    return bool(-(2**63) <= integer < 2**64)
