"""What surrounds the rule in one step, against plain numpy."""

import math
import signal
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import fingerprint, python, random_arrays, train

import updaters as up

pytestmark = pytest.mark.usefixtures("backend")
SHAPES = {"a.w": (5, 7), "a.b": (5,), "c.w": (3, 2)}


def norm(*arrays):
    return math.sqrt(sum((array**2).sum() for array in arrays))


def layer_norm(g, name):
    return norm(*(x for other, x in g.items() if other[0] == name[0]))


CLIPS = [
    (up.GlobalNorm(max_norm=0.5), lambda g, n: g[n] * min(1, 0.5 / norm(*g.values()))),
    (up.GlobalNorm(max_norm=50), lambda g, n: g[n]),
    (up.ClipL2PerLayer(threshold=0.9), lambda g, n: g[n] * min(1, 0.9 / layer_norm(g, n))),
    (up.ClipL2PerParamType(threshold=0.9), lambda g, n: g[n] * min(1, 0.9 / norm(g[n]))),
    (up.RenormalizeL2PerLayer(), lambda g, n: g[n] / layer_norm(g, n)),
    (up.RenormalizeL2PerParamType(), lambda g, n: g[n] / norm(g[n])),
    (up.ClipElementWiseAbsoluteValue(threshold=0.1), lambda g, n: g[n].clip(-0.1, 0.1)),
]


class WholeSgd(up.TensorRule):
    learning_rate: up.LearningRate

    def update(self, w, g, state, clock):
        return self.learning_rate * g


@pytest.mark.parametrize("rule", [up.Sgd, WholeSgd])
@pytest.mark.parametrize(("clip", "clipped"), CLIPS, ids=[clip.type for clip, _ in CLIPS])
def test_a_step_divides_clips_regularizes_and_subtracts(rule, clip, clipped):
    falling = up.Exponential(initial_value=0.8, gamma=0.5)
    penalties = [
        up.WeightDecay(coefficient=0.3),
        up.L1(coefficient=falling),
        up.L2(coefficient=0.2),
    ]
    w, sums = random_arrays(SHAPES), random_arrays(SHAPES, 1)
    opt = up.Optimizer(
        {"updater": rule(learning_rate=0.1), "clip": clip, "regularization": penalties}, w
    )
    opt.iteration = 3
    report = opt.step(sums, batch_size=2, grad_scale=2)
    g = {name: x / 4 for name, x in sums.items()}
    assert report == (pytest.approx(norm(*g.values()), rel=1e-14), False, 4, True)
    for name in SHAPES:
        update = 0.1 * (clipped(g, name) + 0.1 * np.sign(w[name]) + 0.2 * w[name]) + 0.03 * w[name]
        np.testing.assert_allclose(opt.params[name], w[name] - update, rtol=1e-13)


def test_groups_have_their_own_clipping_and_division():
    groups = [
        {"match": "own", "clip": up.GlobalNorm(max_norm=1)},
        {"match": "free", "clip": False, "divide_by_batch": False},
        {"match": "frozen", "frozen": True},
    ]
    gradients = {"a": 6.0, "b": 8.0, "own": 20.0, "free": 7.0, "frozen": math.nan}
    config = {"updater": up.NoOp(), "clip": up.GlobalNorm(max_norm=1), "groups": groups}
    opt = up.Optimizer(config, dict.fromkeys(gradients, 0.0))
    opt.step(gradients, batch_size=2)
    np.testing.assert_allclose(opt.params.flat, [-0.6, -0.8, -1, -7, 0])


def test_sparse_rows_are_summed_before_they_count_in_clipping():
    opt = up.Optimizer(
        {"updater": up.NoOp(), "clip": up.GlobalNorm(max_norm=1)},
        {"t": np.zeros(3), "d": 0.0, "n": 0.0},
    )
    assert opt.step({"t": up.SparseRows([2, 2], [1.0, 2.0]), "d": 4.0, "n": None}).grad_norm == 5
    np.testing.assert_allclose(opt.params.flat, [0, 0, -0.6, -0.8, 0])


