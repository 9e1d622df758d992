"""One updater per layer on flat buffers, and from there to a checkpoint and back."""

import copy
import pydoc

import numpy as np
import pytest
from helpers import fingerprint, random_arrays, train
from ml_dtypes import bfloat16

import updaters as up

SHAPES = {"fc": {"W": (3, 2), "V": (2, 2)}, "head": [{"W": (4, 3), "b": (1, 4)}], "alone": (2, 2)}


def flats(layout, dtype="f8", state_dtype=None):
    params = np.random.default_rng(0).normal(size=layout.size).astype(dtype)
    return params, np.full(layout.state_size, 7, state_dtype or dtype)


def gradient_at(step, like):
    return np.random.default_rng(step + 1).normal(size=like.size).astype(like.dtype)


def instantiated(layout, state, initialize=True, scalars=None):
    return {
        name: layout.instantiate(
            name,
            state[layout.layer(name).state],
            initialize=initialize,
            scalars=scalars and scalars[name],
        )
        for name in layout.layers
    }


def by_layer(layout, updaters, params, steps):
    for step in steps:
        for name, updater in updaters.items():
            at = layout.layer(name).params
            updater.step(params[at], gradient_at(step, params)[at], step, step // 2)


def at_once(opt, steps):
    for step in steps:
        opt.grads.flat, opt.epoch = gradient_at(step, opt.params.flat), step // 2
        opt.step()
    return opt


def whole(layout, dtype="f8", state_dtype=None):
    params, state = flats(layout, dtype, state_dtype)
    return up.Optimizer.from_buffers(layout, params=params, state=state, initialize=True)


def test_layer_by_layer_and_through_a_checkpoint_equals_the_optimizer_to_the_bit(rule, path):
    if rule.type == "Prodigy":
        with pytest.warns(up.UpdatersWarning, match="sums over other layers"):
            instantiated(layout := up.Layout(rule, SHAPES), np.zeros(layout.state_size))
        return
    layout = up.Layout({"updater": rule, "state_dtype": "bfloat16"}, SHAPES, order={"fc.W": "F"})
    params, state = flats(layout, "f4", bfloat16)
    by_layer(layout, updaters := instantiated(layout, state), params, range(3))
    scalars = {name: updater.scalars for name, updater in updaters.items()}
    up.Optimizer.from_buffers(
        layout, params=params, state=state, initialize=False, iteration=3, scalars=scalars
    ).save(path)
    loaded, expected = up.load(path), at_once(whole(layout, "f4", bfloat16), range(6))
    params, state = loaded.params.flat.copy(), loaded.state.flat.copy()
    scalars = {name: loaded.updater(name).scalars for name in layout.layers}
    by_layer(layout, instantiated(layout, state, False, scalars), params, range(3, 6))
    assert params.tobytes() == expected.params.flat.tobytes()
    assert state.tobytes() == expected.state.flat.tobytes()
    assert fingerprint(at_once(loaded, range(3, 6))) == fingerprint(expected)


GROUPED = up.TrainingConfig(
    updater=up.TorchNAdam(learning_rate=up.Exponential(initial_value=0.1, gamma=0.5, schedule_type="epoch")),
    groups=[
        {"match": "fc.V", "updater": up.Lars(), "learning_rate_scale": 3, "maximize": True},
        {"match": "*.b", "frozen": True},
    ],
    regularization=up.L2(coefficient=0.1),
    clip=up.ClipL2PerLayer(threshold=0.5),
)  # fmt: skip
LAYERS = {name: shapes for name, shapes in SHAPES.items() if name != "alone"}


def test_each_parameter_has_its_groups_settings_and_apply_gives_the_update(backend):
    layout = up.Layout(GROUPED, LAYERS)
    assert layout.layers == ("fc", "head.0")
    (params, state), (applied, other_state) = flats(layout), flats(layout)
    by_layer(layout, updaters := instantiated(layout, state), params, range(4))
    appliers = instantiated(layout, other_state)
    for step in range(4):
        update = gradient_at(step, applied)
        for name, updater in appliers.items():
            at = layout.layer(name).params
            updater.apply(update[at], step, step // 2, params=applied[at])
        applied -= update
    expected = at_once(whole(layout), range(4))
    assert params.tobytes() == expected.params.flat.tobytes() == applied.tobytes()
    m = updaters["fc"].state["W"]["m"]
    assert np.shares_memory(m, state) and (m == expected.state["fc.W"]["m"]).all()
    assert isinstance(updaters["fc"], up.GradientUpdater) and updaters["fc"].config == GROUPED


def test_an_optimizers_updaters_leave_it_ready_to_save_and_outlive_a_restore(path):
    layout = up.Layout(GROUPED, LAYERS)
    opt, expected = whole(layout), at_once(whole(layout), range(4))
    updaters = {name: opt.updater(name) for name in layout.layers}
    by_layer(layout, updaters, opt.params.flat, range(2))
    opt.save(path)
    by_layer(layout, updaters, opt.params.flat, range(2, 9))
    opt.restore(path)
    by_layer(layout, updaters, opt.params.flat, range(2, 4))
    opt.iteration, opt.epoch = 4, 1
    assert fingerprint(opt) == fingerprint(expected)


def test_a_layer_takes_sparse_rows_by_name_and_a_copy_is_independent():
    layout = up.Layout(up.Nesterovs(learning_rate=1, momentum=0.5), {"e": {"t": (3, 1), "b": 1}})
    updater, params = layout.instantiate("e", np.empty(4), initialize=True), np.zeros(4)
    twin = copy.deepcopy(updater)
    updater.step(params, {"t": up.SparseRows([2], [[2.0]])}, 0)
    assert params.tolist() == [0, 0, -3, 0] and not twin.state["t"]["v"].any()


def test_what_is_left_to_an_optimizer_is_said_and_left():
    config = {"updater": up.NoOp(), "clip": up.GlobalNorm(max_norm=1), "accumulate": 2, "ema": {}}
    with pytest.warns(up.UpdatersWarning, match="GlobalNorm, accumulate, ema"):
        updater = up.Layout(config, {"w": 1}).instantiate("w", None, initialize=True)
    updater.step(params := np.zeros(1), [5.0], 0)
    assert params == -5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, u, w: x.instantiate("fcc", np.ones(20), initialize=True), "Did you mean 'fc'"),
        (lambda x, u, w: x.instantiate("fc", np.ones(19), initialize=True), "expected 20 values"),
        (lambda x, u, w: x.instantiate("fc", np.ones(20, "f2"), initialize=True), "dtype"),
        (lambda x, u, w: x.instantiate("fc", np.ones(20), initialize=False), "fc.W.mu_product"),
        (lambda x, u, w: u.step(w[:6], np.ones(6), 0), r"10 values.*layer\('fc'\).params"),
        (lambda x, u, w: u.step(w, np.ones(10, "f4"), 0), "dtype float64"),
        (lambda x, u, w: u.step(w, np.full(10, np.nan), 0), "'fc.W', 'fc.V' holds a NaN"),
        (lambda x, u, w: u.step(w, {"w": np.ones((3, 2))}, 0), "Did you mean 'W'"),
        (lambda x, u, w: u.step(w, up.SparseRows([0], [[1.0, 1.0]]), 0), "mapping by name"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    layout, state, weights = up.Layout(up.TorchNAdam(), SHAPES), np.empty(20), np.ones(10)
    with pytest.raises(up.UpdatersError, match=message):
        call(layout, layout.instantiate("fc", state, initialize=True), weights)
    assert not state.any() and (weights == 1).all()


def test_state_that_a_bare_rule_laid_over_a_layer_is_refused():
    layout, params, state = (
        up.Layout(up.Adam(), {"fc": {"W": (3, 2), "b": 2}}),
        np.zeros(8),
        np.zeros(16),
    )
    up.Adam().instantiate(state, initialize=True).step(params, -np.ones(8), 0)
    for resume in (
        lambda: up.Optimizer.from_buffers(
            layout, params=params, state=state, initialize=False, iteration=1
        ),
        lambda: layout.instantiate("fc", state, initialize=False),
    ):
        with pytest.raises(up.LayoutError, match=r"'v' of 'fc.W'.*layout.instantiate"):
            resume()


def test_used_state_without_a_step_count_is_pointed_out_until_the_counts_are_said(path):
    layout = up.Layout(up.Adam(), {"a": {"w": 2, "b": 1}, "c.w": 1})
    buffers = {"params": np.zeros(4), "state": np.zeros(8)}
    parent = up.Optimizer.from_buffers(layout, **buffers, initialize=True)
    worker = train(up.Optimizer.from_buffers(layout, **buffers, initialize=False), 3)
    with pytest.warns(up.UpdatersWarning, match="'a.w'.*step_counts="):
        parent.save(path)
    with pytest.warns(up.UpdatersWarning, match="'a.w'.*iteration="):
        up.Optimizer.from_buffers(layout, **buffers, initialize=False)
    for counts, expected in ((3, [3, 3, 3]), ({"a": {"b": 1}, "c": 2}, [9, 1, 2])):
        said = up.Optimizer.from_buffers(
            layout, **buffers, initialize=False, iteration=9, step_counts=counts
        )
        said.save(path)
        assert [up.load(path).step_count(name) for name in worker.layout] == expected
    with pytest.raises(up.LayoutError, match="Did you mean 'c.w'"):
        up.Optimizer.from_buffers(layout, **buffers, initialize=False, step_counts={"c.ww": 1})


def test_nested_models_give_dotted_names_everywhere():
    def model(x):
        return {"blocks": [{"w": x(2)}, None, {"w": x(3), "inner": {0: x(1)}}], "relu": {}}

    opt = up.Optimizer(up.Momentum(learning_rate=1), model(np.zeros))
    assert list(opt.params) == list(up.Layout(up.Sgd(), model(int))) == [
        "blocks.0.w", "blocks.2.w", "blocks.2.inner.0",
    ]  # fmt: skip
    opt.step(gradients := model(np.ones), zero_grads=True)
    opt.step({"blocks": [None, None, {"inner": None}]})
    assert (opt.params.flat == -1).all() and not gradients["blocks"][0]["w"].any()
    grown, _ = opt.rebuild(
        model(lambda n: np.ones(n + (n == 3))), rows={"blocks.2": {"w": [0, 1, 2, -1]}}
    )
    assert grown.state["blocks.2.w"]["velocity"].tolist() == [1, 1, 1, 0]
    assert list(up.Optimizer(up.Sgd(), [{"w": 1.0}, {"w": 2.0}]).params) == ["0.w", "1.w"]


def test_a_list_of_arrays_is_stacked_with_a_warning():
    with pytest.warns(up.UpdatersWarning, match="'blocks'.*stacked"):
        opt = up.Optimizer(up.Adam(), {"blocks": [np.zeros((2, 2))] * 3})
    assert opt.params["blocks"].shape == (3, 2, 2)


def test_a_table_grows_into_the_callers_maps_and_leaves_them_only_when_asked(tmp_path):
    def mapped(name, layout):
        sizes = {"params": layout.size, "state": layout.state_size}
        return {
            key: np.memmap(tmp_path / f"{name}.{key}", "f8", "w+", shape=n)
            for key, n in sizes.items()
        }

    small, large = (up.Layout(up.Adam(), {"t": (rows, 2)}) for rows in (3, 4))
    old = train(up.Optimizer.from_buffers(small, **mapped("old", small), initialize=True), 2)
    change = {"params": random_arrays({"t": (4, 2)}), "rows": {"t": [0, 1, 2, -1]}}
    for given in (None, {"params": None}):
        with pytest.raises(up.LayoutError, match="buffers=.*'state': None"):
            old.rebuild(**change, buffers=given)
    expected, _ = old.rebuild(**change, buffers={"params": None, "state": None})
    buffers = mapped("new", large)
    with pytest.raises(up.LayoutError, match="expected 4 integers"):
        old.rebuild(change["params"], rows={"t": [0]}, buffers=buffers)
    assert not buffers["params"].any()
    same_file = {**buffers, "state": np.memmap(tmp_path / "old.state", "f8", "r+", shape=16)}
    with pytest.raises(up.LayoutError, match="still needed"):
        old.rebuild(**change, buffers=same_file)
    grown, _ = old.rebuild(**change, buffers=buffers)
    assert fingerprint(train(grown, 2)) == fingerprint(train(expected, 2))
    assert np.fromfile(tmp_path / "new.state").tobytes() == expected.state.flat.tobytes()


def test_flush_updates_from_the_gradients_so_far(backend):
    opt = up.Optimizer({"updater": up.Sgd(learning_rate=1), "accumulate": 4}, {"w": 0.0})
    for value, size in ((3.0, 2), (6.0, 1)):
        opt.step({"w": value}, batch_size=size)
    assert opt.flush() == (3, False, 1, True) and opt.params["w"] == -3
    assert opt.flush() == (None, False, 1, False)
    assert [opt.step({"w": 1.0}).updated for _ in range(4)] == [False, False, False, True]
    assert opt.params["w"] == -4 and not up.Optimizer(up.Sgd(), {"w": 0.0}).flush().updated


def test_reprs_have_names_shapes_and_sizes():
    opt = up.Optimizer(up.Adam(), {"fc": {"w": np.ones((3, 2), "f4")}})
    for shown, parts in (
        (opt.params, ["'fc.w': (3, 2)", "6 float32"]),
        (opt.state, ["'fc.w': m (3, 2), v (3, 2)", "12 float32"]),
        (opt.layout, ["'fc.w': (3, 2) Adam", "12 state values"]),
        (opt.updater("fc"), ["'fc'", "w: (3, 2) Adam", "12 state values"]),
        (opt.updater("fc.w"), ["Adam", "m (3, 2), v (3, 2)"]),
        (up.Checkpoints("run", keep_last=2), ["'run'", "keep_last=2"]),
        (up.LegacyAdaGrad(shape=(2, 3)), ["(2, 3)", "0.1"]),
    ):
        assert all(part in repr(shown) for part in parts), shown
    assert len(repr(up.Layout(up.Sgd(), {f"p{i}": 1 for i in range(9999)}))) < 2000


def test_help_shows_each_field_with_its_default(rule):
    text = pydoc.render_doc(type(rule), renderer=pydoc.plaintext)
    assert all(f"{name} = {value!r}" in text for name, value in type(rule)())


def test_a_metric_improves_on_the_best_by_more_than_min_delta():
    for minimize, sign in ((True, -1), (False, 1)):
        state = up.ReduceLROnPlateau(learning_rate=1, best=1, min_delta=0.5, minimize=minimize)
        assert [state.improves_best(1 + sign * x) for x in (0.5, 0.75, np.nan)] == [
            False,
            True,
            False,
        ]
