"""Writes the kernels of a trace: a pass's prelude, its body over tiles, and sums along axes."""

from functools import lru_cache
from typing import NamedTuple

from updaters.arrays import FLOAT32, FLOAT64, DType
from updaters.backends.triton.writer import (
    COUNT,
    GRADIENT_AT,
    ITERATION,
    SCALE,
    Source,
    Writer,
    stored_type,
)
from updaters.config.blocks import BLOCK, HEADER
from updaters.config.slots import CODES
from updaters.step.encoding import CUT_BITS, MAGNITUDE, cut_bits, levels_of
from updaters.step.plan import GRADIENT
from updaters.step.trace import Code

# These are part of the result: changing them changes the last bits of every sum.
KEPT, SUMMED, SUMMED_PER_PART = 32, 32, 4096
_WARPS = 8


class Access(NamedTuple):
    """How a body reads or writes one of its arrays."""

    dtype: DType
    axes: tuple[int, ...] | None
    """Which of the loop's axes it runs along, slowest first. None if it lies just as the loop goes."""
    rounding: str | None = None
    noise_offset: int = 0


class Loop(NamedTuple):
    """All that decides the source of a body kernel."""

    body: Code
    dtype: DType
    accesses: tuple[Access | None, ...]
    rank: int
    is_long: bool
    """Whether its positions need 64 bits."""
    rows: int = 8
    """Of a tile. Each has up to `BLOCK` values."""

    @property
    def stores_codes(self) -> bool:
        stored = (self.accesses[array] for array in self.body.stored)
        return any(x is not None and x.rounding in CODES for x in stored)


@lru_cache(4096)
def prelude(code: Code) -> Source:
    out = Writer(FLOAT64)

    def leaf(kind: str, index: int) -> str:
        if kind == "argument":
            norm = f"tl.load(norms + {out.field('scope')})"
            count = f"{out.now(COUNT)}.to(tl.float64)"
            return [count, out.now(ITERATION), out.now(SCALE), norm][index]
        if kind == "total":
            return f"tl.load({out.pointer(out.field(f'array{index}'), out.type)})"
        table = "scalars" if kind == "scalar" else "floats"
        return f"tl.load({table} + {out.field(kind)} + {index})"

    with out.block(out.if_stepped()):
        values = out.run(code, leaf)
        out.line("tl.debug_barrier()")  # every thread has read the scalars before one writes them
        for (kind, index), value in code.results:
            table = (
                f"scalars + {out.field(kind)}"
                if kind == "scalar"
                else out.pointer(out.field("coefficients"), out.type)
            )
            out.line(f"tl.store({table} + {index}, {values[value]})")
    return out.source(warps=1)


