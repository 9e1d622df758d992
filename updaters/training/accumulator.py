"""Adds gradients up over several calls, and hands their sum to the update."""

from typing import TYPE_CHECKING

import numpy as np

from updaters.step.gradients import Gradients
from updaters.step.plan import Values
from updaters.training.targets import ADDING, adding_plan, engine_for
from updaters.training.window import Window

if TYPE_CHECKING:
    from updaters.training.run import Run


class Accumulator:
    def __init__(self, run: "Run") -> None:
        self.plan, self._device = adding_plan(run), run.device
        self.engine = engine_for(run, self.plan)
        sums = [target.weights for target in self.plan.targets]
        self._all = Gradients(sums, buffer=next(iter(run.buffers.of_kind("accumulator")), None))
        self._idle = np.array([entry.idle for entry in run.catalog.values()])

    def values(self, unscale: float, zero_gradients: bool) -> Values:
        return Values(ADDING, np.full((len(ADDING), 1), -1.0), unscale, unscale, zero_gradients)

    def total(self, window: Window, whole_rows: bool) -> Gradients:
        """The sums so far. One that only sparse gradients went into is sparse too."""
        if not whole_rows:  # restored from one process onto ranks, whose pieces cut through rows
            window.dense[list(window.rows)] = True
        window.dense &= ~self._idle
        if (window.dense | self._idle).all():
            return self._all
        arrays = [
            x if dense else None for x, dense in zip(self._all.arrays, window.dense, strict=True)
        ]
        rows = window.sparse_rows()
        for index, listed in rows.items():
            target = self.plan.targets[index]
            sums = target.geometry.view(self._device.to_host(target.weights))
            arrays[index] = self._device.from_host(sums[listed])
            sums[listed] = 0  # the update clears only what it reads in place
        return Gradients(arrays, rows)
