"""Sums in a rule, against the same `update` called on plain numpy arrays."""

import numpy as np
import pytest
from helpers import fingerprint, random_arrays, train

import updaters as up
from updaters.config.updater import Clock, RuleState


class Busy(up.UpdaterConfig):
    """It takes sums of every kind, one from another, and keeps a slot for each row."""

    def slots(self):
        return {"m": 0.0, "rows": 1.0}

    def slot_shapes(self, shape):
        return {"m": shape, "rows": shape[:1]}

    def scalars(self):
        return {"size": 0.0}

    def update(self, w, g, state, clock):
        rest = tuple(range(1, g.ndim))
        state.m = 0.5 * state.m + g - np.mean(g, axis=0)
        state.rows = state.rows + (g * g).sum(rest)
        state.size = state.size + np.linalg.norm(state.rows) / g.size
        scaled = state.m / np.sqrt(state.rows)[(slice(None), *[None] * len(rest))]
        spread = np.linalg.norm(scaled - scaled.mean(), 1, axis=-1, keepdims=True)
        return scaled / (1 + spread) + w * np.sum(w) / (state.size + g.size)


SHAPES = [(1,), (37,), (1, 5), (5, 1), (7, 35), (3, 1, 4), (4, 3, 2, 19), (700, 301), (3, 50_000)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_users_rule_computes_what_numpy_does(shape, backend):
    rng, rule = np.random.default_rng(0), Busy()
    start = rng.normal(size=shape)
    orders = {
        "c": range(len(shape)),
        "f": range(len(shape))[::-1],
        "mixed": np.roll(range(len(shape)), -1),
    }
    params = {
        name: start.transpose(x).copy().transpose(np.argsort(x)) for name, x in orders.items()
    }
    opt, state = (
        up.Optimizer(rule, params),
        RuleState({"m": 0, "rows": np.ones(shape[0]), "size": 0}),
    )
    for gradient in rng.normal(size=(3, *shape)):
        opt.step(dict.fromkeys(params, gradient))
        start = start - rule.update(start, gradient, state, Clock(1, 0))
    for name in params:
        np.testing.assert_allclose(opt.params[name], start, rtol=0, atol=1e-13)
        np.testing.assert_allclose(opt.state[name]["rows"], state.rows, rtol=1e-13)
        assert opt.updater(name).scalars["size"] == pytest.approx(state.size, rel=1e-13)


@pytest.mark.parametrize(
    "config", [Busy(), up.Adafactor(), {"updater": up.Prodigy(), "clip": up.AdaptiveClip(axis=-1)}]
)
def test_threads_change_no_bit_of_a_sum_along_axes(config):
    values, results = random_arrays({"a": (900, 700), "b": (4, 300, 200)}, dtype="f4"), []
    for threads in (1, 2, 5):
        up.set_num_threads(threads)
        results.append(fingerprint(train(up.Optimizer(config, values), 2)))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda g, state: g / np.sum(g, axis=1), "keepdims=True"),
        (lambda g, state: np.sum(g, axis=2), "2 axes cannot be summed along axis=2"),
        (lambda g, state: np.linalg.norm(g, 2), "ord=2"),
        (lambda g, state: g[0], "can only add axes"),
        (lambda g, state: np.max(g), "numpy.max cannot be compiled"),
        (lambda g, state: setattr(state, "rows", g) or g, r"\(3, 3\) does not fit state.rows"),
    ],
)
def test_what_cannot_be_traced_is_named_and_changes_nothing(update, message, backend):
    class Odd(Busy):
        def update(self, w, g, state, clock):
            return update(g, state)

    opt = up.Optimizer(Odd(), {"w": np.ones((3, 3))})
    with pytest.raises(up.ConfigError, match=f"Odd.update: .*{message}"):
        opt.step()
    assert opt.iteration == 0 and (opt.params.flat == 1).all()


def test_a_shared_sum_spans_groups_and_leaves_out_other_rules_and_missing_gradients(backend):
    class Shared(up.UpdaterConfig):
        learning_rate: up.LearningRate = 1.0

        def scalars(self):
            return {"seen": 0.0}

        def update(self, w, g, state, clock):
            state.seen = state.seen + up.sum_over_parameters(np.linalg.norm(g) ** 2)
            return self.learning_rate * g / state.seen

    groups = [{"match": "b", "learning_rate_scale": 2}, {"match": "other", "updater": up.NoOp()}]
    zeros = {"late": np.zeros(1), "a": np.zeros(2), "b": np.zeros((2, 2)), "other": np.zeros(1)}
    opt = up.Optimizer({"updater": Shared(), "groups": groups}, zeros)
    opt.step({"a": [3.0, 4.0], "b": np.full((2, 2), 2.5), "other": [9.0]})
    opt.step({"late": [5.0]})
    opt, _ = opt.rebuild({"new": np.zeros(1), **opt.params})
    opt.step({"new": [5.0], "a": [0.0, 0.0]})
    expected = [-5 / 100, -5 / 75, -3 / 50, -4 / 50, *[-5 / 50] * 4, -9]
    np.testing.assert_allclose(opt.params.flat, expected, rtol=1e-15)


