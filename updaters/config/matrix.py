"""Rules that multiply matrices. They step a batch of parameters of one shape, on the array API."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypeVar

from updaters.arrays import Shape
from updaters.config.structure import FIRST_AXIS, Axes
from updaters.config.updater import Clock, RuleState, TensorRule, UpdaterConfig, Value, is_ours
from updaters.errors import warn

T = TypeVar("T")
R = TypeVar("R", bound=UpdaterConfig)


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
    """A layout gives each parameter a copy of the rule that knows that parameter's axes."""

    def replace(self, **changes: Any) -> Self:
        return with_axes(super().replace(**changes), axes_for(self))

    def _inner_shape(self, shape: Shape) -> Shape:
        """That of one of the stacked parameters, with all its outputs as one axis."""
        axes = axes_for(self)
        width = math.prod(shape[x] for x in axes.outputs if x < len(shape))
        return tuple(width if x in axes.outputs else shape[x] for x in inner_axes(axes, len(shape)))

    @abstractmethod
    def _update_batch(self, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        """As `update`, with parameters of the inner shape along a first axis of `w`, `g` and each slot."""

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        from array_api_compat import array_namespace

        return update_alone(Kit(array_namespace(g)), self, w, g, state, clock)


def axes_for(rule: UpdaterConfig) -> Axes:
    """Those of the parameter that a matrix rule is for."""
    axes: Axes = (rule.__pydantic_private__ or {}).get("_axes", FIRST_AXIS)
    return axes


def with_axes(rule: R, axes: Axes) -> R:
    """Any other rule stays as it is."""
    if not isinstance(rule, MatrixRule) or axes == axes_for(rule):
        return rule
    copy = rule.model_copy()
    object.__setattr__(copy, "__pydantic_private__", {"_axes": axes})
    return copy


def inner_axes(axes: Axes, ndim: int) -> list[int]:
    """Those that one stacked parameter has. The first of its outputs stands for them all."""
    return [x for x in range(ndim) if x not in axes.stacked and x not in axes.outputs[1:]]


def axis_of_slot(rule: UpdaterConfig, slot: str) -> int | None:
    """The inner axis that a matrix rule's slot belongs to, as `basis1` does. None for any other."""
    return int(slot[-1]) if takes_batches(rule) and slot[-1].isdigit() else None


def takes_batches(rule: UpdaterConfig) -> bool:
    return isinstance(rule, MatrixRule) and is_ours(rule)


def update_batch(self: Any, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
    """Stacked axes join the batch, and several axes of outputs become one."""
    axes, xp, shape = axes_for(self), kit.xp, tuple(g.shape[1:])
    if not axes.stacked and len(axes.outputs) < 2:
        return self._update_batch(kit, w, g, state, clock)
    inner = [
        y
        for x in inner_axes(axes, len(shape))
        for y in (axes.outputs if x in axes.outputs else [x])
    ]
    order = (0, *(1 + x for x in (*axes.stacked, *inner)))
    moved, back = [g.shape[x] for x in order], tuple(map(order.index, range(len(order))))

    def folded(x: Value) -> Value:
        return xp.reshape(xp.permute_dims(x, order), (-1, *self._inner_shape(shape)))

    def unfolded(x: Value) -> Value:
        return xp.permute_dims(xp.reshape(x, tuple(moved)), back)

    # Any other slot has the stacked axes first.
    slots, skip = vars(state), 1 + len(axes.stacked)
    per_weight = [key for key in slots if axis_of_slot(self, key) is None]
    own = RuleState(
        {
            key: folded(x) if key in per_weight else xp.reshape(x, (-1, *x.shape[skip:]))
            for key, x in slots.items()
        }
    )
    update = self._update_batch(kit, folded(w), folded(g), own, clock)
    for key, x in vars(own).items():
        slots[key] = unfolded(x) if key in per_weight else xp.reshape(x, slots[key].shape)
    return unfolded(update)


def update_alone(kit: Kit, rule: Any, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
    """As a batch of one."""
    batch = RuleState({name: x[None] for name, x in vars(state).items()})
    update = update_batch(rule, kit, w[None], g[None], batch, clock)
    vars(state).update({name: x[0] for name, x in vars(batch).items()})
    return update[0]
