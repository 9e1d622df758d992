"""Cuts the flat parameters into one range for each rank."""

from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate, pairwise

from updaters.config.blocks import Blocks
from updaters.config.updater import TensorRule
from updaters.errors import LayoutError
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter


def partition(layout: Layout, ranks: int) -> list[range]:
    """Each rank's range, with about equal shares of the state. A `TensorRule`'s tensors are never split."""
    parameters = list(layout.values())
    costs = [0 if parameter.frozen else _cost(parameter) for parameter in parameters]
    ends = list(accumulate(costs))
    cuts = [0]
    for rank in range(1, ranks):
        goal = ends[-1] * rank // ranks
        index = bisect_right(ends, goal)
        if index == len(parameters):
            cuts.append(layout.size)
            continue
        parameter, cost = parameters[index], costs[index]
        size, into = parameter.geometry.size, goal - (ends[index] - cost)
        if isinstance(parameter.updater, TensorRule):
            cuts.append(parameter.params.stop if 2 * into > cost else parameter.params.start)
        else:
            is_coded = parameter.settings.state_dtype == "8bit"
            unit = Blocks.of(parameter.geometry).unit if is_coded else 1
            cuts.append(parameter.params.start + size * into // cost // unit * unit)
    return [range(start, stop) for start, stop in pairwise([*cuts, layout.size])]


def _cost(parameter: Parameter) -> int:
    """A parameter's state size. It counts even if not yet allocated, so that the shares never move."""
    with suppress(LayoutError):
        # A stateless rule still has its weights to step.
        return max(parameter.updater.state_size(parameter.shape), parameter.geometry.size)
    return parameter.geometry.size
