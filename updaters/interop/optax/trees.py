"""The dotted names of a pytree's arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from updaters.errors import LayoutError
from updaters.interop.optax.meshes import placed_like

_BOXES = {"Variable", "VariableState", "AxisMetadata"}


def _is_box(node: Any) -> bool:
    """Whether a node is one of flax's wrappers around one array, which adds nothing to the name."""
    return any(
        x.__name__ in _BOXES and x.__module__.startswith("flax.") for x in type(node).__mro__
    )


def _name(path: Any) -> str:
    keys = (
        next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)) for key in path
    )
    return ".".join(map(str, keys)) or "params"


def _units(tree: Any) -> tuple[list[tuple[str, Any]], Any]:
    """Each leaf or box with its dotted name, and the tree's structure around those."""
    found, structure = jax.tree_util.tree_flatten_with_path(
        tree, is_leaf=lambda x: _is_box(x) and len(jax.tree.leaves(x)) == 1
    )
    return [(_name(path), unit) for path, unit in found], structure


def is_complex(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) in (np.dtype("complex64"), np.dtype("complex128"))


def _as_real(leaf: Any) -> Any:
    """A complex array as a real one whose last axis is twice as long, as in torch."""
    if not is_complex(leaf):
        return leaf
    pairs = jnp.stack([leaf.real, leaf.imag], axis=-1)
    return pairs.reshape(*leaf.shape[:-1], 2 * math.prod(leaf.shape[-1:]))


def _as_given(real: Any, like: Any) -> Any:
    if not is_complex(like):
        return real
    pairs = jnp.reshape(real, (*like.shape, 2)).astype(jnp.finfo(jnp.result_type(like)).dtype)
    return jax.lax.complex(pairs[..., 0], pairs[..., 1])


def by_name(tree: Any) -> dict[str, Any]:
    """A tree's leaves by dotted name, as real arrays."""
    units = _units(tree)[0]
    leaves = {name: _as_real(jax.tree.leaves(unit)[0]) for name, unit in units}
    if len(leaves) < len(units):
        raise LayoutError("two leaves get the same dotted name. Rename a key that has a dot in it.")
    return leaves


def filled(tree: Any, value_of: Callable[[str, Any], Any]) -> Any:
    """A copy of a tree with each leaf replaced by `value_of(name, leaf)`. None replaces its box too."""

    def replaced(name: str, unit: Any) -> Any:
        (leaf,), box = jax.tree.flatten(unit)
        return None if (value := value_of(name, leaf)) is None else box.unflatten([value])

    units, structure = _units(tree)
    return structure.unflatten([replaced(name, unit) for name, unit in units])


def changed(tree: Any, value_of: Callable[[str, Any], Any]) -> Any:
    """A copy as from `filled`, where `value_of` sees and returns complex leaves as real arrays."""
    return filled(tree, lambda name, x: _as_given(value_of(name, _as_real(x)), x))


def boxed_like(tree: Any, other: Any, default: Any) -> Any:
    """The tree with each array in the flax box that it has in `other`, or else in that of `default`."""
    boxes, (units, structure) = dict(_units(other)[0]), _units(tree)
    return structure.unflatten(
        jax.tree.structure(boxes.get(name, default)).unflatten(jax.tree.leaves(unit))
        for name, unit in units
    )


def copied(tree: Any, value_of: Callable[[str], Any]) -> Any:
    """A tree of new arrays from the host, with the dtypes and shardings of this one's."""

    def copy(name: str, x: Any) -> Any:
        return placed_like(jnp.array(_as_given(np.array(value_of(name)), x), jnp.result_type(x)), x)

    return filled(tree, copy)
