"""The table of numbers that a step is given: each cohort's rate, and its other fields that vary."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from updaters.arrays import Array
from updaters.config.schedule import Schedule, evaluate
from updaters.config.settings import Settings
from updaters.step.plan import cells_of

OfTime = Callable[[int, int], float]


class Edited(Schedule):
    """Stands for a number that is set at each step. Passing for a schedule spares a new trace each time."""

    value: float

    def value_at(self, iteration: int, epoch: int = 0) -> float:
        return self.value


class Numbers:
    """Fills the table for each step, from each cohort's settings and rate.

    A rate is a number, or a function of the iteration and the epoch.
    """

    def __init__(self, settings: Sequence[Settings], rates: Sequence[float | OfTime]) -> None:
        cells = [[] if own.frozen else cells_of(own) for own in settings]
        self._table = np.zeros((len(cells), 1 + max(map(len, cells))))
        self._scheduled: list[tuple[tuple[int, int], OfTime]] = []
        self._columns: dict[tuple[int, str], int] = {}
        for cohort, rate in enumerate(rates):
            if callable(rate):
                self._scheduled.append(((cohort, 0), rate))
            else:
                self._table[cohort, 0], self._columns[cohort, "learning_rate"] = rate, 0
            for column, (field, schedule, bounds) in enumerate(cells[cohort], start=1):
                if isinstance(schedule, Edited):
                    self._table[cohort, column] = schedule.value
                    self._columns[cohort, field] = column
                else:
                    value_at = partial(evaluate, schedule, bounds=bounds)
                    self._scheduled.append(((cohort, column), value_at))

    def set(self, cohort: int, field: str, value: float) -> None:
        """Change a rate that was given as a number, or a field that is `Edited`."""
        self._table[cohort, self._columns[cohort, field]] = value

    def at(self, iteration: int, epoch: int) -> Array:
        """`Values.scheduled`, valid until the next call. Raises if a schedule has broken down."""
        for cell, function in self._scheduled:
            self._table[cell] = function(iteration, epoch)
        return self._table
