"""Rules that multiply matrices. They step a batch of parameters of one shape, on the array API."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from updaters.config.updater import Clock, RuleState, TensorRule, UpdaterConfig, Value, is_ours
from updaters.errors import warn

T = TypeVar("T")


class Kit:
    """What a matrix rule needs of the device. Under jit, a condition is not known until it runs."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def either(self, condition: Value, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return then() if condition else otherwise()

    def warn_unless(self, fine: Value, message: str) -> None:
        if not fine:
            warn(message)

    def eye(self, size: int, like: Value) -> Value:
        return self.xp.eye(size, dtype=like.dtype, device=getattr(like, "device", None))

    def mix(self, mean: Value, sample: Value, decay: float) -> Value:
        """One step of a running mean. torch does it in one call."""
        if hasattr(self.xp, "lerp"):
            return self.xp.lerp(mean, sample, 1 - decay)
        return decay * mean + (1 - decay) * sample

    def product_plus(self, scale: float, a: Value, b: Value, weight: float, c: Value) -> Value:
        """`scale * a @ b + weight * c`, for batches. torch does it in one call."""
        if hasattr(self.xp, "baddbmm"):
            return self.xp.baddbmm(c, a, b, beta=weight, alpha=scale)
        result = a @ b
        result *= scale
        result += weight * c
        return result


class MatrixRule(TensorRule):
    @abstractmethod
    def _update_batch(self, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        """As `update`, with the parameters along a first axis of `w`, `g` and each slot."""

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        from array_api_compat import array_namespace

        return update_alone(Kit(array_namespace(g)), self, w, g, state, clock)


def takes_batches(rule: UpdaterConfig) -> bool:
    return isinstance(rule, MatrixRule) and is_ours(rule)


def update_batch(self: Any, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
    return self._update_batch(kit, w, g, state, clock)


def update_alone(kit: Kit, rule: Any, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
    """As a batch of one."""
    batch = RuleState({name: x[None] for name, x in vars(state).items()})
    update = update_batch(rule, kit, w[None], g[None], batch, clock)
    vars(state).update({name: x[0] for name, x in vars(batch).items()})
    return update[0]