@pytest.mark.parametrize("order", "CF")
def test_sums_within_rows_take_sparse_gradients_and_others_refuse_them(order, backend):
    table = random_arrays({"w": (3000, 70)})["w"].copy(order)
    config = {"updater": up.RowWiseAdagrad(), "clip": up.AdaptiveClip(threshold=0.5)}
    sparse, dense = (up.Optimizer(config, {"w": table}) for _ in range(2))
    rng = np.random.default_rng(0)
    for count in (2500, 0, 3):
        rows, values, whole = (
            rng.integers(3000, size=count),
            rng.normal(size=(count, 70)),
            0 * table,
        )
        np.add.at(whole, rows, values)
        sparse.step({"w": up.SparseRows(rows, values)})
        dense.step({"w": whole})
    np.testing.assert_allclose(sparse.params.flat, dense.params.flat, rtol=0, atol=1e-15)
    for config in (up.StableAdamW(), {"updater": up.Sgd(), "clip": up.AdaptiveClip(axis=1)}):
        with pytest.raises(up.GradientError, match="needs the whole tensor"):
            up.Optimizer(config, {"w": table}).step({"w": up.SparseRows(rows, values)})


def test_a_subclass_of_a_tensor_rule_still_gets_arrays():
    for rule in (up.Lamb, up.Adafactor, up.Muon, up.SOAP):

        class Mine(rule):
            def update(self, w, g, state, clock):
                assert type(g) is np.ndarray and type(clock.t) is int
                return super().update(w, g, state, clock)

        values = random_arrays({"w": (4, 4)})
        mine, theirs = (train(up.Optimizer(x(), values), 3) for x in (Mine, rule))
        np.testing.assert_allclose(mine.params.flat, theirs.params.flat, rtol=1e-13)
        assert issubclass(rule, up.TensorRule)


def test_soap_keeps_its_basis_when_a_decomposition_fails():
    values = random_arrays({"a": (3, 3), "b": (3, 3)}, dtype="f4")
    opt = train(up.Optimizer(up.SOAP(precondition_every=2), values), 2)
    before = {name: opt.state[name]["basis0"].copy() for name in values}
    opt.state["a"]["factor0"][0, 0] = np.inf
    with pytest.warns(up.UpdatersWarning, match="keeps its old basis"):
        train(opt, 1, start=2)
    assert [(opt.state[name]["basis0"] == before[name]).all() for name in values] == [True, False]
    assert np.isfinite(opt.params.flat).all()


def test_a_users_rule_keeps_a_name_that_we_added_later():
    class Prodigy(up.Sgd):
        pass

    with pytest.warns(up.UpdatersWarning, match="configs get yours"):
        up.register(Prodigy)
    assert type(up.UpdaterConfig.parse({"type": "Prodigy"})) is Prodigy


def test_rows_with_a_clock_of_their_own_read_the_shared_sums_once():
    """New rows step as a new parameter of their values does."""
    rng = np.random.default_rng(0)
    old = up.Optimizer(up.Prodigy(), {"w": rng.normal(size=(4, 3))})
    for _ in range(3):
        old.step({"w": rng.normal(size=(4, 3))})
    w, more = old.params["w"], np.ones((2, 3))
    joined, _ = old.rebuild({"w": np.vstack([w, more])}, rows={"w": [0, 1, 2, 3, -1, -1]})
    apart, _ = old.rebuild({"w": w, "more": more})
    for g in rng.normal(size=(3, 6, 3)):
        joined.step({"w": g})
        apart.step({"w": g[:4], "more": g[4:]})
    np.testing.assert_allclose(joined.params["w"], np.vstack([*apart.params.values()]), rtol=1e-12)


def test_a_shared_sum_refuses_sparse_rows_even_of_a_single_row():
    params = {"table": np.ones((1, 4)), "w": np.ones(5)}
    gradients = {"table": up.SparseRows([0], np.ones((1, 4))), "w": np.ones(5)}
    assert up.Optimizer(up.RowWiseAdagrad(), params).step(gradients).updated
    with pytest.raises(up.GradientError, match="needs the whole tensor"):
        up.Optimizer(up.Prodigy(), params).step(gradients)
