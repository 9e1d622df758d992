"""Trial steps of an optimizer and of the optax transformation that its config is meant to be."""

import copy
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from updaters.errors import ConfigError
from updaters.interop.optax.chains import Part, Role, replaced
from updaters.interop.optax.trees import by_name
from updaters.training.optimizer import Optimizer
from updaters.training.run import run_of

_LATEST = 2**24  # the last count that optax's float32 schedules can tell from the next
_LARGE = 1e4


def compare(optimizer: Optimizer, transformation: Any, params: Any, state: Any) -> None:
    """Raise if trial steps of the optimizer and the transformation differ. Neither is changed."""
    update = jax.jit(transformation.update)  # else MultiSteps would compile at each call
    try:
        update.trace(params, state, params)
    except (TypeError, IndexError):  # as with a schedule that branches on its count
        update = transformation.update
    trial = _Trial(optimizer, update, params, state)
    # Gradients of several sizes bring out the betas and epsilon, as well as the rate.
    for size in (1e-7, 1, 0.1, 1):
        if name := trial.differing(size):
            raise ConfigError(
                f"a trial step of {name!r} differs between the config and the optax "
                "transformation. Check the rate, the hyperparameters, and any clipping or mask."
            )

    later, name = trial.iteration, None
    with suppress(ConfigError):  # a schedule may end before that
        while not name and (later := 2 * later + 1) < _LATEST:
            trial.jump_to(later)
            name = trial.differing(1, leeway=0.02)
    if name:
        raise ConfigError(
            f"the config and the optax transformation agree now, but {name!r} would be stepped "
            f"differently at iteration {later}. Check the schedule's lengths and its later drops."
        )

    trial = _Trial(optimizer, update, params, state)
    if name := trial.differing(_LARGE, leeway=0.02) or trial.differing(1, leeway=0.02):
        raise ConfigError(
            f"the config and the optax transformation step {name!r} differently after a large "
            "gradient. Check the clipping."
        )


class _Trial:
    """A copy of the optimizer and of optax's state, which are stepped with the same random gradients."""

    def __init__(self, optimizer: Optimizer, update: Any, params: Any, state: Any) -> None:
        self._ours, self._update = copy.deepcopy(optimizer), update
        self._params, self._state = params, state
        self._random = np.random.default_rng(0)
        self._largest: dict[str, float] = {}

    @property
    def iteration(self) -> int:
        return self._ours.iteration

    def jump_to(self, iteration: int) -> None:
        """Set the iteration that schedules read, on both sides. Bias correction keeps its count."""

        def moved(part: Part) -> Any:
            if part.role is Role.OWN:
                return part.value._replace(iteration=jnp.full_like(part.value.iteration, iteration))
            return (
                jnp.full_like(part.value, iteration) if part.role is Role.ITERATION else part.value
            )

        run_of(self._ours).progress.set(iteration)
        self._state = replaced(self._state, moved)

    def differing(self, size: float, leeway: float = 0.0) -> str | None:
        """Take one update with gradients of this `size`, and name a parameter that moves differently.

        `leeway` is a further tolerance, as a share of the update.
        """
        calls = (self._call(size, leeway) for _ in range(self._ours.config.accumulate))
        return next(filter(None, calls), None)

    def _call(self, size: float, leeway: float) -> str | None:
        def gradient(x: Any) -> Any:
            dtype = jnp.result_type(x)
            if not jnp.issubdtype(dtype, jnp.floating):
                return jnp.zeros_like(x)
            spread = min(size, float(jnp.finfo(dtype).max) ** 0.5 / 8)  # optax squares it
            return jnp.asarray(self._random.normal(0, spread, np.shape(x)), dtype)

        ours, gradients = self._ours, jax.tree.map(gradient, self._params)
        floats = {
            k: np.array(x)
            for k, x in by_name(gradients).items()
            if jnp.issubdtype(x.dtype, jnp.floating)
        }
        before = {name: ours.params[name].copy() for name in floats}
        ours.step(floats)
        updates, self._state = self._update(gradients, self._state, self._params)
        self._params, by_names = optax.apply_updates(self._params, updates), by_name(updates)
        for name, old in before.items():
            update, precision = np.asarray(by_names[name], float), float(jnp.finfo(old.dtype).eps)
            largest, old = np.abs(update).max(initial=0), old.astype(float)
            self._largest[name] = max(largest, self._largest.get(name, 0.0))
            share = np.clip(2000 * precision, 1e-5, 0.25)  # optax's schedules are float32 at best
            # Where a schedule has all but ended, its float32 value is mostly rounding.
            allowed = (
                2 * precision * np.abs(old)
                + (share + leeway) * largest
                + leeway / 100 * self._largest[name]
            )
            if (np.abs(ours.params[name] - old - update) > allowed).any():
                return name
        return None
