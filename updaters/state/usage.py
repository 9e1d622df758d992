"""What a parameter's state says about its past: whether it is used, and whether it is possible."""

from collections.abc import Mapping

import numpy as np

from updaters.arrays import Array
from updaters.config.slots import Slot
from updaters.config.updater import FROM_WEIGHTS, UpdaterConfig, is_ours
from updaters.errors import LayoutError
from updaters.state.catalog import Parameter

_AT_ONCE = 2**20


def is_used(entry: Parameter, slots: Mapping[str, Array]) -> bool:
    """Whether a slot that starts at a number has left it. Of coded ones, only zero can be told."""
    return any(
        (flat[at : at + _AT_ONCE] != np.array(slot.initial, flat.dtype)).any()
        for name, flat in slots.items()
        if (slot := entry.slots[name]).initial is not FROM_WEIGHTS
        and not (slot.is_coded and slot.initial)
        for at in range(0, flat.size, _AT_ONCE)
    )


def check_possible(
    rule: UpdaterConfig, where: str, declared: Mapping[str, Slot], slots: Mapping[str, Array]
) -> None:
    """For state that the caller says is a run's. A user's rule may have its own use for a slot."""
    for name, flat in slots.items() if is_ours(rule) else ():
        if declared[name].never_negative and (lowest := np.fmin.reduce(flat, initial=0)) < 0:
            raise LayoutError(
                f"the slot {name!r} of {where} holds {float(lowest):.3g}, but {rule.type} never makes "
                "it negative. Most likely a rule was instantiated on a whole layer's slice, which lays "
                "out [m(W,b) | v(W,b)] where the layout means [m(W) | v(W) | m(b) | v(b)]: use "
                "layout.instantiate(layer, view). Or the buffer is from another config, or was never "
                "initialised."
            )
