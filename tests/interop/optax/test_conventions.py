"""What optax's users expect of any transformation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import FEATURES, random_arrays, schedulable
from jax_runs import SHAPES, fit, gradients, on_host, stepper

import updaters as up
from updaters.interop import optax as uo

WARMUP = up.WarmupCosine(peak=0.1, warmup_steps=2, total_steps=9, end_value=0.01)
WRAPPERS = {
    "alone": lambda tx: tx,
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
}


def arrays(shapes=SHAPES, dtype=np.float64):
    return jax.tree.map(lambda x: jnp.array(x, dtype), random_arrays(shapes))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "complex64"])
def test_updates_have_their_parameters_dtype(dtype, wrapper, accumulate):
    tx = WRAPPERS[wrapper](uo.transformation({"updater": up.AdamW(), "accumulate": accumulate}))
    state = tx.init(params := arrays({"w": (3,)}, dtype))
    updates, new = jax.jit(tx.update)(params, state, params)
    assert updates["w"].dtype == dtype
    assert jax.tree.map(jnp.result_type, new) == jax.tree.map(jnp.result_type, state)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_master_rounds_to_the_weight_that_results_and_keeps_small_steps(dtype):
    rule, params = up.Sgd(learning_rate=1), arrays({"w": (4000,)}, dtype)
    tx, exact = uo.transformation(rule), np.asarray(params["w"], float)
    state, step = tx.init(params), stepper(tx)
    for number, size in enumerate([1, 1e-4, 1, *[1e-4] * 20]):
        gradient = (size * gradients(params, number)["w"].astype(float)).astype(params["w"].dtype)
        before = np.asarray(state.master["w"], float)
        params, state = step(params, state, {"w": gradient})
        np.testing.assert_array_equal(
            np.asarray(state.master["w"]).astype(params["w"].dtype), params["w"]
        )
        exact = before - gradient.astype(float)
        # At most the rounding of one update to 16 bits is lost.
        bound = jnp.finfo(dtype).eps.astype(float) * (
            np.abs(gradient.astype(float)) + np.abs(exact)
        )
        is_exact = np.abs(state.master["w"] - exact) <= 1e-6
        assert (is_exact | (np.abs(state.master["w"] - exact) <= bound)).all()
        assert is_exact.mean() > (0.999 if size < 1 else 0.6)


def test_complex_parameters_step_as_in_torch(path):
    torch = pytest.importorskip("torch")
    shapes = {"a": (2, 3), "b": ()}

    def drawn(seed):
        real, imaginary = (random_arrays(shapes, [seed, x]) for x in (0, 1))
        return {name: np.array(real[name] + 1j * imaginary[name]) for name in shapes}

    theirs = {name: torch.tensor(x) for name, x in drawn(0).items()}
    optimizer = torch.optim.AdamW(theirs.values(), lr=0.1)
    tx, params = (
        uo.transformation(config := up.AdamW(learning_rate=0.1)),
        jax.tree.map(jnp.array, drawn(0)),
    )
    state = tx.init(params)
    for step in range(1, 5):
        for name, gradient in drawn(step).items():
            theirs[name].grad = torch.tensor(gradient)
        optimizer.step()
        params, state = stepper(tx)(params, state, drawn(step))
        uo.from_optax(config, params, state).save(path)
        params, state = uo.to_optax(up.load(path), params, tx.init(params))
    for name, x in uo.evaluation_params(config, params, state).items():
        np.testing.assert_allclose(x, theirs[name].numpy(), rtol=1e-13)
    with pytest.raises(up.LayoutError, match="complex"):
        uo.from_optax(config, params, optax.adamw(0.1).init(params))


def spec_of(tx, state, params):
    return optax.tree.map_params(
        tx, lambda x, spec: x if x is None else spec, state, dict.fromkeys(params, "data"),
        transform_non_params=lambda _: None, is_leaf=lambda x: x is None,
    )  # fmt: skip


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_map_params_finds_the_trees_of_every_rule(rule, dtype):
    groups = [
        {"ndim": 1, "updater": up.Lion(learning_rate=0.1)},
        {"match": "none", "optional": True, "updater": up.Adan(learning_rate=0.1)},
    ]
    tx = uo.transformation({"updater": rule, "groups": groups, "ema": {}, "accumulate": 2})
    state = tx.init(params := arrays({"kernel": (4, 3), "bias": (3,)}, dtype))
    specs = spec_of(tx, state, params)
    for field in ("slots", "master", "average", "accumulator"):
        assert getattr(specs, field) == jax.tree.map(lambda _: "data", getattr(state, field))
    assert not jax.tree.leaves((specs.count, specs.aside, specs.window))


def test_map_params_needs_no_earlier_init():
    state = uo.transformation(up.Adafactor()).init(
        params := arrays({"kernel": (4, 3), "bias": (3,)})
    )
    assert spec_of(uo.transformation(up.Adafactor()), state, params).slots["v"]["bias"] == "data"


def test_extra_takes_jax_arrays(path):
    opt = up.Optimizer(up.Sgd(), {"w": np.ones(1)})
    opt.save(path, extra={"mean": jnp.full(2, 3, jnp.bfloat16)})
    assert up.load(path).extra["mean"].tolist() == [3, 3]
    with pytest.raises(up.CheckpointError, match="key_data"):
        opt.save(path, extra=jax.random.key(0))


def assert_sweeps(config, values):
    """Under vmap, each member equals the host's run of a config that has its values written in."""
    tx, steps = uo.transformation(config), range(5)

    def train(values):
        def step(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0], values=values, metric=1.0)
            return (optax.apply_updates(carry[0], updates), state), None

        stacked = jax.tree.map(lambda *x: np.stack(x), *(gradients(start, x) for x in steps))
        params, state = jax.lax.scan(step, (start, tx.init(start)), stacked)[0]
        return (
            params,
            state.average or params,
            uo.learning_rates(config, state, params, values=values),
        )

    start = arrays()
    others = {path: x * (1.25 if x >= 1 else 0.75) for path, x in values.items()}
    swept = jax.vmap(train)({path: jnp.array([x, others[path]]) for path, x in values.items()})
    for member, own in enumerate([values, others]):
        written = up.TrainingConfig.parse(config).override(own)
        opt = up.Optimizer(written, random_arrays(SHAPES))
        for number in steps:
            opt.observe(1.0)
            on_host(opt, [number])
        for name in SHAPES:
            expected = (
                opt.params[name],
                (opt.evaluation_params() if written.ema else opt.params)[name],
                opt.learning_rate(name),
            )
            for found, x in zip(swept, expected, strict=True):
                np.testing.assert_allclose(found[name][member], x, rtol=1e-7, atol=1e-9)


