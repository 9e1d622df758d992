"""Adapts JAX to the reference's operands, and to the rules that take arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from updaters.arrays import FLOAT16, FLOAT64, Array, DType, is_bfloat16
from updaters.config.kit import Kit
from updaters.config.matrix import update_alone
from updaters.config.updater import Clock, RuleState, UpdaterConfig, Value

T = TypeVar("T")


class _Namespace:
    """`jax.numpy`, with conversions to 16 bits that always round."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    @staticmethod
    def astype(x: Any, dtype: Any, copy: bool = False) -> Any:
        """XLA may drop a conversion to 16 bits that is widened again. It cannot drop these."""
        if is_bfloat16(np.dtype(dtype)) and x.dtype != dtype:
            return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7).astype(dtype)
        converted = jnp.astype(x, dtype)
        return jax.lax.optimization_barrier(converted) if dtype == FLOAT16 else converted


class _Traced:
    """An `Arithmetic`. Without `jax_enable_x64`, its float64 is float32."""

    namespace: Any = _Namespace()

    def dtype(self, dtype: DType) -> Any:
        return jax.dtypes.canonicalize_dtype(dtype)

    def from_host(self, array: Array) -> Any:
        return jnp.asarray(array)

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def adopt(self, array: Any) -> Any:
        return array

    def in_float64(self, array: Any) -> Any:
        return jnp.astype(array, self.dtype(FLOAT64))


TRACED = _Traced()


class _TracedKit(Kit):
    """A matrix rule's kit under `jit`, where a condition is not known until the step runs."""

    def either(self, condition: Value, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        chosen: T = jax.lax.cond(condition, then, otherwise)
        return chosen

    def is_on_gpu(self, x: Value) -> bool:
        return bool(jax.default_backend() == "gpu")

    def warn_unless(self, fine: Value, message: str) -> None:
        jax.debug.callback(lambda known: Kit.warn_unless(self, known, message), fine)


as_batch = partial(update_alone, _TracedKit(jnp))


def through_host(rule: UpdaterConfig, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
    """Call a user's `TensorRule` on the host, since it is promised numpy arrays."""
    scalars = rule.scalars()

    def update(fields: Any, w: Any, g: Any, held: Any, clock: Clock) -> Any:
        own = RuleState({k: float(x) if k in scalars else np.array(x) for k, x in held.items()})
        plain = rule.model_copy(update={name: float(x) for name, x in fields.items()})
        result = plain.update(np.asarray(w), np.array(g), own, Clock(*map(int, clock)))
        return like(result, g), {name: like(x, held[name]) for name, x in vars(own).items()}

    def like(x: Any, model: Any) -> Array:
        return np.broadcast_to(np.asarray(x, model.dtype), model.shape)

    fields = {name: x for name, x in rule if isinstance(x, jax.Array)}
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (g, vars(state)))
    result, new = jax.pure_callback(
        update, shapes, fields, w, g, vars(state), clock, vmap_method="sequential"
    )
    vars(state).update(new)
    return result


def raised_unless(fine: Value, error: Callable[..., Exception], *evidence: Value) -> Value:
    """True if it is `fine`. Otherwise the host is called, and raises. XLA drops it if it is unused."""

    result = jax.ShapeDtypeStruct((), bool)

    def on_host(fine: Any, *evidence: Any) -> Any:
        if not fine:  # under vmap, both branches run
            raise error(*map(np.asarray, evidence))
        return np.True_

    def unless_fine(fine: Value, *evidence: Value) -> Value:
        call = partial(
            jax.pure_callback, on_host, result, fine, *evidence, vmap_method="sequential"
        )
        return jax.lax.cond(fine, lambda: fine, call)

    # Every device of a mesh has to raise. XLA would call back from one, and the others would wait.
    mesh, whole = jax.typeof(fine).sharding.mesh, PartitionSpec()
    if mesh.auto_axes:
        options = {"mesh": mesh, "axis_names": set(mesh.auto_axes), "check_vma": False}
        return jax.shard_map(unless_fine, in_specs=whole, out_specs=whole, **options)(
            fine, *evidence
        )
    return unless_fine(fine, *evidence)
