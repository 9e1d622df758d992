"""What every registered rule must do. A new rule is covered as soon as it exists."""

import copy
import pickle

import numpy as np
import pytest
from helpers import fingerprint, random_arrays, schedulable, train

import updaters as up

SHAPE = (7, 5)  # 35 values reach the wide, the narrow and the scalar loop


def test_json_and_copies_give_an_equal_config(rule):
    twins = [
        up.UpdaterConfig.parse(rule.to_json()),
        copy.deepcopy(rule),
        pickle.loads(pickle.dumps(rule)),
    ]
    assert all(twin == rule and hash(twin) == hash(rule) for twin in twins)


def test_a_rule_has_a_rate_or_says_that_it_has_none(rule):
    if rule.has_learning_rate:
        stepped = rule.with_learning_rate({"type": "Exponential", "initial_value": 8, "gamma": 0.5})
        assert stepped.learning_rate_at(iteration=2, epoch=0) == 2
        assert stepped != rule
    else:
        assert np.isnan(rule.learning_rate_at(0, 0))
        with pytest.raises(up.ConfigError, match="no learning rate"):
            rule.with_learning_rate(0.1)


@pytest.mark.parametrize(("dtype", "state_dtype"), [("f8", None), ("f4", None), ("f4", "bfloat16")])
def test_resuming_after_each_step_matches_never_stopping(rule, dtype, state_dtype, path):
    config = {"updater": rule, "state_dtype": state_dtype}
    values = random_arrays({"w": SHAPE}, dtype=dtype)
    unbroken, resumed = train(up.Optimizer(config, values), 7), up.Optimizer(config, values)
    for step in range(7):
        resumed.save(path)
        resumed = train(up.load(path), 1, start=step)
    assert fingerprint(resumed) == fingerprint(unbroken)
    assert np.isfinite(resumed.params.flat).all()
    assert (resumed.params["w"] != values["w"]).any()


def test_nothing_is_written_outside_the_slices(rule):
    state, weights = np.full(rule.state_size(SHAPE) + 40, 7.0), np.full(75, 7.0)
    gradient = np.full(75, 7.0)
    w, g = weights[20:-20].reshape(SHAPE), gradient[20:-20].reshape(SHAPE)
    updater = rule.instantiate(state[20:-20], initialize=True, params=w)
    updater.step(w, g, 0)
    assert (gradient == 7).all()
    updater.apply(g, 1, params=w)
    for array in (state, weights, gradient):
        assert (array[:20] == 7).all() and (array[-20:] == 7).all()


@pytest.mark.parametrize("order", "CF")
def test_apply_step_and_the_optimizer_agree(rule, order):
    start = random_arrays({"w": SHAPE})["w"].copy(order)
    applied, stepped, opt = start.copy(order), start.copy(order), up.Optimizer(rule, {"w": start})
    applier, stepper = (
        rule.instantiate(
            np.empty(rule.state_size(SHAPE)), True, shape=SHAPE, order=order, params=start
        )
        for _ in range(2)
    )
    for iteration, gradient in enumerate(np.random.default_rng(1).normal(size=(7, *SHAPE))):
        opt.step({"w": gradient})
        stepper.step(stepped, gradient, iteration)
        applier.apply(gradient, iteration, params=applied)
        applied -= gradient
    np.testing.assert_array_equal(stepped, opt.params["w"])
    np.testing.assert_allclose(applied, stepped, rtol=1e-13, atol=1e-15)


def test_the_thread_count_changes_no_bit(rule):
    values = random_arrays({"a": (3, 100_001), "b": (37, 3), "c": (5, 20_000)}, dtype="f4")
    config = {"updater": rule, "clip": up.GlobalNorm(max_norm=1), "state_dtype": "bfloat16"}
    results = []
    for threads in (1, 2, 5):
        up.set_num_threads(threads)
        results.append(fingerprint(train(up.Optimizer(config, values), 2)))
    assert results[0] == results[1] == results[2]


def test_float32_stays_close_to_float64(rule):
    values = random_arrays({"w": SHAPE})
    single = train(up.Optimizer(rule, {"w": values["w"].astype("f4")}), 6)
    double = train(up.Optimizer(rule, values), 6)
    np.testing.assert_allclose(single.params.flat, double.params.flat, atol=1e-5)


