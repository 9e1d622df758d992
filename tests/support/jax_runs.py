"""Steps a config in JAX and on the host, with the same gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import random_arrays

import updaters as up
from updaters.interop import optax as uo

jax.config.update("jax_enable_x64", True)
SHAPES = {"a.w": (4, 3), "a.v": (3, 5), "b.w": (2, 3, 2)}


def gradients(params, step):
    """Those of `helpers.train`."""
    shapes = {name: params[name].shape for name in sorted(params)}
    drawn = random_arrays(shapes, 1000 + step)
    return {name: x.astype(params[name].dtype) for name, x in drawn.items()}


def stepper(tx, traces=None):
    def step(params, state, grads, **extra):
        if traces is not None:
            traces.append(1)
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def fit(step, params, state, steps):
    for number in steps:
        params, state = step(params, state, gradients(params, number))
    return params, state


def on_host(opt, steps):
    for number in steps:
        opt.step(gradients(opt.params, number))
    return opt


def both(config, shapes=SHAPES, dtype=np.float64, steps=6, mean=0):
    """The host's optimizer, and JAX's parameters and state."""
    arrays = {name: (x + mean).astype(dtype) for name, x in random_arrays(shapes).items()}
    tx, traces = uo.transformation(config), []
    params = jax.tree.map(jnp.array, arrays)
    params, state = fit(stepper(tx, traces), params, tx.init(params), range(steps))
    assert len(traces) == 1
    return on_host(up.Optimizer(config, arrays), range(steps)), params, state


def assert_same_run(ours, theirs, tolerance=1e-10):
    assert (ours.iteration, ours.epoch, ours.skipped_steps) == (
        theirs.iteration,
        theirs.epoch,
        theirs.skipped_steps,
    )
    for name in theirs.layout:
        assert ours.step_count(name) == theirs.step_count(name)
        pairs = [(ours.state[name][slot], x) for slot, x in theirs.state[name].items()]
        pairs += [(ours.params[name], theirs.params[name])]
        pairs += [(ours.evaluation_params()[name], theirs.evaluation_params()[name])]
        for got, expected in pairs:
            np.testing.assert_allclose(
                got.astype(float), expected.astype(float), tolerance, tolerance
            )
