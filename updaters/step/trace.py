"""Records what `maths.step` does, as straight-line programs: one pass, and more if it takes sums.

In a pass, whatever depends on no array element goes into the prelude, which runs in float64. The
rest is the loop's body. Python numbers become inputs of the prelude, so a setting changes the
programs only where a rule branches on it.

Nothing is stored before all sums are known. So each pass computes what it needs from the arrays
as they were, and none needs a temporary.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from updaters.arrays import FLOAT32, Geometry, Shape
from updaters.config.base import tagged_in
from updaters.config.registry import is_built_in
from updaters.config.schedule import Schedule
from updaters.config.settings import Settings
from updaters.config.slots import needs_shape, slots_of
from updaters.config.updater import Clock, TensorRule
from updaters.errors import ConfigError
from updaters.step import maths
from updaters.step.axes import Axes, Domain, Frame, domain_of
from updaters.step.operand import Operand
from updaters.step.plan import WEIGHTS, Counters, Plan, Recipe, Target, cells_of

# An operation's name, then its operands: positions of earlier instructions, or a leaf's detail.
Instruction = tuple[Any, ...]
LEAVES = ("input", "scheduled", "argument", "scalar", "total", "load", "coefficient", "constant")

# When a pass can run: after how many rounds of shared sums, and after how many sums since. It is
# the same for parameters whose own sums differ, so that they reach a shared sum together.
Phase = tuple[int, int]
LAST = 2**16


class Expression(Operand):
    """A number that is not known yet."""

    def __init__(
        self, frame: "_Recording", operation: str, *operands: Any, axes: Axes = ()
    ) -> None:
        self.frame: _Recording = frame
        self.operation, self.operands, self.axes = operation, operands, axes
        inner = () if operation in LEAVES else operands
        self.varies = operation == "load" or any(operand.varies for operand in inner)
        self.known_from: Phase = max((operand.known_from for operand in inner), default=(0, 0))

    def number(self, value: float, *, fixed: bool = False) -> "Expression":
        return Expression(self.frame, "constant" if fixed else "input", value)

    def computed(self, operation: str, *operands: "Expression") -> "Expression":
        return Expression(self.frame, operation, *operands)

    def summed(self, axes: tuple[int, ...], squared: bool, shared: int | None) -> "Expression":
        frame, (rounds, depth) = self.frame, self.known_from
        kept = domain_of(tuple(x for number, x in enumerate(self.axes) if number not in axes))
        phase = (rounds, depth if shared is None else LAST)
        result = Expression(frame, "load" if kept else "total", len(frame.domains))
        result.known_from = (rounds, depth + 1) if shared is None else (rounds + 1, 0)
        frame.sums.append(
            (Sum(len(frame.domains), domain_of(self.axes), phase, shared), self, squared)
        )
        frame.domains.append(kept)
        return result

    def rearranged(self, axes: Axes) -> "Expression":
        result = Expression(self.frame, self.operation, *self.operands, axes=axes)
        result.known_from = self.known_from
        return result

    def __repr__(self) -> str:
        return "<a placeholder>"

    def __format__(self, form: str) -> str:
        return repr(self)


class Code(NamedTuple):
    """Instructions, and which of them each result is."""

    instructions: tuple[Instruction, ...]
    results: tuple[tuple[Instruction, int], ...]

    @property
    def loaded(self) -> set[int]:
        """The arrays that a body reads."""
        return {x[1] for x in self.instructions if x[0] == "load"}

    @property
    def stored(self) -> set[int]:
        return {array for (kind, array), _ in self.results if kind == "store"}

    @property
    def added_to(self) -> list[int]:
        """The sums that a body adds to, in the order of its results."""
        return [array for (kind, array), _ in self.results if kind != "store"]


class Sum(NamedTuple):
    """A sum that a rule takes, which one pass computes and later passes read."""

    array: int
    """Its number. Sums are float64 arrays that follow the streams."""
    over: Domain
    """That of what is summed."""
    phase: Phase
    shared: int | None


class Pass(NamedTuple):
    """A loop over a domain. Its body's results are to "store", or to add as a "sum" or as "squares"."""

    phase: Phase
    domain: Domain
    prelude: Code
    body: Code
    wide: bool
    """Whether it sums a number that does not vary, and so is in float64."""


