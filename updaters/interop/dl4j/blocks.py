"""Where DL4J keeps each parameter's slots.

It merges neighbours with equal updaters into a block, and lays each slot over the whole block. So
the same run has another layout after one layer's rate has changed.
"""

from itertools import groupby
from typing import Any

import numpy as np

from updaters.interop.dl4j.network import Layer, Network, Parameter


def state_places(network: Network, has_blocks: bool) -> tuple[dict[str, dict[str, Any]], int]:
    """A slice or the indices of each slot of each parameter, and the state's length."""
    walk = [parameter for layer in network.layers for parameter in _walk(layer)]
    blocks = [
        list(block) for _, block in groupby(walk, lambda p: p.block_key if has_blocks else p.name)
    ]
    slices: dict[str, dict[str, Any]] = {}
    start = 0
    for block in blocks:
        for slot in block[0].settings.updater.slots():
            for parameter in block:
                slices.setdefault(parameter.name, {})[slot] = slice(
                    start, start + parameter.geometry.size
                )
                start += parameter.geometry.size
    for layer in filter(_is_split, network.layers if has_blocks else ()):
        _line_up(layer, slices)
    return slices, start


def _is_split(layer: Layer) -> bool:
    """Whether a layer whose bias DL4J's updater visits last spans several blocks.

    Within one block, state lines up with the flat parameters, so the order matters only then.
    """
    return layer.bias_last and len({p.block_key for p in layer.parameters}) > 1


def _walk(layer: Layer) -> list[Parameter]:
    """A layer's parameters in the order in which DL4J's updater visits them."""
    return [*layer.parameters[1:], layer.parameters[0]] if _is_split(layer) else layer.parameters


def _line_up(layer: Layer, places: dict[str, dict[str, Any]]) -> None:
    """Correct a split layer's `places`: DL4J sizes its blocks by `_walk`, but fills them in storage order.

    That can be undone where both updaters have the same slots. Otherwise some state has no owner that
    could use it, and it is passed along as it lies.
    """
    if len({tuple(places.get(p.name, ())) for p in layer.parameters}) > 1:
        return
    ends = np.cumsum([p.geometry.size for p in layer.parameters])
    for slot in layer.parameters[0].settings.updater.slots():
        walked = np.concatenate([np.r_[places[p.name][slot]] for p in _walk(layer)])
        for parameter, indices in zip(layer.parameters, np.split(walked, ends), strict=False):
            places[parameter.name][slot] = indices
