"""Restoring by name, and rebuilding for a changed model."""

import numpy as np
import pytest
from helpers import fingerprint, random_arrays, train

import updaters as up

SHAPES = {"a.w": (3, 2), "a.b": (3,), "b.w": (3, 2)}
VALUES = random_arrays(SHAPES)


def trained(config=None, steps=3):
    return train(up.Optimizer(config or up.Adam(), VALUES), steps)


@pytest.mark.parametrize("rule", [up.Adam(), up.Adafactor()])
def test_names_match_whatever_the_order_and_views_stay_valid(rule, path):
    config = {"updater": rule, "ema": {}}
    saved = trained(config)
    saved.save(path)
    opt = up.Optimizer(
        config, {name: np.zeros(SHAPES[name], order="F") for name in reversed(SHAPES)}
    )
    view, state = opt.params["a.w"], opt.state.flat
    train(opt, 1).restore(path)
    assert fingerprint(opt) == fingerprint(saved)
    assert view.tobytes() == saved.params["a.w"].tobytes() and opt.state.flat is state
    np.testing.assert_array_equal(opt.evaluation_params()["b.w"], saved.evaluation_params()["b.w"])


def test_every_mismatch_is_listed_in_one_error(path):
    trained().save(path)
    opt = up.Optimizer(up.Adam(), random_arrays({"a.w": (2, 3), "a.b": 3, "c.w": 1}, dtype="f4"))
    before = fingerprint(opt)
    with pytest.raises(up.CheckpointError) as caught:
        opt.restore(path)
    for fault in (
        "'a.w' has the shape (2, 3)",
        "'c.w' is missing",
        "'b.w' is unexpected",
        "float32",
    ):
        assert fault in str(caught.value)
    assert fingerprint(opt) == before


def test_a_changed_config_is_an_error_until_one_side_wins(path):
    def decaying(steps):
        return up.Adam(learning_rate=up.Linear(initial_value=1, steps=steps))

    saved = trained(decaying(4))
    saved.save(path)
    opt = up.Optimizer({"updater": decaying(12), "ema": {}}, VALUES)
    with pytest.raises(
        up.CheckpointError, match=r"(?s)updater.learning_rate.steps: saved 4, now 12.*ema"
    ):
        opt.restore(path)
    with pytest.warns(up.UpdatersWarning, match="from 0.25 to 0.75"):
        opt.restore(path, config="current")
    assert opt.learning_rate("a.w") == 0.75
    assert opt.state.flat.tobytes() == saved.state.flat.tobytes()
    assert opt.evaluation_params().flat.tobytes() == saved.params.flat.tobytes()
    opt.restore(path, config="saved")
    assert opt.config == saved.config and opt.learning_rate("a.w") == 0.25


def test_state_of_another_meaning_is_never_taken_over(path):
    saved = trained()
    saved.save(path)
    up.Optimizer(up.AdamW(), VALUES).restore(path, config="current")
    for other in (up.AdaMax(), up.Sgd()):
        opt = up.Optimizer(other, VALUES)
        view = opt.params.flat
        with pytest.raises(up.CheckpointError, match="(?s)Adam's state.*rebuild"):
            opt.restore(path, config="current")
        opt.restore(path, config="saved")
        assert fingerprint(train(opt, 2, start=3)) == fingerprint(trained(steps=5))
        assert opt.params.flat is view


def test_a_changed_rate_wins_over_one_that_was_set_in_mid_run(path):
    saved = trained()
    saved.set_learning_rate(0.5)
    saved.save(path)
    config = {"updater": up.Adam(), "groups": [{"match": "a.*", "updater": {"learning_rate": 0.1}}]}
    with pytest.warns(up.UpdatersWarning, match="jumps from 0.5 to 0.1"):
        (restored := up.Optimizer(config, VALUES)).restore(path, config="current")
    for opt in (restored, saved.rebuild(VALUES, config=config)[0]):
        opt.save(path)
        assert [up.load(path).learning_rate(name) for name in SHAPES] == [0.1, 0.1, 0.5]


def test_an_average_or_a_plateaus_cuts_are_lost_only_if_asked(path):
    old = trained({"updater": up.Adam(), "ema": {}, "plateau": {"window_size": 1, "patience": 1}})
    for _ in range(3):
        old.observe(1.0)
    old.save(path)
    with pytest.raises(up.CheckpointError, match="(?s)moving average.*drop=.*plateau has cut"):
        up.Optimizer(up.Adam(), VALUES).restore(path, config="current")
    for drop, message in (
        ((), r"drop=\['ema', 'plateau'\]"), (["ema"], "plateau: its cuts"), (["emma"], "mean 'ema'"),
    ):  # fmt: skip
        with pytest.raises(up.ConfigError, match=message):
            old.rebuild(VALUES, config=up.Adam(), drop=drop)
    new, _ = old.rebuild(VALUES, config=up.Adam(), drop=["ema", "plateau"])
    assert new.learning_rate("a.w") == 1e-3 and (new.state.flat == old.state.flat).all()


