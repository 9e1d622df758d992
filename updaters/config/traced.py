"""JAX scalars in a config's float fields, whose values may not be known until a step runs."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np

from updaters.config.arithmetic import is_array
from updaters.config.base import Config, FrozenMap


class Traced(float):
    """A JAX scalar that passes for a float. As a float it is NaN while JAX is tracing it."""

    array: Any
    is_known: bool

    def __new__(cls, array: Any = None) -> Self:
        value = None
        with suppress(TypeError):
            value = float(array)
        self = super().__new__(cls, math.nan if value is None else value)
        self.array, self.is_known = array, value is not None
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def as_traced(value: Any) -> Traced | None:
    if isinstance(value, Traced):
        return value
    is_jax = is_array(value) and not isinstance(value, np.ndarray)
    return Traced(value) if is_jax and not value.ndim and value.dtype != bool else None


def substituted(value: Any, replace: Callable[[Traced], Any], but: Any = ()) -> Any:
    """A copy of a config with each traced number replaced, except inside configs of the types `but`."""
    if isinstance(value, Traced):
        return replace(value)
    if isinstance(value, Config) and not isinstance(value, but):
        pairs = ((name, x, substituted(x, replace, but)) for name, x in value)
        changed = {name: new for name, old, new in pairs if new is not old}
        return value.model_copy(update=changed) if changed else value
    if not isinstance(value, tuple | Mapping):
        return value
    old = [*(value.values() if isinstance(value, Mapping) else value)]
    new = [substituted(x, replace, but) for x in old]
    if all(x is y for x, y in zip(old, new, strict=True)):
        return value
    return FrozenMap(dict(zip(value, new, strict=True))) if isinstance(value, Mapping) else (*new,)


def traced_in(value: Any) -> list[Traced]:
    """The traced numbers in a config, in the order in which `substituted` meets them."""
    found: list[Traced] = []
    substituted(value, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return found


def with_arrays(value: Any) -> Any:
    return substituted(value, lambda x: x.array)
