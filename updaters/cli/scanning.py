"""Reads a checkpoint's arrays a little at a time, and measures them."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from updaters.arrays import Array, DType, Geometry
from updaters.checkpoint.source import Source


class Measure(NamedTuple):
    """An array's L2 norm, its largest magnitude, and its count of values that are not finite."""

    norm: float
    largest: float
    nonfinite: int


def measured(blocks: Iterable[Array]) -> Measure:
    return combined(_measured(block.astype(np.float64)) for block in blocks)


def _measured(values: Array) -> Measure:
    largest = float(np.abs(values).max(initial=0))
    if not math.isfinite(largest):
        return Measure(largest, largest, int((~np.isfinite(values)).sum()))
    scaled = values / (largest or 1)  # a diverged weight's square may overflow
    return Measure(largest * math.sqrt(np.square(scaled).sum()), largest, 0)


def combined(parts: Iterable[Measure]) -> Measure:
    norms, largest, counts = zip(Measure(0.0, 0.0, 0), *parts, strict=True)
    return Measure(math.hypot(*norms), float(np.max(largest)), sum(counts))


def arrays_of(source: Source, name: str) -> dict[str, Geometry]:
    """Each array that a parameter has: its slots by name, and the others by kind."""
    parameter = source.run.parameters[name]
    arrays: dict[str, Geometry] = {}
    for kind, (buffer, _) in source.run.locations[name].items():
        if kind == "state":
            arrays |= {slot: parameter.slot(slot).geometry for slot in parameter.slots}
        elif buffer in source.buffers:
            arrays[kind] = parameter.geometry
    return arrays


def values_of(source: Source, name: str, array: str) -> Iterator[Array]:
    """One array's values in their stored order, a little at a time."""
    parameter = source.run.parameters[name]
    if array in parameter.slots:
        return source.slot_values(name, array)
    return source.blocks(*source.run.locations[name][array], parameter.geometry.size)


class Tensor(NamedTuple):
    """An array in a checkpoint, which is read only when its values are asked for."""

    geometry: Geometry
    dtype: DType
    """The dtype of the weights, even where the array is a slot."""
    values: Callable[[], Iterator[Array]]

    def whole(self) -> Array:
        """Read all of it, in its own shape."""
        return self.geometry.view(np.concatenate([*self.values()] or [np.empty(0, self.dtype)]))


def tensors_for(source: Source, name: str) -> dict[str, Tensor]:
    """Each of a parameter's `arrays_of`, ready to be read."""
    return {
        array: Tensor(geometry, source.dtype_of(name), partial(values_of, source, name, array))
        for array, geometry in arrays_of(source, name).items()
    }


def buffers_in(attachment: object) -> dict[str, Array]:
    """Tensors that an adapter carries beside the parameters, such as batch norm statistics."""
    match attachment:
        case {"buffers": dict(buffers)}:
            return {name: x for name, x in buffers.items() if isinstance(x, np.ndarray)}
    return {}


def model_buffers(source: Source) -> dict[str, Array]:
    attachments = source.extras()[1].values()
    return {name: x for attachment in attachments for name, x in buffers_in(attachment).items()}
