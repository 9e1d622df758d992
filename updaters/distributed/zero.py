"""Ranks that all have the whole weights, and each step a share of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from updaters.arrays import Array, DType, widened
from updaters.config.updater import TensorRule
from updaters.distributed.partition import partition
from updaters.distributed.ranks import Ranks, as_bytes
from updaters.distributed.reducer import Reducer
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter
from updaters.state.views import Views
from updaters.training.run import Run
from updaters.training.team import Batch


class Zero(Ranks):
    """The team of ranks that each hold all the weights, but only a share of the state, as in ZeRO."""

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self._cut: tuple[Layout, list[range]] | None = None
        self._reducer: Reducer | None = None

    def ranges(self, layout: Layout) -> list[range]:
        """Each rank's range of the flat parameters."""
        if self._cut is None or self._cut[0] is not layout:
            self._cut = layout, partition(layout, self.size)
        return self._cut[1]

    def pieces(self, layout: Layout) -> dict[str, range]:
        owned, pieces = self.ranges(layout)[self.rank], {}
        for name, parameter in layout.items():
            at = parameter.params
            start, stop = max(owned.start, at.start), min(owned.stop, at.stop)
            pieces[name] = range(start - at.start, stop - at.start) or range(0)
        return pieces

    def cuts(self, parameter: Parameter) -> bool:
        return self.size > 1 and not isinstance(parameter.updater, TensorRule)

    def start_alike(self, weights: Views) -> None:
        self.all_gather(weights.flat, [range(weights.flat.size)])

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Give every rank the first one's values."""
        values = tensor.detach().contiguous()
        with self.receiving(values.view(-1).view(torch.uint8)) as carrier:
            dist.broadcast(carrier, group=self.group, group_src=0)
        if not tensor.is_contiguous():
            tensor.detach().copy_(values)

    def reduced_dtype(self, dtype: DType) -> DType:
        return widened(dtype)

    def reduce(self, run: Run, prepare: Callable[..., Batch], *arguments: Any) -> Batch:
        if self._reducer is None or self._reducer.memory is not run.memory:
            self._reducer = Reducer(run, self.ranges(run.layout), self.rank)
        return self._reducer.reduce(run, self, partial(prepare, *arguments))

    def publish(self, layout: Layout, weights: Views) -> None:
        self.all_gather(weights.flat, self.ranges(layout))

    # gloo's own all-gather and reduce-scatter need equal shares and copy through a temporary,
    # which made them three to four times slower than these two.

    def all_gather(self, flat: Array, ranges: Sequence[range]) -> None:
        """In place: each rank broadcasts its range."""
        with self.receiving(as_bytes(flat)) as carrier:
            pending = [
                dist.broadcast(
                    carrier[at.start * flat.itemsize : at.stop * flat.itemsize],
                    group=self.group,
                    async_op=True,
                    group_src=rank,
                )
                for rank, at in enumerate(ranges)
                if at
            ]
            for work in pending:
                work.wait()

    def pass_along(self, flat: Array, ranges: Sequence[range], shift: int, received: Array) -> None:
        """Send the rank `shift` ahead its range of `flat`, and receive ours from the one behind."""
        ahead, behind = (self.rank + shift) % self.size, (self.rank - shift) % self.size
        sent = flat[ranges[ahead].start : ranges[ahead].stop]
        sizes_in = [received.nbytes * (rank == behind) for rank in range(self.size)]
        sizes_out = [sent.nbytes * (rank == ahead) for rank in range(self.size)]
        with self.receiving(as_bytes(received)) as carrier:
            dist.all_to_all_single(
                carrier, self.sendable(as_bytes(sent)), sizes_in, sizes_out, self.group
            )