class _Body(Writer):
    """Writes the source of a body kernel."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop.dtype)
        self.loop, self.integer = loop, "tl.int64" if loop.is_long else "tl.int32"
        self.is_aligned = False

    def whole(self, name: str) -> str:
        return f"{self.field(name)}.to({self.integer})"

    def address(self, array: int) -> str:
        return self.now(GRADIENT_AT) if array == GRADIENT else self.field(f"array{array}")

    def access(self, array: int) -> Access:
        access = self.loop.accesses[array]
        assert access is not None
        return access

    def values(self, position: str, mask: str) -> list[str]:
        def leaf(kind: str, index: int) -> str:
            if kind == "coefficient":
                table = self.pointer(self.field("coefficients"), "tl.float64")
                return f"tl.load({table} + {index}).to({self.type})"
            access = self.access(index)
            if access.rounding in CODES:
                return self._decoded(index, position, mask)
            stored = self.let(f"tl.load({self._place(index, position)}, mask={mask})")
            return self.widened(stored, access.dtype)

        return self.run(self.loop.body, leaf)

    def store(self, array: int, value: str, position: str, mask: str) -> None:
        access, noise = self.access(array), None
        value = self.let(f"tl.broadcast_to({value}, {position}.shape)")
        if access.rounding is not None:
            cut = cut_bits(access.rounding)
            noise = self.noise(self._offset(array, position), access.noise_offset, cut)
        if access.rounding in CODES:
            single = self.let(f"{value}.to(tl.float32)")
            return self._encode(array, self.rounded(single, str(noise)), position, mask)
        stored = self.narrowed(value, access.dtype, noise)
        self.line(f"tl.store({self._place(array, position)}, {stored}, mask={mask})")

    def addend(self, kind: str, value: str, mask: str) -> str:
        wide = self.let(f"{value}.to(tl.float64)")
        return f"tl.where({mask}, {f'{wide} * {wide}' if kind == 'squares' else wide}, 0.0)"

    def inner(self, axis: int) -> str:
        """How far the loop goes for one step along an axis."""
        lengths = [self.whole(f"length{x}") for x in range(axis + 1, self.loop.rank)]
        return f"({' * '.join(lengths) or 1})"

    def _offset(self, array: int, position: str) -> str:
        if (axes := self.access(array).axes) is None:
            return position
        offset = f"{position} * 0"
        for axis in axes:
            length = self.whole(f"length{axis}")
            offset = f"({offset}) * {length} + {position} // {self.inner(axis)} % {length}"
        return self.let(offset)

    def _place(self, array: int, position: str) -> str:
        base = self.pointer(self.address(array), stored_type(self.access(array).dtype))
        base = self.let(f"tl.multiple_of({base}, 16)") if self.is_aligned else base
        return f"{base} + {self._offset(array, position)}"

    def _block(self, array: int, position: str) -> tuple[str, str]:
        """The address of a value's block of codes, and its place there."""
        width = self.whole("width")
        column, row = self.let(f"{position} % {width}"), f"({position} // {width}).to(tl.int64)"
        start = f"{row} * {self.field('row_bytes')} + {column} // {BLOCK} * {BLOCK + HEADER}"
        return self.let(f"{self.address(array)} + {start}"), self.let(f"{column} % {BLOCK}")

    def _codes(self, array: int, position: str, mask: str) -> tuple[str, str, str]:
        """The pointers to the scales and to the codes, and where there are scales."""
        if self.loop.stores_codes:  # each row of the tile is one block
            (block, _), inside, mask = self._block(array, "firsts"), "columns", "(sizes > 0)"
        else:
            block, inside = self._block(array, position)
        codes = f"{self.pointer(block, 'tl.uint8')} + {HEADER} + {inside}"
        return self.pointer(block, "tl.int32"), codes, mask

    def _decoded(self, array: int, position: str, mask: str) -> str:
        """As `step.encoding` describes it."""
        scales, places, has_scale = self._codes(array, position, mask)
        scale = self.let(f"tl.load({scales}, mask={has_scale}, other=0)")
        codes = self.let(f"tl.load({places}, mask={mask}, other=0).to(tl.int32)")
        size = self.let(f"{codes} & {levels_of(str(self.access(array).rounding))}")
        bits = (
            f"tl.where({size} == 0, 0, ({size} << {CUT_BITS}) + {scale}) | ({codes} ^ {size}) << 24"
        )
        return self.widened(self.let(f"({bits}).to(tl.float32, bitcast=True)"), FLOAT32)

    def _encode(self, array: int, bits: str, position: str, mask: str) -> None:
        encoding = str(self.access(array).rounding)
        size = self.let(f"tl.where({mask}, {bits} >> {CUT_BITS} & {MAGNITUDE}, 0)")
        top = f"tl.max({size}, axis=1, keep_dims=True)"
        base = self.let(f"tl.maximum(({top} | 7) - {levels_of(encoding)}, 0)")
        lowest = "0" if encoding == "momentum" else f"tl.minimum({size}, 1)"
        sign = "" if encoding == "unsigned" else f" | ({bits} >> 24 & 0x80)"
        codes = self.let(f"(tl.maximum({size} - {base}, {lowest}){sign}).to(tl.uint8)")
        scales, places, has_scale = self._codes(array, position, mask)
        self.line(f"tl.store({scales}, {base} << {CUT_BITS}, mask={has_scale})")
        self.line(f"tl.store({places}, {codes}, mask={mask})")

    def results(self, position: str, mask: str, skipped: frozenset[int]) -> None:
        values = self.values(position, mask)
        if self.loop.body.stored:
            # Triton may have a value read by one thread and written by another.
            self.line("tl.debug_barrier()")
        for (kind, array), value in self.loop.body.results:
            if kind == "store":
                self.store(array, values[value], position, mask)
            elif array not in skipped:
                total = f"tl.sum({self.addend(kind, values[value], mask)})"
                parts = self.pointer(self.field(f"parts{array}"), "tl.float64")
                self.line(f"tl.store({parts} + tile, {total})")