def test_a_warmup_from_zero_and_zero_gradients_stay_finite(rule):
    if rule.has_learning_rate:
        rule = rule.with_learning_rate(up.WarmupCosine(peak=0.1, warmup_steps=2, total_steps=4))
    opt = up.Optimizer(rule, {"w": np.eye(3, dtype="f4"), "empty": np.zeros((0, 2), "f4")})
    for step in range(6):
        opt.grads["w"] = step % 2 * np.eye(3)
        opt.step()
        assert np.isfinite(opt.params.flat).all() and np.isfinite(opt.state.flat).all()


def test_a_parameter_without_a_gradient_later_steps_as_a_new_one(rule):
    if rule.type == "Prodigy":
        pytest.skip("it goes on from the others' estimate, as test_sums.py shows")
    values = random_arrays({"busy": SHAPE, "idle": SHAPE})
    opt, fresh = up.Optimizer(rule, values), up.Optimizer(rule, {"idle": values["idle"]})
    for _ in range(3):
        opt.step({"busy": values["busy"], "idle": None})
    for each in (opt, fresh) * 2:
        each.step({"idle": values["busy"]})
    assert fingerprint(opt)["idle"] == fingerprint(fresh)["idle"]


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_sparse_rows_step_as_those_rows_alone_would(rule_by_rows, axes):
    table = random_arrays({"w": (6, 3, 7)})["w"].transpose(axes).copy().transpose(np.argsort(axes))
    sparse, dense = (
        up.Optimizer(rule_by_rows, {"w": table}),
        up.Optimizer(rule_by_rows, {"w": table[[1, 4]]}),
    )
    initial = {slot: x.copy() for slot, x in sparse.state["w"].items()}
    for values in np.random.default_rng(1).normal(size=(3, 3, 3, 7)):
        sparse.step({"w": up.SparseRows([4, 1, 4], values)})
        dense.step({"w": np.stack([values[1], values[0] + values[2]])})
    np.testing.assert_array_equal(sparse.params["w"][[1, 4]], dense.params["w"])
    np.testing.assert_array_equal(sparse.params["w"][[0, 2, 3, 5]], table[[0, 2, 3, 5]])
    for slot, values in sparse.state["w"].items():
        np.testing.assert_array_equal(values[[1, 4]], dense.state["w"][slot])
        np.testing.assert_array_equal(values[[0, 2, 3, 5]], initial[slot][[0, 2, 3, 5]])


@pytest.mark.parametrize("order", "CF")
def test_new_rows_step_as_a_fresh_optimizer_and_old_rows_as_before(rule_by_rows, order, path):
    old = train(up.Optimizer(rule_by_rows, random_arrays({"w": (3, 5)})), 8)
    index_map, new_rows, old_rows = np.array([2, -1, 0, 1, -1]), [1, 4], [2, 3, 0]
    table = old.params["w"][index_map].copy(order)
    fresh = up.Optimizer(rule_by_rows, {"w": table[new_rows]})
    old.rebuild({"w": table}, rows={"w": index_map})[0].save(path)
    grown = up.load(path)
    for step, gradient in enumerate(np.random.default_rng(1).normal(size=(4, 5, 5))):
        grown.step({"w": up.SparseRows(range(5), gradient) if step % 2 else gradient})
        fresh.step({"w": gradient[new_rows]})
        old.step({"w": gradient[old_rows]})
    np.testing.assert_array_equal(grown.params["w"][new_rows], fresh.params["w"])
    np.testing.assert_array_equal(grown.params["w"][old_rows], old.params["w"])


def test_float_fields_take_schedules_and_step_as_their_values_do(rule, backend):
    first = schedulable(rule)

    def fields_at(i):
        return {x: y * (1.25 if x == "clip_threshold" else 0.75) ** i for x, y in first.items()}

    schedules = {x: up.Map(values={i: fields_at(i)[x] for i in range(3)}) for x in first}
    expected = random_arrays({"w": SHAPE})["w"]
    opt = up.Optimizer(rule.replace(**schedules), {"w": expected})
    state, scalars = np.empty(rule.replace(**first).state_size(SHAPE)), None
    for i, gradient in enumerate(np.random.default_rng(1).normal(size=(3, *SHAPE))):
        opt.step({"w": gradient})
        plain = rule.replace(**fields_at(i)).instantiate(
            state, not i, params=expected, scalars=scalars
        )
        plain.step(expected, gradient, i)
        scalars = plain.scalars
    np.testing.assert_array_equal(opt.params["w"], expected)