class Trace(NamedTuple):
    """The recorded operations of one parameter's step, as loops for a back end to compile."""

    passes: tuple[Pass, ...]
    """In order. The last one's prelude has the rule's new scalars."""
    sums: tuple[Sum, ...]
    domains: tuple[Domain, ...]
    """Of each stream, and then of each sum."""
    inputs: tuple[float, ...]
    reads_shape: bool

    @property
    def is_elementwise(self) -> bool:
        return len(self.passes) == 1 and len(set(self.domains)) == 1

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether some rows can be stepped without the others."""
        return all(0 in domain for domain in self.domains) or self.is_elementwise

    @property
    def shares_sums(self) -> bool:
        """Whether it sums over all the parameters of its rule."""
        return any(total.shared is not None for total in self.sums)

    def loads(self, stream: int) -> bool:
        return any(stream in each.body.loaded for each in self.passes)


class _Recording(Frame):
    """The frame of a step that is being traced, which collects its sums."""

    sums: list[tuple[Sum, Expression, bool]]
    domains: list[Domain]


def trace(recipe: Recipe, shape: Shape, masked: bool = False) -> Trace:
    """A prelude's arguments are t, the iteration, the scale, the norm, and which clock it is.

    With `masked`, a further stream has each element's clock, and only this clock's elements change.
    A user's rule is traced anew each time, since a function that it calls may have been redefined.
    """
    return (_remembered if is_built_in(type(recipe.settings.updater)) else _trace)(
        recipe, shape, masked
    )


def _trace(recipe: Recipe, shape: Shape, masked: bool) -> Trace:
    rule, axes = recipe.settings.updater, recipe.axes(shape)
    frame = _Recording(shape, recipe.work_dtype)
    frame.sums, frame.domains = [], [*map(domain_of, axes)]
    frame.reads_shape = needs_shape(rule)

    def leaves(kind: str, count: int) -> list[Expression]:
        return [Expression(frame, kind, index) for index in range(count)]

    t, iteration, scale, norm, clock = leaves("argument", 5)
    scheduled = leaves("scheduled", 1 + len(cells_of(recipe.settings)))
    loaded = {
        stream: Expression(frame, "load", stream, axes=axes[stream])
        for stream, dtype in enumerate(recipe.dtypes)
        if dtype is not None
    }
    now = maths.Moment(Clock(t, iteration), scheduled, scale, norm)
    try:
        stores, scalars = maths.step(recipe, loaded, leaves("scalar", len(rule.scalars())), now)
    except ConfigError as error:
        raise ConfigError(f"{rule.type}.update: {error}") from error
    if masked and not frame.sums:
        is_own = Expression(frame, "load", len(recipe.dtypes)) == clock
        stores = {s: np.where(is_own, x, Expression(frame, "load", s)) for s, x in stores.items()}

    wanted: defaultdict[tuple[Phase, Domain, bool], list[tuple[Instruction, Expression]]] = (
        defaultdict(list)
    )
    for total, value, squared in frame.sums:
        kind = "squares" if squared else "sum"
        wanted[total.phase, total.over, not value.varies].append(((kind, total.array), value))
    for stream, value in stores.items():
        # A larger domain is stored first, since it may read a smaller one's slots.
        domain = frame.domains[stream]
        wanted[(LAST, -len(domain)), domain, False].append((("store", stream), value))
    if scalars and len(wanted) > 1:  # all other preludes need the old ones
        wanted[(LAST, LAST), (), True] = []

    inputs: list[float] = []
    keys = sorted(wanted)
    passes = [
        Pass(*key[:2], *_split(wanted[key], scalars if key == keys[-1] else [], inputs), key[2])
        for key in keys
    ]
    sums = tuple(total for total, _, _ in frame.sums)
    return Trace(tuple(passes), sums, tuple(frame.domains), tuple(inputs), frame.reads_shape)


_remembered = lru_cache(256)(_trace)


def reads_weights(plan: Plan) -> bool:
    """Of a plan that writes updates."""
    kinds = {(x.cohort, x.geometry): x for x in plan.targets if not x.settings.frozen}
    return any(
        isinstance(x.settings.updater, TensorRule)
        or trace(plan.recipe(x, x.settings), x.geometry.shape).loads(WEIGHTS)
        for x in kinds.values()
    )


def _trace_of(settings: Settings, geometry: Geometry) -> Trace:
    slots = dict.fromkeys(slots_of(settings.updater, geometry))
    target = Target(
        "", geometry, settings, FLOAT32, FLOAT32, range(0), slots=slots, state_dtype=FLOAT32
    )
    return trace(Plan([target], Counters.unread()).recipe(target, settings), geometry.shape)


def reads_counts(settings: Settings, geometry: Geometry) -> bool:
    """Whether a step depends on how many came before it, by the rule or by a schedule."""
    if isinstance(settings.updater, TensorRule) or any(
        isinstance(x, Schedule) for x in tagged_in((settings.updater, settings.regularization))
    ):
        return True
    used = {x for each in _trace_of(settings, geometry).passes for x in each.prelude.instructions}
    return not used.isdisjoint({("argument", 0), ("argument", 1)})


def shares_sums(settings: Settings, geometry: Geometry) -> bool:
    return (
        not isinstance(settings.updater, TensorRule) and _trace_of(settings, geometry).shares_sums
    )


def _split(
    results: list[tuple[Instruction, Expression]], scalars: list[Expression], inputs: list[float]
) -> tuple[Code, Code]:
    """The prelude and the body for these results. Their numbers are added to `inputs`."""
    prelude: list[Instruction] = []
    body: list[Instruction] = []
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

    stored = tuple((result, place(x, True)) for result, x in results)
    kept = [(("scalar", index), place(x, False)) for index, x in enumerate(scalars)]
    return Code(tuple(prelude), (*coefficients, *kept)), Code(tuple(body), stored)