def test_every_field_of_every_rule_can_be_swept(rule):
    rule = rule.replace(**schedulable(rule))
    floats = {x: y for x, y in rule if isinstance(y, float) and not x.startswith("initial_")}
    if rule.type == "SOAP":  # a longer axis would have a factor of low rank, and so no one basis
        rule = rule.replace(max_precondition_size=2)
    if rule.type == "RmsProp":
        del floats["epsilon"]  # its state starts there, which init has read from the config
    values = {f"updater.{x}": y for x, y in floats.items()} | {"clip.max_norm": 2.0}
    assert_sweeps({"updater": rule, **FEATURES["GlobalNorm"]}, values)


@pytest.mark.parametrize(("config", "values"), [
    ({"updater": up.Adam(learning_rate=WARMUP), **FEATURES["corrected"]},
     {"updater.learning_rate.peak": 0.2, "updater.learning_rate.end_value": 0.03,
      "regularization.0.coefficient": 0.4}),
    ({"updater": up.Adam(learning_rate=WARMUP), **FEATURES["corrected"], **FEATURES["groups"]},
     {"updater.learning_rate": 0.2, "groups.1.learning_rate_scale": 3}),
    ({**FEATURES["GlobalNorm"], **FEATURES["ema"], **FEATURES["skip_spikes"]},
     {"clip.max_norm": 2, "ema.decay": 0.2, "skip_spikes.deviations": 0.3}),
    ({**FEATURES["AdaptiveClip"], **FEATURES["MinMaxNorm"]},
     {"clip.threshold": 0.2, "groups.0.constraints.0.max_norm": 1.5}),
    ({"groups": {"match": "a.*", "updater": {"beta1": 0.5}},
      "plateau": {"window_size": 1, "patience": 1, "cooldown": 0}},
     {"groups.0.updater.beta2": 0.8, "plateau.decay_factor": 0.5, "plateau.min_lr": 0.02}),
])  # fmt: skip
def test_numbers_around_the_rule_can_be_swept(config, values):
    assert_sweeps({"updater": up.Adam(learning_rate=0.1)} | config, values)


