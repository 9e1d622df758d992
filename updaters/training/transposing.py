"""Carries a parameter's state over when its axes are in another order, as between torch and flax."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import Array, Geometry, Shape
from updaters.config.matrix import axis_of_slot, inner_axes
from updaters.config.slots import Slot
from updaters.config.structure import Axes
from updaters.errors import LayoutError, brief
from updaters.state.parameter import Parameter
from updaters.state.part import Part
from updaters.training.transfer import Parts, Snapshot, keeps_state

Order = tuple[int, ...]


class Transposition(NamedTuple):
    """A transpose, a reshape and another transpose. Only attention's heads need the reshape."""

    first: Order
    shape: Shape
    then: Order

    @classmethod
    def by(cls, order: Order, old: Shape) -> "Transposition":
        return cls(order, tuple(old[x] for x in order), tuple(range(len(order))))

    def __call__(self, array: Array) -> Array:
        return array.transpose(self.first).reshape(self.shape).transpose(self.then)

    @property
    def order(self) -> Order | None:
        """The old axis of each new one, if no axis is split or merged."""
        return (
            tuple(self.first[x] for x in self.then) if len(self.first) == len(self.then) else None
        )

    def axes(self, old: Axes) -> Axes | None:
        if (order := self.order) is None:
            return None
        return Axes(*(tuple(sorted(map(order.index, each))) for each in old))


def stated(order: Any, old: Shape, new: Shape) -> Transposition:
    """The transposition for a user's order of axes, as `np.transpose` takes it."""
    try:
        axes = np.empty([*range(len(old))]).transpose(order).shape if order is not None else None
    except (TypeError, ValueError):
        axes = None
    if axes is None or tuple(old[x] for x in axes) != new:
        raise LayoutError(
            f"expected an order of the axes of {old} that gives {new}, got {brief(order)}."
        )
    return Transposition.by(axes, old)


def by_axes(old: Shape, then: Axes, new: Shape, now: Axes) -> Transposition | None:
    """The transposition that lines up stacked axes, outputs and inputs, or None if the sizes differ."""
    is_filter = len(then.inputs(len(old))) == len(now.inputs(len(new)))

    def parts(shape: Shape, axes: Axes) -> tuple[Order, list[object]]:
        inputs = axes.inputs(len(shape))
        # Flax has a filter's input channels last, and torch has them first.
        if is_filter and axes.outputs[-1:] == (len(shape) - 1,):
            inputs = inputs[-1:] + inputs[:-1]
        sizes = [[shape[x] for x in each] for each in (axes.stacked, axes.outputs, inputs)]
        exact = [sizes[0], math.prod(sizes[1]), sizes[2] if is_filter else math.prod(sizes[2])]
        return (*axes.stacked, *axes.outputs, *inputs), exact

    (first, sizes), (last, wanted) = parts(old, then), parts(new, now)
    if sizes != wanted or not (old and new):
        return None
    is_same_rank = len(old) == len(new)
    if is_same_rank and [old[x] for x in first] != [new[x] for x in last]:
        return None
    return Transposition(
        first, tuple(new[x] for x in last), tuple(map(last.index, range(len(new))))
    )


def by_values(old: Array, new: Array, guess: Transposition | None) -> Transposition | None:
    """The `guess`, unless the new values are plainly the old ones in another order.

    None stands for no transposition.
    """

    def explains(how: Transposition | None) -> bool:
        moved = old if how is None else how(old)
        if moved.shape != new.shape or not np.array_equal(moved[:1], new[:1]):
            return False
        return np.array_equal(moved, new)

    other = Transposition.by((1, 0), old.shape) if guess is None and old.ndim == 2 else None
    return other if other != guess and explains(other) and not explains(guess) else guess


def arrays_from(
    before: Parameter, after: Parameter, how: Transposition
) -> dict[str, tuple[str, Transposition | None]]:
    """For each array that is carried over: the old array's key, and the transposition to apply to it."""
    found: dict[str, tuple[str, Transposition | None]] = {}
    for key, slot in after.arrays.items():
        is_slot = key.startswith("state/")
        if (
            key == "params"
            or before.idle
            or not (keeps_state(before, after) if is_slot else key in before.arrays)
        ):
            continue
        if (axis := axis_of_slot(after.updater, key[6:]) if is_slot else None) is not None:
            source = key.rstrip("0123456789") + str(_old_inner_axis(before, after, how, axis))
            if (
                source in before.arrays
                and before.arrays[source].geometry.shape == slot.geometry.shape
            ):
                found[key] = source, None
        elif not after.is_aside(key):
            if key in before.arrays and not before.is_aside(key):
                found[key] = key, how
        elif (order := how.order) is not None:  # such as Adafactor's row, which becomes its column
            for source in (key, *before.arrays):
                then = before.arrays.get(source, slot)
                is_aside = source in before.arrays and before.is_aside(source)
                shape = then.geometry.shape if is_aside else ()
                is_alike = len(shape) == len(order) and then.initial == slot.initial
                if is_alike and tuple(shape[x] for x in order) == slot.geometry.shape:
                    found.setdefault(key, (source, Transposition.by(order, shape)))
        if key not in found:
            raise LayoutError(
                f"the slot {key[6:]!r} of {after.updater.type} has no counterpart once the axes have "
                "moved. Give the parameter another rule, or a new name to start afresh."
            )
    return found


def _old_inner_axis(
    before: Parameter, after: Parameter, how: Transposition, axis: int
) -> int | None:
    old, new = (inner_axes(x.settings.axes, len(x.shape)) for x in (before, after))
    if len(old) != len(new):
        return None
    if how.order is not None:
        return old.index(how.order[new[axis]]) if how.order[new[axis]] in old else None
    is_output = new[axis] in after.settings.axes.outputs
    alike = [at for at, x in enumerate(old) if (x in before.settings.axes.outputs) == is_output]
    return alike[0] if len(alike) == 1 else None


def transposed(snapshot: Snapshot, transpositions: Mapping[str, Transposition]) -> Snapshot:
    """A snapshot that transposes these parameters' arrays as it reads them. The names are the new ones."""
    if (plain := snapshot.read) is None:
        return snapshot

    def read(before: Parameter, after: Parameter, wanted: Parts) -> Parts:
        if after.name not in transpositions:
            return plain(before, after, wanted)
        sources = arrays_from(before, after, transpositions[after.name])
        parts, found = plain(before, after, {old: wanted[x] for x, (old, _) in sources.items()}), {}
        for key, (source, move) in sources.items():
            if source in parts:
                array = parts[source].shaped()
                geometry = Geometry.of(array := move(array) if move else array)
                found[key] = Part.whole(Slot(0.0, geometry), geometry.flatten(array))
        return found

    return replace(snapshot, read=read)