def test_float32_norms_neither_overflow_nor_vanish():
    for size in (1e30, 1e-30):
        opt = up.Optimizer(
            {"updater": up.NoOp(), "clip": up.RenormalizeL2PerLayer()}, {"w": np.zeros(100, "f4")}
        )
        assert opt.step({"w": np.full(100, size, "f4")}).grad_norm == pytest.approx(
            10 * size, rel=1e-7, abs=0
        )
        np.testing.assert_allclose(opt.params.flat, -0.1, rtol=1e-6)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("bad", "options", "message"),
    [
        ({"c.w": np.ones((2, 3))}, {}, r"'c.w': expected the shape \(3, 2\), got \(2, 3\)"),
        ({"c.w": np.ones((3, 2), "f4")}, {}, "'c.w': expected the dtype float64"),
        ({"c.w": "text"}, {}, "'c.w'"),
        ({"c.ww": None}, {}, "Did you mean 'c.w'"),
        ({"c.w": np.full((3, 2), np.nan)}, {}, "'c.w' holds a NaN"),
        ({"c.w": up.SparseRows([0], [[np.inf, 0]])}, {}, "'c.w' holds a NaN"),
        ({"c.w": up.SparseRows([0, -1], np.ones((2, 2)))}, {}, "from 0 to 2, got -1"),
        ({"c.w": up.SparseRows([3], np.ones((1, 2)))}, {}, "from 0 to 2, got 3"),
        ({"c.w": up.SparseRows([0.5], np.ones((1, 2)))}, {}, "integer"),
        ({"c.w": up.SparseRows([0], np.ones((2, 2)))}, {}, "shape"),
        ({"a.w": up.SparseRows([0], np.ones((1, 7)))}, {}, "Lamb needs the whole tensor"),
        ({}, {"batch_size": 0}, "batch_size"),
        ({}, {"grad_scale": math.inf}, "grad_scale"),
    ],
)
def test_a_refused_step_changes_nothing(bad, options, message, accumulate):
    config = {
        "updater": up.Adam(),
        "groups": [{"match": "a.w", "updater": up.Lamb()}],
        "accumulate": accumulate,
    }
    opt, twin = (train(up.Optimizer(config, random_arrays(SHAPES)), 3) for _ in range(2))
    with pytest.raises(up.GradientError, match=message):
        opt.step(random_arrays(SHAPES) | bad, **options)
    assert fingerprint(train(opt, 3)) == fingerprint(train(twin, 3))


def test_a_schedule_that_breaks_down_refuses_the_step_but_not_a_save(path):
    opt = up.Optimizer(up.Sgd(learning_rate=up.Exponential(initial_value=1, gamma=10)), {"w": 1.0})
    opt.iteration = 400
    with pytest.raises(up.ConfigError, match="iteration 400"):
        opt.step({"w": 1.0})
    opt.save(path)
    assert up.load(path).params["w"] == 1


def test_a_skipped_step_advances_only_the_count_of_skips():
    opt = train(
        up.Optimizer({"updater": up.Adam(), "on_nonfinite": "skip"}, random_arrays(SHAPES)), 1
    )
    before = fingerprint(opt)
    opt.grads["a.b"][2] = np.inf
    assert opt.step(zero_grads=True)[1:] == (True, 1, False)
    assert fingerprint(opt) == before | {"counters": (1, 0, 1)}
    assert not opt.grads.flat.any()


def test_ignoring_lets_a_nan_through_to_its_own_element():
    opt = up.Optimizer({"updater": up.AMSGrad(), "on_nonfinite": "ignore"}, {"w": np.ones(2)})
    assert opt.step({"w": [math.nan, 1.0]}).grad_norm is None
    assert np.isnan(opt.params.flat).tolist() == [True, False]


