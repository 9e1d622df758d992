"""Keeps state that starts as a copy of the weights equal to them, until the first update."""

import numpy as np

from updaters.arrays import Array, device_of, where
from updaters.config.slots import starts_at_weights
from updaters.config.updater import FROM_WEIGHTS
from updaters.state.memory import Memory
from updaters.state.parameter import Parameter
from updaters.state.resume import is_used
from updaters.step.gradients import Gradients
from updaters.training.progress import Progress


class Starter:
    """Copies the weights again into the averages and slots that start at them.

    A program may load its weights after it has made the optimizer.
    """

    def __init__(self, memory: Memory, progress: Progress) -> None:
        self._memory, self._progress, parameters = memory, progress, memory.layout.values()
        self._averages = memory.layout.config.ema is not None
        rules = {id(x.settings): x.settings.updater for x in parameters}
        starting = {key for key, rule in rules.items() if starts_at_weights(rule)}
        self._waiting = [x for x in parameters if id(x.settings) in starting and not x.idle]
        self.pending = self._averages or bool(self._waiting)

    def follow(self, gradients: Gradients | None = None) -> None:
        """Copy the weights of parameters not yet updated: those that have `gradients`, or else all."""
        self._averages = self._averages and not self._progress.counts.any()
        if self._averages:
            self._memory.restart(["average"])
        self._waiting = [x for x in self._waiting if 0 in self._progress.history(x.name).counts]
        for parameter in self._waiting:
            if gradients is None or gradients.arrays[parameter.number] is not None:
                self._restart_slots(parameter)
        self.pending = self._averages or bool(self._waiting)

    def _restart_slots(self, parameter: Parameter) -> None:
        memory, name, shape = self._memory, parameter.name, parameter.shape
        slots, piece = memory.slots(name), memory.pieces[name]
        history = self._progress.history(name)
        following = [x.flat for x in slots.values() if x.slot.initial is FROM_WEIGHTS]
        fresh: Array | None = None
        if history.row_clocks is not None:
            rows = np.equal(history.counts, 0)[history.row_clocks]
            whole = np.broadcast_to(rows.reshape(-1, *[1] * (len(shape) - 1)), shape)
            fresh = parameter.geometry.flatten(whole)[piece.start : piece.stop]
        elif (not device_of(memory.held[name]) and is_used(slots.values())) or (
            "state" in memory.given and len(following) == len(slots)
        ):
            return  # another process or an updater has stepped it, or may have
        for flat in following:
            weights = memory.precise_weights(name)
            flat[...] = weights if fresh is None else where(fresh, weights.astype(flat.dtype), flat)