def test_rebuild_adds_drops_renames_freezes_and_unfreezes():
    def freezing(pattern):
        rule = up.Adam(learning_rate=up.Exponential(initial_value=1, gamma=0.5))
        return {"updater": rule, "groups": [{"match": pattern, "frozen": True}]}

    values = random_arrays(
        dict.fromkeys(["same.w", "old.w", "old.b", "gone.w", "ice.w", "thaw.w"], 4)
    )
    old = train(up.Optimizer(freezing("thaw.*"), values), 3)
    old.set_learning_rate(7, match="old.b")
    before = fingerprint(old)
    params = {
        name.replace("old", "moved").replace("gone", "added"): x for name, x in old.params.items()
    }
    new, report = old.rebuild(params, rename={"old": "moved"}, config=freezing("ice.*"))
    assert report == up.RebuildReport(
        ("same.w", "moved.w", "moved.b"), ("added.w", "thaw.w"), ("gone.w", "ice.w"), {}
    )
    assert fingerprint(old) == before
    assert [fingerprint(new)[name] for name in report.kept] == [
        before[n] for n in ("same.w", "old.w", "old.b")
    ]

    fresh = up.Optimizer(up.Adam(learning_rate=0.125), {name: params[name] for name in report.new})
    for opt in (new, fresh):
        opt.step(dict.fromkeys(report.new, values["same.w"]))
    assert all(new.params[name].tobytes() == fresh.params[name].tobytes() for name in report.new)


def test_rows_are_cloned_dropped_and_appended_more_than_once():
    old = trained({"updater": up.Adam(), "ema": {}})
    new, report = old.rebuild({**old.params, "a.w": np.ones((4, 2))}, rows={"a.w": [2, 2, -1, 0]})
    assert report.new_rows == {"a.w": 1}
    np.testing.assert_array_equal(
        new.state["a.w"]["m"], old.state["a.w"]["m"][[2, 2, 0, 0]] * [[1], [1], [0], [1]]
    )
    assert new.evaluation_params()["a.w"][2].tolist() == [1, 1]
    new.step({"a.w": np.ones((4, 2))})
    newer, _ = new.rebuild({**new.params, "a.w": np.zeros((2, 2))}, rows={"a.w": [-1, 2]})
    newer.step({"a.w": np.ones((2, 2))})
    np.testing.assert_allclose(
        newer.params["a.w"], -1e-3, rtol=1e-6
    )  # a steady gradient, corrected


def test_factored_state_follows_its_rows():
    old = trained(up.Adafactor())
    new, _ = old.rebuild({**old.params, "a.w": np.ones((2, 2))}, rows={"a.w": [2, -1]})
    assert new.state["a.w"]["row"].ravel().tolist() == [old.state["a.w"]["row"][2, 0], 0]
    np.testing.assert_array_equal(new.state["a.w"]["column"], old.state["a.w"]["column"])


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 2), {}, "Say in rows="),
        ((4, 2), {"rows": {"a.w": [0, 1, 2]}}, "expected 4 integers"),
        ((2, 2), {"rows": {"a.w": [0, 3]}}, "got 3"),
        ((3, 3), {"rows": {"a.w": [0, 1, 2]}}, "only the first axis"),
        ((3, 2), {"rename": {"a.x": "a.w"}}, "old model has no 'a.x'"),
        ((3, 2), {"rename": {"a.w": "z"}}, "new model has no 'z'"),
        ((3, 2), {"rename": {"a.w": "a.w", "b.w": "a.w"}}, "both become"),
    ],
)
def test_a_rebuild_that_would_guess_is_refused(shape, options, message):
    with pytest.raises(up.LayoutError, match=message):
        trained().rebuild({**VALUES, "a.w": np.ones(shape)}, **options)


class Grams(up.TensorRule):
    def slots(self):
        return dict.fromkeys(("left", "right", "halves"), 9.0)

    def slot_shapes(self, shape):
        return {"left": (shape[0],) * 2, "right": (shape[1],) * 2}

    def update(self, w, g, state, clock):
        state.left, state.right = g @ g.T, g.T @ g
        return 0


@pytest.mark.parametrize("index_map", [[2, 0, 1], [2, -1, 0, 1]])
def test_a_slot_follows_the_rows_on_just_the_axes_that_are_rows(index_map):
    g = np.arange(9.0).reshape(3, 3)
    old = up.Optimizer(Grams(), {"w": g})
    old.step({"w": g})
    new, _ = old.rebuild({"w": g[index_map]}, rows={"w": index_map})
    moved = np.where(np.less(index_map, 0)[:, None], np.nan, g[index_map])
    np.testing.assert_array_equal(new.state["w"]["left"], np.nan_to_num(moved @ moved.T, nan=9))
    np.testing.assert_array_equal(new.state["w"]["right"], g.T @ g)


def test_a_slot_that_rows_cannot_explain_is_refused():
    class Flattened(Grams):
        def slot_shapes(self, shape):
            return {"halves": (shape[0] * shape[1] // 2,)}

    with pytest.raises(up.LayoutError, match="'halves' of 'w'.*new name"):
        up.Optimizer(Flattened(), {"w": np.ones((2, 4))}).rebuild(
            {"w": np.ones((3, 4))}, rows={"w": [0, 1, -1]}
        )


@pytest.mark.parametrize("state_dtype", ["float32", "8bit"])
def test_a_rebuild_can_add_a_dtype_whatever_the_state_is_in(state_dtype):
    opt = up.Optimizer({"updater": up.Adam(), "state_dtype": state_dtype}, {"a": np.ones(4, "f4")})
    mixed, _ = opt.rebuild({"a": np.ones(4, "f4"), "b": np.ones(4, "f8")})
    assert [x.dtype for x in mixed.params.values()] == ["f4", "f8"]
