"""An Optimizer that holds only this rank's share of the state."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from updaters.arrays import Array
from updaters.checkpoint.snapshot import read
from updaters.checkpoint.source import Source
from updaters.distributed.ranks import Ranks
from updaters.distributed.zero import Zero
from updaters.drops import Drop, Drops
from updaters.state.catalog import ConfigLike
from updaters.state.nesting import Nested
from updaters.state.values import InitialValues, initial_values
from updaters.training import snapshots
from updaters.training.create import from_values
from updaters.training.optimizer import Optimizer, over
from updaters.training.rebuild import RebuildReport, carried, check_drops, checked_buffers
from updaters.training.restore import load_run, restore
from updaters.training.run import Run
from updaters.training.team import ALONE


class ShardedOptimizer(Optimizer):
    """`Optimizer`'s interface on a torch.distributed group. Every rank makes the same calls.

    All ranks start from the first one's values, and a step uses the mean of their gradients.
    `params` and `grads` are whole on every rank, and `state` is this rank's share.
    """

    def __init__(self, config: ConfigLike, params: Nested, *, group: Any = None) -> None:
        team = Zero(group)
        self.__run__ = from_values(team.together(lambda: initial_values(config, params)), team)

    @classmethod
    def _default_team(cls) -> Zero:
        return Zero(None)

    def rebuild(
        self,
        params: Nested,
        *,
        rename: Mapping[str, str] | None = None,
        rows: Mapping[str, Any] | None = None,
        config: ConfigLike | None = None,
        buffers: Mapping[str, Array | None] | None = None,
        drop: Drop = (),
    ) -> tuple["ShardedOptimizer", RebuildReport]:
        """As `Optimizer.rebuild`. For its duration, every rank holds the whole state."""
        old = self.__run__
        assert isinstance(old.team, Zero)
        ranks, wanted = Zero(old.team.group), self.config if config is None else config
        values = ranks.together(lambda: initial_values(wanted, params, old.buffers))
        check_drops(old, values.catalog.config, Drops(drop))
        given = ranks.together(lambda: checked_buffers(old, buffers))
        new = over(from_values(values, ranks, given), ShardedOptimizer)
        return new, carry_across(old, new.__run__, rename, rows)

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedOptimizer cannot be copied or pickled. Use save and restore.")


def carry_across(
    old: Run, new: Run, rename: Mapping[str, str] | None, rows: Mapping[str, Any] | None
) -> RebuildReport:
    """Fill a fresh run from one whose pieces are cut otherwise, by way of two whole ones."""
    whole = _gathered(old, old.team) if isinstance(old.team, Ranks) else old
    arrays = {
        name: entry.geometry.view(new.team.whole(entry, new.buffers.parts[name]))
        for name, entry in new.catalog.items()
    }

    def make() -> Run:
        return from_values(InitialValues(new.catalog, arrays), ALONE)

    rebuilt, report = old.team.together(lambda: carried(whole, new.catalog, rename, rows, make))
    restore(new, Source.of(snapshots.snapshot(rebuilt)))
    new.lineage = copy.copy(old.lineage)
    return report


def _gathered(run: Run, ranks: Ranks) -> Run:
    snapshot = snapshots.snapshot(run)
    sizes, buffers = Source.of(snapshot).buffers, dict(snapshot.buffers)
    for name, extents in snapshot.extents.items():
        whole, at = np.zeros(sizes[name][1], sizes[name][0]), 0
        for start, count in extents:
            whole[start : start + count] = read(buffers[name], at, np.empty(count, whole.dtype))
            at += count
        ranks.merge(whole)
        buffers[name] = whole
    return load_run(Source.of(snapshot._replace(buffers=buffers, extents={})))
