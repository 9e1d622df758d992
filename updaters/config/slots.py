"""What is known of a rule's slots, beyond their names."""

from contextlib import suppress
from typing import NamedTuple

from updaters.arrays import FLOAT32, Array, Geometry, Shape
from updaters.config.blocks import Blocks
from updaters.config.matrix import axes_for, with_axes
from updaters.config.updater import (
    FROM_WEIGHTS,
    Start,
    TensorRule,
    UpdaterConfig,
    gets_arrays,
    state_family,
)
from updaters.errors import ConfigError

# `slots()` gives each slot's initial value. As one of these floats, it also says what the slot
# holds. A plain number says nothing, so nothing is assumed of that slot.


class Mean(float):
    """A slot's initial value that says: it is a decaying mean, and may round to zero in 8 bits."""


class MeanSquare(float):
    """A slot's initial value that says: it is a decaying measure of size, and never negative."""


class Sum(float):
    """A slot's initial value that says: it forgets nothing, and so is never kept in 8 bits."""


class SumOfSquares(float):
    """A measure of size that only grows."""


# The 8-bit codes: without a sign; with one; and with one, where a tiny value may become zero.
CODES = ("unsigned", "signed", "momentum")
_FEWEST_CODED = 4096  # values. Smaller tensors weigh nothing, and many of them are sensitive.


class Slot(NamedTuple):
    """One array of one parameter's state."""

    initial: float | Start
    geometry: Geometry
    encoding: str | None = None
    """Where the state is bytes: "float32", or one of `CODES`."""

    @property
    def is_coded(self) -> bool:
        return self.encoding in CODES

    @property
    def length(self) -> int:
        """In the flat state."""
        return self.offset(self.geometry.size)

    def offset(self, position: int) -> int:
        """Where a piece that begins at this value does, within the slot."""
        if self.is_coded:
            return Blocks.of(self.geometry).offset(position)
        return position * (1 if self.encoding is None else FLOAT32.itemsize)

    def typed(self, stored: Array) -> Array:
        return stored.view(FLOAT32) if self.encoding == "float32" else stored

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


def in_bytes(rule: UpdaterConfig, geometry: Geometry, wide: bool = False) -> dict[str, Slot]:
    """The slots under "8bit". With `wide`, none of them is coded."""

    def encoding(slot: Slot) -> str:
        if (
            wide
            or slot.must_stay_precise
            or slot.geometry != geometry
            or geometry.size < _FEWEST_CODED
        ):
            return "float32"
        if slot.never_negative or slot.may_round_to_zero:
            return "unsigned" if slot.never_negative else "momentum"
        return "float32" if gets_arrays(rule) else "signed"  # it may be a basis, or a count

    return {name: x._replace(encoding=encoding(x)) for name, x in slots_of(rule, geometry).items()}


def starts_at_weights(rule: UpdaterConfig) -> bool:
    return any(initial is FROM_WEIGHTS for initial in rule.slots().values())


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

    return meaning(first) == meaning(with_axes(second, axes_for(first)))
