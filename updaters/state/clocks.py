"""Each parameter's own step count and scalars. Rows that were added later have their own."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from updaters.arrays import Array
from updaters.state.catalog import Catalog, Parameter


class History(NamedTuple):
    """One parameter's clocks: a single one, or one for each batch of rows."""

    counts: list[int]
    scalars: dict[str, list[float]]
    row_clocks: Array | None = None
    """Which clock each row follows, if there are several."""

    @classmethod
    def fresh(cls, entry: Parameter) -> "History":
        scalars = {} if entry.frozen else entry.updater.scalars()
        return cls([0], {name: [value] for name, value in scalars.items()})


class Clocks:
    """All the histories, as the tables that engines advance."""

    def __init__(self, catalog: Catalog, histories: Mapping[str, History] | None = None) -> None:
        given = histories or {}
        known = {name: given.get(name) or History.fresh(entry) for name, entry in catalog.items()}
        self.counts = np.array([n for history in known.values() for n in history.counts], np.int64)
        self.scalars = np.zeros((len(self.counts), max(len(h.scalars) for h in known.values())))
        self.ranges: dict[str, range] = {}
        self.row_clocks = {name: history.row_clocks for name, history in known.items()}
        self._scalar_names = {name: list(history.scalars) for name, history in known.items()}
        start = 0
        for name, history in known.items():
            stop = start + len(history.counts)
            self.ranges[name] = range(start, stop)
            for column, values in enumerate(history.scalars.values()):
                self.scalars[start:stop, column] = values
            start = stop

    def history(self, name: str) -> History:
        rows = slice(self.ranges[name].start, self.ranges[name].stop)
        scalars = {
            scalar: self.scalars[rows, column].tolist()
            for column, scalar in enumerate(self._scalar_names[name])
        }
        return History(self.counts[rows].tolist(), scalars, self.row_clocks[name])

    def take_over(self, earlier: "Clocks") -> None:
        """Move into the earlier memory where it fits, as updaters may hold views of it."""
        if (self.ranges, self.scalars.shape) == (earlier.ranges, earlier.scalars.shape):
            earlier.counts[...], earlier.scalars[...] = self.counts, self.scalars
            self.counts, self.scalars = earlier.counts, earlier.scalars
