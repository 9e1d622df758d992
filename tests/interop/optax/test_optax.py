from functools import cache

import jax
import numpy as np
import optax
import pytest

import updaters as up
from updaters.interop import optax as uo

jax.config.update("jax_enable_x64", True)


jitted = cache(jax.jit)


def tree(seed):
    w, b, s = (
        jax.numpy.asarray(np.random.default_rng([seed, len(s)]).normal(size=s))
        for s in ((3, 2), (2,), ())
    )
    return {"mlp": {"w": w, "b": b}, "scales": [s]}


def fit(transformation, params, state, steps):
    for step in steps:
        updates, state = jitted(transformation.update)(tree(step + 1), state, params)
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


ADAM = uo.updater("adam", learning_rate=0.01)
LINEAR = up.Linear(initial_value=0.1, steps=8)


@pytest.mark.parametrize(("transformation", "config"), [
    (optax.MultiSteps(optax.adam(0.01), 4, accumulator_dtype="float64"), {"updater": ADAM, "accumulate": 4}),
    (optax.apply_if_finite(optax.adam(0.01), 3), {"updater": ADAM, "on_nonfinite": "skip"}),
    (optax.inject_hyperparams(optax.adam)(learning_rate=0.01), ADAM),
    (
        optax.inject_hyperparams(optax.sgd)(learning_rate=lambda i: LINEAR.value_at(i.astype(int))),
        up.Sgd(learning_rate=LINEAR),
    ),
    (
        optax.multi_transform(
            {"a": optax.adam(0.01), "b": optax.lion(0.1), "c": optax.set_to_zero()},
            {"mlp": {"w": "a", "b": "b"}, "scales": "c"},
        ),
        {"updater": ADAM, "groups": [
            {"match": "*.b", "updater": uo.updater("lion", learning_rate=0.1)},
            {"match": "scales.*", "frozen": True},
        ]},
    ),
])  # fmt: skip
def test_a_wrapped_run_is_handed_over_and_back(transformation, config):
    assert_close(*hand_over_and_back(transformation, config))


def test_the_steps_that_apply_if_finite_refused_stay_counted():
    tx, config = (
        optax.apply_if_finite(optax.adam(0.01), 3),
        {"updater": ADAM, "on_nonfinite": "skip"},
    )
    _, state = tx.update(jax.tree.map(lambda x: x * np.nan, tree(0)), tx.init(tree(0)))
    opt = uo.from_optax(config, tree(0), state)
    opt.step({"scales.0": np.inf})
    assert opt.iteration == 0 and uo.to_optax(opt, tree(0), state)[1].total_notfinite == 2


def test_an_injected_rate_that_was_set_by_hand_goes_both_ways():
    tx = optax.inject_hyperparams(optax.adam)(learning_rate=0.01)
    state = tx.init(tree(0))
    state.hyperparams["learning_rate"] = jax.numpy.asarray(0.5)
    opt = uo.from_optax(ADAM, tree(0), state, check=tx)
    assert opt.learning_rate("mlp.w") == 0.5
    opt.set_learning_rate(0.25)
    assert uo.to_optax(opt, tree(0), state)[1].hyperparams["learning_rate"] == 0.25
    with pytest.raises(up.ConfigError, match="hyperparameters: b1=0.9"):
        uo.from_optax(ADAM.replace(beta1=0.5), tree(0), state)


@pytest.mark.parametrize(
    ("config", "part"),
    [
        ({"updater": ADAM, "ema": {}}, "ema"),
        ({"updater": ADAM, "plateau": {}}, "plateau"),
        ({"updater": ADAM, "accumulate": 2}, "accumulate"),
        (ADAM.replace(epsilon_mode="raw"), "epsilon_mode"),
    ],
)
def test_what_optaxs_state_has_no_place_for_needs_drop(config, part):
    opt, state = up.Optimizer(config, {"w": np.ones(2)}), optax.adam(0.01).init({"w": np.ones(2)})
    opt.step({"w": np.ones(2)})
    opt.flush()
    with pytest.raises(up.ConfigError, match=rf"drop=\['{part}'\]"):
        uo.to_optax(opt, {"w": np.ones(2)}, state)
    _, state = uo.to_optax(opt, {"w": np.ones(2)}, state, drop=[part])
    np.testing.assert_allclose(state[0].mu["w"], 0.1)


def test_a_schedule_on_one_side_only_needs_drop():
    plain, scheduled = optax.adam(0.01), optax.adam(optax.linear_schedule(0.1, 0, 8))
    with pytest.raises(up.ConfigError, match="schedule: optax's"):
        uo.from_optax(ADAM, tree(0), scheduled.init(tree(0)))
    opt = uo.from_optax(ADAM.with_learning_rate(LINEAR), tree(0), scheduled.init(tree(0)))
    with pytest.raises(up.ConfigError, match="schedule: the Linear"):
        uo.to_optax(opt, tree(0), plain.init(tree(0)))


def test_adams_count_stays_apart_from_the_schedules():
    tx = optax.adam(optax.linear_schedule(0.1, 0, 8))
    params, (moments, schedule) = fit(tx, tree(0), tx.init(tree(0)), range(5))
    state = moments, schedule._replace(count=schedule.count - 4)  # as for a second stage
    opt = uo.from_optax(ADAM.with_learning_rate(LINEAR), params, state, check=tx)
    assert (opt.step_count("mlp.w"), opt.iteration) == (5, 1)
    assert [x.count for x in uo.to_optax(opt, params, tx.init(params))[1]] == [5, 1]


def cosine(total):
    return up.WarmupCosine(peak=0.01, warmup_steps=100, total_steps=total)


@pytest.mark.parametrize(("tx", "rate", "message"), [
    (optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, 100, 100_000)), cosine(90_000), "schedule"),
    (optax.adam(optax.piecewise_constant_schedule(0.01, {50_000: 0.1})), 0.01, "schedule"),
    (optax.adam(0.01), up.Map(values={0: 0.01, 5000: 0.001}), "schedule"),
    (optax.chain(optax.clip_by_global_norm(100), optax.adam(0.01)), 0.01, "clipping"),
])  # fmt: skip
def test_a_difference_that_shows_only_later_is_refused(tx, rate, message):
    with pytest.raises(up.ConfigError, match=message):
        uo.from_optax(
            ADAM.with_learning_rate(rate), *fit(tx, tree(0), tx.init(tree(0)), range(3)), check=tx
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("theirs", "ours"), [
    (optax.warmup_cosine_decay_schedule(0, 0.01, 100, 98_400), cosine(98_400)),
    (optax.exponential_decay(0.01, 1, 0.9999), up.Exponential(initial_value=0.01, gamma=0.9999)),
])  # fmt: skip
def test_the_right_config_passes_every_probe(theirs, ours, dtype):
    tx = optax.chain(optax.clip_by_global_norm(100), optax.adam(theirs))
    params = jax.tree.map(lambda x: x.astype(dtype), tree(0))
    config = {"updater": ADAM.with_learning_rate(ours), "clip": up.GlobalNorm(max_norm=100)}
    assert uo.from_optax(config, params, tx.init(params), check=tx).iteration == 0
