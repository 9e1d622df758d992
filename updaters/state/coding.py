"""A slot's values on the host, however they are stored."""

from collections.abc import Mapping

import numpy as np

from updaters.arrays import FLOAT32, Array
from updaters.backends.host import HOST
from updaters.config.blocks import Blocks
from updaters.config.slots import Slot
from updaters.config.updater import FROM_WEIGHTS
from updaters.step import encoding


def values_of(slot: Slot, stored: Array, count: int | None = None) -> Array:
    """Flat: the array itself, or a read-only copy if it is coded. `count` is a piece's length."""
    if not slot.is_coded:
        return stored
    count, blocks = slot.geometry.size if count is None else count, Blocks.of(slot.geometry)
    values: Array = encoding.decoded(
        HOST.namespace, np.asarray(stored), count, blocks, str(slot.encoding)
    )
    values.flags.writeable = False
    return values


def assign(slot: Slot, stored: Array, values: Array) -> None:
    """From the flat values of the same piece, which are rounded to nearest."""
    if slot.is_coded:
        xp = HOST.namespace
        nearest = encoding.nearest(xp, np.ascontiguousarray(values, FLOAT32))
        values = encoding.encoded(xp, nearest, Blocks.of(slot.geometry), str(slot.encoding))
    stored[...] = values


def initialize(
    slots: Mapping[str, Slot], stored: Mapping[str, Array], weights: Array | None, count: int = 0
) -> None:
    """`count` is the length of the piece, which a coded slot does not show."""
    for name, flat in stored.items():
        initial = slots[name].initial
        if slots[name].is_coded and initial:
            assign(slots[name], flat, np.full(count, initial, FLOAT32))
        else:
            flat[...] = weights if initial is FROM_WEIGHTS else initial
