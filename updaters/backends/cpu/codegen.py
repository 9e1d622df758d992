"""Writes traced programs as LLVM IR: preludes, and the loops around `lanes`."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from updaters.arrays import FLOAT64, DType
from updaters.backends.cpu.lanes import I32, I64, IR, Lanes, vectors
from updaters.backends.cpu.run_writer import Loop, RunWriter
from updaters.step.plan import GRADIENT
from updaters.step.trace import Code

_ROWS_AHEAD = 4
LOOKAHEAD = 192  # how many elements ahead a loop over consecutive memory prefetches
_SUM_LANES = 16  # part of the result: changing it changes the last bits of every norm


def _item(builder: IR, base: IR, element: IR, index: int) -> IR:
    return builder.gep(builder.inttoptr(base, element.as_pointer()), [I64(index)])


def prelude(builder: IR, arguments: Sequence[IR], code: Code) -> None:
    """(inputs, scheduled, scalars, coefficients, totals: addresses; the trace's arguments: float64)"""
    tables = dict(
        zip(("input", "scheduled", "scalar", "coefficient", "total"), arguments, strict=False)
    )
    lanes = Lanes(builder, FLOAT64, 1)

    def leaf(kind: str, index: int) -> IR:
        if kind == "argument":
            return lanes.splat(arguments[len(tables) + index])
        return lanes.load(tables[kind], FLOAT64, I64(index))

    values = lanes.run(code, leaf)
    for (kind, index), value in code.results:
        lanes.store(values[value], tables[kind], FLOAT64, I64(index))


def body(builder: IR, arguments: Sequence[IR], loop: Loop) -> None:
    """(streams, coefficients: addresses; start, gradient_start, length, key, ahead: int64)

    `streams` has each array's address, and then the width of 8-bit rows. `ahead` is the `start` of
    elements that will be stepped soon, which are prefetched.
    """
    streams, table, start, gradient_start, length, key, ahead = arguments
    *bases, width = (
        builder.load(_item(builder, streams, I64, x)) for x in range(len(loop.dtypes) + 1)
    )
    starts, aheads = [start] * len(bases), [ahead] * len(bases)
    starts[GRADIENT], aheads[GRADIENT] = gradient_start, builder.add(gradient_start, I64(LOOKAHEAD))
    RunWriter(builder, loop, bases, width, table, key).write(starts, aheads, length)


def runs(builder: IR, arguments: Sequence[IR], loop: Loop) -> None:
    """(places, coefficients, rows: addresses; length, count, width, key: int64)

    It steps `count` runs of that length. `places` has three numbers for each array: its address,
    where the first run starts, and how much further each next one does. If there are `rows`, they
    stand for the runs' numbers in the parameter's own arrays.
    """
    places, table, rows, length, count, width, key = arguments
    bases, firsts, strides = (
        [
            builder.load(_item(builder, places, I64, 3 * array + part))
            for array in range(len(loop.dtypes))
        ]
        for part in range(3)
    )
    writer = RunWriter(builder, loop, bases, width, table, key)
    is_sparse = builder.icmp_unsigned("!=", rows, I64(0))
    listed = builder.inttoptr(builder.select(is_sparse, rows, places), I64.as_pointer())

    def row(number: IR) -> IR:
        return builder.load(builder.gep(listed, [builder.select(is_sparse, number, I64(0))]))

    with cgutils.for_range(builder, count) as outer:
        soon = builder.add(outer.index, I64(_ROWS_AHEAD))
        soon = row(builder.select(builder.icmp_signed("<", soon, count), soon, outer.index))
        own = builder.select(is_sparse, row(outer.index), outer.index)
        starts, aheads = [], []
        for array, (first, stride) in enumerate(zip(firsts, strides, strict=True)):
            follows_rows = GRADIENT < array < len(loop.roundings)
            starts.append(
                builder.add(first, builder.mul(own if follows_rows else outer.index, stride))
            )
            aheads.append(builder.add(starts[-1], I64(LOOKAHEAD)))
            if follows_rows:  # which no CPU can foresee
                aheads[-1] = builder.select(
                    is_sparse, builder.add(first, builder.mul(soon, stride)), aheads[-1]
                )
        writer.write(starts, aheads, length)


def sum_of_squares(builder: IR, arguments: Sequence[IR], dtype: DType) -> IR:
    """(base: address; start, length: int64) -> float64, where no float32 can overflow it"""
    base, start, length = arguments
    total = ir.DoubleType()(0.0)
    for width, wider in ((_SUM_LANES, None), (1, _SUM_LANES)):
        lanes = Lanes(builder, FLOAT64, width)
        sums = cgutils.alloca_once_value(builder, lanes.constant(0.0))
        with vectors(builder, length, width, wider) as index:
            if width > 1:
                lanes.prefetch(base, dtype, builder.add(builder.add(start, I64(LOOKAHEAD)), index))
            x = lanes.load(base, dtype, builder.add(start, index))
            if dtype == FLOAT64:
                added = builder.fadd(builder.fmul(x, x), builder.load(sums))
            else:  # a narrower float's square is exact in float64, so fusing changes no bit
                added = lanes.intrinsic("fmuladd", x, x, builder.load(sums))
            builder.store(added, sums)
        for lane in range(width):
            total = builder.fadd(total, builder.extract_element(builder.load(sums), I32(lane)))
    return total
