"""Loads one parameter's arrays in the form that a rule sees, and stores what comes back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from updaters.arrays import FLOAT32, Array, Geometry
from updaters.backends.reference.computed import narrowed
from updaters.config.blocks import Blocks
from updaters.config.slots import CODES
from updaters.step import encoding, rounding
from updaters.step.plan import FIRST_SLOT, GRADIENT, WEIGHTS, AnyArray, Exchange, Recipe, Target
from updaters.step.protocols import Device


class Streams:
    """Loads and stores one parameter's arrays.

    Values come shaped, and only for the `rows` of a sparse gradient. One rank's piece comes flat.
    """

    def __init__(
        self,
        target: Target,
        recipe: Recipe,
        device: Device,
        gradient: AnyArray,
        rows: Array | None,
        weights: AnyArray,
        geometries: list[Geometry],
        exchange: Exchange | None = None,
    ) -> None:
        self.target, self.recipe, self.device, self.rows = target, recipe, device, rows
        self.geometries = geometries
        self.arrays = [*target.arrays()]
        self.arrays[GRADIENT], self.arrays[WEIGHTS] = gradient, weights
        self.is_piece = target.gather is not None or len(target.piece) < target.geometry.size
        """Whether its values are flat. If it is turned off, they are gathered from all processes."""
        self.shard: Geometry | None = None
        """If its values are this rank's rows instead, their geometry."""
        self._exchange = exchange

    def take_rows(self) -> None:
        self.is_piece, self.shard = False, local_geometry(self.target.geometry, self.target.piece)

    def is_sharded(self, stream: int) -> bool:
        return self.shard is not None and self.geometries[stream] == self.target.geometry

    def _gathered(self, array: AnyArray) -> AnyArray:
        target, device, exchange = self.target, self.device, self._exchange
        assert target.gather is not None
        if exchange is None:
            return device.from_host(target.gather(device.to_host(array)))
        first = {x: rank for rank, x in reversed([*enumerate(target.shards)])}
        sizes = [len(x) * (first[x] == rank) for rank, x in enumerate(target.shards)]
        own = array[: sizes[exchange.rank]]
        return exchange.all_to_all(own.repeat(exchange.size), [len(own)] * exchange.size, sizes)

    def piece(self, stream: int) -> range:
        """The values of a stream that this rank holds. A slot not shaped like the weights is never cut."""
        geometry = self.geometries[stream]
        return self.target.piece if geometry == self.target.geometry else range(geometry.size)

    def load(self, stream: int) -> AnyArray:
        device, array, geometry = self.device, self.arrays[stream], self.geometries[stream]
        if self.rows is not None:
            if stream == GRADIENT:
                return array
            rows = device.from_host(self.rows)
            if self._codes_by_row(stream):
                values = self._decoded(
                    stream,
                    self._grid(stream)[rows].reshape(-1),
                    len(self.rows) * Blocks.of(geometry).width,
                )
                return shaped(values, self._listed(stream), device)
            return shaped(self._decoded(stream, array, geometry.size), geometry, device)[rows]
        array = self._decoded(stream, array, len(self.target.piece))
        if self.is_piece:
            return array
        if self.shard is not None and self.is_sharded(stream):
            return shaped(array, self.shard, device)
        if self.target.gather is not None and geometry == self.target.geometry:
            array = self._gathered(array)
        return shaped(array, geometry, device)

    def store(self, stream: int, values: AnyArray, count: Any) -> None:
        """Round and store a stream's values. `count` is the step's number, or each value's."""
        device, array, geometry = self.device, self.arrays[stream], self.geometries[stream]
        xp = device.namespace
        if self.rows is None:
            piece = self.piece(stream)
            if self.shard is not None and self.is_sharded(stream):
                values = flattened(xp.broadcast_to(values, self.shard.shape), self.shard, device)
            elif not self.is_piece:
                values = flattened(xp.broadcast_to(values, geometry.shape), geometry, device)
                values = values[piece.start : piece.stop]
            values = self._rounded(stream, xp.broadcast_to(values, (len(piece),)), piece, count)
            array[...] = self._encoded(stream, values)
            return
        rows, listed = device.from_host(self.rows), self._listed(stream)
        values = self._rounded(
            stream, xp.broadcast_to(values, listed.shape), _positions(geometry, self.rows), count
        )
        if self._codes_by_row(stream):
            codes = self._encoded(stream, flattened(values, listed, device))
            self._grid(stream)[rows] = xp.reshape(
                codes, (len(self.rows), self._grid(stream).shape[1])
            )
            return
        whole = self._decoded(stream, array, geometry.size)
        shaped(whole, geometry, device)[rows] = values
        if whole is not array:
            array[...] = self._encoded(stream, whole)

    def _listed(self, stream: int) -> Geometry:
        assert self.rows is not None
        shape, axes = self.geometries[stream]
        return Geometry((len(self.rows), *shape[1:]), axes)

    def _codes_by_row(self, stream: int) -> bool:
        is_coded = self.recipe.roundings[stream] in CODES
        return is_coded and encoding.rows_have_own_blocks(self.geometries[stream])

    def _grid(self, stream: int) -> AnyArray:
        return self.device.namespace.reshape(
            self.arrays[stream], (self.geometries[stream].shape[0], -1)
        )

    def _decoded(self, stream: int, stored: AnyArray, count: int) -> AnyArray:
        if (code := self.recipe.roundings[stream]) not in CODES:
            return stored
        return encoding.decoded(
            self.device.namespace, stored, count, Blocks.of(self.geometries[stream]), str(code)
        )

    def _encoded(self, stream: int, values: AnyArray) -> AnyArray:
        if (code := self.recipe.roundings[stream]) not in CODES:
            return values
        return encoding.encoded(
            self.device.namespace, values, Blocks.of(self.geometries[stream]), str(code)
        )

    def _rounded(
        self, stream: int, values: AnyArray, positions: range | Array, count: Any
    ) -> AnyArray:
        """The values, rounded to those that the stream can hold."""
        device, dtype, kind = self.device, self.recipe.dtypes[stream], self.recipe.roundings[stream]
        assert dtype is not None
        if kind is not None:
            seed = self.target.seed + self.recipe.noise_offset(stream)
            counts, which = np.unique(count, return_inverse=True)
            keys = np.array(
                [rounding.signed(rounding.key_of(seed + x)) for x in counts.tolist()], np.int32
            )
            key = (
                device.from_host(keys[which.reshape(np.shape(count))])
                if np.ndim(count)
                else int(keys[0])
            )
            if isinstance(positions, range):
                at = device.count_up(len(positions)) + rounding.signed(positions.start)
            else:
                at = device.from_host(positions.astype(np.int32))
            cut = encoding.cut_bits(kind)
            single = narrowed(values, FLOAT32, device)
            values = rounding.rounded(device.namespace, single, rounding.noise(at, key, cut), cut)
        return values if kind in CODES else narrowed(values, dtype, device)


