"""ND4J's legacy AdaGrad, which its word vectors train with. It is not an `UpdaterConfig`."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from updaters.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Geometry,
    Order,
    as_shape,
    check_writable,
    flat_view,
)
from updaters.config.base import Config, coerce
from updaters.config.fields import AnyFloat, Count, NonNegative, to_whole_number
from updaters.errors import ConfigError, GradientError, LayoutError
from updaters.rules.adagrad import AdaGrad

_EPSILON = 1e-6


class _Saved(Config):
    """The JSON form of a `LegacyAdaGrad`."""

    learning_rate: NonNegative
    epsilon: NonNegative
    shape: tuple[Count, ...] | None = None
    iterations: Count = 0
    dtype: Literal["float32", "float64"] = "float64"
    history_shape: tuple[Count, ...] | None = None
    history: Annotated[tuple[AnyFloat, ...], Field(fail_fast=True)] | None = None


class LegacyAdaGrad:
    """A history of squared gradients, stepped whole, by element or by slice.

    Each form returns the update and leaves the weights to the caller.

    >>> round(LegacyAdaGrad(shape=(2, 3)).column_update(2.0, column=0), 7)
    0.1999998
    """

    def __init__(
        self,
        learning_rate: float = 0.1,
        epsilon: float = _EPSILON,
        shape: int | Sequence[int] | None = None,
    ) -> None:
        self._rule = AdaGrad(learning_rate=learning_rate, epsilon=epsilon)
        self.shape = None if shape is None else as_shape(shape, "shape")
        self.history: Array | None = None
        self.iterations = 0

    @property
    def learning_rate(self) -> float:
        return self._rule.learning_rate_at(self.iterations)

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._rule = self._rule.with_learning_rate(value)

    @property
    def epsilon(self) -> float:
        return float(self._rule.epsilon)

    def state_size(self, shape: int | Sequence[int]) -> int:
        return self._rule.state_size(shape)

    def set_state_view(
        self, view: Array, shape: Sequence[int], order: Order, initialize: bool
    ) -> None:
        """Keep the history in the caller's memory. `initialize` fills it with epsilon."""
        flat = flat_view(view, "the view")
        geometry = Geometry.ordered(as_shape(shape, "shape"), order)
        if flat.size != geometry.size or flat.dtype not in (FLOAT32, FLOAT64):
            raise LayoutError(
                f"the view: expected {geometry.size} float32 or float64 values for the shape "
                f"{geometry.shape}, got {flat.size} of {flat.dtype}."
            )
        if initialize:
            flat[:] = self.epsilon
        self.history, self.shape = geometry.view(flat), geometry.shape

    def dense_update(self, gradient: Array) -> Array:
        """An AdaGrad step, written over the gradient."""
        if self.history is None:
            raise LayoutError("the dense form needs a history. Call set_state_view first.")
        self._rule.instantiate({"grad": self.history}, False).apply(gradient, self.iterations)
        self.iterations += 1
        return gradient

    def column_update(
        self, gradient: float, column: int, shape: Sequence[int] | None = None
    ) -> float:
        """The update of one element, by row-major index, from its history before this gradient."""
        history = self._history_or(1.0, shape)
        column = _checked_index(column, history.size, "column")
        _check_finite(gradient)
        update = self.learning_rate * gradient / (math.sqrt(history.flat[column]) + self.epsilon)
        history.flat[column] += gradient * gradient
        self.history, self.iterations = history, self.iterations + 1
        return update

    def slice_update(
        self, gradient: Array, index: int, shape: Sequence[int] | None = None
    ) -> Array:
        """The update of one slice of the first axis, written over the gradient.

        No epsilon is added, and the history grows by the square of the update, after its use.
        """
        history = self._history_or(self.epsilon, shape)
        index = _checked_index(index, len(history), "slice")
        row = history[index : index + 1]
        if check_writable(gradient, "the gradient").size != row.size or gradient.dtype.kind != "f":
            raise GradientError(
                f"the gradient: expected the {row.size} floats of one slice, "
                f"got {gradient.size} of {gradient.dtype}."
            )
        _check_finite(gradient)
        gradient *= (self.learning_rate / np.sqrt(row)).reshape(gradient.shape)
        row += np.square(gradient).reshape(row.shape)
        self.history, self.iterations = history, self.iterations + 1
        return gradient

    def subset(self, index: int) -> "LegacyAdaGrad":
        """An independent copy of one row's history, or one element's. Its epsilon is the default."""
        history = self._history_or(1.0, None)
        rows = history if history.ndim == 2 and 1 not in history.shape else history.reshape(-1, 1)
        index = _checked_index(index, len(rows), "subset")
        child = LegacyAdaGrad(self.learning_rate, shape=(1, rows.shape[1]))
        self.history, child.history = history, rows[index : index + 1].copy()
        return child

    def to_json(self) -> str:
        """The settings, the counter and the history's values."""
        fields: dict[str, Any] = {
            name: getattr(self, name)
            for name in ("learning_rate", "epsilon", "shape", "iterations")
        }
        if self.history is not None:
            fields["dtype"], fields["history_shape"] = self.history.dtype.name, self.history.shape
            fields["history"] = self.history.ravel().tolist()
        return _Saved(**fields).to_json()

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. The history is then the object's own, not a view."""
        try:  # a history may be far larger than the limit for a config
            saved = coerce(_Saved, json.loads(text))
            restored = cls(saved.learning_rate, saved.epsilon, saved.shape)
            if saved.history is not None:
                restored.history = np.array(saved.history, saved.dtype).reshape(saved.history_shape)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"not a saved LegacyAdaGrad: {error}") from None
        restored.iterations = saved.iterations
        return restored

    def __repr__(self) -> str:
        history = "no history yet" if self.history is None else f"{self.history.dtype} history"
        return (
            f"<LegacyAdaGrad: rate {self.learning_rate}, shape {self.shape}, {history}, "
            f"{self.iterations} iterations>"
        )

    def _history_or(self, initial: float, shape: Sequence[int] | None) -> Array:
        if self.history is not None:
            return self.history
        if (shape := self.shape if shape is None else shape) is None:
            raise LayoutError("there is no history yet. Give a shape, or call set_state_view.")
        return np.full(as_shape(shape, "shape"), initial)


def _checked_index(index: int, count: int, what: str) -> int:
    index = to_whole_number(index, what)
    if not 0 <= index < count:
        raise GradientError(f"{what}: expected an index from 0 to {count - 1}, got {index}.")
    return index


def _check_finite(gradient: Array | float) -> None:
    if not np.isfinite(gradient).all():
        raise GradientError("the gradient holds a NaN or an infinity. Nothing was changed.")
