"""Every rule and schedule against runs recorded from its peer, at the peer's own tolerance."""

import json
import math

import numpy as np
import pytest
from helpers import case_name, cases

import updaters as up
from updaters.training.run import run_of

FIELDS = {
    "lr": "learning_rate", "eps": "epsilon", "eps_root": "epsilon_root", "b1": "beta1",
    "b2": "beta2", "b3": "beta3", "beta_1": "beta1", "beta_2": "beta2",
    "lr_decay": "learning_rate_decay", "d": "clip_threshold", "use_nesterov": "nesterov",
    "initial_accumulator_value": "initial_accumulator", "initial_scale": "initial_accumulator",
    "initial_gradient_squared_accumulator_value": "initial_accumulator",
    "l1_regularization_strength": "l1", "l2_regularization_strength": "l2",
    "l2_shrinkage_regularization_strength": "l2_shrinkage", "adjust_lr_fn": "adjust_learning_rate",
}  # fmt: skip
CORRECTED = {"epsilon_mode": "corrected"}
# Our rule for each of a peer's optimizers, the fields that it implies, and the peer's slot names.
RULES = {
    "torch": {
        "SGD": (up.Momentum, {}, {"momentum_buffer": "velocity"}),
        "Adam": (up.Adam, CORRECTED, {}),
        "AdamW": (up.AdamW, {}, {}),
        "SparseAdam": (up.Adam, {}, {}),
        "Adamax": (up.TorchAdamax, {}, {"exp_inf": "v"}),
        "NAdam": (up.TorchNAdam, {}, {}),
        "RAdam": (up.RAdam, {}, {}),
        "Adagrad": (up.TorchAdagrad, {}, {"sum": "squares"}),
        "Adadelta": (up.TorchAdadelta, {}, {"square_avg": "msg", "acc_delta": "msdx"}),
        "RMSprop": (
            up.TorchRMSprop,
            {},
            {"square_avg": "v", "grad_avg": "m", "momentum_buffer": "velocity"},
        ),
        "Adafactor": (up.Adafactor, {}, {"row_var": "row", "col_var": "column", "variance": "v"}),
        "Muon": (up.Muon, {}, {"momentum_buffer": "m"}),
    },
    "optax": {
        "lion": (up.Lion, {}, {}),
        "lamb": (up.Lamb, {}, {}),
        "lars": (up.Lars, {}, {"trace": "-velocity"}),
        "adan": (up.Adan, {}, {"g": "previous"}),
        "ademamix": (up.AdEMAMix, {}, {"m1": "m", "m2": "slow"}),
        "schedule_free_adamw": (up.ScheduleFreeAdamW, {}, {"max_lr": "max_rate", "b1": "beta1"}),
        "sgd": (up.Momentum, {}, {"trace": "velocity"}),
        "adam": (up.Adam, CORRECTED, {}),
        "adamax": (up.TorchAdamax, {}, {}),
        "adagrad": (up.OptaxAdagrad, {}, {"sum_of_squares": "squares"}),
        "adadelta": (up.TorchAdadelta, {}, {"e_g": "msg", "e_x": "msdx"}),
        "rmsprop": (up.OptaxRMSprop, {}, {}),
    },
    "tf_v1": {
        "AdagradDAOptimizer": (
            up.AdagradDA,
            {},
            {"gradient_accumulator": "gradients", "gradient_squared_accumulator": "squares"},
        ),
        "FtrlOptimizer": (up.Ftrl, {}, {"accum": "squares"}),
        "ProximalAdagradOptimizer": (up.ProximalAdagrad, {}, {"accumulator": "squares"}),
        "AdamOptimizer": (up.Adam, {}, {}),
        "MomentumOptimizer": (up.Momentum, {}, {"momentum": "velocity"}),
        "AdagradOptimizer": (up.OptaxAdagrad, {"epsilon": 0}, {"accumulator": "squares"}),
        "AdadeltaOptimizer": (up.TorchAdadelta, {}, {"accum": "msg", "accum_update": "msdx"}),
        "RMSPropOptimizer": (up.OptaxRMSprop, {"initial_accumulator": 1}, {"rms": "v"}),
    },
    "keras": {
        "SGD": (up.Nesterovs, {}, {"momentum": "v"}),
        "Adam": (up.Adam, {}, {"momentum": "m", "velocity": "v", "velocity_hat": "v_hat"}),
        "Nadam": (
            up.TorchNAdam,
            {"momentum_decay": 1},
            {"momentum": "m", "velocity": "v", "u_product": "mu_product"},
        ),
        "Adagrad": (up.OptaxAdagrad, {}, {"accumulator": "squares"}),
        "Adadelta": (
            up.TorchAdadelta,
            {},
            {"accumulated_grad": "msg", "accumulated_delta_var": "msdx"},
        ),
        "RMSprop": (up.OptaxRMSprop, {}, {"velocity": "v"}),
    },
    "sonnet": {"SGD": (up.Sgd, {}, {})},
}
SLOTS = {"exp_avg": "m", "exp_avg_sq": "v", "max_exp_avg_sq": "v_hat", "mu": "m", "nu": "v"}
LEFT_OUT = {
    "optax/adabelief": "our AdaBelief is DL4J's, which adds epsilon before the correction",
    "optax/adafactor": "our Adafactor is torch's",
    "optax/nadam": "a third Nadam, neither DL4J's nor torch's",
    "optax/amsgrad": "it takes the maximum of corrected moments, unlike DL4J and torch",
    "keras/adamax": "a third Adamax, which adds epsilon after the maximum",
    "tf_v1/adam_sparse": "it decays unlisted rows; ours leaves them alone, as SparseAdam does",
}
STATES_LEFT_OUT = {
    "tf_v1/rmsprop_dense/momentum": "without momentum it only holds the last update; we keep none",
}
PEER_CASES = [
    pytest.param(peer, c, id=f"{peer}/{c['name']}") for peer in RULES for c in cases(peer)
]


