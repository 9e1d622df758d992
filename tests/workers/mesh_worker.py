"""Run with two host devices: a sharded step gives the result of one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import FALLING, random_arrays
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_runs import fit, gradients, stepper

import updaters as up
from updaters.interop import optax as uo

CONFIG = {
    "updater": up.AdamW(learning_rate=FALLING),
    "clip": up.GlobalNorm(max_norm=1),
    "ema": {},
    "accumulate": 2,
    "groups": [
        {"match": "table", "state_dtype": "8bit"},
        {"match": "matrix", "updater": up.Muon(learning_rate=0.001)},
        {"match": "factored", "updater": up.Adafactor(learning_rate=0.01)},
    ],
}
SPECS = {"table": P("x"), "matrix": P(None, "x"), "factored": P("x"), "bias": P()}
ARRAYS = random_arrays({"table": (16, 300), "matrix": (4, 6), "factored": (4, 6), "bias": (3,)})
tx = uo.transformation(CONFIG)


def assert_close(params, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-10, 1e-12), params, expected)


def assert_sharded(state):
    for tree in (state.slots["m"], state.average, state.accumulator):
        assert tree["table"].addressable_shards[0].data.shape == (8, 300)
        assert tree["matrix"].addressable_shards[0].data.shape == (4, 3)


assert jax.device_count() == 2
alone = jax.tree.map(jnp.array, ARRAYS)
alone, _ = fit(stepper(tx), alone, tx.init(alone), range(4))

for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    params, traces = jax.device_put(ARRAYS, shardings), []
    assert_sharded(jax.jit(tx.init)(params))
    assert_sharded(state := tx.init(params))
    step = stepper(tx, traces)
    for number in range(4):
        if number == 3:
            params, state = uo.to_optax(uo.from_optax(CONFIG, params, state), params, state)
        params, state = step(params, state, jax.device_put(gradients(params, number), shardings))
        assert_sharded(state)
    assert_close(params, alone)
    assert len(traces) == 1
    bad = jax.device_put(ARRAYS | {"bias": np.full(3, np.nan)}, shardings)
    with pytest.raises(Exception, match="'bias' holds a NaN"):
        jax.block_until_ready(step(params, state, bad))


def data_parallel(params, grads):
    state = simple.init(params)
    return optax.apply_updates(params, simple.update(jax.lax.pmean(grads, "x"), state, params)[0])


simple = uo.transformation({"updater": up.Adam(), "clip": up.GlobalNorm(max_norm=1)})
w, g = jnp.ones((2, 3)), jnp.arange(6.0).reshape(2, 3)
expected = optax.apply_updates(w[0], simple.update(g.mean(0), simple.init(w[0]), w[0])[0])
assert_close(jax.pmap(data_parallel, "x")(w, g)[1], expected)
mapped = jax.shard_map(
    data_parallel,
    mesh=jax.make_mesh((2,), ("x",), (AxisType.Auto,)),
    in_specs=(P(), P("x")),
    out_specs=P(),
)
assert_close(jax.jit(mapped)(w[:1], g)[0], expected)
for each in (jax.pmap(data_parallel, "x"), lambda w, g: jax.jit(mapped)(w[:1], g)):
    with pytest.raises(Exception, match="holds a NaN"):
        jax.block_until_ready(each(w, g.at[1, 0].set(np.nan)))
