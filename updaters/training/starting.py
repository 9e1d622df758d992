"""Until a parameter's first update, the weights that it has are its initial ones."""

import numpy as np

from updaters.arrays import Array, device_of, where
from updaters.config.updater import FROM_WEIGHTS
from updaters.state.buffers import Buffers
from updaters.state.catalog import Parameter
from updaters.state.clocks import Clocks
from updaters.state.usage import is_used
from updaters.step.gradients import Gradients


class Starter:
    """Copies them again into what starts at the weights, as they may have been loaded since."""

    def __init__(self, buffers: Buffers, clocks: Clocks) -> None:
        self._buffers, self._clocks = buffers, clocks
        self._averages = bool(buffers.of_kind("average"))
        self._waiting = [
            entry
            for entry in buffers.catalog.values()
            if any(slot.initial is FROM_WEIGHTS for slot in entry.slots.values())
        ]
        self.pending = self._averages or bool(self._waiting)

    def follow(self, gradients: Gradients | None = None) -> None:
        """For the parameters that have these gradients, or else for all."""
        self._averages = self._averages and not self._clocks.counts.any()
        if self._averages:
            self._buffers.restart_average()
        self._waiting = [x for x in self._waiting if 0 in self._clocks.history(x.name).counts]
        for entry in self._waiting:
            if gradients is None or gradients.arrays[entry.number] is not None:
                self._restart_slots(entry)
        self.pending = self._averages or bool(self._waiting)

    def _restart_slots(self, entry: Parameter) -> None:
        part, history = self._buffers.parts[entry.name], self._clocks.history(entry.name)
        following = [name for name, slot in entry.slots.items() if slot.initial is FROM_WEIGHTS]
        fresh: Array | None = None
        if history.row_clocks is not None:
            rows = np.equal(history.counts, 0)[history.row_clocks]
            whole = np.broadcast_to(rows.reshape(-1, *[1] * (len(entry.shape) - 1)), entry.shape)
            fresh = entry.geometry.flatten(whole)[part.piece.start : part.piece.stop]
        elif (not device_of(part.held) and is_used(entry, part.slots)) or (
            "state" in self._buffers.given and len(following) == len(entry.slots)
        ):
            return  # another process or an updater has stepped it, or may have
        for name in following:
            slot, weights = part.slots[name], part.precise_weights
            slot[...] = weights if fresh is None else where(fresh, weights.astype(slot.dtype), slot)
