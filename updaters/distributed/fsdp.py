"""Ranks that each have only a piece of the weights, as under FSDP2."""

from collections.abc import Callable, Mapping
from typing import Any

from updaters.arrays import Array, device_of
from updaters.distributed.ranks import Ranks
from updaters.errors import LayoutError
from updaters.state.layout import Layout
from updaters.state.memory import Memory
from updaters.state.parameter import Parameter
from updaters.step.plan import Exchange
from updaters.training.run import Run
from updaters.training.team import Batch


class Fsdp(Ranks):
    """The team of ranks that each hold a shard of the weights, and get their gradients already reduced.

    Where several hold the same shard, the first one saves it and counts it in sums.
    """

    def __init__(self, group: Any, layout: Layout, pieces: Mapping[str, range]) -> None:
        super().__init__(group)
        self._pieces = dict(pieces)
        everyone = self.each(lambda: {name: [x.start, x.stop] for name, x in pieces.items()})
        if any(theirs.keys() != pieces.keys() for theirs in everyone):
            raise LayoutError(
                "the ranks hold different parameters. Pass group=, of those that share these."
            )
        self._speaks, self._scattered, self._shards = {}, set(), {}
        for name, parameter in layout.items():
            size = parameter.geometry.size
            held = [range(*theirs[name]) for theirs in everyone]
            if sum(map(len, set(held))) != size:
                raise LayoutError(
                    f"the ranks' shards of {name!r} do not add up to it. Pass their group=."
                )
            self._shards[name] = tuple(held)
            self._speaks[name] = held.index(pieces[name]) == self.rank
            if any(len(piece) < size for piece in held):
                self._scattered.add(name)

    def pieces(self, layout: Layout) -> dict[str, range]:
        return self._pieces

    def writes(self, name: str) -> bool:
        return self._speaks[name]

    def cuts(self, parameter: Parameter) -> bool:
        return parameter.name in self._scattered

    def exchange(self) -> Exchange | None:
        return self if self.size > 1 else None

    def shards(self, parameter: Parameter) -> tuple[range, ...]:
        return self._shards[parameter.name] if self.size > 1 else ()

    def whole(self, memory: Memory, parameter: Parameter) -> Array:
        held, piece = memory.held[parameter.name], memory.pieces[parameter.name]
        return self.gather(parameter, piece, held) if self.cuts(parameter) else held

    def reduce(self, run: Run, prepare: Callable[..., Batch], *arguments: Any) -> Batch:
        """Prepare the batch, and raise on all ranks if one fails.

        On a device, the ranks compare failures only if the host has to wait for the step anyway.
        """
        is_on_host = not device_of(next(iter(run.memory.held.values())))
        if not is_on_host and run.layout.config.on_nonfinite != "raise":
            return prepare(*arguments)
        return self.together(lambda: prepare(*arguments))
