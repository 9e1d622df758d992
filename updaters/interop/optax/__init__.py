"""Runs a config in JAX as an optax transformation, and moves runs to and from optax's states."""

from updaters.errors import require

require("optax", "optax")

from updaters.interop.optax.configs import updater  # noqa: E402
from updaters.interop.optax.convert import from_optax, to_optax  # noqa: E402
from updaters.interop.optax.reading import evaluation_params, learning_rates  # noqa: E402
from updaters.interop.optax.transforming import transformation  # noqa: E402

__all__ = [
    "evaluation_params",
    "from_optax",
    "learning_rates",
    "to_optax",
    "transformation",
    "updater",
]
