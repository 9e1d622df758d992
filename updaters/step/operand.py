"""What a rule computes with. numpy's calls on it become a few operations that all back ends have."""

import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from updaters.arrays import FLOAT64, DType, Shape
from updaters.errors import ConfigError, brief, listed
from updaters.step.axes import Axes, Frame, broadcast, chosen_axes, domain_of, indexed

# By numpy's names. Beside these there are `where`, and `round_to_` with a dtype's name.
OPERATIONS = frozenset(
    [
        "less", "less_equal", "greater", "greater_equal", "equal", "not_equal",
        "add", "subtract", "multiply", "divide", "negative", "power", "maximum",
        "minimum", "absolute", "copysign", "sqrt", "cbrt", "hypot", "floor", "ceil", "trunc", "rint",
        "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "sinh", "cosh",
        "arctan", "arctan2", "arcsinh",
    ]
)  # fmt: skip

_ADVICE = (
    "Use operators, numpy ufuncs, np.where, np.sum, np.mean and np.linalg.norm, or derive from "
    "TensorRule for all of numpy."
)
_EXACT_POWERS: dict[float, Callable[..., Any]] = {
    0: lambda x: 1.0,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: np.sqrt,
    -0.5: lambda x: 1 / np.sqrt(x),
    -1: lambda x: 1 / x,
}
_COMPOSED: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: np.where(x > 0, 1.0, np.where(x < 0, -1.0, x)),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < np.inf,
    **dict.fromkeys(["logical_not", "invert"], lambda x: x == 0),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda x, y: np.where(x, y != 0, 0.0)),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda x, y: np.where(x, 1.0, y != 0)),
}


class Operand(NDArrayOperatorsMixin):
    """A truth value is 0 or 1."""

    frame: Frame
    varies = False
    """Whether it differs between elements. If not, it is computed once, in float64."""
    axes: Axes = ()
    difference: "tuple[Operand, ...]" = ()
    """The two sides, if it came from a subtraction."""
    overwritten = False

    def number(self, value: float, *, fixed: bool = False) -> Self:
        """An operand of this kind. A `fixed` one is the same for all settings."""
        raise NotImplementedError

    def computed(self, operation: str, *operands: Self) -> Self:
        raise NotImplementedError

    def summed(self, axes: tuple[int, ...], squared: bool, shared: int | None) -> Self:
        """Over some of its own axes, which are kept. A sum over all no longer varies.

        A `shared` sum, which has that number, also runs over all parameters with this rule.
        """
        raise NotImplementedError

    def rearranged(self, axes: Axes) -> Self:
        """The same values, with axes of length 1 added or taken out."""
        raise NotImplementedError

    def _applied(self, operation: str, *operands: Self) -> Self:
        result = self.computed(operation, *operands)
        result.axes = broadcast(*(operand.axes for operand in operands))
        return result

    @property
    def shape(self) -> Shape:
        return self.frame.shape_of(self.axes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self.frame.work_dtype if self.varies else FLOAT64

    def sum(self, axis: Any = None, *, keepdims: bool = False, squared: bool = False) -> Self:
        chosen = chosen_axes(axis, self.ndim)
        kept = tuple(None if number in chosen else x for number, x in enumerate(self.axes))
        result = self.lift(self)
        if self.varies and (kept != self.axes or not domain_of(kept)):
            result = result.summed(chosen, squared, None)
            result.axes = kept
        elif squared:
            result = result * result
        left = tuple(x for number, x in enumerate(kept) if keepdims or number not in chosen)
        return result if left == kept else result.rearranged(left)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        count = math.prod(self.shape[number] for number in chosen_axes(axis, self.ndim))
        return self.sum(axis, keepdims=keepdims) * (1 / max(count, 1))

    def zeroed_below(self, smallest: float) -> Any:
        is_tiny = abs(self) < self.number(smallest, fixed=True)
        return np.where(is_tiny, self.number(0.0, fixed=True), self)

    def sum_over_parameters(self) -> Self:
        number = self.frame.shared_sums
        self.frame.shared_sums += 1
        return self.lift(self).summed(tuple(range(self.ndim)), False, number).rearranged(())

    def __getitem__(self, key: Any) -> Self:
        return self.lift(self).rearranged(indexed(self.axes, key, self.ndim))

    def lift(self, value: Any) -> Self:
        if isinstance(value, type(self)):
            if value.overwritten:
                raise ConfigError(
                    "a value was changed in place, by `out=` or an operator such as `+=`, and is "
                    "still in use under another name. Assign the result instead: "
                    "state.m = state.m + g."
                )
            return value
        if isinstance(value, int | float) or (
            isinstance(value, np.number | np.bool_ | np.ndarray) and value.ndim == 0
        ):
            return self.number(float(value))
        raise ConfigError(f"expected a number in the rule's maths, got {brief(value)}. {_ADVICE}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__":
            raise ConfigError(f"np.{name}.{method} cannot be compiled. {_ADVICE}")
        if options:
            if options.keys() - {"out"}:
                raise ConfigError(f"np.{name} takes no {listed(options)} here. {_ADVICE}")
            # `x += y` comes this way. It names a new value, so the old one must not be used.
            result = ufunc(*inputs)
            for target in options["out"]:
                target.overwritten = target.varies
            return result
        if name == "power" and isinstance(inputs[1], int | float) and inputs[1] in _EXACT_POWERS:
            return self.lift(_EXACT_POWERS[inputs[1]](self.lift(inputs[0])))
        operands = tuple(map(self.lift, inputs))
        if name in _COMPOSED:
            return _COMPOSED[name](*operands)
        if name not in OPERATIONS:
            raise ConfigError(f"np.{name} cannot be compiled. Write it with simpler ufuncs.")
        result = self._applied(name, *operands)
        if name == "subtract":
            result.difference = operands
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return self._applied("where", *map(self.lift, args))
        if function is np.clip and len(args) == 3:
            return _COMPOSED["clip"](*args)
        if (
            function in (np.sum, np.mean)
            and len(args) <= 2
            and options.keys() <= {"axis", "keepdims"}
        ):
            return getattr(self, function.__name__)(*args[1:], **options)
        if function is np.linalg.norm:
            return _norm(*args, **options)
        if function in (np.shape, np.ndim, np.size) and len(args) == 1 and not options:
            return getattr(self, function.__name__)
        raise ConfigError(
            f"{function.__module__}.{function.__name__} cannot be compiled like this. {_ADVICE}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # numpy and Python look for their protocols
            raise AttributeError(name)
        raise ConfigError(f".{name} cannot be compiled. {_ADVICE}")

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "`if`, `and`, `or`, max() and min() cannot branch on a value of the step. "
            "Use np.where, &, |, np.maximum and np.minimum."
        )

    def __float__(self) -> NoReturn:
        raise ConfigError(f"float() and the math module cannot take a value of the step. {_ADVICE}")


def _norm(x: Operand, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = len(chosen_axes(axis, x.ndim)) == 1
    if ord == 1 and is_vector:
        return abs(x).sum(axis, keepdims=keepdims)
    if ord not in (None, 2 if is_vector else "fro"):
        raise ConfigError(f"np.linalg.norm cannot be compiled with ord={brief(ord)}. {_ADVICE}")
    return np.sqrt(x.sum(axis, keepdims=keepdims, squared=True))
