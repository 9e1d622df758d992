"""Reads a model as people write it: arrays in nested mappings and lists, which give dotted names."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from updaters.arrays import FLOATS, Array, DType, Geometry, address, is_float
from updaters.errors import LayoutError, UpdatersError, brief, listed
from updaters.state.parameter import Spec
from updaters.step.sparse import SparseRows

Nested: TypeAlias = Mapping[str, Any] | list[Any] | tuple[Any, ...]
MAX_DEPTH = 32


def is_branch(value: object, depth: int = 0) -> bool:
    """Whether a value nests further: a mapping, or a list of arrays or mappings, but not of numbers."""
    if isinstance(value, list | tuple):
        first = next((item for item in value if item is not None), None)
        has_arrays = any(getattr(x, "ndim", 0) or isinstance(x, SparseRows) for x in value)
        return has_arrays or depth > MAX_DEPTH or is_branch(first, depth + 1)
    return type(value) is not np.ndarray and isinstance(value, Mapping)


def dotted(
    tree: Any, error: type[UpdatersError] = LayoutError, known: Container[str] = ()
) -> dict[Any, Any]:
    """Flatten a nesting into its leaves, by dotted name.

    A top-level key is left as it is, unless it is a number. A list under a `known` parameter's name
    is a leaf, whatever it holds.
    """
    leaves: dict[Any, Any] = {}

    def walk(branch: Any, path: tuple[str, ...]) -> None:
        if len(path) > MAX_DEPTH:
            raise error(f"{brief(path[0])} nests deeper than {MAX_DEPTH} levels, or holds itself.")
        for key, value in branch.items() if isinstance(branch, Mapping) else enumerate(branch):
            if value is None and not isinstance(branch, Mapping):
                continue  # it keeps the place of a layer without parameters
            nests = is_branch(value)
            if (nests or path) and not isinstance(key, str | int):
                raise error(f"expected text or a number as a key, got {brief(key)}.")
            if nests and (isinstance(value, Mapping) or ".".join((*path, str(key))) not in known):
                walk(value, (*path, str(key)))
                continue
            name = ".".join((*path, str(key))) if path or type(key) is int else key
            if name in leaves:
                raise error(f"two values get the dotted name {name!r}. Rename one.")
            leaves[name] = value

    if not is_branch(tree):
        raise error(
            f"expected a mapping by name, or a list of arrays or of mappings, got {brief(tree)}."
        )
    walk(tree, ())
    return leaves


def check_names(parameters: Mapping[Any, Any]) -> None:
    if not parameters:
        raise LayoutError(
            f"expected a mapping from names to parameters, with at least one, got {brief(parameters)}."
        )
    for name in parameters:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise LayoutError(f"expected printable text as a parameter's name, got {brief(name)}.")


class Inputs(NamedTuple):
    """A user's arrays by name, with their specs, and the names that are tied to another."""

    arrays: dict[str, Array]
    specs: list[Spec]
    tied: dict[str, str]


def inputs_of(nested: Nested, earlier: Mapping[str, Spec]) -> Inputs:
    """Read a user's arrays, and find the tied ones.

    `earlier` is the model that this one replaces, if any. A parameter of it may keep a dtype that is
    no float, and stays without state if it had none.
    """
    check_names(params := dotted(nested))
    found = Inputs({}, [], {})
    first_names: dict[object, str] = {}
    for name, given in params.items():
        before = earlier.get(name)
        array = _as_array(name, given, None if before is None else before.dtype)
        geometry = Geometry.of(array)
        dense = array.size and geometry.describes(array)
        first = first_names.setdefault((address(array), array.nbytes) if dense else id(array), name)
        if first == name:
            found.arrays[name] = array
            unallocated = (before is not None and before.unallocated) or not is_float(array.dtype)
            found.specs.append(Spec(name, geometry, array.dtype, unallocated))
        elif array.shape == (same := found.arrays[first]).shape and array.strides == same.strides:
            found.tied[name] = first
        else:
            raise LayoutError(
                f"{first!r} and {name!r} are different views of the same memory. To tie them, give "
                "the same array and transpose or reshape it in the model; else copy one."
            )
    return found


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
