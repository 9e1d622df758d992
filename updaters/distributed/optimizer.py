"""An Optimizer that holds only this rank's share of the state."""

from collections.abc import Mapping
from typing import Any

from updaters.distributed.zero import Zero
from updaters.state.inputs import Nested
from updaters.state.layout import ConfigLike
from updaters.training.create import from_values, laid_out
from updaters.training.optimizer import Optimizer


class ShardedOptimizer(Optimizer):
    """`Optimizer`'s interface on a torch.distributed group. Every rank makes the same calls.

    All ranks start from the first one's values, and a step uses the mean of their gradients.
    `params` and `grads` are whole on every rank, and `state` is this rank's share. During a
    `rebuild`, every rank holds the whole state.
    """

    def __init__(
        self,
        config: ConfigLike,
        params: Nested,
        *,
        group: Any = None,
        roles: Mapping[str, Any] | None = None,
    ) -> None:
        team = Zero(group)
        self.__run__ = from_values(*team.together(lambda: laid_out(config, params, roles)), team)

    @classmethod
    def _default_team(cls) -> Zero:
        return Zero(None)

    def _new_team(self) -> Zero:
        team = self.__run__.team
        assert isinstance(team, Zero)
        return Zero(team.group)

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedOptimizer cannot be copied or pickled. Use save and restore.")
