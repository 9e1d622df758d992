"""`with opt.stepping():` beside `Optimizer.step`, and what short-lived runs need."""

import gzip
import io

import numpy as np
import pytest
from helpers import FALLING, FEATURES, fingerprint, random_arrays, train

import updaters as up

SHAPES = {"a.w": (4, 3), "a.v": (3, 5), "b.w": (2, 3, 2), "c": (3, 3)}


def by_layers(opt, layers, **options):
    with opt.stepping(**options) as report:
        for name in layers:
            at = opt.layer(name)
            opt.updater(name).step(at.params, at.grads)
    return report


def assert_equal_runs(config, shapes=SHAPES, dtype=np.float64):
    """In a changing order, with an infinite gradient if that is skipped."""
    whole, parts = (up.Optimizer(config, random_arrays(shapes, dtype=dtype)) for _ in range(2))
    for step in range(6):
        grads = random_arrays(shapes, step + 1, dtype)
        if step == 2 and whole.config.on_nonfinite == "skip":
            grads["b.w"][0] = np.inf
        for name, gradient in grads.items():
            parts.grads[name] = gradient
        order = np.random.default_rng(step).permutation(parts.layout.layers).tolist()
        options = {"batch_size": 1 + step % 3, "grad_scale": 2}
        assert by_layers(parts, order, **options) == whole.step(grads, **options)
        assert parts.gradient_norms() == whole.gradient_norms()
        assert fingerprint(parts) == fingerprint(whole)


def test_every_rule(rule, backend):
    assert_equal_runs({"updater": rule, "clip": up.GlobalNorm(max_norm=1), "on_nonfinite": "skip"})


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("kind", [up.TorchNAdam, up.Prodigy])
def test_every_feature(feature, kind, backend):
    assert_equal_runs({"updater": kind(learning_rate=FALLING), **FEATURES[feature]})


def test_narrow_and_mixed_state():
    groups = [
        {"match": "b.*", "state_dtype": "float32"},
        {"match": "a.v", "state_dtype": "bfloat16"},
    ]
    config = {"updater": up.AdamW(), "state_dtype": "8bit", "groups": groups, "accumulate": 2}
    assert_equal_runs(config, SHAPES | {"a.w": (70, 70), "c": (70, 70)}, np.float16)


@pytest.mark.parametrize(
    "config", [up.Adam(), up.Prodigy(), {"updater": up.Adam(), "accumulate": 3}]
)
def test_a_layer_that_is_left_out_is_as_one_without_a_gradient(config):
    whole, parts = (up.Optimizer(config, random_arrays(SHAPES)) for _ in range(2))
    for step in range(3):
        parts.grads.flat = np.sin(np.arange(parts.layout.size) + step)
        layers = ["a", "c"] if step == 1 else parts.layout.layers
        by_layers(parts, layers)
        whole.step({x: y for x, y in parts.grads.items() if x.split(".")[0] in layers})
    assert fingerprint(parts) == fingerprint(whole)


def test_an_exception_tears_the_step_only_once_a_layer_has_moved(path):
    opt = train(up.Optimizer(up.Adam(), random_arrays(SHAPES)), 1)
    before = fingerprint(opt)
    with pytest.raises(KeyError):
        by_layers(opt, ["none"])
    opt.save(path)
    with pytest.raises(KeyError):
        by_layers(opt, ["a", "none"])
    with pytest.raises(up.CheckpointError, match="half-way"):
        opt.save(path)
    opt.restore(path)
    assert fingerprint(opt) == before


def test_a_nan_raises_on_entry_and_changes_nothing():
    opt = up.Optimizer(up.Adam(), random_arrays(SHAPES))
    before, opt.grads["c"] = fingerprint(opt), np.nan
    with pytest.raises(up.GradientError, match="'c'"), opt.stepping():
        pytest.fail("it was entered")
    assert fingerprint(opt) == before


def test_what_cannot_be_done_inside_or_outside(path):
    opt = up.Optimizer({"updater": up.Sgd(), "ema": {}}, random_arrays(SHAPES))
    updater, at = opt.updater("a"), opt.layer("a")
    with pytest.raises(up.ConfigError, match="ema.*stepping"):
        updater.step(at.params, at.grads, 0)
    with opt.stepping():
        for call, message in [
            (lambda: updater.step(at.params, at.grads.copy()), "measured on entry"),
            (lambda: updater.apply(at.grads, 0, params=at.params), "not its apply"),
            (lambda: opt.save(path), "middle of a step"),
            (opt.step, "middle of a step"),
            (lambda: [updater.step(at.params, at.grads) for _ in range(2)], "already"),
        ]:
            with pytest.raises(up.UpdatersError, match=message):
                call()
    assert opt.step_count("a.w") == opt.iteration == 1


