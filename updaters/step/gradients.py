"""Checks a step's gradients, and notes where they lie."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from updaters.arrays import Array, DType, Footprint, address
from updaters.config.updater import TensorRule
from updaters.errors import GradientError
from updaters.step.sparse import SparseRows, as_gradient, checked_rows, summed
from updaters.step.target import Target


class Gradients(NamedTuple):
    addresses: Array
    """Of each target's gradient, in the target's axis order; 0 where there is none."""
    rows: Mapping[int, Array]
    """The distinct rows of those that are sparse."""
    keep_alive: object = None


def locate(
    targets: Sequence[Target],
    given: Iterable[tuple[int, object]],
    dtype: DType | None = None,
    written: Footprint | None = None,
) -> Gradients:
    """Gradients by target index, which must have `dtype`, or else the targets' own.

    An array that lies in memory as its parameter does is not copied, unless the step would write to it.
    """
    addresses = np.zeros(len(targets), np.int64)
    rows, arrays = {}, []
    for index, gradient in given:
        target = targets[index]
        geometry, where = target.geometry, f"the gradient of {target.name!r}"
        if isinstance(gradient, SparseRows):
            listed, array = checked_rows(
                gradient, dtype or target.gradient_dtype, geometry.shape, where
            )
            if target.settings.frozen:
                continue
            if isinstance(target.settings.updater, TensorRule):
                raise GradientError(
                    f"{where}: {target.settings.updater.type} needs the whole tensor, got "
                    "SparseRows. Pass a dense gradient, or give this parameter an elementwise rule."
                )
            rows[index], array = summed(listed, array)
        elif gradient is None:
            continue
        else:
            array = as_gradient(gradient, dtype or target.gradient_dtype, geometry.shape, where)
        if not geometry.describes(array):
            array = geometry.flatten(array)
        start = address(array)
        if written is not None and written.overlaps(start, array.nbytes):
            start = address(array := geometry.flatten(array).copy())
        addresses[index] = start
        arrays.append(array)
    return Gradients(addresses, rows, arrays)