def config_of(peer, case):
    rule, implied, slots = RULES[peer][case["optimizer"]]
    hyper = {FIELDS.get(key, key): x for key, x in case["hyper"].items() if x is not None}
    if "betas" in hyper:
        hyper["beta1"], hyper["beta2"] = hyper["betas"]
    if rule is up.Adafactor:
        hyper["epsilon"], hyper["min_scale"] = hyper["epsilon"]
    if rule is up.OptaxRMSprop and "rho" in hyper:
        hyper["decay"] = hyper["rho"]
    if rule is up.Adam and hyper.get("amsgrad"):
        rule = up.AMSGrad
    coupled = 0 if "weight_decay" in rule.model_fields else hyper.get("weight_decay", 0)
    config = up.TrainingConfig(
        updater=rule(**{key: x for key, x in hyper.items() if key in rule.model_fields}, **implied),
        regularization=[up.L2(coefficient=coupled)] if coupled else [],
        groups=[{"match": "w", "maximize": hyper.get("maximize", False)}],
    )
    return config, SLOTS | slots


def gradient_of(step, shape):
    if "grad" in step:
        return np.reshape(step["grad"], shape)
    return up.SparseRows(step["indices"], np.reshape(step["values"], (-1, *shape[1:])))


def states_of(opt):
    """Our slots, scalars and counters, and what peers keep that follows from them."""
    rule, t = opt.layout["w"].updater, opt.step_count("w")
    return {
        **opt.state["w"],
        **{f"-{name}": -values for name, values in opt.state["w"].items()},
        **run_of(opt).progress.history("w").scalars,
        **dict.fromkeys(["step", "count", "count_m2", "t", "iteration"], t),
        **{beta: value for beta, value in rule if beta == "beta1"},
        # TensorFlow's powers and optax's step_count are those of the next step.
        **{f"{beta}_power": x ** (t + 1) for beta, x in rule if beta in ("beta1", "beta2")},
        "step_count": t + 1,
        "global_step": opt.iteration,
    }


def assert_close(actual, expected, case):
    np.testing.assert_allclose(np.ravel(actual), expected, **case.get("tolerance", {"rtol": 1e-14}))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("peer", "case"), PEER_CASES)
