"""The guard against spikes. Every back end runs these functions, the CPU's compiled step included."""

from typing import NamedTuple

import numpy as np

from updaters.arrays import Array
from updaters.config.training import SkipSpikes
from updaters.config.updater import Value

UNKNOWN = -1.0


class Guard(NamedTuple):
    """The recent norms, and by how many standard deviations a new one may exceed their mean."""

    norms: Array
    """The window of recent norms, oldest first. Until it is full, it begins with `UNKNOWN`s."""
    deviations: float


def window_of(config: SkipSpikes | None, norms: Value = ()) -> Array:
    """A new window that holds the latest of the known `norms`."""
    known = [x for x in norms if x != UNKNOWN]
    return np.array(([UNKNOWN] * config.window + known)[-config.window :] if config else [])


def spike_limit(window: Value, deviations: float) -> tuple[Value, Value]:
    """The largest norm that passes, and whether enough norms are known for that to count.

    As in OLMo-core, the deviation is the sample's, and the norm to be judged counts towards half the window.
    """
    known = window != UNKNOWN
    count = known.sum()
    mean = (window * known).sum() / (count + (count == 0))
    variance = ((window - mean) ** 2 * known).sum() / (abs(count - 1) + (count == 1))
    return mean + deviations * variance**0.5, (count + 1 >= len(window) // 2) & (count > 1)


def is_spike(norm: Value, window: Value, deviations: float) -> Value:
    limit, counts = spike_limit(window, deviations)
    return counts & (norm > limit)


def note(norm: float, window: Array) -> None:
    """Add a norm to the window, if it is finite. A spike's goes in too, so a lasting rise is accepted."""
    if norm < np.inf:
        for index in range(1, len(window)):  # numba takes seconds to compile a slice's assignment
            window[index - 1] = window[index]
        window[-1] = norm