@pytest.mark.parametrize("was_edited", [False, True])
def test_a_reset_run_is_a_new_one_in_the_same_memory(rule, was_edited):
    config = {
        "updater": rule,
        "ema": {},
        "accumulate": 2,
        "plateau": {"window_size": 1, "patience": 1},
    }
    opt = train(up.Optimizer(config, random_arrays(SHAPES)), 3)
    for _ in range(3):
        opt.observe(1.0)
    if was_edited and rule.has_learning_rate:
        opt.set_learning_rate(0.5)
    weights, state = opt.params.flat, opt.state.flat
    opt.reset(start := random_arrays(SHAPES, 5))
    assert fingerprint(train(opt, 4)) == fingerprint(train(up.Optimizer(config, start), 4))
    assert opt.params.flat is weights and np.shares_memory(opt.state.flat, state) == bool(
        state.size
    )


@pytest.mark.parametrize(
    ("changes", "message"), [({"c": np.ones(2)}, "has the shape"), ({"d": 1.0}, "'d'")]
)
def test_a_wrong_reset_changes_nothing(changes, message):
    before = fingerprint(opt := train(up.Optimizer(up.Adam(), random_arrays(SHAPES)), 1))
    with pytest.raises(up.LayoutError, match=message):
        opt.reset(random_arrays(SHAPES) | changes)
    assert fingerprint(opt) == before


def test_file_objects_and_bytes(path):
    opt = train(up.Optimizer(up.Adam(), random_arrays(SHAPES)), 2)
    opt.save(path, extra={"round": 3})
    opt.save(memory := io.BytesIO())
    assert memory.getvalue() == path.read_bytes()
    with gzip.open(path.with_suffix(".gz"), "wb") as file:
        opt.save(file)
    with open(path, "rb") as plain, gzip.open(path.with_suffix(".gz")) as packed:
        for source in (memory.getvalue(), plain, packed):
            assert fingerprint(up.load(source)) == fingerprint(opt)
        assert not plain.closed
    (other := up.Optimizer(up.Adam(), random_arrays(SHAPES))).restore(memory.getvalue())
    assert other.extra == {"round": 3}
    for wrong, message in (
        (memory, "seek"),
        (io.StringIO(), "binary"),
        (memory.getvalue()[:-9], "damaged"),
    ):
        with pytest.raises(up.CheckpointError, match=message):
            up.load(wrong)


def test_a_stores_directory_gives_its_latest_sound_file(tmp_path):
    with pytest.raises(up.CheckpointError, match="no store has saved"):
        up.load(tmp_path)
    opt, store = up.Optimizer(up.Adam(), random_arrays(SHAPES)), up.Checkpoints(tmp_path)
    for _ in range(2):
        store.save(train(opt, 1))
    assert up.load(tmp_path).iteration == 2
    store.paths()[-1].write_bytes(store.paths()[-1].read_bytes()[:-9])
    with pytest.warns(up.UpdatersWarning, match="damaged"):
        assert up.load(tmp_path).iteration == 1


@pytest.mark.parametrize("form", [list, lambda x: dict(enumerate(x))])
def test_a_list_of_mixed_dtypes_steps_each_as_it_would_alone(form, path):
    arrays = [np.linspace(-1, 1, 6).astype(x) for x in (np.float32, np.float64, np.float16)]
    opt = up.Optimizer(up.Adam(), form(arrays))
    opt.step(form(arrays))
    opt.save(path)
    opt = up.load(path)
    for number, array in enumerate(arrays):
        opt.grads[str(number)] = array
    by_layers(opt, opt.layout.layers)
    for found, array in zip(opt.params.values(), arrays, strict=True):
        alone = up.Optimizer(up.Adam(), [array])
        for _ in range(2):
            alone.step([array])
        assert found.dtype == array.dtype and (found == alone.params["0"]).all()


def test_observe_tells_how_long_ago_the_metric_improved(path):
    plateau = {"window_size": 1, "patience": 1}
    opt, seen = up.Optimizer({"updater": up.Sgd(), "plateau": plateau}, {"w": np.ones(1)}), []
    for loss in (3, 2, 2.5, np.nan, 2, 1):
        seen.append(opt.observe(loss))
        opt.save(path)
        opt = up.load(path)
    assert seen == [(True, 0), (True, 0), (False, 1), (False, 2), (False, 3), (True, 0)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_backward_pass_inside_the_block_is_refused(accumulate, backend):
    config = {"updater": up.Sgd(), "clip": up.GlobalNorm(max_norm=1), "accumulate": accumulate}
    opt = up.Optimizer(config, {"a.w": np.zeros(3)})
    for _ in range(accumulate - 1):
        opt.step()
    with pytest.raises(up.GradientError, match="Finish the backward pass"), opt.stepping():
        opt.grads["a.w"] = 1000.0
        opt.updater("a").step(opt.layer("a").params, opt.layer("a").grads)
    assert not opt.params["a.w"].any() and opt.iteration == 0


def test_a_large_unchanged_gradient_is_not_taken_for_a_changed_one():
    shapes = {"a.w": (7,), "b.w": (700, 701), "b.v": (3,), "c.w": (300_001,)}
    assert_equal_runs({"updater": up.Adam(), "clip": up.GlobalNorm(max_norm=1)}, shapes, np.float32)


def test_layers_without_a_clip_beside_one_that_has_it(backend):
    groups = [{"match": "a.*", "clip": up.GlobalNorm(max_norm=1)}, {"match": "c", "frozen": True}]
    assert_equal_runs({"updater": up.Adam(), "on_nonfinite": "ignore", "groups": groups})