def test_a_rule_follows_its_peer(peer, case, order, backend):
    for prefix, reason in LEFT_OUT.items():
        if f"{peer}/{case['name']}".startswith(prefix):
            pytest.skip(reason)
    config, slots = config_of(peer, case)
    opt = up.Optimizer(config, {"w": np.reshape(case["params0"], case["shape"]).copy(order)})
    opt.iteration = case["hyper"].get("global_step", 0)
    for step, expected in zip(case["steps"], case["params"], strict=True):
        opt.step({"w": gradient_of(step, case["shape"])})
        assert_close(opt.params["w"], expected, case)
    for name, expected in case["state"].items():
        if f"{peer}/{case['name']}/{name}" not in STATES_LEFT_OUT:
            assert_close(states_of(opt)[slots.get(name, name)], expected, case)
    if "eval_params" in case:
        assert_close(opt.evaluation_params()["w"], case["eval_params"], case)


@pytest.mark.parametrize("case", cases("sonnet"), ids=case_name)
def test_the_list_form_follows_sonnet(case, backend):
    weights = np.reshape(case["params0"], case["shape"])
    for step, expected in zip(case["steps"], case["params"], strict=True):
        up.apply_sgd([gradient_of(step, case["shape"])], [weights], case["hyper"]["learning_rate"])
        assert_close(weights, expected, case)


@pytest.mark.parametrize("case", cases("dl4j"), ids=case_name)
def test_an_updater_follows_dl4j(case, backend):
    rule = up.UpdaterConfig.parse(json.dumps(case["config"]))
    assert rule.to_dl4j() == case["config"]
    assert rule.has_learning_rate == case["has_learning_rate"]
    view = np.empty(rule.state_size(case["shape"]))
    applier, stepper = rule.instantiate(view, True), rule.instantiate(view.copy(), True)
    assert view.tolist() == case["initial_view"]
    weights = np.array(case["params0"])
    for step, update, params in zip(case["steps"], case["updates"], case["params"], strict=True):
        gradient = np.array(step["grad"])
        stepper.step(weights, gradient, step["iteration"], step["epoch"])
        applier.apply(gradient, step["iteration"], step["epoch"])
        assert_close(gradient, update, case)
        assert_close(weights, params, case)
    assert_close(view, case["view"], case)
    for key, expected in case["state"].items():
        assert_close(applier.state[key.lower()], expected, case)


