"""Ranks that each have only a piece of the weights, as under FSDP2."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from updaters.arrays import Array
from updaters.distributed.ranks import Ranks
from updaters.errors import LayoutError
from updaters.state.catalog import Catalog
from updaters.training.run import Run
from updaters.training.team import Batch


class Scattering(Ranks):
    """Gradients arrive reduced. Of the ranks that hold the same piece, the first speaks for it."""

    def __init__(self, group: Any, catalog: Catalog, pieces: Mapping[str, range]) -> None:
        super().__init__(group)
        self._pieces = dict(pieces)
        everyone = self.each(lambda: {name: [x.start, x.stop] for name, x in pieces.items()})
        if any(theirs.keys() != pieces.keys() for theirs in everyone):
            raise LayoutError(
                "the ranks hold different parameters. Pass group=, of those that share these."
            )
        self._sizes = {name: entry.geometry.size for name, entry in catalog.items()}
        self._speaks, self._scattered = {}, set()
        for name, size in self._sizes.items():
            held = [range(*theirs[name]) for theirs in everyone]
            if sum(map(len, set(held))) != size:
                raise LayoutError(
                    f"the ranks' shards of {name!r} do not add up to it. Pass their group=."
                )
            self._speaks[name] = held.index(pieces[name]) == self.rank
            if any(len(piece) < size for piece in held):
                self._scattered.add(name)
        self._counted = np.array([self._speaks[name] for name in catalog])
        self.sum = lambda values: self.stack(np.where(self._counted, values, 0)).sum(axis=0)

    def pieces(self, catalog: Catalog) -> dict[str, range]:
        return self._pieces

    def writes(self, name: str) -> bool:
        return self._speaks[name]

    def scatters(self, name: str) -> bool:
        return name in self._scattered

    def whole(self, name: str, held: Array) -> Array:
        if name not in self._scattered:
            return held
        whole, piece = np.zeros(self._sizes[name], held.dtype), self._pieces[name]
        if self._speaks[name]:
            whole[piece.start : piece.stop] = held
        self.merge(whole)
        return whole

    def reduce(self, run: Run, prepare: Callable[..., Batch], *arguments: Any) -> Batch:
        return self.together(lambda: prepare(*arguments))
