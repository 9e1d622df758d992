"""Decay modes, constraints, the guard against spikes and the scheduled average."""

import io
import json

import numpy as np
import pytest
from helpers import FEATURES, RECORDED, RULES, case_name, fingerprint, random_arrays, train

import updaters as up

PEERS = json.loads((RECORDED / "vectors" / "recipes.json").read_text())
SHAPES = {"a": (4, 6), "b": (6, 3)}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("case", PEERS["cases"], ids=case_name)
def test_a_recorded_run(case, order, backend):
    def arrays(flat):
        return {x: np.reshape(flat[x], shape).copy(order) for x, shape in case["shapes"].items()}

    opt = up.Optimizer(case["config"], arrays(case["params0"]))
    for end, expected in case["params"].items():
        for step in case["steps"][opt.iteration : int(end)]:
            opt.step(arrays(step))
        found = opt.evaluation_params() if opt.config.ema else opt.params
        for name, values in arrays(expected).items():
            np.testing.assert_allclose(found[name], values, **case["tolerance"])


def test_the_root_curve_is_that_of_transformers():
    schedule, values = up.Schedule.parse(PEERS["curve"]["schedule"]), PEERS["curve"]["values"]
    assert [*map(schedule.value_at, range(len(values)))] == pytest.approx(values, rel=1e-14)


@pytest.mark.parametrize("mode", ["cautious", "corrected"])
@pytest.mark.parametrize("name", RULES)
def test_a_decay_mode_under_every_rule(name, mode):
    """The rule's own update is that of a twin without the decay, from the same weights."""
    rule = RULES[name]()
    if not rule.has_learning_rate and mode == "corrected":
        with pytest.raises(up.ConfigError, match="needs the peak"):
            up.Optimizer({"updater": rule, "regularization": decay(mode)}, random_arrays(SHAPES))
        return
    if rule.has_learning_rate:
        rule = rule.with_learning_rate(up.Linear(initial_value=0.04, end_value=0.01, steps=3))
    plain = {"updater": rule, "groups": {"match": "*", "learning_rate_scale": 2}}
    twin = up.Optimizer(plain, random_arrays(SHAPES))
    opt = up.Optimizer(plain | {"regularization": decay(mode)}, random_arrays(SHAPES))
    for step, rate in enumerate([0.08, 0.06, 0.04] if rule.has_learning_rate else [1] * 3):
        twin.params.flat = w = opt.params.flat.copy()
        update = w - train(twin, 1, step).params.flat
        share = update * w >= 0 if mode == "cautious" else rate / 0.08
        expected = w - update - 0.3 * rate * share * w
        np.testing.assert_allclose(train(opt, 1, step).params.flat, expected, rtol=0, atol=1e-13)


def decay(mode):
    return up.WeightDecay(coefficient=0.3, mode=mode)


def test_cautious_decay_goes_by_signs_where_their_product_underflows(backend):
    config = {"updater": up.Sgd(learning_rate=1), "regularization": decay("cautious")}
    opt = up.Optimizer(config, {"w": np.full(3, 1e-25, "f4")})
    opt.step({"w": np.array([-1e-25, 0, 1e-26], "f4")})
    np.testing.assert_allclose(opt.params["w"], [2e-25, 0.7e-25, 0.6e-25], rtol=1e-6)


def test_corrected_decay_keeps_the_configs_peak_when_the_rate_is_set():
    config = {"updater": up.Sgd(learning_rate=0.2), "regularization": decay("corrected")}
    opt = up.Optimizer(config, {"w": np.ones(1)})
    opt.set_learning_rate(0.1)
    opt.step({"w": np.zeros(1)})
    assert opt.params["w"][0] == pytest.approx(1 - 0.3 * 0.1**2 / 0.2)


@pytest.mark.parametrize("name", RULES)
def test_constraints_hold_under_every_rule(name):
    group = {"match": "*", "constraints": [up.NonNegative(), up.MaxNorm(max_norm=0.9, axes=0)]}
    config = {"updater": RULES[name](), "groups": group}
    if name == "ScheduleFreeAdamW":
        with pytest.raises(up.ConfigError, match="evaluated at other weights"):
            up.Optimizer(config, random_arrays(SHAPES))
        return
    opt, twin = (up.Optimizer(x, random_arrays(SHAPES)) for x in (config, RULES[name]()))
    for step in range(3):
        twin.params.flat = opt.params.flat
        train(opt, 1, step), train(twin, 1, step)
        for key, free in twin.params.items():
            norm = np.linalg.norm(free := free.clip(0), axis=0)
            expected = free * norm.clip(max=0.9) / (norm + 1e-6)
            np.testing.assert_allclose(opt.params[key], expected, rtol=0, atol=1e-13)


def constrained(constraint, params):
    config = {"updater": up.Sgd(), "groups": {"match": "*", "constraints": constraint}}
    return up.Optimizer(config, params)


def test_a_norm_is_by_output_unless_its_axes_are_given(backend):
    params = random_arrays({"a.weight": (3, 4), "b.kernel": (3, 4), "b.bias": (4,)})
    opt = train(constrained(up.UnitNorm(), params), 1)
    for name, axis in zip(params, (1, 0, 0), strict=True):
        np.testing.assert_allclose(np.linalg.norm(opt.params[name], axis=axis), 1)
    with pytest.raises(up.LayoutError, match=r"'b.bias'.*1 axes.*UnitNorm"):
        constrained(up.UnitNorm(axes=1), params)


