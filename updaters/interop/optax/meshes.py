"""Keeps the state on the devices that the parameters are on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def full_like(w: Any, value: Any, dtype: Any) -> Any:
    """`jnp.full_like` with the sharding of `w`. Under `jit`, a constant would be whole on every device."""
    full = jnp.full_like(w, value, dtype)
    mesh = jax.typeof(w).sharding.mesh
    is_left_to_xla = is_traced(w) and not (mesh.explicit_axes or mesh.manual_axes)
    # XLA propagates the sharding of `w` through this `where` before it optimizes that away.
    return jnp.where(w == 0, full, full) if is_left_to_xla and jax.device_count() > 1 else full


def placed_like(array: Any, like: Any) -> Any:
    """The array with the sharding of `like`, if the two have the same shape."""
    is_placed = isinstance(like, jax.Array) and like.committed and like.shape == array.shape
    return jax.device_put(array, like.sharding) if is_placed else array


def beside(tree: Any, params: Any) -> Any:
    """The tree with each array that is not on the parameters' mesh replicated over that."""
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(params) if not is_traced(x))
    mesh = next((x.mesh for x in shardings if isinstance(x, NamedSharding)), None)

    def spread(x: Any) -> Any:
        is_there = is_traced(x) or isinstance(x.sharding, NamedSharding)
        return x if is_there else jax.device_put(x, NamedSharding(mesh, PartitionSpec()))

    return tree if mesh is None else jax.tree.map(spread, tree)


def left_to_xla(function: Callable[..., Any], *arguments: Any, like: Any) -> Any:
    """Call a function without explicit mesh axes, which would refuse most reshapes and products.

    `like` is a tree prefix of the result, and gives that its shardings. None means replicated.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))
    if (mesh := next((x for x in meshes if x.explicit_axes), None)) is None:
        return function(*arguments)
    shardings = jax.tree.map(
        lambda x: NamedSharding(
            mesh, PartitionSpec() if x is None else jax.typeof(x).sharding.spec
        ),
        like,
        is_leaf=lambda x: x is None,
    )
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(
        *arguments
    )
