"""An Optimizer that holds only this rank's share of the state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from updaters.arrays import Array
from updaters.checkpoint.source import Source
from updaters.distributed.ranks import Ranks
from updaters.state.catalog import ConfigLike
from updaters.state.nesting import Nested
from updaters.state.values import initial_values
from updaters.training import rebuilding, restoring, saving
from updaters.training.creating import from_values
from updaters.training.optimizer import Optimizer, over
from updaters.training.rebuilding import RebuildReport
from updaters.training.run import Run


class ShardedOptimizer(Optimizer):
    """`Optimizer`'s interface on a torch.distributed group. Every rank makes the same calls.

    All ranks start from the first one's values, and a step uses the mean of their gradients.
    `params` and `grads` are whole on every rank, and `state` is this rank's share.
    """

    def __init__(self, config: ConfigLike, params: Nested, *, group: Any = None) -> None:
        team = Ranks(group)
        self.__run__ = from_values(team.together(lambda: initial_values(config, params)), team)

    @classmethod
    def _default_team(cls) -> Ranks:
        return Ranks(None)

    def rebuild(
        self,
        params: Nested,
        *,
        rename: Mapping[str, str] | None = None,
        rows: Mapping[str, Any] | None = None,
        config: ConfigLike | None = None,
        buffers: Mapping[str, Array] | None = None,
    ) -> tuple["ShardedOptimizer", RebuildReport]:
        """As `Optimizer.rebuild`. For its duration, every rank holds the whole state."""
        old = self.__run__
        assert isinstance(old.team, Ranks)
        ranks, wanted = Ranks(old.team.group), self.config if config is None else config
        values = ranks.together(lambda: initial_values(wanted, params))
        ranks.together(lambda: rebuilding.check_buffers(old, values, buffers))
        new = over(from_values(values, ranks, buffers), ShardedOptimizer)
        whole = _gathered(old, old.team)
        rebuilt, report = old.team.together(
            lambda: rebuilding.rebuilt(whole, new.params, rename, rows, new.config, None)
        )
        restoring.restore(new.__run__, Source.of(saving.snapshot(rebuilt)))
        return new, report

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedOptimizer cannot be copied or pickled. Use save and restore.")


def _gathered(run: Run, ranks: Ranks) -> Run:
    snapshot = saving.snapshot(run)
    sizes, buffers = Source.of(snapshot).buffers, dict(snapshot.buffers)
    for name, extents in snapshot.extents.items():
        whole, at = np.zeros(sizes[name][1], sizes[name][0]), 0
        for start, count in extents:
            whole[start : start + count] = buffers[name][at : at + count]
            at += count
        ranks.merge(whole)
        buffers[name] = whole
    return restoring.load_run(Source.of(snapshot._replace(buffers=buffers, extents={})))
