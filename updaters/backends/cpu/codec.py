"""`step.encoding` as LLVM IR, for one block at a time."""

from llvmlite import ir
from numba.core import cgutils

from updaters.arrays import FLOAT32
from updaters.backends.cpu.lanes import I16, I32, I64, IR, Lanes, vectors
from updaters.config.blocks import BLOCK, HEADER
from updaters.step.encoding import CUT_BITS, MAGNITUDE, levels_of

_I8 = ir.IntType(8)
_WIDTHS = ((32, None), (4, 32))


def bytes_for(builder: IR, values: IR) -> IR:
    """`blocks.bytes_for`"""
    blocks = builder.udiv(builder.add(values, I64(BLOCK - 1)), I64(BLOCK))
    return builder.add(builder.mul(blocks, I64(HEADER)), _padded(builder, values))


def _padded(builder: IR, values: IR) -> IR:
    return builder.and_(builder.add(values, I64(3)), I64(-4))


class Block:
    """New values wait on the stack, already rounded, until `close` knows the largest."""

    def __init__(self, builder: IR, encoding: str, address: IR, size: IR, inside: IR) -> None:
        self._builder, self._encoding, self._address = builder, encoding, address
        self._length, self._inside = _padded(builder, size), inside
        self._scale = builder.load(builder.inttoptr(address, I32.as_pointer()), align=1)
        self._waiting = builder.ptrtoint(cgutils.alloca_once(builder, I16, BLOCK), I64)

    def _codes(self, lanes: Lanes, index: IR) -> IR:
        place = self._builder.add(self._builder.add(self._address, I64(HEADER)), index)
        return self._builder.inttoptr(place, lanes.vector(_I8).as_pointer())

    def _rounded(self, lanes: Lanes, index: IR) -> IR:
        place = self._builder.add(self._waiting, self._builder.shl(index, I64(1)))
        return self._builder.inttoptr(place, lanes.vector(I16).as_pointer())

    def _bits(self, lanes: Lanes, index: IR) -> IR:
        b, zero = self._builder, lanes.constant(0, I32)
        codes = b.zext(b.load(self._codes(lanes, index), align=1), lanes.vector(I32))
        magnitudes = b.and_(codes, lanes.constant(levels_of(self._encoding), I32))
        bits = b.add(b.shl(magnitudes, lanes.constant(CUT_BITS, I32)), lanes.splat(self._scale))
        bits = b.select(b.icmp_unsigned("==", magnitudes, zero), zero, bits)
        return b.or_(bits, b.shl(b.xor(codes, magnitudes), lanes.constant(24, I32)))

    def _keep(self, lanes: Lanes, bits: IR, index: IR) -> None:
        b = self._builder
        upper = b.trunc(b.lshr(bits, lanes.constant(CUT_BITS, I32)), lanes.vector(I16))
        b.store(upper, self._rounded(lanes, index), align=1)

    def open(self, is_whole: IR) -> None:
        """Unless all its values are to be stored, the others are coded again as they are."""
        b, lanes = self._builder, Lanes(self._builder, FLOAT32, 4)
        b.store(lanes.constant(0, I16), self._rounded(lanes, b.sub(self._length, I64(4))), align=1)
        with b.if_then(b.not_(is_whole), likely=False), vectors(b, self._length, 4, None) as index:
            self._keep(lanes, self._bits(lanes, index), index)

    def load(self, lanes: Lanes, index: IR) -> IR:
        bits = self._bits(lanes, self._builder.add(self._inside, index))
        return lanes.widen(self._builder.bitcast(bits, lanes.vector(ir.FloatType())), FLOAT32)

    def store(self, lanes: Lanes, value: IR, index: IR, noise: IR) -> None:
        b = self._builder
        noise = b.select(lanes.is_nan(value), lanes.constant(0, I32), noise)
        bits = b.add(b.bitcast(lanes.narrow(value, FLOAT32), lanes.vector(I32)), noise)
        self._keep(lanes, bits, b.add(self._inside, index))

    def close(self) -> None:
        b, top = self._builder, None

        def larger(x: IR, y: IR) -> IR:
            return b.select(b.icmp_signed(">", x, y), x, y)

        for width, wider in _WIDTHS:
            lanes = Lanes(b, FLOAT32, width)
            cell = cgutils.alloca_once_value(
                b, lanes.constant(0, I16) if top is None else lanes.folded(top, width, larger)
            )
            with vectors(b, self._length, width, wider) as index:
                rounded = b.load(self._rounded(lanes, index), align=1)
                b.store(larger(b.and_(rounded, lanes.constant(MAGNITUDE, I16)), b.load(cell)), cell)
            top = b.load(cell)
        top = b.extract_element(lanes.folded(top, 1, larger), I32(0))
        base = larger(b.sub(b.or_(top, I16(7)), I16(levels_of(self._encoding))), I16(0))
        b.store(
            b.shl(b.zext(base, I32), I32(CUT_BITS)),
            b.inttoptr(self._address, I32.as_pointer()),
            align=1,
        )
        for width, wider in _WIDTHS:
            lanes = Lanes(b, FLOAT32, width)
            with vectors(b, self._length, width, wider) as index:
                rounded = b.load(self._rounded(lanes, index), align=1)
                lowest = lanes.constant(0, I16)
                magnitudes = b.and_(rounded, lanes.constant(MAGNITUDE, I16))
                if self._encoding != "momentum":
                    lowest = b.zext(b.icmp_unsigned("!=", magnitudes, lowest), lanes.vector(I16))
                codes = larger(b.sub(magnitudes, lanes.splat(base)), lowest)
                if self._encoding != "unsigned":
                    sign = b.and_(
                        b.lshr(rounded, lanes.constant(4, I16)), lanes.constant(0x80, I16)
                    )
                    codes = b.or_(codes, sign)
                b.store(b.trunc(codes, lanes.vector(_I8)), self._codes(lanes, index), align=1)
