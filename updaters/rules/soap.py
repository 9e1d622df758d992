"""SOAP (arXiv 2409.11321)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from updaters.arrays import Shape
from updaters.config.fields import Count, PositiveCount
from updaters.config.kit import Kit
from updaters.config.matrix import MatrixRule, axes_for
from updaters.config.registry import register
from updaters.config.schedule import LearningRate
from updaters.config.slots import Sum
from updaters.config.updater import Clock, RuleState, Slots, Value
from updaters.rules.adam import AdamMoments
from updaters.rules.common import Beta1, Beta2, DecoupledDecay, is_used

ByAxis = Mapping[int, Value]

_MOST_AXES = 8


@register
class SOAP(AdamMoments, MatrixRule):
    """Adam in the eigenbasis of the gradients' covariance along each axis. A vector gets plain Adam.

    The first step only finds that basis, and moves nothing.
    """

    _state_family = "SOAP"  # its moments lie in that basis

    learning_rate: LearningRate = 3e-3
    beta1: Beta1 = 0.95
    beta2: Beta2 = 0.95
    weight_decay: DecoupledDecay = 0.01
    precondition_every: PositiveCount = 10
    """Steps between updates of the basis."""
    max_precondition_size: Count = 10_000
    """A longer axis is not rotated. An axis of length n costs 2 n**2 values of state."""

    def slots(self) -> Slots:
        squares = (f"{kind}{axis}" for axis in range(_MOST_AXES) for kind in ("factor", "basis"))
        return {**super().slots(), **dict.fromkeys(squares, Sum(0))}

    def slot_shapes(self, shape: Shape) -> dict[str, Shape]:
        inner, stacked = self._inner_shape(shape), [shape[x] for x in axes_for(self).stacked]
        squares = {
            f"{kind}{axis}": (*stacked, length, length)
            for axis, length in enumerate(inner[:_MOST_AXES])
            if len(inner) > 1 and length <= self.max_precondition_size
            for kind in ("factor", "basis")
        }
        return {"m": shape, "v": shape, **squares}

    def _update_batch(self, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        xp, slots, t = kit.xp, vars(state), clock.t - 1
        axes = [axis for axis in range(_MOST_AXES) if f"basis{axis}" in slots]
        for axis in axes:
            rows = xp.reshape(xp.moveaxis(g, axis + 1, 1), (g.shape[0], g.shape[axis + 1], -1))
            columns, key = xp.matrix_transpose(rows), f"factor{axis}"
            slots[key] = kit.product_plus(1 - self.beta2, rows, columns, self.beta2, slots[key])
        factors, bases = (
            {axis: slots[f"{kind}{axis}"] for axis in axes} for kind in ("factor", "basis")
        )

        def first() -> Any:
            return xp.zeros_like(g), state.m, state.v, _eigenvectors(kit, factors)

        def later() -> Any:
            rotated = _rotated(xp, g, bases)
            m, v = (
                kit.mix(state.m, rotated, self.beta1),
                kit.mix(state.v, rotated * rotated, self.beta2),
            )
            size = self.learning_rate * (1 - self.beta2**t) ** 0.5 / (1 - self.beta1**t)
            step = _rotated(xp, m / (xp.sqrt(v) + self.epsilon), bases, back=True)
            # The weights decay as they are after the step.
            decay = self.learning_rate * self.weight_decay
            step = kit.mix(size * step, w, 1 - decay) if is_used(self.weight_decay) else size * step
            due = t % self.precondition_every == 0
            return step, *kit.either(
                due, lambda: _refreshed(kit, m, v, factors, bases), lambda: (m, v, bases)
            )

        step, state.m, state.v, new = kit.either(t == 0, first, later)
        slots.update({f"basis{axis}": basis for axis, basis in new.items()})
        return step


def _rotated(xp: Any, x: Value, bases: ByAxis, back: bool = False) -> Value:
    for axis, basis in bases.items():
        if axis + 2 == x.ndim:
            rows = xp.reshape(x, (x.shape[0], -1, x.shape[-1]))
            x = xp.reshape(rows @ (xp.matrix_transpose(basis) if back else basis), x.shape)
        else:
            blocks = xp.reshape(
                x, (x.shape[0], math.prod(x.shape[1 : axis + 1]), x.shape[axis + 1], -1)
            )
            x = xp.reshape(
                (basis if back else xp.matrix_transpose(basis))[:, None] @ blocks, x.shape
            )
    return x


def _eigenvectors(kit: Kit, factors: ByAxis) -> ByAxis:
    """Each factor's eigenvectors, in order of falling eigenvalue."""
    xp, eyes = kit.xp, {axis: kit.eye(x.shape[-1], x) for axis, x in factors.items()}
    shifted = {axis: x + 1e-30 * eyes[axis] for axis, x in factors.items()}
    return _decomposed(kit, lambda x: xp.flip(xp.linalg.eigh(x)[1], axis=-1), shifted, eyes)[0]


def _refreshed(kit: Kit, m: Value, v: Value, factors: ByAxis, bases: ByAxis) -> Any:
    """One step of power iteration. `m` is carried into the new basis, and `v` only follows its order."""
    xp, products, orders = kit.xp, {}, {}
    for axis, basis in bases.items():
        product = factors[axis] @ basis
        orders[axis] = xp.argsort(-xp.sum(basis * product, axis=-2), axis=-1, stable=True)
        products[axis] = _taken(xp, product, orders[axis], 2)
    new, worked = _decomposed(kit, lambda x: xp.linalg.qr(x)[0], products, bases)
    for axis, order in orders.items():
        has_moved = xp.reshape(worked[axis], (-1,) + (1,) * (v.ndim - 1))
        v = xp.where(has_moved, _taken(xp, v, order, axis + 1), v)
    return _rotated(xp, _rotated(xp, m, bases, back=True), new), v, new


def _taken(xp: Any, x: Value, order: Value, axis: int) -> Value:
    shape = [length if number in (0, axis) else 1 for number, length in enumerate(x.shape)]
    return xp.take_along_axis(
        x, xp.broadcast_to(xp.reshape(order, tuple(shape)), x.shape), axis=axis
    )


def _decomposed(
    kit: Kit, decompose: Callable[[Value], Value], given: ByAxis, old: ByAxis
) -> tuple[ByAxis, ByAxis]:
    """The new bases, with the `old` one wherever it fails, and where it has worked."""
    xp = kit.xp

    def is_finite(x: Value) -> Value:
        return xp.all(xp.isfinite(x), axis=(-2, -1), keepdims=True)

    def attempt(x: Value) -> list[Value]:
        try:
            return [decompose(x)]
        except (ValueError, RuntimeError):  # numpy's and torch's LinAlgError
            return [x * math.nan]

    usable, new, worked = {axis: is_finite(x) for axis, x in given.items()}, {}, {}
    results = kit.by_owners([(attempt, [xp.where(usable[x], given[x], old[x])]) for x in given])
    for axis, (basis,) in zip(given, results, strict=True):
        worked[axis] = usable[axis] & is_finite(basis)
        new[axis] = xp.where(worked[axis], basis, old[axis])
        message = "SOAP could not decompose a factor, and keeps its old basis for it."
        kit.warn_unless(xp.all(worked[axis]), message)
    return new, worked