@lru_cache(4096)
def tiled(loop: Loop, skipped: frozenset[int] = frozenset()) -> Source:
    """Stores, and each tile's part of the sums over everything. `skipped` sums keep some axes."""
    out = _Body(loop)
    with out.block(out.if_stepped()):
        out.line(
            f"blocks = tile.to({out.integer}) * {loop.rows} + tl.arange(0, {loop.rows})[:, None]"
        )
        out.line(f"columns = tl.arange(0, {BLOCK})[None, :]")
        size = out.whole("size")
        if loop.stores_codes:
            width = out.whole("width")
            per_row = out.let(f"({width} + {BLOCK - 1}) // {BLOCK}")
            column = out.let(f"blocks % {per_row} * {BLOCK}")
            out.line(f"firsts = blocks // {per_row} * {width} + {column}")
            out.line(f"sizes = tl.where(firsts < {size}, {width} - {column}, 0)")
            out.results(out.let("firsts + columns"), out.let("columns < sizes"), skipped)
            return out.source(_WARPS)
        position = out.let(f"blocks * {BLOCK} + columns")
        mask = out.let(f"{position} < {size}")
        # Wider loads would add a sum up in another order, which no address may decide.
        if loop.body.added_to:
            out.results(position, mask, skipped)
            return out.source(_WARPS)
        used = loop.body.loaded | loop.body.stored
        addresses = " | ".join(out.address(array) for array in sorted(used))
        is_full = f"(tile + 1) * {loop.rows * BLOCK} <= size"
        with out.block(f"if ((({addresses}) & 15) == 0) & ({is_full})"):
            out.is_aligned = True
            out.results(position, out.let(f"tl.full({position}.shape, 1, tl.int1)"), skipped)
        with out.block("else"):
            out.is_aligned = False
            out.results(position, mask, skipped)
    return out.source(_WARPS)


@lru_cache(4096)
def along(loop: Loop, array: int, kept: tuple[int, ...]) -> Source:
    """One sum that keeps some axes. A tile has `KEPT` of its values, and one part of each."""
    out = _Body(loop)
    kind, value = next((kind, x) for (kind, own), x in loop.body.results if own == array)

    def position_of(index: str, axes: list[int]) -> str:
        terms = []
        for axis in reversed(axes):
            length = out.whole(f"length{axis}")
            terms.append(
                f"{index if axis == axes[0] else f'{index} % {length}'} * {out.inner(axis)}"
            )
            index = f"{index} // {length}"
        return out.let(" + ".join(terms) or f"{index} * 0")

    with out.block(out.if_stepped()):
        count, depth = out.whole(f"count{array}"), out.whole(f"depth{array}")
        groups = out.let(f"({count} + {KEPT - 1}) // {KEPT}")
        part = out.let(f"tile.to({out.integer}) // {groups}")
        own = out.let(f"tile.to({out.integer}) % {groups} * {KEPT} + tl.arange(0, {KEPT})[:, None]")
        first = position_of(own, list(kept))
        out.line(f"at = {part} * {SUMMED_PER_PART}")
        end = out.let(f"tl.minimum(at + {SUMMED_PER_PART}, {depth})")
        out.line(f"total = tl.zeros(({KEPT}, {SUMMED}), tl.float64)")
        with out.block(f"while at < {end}"):
            summed = out.let(f"at + tl.arange(0, {SUMMED})[None, :]")
            further = position_of(summed, [x for x in range(loop.rank) if x not in kept])
            mask = out.let(f"({own} < {count}) & ({summed} < {end})")
            values = out.values(out.let(f"{first} + {further}"), mask)
            out.line(f"total += {out.addend(kind, values[value], mask)}")
            out.line(f"at += {SUMMED}")
        parts = out.pointer(out.field(f"parts{array}"), "tl.float64")
        totals = "tl.sum(total, axis=1, keep_dims=True)"
        out.line(f"tl.store({parts} + {part} * {count} + {own}, {totals}, mask={own} < {count})")
    return out.source(_WARPS)


@lru_cache
def merge(width: int) -> Source:
    """Adds `depth` parts up, in a fixed order, for each of `count` values. A tile has `width`."""
    out, step = Writer(FLOAT64), 1024 // width
    parts, totals = (out.pointer(out.field(name), out.type) for name in ("parts", "totals"))
    count, depth = out.field("count"), out.field("depth")
    own = out.let(f"tile * {width} + tl.arange(0, {width})[None, :]")
    out.line(f"total = tl.zeros(({step}, {width}), tl.float64)")
    out.line(f"at = {depth} * 0")
    with out.block(f"while at < {depth}"):
        part = out.let(f"at + tl.arange(0, {step})[:, None]")
        mask = f"({own} < {count}) & ({part} < {depth})"
        out.line(f"total += tl.load({parts} + {part} * {count} + {own}, mask={mask}, other=0.0)")
        out.line(f"at += {step}")
    out.line(
        f"tl.store({totals} + {own}, tl.sum(total, axis=0, keep_dims=True), mask={own} < {count})"
    )
    return out.source(warps=4)
