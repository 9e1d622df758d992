"""Writes the loop over one run of consecutive elements: block by block, if a slot is in 8 bits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from updaters.arrays import FLOAT32, FLOAT64, DType
from updaters.backends.cpu.codec import Block, bytes_for
from updaters.backends.cpu.lanes import I32, I64, IR, Lanes, stored_type, vectors
from updaters.config.blocks import BLOCK
from updaters.config.slots import CODES
from updaters.step import rounding
from updaters.step.encoding import cut_bits
from updaters.step.trace import Code

_VECTOR_BYTES = 64  # one register with AVX-512; LLVM splits it for narrower CPUs


class Loop(NamedTuple):
    """All that decides a body's machine code."""

    code: Code
    dtypes: tuple[DType | None, ...]
    """Of each array."""
    work_dtype: DType
    roundings: tuple[str | None, ...]
    """Of each stream."""
    noise_offsets: tuple[int, ...]
    standing: tuple[int, ...] = ()
    """The arrays that have one value for a whole run."""


class RunWriter:
    """Writes the LLVM code of the loop over one run of consecutive elements."""

    def __init__(
        self, builder: IR, loop: Loop, bases: Sequence[IR], width: IR, table: IR, key: IR
    ) -> None:
        self._builder, self._loop, self._bases, self._width = builder, loop, bases, width
        self._dtypes = [FLOAT64 if dtype is None else dtype for dtype in loop.dtypes]
        self._keys = [_key_of(builder, key, offset) for offset in loop.noise_offsets]
        self._widest = _VECTOR_BYTES // loop.work_dtype.itemsize
        numbers = builder.inttoptr(table, ir.DoubleType().as_pointer())
        self._coefficients = [
            builder.fptrunc(
                builder.load(builder.gep(numbers, [I64(i)])), stored_type(loop.work_dtype)
            )
            for kind, i, *_ in loop.code.instructions
            if kind == "coefficient"
        ]
        self._loaded, self._stored = loop.code.loaded, loop.code.stored
        used = self._loaded | self._stored
        self._coded = {
            x: str(code) for x, code in enumerate(loop.roundings) if code in CODES and x in used
        }

    def write(self, starts: Sequence[IR], aheads: Sequence[IR], length: IR) -> None:
        if not self._coded:
            return self._vectors(starts, aheads, length, {})
        b, width, first = self._builder, self._width, next(iter(self._coded))
        row_bytes = bytes_for(b, width)

        def locate(position: IR) -> tuple[IR, IR]:
            """Where its row begins, and its column."""
            row = b.udiv(position, width)
            return b.mul(row, row_bytes), b.sub(position, b.mul(row, width))

        def smaller(x: IR, y: IR) -> IR:
            return b.select(b.icmp_signed("<", x, y), x, y)

        here, soon = locate(starts[first]), locate(aheads[first])
        lead = b.sub(b.add(*soon), b.add(*here))
        cells = [cgutils.alloca_once_value(b, x) for x in (I64(0), *here)]
        check, each, end = (b.append_basic_block() for _ in range(3))
        b.branch(check)
        b.position_at_end(check)
        done, row, column = map(b.load, cells)
        b.cbranch(b.icmp_signed("<", done, length), each, end)

        b.position_at_end(each)
        edge = b.and_(column, I64(-BLOCK))
        size, inside = smaller(I64(BLOCK), b.sub(width, edge)), b.sub(column, edge)
        count = smaller(b.sub(size, inside), b.sub(length, done))
        offset = b.add(row, bytes_for(b, edge))
        blocks = {
            x: Block(b, code, b.add(self._bases[x], offset), size, inside)
            for x, code in self._coded.items()
        }
        for array in sorted(self._stored & blocks.keys()):
            blocks[array].open(b.icmp_signed("==", count, size))
        moved = [
            x if array in self._loop.standing else b.add(x, done) for array, x in enumerate(starts)
        ]
        soon_here = [
            b.add(offset, lead) if x in blocks else b.add(y, done) for x, y in enumerate(aheads)
        ]
        self._vectors(moved, soon_here, count, blocks)
        for array in sorted(self._stored & blocks.keys()):
            blocks[array].close()
        ends_row = b.icmp_signed("==", b.add(column, count), width)
        b.store(b.add(done, count), cells[0])
        b.store(b.select(ends_row, b.add(row, row_bytes), row), cells[1])
        b.store(b.select(ends_row, I64(0), b.add(column, count)), cells[2])
        b.branch(check)
        b.position_at_end(end)

    def _vectors(
        self, starts: Sequence[IR], aheads: Sequence[IR], length: IR, blocks: Mapping[int, Block]
    ) -> None:
        b, loop, one = self._builder, self._loop, Lanes(self._builder, self._loop.work_dtype, 1)
        standing = {}  # what is loaded before the loop, LLVM also computes with before it
        for array in (x for x in loop.standing if x in self._loaded):
            place = self._bases[array], self._dtypes[array]
            one.prefetch(*place, aheads[array])
            value = (
                blocks[array].load(one, I64(0))
                if array in blocks
                else one.load(*place, starts[array])
            )
            standing[array] = b.extract_element(value, I32(0))
        totals = {x: None for x in loop.code.added_to if x in loop.standing}
        for width, wider in ((self._widest, None), (4, self._widest), (1, 4)):
            wide = Lanes(b, FLOAT64, width)
            cells = {
                array: cgutils.alloca_once_value(
                    b, wide.constant(0.0) if x is None else wide.folded(x, width)
                )
                for array, x in totals.items()
            }
            with vectors(b, length, width, wider) as index:
                self._vector(width, index, starts, aheads, standing, cells, blocks)
            totals = {array: b.load(cell) for array, cell in cells.items()}
        for array, total in totals.items():
            at = self._bases[array], FLOAT64, starts[array]
            wide.store(b.fadd(wide.load(*at), total), *at)

    def _vector(
        self, width: int, index: IR, starts: Sequence[IR], aheads: Sequence[IR],
        standing: Mapping[int, IR], cells: Mapping[int, IR], blocks: Mapping[int, Block],
    ) -> None:  # fmt: skip
        b, loop, bases, dtypes = self._builder, self._loop, self._bases, self._dtypes
        lanes, wide = Lanes(b, loop.work_dtype, width), Lanes(b, FLOAT64, width)

        def leaf(kind: str, which: int) -> IR:
            if kind == "coefficient" or which in standing:
                return lanes.splat(
                    self._coefficients[which] if kind == "coefficient" else standing[which]
                )
            soon = b.add(aheads[which], index)
            if which in blocks:
                if width == self._widest:
                    lanes.prefetch(b.add(bases[which], soon), FLOAT32, I64(0))
                return blocks[which].load(lanes, index)
            if width == self._widest:
                lanes.prefetch(bases[which], dtypes[which], soon)
            return lanes.load(bases[which], dtypes[which], b.add(starts[which], index))

        values = lanes.run(loop.code, leaf)
        for (kind, array), result in loop.code.results:
            value, position = values[result], b.add(starts[array], index)
            place = bases[array], dtypes[array], position
            if kind == "store":
                rounds = loop.roundings[array]
                noise = rounds and lanes.noise(position, self._keys[array], cut_bits(rounds))
                if array in blocks:
                    blocks[array].store(lanes, value, index, noise)
                else:
                    lanes.store(value, *place, noise)
            else:
                value = wide.widen(value, loop.work_dtype)
                value = b.fmul(value, value) if kind == "squares" else value
                if array in cells:
                    b.store(b.fadd(b.load(cells[array]), value), cells[array])
                else:
                    wide.store(b.fadd(wide.load(*place), value), *place)


def _key_of(builder: IR, seed: IR, offset: int) -> IR:
    """`rounding.key_of`"""
    key = builder.add(seed, I64(offset))
    for shift, factor in rounding.MIXERS:
        key = builder.mul(builder.xor(key, builder.lshr(key, I64(shift))), I64(factor))
    return builder.trunc(builder.lshr(key, I64(32)), I32)