def test_zero_grads_clears_every_gradient_after_its_use():
    groups = [{"match": "a.w", "updater": up.Muon()}, {"match": "c.w", "frozen": True}]
    opt, twin = (
        up.Optimizer({"updater": up.Adam(), "groups": groups}, random_arrays(SHAPES))
        for _ in range(2)
    )
    opt.grads.flat = 1
    given = {name: np.ones(shape) for name, shape in SHAPES.items()}
    opt.step(zero_grads=True)
    twin.step(given, zero_grads=True)
    assert not opt.grads.flat.any() and not any(x.any() for x in given.values())
    assert fingerprint(opt) == fingerprint(twin) and opt.state["a.w"]["m"].all()


def test_rates_that_are_set_are_run_state(path):
    config = up.TrainingConfig(
        updater=up.Sgd(learning_rate=1), groups=[{"match": "c.*", "learning_rate_scale": 0.5}]
    )
    opt = up.Optimizer(config, {name: np.zeros(shape) for name, shape in SHAPES.items()})
    opt.set_learning_rate(4)
    opt.set_learning_rate(up.Map(values={0: 9, 1: 3}, schedule_type="epoch"), match="*.b")
    opt.end_epoch()
    opt.save(path)
    resumed = up.Optimizer(config, opt.params)
    resumed.restore(path)
    resumed.grads.flat = -1
    resumed.step()
    assert [resumed.params[name].max() for name in SHAPES] == [4, 3, 2]
    assert resumed.config == config
    resumed.set_learning_rate(None, match="*.b")
    assert resumed.learning_rate("a.b") == 4
    resumed.set_learning_rate(None)
    assert resumed.learning_rate("a.b") == 1


@pytest.mark.parametrize(
    ("rate", "match", "message"),
    [(-1, None, "at least 0"), (1, "x*", "no parameter"), (1, "a.*", "rule has none")],
)
def test_a_bad_rate_is_refused(rate, match, message):
    config = {"updater": up.Sgd(), "groups": [{"match": "a.*", "updater": up.AdaDelta()}]}
    with pytest.raises(up.ConfigError, match=message):
        up.Optimizer(config, random_arrays(SHAPES)).set_learning_rate(rate, match)


def test_a_plateau_cut_made_in_warmup_holds_and_is_saved(path):
    warmup = up.Linear(initial_value=0, end_value=8, steps=8)
    plateau = {"window_size": 1, "patience": 2, "cooldown": 0, "decay_factor": 0.5, "min_lr": 1.5}
    opt = up.Optimizer({"updater": up.Sgd(learning_rate=warmup), "plateau": plateau}, {"w": 0.0})
    opt.observe({"loss": 1, "other": 2})
    opt.observe({"loss": math.nan})
    opt.save(path)
    opt = up.load(path)
    opt.observe(1)
    rates = []
    for opt.iteration in (1, 2, 4, 8):
        rates.append(opt.learning_rate("w"))
    assert rates == [1, 1.5, 2, 4]
    with pytest.raises(up.ConfigError, match="monitors 'loss'"):
        opt.observe({"accuracy": 1})


