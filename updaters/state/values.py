"""Reads a layout off the user's arrays: their shapes, orders, dtype and ties."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import (
    FLOATS,
    Array,
    DType,
    Geometry,
    address,
    is_float,
)
from updaters.errors import LayoutError, brief, listed
from updaters.state.catalog import Catalog, ConfigLike, check_names


class InitialValues(NamedTuple):
    catalog: Catalog
    dtype: DType
    arrays: dict[str, Array]


def initial_values(config: ConfigLike, params: Mapping[str, Any]) -> InitialValues:
    check_names(params)
    arrays: dict[str, Array] = {}
    tied: dict[str, str] = {}
    first_names: dict[object, str] = {}
    for name, given in params.items():
        array = _as_array(name, given)
        dense = array.size and Geometry.of(array).describes(array)
        first = first_names.setdefault((address(array), array.nbytes) if dense else id(array), name)
        if first == name:
            arrays[name] = array
        elif (array.shape, array.strides) == (arrays[first].shape, arrays[first].strides):
            tied[name] = first
        else:
            raise LayoutError(
                f"{first!r} and {name!r} are different views of the same memory. To tie them, give "
                "the same array and transpose or reshape it in the model; else copy one."
            )
    examples = {array.dtype: name for name, array in arrays.items()}
    if len(examples) > 1:
        found = ", ".join(f"{name!r} is {dtype}" for dtype, name in examples.items())
        raise LayoutError(f"the parameters must share one dtype, but {found}. Convert them to one.")
    shapes = {name: array.shape for name, array in arrays.items()}
    order = {name: Geometry.of(array).axes for name, array in arrays.items()}
    return InitialValues(Catalog(config, shapes, order, tied), next(iter(examples)), arrays)


def _as_array(name: str, given: object) -> Array:
    if isinstance(given, Mapping):
        raise LayoutError(f"parameter {name!r} is a mapping. Flatten it, with dotted names.")
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LayoutError(
            f"parameter {name!r}: expected an array, got {brief(given)} ({error})."
        ) from None
    if not is_float(array.dtype):
        raise LayoutError(
            f"parameter {name!r}: expected one of the dtypes {listed(FLOATS)}, got {array.dtype}. "
            "Convert it with astype."
        )
    return array
