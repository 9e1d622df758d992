"""Cuts the flat parameters into one range for each rank."""

from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate, pairwise

from updaters.config.blocks import Blocks
from updaters.config.updater import TensorRule
from updaters.errors import LayoutError
from updaters.state.catalog import Catalog, Parameter


def partition(catalog: Catalog, ranks: int) -> list[range]:
    """Ranges with equal shares of the state. A rule of whole tensors gets whole tensors."""
    entries = list(catalog.values())
    costs = [0 if entry.frozen else _cost(entry) for entry in entries]
    ends = list(accumulate(costs))
    cuts = [0]
    for rank in range(1, ranks):
        goal = ends[-1] * rank // ranks
        index = bisect_right(ends, goal)
        if index == len(entries):
            cuts.append(catalog.size)
            continue
        entry, cost = entries[index], costs[index]
        size, into = entry.geometry.size, goal - (ends[index] - cost)
        if isinstance(entry.updater, TensorRule):
            cuts.append(entry.params.stop if 2 * into > cost else entry.params.start)
        else:
            unit = Blocks.of(entry.geometry).unit if entry.settings.state_dtype == "8bit" else 1
            cuts.append(entry.params.start + size * into // cost // unit * unit)
    return [range(start, stop) for start, stop in pairwise([*cuts, catalog.size])]


def _cost(entry: Parameter) -> int:
    """A dormant parameter counts as awake, so that no share moves when it wakes."""
    with suppress(LayoutError):
        # A stateless rule still has its weights to step.
        return max(entry.updater.state_size(entry.shape), entry.geometry.size)
    return entry.geometry.size
