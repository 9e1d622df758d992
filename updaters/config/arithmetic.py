"""What schedules compute with, so that one formula serves Python's numbers and JAX's tracers."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

Number: TypeAlias = Any
_PLAIN = (int, float, np.generic)


def is_array(x: object) -> bool:
    """Unlike a number's, its value may not be known yet."""
    return not isinstance(x, _PLAIN) and hasattr(x, "__array_namespace__")


def _either(plain: Callable[..., Any], name: str) -> Callable[..., Number]:
    def function(x: Number, *others: Number) -> Number:
        for any_of_them in (x, *others):
            if is_array(any_of_them):
                return getattr(any_of_them.__array_namespace__(), name)(x, *others)
        return plain(x, *others)

    return function


cos, exp, floor = _either(math.cos, "cos"), _either(math.exp, "exp"), _either(math.floor, "floor")
power, at_least, at_most = (
    _either(math.pow, "pow"),
    _either(max, "maximum"),
    _either(min, "minimum"),
)


def ratio(count: Number, divisor: Number) -> Number:
    """XLA would multiply by a constant's reciprocal instead, and then 49 / 49 is below 1."""
    return count / (divisor + 0.0 * count)


def choose(condition: Number, then: Any, otherwise: Any) -> Number:
    """A choice that is a function is called only if it may be needed."""
    if is_array(condition):
        choices = (x() if callable(x) else x for x in (then, otherwise))
        return condition.__array_namespace__().where(condition, *choices)
    chosen = then if condition else otherwise
    return chosen() if callable(chosen) else chosen


def look_up(starts: Sequence[int], i: Number, *tables: Sequence[Number]) -> list[Number]:
    """Each table's entry for the last of the rising `starts` that `i` has reached."""
    if not is_array(i):
        index = bisect_right(starts, i, lo=1) - 1
        return [table[index] for table in tables]
    xp = i.__array_namespace__()
    reachable = bisect_right(starts, xp.iinfo(i.dtype).max)
    index = xp.searchsorted(xp.asarray(starts[:reachable], dtype=i.dtype), i, side="right") - 1
    return [xp.asarray(table[:reachable])[index] for table in tables]
