"""Sums the values of rows that a sparse gradient repeats."""

import numpy as np

from updaters.arrays import Array, widened
from updaters.backends.cpu.caching import compiled


def summed(rows: Array, values: Array) -> tuple[Array, Array]:
    """Distinct rows, each with the sum of its values."""
    # Positions in the low bits make the quickest sort stable, which fixes the order of the sums.
    bits = len(rows).bit_length()
    keys = np.sort(rows << bits | np.arange(len(rows)))
    ordered, is_first = keys >> bits, np.ones(len(rows), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    distinct = ordered[is_first]
    if len(distinct) == len(rows):
        return rows, values
    wide = np.require(values.reshape(len(rows), -1), widened(values.dtype), ("C", "A", "W", "E"))
    totals = np.empty((len(distinct), wide.shape[1]), wide.dtype)
    _add_rows(totals, wide, keys & (1 << bits) - 1, is_first)
    shape = (len(distinct), *values.shape[1:])
    return distinct, totals.astype(values.dtype, copy=False).reshape(shape)


@compiled
def _add_rows(totals: Array, rows: Array, order: Array, is_first: Array) -> None:
    """Take `rows` in the given order, starting a new total wherever `is_first` says."""
    place = -1
    for position in range(len(order)):
        place += is_first[position]
        total, row = totals[place], rows[order[position]]
        if is_first[position]:
            for column in range(len(row)):
                total[column] = row[column]
        else:
            for column in range(len(row)):
                total[column] += row[column]
