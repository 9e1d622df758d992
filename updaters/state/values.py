"""Reads a layout off the user's arrays: their shapes, orders, dtype and ties."""

from typing import NamedTuple

import numpy as np

from updaters.arrays import FLOATS, Array, DType, Geometry, address, is_float
from updaters.errors import LayoutError, brief, listed
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog, ConfigLike, check_names
from updaters.state.nesting import Nested, dotted


class InitialValues(NamedTuple):
    catalog: Catalog
    arrays: dict[str, Array]

    @property
    def dtypes(self) -> dict[str, DType]:
        return {name: array.dtype for name, array in self.arrays.items()}


def initial_values(
    config: ConfigLike, nested: Nested, like: Buffers | None = None
) -> InitialValues:
    """`like` is the run that they replace, which may have several dtypes and dormant parameters."""
    mixed = like is not None and not like.shelves.is_plain
    check_names(params := dotted(nested))
    arrays: dict[str, Array] = {}
    tied: dict[str, str] = {}
    first_names: dict[object, str] = {}
    for name, given in params.items():
        known = like.dtypes.get(name) if like is not None else None
        array = _as_array(name, given, known)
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
    if len(examples) > 1 and not mixed:
        found = ", ".join(f"{name!r} is {dtype}" for dtype, name in examples.items())
        raise LayoutError(f"the parameters must share one dtype, but {found}. Convert them to one.")
    shapes = {name: array.shape for name, array in arrays.items()}
    order = {name: Geometry.of(array).axes for name, array in arrays.items()}
    dormant = arrays.keys() & like.catalog.dormant if like is not None else set()
    dormant |= {name for name, array in arrays.items() if not is_float(array.dtype)}
    catalog = Catalog(config, shapes, order, tied, dormant=dormant)
    catalog.check_patterns(None if like is None else like.catalog)
    return InitialValues(catalog, arrays)


def _as_array(name: str, given: object, known: DType | None) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LayoutError(
            f"parameter {name!r}: expected an array, got {brief(given)} ({error})."
        ) from None
    if array.dtype.kind not in "biufcV":
        raise LayoutError(
            f"parameter {name!r}: expected a dense array of numbers, got {brief(given)}."
        )
    if not is_float(array.dtype) and (known is None or known != array.dtype):
        raise LayoutError(
            f"parameter {name!r}: expected one of the dtypes {listed(FLOATS)}, got {array.dtype}. "
            "Convert it with astype."
        )
    return array
