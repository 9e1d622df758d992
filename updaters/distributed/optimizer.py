"""An Optimizer that holds only this rank's share of the state."""

from collections.abc import Mapping
from typing import Any

from updaters.arrays import Array
from updaters.distributed.zero import Zero
from updaters.drops import Drop
from updaters.state.inputs import Nested
from updaters.state.layout import ConfigLike
from updaters.training.create import from_values, laid_out
from updaters.training.optimizer import Optimizer, over
from updaters.training.rebuild import RebuildReport, rebuilt


class ShardedOptimizer(Optimizer):
    """`Optimizer`'s interface on a torch.distributed group. Every rank makes the same calls.

    All ranks start from the first one's values, and a step uses the mean of their gradients.
    `params` and `grads` are whole on every rank, and `state` is this rank's share.
    """

    def __init__(self, config: ConfigLike, params: Nested, *, group: Any = None) -> None:
        team = Zero(group)
        self.__run__ = from_values(*team.together(lambda: laid_out(config, params)), team)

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
        run, report = rebuilt(
            old, Zero(old.team.group), params, rename, rows, config, buffers, drop
        )
        return over(run, ShardedOptimizer), report

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedOptimizer cannot be copied or pickled. Use save and restore.")