def test_sparse_rows_are_constrained_alone_or_refused(backend):
    rows = {"w": up.SparseRows([0, 1], np.zeros((2, 2)))}
    opt = constrained(up.UnitNorm(axes=1), {"w": (w := np.array([[3.0, 4], [0, 0], [6, 8]]))})
    opt.step(rows)
    np.testing.assert_allclose(opt.params["w"], [[0.6, 0.8], [0, 0], [6, 8]])
    with pytest.raises(up.GradientError, match="constraint needs the whole tensor"):
        constrained(up.UnitNorm(axes=0), {"w": w}).step(rows)


def guarded(window=8, deviations=3, **more):
    guard = {"window": window, "deviations": deviations}
    return up.Optimizer({"updater": up.Adam(), "skip_spikes": guard, **more}, {"w": np.ones(1)})


def feed(opt, *norms):
    return [opt.step({"w": np.array([x], float)}) for x in norms]


@pytest.mark.parametrize("run", PEERS["guards"], ids=lambda x: x["window"])
def test_the_guard_skips_what_olmo_cores_does_also_across_resumes(run, backend):
    opt, reports = guarded(run["window"], run["deviations"]), []
    for start in range(0, len(run["norms"]), 50):
        reports += feed(opt, *run["norms"][start : start + 50])
        opt = up.load(saved(opt))
    assert [at for at, x in enumerate(reports) if x.skipped] == run["skipped"]
    assert {x.reason for x in reports} == {None, "spike"}
    assert (opt.skipped_steps, opt.iteration) == (len(run["skipped"]), 500 - len(run["skipped"]))
    taken = [x for x, report in zip(run["norms"], reports, strict=True) if report.updated]
    feed(plain := up.Optimizer(up.Adam(), {"w": np.ones(1)}), *taken)
    assert opt.params["w"] == plain.params["w"]


def saved(opt):
    opt.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("mode", ["raise", "skip", "ignore"])
def test_a_nan_stays_out_of_the_window(mode, backend):
    feed(opt := guarded(on_nonfinite=mode), 1, 1.1, 0.9, 1)
    for bad in (np.nan, np.inf):
        if mode == "raise":
            before = fingerprint(opt)
            with pytest.raises(up.GradientError):
                feed(opt, bad)
            assert fingerprint(opt) == before
        else:
            assert feed(opt, bad)[0].reason == "nonfinite"
    assert [x.reason for x in feed(opt, 1, 50)] == [None, "spike"]


def test_with_accumulation_the_guard_judges_and_drops_the_sum(backend):
    reports = feed(opt := guarded(accumulate=2), 1, 1, 9, -7, 1, 1.2, 1, 0.8, 90, 1, 1, 1)
    assert [x.reason for x in reports[1::2]] == [None] * 4 + ["spike", None]
    assert (reports[-1].grad_norm, opt.iteration) == (1, 5)


def test_the_window_follows_a_rebuild_and_not_a_reset():
    feed(opt := guarded(), 1, 1.1, 0.9, 1)
    smaller = opt.config.override({"skip_spikes.window": 3})
    assert feed(opt.rebuild(opt.params, config=smaller)[0], 50)[0].skipped
    opt.reset({"w": np.ones(1)})
    assert not feed(opt, 50)[0].skipped


def test_a_lone_layer_refuses_the_guard():
    layout = up.Layout(guarded().config, {"fc": {"w": (2,)}})
    with pytest.raises(up.ConfigError, match="skip_spikes"):
        layout.instantiate("fc", np.empty(4), initialize=True)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_resumes_exactly_and_on_any_number_of_threads(feature):
    config = {"updater": up.Adam(learning_rate=0.1), **FEATURES[feature]}
    params = random_arrays({"a.w": (600, 300), "a.v": (5,), "b.w": (7, 3)})
    before = up.get_num_threads()
    try:
        up.set_num_threads(1)
        unbroken = train(up.Optimizer(config, params), 9)
        up.set_num_threads(3)
        resumed = train(up.load(saved(train(up.Optimizer(config, params), 5))), 4, 5)
    finally:
        up.set_num_threads(before)
    assert fingerprint(resumed) == fingerprint(unbroken)


def test_torchs_state_dict_carries_the_window_and_conversions_name_what_they_lose():
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    weight, group = (
        torch.ones(1, requires_grad=True),
        {"match": "*", "constraints": up.NonNegative()},
    )
    first, second = (ut.AdamW([weight], skip_spikes={"window": 8}, groups=group) for _ in range(2))
    for norm in (1, 1.1, 0.9, 1):
        weight.grad = torch.tensor([float(norm)])
        first.step()
    second.load_state_dict(first.state_dict())
    weight.grad *= 50
    second.step()
    assert second.report.reason == "spike"
    with pytest.raises(up.ConfigError, match="(?s)(?=.*skip_spikes)(?=.*constraints)"):
        ut.to_torch(second)
