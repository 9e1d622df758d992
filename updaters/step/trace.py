"""Records what `maths.step` does, as two straight-line programs.

Whatever depends on no array element goes into the prelude, which runs once per step in float64.
The rest is the loop's body. Python numbers become inputs of the prelude, so a setting changes the
programs only where a rule branches on it.
"""

from typing import Any, NamedTuple

import numpy as np

from updaters.config.updater import Clock
from updaters.step import maths
from updaters.step.operand import Operand
from updaters.step.plan import Recipe, schedules_of

# An operation's name, then its operands: positions of earlier instructions, or a leaf's detail.
Instruction = tuple[Any, ...]
LEAVES = ("input", "scheduled", "argument", "scalar", "load", "coefficient", "constant")


class Expression(Operand):
    """A number that is not known yet."""

    def __init__(self, operation: str, *operands: Any) -> None:
        self.operation, self.operands = operation, operands
        self.varies = operation == "load" or (
            operation not in LEAVES and any(operand.varies for operand in operands)
        )

    def number(self, value: float, *, fixed: bool = False) -> "Expression":
        return Expression("constant" if fixed else "input", value)

    def computed(self, operation: str, *operands: "Expression") -> "Expression":
        return Expression(operation, *operands)


class Code(NamedTuple):
    """Instructions, and which of them each result is."""

    instructions: tuple[Instruction, ...]
    results: tuple[tuple[Instruction, int], ...]


class Trace(NamedTuple):
    prelude: Code
    body: Code
    inputs: tuple[float, ...]


def trace(recipe: Recipe, masked: bool = False) -> Trace:
    """The prelude's arguments are t, the iteration, the scale, the norm, and which clock it is.

    With `masked`, a further stream has each element's clock, and only this clock's elements change.
    """
    settings = recipe.settings
    t, iteration, scale, norm, clock = (Expression("argument", index) for index in range(5))
    scheduled = [Expression("scheduled", i) for i in range(1 + len(schedules_of(settings)))]
    stores, scalars = maths.step(
        recipe,
        {s: Expression("load", s) for s, dtype in enumerate(recipe.dtypes) if dtype is not None},
        [Expression("scalar", index) for index in range(len(settings.updater.scalars()))],
        maths.Moment(Clock(t, iteration), scheduled, scale, norm),
    )

    if masked:
        is_own = Expression("load", len(recipe.dtypes)) == clock
        stores = {s: np.where(is_own, x, Expression("load", s)) for s, x in stores.items()}

    prelude: list[Instruction] = []
    body: list[Instruction] = []
    inputs: list[float] = []
    coefficients: list[tuple[Instruction, int]] = []
    placed: dict[tuple[int, bool], int] = {}  # by identity, as `==` builds an expression

    def place(node: Expression, in_body: bool) -> int:
        if (id(node), in_body) not in placed:
            instruction: Instruction
            if in_body and not node.varies and node.operation != "constant":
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
            placed[id(node), in_body] = len(code)
            code.append(instruction)
        return placed[id(node), in_body]

    stored = tuple((("store", stream), place(x, True)) for stream, x in stores.items())
    kept = [(("scalar", index), place(x, False)) for index, x in enumerate(scalars)]
    return Trace(
        Code(tuple(prelude), (*coefficients, *kept)), Code(tuple(body), stored), tuple(inputs)
    )
