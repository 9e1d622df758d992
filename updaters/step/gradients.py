"""A step's gradients, checked and laid out as its targets are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from updaters.arrays import Array, Footprint, Geometry
from updaters.config.updater import TensorRule
from updaters.errors import GradientError
from updaters.step.plan import AnyArray, Plan
from updaters.step.sparse import SparseRows, as_gradient, checked_rows
from updaters.step.trace import trace


class Gradients(NamedTuple):
    """The gradients of one step."""

    arrays: Sequence[AnyArray]
    """One for each target, or None. A dense one has no gaps, and lies in the target's axis order:
    it is either shaped, or flat over the target's piece."""
    rows: Mapping[int, Array] = {}
    """For those that are sparse, the row of each of their values. A row may repeat."""
    buffer: Array | None = None
    """The lasting array that they are all views of, if any. An engine may then remember them."""


def checked(
    plan: Plan, given: Iterable[tuple[int, object]], written: Footprint | None = None
) -> Gradients:
    """Gradients on the host, from the user's by target index.

    An array that lies in memory as its parameter does is not copied, unless it is `written`.
    """
    arrays: list[Array | None] = [None] * len(plan.targets)
    rows = {}
    for index, gradient in given:
        target = plan.targets[index]
        geometry, where = target.geometry, f"the gradient of {target.name!r}"
        if isinstance(gradient, SparseRows):
            listed, array = checked_rows(gradient, target.dtype, geometry.shape, where)
            if target.settings.frozen:
                continue
            if not _takes_rows(plan, index):
                clip = " with its clip or constraint" * target.settings.takes_norms
                raise GradientError(
                    f"{where}: {target.settings.updater.type}{clip} needs the whole tensor, got "
                    "SparseRows. Pass a dense gradient, or give this parameter a rule that takes no "
                    "sum across rows."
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


def _takes_rows(plan: Plan, index: int) -> bool:
    if index not in plan.takes_rows:
        target = plan.targets[index]
        if isinstance(target.settings.updater, TensorRule):
            return False
        shape = target.geometry.shape
        traced = trace(plan.recipe(target, target.settings), shape)
        # A single row is the whole tensor, but a shared sum needs all its parameters in one place.
        plan.takes_rows[index] = (
            not traced.shares_sums if shape[0] == 1 else traced.keeps_rows_apart
        )
    return plan.takes_rows[index]