def load_batch(batch: Sequence[Streams], stream: int) -> AnyArray:
    """The values of parameters that are alike, along a first axis."""
    first, xp = batch[0], batch[0].device.namespace
    if len(batch) == 1:
        return first.load(stream)[None]
    if not _moves_at_once(first, stream):
        return xp.stack([streams.load(stream) for streams in batch])
    arrays = [streams.arrays[stream] for streams in batch]
    joined = first.device.as_rows(arrays) if stream >= FIRST_SLOT else None
    joined = xp.concat(arrays) if joined is None else joined
    return xp.reshape(joined, (len(batch), *first.geometries[stream].shape))


def store_batch(batch: Sequence[Streams], stream: int, values: AnyArray, count: int) -> None:
    first, dtype = batch[0], batch[0].recipe.dtypes[stream]
    if (
        dtype is not None
        and first.recipe.roundings[stream] is None
        and _moves_at_once(first, stream)
    ):
        rows = first.device.namespace.reshape(
            narrowed(values, dtype, first.device), (len(batch), -1)
        )
        arrays = [streams.arrays[stream] for streams in batch]
        if stream < FIRST_SLOT or (joined := first.device.as_rows(arrays)) is None:
            return first.device.spread(rows, arrays)
        joined[...] = rows
        return
    for streams, own in zip(batch, values, strict=True):
        streams.store(stream, own, count)


def _moves_at_once(streams: Streams, stream: int) -> bool:
    axes = streams.geometries[stream].axes
    is_plain = streams.target.gather is None and streams.recipe.roundings[stream] not in CODES
    return is_plain and axes == tuple(sorted(axes))


def local_geometry(geometry: Geometry, piece: range) -> Geometry:
    """The geometry of a piece that is whole rows of the first axis in memory."""
    if len(piece) == geometry.size:
        return geometry
    shape, axis = [*geometry.shape], geometry.axes[0]
    shape[axis] = len(piece) * shape[axis] // geometry.size
    return Geometry(tuple(shape), geometry.axes)


def shaped(flat: AnyArray, geometry: Geometry, device: Device) -> AnyArray:
    """A view, as `Geometry.view` gives on the host."""
    xp, (shape, axes) = device.namespace, geometry
    stored = xp.reshape(flat, tuple(shape[axis] for axis in axes))
    return (
        stored
        if axes == tuple(sorted(axes))
        else xp.permute_dims(stored, tuple(np.argsort(axes).tolist()))
    )


def flattened(array: AnyArray, geometry: Geometry, device: Device) -> AnyArray:
    """The array flat, in the geometry's order. It is a view if the array already lies so."""
    array = array.detach() if getattr(array, "requires_grad", False) else array
    if (ndim := array.ndim) > 1 and geometry.axes != tuple(range(ndim)):
        array = device.namespace.permute_dims(array, geometry.axes)
    return array.reshape(-1)


def _positions(geometry: Geometry, rows: Array) -> Array:
    """Where the values of some rows lie."""
    shape, axes = geometry
    strides = [
        math.prod(shape[x] for x in axes[axes.index(axis) + 1 :]) for axis in range(len(axes))
    ]
    grid = np.ix_(rows, *map(np.arange, shape[1:]))
    return np.asarray(sum(x * stride for x, stride in zip(grid, strides, strict=True)))
