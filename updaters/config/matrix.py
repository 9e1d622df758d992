"""Rules that multiply matrices. They step a batch of parameters of one shape, on the array API."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Self, TypeVar

from updaters.arrays import Shape
from updaters.config.kit import Kit
from updaters.config.structure import FIRST_AXIS, Axes
from updaters.config.updater import Clock, RuleState, TensorRule, UpdaterConfig, Value, is_ours

R = TypeVar("R", bound=UpdaterConfig)


class MatrixRule(TensorRule):
    """A rule that multiplies matrices. Each parameter gets a copy of it that knows its axes."""

    _takes_shards: ClassVar[bool] = False
    """Whether it can step one rank's part of a parameter. If not, it gets whole parameters, unstacked."""

    def replace(self, **changes: Any) -> Self:
        return with_axes(super().replace(**changes), axes_for(self))

    def _inner_shape(self, shape: Shape) -> Shape:
        """The shape without its stacked axes, and with all its output axes merged into one."""
        axes = axes_for(self)
        width = math.prod(shape[x] for x in axes.outputs if x < len(shape))
        return tuple(width if x in axes.outputs else shape[x] for x in inner_axes(axes, len(shape)))

    @abstractmethod
    def _update_batch(self, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        """As `update`, with parameters along a first axis of `w`, `g` and each slot."""

    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        from array_api_compat import array_namespace

        return update_alone(Kit(array_namespace(g)), self, w, g, state, clock)


def axes_for(rule: UpdaterConfig) -> Axes:
    """The axes of the parameter that this copy of a matrix rule steps."""
    axes: Axes = (rule.__pydantic_private__ or {}).get("_axes", FIRST_AXIS)
    return axes


def with_axes(rule: R, axes: Axes) -> R:
    """A copy of a matrix rule for a parameter with these axes. Any other rule is returned as it is."""
    if not isinstance(rule, MatrixRule) or axes == axes_for(rule):
        return rule
    copy = rule.model_copy()
    object.__setattr__(copy, "__pydantic_private__", {"_axes": axes})
    return copy


def inner_axes(axes: Axes, ndim: int) -> list[int]:
    """The axes that are not stacked. The first output axis stands for all the outputs."""
    return [x for x in range(ndim) if x not in axes.stacked and x not in axes.outputs[1:]]


def axis_of_slot(rule: UpdaterConfig, slot: str) -> int | None:
    """The inner axis that a matrix rule's slot belongs to, as `basis1` does. None for any other."""
    return int(slot[-1]) if takes_batches(rule) and slot[-1].isdigit() else None


def takes_batches(rule: UpdaterConfig) -> bool:
    return isinstance(rule, MatrixRule) and is_ours(rule)


def takes_shards(self: Any) -> bool:
    return takes_batches(self) and self._takes_shards


def update_batch(self: Any, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
    """Step a batch of parameters. Stacked axes join the batch, and the output axes are merged."""
    axes, xp, shape = axes_for(self), kit.xp, tuple(g.shape[1:])
    if self._takes_shards or (not axes.stacked and len(axes.outputs) < 2):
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
    """Step one parameter, as a batch of one."""
    batch = RuleState({name: x[None] for name, x in vars(state).items()})
    update = update_batch(rule, kit, w[None], g[None], batch, clock)
    vars(state).update({name: x[0] for name, x in vars(batch).items()})
    return update[0]
