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
        with pytest.raises(up.ConfigError, match="sums over other layers"):
            instantiated(layout := up.Layout(rule, SHAPES), np.zeros(layout.state_size))
        return
    layout = up.Layout({"updater": rule, "state_dtype": "bfloat16"}, SHAPES, order={"fc.W": "F"})
    kept_as = "f4" if rule.type == "ScheduleFreeAdamW" else bfloat16  # it copies the weights
    params, state = flats(layout, "f4", kept_as)
    by_layer(layout, updaters := instantiated(layout, state), params, range(3))
    scalars = {name: updater.scalars for name, updater in updaters.items()}
    up.Optimizer.from_buffers(
        layout, params=params, state=state, initialize=False, iteration=3, scalars=scalars
    ).save(path)
    loaded, expected = up.load(path), at_once(whole(layout, "f4", kept_as), range(6))
    params, state = loaded.params.flat.copy(), loaded.state.flat.copy()
    scalars = {name: loaded.updater(name).scalars for name in layout.layers}
    by_layer(layout, instantiated(layout, state, False, scalars), params, range(3, 6))
    assert params.tobytes() == expected.params.flat.tobytes()
    assert state.tobytes() == expected.state.flat.tobytes()
    assert fingerprint(at_once(loaded, range(3, 6))) == fingerprint(expected)


