"""What is known of a rule's slots, beyond their names."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from updaters.arrays import Array, Geometry, Shape
from updaters.config.updater import FROM_WEIGHTS, Start, TensorRule, UpdaterConfig, state_family
from updaters.errors import ConfigError

# `slots()` gives each slot's initial value. As one of these floats, it also says what the slot
# holds. A plain number says nothing, so nothing is assumed of that slot.


class Mean(float):
    """A decaying mean or sum of signed values, such as a momentum."""


class MeanSquare(float):
    """A decaying measure of size, which the rule divides by."""


class Sum(float):
    """A total of signed values, which forgets nothing."""


class SumOfSquares(float):
    """A measure of size that only grows."""


class Slot(NamedTuple):
    """One array of one parameter's state."""

    initial: float | Start
    geometry: Geometry

    @property
    def never_negative(self) -> bool:
        return isinstance(self.initial, MeanSquare | SumOfSquares)

    @property
    def may_round_to_zero(self) -> bool:
        return isinstance(self.initial, Mean)

    @property
    def must_stay_precise(self) -> bool:
        return self.initial is FROM_WEIGHTS or isinstance(self.initial, Sum | SumOfSquares)


def slots_of(rule: UpdaterConfig, geometry: Geometry) -> dict[str, Slot]:
    """A slot shaped like its parameter lies in memory like it too."""
    initial, shapes = rule.slots(), rule.slot_shapes(geometry.shape)
    for name, shape in () if isinstance(rule, TensorRule) else shapes.items():
        pairs = zip(shape, geometry.shape, strict=False)
        if len(shape) > len(geometry.shape) or any(own not in (1, length) for own, length in pairs):
            raise ConfigError(
                f"{rule.type} gives its slot {name!r} the shape {shape}, which is not the parameter's "
                f"{geometry.shape} with some axes cut to 1. Derive it from TensorRule."
            )
    return {
        name: Slot(initial[name], geometry if shape == geometry.shape else Geometry.ordered(shape))
        for name, shape in shapes.items()
    }


def needs_shape(rule: UpdaterConfig) -> bool:
    return isinstance(rule, TensorRule) or type(rule).slot_shapes is not UpdaterConfig.slot_shapes


def row_axes(rule: UpdaterConfig, shape: Shape, slot: str) -> list[int]:
    """The axes of a slot that have one entry for each row of the parameter.

    A length that merely equals the number of rows proves nothing, so the rule is asked about
    other numbers.
    """
    rows, lengths = shape[0], rule.slot_shapes(shape)[slot]
    for other in (rows + 1, 2 * rows, rows - 1, rows // 2):
        with suppress(Exception):  # a rule may refuse that shape, or lack the slot there
            probed = rule.slot_shapes((other, *shape[1:]))[slot]
            if other != rows:
                pairs = enumerate(zip(lengths, probed, strict=True))
                return [axis for axis, pair in pairs if pair == (rows, other)]
    return [0] if lengths[:1] == (rows,) else []


def shares_state(first: UpdaterConfig, second: UpdaterConfig, shape: Shape) -> bool:
    """Whether one rule can go on from the other's slots and scalars."""

    def meaning(rule: UpdaterConfig) -> object:
        slots, scalars = rule.slot_shapes(shape), list(rule.scalars())
        return (state_family(type(rule)), slots, scalars) if slots or scalars else None

    return meaning(first) == meaning(second)


def initialize_slots(
    rule: UpdaterConfig, slots: Mapping[str, Array], weights: Array | None
) -> None:
    initial = rule.slots()
    for name, slot in slots.items():
        slot[...] = weights if initial[name] is FROM_WEIGHTS else initial[name]
