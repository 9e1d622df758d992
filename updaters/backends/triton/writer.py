"""Lines of Triton: the trace's operations, and the forms that values are stored in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from updaters.arrays import FLOAT16, FLOAT32, FLOAT64, DType, float_dtype, is_bfloat16, widened
from updaters.step import rounding
from updaters.step.trace import LEAVES, Code

# A row of the table that each step uploads, for each target. The last two are floats.
GRADIENT_AT, COUNT, SCALE, ITERATION, NOW_SIZE = range(5)

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*"}
_COMPARISONS = {
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==",
    "not_equal": "!=",
}  # fmt: skip
LIBRARY_NAMES = {"power": "pow", "arctan": "atan", "arctan2": "atan2", "arcsinh": "asinh"}


class Source(NamedTuple):
    """A kernel's source text, and what a launch needs to know of it."""

    text: str
    fields: tuple[str, ...]
    """The columns of its table of jobs."""
    warps: int


def stored_type(dtype: DType) -> str:
    return "tl.uint16" if is_bfloat16(dtype) else f"tl.{dtype.name}"


class Writer:
    """Each program of a kernel takes one tile of one job. Every value gets a name of its own."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.type = dtype, stored_type(dtype)
        self._fields: dict[str, None] = {}
        self._lines: list[str] = []
        self._depth = 1

    def field(self, name: str) -> str:
        self._fields[name] = None
        return name

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        self.line(f"{(name := f'v{len(self._lines)}')} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def now(self, column: int) -> str:
        table = "floats" if column >= SCALE else "ints"
        return f"tl.load({table} + {self.field('target')} * {NOW_SIZE} + {column})"

    def if_stepped(self) -> str:
        return f"if ({self.now(GRADIENT_AT)} != 0) & (tl.load(go) != 0)"

    def pointer(self, address: str, element: str) -> str:
        return self.let(f"{address}.to(tl.pointer_type({element}))")

    def source(self, warps: int) -> Source:
        head = [
            "program = tl.program_id(0).to(tl.int64)",
            f"job = jobs + tl.load(tiles + 2 * program).to(tl.int64) * {len(self._fields)}",
            "tile = tl.load(tiles + 2 * program + 1).to(tl.int64)",
            *(f"{name} = tl.load(job + {number})" for number, name in enumerate(self._fields)),
        ]
        lines = [
            "def kernel(tiles, jobs, ints, floats, norms, scalars, go):",
            *(f"    {line}" for line in head),
            *self._lines,
        ]
        return Source("\n".join(lines) + "\n", tuple(self._fields), warps)

    def run(self, code: Code, leaf: Callable[[str, int], str]) -> list[str]:
        values: list[str] = []
        for operation, *operands in code.instructions:
            if operation == "constant":
                values.append(self.let(f"tl.full((), {operands[0]!r}, {self.type})"))
            elif operation in LEAVES:
                values.append(self.let(leaf(operation, *operands)))
            else:
                values.append(self.let(self._computed(operation, *(values[x] for x in operands))))
        return values

    def _computed(self, operation: str, *x: str) -> str:
        if operation in _OPERATORS:
            return f" {_OPERATORS[operation]} ".join(x)
        if operation in _COMPARISONS:
            return f"({x[0]} {_COMPARISONS[operation]} {x[1]}).to({self.type})"
        if operation.startswith("round_to_"):
            narrow = float_dtype(operation.removeprefix("round_to_"))
            return self.widened(self.narrowed(x[0], narrow), narrow)
        is_single = self.dtype == FLOAT32  # whose plain division and root are approximate
        match operation:
            case "divide":
                return f"tl.div_rn({x[0]}, {x[1]})" if is_single else " / ".join(x)
            case "sqrt":
                return f"tl.sqrt_rn({x[0]})" if is_single else f"tl.sqrt({x[0]})"
            case "absolute":
                return f"tl.abs({x[0]})"
            case "negative":  # Triton's own subtracts from zero, which loses a zero's sign
                return f"{x[0]} * -1.0"
            case "where":
                return f"tl.where({x[0]} != 0, {x[1]}, {x[2]})"
            case "maximum" | "minimum":  # as in numpy, a NaN on either side comes through
                order = ">" if operation == "maximum" else "<"
                return f"tl.where(({x[0]} {order} {x[1]}) | ({x[0]} != {x[0]}), {x[0]}, {x[1]})"
        return f"library.{LIBRARY_NAMES.get(operation, operation)}({', '.join(x)})"

    def widened(self, stored: str, dtype: DType) -> str:
        if is_bfloat16(dtype):  # the upper half of a float32
            stored = f"({stored}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)"
        return self.let(f"{stored}.to({self.type})")

    def narrowed(self, value: str, dtype: DType, noise: str | None = None) -> str:
        """Rounded to nearest; or, for bfloat16 with 16 bits of `noise`, up or down without bias."""
        # A 16-bit value is rounded from its float32, as its master weight is.
        value = self.let(f"{value}.to({stored_type(widened(dtype))})")
        if dtype in (FLOAT16, FLOAT32, FLOAT64):
            return self.let(f"{value}.to({stored_type(dtype)})")
        to_even = f"(({value}.to(tl.int32, bitcast=True) >> 16 & 1) + 0x7FFF)"
        return self.let(f"({self.rounded(value, noise or to_even)} >> 16).to(tl.uint16)")

    def rounded(self, single: str, noise: str) -> str:
        """The bits of a float32, plus the noise. A carry would spoil a NaN."""
        bits = f"{single}.to(tl.int32, bitcast=True)"
        return self.let(f"{bits} + tl.where({single} != {single}, 0, {noise})")

    def noise(self, position: str, offset: int, cut: int) -> str:
        """As `step.rounding` describes it."""
        seed = f"({self.field('seed')} + {self.now(COUNT)}).to(tl.uint64)"
        key = self.let(f"{seed} + tl.full((), {offset}, tl.uint64)")
        for shift, factor in rounding.MIXERS:
            key = self.let(f"({key} ^ ({key} >> {shift})) * tl.full((), {factor}, tl.uint64)")
        at = f"({position}.to(tl.uint32) + {self.field('piece_start')}.to(tl.uint32))"
        bits = f"{at} * tl.full((), {rounding.STRIDE}, tl.uint32) + ({key} >> 32).to(tl.uint32)"
        return self.let(f"(({bits}) >> {32 - cut}).to(tl.int32)")