def test_accumulating_equals_one_step_on_the_joined_batches_and_resumes(path):
    rule = up.Adam(learning_rate=up.Exponential(initial_value=0.1, gamma=0.5))
    config = up.TrainingConfig(updater=rule, clip=up.GlobalNorm(max_norm=0.3))
    values = random_arrays(SHAPES)
    whole, opt = up.Optimizer(config, values), up.Optimizer(config.replace(accumulate=3), values)
    for step in range(2):
        parts = [random_arrays(SHAPES, 10 * step + call) for call in range(3)]
        for call, (part, batch_size) in enumerate(zip(parts, (4, 4, 2), strict=True)):
            rows = up.SparseRows([call // 2], part["c.w"][:1])
            report = opt.step({"a.w": part["a.w"], "c.w": rows}, batch_size=batch_size)
            assert (report.updated, report.iteration) == (call == 2, step + (call == 2))
            opt.save(path)
            opt = up.load(path)
        rows = up.SparseRows([0, 0, 1], [part["c.w"][0] for part in parts])
        whole.step({"a.w": sum(part["a.w"] for part in parts), "c.w": rows}, batch_size=10)
    opt = opt.rebuild(opt.params, config=config)[0]  # without the accumulator
    assert fingerprint(opt) == fingerprint(whole)


def test_restoring_drops_gradients_accumulated_since(path):
    opt = up.Optimizer({"updater": up.NoOp(), "accumulate": 2}, {"w": 0.0})
    opt.save(path)
    opt.step({"w": 100.0})
    opt.restore(path)
    opt.step({"w": 1.0})
    opt.step({"w": 3.0})
    assert opt.params["w"] == -2


@pytest.mark.parametrize("rule", [up.Adam(), up.Lamb()])
@pytest.mark.parametrize("warmup", [False, True])
def test_the_moving_average_is_swapped_in_and_out(rule, warmup, path):
    opt = up.Optimizer(
        {"updater": rule, "ema": {"decay": 0.3, "warmup": warmup}}, random_arrays(SHAPES)
    )
    average = opt.params.flat.copy()
    for t in range(1, 6):
        train(opt, 1, start=t)
        decay = min(0.3, (1 + t) / (10 + t)) if warmup else 0.3
        average = decay * average + (1 - decay) * opt.params.flat
    opt.save(path)
    opt, before = up.load(path), fingerprint(opt)
    with pytest.raises(up.UpdatersError, match="swapped in"), opt.evaluating():
        np.testing.assert_allclose(opt.params.flat, average, rtol=1e-13)
        opt.step()
    assert fingerprint(opt) == before


def test_catching_up_gives_what_dense_steps_would_have():
    rule = up.AdagradDA(learning_rate=0.5, l1=0.2, l2=0.1)
    sparse, dense = (up.Optimizer(rule, {"w": np.ones(4)}) for _ in range(2))
    for row, value in [(0, 3.0), (1, 0.5), (2, -2.0), (2, -1.0)]:
        sparse.step({"w": up.SparseRows([row], [value])})
        dense.step({"w": np.eye(4)[row] * value})
    assert sparse.params["w"][3] == 1
    sparse.catch_up()
    np.testing.assert_array_equal(sparse.params.flat, dense.params.flat)
    assert (sparse.params.flat == 0).tolist() == [False, True, False, True]


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_dense_step_allocates_nothing_that_grows_with_the_model():
    opt = up.Optimizer(
        {"updater": up.AdamW(), "clip": up.GlobalNorm(max_norm=1)},
        {f"p{i}": np.ones(2000) for i in range(1000)},
    )
    opt.step()
    tracemalloc.start()
    opt.step(zero_grads=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_sparse_step_never_touches_the_dense_gradients():
    resource = "int(open('/proc/self/statm').read().split()[1]) * 4096"
    script = f"""
import numpy as np, updaters as up
rows = up.SparseRows(np.arange(0, 400_000, 400), np.ones((1000, 64), "f4"))
up.Optimizer(up.Adam(), {{"t": np.ones((2, 2), "f4")}}).step()
before = {resource}
opt = up.Optimizer(up.Adam(), {{"t": np.broadcast_to(np.float32(1), (400_000, 64))}})
opt.step({{"t": rows}}, zero_grads=True)
print(({resource} - before) / opt.params.flat.nbytes)
"""
    assert float(python("-c", script).stdout) < 3.2  # the weights, m and v


@pytest.mark.parametrize("accumulate", [1, 2])
def test_ctrl_c_waits_for_the_end_of_a_step(accumulate, path):
    @up.register
    class Interrupted(up.TensorRule):
        def update(self, w, g, state, clock):
            signal.raise_signal(signal.SIGINT)
            return g

    opt = up.Optimizer({"updater": Interrupted(), "accumulate": accumulate}, {"a": 0.0, "b": 0.0})
    with pytest.raises(KeyboardInterrupt):
        for _ in range(9):
            opt.step({"a": 1.0, "b": 1.0})
    opt.save(path)
    assert up.load(path).params.flat.tolist() == [-1, -1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_broken_schedule_refuses_a_gradient_before_it_is_accumulated():
    penalty = up.L2(coefficient=up.Exponential(initial_value=1, gamma=2))
    opt = up.Optimizer(
        {"updater": up.NoOp(), "regularization": penalty, "accumulate": 2}, {"w": 0.0}
    )
    opt.step({"w": 1.0})
    opt.iteration = 2000
    with pytest.raises(up.ConfigError):
        opt.step({"w": 100.0})
    opt.iteration = 0
    opt.step({"w": 3.0})
    assert opt.params["w"] == -2


def test_a_sum_that_overflows_is_dropped():
    opt = up.Optimizer({"updater": up.NoOp(), "accumulate": 2}, {"w": np.float32(0)})
    opt.step({"w": 3e38})
    with pytest.raises(up.GradientError, match="overflowed"):
        opt.step({"w": 3e38})
    opt.step({"w": 1.0})
    opt.step({"w": 3.0})
    assert opt.params["w"] == -2


def test_a_gradient_that_is_another_parameter_is_read_before_that_moves():
    opt = up.Optimizer(up.Sgd(learning_rate=0.5), {"a": 1.0, "b": 2.0})
    opt.step({"a": opt.params["b"], "b": opt.params["a"]})
    a, b = np.array([1.0]), np.array([2.0])
    up.apply_sgd([b, a], [a, b], 0.5)
    assert opt.params.flat.tolist() == [*a, *b] == [0, 1.5]


def test_renormalizing_a_subnormal_gradient_stays_finite():
    opt = up.Optimizer(
        {"updater": up.NoOp(), "clip": up.RenormalizeL2PerLayer()}, {"w": np.zeros(2, "f4")}
    )
    opt.step({"w": [1e-39, 0]})
    assert -1 <= opt.params["w"][0] < 0 == opt.params["w"][1]


def refused(opt, path):
    with pytest.raises(up.GradientError):
        opt.step({"w": np.ones(2)})
    return opt


def mapped(opt, path):
    opt.save(path)
    return up.load(path, mmap=True)


def in_own_buffers(opt, path):
    buffers = {"params": opt.params.flat.copy(), "state": np.empty(6)}
    return up.Optimizer.from_buffers(opt.layout, **buffers, initialize=True)


FIRST_CALLS = {
    "none": lambda opt, path: opt,
    "refused": refused,
    "skipped": lambda opt, path: opt.step({"w": np.full(3, np.nan)}) and opt,
    "accumulating": lambda opt, path: opt.step({"w": np.ones(3)}) and opt,
    "without a gradient": lambda opt, path: opt.step({}) and opt.step({}) and opt,
    "evaluating": lambda opt, path: opt.evaluation_params() and opt,
    "mapped": mapped,
    "own buffers": in_own_buffers,
}


def test_new_layers_and_rows_start_at_the_weights_that_they_have_when_first_stepped():
    old = train(up.Optimizer(up.ScheduleFreeAdamW(), {"t": np.ones((1, 2))}), 3)
    results = []
    for given in (0.0, 5.0):
        table = np.vstack([old.params["t"], [given] * 2])
        opt, _ = old.rebuild({"t": table, "new": np.full(2, given)}, rows={"t": [0, -1]})
        opt.params["new"] = opt.params["t"][1] = 5
        results.append(fingerprint(train(opt, 2)))
    assert results[0] == results[1]


@pytest.mark.parametrize("first_call", FIRST_CALLS.values(), ids=FIRST_CALLS)
@pytest.mark.parametrize(
    "config", [{"updater": up.ScheduleFreeAdamW()}, {"updater": up.Adam(), "ema": {}}]
)
def test_weights_loaded_before_the_first_update_are_the_initial_ones(config, first_call, path):
    config = config | {"on_nonfinite": "skip", "accumulate": 2}
    late, early = (
        first_call(up.Optimizer(config, {"w": np.full(3, start)}), path.with_stem(str(start)))
        for start in (0.0, 5.0)
    )
    late.params["w"] = 5
    assert (
        train(late, 2).evaluation_params().flat.tobytes()
        == train(early, 2).evaluation_params().flat.tobytes()
    )


def test_the_latest_matching_rate_wins_and_assigning_one_is_refused():
    opt = up.Optimizer(up.Sgd(), dict.fromkeys("abc", 0.0))
    expected = dict.fromkeys("abc", 1e-3)
    for rate, match in enumerate(["ab", "bc", "ab", "ab", "c", "bc"]):
        opt.set_learning_rate(rate, match=list(match))
        expected |= dict.fromkeys(match, rate)
        opt.params.flat = 0
        opt.step(dict.fromkeys("abc", -1.0))
        assert opt.params.flat.tolist() == list(expected.values())
    with pytest.raises(up.ConfigError, match="set_learning_rate"):
        opt.learning_rate = 0.1


def test_one_loop_serves_configs_with_and_without_a_plateau():
    opt = up.Optimizer(up.Sgd(learning_rate=0.5), {"w": 0.0})
    opt.observe({"loss": 1.0})
    assert opt.learning_rate("w") == 0.5


@pytest.mark.parametrize(("gradient", "grad_scale"), [(0, 2.0**-130), (1e30, 1e-10)])
def test_a_scale_that_would_overflow_float32_is_refused(gradient, grad_scale):
    opt = up.Optimizer(up.Sgd(), {"w": np.zeros(2, "f4")})
    with pytest.raises(up.GradientError, match="grad_scale"):
        opt.step({"w": [gradient, 0]}, grad_scale=grad_scale)
    assert not opt.params.flat.any()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradient_norms_are_the_parts_of_the_reported_norm(accumulate):
    groups = [{"match": "c", "frozen": True}, {"match": "b", "divide_by_batch": False}]
    config = {
        "updater": up.Sgd(),
        "groups": groups,
        "accumulate": accumulate,
        "clip": up.GlobalNorm(max_norm=1),
    }
    opt = up.Optimizer(config, {name: np.zeros((2, 2)) for name in "abcd"})
    assert opt.gradient_norms() == {}
    given = {"a": np.full((2, 2), 3.0), "b": up.SparseRows([1], [[3.0, 4.0]]), "c": np.ones((2, 2))}
    for _ in range(accumulate):
        report = opt.step(given, batch_size=2, grad_scale=5)
        assert report.grad_norm == pytest.approx(np.linalg.norm([*opt.gradient_norms().values()]))
    assert opt.gradient_norms() == pytest.approx({"a": 0.6, "b": 1, "d": 0})


@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradient_norms_name_the_culprit_of_a_skipped_step(accumulate):
    config = {"updater": up.Adam(), "on_nonfinite": "skip", "accumulate": accumulate}
    opt = up.Optimizer(config, {name: np.zeros(1) for name in "ab"})
    assert opt.step({"a": [2.0], "b": [np.inf]}).skipped
    assert opt.gradient_norms() == {"a": 2, "b": np.inf}


def test_there_are_no_gradient_norms_where_none_was_taken():
    opt = up.Optimizer({"updater": up.Adam(), "on_nonfinite": "ignore"}, {"w": np.zeros(1)})
    assert opt.step({"w": [1.0]}).grad_norm is None and opt.gradient_norms() == {}


def test_a_schedule_that_leaves_its_fields_range_stops_the_step_before_it_changes_anything():
    beta2 = up.Map(values={0: 0.9, 2: 1.0})
    opt = train(up.Optimizer(up.Adam(beta2=beta2), {"w": np.ones(3)}), 2)
    before = fingerprint(opt)
    with pytest.raises(up.ConfigError, match="gives 1.0 at iteration 2.*below 1"):
        train(opt, 1)
    assert fingerprint(opt) == before
    with pytest.raises(up.ConfigError, match="cannot schedule its beta2"):
        opt.config.updater.to_dl4j()
