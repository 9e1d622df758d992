"""The trace's operations as LLVM IR, in explicit vectors.

Only IEEE operations are used, never fused or reordered, so an element's result is the same in
every lane, at every width and on every thread.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from updaters.arrays import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    float_dtype,
    is_bfloat16,
    widened,
)
from updaters.step import rounding
from updaters.step.trace import LEAVES, Code

IR: TypeAlias = Any

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOAT_TYPES = {FLOAT64: ir.DoubleType(), FLOAT32: ir.FloatType(), FLOAT16: ir.HalfType()}

_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
}
_INTRINSICS = {
    "absolute": "fabs", "power": "pow",
    **{name: name for name in ("sqrt", "copysign", "floor", "ceil", "trunc", "rint")},
    **{name: name for name in ("exp", "exp2", "log", "log2", "log10", "sin", "cos")},
}  # fmt: skip
_C_LIBRARY = {
    "arctan": "atan", "arctan2": "atan2", "arcsinh": "asinh",
    **{name: name for name in ("tanh", "sinh", "cosh", "log1p", "expm1", "cbrt", "hypot")},
}  # fmt: skip


def stored_type(dtype: DType) -> IR:
    return I16 if is_bfloat16(dtype) else _FLOAT_TYPES[dtype]


class Lanes:
    """Operations on vectors of one width and dtype."""

    def __init__(self, builder: IR, dtype: DType, width: int) -> None:
        self.builder, self.dtype, self.width = builder, dtype, width
        self.type = self.vector(stored_type(dtype))

    def vector(self, element: IR) -> IR:
        return ir.VectorType(element, self.width)

    def constant(self, value: float, element: IR = None) -> IR:
        return ir.Constant(self.vector(element or stored_type(self.dtype)), [value] * self.width)

    def splat(self, scalar: IR) -> IR:
        empty = ir.Constant(self.vector(scalar.type), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, I32(0))
        return self.builder.shuffle_vector(first, empty, self.constant(0, I32))

    def run(self, code: Code, leaf: Callable[[str, int], IR]) -> list[IR]:
        values: list[IR] = []
        for operation, *operands in code.instructions:
            if operation == "constant":
                values.append(self.constant(*operands))
            elif operation in LEAVES:
                values.append(leaf(operation, *operands))
            else:
                values.append(self.compute(operation, *(values[index] for index in operands)))
        return values

    def compute(self, operation: str, *x: IR) -> IR:
        b, zero, one = self.builder, self.constant(0.0), self.constant(1.0)
        if operation in _ARITHMETIC:
            return getattr(b, _ARITHMETIC[operation])(*x)
        if operation in _COMPARISONS:
            return b.select(b.fcmp_ordered(_COMPARISONS[operation], *x), one, zero)
        if operation in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[operation], *x)
        if operation in _C_LIBRARY:
            return self.lane_by_lane(_C_LIBRARY[operation], *x)
        if operation.startswith("round_to_"):
            narrow = float_dtype(operation.removeprefix("round_to_"))
            return self.widen(self.narrow(x[0], narrow), narrow)
        match operation:
            case "not_equal":
                return b.select(b.fcmp_unordered("!=", *x), one, zero)
            case "negative":
                return b.fsub(self.constant(-0.0), x[0])
            case "where":
                return b.select(b.fcmp_unordered("!=", x[0], zero), x[1], x[2])
            case "maximum" | "minimum":  # as in numpy, a NaN on either side comes through
                picked = b.select(b.fcmp_ordered(">" if operation == "maximum" else "<", *x), *x)
                return b.select(self.is_nan(x[0]), x[0], picked)
        raise NotImplementedError(operation)

    def is_nan(self, value: IR) -> IR:
        return self.builder.fcmp_unordered("uno", value, value)

    def intrinsic(self, name: str, *x: IR) -> IR:
        return self.call(f"llvm.{name}.v{self.width}f{self.dtype.itemsize * 8}", *x)

    def call(self, name: str, *x: IR) -> IR:
        signature = ir.FunctionType(x[0].type, [value.type for value in x])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), x
        )

    def lane_by_lane(self, name: str, *x: IR) -> IR:
        name = name if self.dtype == FLOAT64 else f"{name}f"
        if name == "hypotf" and sys.platform == "win32":  # there it is only an inline function
            name = "_hypotf"
        result = self.constant(0.0)
        for lane in map(I32, range(self.width)):
            scalars = [self.builder.extract_element(value, lane) for value in x]
            value = self.call(name, *scalars)
            result = self.builder.insert_element(result, value, lane)
        return result

    def _place(self, base: IR, dtype: DType, index: IR) -> IR:
        element = self.builder.gep(
            self.builder.inttoptr(base, stored_type(dtype).as_pointer()), [index]
        )
        return self.builder.bitcast(element, self.vector(stored_type(dtype)).as_pointer())

    def load(self, base: IR, dtype: DType, index: IR) -> IR:
        stored = self.builder.load(self._place(base, dtype, index), align=1)
        return self.widen(stored, dtype)

    def prefetch(self, base: IR, dtype: DType, index: IR) -> None:
        """This reads nothing, so it may reach past an array's end."""
        b, byte_pointer = self.builder, cgutils.voidptr_t
        signature = ir.FunctionType(ir.VoidType(), [byte_pointer, I32, I32, I32])
        function = b.module.declare_intrinsic("llvm.prefetch", [byte_pointer], signature)
        place = b.bitcast(self._place(base, dtype, index), byte_pointer)
        b.call(function, [place, I32(0), I32(3), I32(1)])  # to read, into every cache, as data

    def store(self, value: IR, base: IR, dtype: DType, index: IR, noise: IR = None) -> None:
        stored = self.narrow(value, dtype, noise)
        self.builder.store(stored, self._place(base, dtype, index), align=1)

    def widen(self, value: IR, dtype: DType) -> IR:
        b = self.builder
        if is_bfloat16(dtype):  # the upper half of a float32
            bits = b.shl(b.zext(value, self.vector(I32)), self.constant(16, I32))
            value = b.bitcast(bits, self.vector(stored_type(FLOAT32)))
        if value.type == self.type:
            return value
        return b.fptrunc(value, self.type) if dtype == FLOAT64 else b.fpext(value, self.type)

    def narrow(self, value: IR, dtype: DType, noise: IR = None) -> IR:
        """Round to nearest; or, for bfloat16 with 16 bits of `noise`, up or down without bias."""
        b = self.builder
        # A 16-bit value is rounded from its float32, as its master weight is.
        target = self.vector(stored_type(widened(dtype)))
        value = value if value.type == target else b.fptrunc(value, target)
        if not is_bfloat16(dtype):
            return b.fptrunc(value, self.vector(stored_type(dtype))) if dtype == FLOAT16 else value
        bits, sixteen = b.bitcast(value, self.vector(I32)), self.constant(16, I32)
        if noise is None:
            odd = b.and_(b.lshr(bits, sixteen), self.constant(1, I32))
            noise = b.add(odd, self.constant(0x7FFF, I32))
        # A carry would spoil a NaN.
        noise = b.select(self.is_nan(value), self.constant(0, I32), noise)
        return b.trunc(b.lshr(b.add(bits, noise), sixteen), self.vector(I16))

    def part(self, value: IR, start: int, width: int) -> IR:
        mask = ir.Constant(ir.VectorType(I32, width), list(range(start, start + width)))
        return self.builder.shuffle_vector(value, value, mask)

    def folded(self, value: IR, width: int, combine: Callable[[IR, IR], IR] | None = None) -> IR:
        """Its halves added, or combined, until it is no wider than this."""
        while (half := value.type.count // 2) >= width:
            value = (combine or self.builder.fadd)(
                self.part(value, 0, half), self.part(value, half, half)
            )
        return value

    def noise(self, position: IR, key: IR, cut: int) -> IR:
        """As `step.rounding` describes it."""
        b, stride = self.builder, rounding.STRIDE
        first = b.add(b.mul(b.trunc(position, I32), I32(stride)), key)
        lanes = ir.Constant(self.vector(I32), [i * stride % 2**32 for i in range(self.width)])
        return b.lshr(b.add(self.splat(first), lanes), self.constant(32 - cut, I32))


@contextmanager
def vectors(builder: IR, length: IR, width: int, wider: int | None) -> Iterator[IR]:
    """Loop over the whole vectors that a loop of `wider` vectors has left."""
    start = builder.and_(length, I64(-wider)) if wider else I64(0)
    stop = builder.and_(length, I64(-width))
    with cgutils.for_range_slice(builder, start, stop, I64(width), I64) as (index, _):
        yield index
