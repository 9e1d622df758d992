"""A step's gradients, checked and laid out as its targets are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from updaters.arrays import Array, Footprint, Geometry
from updaters.config.updater import TensorRule
from updaters.errors import GradientError
from updaters.step.plan import DeviceArray, Target
from updaters.step.sparse import SparseRows, as_gradient, checked_rows


class Gradients(NamedTuple):
    arrays: Sequence[DeviceArray]
    """One for each target, or None. A dense one has no gaps, and lies in the target's axis order:
    it is either shaped, or flat over the target's piece."""
    rows: Mapping[int, Array] = {}
    """For those that are sparse, the row of each of their values. A row may repeat."""
    buffer: Array | None = None
    """The lasting array that they are all views of, if any. An engine may then remember them."""


def checked(
    targets: Sequence[Target], given: Iterable[tuple[int, object]], written: Footprint | None = None
) -> Gradients:
    """Gradients on the host, from the user's by target index.

    An array that lies in memory as its parameter does is not copied, unless it is `written`.
    """
    arrays: list[Array | None] = [None] * len(targets)
    rows = {}
    for index, gradient in given:
        target = targets[index]
        geometry, where = target.geometry, f"the gradient of {target.name!r}"
        if isinstance(gradient, SparseRows):
            listed, array = checked_rows(gradient, target.dtype, geometry.shape, where)
            if target.settings.frozen:
                continue
            if isinstance(target.settings.updater, TensorRule):
                raise GradientError(
                    f"{where}: {target.settings.updater.type} needs the whole tensor, got "
                    "SparseRows. Pass a dense gradient, or give this parameter an elementwise rule."
                )
            rows[index], geometry = listed, Geometry.ordered(array.shape)
        elif gradient is None:
            continue
        else:
            array = as_gradient(gradient, target.dtype, geometry.shape, where)
        if not geometry.describes(array) or (written is not None and written.overlaps(array)):
            array = geometry.view(geometry.flatten(array).copy())
        arrays[index] = array
    return Gradients(arrays, rows)
