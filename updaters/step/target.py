"""One parameter as the kernels see it."""

from collections.abc import Sequence
from typing import NamedTuple

from updaters.arrays import Array, DType, Geometry
from updaters.config.settings import Settings


class Target(NamedTuple):
    """Its flat arrays cover `piece`, which is all of it unless the state is sharded."""

    name: str
    geometry: Geometry
    settings: Settings
    dtype: DType
    """Of its weights."""
    gradient_dtype: DType
    piece: range
    layer: str = ""
    clocks: range = range(1)
    """Its rows in the tables of step counts and scalars."""
    row_clocks: Array | None = None
    """Which of those each of its rows follows, if some were added later."""
    weights: Array | None = None
    master: Array | None = None
    average: Array | None = None
    slots: Sequence[Array] = ()
