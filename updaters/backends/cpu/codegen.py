"""Writes traced programs as LLVM IR, in explicit vectors.

Only IEEE operations are used, never fused or reordered, so an element's result is the same in
every lane, at every width and on every thread.
"""

from collections.abc import Callable, Iterator, Sequence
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
from updaters.step.plan import FIRST_SLOT, GRADIENT
from updaters.step.trace import LEAVES, Code

IR: TypeAlias = Any

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOAT_TYPES = {FLOAT64: ir.DoubleType(), FLOAT32: ir.FloatType(), FLOAT16: ir.HalfType()}
_VECTOR_BYTES = 64  # one register with AVX-512; LLVM splits it for narrower CPUs
LOOKAHEAD = 192  # how many elements ahead a loop over consecutive memory prefetches
_SUM_LANES = 16  # part of the result: changing it changes the last bits of every norm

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


def _stored(dtype: DType) -> IR:
    return _I16 if is_bfloat16(dtype) else _FLOAT_TYPES[dtype]


class _Lanes:
    """Operations on vectors of one width and dtype."""

    def __init__(self, builder: IR, dtype: DType, width: int) -> None:
        self.builder, self.dtype, self.width = builder, dtype, width
        self.type = self.vector(_stored(dtype))

    def vector(self, element: IR) -> IR:
        return ir.VectorType(element, self.width)

    def constant(self, value: float, element: IR = None) -> IR:
        return ir.Constant(self.vector(element or _stored(self.dtype)), [value] * self.width)

    def splat(self, scalar: IR) -> IR:
        empty = ir.Constant(self.vector(scalar.type), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _I32(0))
        return self.builder.shuffle_vector(first, empty, self.constant(0, _I32))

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
        result = self.constant(0.0)
        for lane in map(_I32, range(self.width)):
            scalars = [self.builder.extract_element(value, lane) for value in x]
            value = self.call(name if self.dtype == FLOAT64 else f"{name}f", *scalars)
            result = self.builder.insert_element(result, value, lane)
        return result

    def _place(self, base: IR, dtype: DType, index: IR) -> IR:
        element = self.builder.gep(
            self.builder.inttoptr(base, _stored(dtype).as_pointer()), [index]
        )
        return self.builder.bitcast(element, self.vector(_stored(dtype)).as_pointer())

    def load(self, base: IR, dtype: DType, index: IR) -> IR:
        stored = self.builder.load(self._place(base, dtype, index), align=1)
        return self.widen(stored, dtype)

    def prefetch(self, base: IR, dtype: DType, index: IR) -> None:
        """This reads nothing, so it may reach past an array's end."""
        b, byte_pointer = self.builder, cgutils.voidptr_t
        signature = ir.FunctionType(ir.VoidType(), [byte_pointer, _I32, _I32, _I32])
        function = b.module.declare_intrinsic("llvm.prefetch", [byte_pointer], signature)
        place = b.bitcast(self._place(base, dtype, index), byte_pointer)
        b.call(function, [place, _I32(0), _I32(3), _I32(1)])  # to read, into every cache, as data

    def store(self, value: IR, base: IR, dtype: DType, index: IR, noise: IR = None) -> None:
        stored = self.narrow(value, dtype, noise)
        self.builder.store(stored, self._place(base, dtype, index), align=1)

    def widen(self, value: IR, dtype: DType) -> IR:
        b = self.builder
        if is_bfloat16(dtype):  # the upper half of a float32
            bits = b.shl(b.zext(value, self.vector(_I32)), self.constant(16, _I32))
            value = b.bitcast(bits, self.vector(_stored(FLOAT32)))
        return value if value.type == self.type else b.fpext(value, self.type)

    def narrow(self, value: IR, dtype: DType, noise: IR = None) -> IR:
        """Round to nearest; or, for bfloat16 with 16 bits of `noise`, up or down without bias."""
        b = self.builder
        # A 16-bit value is rounded from its float32, as its master weight is.
        target = self.vector(_stored(widened(dtype)))
        value = value if value.type == target else b.fptrunc(value, target)
        if not is_bfloat16(dtype):
            return b.fptrunc(value, self.vector(_stored(dtype))) if dtype == FLOAT16 else value
        bits, sixteen = b.bitcast(value, self.vector(_I32)), self.constant(16, _I32)
        if noise is None:
            odd = b.and_(b.lshr(bits, sixteen), self.constant(1, _I32))
            noise = b.add(odd, self.constant(0x7FFF, _I32))
        noise = b.select(
            self.is_nan(value), self.constant(0, _I32), noise
        )  # a carry would spoil it
        return b.trunc(b.lshr(b.add(bits, noise), sixteen), self.vector(_I16))

    def noise(self, position: IR, key: IR) -> IR:
        """As `step.rounding` describes it."""
        b, stride = self.builder, rounding.STRIDE
        first = b.add(b.mul(b.trunc(position, _I32), _I32(stride)), key)
        lanes = ir.Constant(self.vector(_I32), [i * stride % 2**32 for i in range(self.width)])
        return b.lshr(b.add(self.splat(first), lanes), self.constant(16, _I32))


