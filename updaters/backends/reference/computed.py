"""Operands that hold their numbers, so that a breakpoint in a rule shows them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from updaters.arrays import FLOAT32, FLOAT64, DType, float_dtype
from updaters.config.kit import Kit, Shard
from updaters.step.axes import Axes, Frame
from updaters.step.operand import Operand
from updaters.step.protocols import Arithmetic

_STANDARD_NAMES = {
    "absolute": "abs", "power": "pow", "rint": "round", "arctan": "atan", "arctan2": "atan2",
    "arcsinh": "asinh",
}  # fmt: skip


class NeedsWhole(Exception):
    """A rule has taken a sum of a value of which only a piece is here."""


class AwaitsOthers(Exception):
    """A rule has come to a shared sum. It is called again once all have come to it."""

    def __init__(self, own: Any) -> None:
        self.own = own


class AwaitsRanks(AwaitsOthers):
    """A rule has summed its rank's rows. It is called again once the ranks have added theirs up."""


class AwaitsOwners(AwaitsOthers):
    """A rule has work on whole matrices. It is called again once their owners have done that."""


@dataclass
class Call(Frame):
    """One call of a rule: its device, and the sums and shard that its operands need."""

    device: Arithmetic = field(kw_only=True)
    is_deferred: bool = False
    is_piece: bool = False
    is_traced: bool = False
    """Whether XLA compiles it, whose code has no slow subnormal numbers."""
    shared: Sequence[Any] = ()
    """The shared sums that are known so far."""
    shard: Shard | None = None
    """If the values that are shaped like the weights are only this rank's rows."""
    totals: Iterator[Any] = field(default_factory=lambda: iter(()))
    """The sums over all the ranks' rows that are known so far, in the order that the rule takes them."""
    kit: Kit | None = None


