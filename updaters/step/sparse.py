"""Gradients that touch only some rows."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from updaters.arrays import Array, DType, Shape, as_indices, device_of
from updaters.errors import GradientError, brief


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A gradient for some rows of a parameter: `values[i]` belongs to row `indices[i]`.

    Repeated indices are summed first. Rows that are not listed are left wholly alone.
    """

    indices: Any
    values: Any


def as_gradient(given: object, dtype: DType, shape: Shape, where: str) -> Array:
    """An array of exactly this dtype and shape. Python numbers and lists have no dtype to clash."""
    try:
        array = cast(Array, given) if device_of(given) else np.asarray(given)
        if type(given) in (list, tuple, float, int) and array.dtype.kind in "if":
            array = array.astype(dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise GradientError(f"{where}: expected an array, got {brief(given)} ({error}).") from None
    if array.dtype.kind not in "biufcV":
        advice = "Give sparse rows as one SparseRows(indices, values), in which indices may repeat."
        is_sparse = hasattr(given, "nnz") or any(isinstance(x, SparseRows) for x in array.flat[:1])
        raise GradientError(
            f"{where}: expected an array of numbers, got {brief(given)}. {advice * is_sparse}".strip()
        )
    if array.dtype != dtype:
        raise GradientError(
            f"{where}: expected the dtype {dtype}, as the parameter has, got {array.dtype}. "
            "Convert it with astype."
        )
    if array.shape != shape and (array.size or 0 not in shape):
        raise GradientError(f"{where}: expected the shape {shape}, got {array.shape}.")
    return array.reshape(shape) if array.shape != shape else array


def checked_rows(given: SparseRows, dtype: DType, shape: Shape, where: str) -> tuple[Array, Array]:
    if not shape:
        raise GradientError(f"{where}: a scalar has no rows. Pass a dense gradient.")
    rows = as_indices(given.indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise GradientError(
            f"{where}: expected a flat list of integer indices, got {rows.dtype} of shape "
            f"{rows.shape}."
        )
    if rows.size and (rows.min() < 0 or rows.max() >= shape[0]):
        raise GradientError(
            f"{where}: expected row indices from 0 to {shape[0] - 1}, "
            f"got {rows[(rows < 0) | (rows >= shape[0])][0]}."
        )
    values = as_gradient(given.values, dtype, (len(rows), *shape[1:]), f"{where}, values")
    return rows.astype(np.int64, copy=False), values


def added(
    first: object, second: object, dtype: DType, shape: Shape, where: str
) -> Array | SparseRows:
    """The sum of two gradients of one parameter, which is sparse if both are."""
    sparse = [
        checked_rows(g, dtype, shape, where) for g in (first, second) if isinstance(g, SparseRows)
    ]
    if len(sparse) == 2:
        return SparseRows(*map(np.concatenate, zip(*sparse, strict=True)))
    total = np.zeros(shape, dtype)
    for gradient in (first, second):
        if not isinstance(gradient, SparseRows):
            total += as_gradient(gradient, dtype, shape, where)
    for rows, values in sparse:
        np.add.at(total, rows, values)
    return total
