"""What a parameter's state says about its past: whether it is used, and whether it is possible."""

from collections.abc import Mapping

import numpy as np

from updaters.arrays import Array
from updaters.config.updater import FROM_WEIGHTS, is_ours
from updaters.errors import LayoutError, warn
from updaters.state.catalog import Entry

_AT_ONCE = 2**20


def is_used(entry: Entry, slots: Mapping[str, Array]) -> bool:
    """Whether a slot that starts at a number has left it. Of coded ones, only zero can be told."""
    return any(
        (flat[at : at + _AT_ONCE] != np.array(slot.initial, flat.dtype)).any()
        for name, flat in slots.items()
        if (slot := entry.slots[name]).initial is not FROM_WEIGHTS
        and not (slot.is_coded and slot.initial)
        for at in range(0, flat.size, _AT_ONCE)
    )


def check_possible(entry: Entry, slots: Mapping[str, Array]) -> None:
    """For state that the caller says is a run's."""
    for name, flat in slots.items():
        if entry.slots[name].never_negative and (lowest := np.fmin.reduce(flat, initial=0)) < 0:
            message = (
                f"the slot {name!r} of {entry.name!r} holds {float(lowest):.3g}, but "
                f"{entry.updater.type} never makes it negative. Most likely a rule was instantiated "
                "on a whole layer's slice, which lays out [m(W,b) | v(W,b)] where the layout means "
                "[m(W) | v(W) | m(b) | v(b)]: use layout.instantiate(layer, view). Or the buffer is "
                "from another config, or was never initialised."
            )
            if is_ours(entry.updater):
                raise LayoutError(message)
            return warn(message)  # a user's own maths may have another use for an inherited slot