class Computed(Operand):
    """An operand with real numbers.

    It is an array on the device if it varies by element. Otherwise it is a float64, which is on the
    host unless the step is deferred.
    """

    def __init__(
        self, value: Any, frame: Call, varies: bool, axes: Axes = (), is_rows: bool = False
    ) -> None:
        self.frame: Call = frame
        self.is_rows = is_rows
        """Whether it has only this rank's rows. A sum's result is whole on every rank."""
        self.value, self.device, self.varies, self.axes = value, frame.device, varies, axes

    def number(self, value: Any, *, fixed: bool = False) -> "Computed":
        is_plain = isinstance(value, int | float)
        return Computed(np.float64(value) if is_plain else value, self.frame, False)

    @property
    def is_on_host(self) -> bool:
        return not self.varies and isinstance(self.value, float)

    def on_device(self, dtype: DType | None = None) -> Any:
        """Its numbers as floats that the device can compute with, by default in the working dtype."""
        dtype = dtype or self.frame.work_dtype
        if self.is_on_host:
            return self.device.from_host(np.asarray(self.value, dtype))
        return self.device.namespace.astype(self.value, self.device.dtype(dtype), copy=False)

    def computed(self, operation: str, *operands: "Computed") -> "Computed":
        varies = any(operand.varies for operand in operands)
        if is_rows := self.frame.shard is not None and any(x.is_rows for x in operands):
            operands = tuple(x.own_rows() for x in operands)
        if all(operand.is_on_host for operand in operands):
            value = np.float64(getattr(np, operation)(*(operand.value for operand in operands)))
        elif not varies:
            wide = (operand.on_device(FLOAT64) for operand in operands)
            value = self.device.in_float64(self._elementwise(operation, *wide))
        elif operation == "where" and operands[0].varies:
            condition, *choices = operands
            xp = self.device.namespace
            mask = xp.astype(condition.value, xp.bool, copy=False)
            value = xp.where(mask, *(choice.on_device() for choice in choices))
        else:
            value = self._elementwise(operation, *(operand.on_device() for operand in operands))
        return Computed(value, self.frame, varies, is_rows=is_rows)

    def own_rows(self) -> "Computed":
        shard = self.frame.shard
        if self.is_rows or shard is None or shard.axis not in self.axes:
            return self
        return Computed(self.value[self._at(shard)], self.frame, True, self.axes, True)

    def _at(self, shard: Shard) -> tuple[Any, ...]:
        after = len(self.axes) - 1 - self.axes.index(shard.axis)
        return ..., slice(shard.own.start, shard.own.stop), *[slice(None)] * after

    def _over_the_ranks(self, own: Any, axes: tuple[int, ...]) -> Any:
        """The total of this rank's sum over these axes. If rows are kept, the others' are zeros here."""
        shard, xp = self.frame.shard, self.device.namespace
        if shard is None or not self.is_rows:
            return own
        if (total := next(self.frame.totals, None)) is not None:
            return total
        if shard.axis in self.axes and (at := self.axes.index(shard.axis)) not in axes:
            shape = [*own.shape]
            shape[at - len(self.axes)] = shard.shape[shard.axis]
            own, rows = xp.zeros(shape, dtype=own.dtype, device=own.device), own
            own[self._at(shard)] = rows
        raise AwaitsRanks(own)

    def summed(self, axes: tuple[int, ...], squared: bool, shared: int | None) -> "Computed":
        frame, xp, total = self.frame, self.device.namespace, self.value
        if frame.is_piece:
            raise NeedsWhole
        if shared is not None and shared < len(frame.shared):
            if self.is_rows:
                next(frame.totals)
            return self.number(frame.shared[shared])
        if self.varies:
            wide = self.device.in_float64(self.value)
            wide = wide * wide if squared else wide
            if any(x is not None for number, x in enumerate(self.axes) if number not in axes):
                # Counted from the end, as a batch has another axis in front.
                total = xp.sum(wide, axis=tuple(x - len(self.axes) for x in axes), keepdims=True)
                total = xp.astype(
                    self._over_the_ranks(total, axes), self.device.dtype(frame.work_dtype)
                )
                return Computed(self.device.adopt(total), frame, True)
            total = self._over_the_ranks(xp.sum(wide), axes)
            total = total if frame.is_deferred else float(total)
        if shared is not None:
            raise AwaitsOthers(total)
        return self.number(total)

    def zeroed_below(self, smallest: float) -> Any:
        if self.frame.is_traced:
            return self
        if not (self.varies and hasattr(self.value, "hardshrink")):
            return super().zeroed_below(smallest)
        # torch does it in one call.
        limit = float(np.nextafter(smallest, 0, dtype=self.frame.work_dtype))
        return Computed(
            self.on_device().hardshrink(limit), self.frame, True, self.axes, self.is_rows
        )

    def rearranged(self, axes: Axes) -> "Computed":
        if self.frame.is_piece:
            raise NeedsWhole
        value = self.value
        if self.varies:  # of a sparse gradient, only some rows are here
            lengths = dict(zip(self.axes[::-1], value.shape[::-1], strict=False))
            shape = tuple(1 if axis is None else lengths.get(axis, 1) for axis in axes)
            value = self.device.namespace.reshape(value, shape)
        return Computed(value, self.frame, self.varies, axes, self.is_rows)

    def _elementwise(self, operation: str, *x: Any) -> Any:
        xp = self.device.namespace
        if operation.startswith("round_to_"):
            narrow = float_dtype(operation.removeprefix("round_to_"))
            return xp.astype(narrowed(x[0], narrow, self.device), x[0].dtype)
        match operation:  # those that the standard lacks, or has for other arguments
            case "where":
                return xp.where(x[0] != 0, x[1], x[2])
            case "exp2":
                return 2.0 ** x[0]
            case "cbrt":
                return xp.copysign(xp.abs(x[0]) ** (1 / 3), x[0])
        return getattr(xp, _STANDARD_NAMES.get(operation, operation))(*x)

    def __repr__(self) -> str:
        return str(self.value)

    def __format__(self, form: str) -> str:
        return format(self.value, form)


def narrowed(array: Any, dtype: DType, device: Arithmetic) -> Any:
    """Rounded to nearest. A 16-bit value is rounded from its float32, as its master weight is."""
    xp = device.namespace
    if dtype.itemsize == 2:
        array = xp.astype(array, device.dtype(FLOAT32), copy=False)
    return xp.astype(array, device.dtype(dtype), copy=False)
