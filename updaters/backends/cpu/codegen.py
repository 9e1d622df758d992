"""Writes traced programs as LLVM IR: preludes, and the loops around `lanes`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from updaters.arrays import FLOAT64, DType
from updaters.backends.cpu.lanes import I32, I64, IR, Lanes, stored_type
from updaters.step import rounding
from updaters.step.plan import FIRST_SLOT, GRADIENT
from updaters.step.trace import Code

_VECTOR_BYTES = 64  # one register with AVX-512; LLVM splits it for narrower CPUs
LOOKAHEAD = 192  # how many elements ahead a loop over consecutive memory prefetches
_SUM_LANES = 16  # part of the result: changing it changes the last bits of every norm


class Loop(NamedTuple):
    """All that decides a body's machine code."""

    code: Code
    dtypes: tuple[DType | None, ...]
    """Of each array."""
    work_dtype: DType
    noise_offsets: tuple[int, ...]
    standing: tuple[int, ...] = ()
    """The arrays that have one value for a whole run."""


def _item(builder: IR, base: IR, element: IR, index: int) -> IR:
    return builder.gep(builder.inttoptr(base, element.as_pointer()), [I64(index)])


@contextmanager
def _loop(builder: IR, length: IR, width: int, wider: int | None) -> Iterator[IR]:
    """Loop over the whole vectors that a loop of `wider` vectors has left."""
    start = builder.and_(length, I64(-wider)) if wider else I64(0)
    stop = builder.and_(length, I64(-width))
    with cgutils.for_range_slice(builder, start, stop, I64(width), I64) as (index, _):
        yield index


def _scramble(builder: IR, key: IR, offset: int) -> IR:
    """`rounding.key_of`"""
    key = builder.add(key, I64(offset))
    for shift, factor in rounding.MIXERS:
        key = builder.mul(builder.xor(key, builder.lshr(key, I64(shift))), I64(factor))
    return builder.trunc(builder.lshr(key, I64(32)), I32)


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

    `ahead` is the `start` of elements that will be stepped soon, which are prefetched.
    """
    streams, table, start, gradient_start, length, key, ahead = arguments
    bases = [builder.load(_item(builder, streams, I64, array)) for array in range(len(loop.dtypes))]
    starts, aheads = [start] * len(bases), [ahead] * len(bases)
    starts[GRADIENT], aheads[GRADIENT] = gradient_start, builder.add(gradient_start, I64(LOOKAHEAD))
    _runner(builder, loop, bases, table, key)(starts, aheads, length)


def runs(builder: IR, arguments: Sequence[IR], loop: Loop) -> None:
    """(places, coefficients: addresses; length, count, key: int64), for `count` runs of that length

    `places` has three numbers for each array: its address, where the first run starts, and how much
    further each next one does.
    """
    places, table, length, count, key = arguments
    bases, firsts, strides = (
        [
            builder.load(_item(builder, places, I64, 3 * array + part))
            for array in range(len(loop.dtypes))
        ]
        for part in range(3)
    )
    run = _runner(builder, loop, bases, table, key)
    with cgutils.for_range(builder, count) as outer:
        starts = [
            builder.add(x, builder.mul(outer.index, y))
            for x, y in zip(firsts, strides, strict=True)
        ]
        run(starts, [builder.add(start, I64(LOOKAHEAD)) for start in starts], length)


def _runner(
    builder: IR, loop: Loop, bases: Sequence[IR], table: IR, key: IR
) -> Callable[[Sequence[IR], Sequence[IR], IR], None]:
    """Gives what writes the loop over one run of consecutive elements."""
    code, work_dtype = loop.code, loop.work_dtype
    dtypes = [FLOAT64 if dtype is None else dtype for dtype in loop.dtypes]
    keys = [_scramble(builder, key, offset) for offset in loop.noise_offsets]
    coefficients = [
        builder.fptrunc(
            builder.load(_item(builder, table, ir.DoubleType(), i)), stored_type(work_dtype)
        )
        for kind, i, *_ in code.instructions
        if kind == "coefficient"
    ]
    widest = _VECTOR_BYTES // work_dtype.itemsize

    def run(starts: Sequence[IR], aheads: Sequence[IR], length: IR) -> None:
        # What is loaded before the loop, LLVM also computes with before it.
        standing = {
            array: builder.extract_element(
                Lanes(builder, work_dtype, 1).load(bases[array], dtypes[array], starts[array]),
                I32(0),
            )
            for array in loop.standing
            if ("load", array) in code.instructions
        }
        totals = {
            array: None
            for (kind, array), _ in code.results
            if kind != "store" and array in loop.standing
        }
        for width, wider in ((widest, None), (4, widest), (1, 4)):
            lanes, wide = Lanes(builder, work_dtype, width), Lanes(builder, FLOAT64, width)
            cells = {
                array: cgutils.alloca_once_value(
                    builder, wide.constant(0.0) if x is None else wide.folded(x, width)
                )
                for array, x in totals.items()
            }
            with _loop(builder, length, width, wider) as index:
                step(lanes, wide, index, starts, aheads, standing, cells)
            totals = {array: builder.load(cell) for array, cell in cells.items()}
        for array, total in totals.items():
            place = bases[array], FLOAT64, starts[array]
            wide.store(builder.fadd(wide.load(*place), total), *place)

    def step(
        lanes: Lanes, wide: Lanes, index: IR, starts: Sequence[IR], aheads: Sequence[IR],
        standing: dict[int, IR], cells: dict[int, IR],
    ) -> None:  # fmt: skip
        def leaf(kind: str, which: int) -> IR:
            if kind == "coefficient" or which in standing:
                return lanes.splat(
                    coefficients[which] if kind == "coefficient" else standing[which]
                )
            if lanes.width == widest:
                lanes.prefetch(bases[which], dtypes[which], builder.add(aheads[which], index))
            return lanes.load(bases[which], dtypes[which], builder.add(starts[which], index))

        values = lanes.run(code, leaf)
        for (kind, array), result in code.results:
            value, position = values[result], builder.add(starts[array], index)
            place = bases[array], dtypes[array], position
            if kind == "store":
                lanes.store(
                    value,
                    *place,
                    lanes.noise(position, keys[array]) if array >= FIRST_SLOT else None,
                )
                continue
            value = wide.widen(value, work_dtype)
            value = builder.fmul(value, value) if kind == "squares" else value
            if array in cells:
                builder.store(builder.fadd(builder.load(cells[array]), value), cells[array])
            else:
                wide.store(builder.fadd(wide.load(*place), value), *place)

    return run


def sum_of_squares(builder: IR, arguments: Sequence[IR], dtype: DType) -> IR:
    """(base: address; start, length: int64) -> float64, where no float32 can overflow it"""
    base, start, length = arguments
    total = ir.DoubleType()(0.0)
    for width, wider in ((_SUM_LANES, None), (1, _SUM_LANES)):
        lanes = Lanes(builder, FLOAT64, width)
        sums = cgutils.alloca_once_value(builder, lanes.constant(0.0))
        with _loop(builder, length, width, wider) as index:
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