@pytest.mark.parametrize("case", cases("dl4j_schedules"), ids=case_name)
def test_a_schedule_follows_dl4j(case):
    written = case["config"] | case.get("hyper", {})
    schedule = up.Schedule.parse(written)
    values = [
        schedule.value_at(i, i // case["iterations_per_epoch"]) for i in range(len(case["values"]))
    ]
    np.testing.assert_allclose(values, case["values"], rtol=1e-14)
    derived = ("increment", "stepSize") if isinstance(schedule, up.Cycle) else ()
    assert schedule.to_dl4j() == {key: x for key, x in written.items() if key not in derived}


def warmup_cosine(h):
    return up.WarmupCosine(
        initial_value=h["init_value"], peak=h["peak_value"], warmup_steps=h["warmup_steps"],
        total_steps=h["decay_steps"], end_value=h["end_value"], power=h["exponent"],
    )  # fmt: skip


def one_cycle(h, peak, initial_divisor, final_divisor):
    return up.OneCycle(
        peak=peak, total_steps=h["total_steps"], warmup_share=h["pct_start"],
        initial_divisor=initial_divisor, final_divisor=final_divisor, three_phase=h["three_phase"],
        curve="cosine" if h["anneal_strategy"] == "cos" else "linear",
    )  # fmt: skip


def piecewise(h):
    scales = {0: h["init_value"]} | {int(i): x for i, x in h["boundaries_and_scales"].items()}
    return up.Map(values=dict(zip(scales, np.cumprod(list(scales.values())), strict=True)))


SCHEDULES = {
    "warmup_cosine_decay_schedule": warmup_cosine,
    "linear_schedule": lambda h: up.Linear(
        initial_value=h["init_value"],
        end_value=h["end_value"],
        steps=h["transition_steps"],
        delay_steps=h["transition_begin"],
    ),
    "piecewise_constant_schedule": piecewise,
    "sgdr_schedule": lambda h: up.Sequence(
        schedules=[warmup_cosine(cycle) for cycle in h["cosine_kwargs"]],
        boundaries=np.cumsum([cycle["decay_steps"] for cycle in h["cosine_kwargs"]])[:-1].tolist(),
    ),
    "CosineAnnealingWarmRestarts": lambda h: up.CosineRestarts(
        peak=h["base_lr"], cycle_steps=h["T_0"], cycle_growth=h["T_mult"], end_value=h["eta_min"]
    ),
    "OneCycleLR": lambda h: one_cycle(h, h["max_lr"], h["div_factor"], h["final_div_factor"]),
}


@pytest.mark.parametrize("case", cases("schedules"), ids=case_name)
def test_a_schedule_follows_optax_or_torch(case):
    h = case["hyper"]
    pairs = [(SCHEDULES[case["schedule"]](h), case["values"])]
    if "momentum" in case:
        upside_down = one_cycle(h, h["base_momentum"], h["base_momentum"] / h["max_momentum"], 1)
        pairs.append((upside_down, case["momentum"]))
    for schedule, expected in pairs:
        assert up.Schedule.parse(schedule.to_json()) == schedule
        values = [schedule.value_at(i) for i in range(len(expected))]
        np.testing.assert_allclose(values, expected, rtol=0, atol=1e-12)


def assert_plateau_is(state, expected):
    for field, value in expected.items():
        if field == "monitor":
            assert state.monitor == value
        else:
            np.testing.assert_array_equal(getattr(state, field), np.array(value, float), field)


@pytest.mark.parametrize("case", cases("plateau"), ids=case_name)
def test_the_plateau_follows_tensorflow_federated(case):
    hyper = dict(case["hyper"])
    state = up.ReduceLROnPlateau(**hyper)
    assert_plateau_is(state, case["initial"])
    del hyper["learning_rate"]
    # A config's plateau would start from the worst there is.
    hyper |= {"best": state.best, "metrics_window": state.metrics_window}
    config = {"updater": up.Sgd(learning_rate=state.learning_rate), "plateau": hyper}
    opt = up.Optimizer(config, {"w": np.ones(1)})
    for metric, expected in zip(map(float, case["metrics"]), case["states"], strict=True):
        text = state.update(metric).to_json()
        state = up.ReduceLROnPlateau.parse(json.loads(text, parse_constant=pytest.fail))
        assert_plateau_is(state, expected)
        opt.observe({state.monitor: metric})
        assert math.isclose(opt.learning_rate("w"), expected["learning_rate"], rel_tol=1e-14)


LEGACY_BUGS = {
    "slice_4x3_lazy": "ND4J's first call corrupts the history",
    **{
        f"slice_{s}_{v}": "ND4J fails on vectors" for s in ("1x4", "4") for v in ("lazy", "on_view")
    },
}


@pytest.mark.parametrize("case", cases("dl4j_legacy_adagrad"), ids=case_name)
def test_legacy_adagrad_follows_nd4j(case):
    if case["name"] in LEGACY_BUGS:
        pytest.skip(f"{LEGACY_BUGS[case['name']]}; test_legacy_adagrad.py has the right values")
    shape = case["shape"]
    legacy = up.LegacyAdaGrad(case["learning_rate"], case["epsilon"], shape)
    view = np.empty(math.prod(shape))
    if case["view_order"]:
        legacy.set_state_view(view, shape, case["view_order"], initialize=True)
    for call in case["calls"]:
        match call["form"]:
            case "set_rate":
                legacy.learning_rate = call["learning_rate"]
                continue
            case "subset":
                child, expected = legacy.subset(call["index"]), call["child"]
                assert child.history.shape == child.shape == tuple(expected["shape"])
                assert_close(child.history, expected["history"], case)
                for field in ("learning_rate", "epsilon", "iterations"):
                    assert getattr(child, field) == expected[field]
                continue
            case "dense":
                update = legacy.dense_update(np.reshape(call["grad"], shape))
            case "column":
                update = legacy.column_update(call["grad"], call["index"])
            case _:
                update = legacy.slice_update(np.array(call["grad"]), call["index"])
        assert_close(update, call["update"], case)
        assert_close(legacy.history, call["history"], case)
    assert legacy.iterations == case["iterations"]
    if "view" in case:
        assert_close(view, case["view"], case)
