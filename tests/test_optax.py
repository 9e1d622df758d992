import numpy as np
import pytest

import updaters as up

optax, jax = pytest.importorskip("optax"), pytest.importorskip("jax")
uo = pytest.importorskip("updaters.interop.optax")
jax.config.update("jax_enable_x64", True)


def tree(seed):
    w, b, s = (
        jax.numpy.asarray(np.random.default_rng([seed, len(s)]).normal(size=s))
        for s in ((3, 2), (2,), ())
    )
    return {"mlp": {"w": w, "b": b}, "scales": [s]}


def fit(transformation, params, state, steps):
    for step in steps:
        updates, state = transformation.update(tree(step + 1), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def hand_over_and_back(transformation, config):
    start = tree(0), transformation.init(tree(0))
    params, state = fit(transformation, *start, range(3))
    opt = uo.from_optax(config, params, state, check=transformation)
    for step in range(3, 6):
        g = tree(step + 1)
        opt.step({"mlp.w": g["mlp"]["w"], "mlp.b": g["mlp"]["b"], "scales.0": g["scales"][0]})
    return fit(transformation, *uo.to_optax(opt, params, state), range(6, 9)), fit(
        transformation, *start, range(9)
    )


def assert_close(ours, unbroken, atol=1e-14):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), ours, unbroken)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("adam", {"b1": 0.8, "eps": 1e-3}),
        ("adamw", {}),
        ("adagrad", {}),
        ("rmsprop", {}),
        ("rmsprop", {"centered": True, "momentum": 0.5, "nesterov": True, "initial_scale": 0.1}),
        ("rmsprop", {"eps_in_sqrt": False, "eps": 1e-3, "momentum": 0.5}),
        ("lion", {}),
    ],
)
def test_a_run_is_handed_over_and_back(name, arguments):
    config = uo.updater(name, learning_rate=0.05, **arguments)
    assert_close(*hand_over_and_back(getattr(optax, name)(0.05, **arguments), config))


def test_a_scheduled_and_clipped_run_keeps_its_place():
    chain = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0, 8))
    )
    rule = uo.updater("adamw", learning_rate=up.Linear(initial_value=0.1, steps=8))
    config = {"updater": rule, "clip": up.GlobalNorm(max_norm=1)}
    assert_close(*hand_over_and_back(chain, config), atol=1e-8)  # optax's schedule is float32


@pytest.mark.parametrize(
    ("transformation", "config", "message"),
    [
        (optax.adam(0.1), up.Lion(), "optax's state has"),
        (optax.adamw(0.1), up.AdamW(learning_rate=0.1), "trial step"),
        (
            optax.adam(0.1, eps=1e-5),
            up.Adam(learning_rate=0.1, epsilon_mode="corrected"),
            "trial step",
        ),
        (optax.adadelta(0.1), up.TorchAdadelta(), "ScaleByAdaDeltaState"),
    ],
)
def test_a_config_that_is_not_the_transformation_is_refused(transformation, config, message):
    with pytest.raises(up.ConfigError, match=message):
        hand_over_and_back(transformation, config)


def test_an_argument_without_a_counterpart_is_refused():
    with pytest.raises(up.ConfigError, match="eps_root"):
        uo.updater("adam", learning_rate=0.1, eps_root=1e-8)
