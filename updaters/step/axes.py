"""The shapes of a rule's values, in terms of their parameter's axes."""

import math
import operator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeAlias

from updaters.arrays import DType, Geometry, Shape
from updaters.errors import ConfigError, brief

# For each axis of a value, the parameter's axis that it runs along, or None if its length is 1.
Axes: TypeAlias = tuple[int | None, ...]
# The parameter's axes that a value runs along, in order.
Domain: TypeAlias = tuple[int, ...]


@dataclass
class Frame:
    """What the values of one call of a rule share."""

    shape: Shape
    work_dtype: DType
    reads_shape: bool = False
    """Whether the call has asked, so that it may go otherwise for another shape."""
    shared_sums: int = 0

    def shape_of(self, axes: Axes) -> Shape:
        self.reads_shape = True
        return tuple(1 if axis is None else self.shape[axis] for axis in axes)


def axes_of(shape: Shape) -> Axes:
    """Of an array whose axes are the parameter's first ones, or have the length 1."""
    return tuple(None if length == 1 else axis for axis, length in enumerate(shape))


def domain_of(axes: Axes) -> Domain:
    return tuple(axis for axis in axes if axis is not None)


def size_of(domain: Domain, geometry: Geometry) -> int:
    return math.prod(geometry.shape[axis] for axis in domain)


def broadcast(*each: Axes) -> Axes:
    """As numpy lines axes up, from the last. Lengths that only happen to be equal do not count."""
    if len(distinct := set(each) - {()}) <= 1:
        return max(each, key=len)
    columns = [set(column) - {None} for column in zip_longest(*map(reversed, distinct))]
    axes = tuple(min(column, default=None) for column in reversed(columns))  # type: ignore[type-var]
    if max(map(len, columns)) > 1 or domain_of(axes) != tuple(sorted(set(domain_of(axes)))):
        raise ConfigError(
            "two values run along different axes of the parameter, and numpy would line those up. "
            "Give sums keepdims=True."
        )
    return axes


def fits(value: Axes, place: Axes) -> bool:
    """Whether a value can be stored in an array with these axes."""
    pairs = zip_longest(reversed(value), reversed(place))
    return all(own in (None, expected) for own, expected in pairs)


def chosen_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """From numpy's `axis` argument."""
    try:
        given = range(ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
        chosen = {range(ndim)[operator.index(x)] for x in given}
        if len(chosen) == len(given):
            return tuple(sorted(chosen))
    except (IndexError, TypeError):
        pass
    raise ConfigError(f"a value with {ndim} axes cannot be summed along axis={brief(axis)}.")


def indexed(axes: Axes, key: Any, ndim: int) -> Axes:
    parts = list(key) if isinstance(key, tuple) else [key]
    whole = [isinstance(part, slice) and part == slice(None) for part in parts]
    if sum(whole) > ndim or not all(
        x or y is None or y is ... for x, y in zip(whole, parts, strict=True)
    ):
        raise ConfigError(
            "an index can only add axes, as [:, None] does. Else derive from TensorRule."
        )
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (ndim - sum(whole))
    own = iter(axes)
    return tuple(None if part is None else next(own) for part in parts)