@pytest.mark.parametrize(("values", "message"), [
    ({"updater.beta": 0.5}, "beta1"),
    ({"updater.beta1": 1.5}, "below 1"),
    ({"accumulate": 2}, "only float fields"),
    ({"updater.initial_accumulator": 0.5}, "init has read"),
    ([0.5], "by path"),
])  # fmt: skip
def test_values_that_cannot_be_meant_are_refused(values, message):
    tx = uo.transformation(up.Adam())
    with pytest.raises(up.ConfigError, match=message):
        tx.update(params := arrays(), tx.init(params), params, values=values)


@pytest.mark.parametrize("path", ["updater.beta1", "clip.max_norm"])
def test_a_traced_number_outside_its_range_refuses_the_step(path):
    tx = uo.transformation({"updater": up.Adam(), "on_nonfinite": "skip", **FEATURES["GlobalNorm"]})
    state = tx.init(params := arrays())
    new = jax.vmap(lambda x: tx.update(params, state, params, values={path: x})[1])(
        jnp.array([0.5, -1])
    )
    assert new.skipped_steps.tolist() == [0, 1]


@pytest.mark.parametrize("compile_", [jax.jit, lambda x: x], ids=["jit", "eager"])
def test_inject_hyperparams_steps_as_around_optaxs_own(compile_):
    def ours(learning_rate, weight_decay, max_norm):
        rule = up.AdamW(learning_rate=learning_rate, weight_decay=weight_decay)
        return uo.transformation({"updater": rule, "clip": up.GlobalNorm(max_norm=max_norm)})

    def theirs(learning_rate, weight_decay, max_norm):
        return optax.chain(
            optax.clip_by_global_norm(max_norm),
            optax.adamw(learning_rate, weight_decay=weight_decay),
        )

    results = []
    for make in (ours, theirs):
        tx = optax.inject_hyperparams(make)(optax.linear_schedule(0.1, 0.01, 4), 0.0, 1.0)
        state, update = compile_(tx.init)(params := arrays()), compile_(tx.update)
        for number in range(4):
            state.hyperparams["weight_decay"] = jnp.array(0.1 * number)
            updates, state = update(
                gradients(params, number), pickle.loads(pickle.dumps(state)), params
            )
            params = optax.apply_updates(params, updates)
        results.append(params)
    for name in SHAPES:
        np.testing.assert_allclose(results[0][name], results[1][name], rtol=1e-12)


def test_an_injected_run_is_saved_under_a_config_with_numbers():
    tx = optax.inject_hyperparams(
        lambda momentum: uo.transformation(up.TorchRMSprop(momentum=momentum))
    )(0.0)
    state = tx.init(params := arrays())
    written = uo.transformation(up.TorchRMSprop(momentum=0.5)).init(params)
    assert jax.tree.structure(state.inner_state) == jax.tree.structure(written)
    state.hyperparams["momentum"] = jnp.array(0.5)
    params, state = fit(stepper(tx), params, state, range(3))
    opt = uo.from_optax(rule := up.TorchRMSprop(momentum=0.5), params, state, drop=["chain"])
    expected = on_host(up.Optimizer(rule, random_arrays(SHAPES)), range(4))
    np.testing.assert_allclose(on_host(opt, [3]).params["a.w"], expected.params["a.w"], rtol=1e-12)


def test_a_jax_scalar_in_a_config_is_a_number_on_the_host(path):
    opt = up.Optimizer(up.Sgd(learning_rate=jnp.float32(0.5)), {"w": np.ones(1)})
    opt.step({"w": np.ones(1)})
    opt.save(path)
    assert opt.params["w"] == 0.5 and up.load(path).config.updater == up.Sgd(learning_rate=0.5)


def test_a_member_of_a_sweep_is_saved_with_its_own_numbers(path):
    config, start = up.AdamW(), arrays()
    tx, rates = uo.transformation(config), jnp.array([0.1, 0.2])

    def train(rate):
        values = {"updater.learning_rate": rate}
        updates, state = tx.update(gradients(start, 0), tx.init(start), start, values=values)
        return optax.apply_updates(start, updates), state

    params, state = jax.tree.map(lambda x: x[1], jax.vmap(train)(rates))
    uo.from_optax(config, params, state, values={"updater.learning_rate": rates[1]}).save(path)
    expected = on_host(up.Optimizer(up.AdamW(learning_rate=0.2), random_arrays(SHAPES)), range(2))
    loaded = up.load(path)
    assert loaded.config == expected.config
    for name, weights in on_host(loaded, [1]).params.items():
        np.testing.assert_allclose(weights, expected.params[name], rtol=1e-12)