def _item(builder: IR, base: IR, element: IR, index: int) -> IR:
    return builder.gep(builder.inttoptr(base, element.as_pointer()), [_I64(index)])


@contextmanager
def _loop(builder: IR, length: IR, width: int, wider: int | None) -> Iterator[IR]:
    """Loop over the whole vectors that a loop of `wider` vectors has left."""
    start = builder.and_(length, _I64(-wider)) if wider else _I64(0)
    stop = builder.and_(length, _I64(-width))
    with cgutils.for_range_slice(builder, start, stop, _I64(width), _I64) as (index, _):
        yield index


def _scramble(builder: IR, key: IR, stream: int) -> IR:
    """`rounding.key_of`"""
    key = builder.add(key, _I64(stream * rounding.STREAM_STRIDE % 2**64))
    for shift, factor in rounding.MIXERS:
        key = builder.mul(builder.xor(key, builder.lshr(key, _I64(shift))), _I64(factor))
    return builder.trunc(builder.lshr(key, _I64(32)), _I32)


def prelude(builder: IR, arguments: Sequence[IR], code: Code) -> None:
    """(inputs, scheduled, scalars, coefficients: addresses; t, iteration, scale, norm, clock: float64)"""
    tables = dict(zip(("input", "scheduled", "scalar", "coefficient"), arguments, strict=False))
    lanes = _Lanes(builder, FLOAT64, 1)

    def leaf(kind: str, index: int) -> IR:
        if kind == "argument":
            return lanes.splat(arguments[len(tables) + index])
        return lanes.load(tables[kind], FLOAT64, _I64(index))

    values = lanes.run(code, leaf)
    for (kind, index), value in code.results:
        lanes.store(values[value], tables[kind], FLOAT64, _I64(index))


def body(
    builder: IR, arguments: Sequence[IR], code: Code, dtypes: Sequence[DType], work_dtype: DType
) -> None:
    """(streams, coefficients: addresses; start, gradient_start, length, key, ahead: int64)

    `ahead` is the `start` of elements that will be stepped soon, which are prefetched.
    """
    streams, table, start, gradient_start, length, key, ahead = arguments
    bases = [builder.load(_item(builder, streams, _I64, stream)) for stream in range(len(dtypes))]
    keys = [_scramble(builder, key, stream) for stream in range(len(dtypes))]
    coefficients = [
        builder.fptrunc(
            builder.load(_item(builder, table, ir.DoubleType(), i)), _stored(work_dtype)
        )
        for kind, i, *_ in code.instructions
        if kind == "coefficient"
    ]

    def step(lanes: _Lanes, index: IR) -> None:
        def position(stream: int) -> IR:
            return builder.add(gradient_start if stream == GRADIENT else start, index)

        def leaf(kind: str, which: int) -> IR:
            if kind == "coefficient":
                return lanes.splat(coefficients[which])
            if lanes.width == widest:
                soon = builder.add(gradient_start, _I64(LOOKAHEAD)) if which == GRADIENT else ahead
                lanes.prefetch(bases[which], dtypes[which], builder.add(soon, index))
            return lanes.load(bases[which], dtypes[which], position(which))

        values = lanes.run(code, leaf)
        for (_, stream), result in code.results:
            noise = lanes.noise(position(stream), keys[stream]) if stream >= FIRST_SLOT else None
            lanes.store(values[result], bases[stream], dtypes[stream], position(stream), noise)

    widest = _VECTOR_BYTES // work_dtype.itemsize
    for width, wider in ((widest, None), (4, widest), (1, 4)):
        with _loop(builder, length, width, wider) as index:
            step(_Lanes(builder, work_dtype, width), index)


def sum_of_squares(builder: IR, arguments: Sequence[IR], dtype: DType) -> IR:
    """(base: address; start, length: int64) -> float64, where no float32 can overflow it"""
    base, start, length = arguments
    total = ir.DoubleType()(0.0)
    for width, wider in ((_SUM_LANES, None), (1, _SUM_LANES)):
        lanes = _Lanes(builder, FLOAT64, width)
        sums = cgutils.alloca_once_value(builder, lanes.constant(0.0))
        with _loop(builder, length, width, wider) as index:
            if width > 1:
                lanes.prefetch(base, dtype, builder.add(builder.add(start, _I64(LOOKAHEAD)), index))
            x = lanes.load(base, dtype, builder.add(start, index))
            if dtype == FLOAT64:
                added = builder.fadd(builder.fmul(x, x), builder.load(sums))
            else:  # a narrower float's square is exact in float64, so fusing changes no bit
                added = lanes.intrinsic("fmuladd", x, x, builder.load(sums))
            builder.store(added, sums)
        for lane in range(width):
            total = builder.fadd(total, builder.extract_element(builder.load(sums), _I32(lane)))
    return total
