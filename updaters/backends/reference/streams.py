"""Loads one parameter's arrays in the form that a rule sees, and stores what comes back."""

import math
from typing import Any

import numpy as np

from updaters.arrays import FLOAT32, Array, Geometry, is_bfloat16
from updaters.backends.reference.computed import narrowed
from updaters.step import rounding
from updaters.step.plan import FIRST_SLOT, GRADIENT, WEIGHTS, DeviceArray, Recipe, Target
from updaters.step.protocols import Device


class Streams:
    """Values come shaped, and only for the `rows` of a sparse gradient. A piece comes flat."""

    def __init__(
        self,
        target: Target,
        recipe: Recipe,
        device: Device,
        gradient: DeviceArray,
        rows: Array | None,
        weights: DeviceArray,
        geometries: list[Geometry],
    ) -> None:
        self.target, self.recipe, self.device, self.rows = target, recipe, device, rows
        self.geometries = geometries
        streams = dict(enumerate(target.arrays())) | {GRADIENT: gradient, WEIGHTS: weights}
        self.arrays = {stream: x for stream, x in streams.items() if x is not None}
        self.is_piece = target.gather is not None
        """Whether its values are flat. If it is turned off, they are gathered from all processes."""

    def load(self, stream: int) -> DeviceArray:
        device, array, geometry = self.device, self.arrays[stream], self.geometries[stream]
        if self.rows is not None:
            if stream != GRADIENT:
                array = shaped(array, geometry, device)[device.from_host(self.rows)]
        elif not self.is_piece:
            if self.target.gather is not None and geometry == self.target.geometry:
                array = device.from_host(self.target.gather(device.to_host(array)))
            array = shaped(array, geometry, device)
        return array

    def store(self, stream: int, values: DeviceArray, count: int) -> None:
        """`count` is the step's number, or each row's."""
        device, array, geometry = self.device, self.arrays[stream], self.geometries[stream]
        piece = self.target.piece if geometry == self.target.geometry else range(geometry.size)
        if self.rows is not None:
            positions: Any = _positions(geometry, self.rows)
            array, at = shaped(array, geometry, device), device.from_host(self.rows)
        else:
            positions, at = piece, ...
            if not self.is_piece:
                values = device.namespace.broadcast_to(values, geometry.shape)
                values = flattened(values, geometry, device)[piece.start : piece.stop]
        array[at] = self.encoded(stream, values, positions, count)

    def encoded(self, stream: int, values: DeviceArray, positions: Any, count: Any) -> DeviceArray:
        dtype = self.recipe.dtypes[stream]
        assert dtype is not None
        if stream >= FIRST_SLOT and is_bfloat16(dtype):
            seed = rounding.seed_of(self.target.key or self.target.name) + self.recipe.noise_offset(
                stream
            )
            counts, which = np.unique(count, return_inverse=True)
            keys = np.array([rounding.key_of(seed + x) for x in counts.tolist()], np.uint32)
            positions = (
                np.arange(positions.start, positions.stop)
                if isinstance(positions, range)
                else positions
            )
            values = _with_noise(
                values, positions, keys[which.reshape(np.shape(count))], self.device
            )
        return narrowed(values, dtype, self.device)


def shaped(flat: DeviceArray, geometry: Geometry, device: Device) -> DeviceArray:
    """A view, as `Geometry.view` gives on the host."""
    xp, (shape, axes) = device.namespace, geometry
    stored = xp.reshape(flat, tuple(shape[axis] for axis in axes))
    return (
        stored
        if axes == tuple(sorted(axes))
        else xp.permute_dims(stored, tuple(np.argsort(axes).tolist()))
    )


def flattened(array: DeviceArray, geometry: Geometry, device: Device) -> DeviceArray:
    """In the order of the target's arrays: a view, if it lies so."""
    xp = device.namespace
    array = array.detach() if getattr(array, "requires_grad", False) else array
    if array.ndim > 1 and geometry.axes != tuple(range(array.ndim)):
        array = xp.permute_dims(array, geometry.axes)
    return xp.reshape(array, (-1,))


def _positions(geometry: Geometry, rows: Array) -> Array:
    """Where the values of some rows lie."""
    shape, axes = geometry
    strides = [
        math.prod(shape[x] for x in axes[axes.index(axis) + 1 :]) for axis in range(len(axes))
    ]
    grid = np.ix_(rows, *map(np.arange, shape[1:]))
    return np.asarray(sum(x * stride for x, stride in zip(grid, strides, strict=True)))


def _with_noise(array: DeviceArray, positions: Array, key: Array, device: Device) -> DeviceArray:
    """float32 values that bfloat16 holds exactly, rounded as `step.rounding` describes."""
    xp = device.namespace
    noise = (positions.astype(np.uint32) * np.uint32(rounding.STRIDE) + key) >> 16
    single = xp.asarray(narrowed(array, FLOAT32, device))
    bits = (single.view(xp.int32) + device.from_host(noise.astype(np.int32))) & ~0xFFFF
    return xp.where(xp.isnan(single), single, bits.view(xp.float32))
