"""Records what a function of scalars does, as two straight-line programs.

Whatever depends on no array element goes into the prelude, which runs once per step in float64.
The rest is the loop's body. Python numbers become inputs of the prelude, so changing a setting
does not change the program.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from updaters.config.schedule import Schedule
from updaters.errors import ConfigError, brief, listed

# An operation's name, then its operands: positions of earlier instructions, or a leaf's index.
Instruction = tuple[Any, ...]
LEAVES = ("input", "argument", "scalar", "load", "coefficient")

_ADVICE = "Use operators, numpy ufuncs and np.where, or derive from TensorRule for whole arrays."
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


class Expression(NDArrayOperatorsMixin):
    """A number that is not known yet. A truth value is 0 or 1."""

    def __init__(self, operation: str, *operands: Any) -> None:
        self.operation, self.overwritten = operation, False
        self.operands: tuple[Any, ...] = (
            operands if operation in LEAVES else tuple(map(lift, operands))
        )
        self.varies: bool = operation == "load" or any(
            isinstance(operand, Expression) and operand.varies for operand in self.operands
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__":
            raise ConfigError(f"np.{name}.{method} does not work on one element. {_ADVICE}")
        if options.keys() - {"out"}:
            raise ConfigError(f"np.{name} takes no {listed(options)} here. {_ADVICE}")
        if options:
            # `x += y` comes this way. It names a new value, so the old one must not be used.
            result = ufunc(*inputs)
            for target in options["out"]:
                target.overwritten = target.varies
            return result
        inputs = tuple(lift(x) if isinstance(x, Expression) else x for x in inputs)
        if name == "power" and isinstance(inputs[1], int | float) and inputs[1] in _EXACT_POWERS:
            return lift(_EXACT_POWERS[inputs[1]](inputs[0]))
        if name in _COMPOSED:
            return _COMPOSED[name](*inputs)
        return Expression(name, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return Expression("where", *args)
        if function is np.clip and len(args) == 3:
            return _COMPOSED["clip"](*args)
        raise ConfigError(
            f"{function.__module__}.{function.__name__} does not work on one element. {_ADVICE}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # numpy and Python look for their protocols
            raise AttributeError(name)
        raise ConfigError(f".{name} does not work on one element. {_ADVICE}")

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "`if`, `and`, `or`, max() and min() cannot branch on a value of the step. "
            "Use np.where, &, |, np.maximum and np.minimum."
        )

    def __float__(self) -> NoReturn:
        raise ConfigError(f"float() and the math module cannot take a value of the step. {_ADVICE}")


def lift(value: object) -> Expression:
    if isinstance(value, Expression):
        if value.overwritten:
            raise ConfigError(
                "a value was changed in place, by `out=` or an operator such as `+=`, and is still "
                "in use under another name. Assign the result instead: state.m = state.m + g."
            )
        return value
    if isinstance(value, Schedule):
        return Expression("input", value)
    if isinstance(value, int | float | np.number | np.bool_ | np.ndarray) and np.ndim(value) == 0:
        return Expression("input", float(value))
    raise ConfigError(f"expected a number in the rule's maths, got {brief(value)}. {_ADVICE}")


class Code(NamedTuple):
    """Instructions, and which of them each result is."""

    instructions: tuple[Instruction, ...]
    results: tuple[tuple[Instruction, int], ...]


class Trace(NamedTuple):
    prelude: Code
    body: Code
    inputs: tuple[float | Schedule, ...]


def compile_trace(stores: Mapping[int, Any], scalars: Mapping[int, Any]) -> Trace:
    """The programs that compute the given new values of streams and of scalars."""
    prelude: list[Instruction] = []
    body: list[Instruction] = []
    inputs: list[float | Schedule] = []
    coefficients: list[tuple[Instruction, int]] = []
    # By identity, as `==` builds an expression. Holding the node keeps its id from being reused.
    placed: dict[tuple[int, bool], tuple[int, Expression]] = {}

    def place(node: Expression, in_body: bool) -> int:
        if (id(node), in_body) not in placed:
            instruction: Instruction
            if in_body and not node.varies:
                instruction = ("coefficient", len(coefficients))
                coefficients.append((instruction, place(node, in_body=False)))
            elif node.operation == "input":
                instruction = ("input", len(inputs))
                inputs.append(node.operands[0])
            elif node.operation in LEAVES:
                instruction = (node.operation, *node.operands)
            else:
                instruction = (node.operation, *(place(x, in_body) for x in node.operands))
            code = body if in_body else prelude
            placed[id(node), in_body] = len(code), node
            code.append(instruction)
        return placed[id(node), in_body][0]

    stored = tuple((("store", stream), place(lift(x), True)) for stream, x in stores.items())
    if any(lift(x).varies for x in scalars.values()):
        raise ConfigError("a scalar cannot depend on w, g or a slot. Make it a slot.")
    kept = [(("scalar", index), place(lift(x), False)) for index, x in scalars.items()]
    return Trace(
        Code(tuple(prelude), (*coefficients, *kept)), Code(tuple(body), stored), tuple(inputs)
    )