GROUPED = up.TrainingConfig(
    updater=up.TorchNAdam(learning_rate=up.Exponential(initial_value=0.1, gamma=0.5, schedule_type="epoch")),
    groups=[
        {"match": "fc.V", "updater": up.Lars(learning_rate=1), "learning_rate_scale": 3, "maximize": True},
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


@pytest.mark.parametrize(
    ("fields", "part"),
    [
        ({"clip": up.GlobalNorm(max_norm=1)}, "GlobalNorm"),
        ({"accumulate": 2}, "accumulate"),
        ({"ema": {}}, "ema"),
        ({"on_nonfinite": "skip"}, "on_nonfinite"),
    ],
)
def test_a_config_that_needs_the_whole_model_is_refused(fields, part):
    opt = up.Optimizer({"updater": up.Sgd(), **fields}, {"a.w": 0.0, "b.w": 0.0})
    for call in (
        lambda: opt.layout.instantiate("a", None, initialize=True),
        lambda: opt.updater("a").step(np.zeros(1), np.ones(1), 0),
        lambda: opt.updater("a.w").apply(np.ones(1), 0),
    ):
        with pytest.raises(up.ConfigError, match=f"{part}.*opt.stepping"):
            call()


def test_a_global_norm_within_one_layer_is_carried_out():
    layout = up.Layout({"updater": up.NoOp(), "clip": up.GlobalNorm(max_norm=1)}, {"a.w": 2})
    layout.instantiate("a", None, initialize=True).step(params := np.zeros(2), [3.0, 4.0], 0)
    np.testing.assert_allclose(params, [-0.6, -0.8])


@pytest.mark.parametrize("name", ["a", "a.w"])
def test_an_optimizers_updater_follows_its_rates_plateau_and_epoch(name):
    rate = up.Exponential(initial_value=8, gamma=0.5, schedule_type="epoch")
    plateau = {"window_size": 1, "patience": 1, "decay_factor": 0.25, "cooldown": 0}
    opt = up.Optimizer({"updater": up.Sgd(learning_rate=rate), "plateau": plateau}, {"a.w": [0.0]})
    updater, updates = opt.updater(name), []
    for change in (
        lambda: None,
        opt.end_epoch,
        lambda: [opt.observe(1.0) for _ in range(2)],
        lambda: opt.set_learning_rate(2),
    ):
        change()
        updater.apply(update := np.ones(1), 0)
        updates.append(update.item())
    assert updates == [8, 4, 1, 0.5]
    with pytest.raises(up.ConfigError, match=r"plateau.*opt.stepping"):
        opt.layout.instantiate("a", None, initialize=True)


def test_an_updater_of_no_run_needs_the_epoch_that_its_schedule_reads():
    rule = up.Sgd(learning_rate=up.Map(values={0: 1, 90: 2, 95: 1}, schedule_type="epoch"))
    layer = up.Layout(rule, {"a.w": 1}).instantiate("a", None, initialize=True)
    for updater in (layer, rule.instantiate(None, initialize=True)):
        with pytest.raises(up.ConfigError, match="Pass epoch="):
            updater.step(params := np.zeros(1), np.ones(1), 0)
        updater.step(params, np.ones(1), 0, 90)
        assert params == -2


def test_a_parameters_bare_rule_is_refused_where_it_would_leave_something_out():
    config = {"updater": up.Sgd(), "regularization": up.L2(coefficient=1)}
    with pytest.raises(up.ConfigError, match="regularization.*layer's updater"):
        up.Optimizer(config, {"a.w": 1.0}).updater("a.w").apply(np.ones(1), 0)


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


PAIR = up.Layout(up.Adam(), {"fc": {"W": (3, 2), "b": 2}})
BY_LAYOUT = [
    lambda state, initialize: PAIR.instantiate("fc", state, initialize=initialize),
    lambda state, initialize: up.Optimizer.from_buffers(
        PAIR, params=np.zeros(8), state=state, initialize=initialize, iteration=1
    ),
]


@pytest.mark.parametrize("by_layout", BY_LAYOUT)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("initialize", [False, True])
def test_a_bare_rule_and_a_layout_cannot_disagree_about_one_buffer(by_layout, order, initialize):
    first, second = [by_layout, lambda x, y: up.Adam().instantiate(x, initialize=y)][::order]
    user = first(state := np.zeros(16), True)
    state += 1
    with pytest.raises(up.LayoutError, match="in the same memory.*layout.instantiate"):
        second(state, initialize)
    assert (state == 1).all()
    del user
    second(state, True)


def test_a_bare_rule_may_have_one_parameters_slice_of_a_layout():
    layer = PAIR.instantiate("fc", state := np.zeros(16), initialize=True)
    bare = up.Adam().instantiate(state[PAIR["fc.b"].state], initialize=False)
    assert np.shares_memory(bare.state["v"], layer.state["b"]["v"])


@pytest.mark.parametrize("by_layout", BY_LAYOUT)
def test_a_copy_of_state_that_a_bare_rule_laid_over_a_layer_is_refused(by_layout):
    up.Adam().instantiate(state := np.zeros(16), initialize=True).step(np.zeros(8), -np.ones(8), 0)
    with pytest.raises(up.LayoutError, match=r"'v' of 'fc.W'.*layout.instantiate"):
        by_layout(state.copy(), False)


def test_what_is_in_no_buffer_starts_again_only_if_asked():
    layout = up.Layout({"updater": up.Sgd(), "ema": {}, "plateau": {}}, {"w": 1})
    resumed = {"params": np.ones(1), "initialize": False, "iteration": 5}
    with pytest.raises(up.ConfigError, match=r"drop=\['ema', 'plateau'\]"):
        up.Optimizer.from_buffers(layout, **resumed)
    assert up.Optimizer.from_buffers(layout, **resumed, drop=["ema", "plateau"]).iteration == 5


def test_used_state_without_a_step_count_is_refused_until_the_counts_are_said(path):
    layout = up.Layout(up.Adam(), {"a": {"w": 2, "b": 1}, "c.w": 1})
    buffers = {"params": np.zeros(4), "state": np.zeros(8)}
    parent = up.Optimizer.from_buffers(layout, **buffers, initialize=True)
    worker = train(up.Optimizer.from_buffers(layout, **buffers, initialize=False), 3)
    with pytest.raises(up.CheckpointError, match="'a.w'.*step_counts="):
        parent.save(path)
    assert not path.exists()
    with pytest.raises(up.LayoutError, match="'a.w'.*iteration="):
        up.Optimizer.from_buffers(layout, **buffers, initialize=False)
    up.Optimizer.from_buffers(layout, **buffers, initialize=False, step_counts=0)  # another worker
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


def test_a_list_of_arrays_is_named_by_index_and_one_of_numbers_is_an_array():
    blocks = [np.zeros((2, 2)), np.zeros((2, 2)), np.zeros(3)]
    opt = up.Optimizer(up.Sgd(learning_rate=1), {"blocks": blocks, "b": [[1.0, 2.0]]})
    assert [(name, x.shape) for name, x in opt.params.items()] == [
        ("blocks.0", (2, 2)), ("blocks.1", (2, 2)), ("blocks.2", (3,)), ("b", (1, 2)),
    ]  # fmt: skip
    opt.step({"blocks": [None, np.ones((2, 2)), None]})
    assert opt.params["blocks.1"].sum() == -4 and not opt.params["blocks.0"].any()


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
