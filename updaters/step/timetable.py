"""Evaluates rates and other schedules into the table that a step is given."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from updaters.arrays import Array
from updaters.config.schedule import evaluate
from updaters.config.settings import Settings
from updaters.step.plan import schedules_of

OfTime = Callable[[int, int], float]


class Timetable:
    """It takes each cohort's settings, and its rate as a number or a function of the time."""

    def __init__(self, settings: Sequence[Settings], rates: Sequence[float | OfTime]) -> None:
        rows = [
            [rate, *(partial(evaluate, x) for x in ([] if own.frozen else schedules_of(own)))]
            for own, rate in zip(settings, rates, strict=True)
        ]
        self._table = np.zeros((len(rows), max(map(len, rows))))
        self._changing: list[tuple[tuple[int, int], OfTime]] = []
        for cohort, row in enumerate(rows):
            for column, cell in enumerate(row):
                if callable(cell):
                    self._changing.append(((cohort, column), cell))
                else:
                    self._table[cohort, column] = cell

    def at(self, iteration: int, epoch: int) -> Array:
        """`Values.scheduled`, valid until the next call. Raises if a schedule has broken down."""
        for cell, function in self._changing:
            self._table[cell] = function(iteration, epoch)
        return self._table
