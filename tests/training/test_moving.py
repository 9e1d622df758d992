"""A run moves between models that name and lay out their weights differently."""

import numpy as np
import pytest
from helpers import fingerprint, random_arrays, train

import updaters as up

SHAPES = {"conv.weight": (5, 2, 3, 3), "fc.weight": (4, 4), "fc.bias": (4,), "up.weight": (5, 4)}
RENAME = {"*.weight": "*.kernel"}


def as_flax(arrays):
    return {
        name.replace("weight", "kernel"): np.ascontiguousarray(
            x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T
        )
        for name, x in arrays.items()
    }


def test_every_rule_goes_on_in_the_other_layout(rule):
    shapes = {x: y for x, y in SHAPES.items() if len(y) > 1 or not isinstance(rule, up.Muon)}
    if isinstance(rule, up.Adafactor):  # it factors the last two axes, whatever they mean
        del shapes["conv.weight"]
    opt = train(up.Optimizer(rule, random_arrays(shapes)), 3)
    if isinstance(rule, up.RowWiseAdagrad):  # a row's sum says nothing of a column's
        with pytest.raises(up.LayoutError, match="no counterpart"):
            opt.rebuild(as_flax(opt.params), rename=RENAME)
        return
    twin, report = opt.rebuild(as_flax(opt.params), rename=RENAME)
    assert not report.new and not report.dropped
    for step in range(3):
        opt.step(grads := random_arrays(shapes, step))
        twin.step(as_flax(grads))
    for name, expected in as_flax(opt.params).items():
        np.testing.assert_allclose(twin.params[name], expected, atol=1e-7)


def test_there_and_back_is_the_same_run_with_its_average_and_its_buffers(path):
    opt = train(up.Optimizer({"updater": up.Adam(), "ema": {}}, random_arrays(SHAPES)), 3)
    opt.buffers["bn.running_mean"] = np.arange(3.0)
    blank = as_flax(random_arrays(SHAPES, 9))
    twin, _ = opt.rebuild(blank, rename=RENAME | {"*.running_*": "*.*"}, keep_weights=True)
    twin.save(path)
    twin = up.load(path)
    assert {x: y.tolist() for x, y in twin.buffers.items()} == {"bn.mean": [0, 1, 2]}
    for name, average in as_flax(opt.evaluation_params()).items():
        assert (twin.evaluation_params()[name] == average).all()
    back, _ = twin.rebuild(
        random_arrays(SHAPES, 8), rename={"*.kernel": "*.weight"}, keep_weights=True
    )
    assert fingerprint(back) == fingerprint(opt)


def test_attentions_heads_are_split_off():
    opt = train(
        up.Optimizer(up.Adam(), random_arrays({"query.weight": (6, 4), "query.bias": (6,)})), 2
    )
    blank = {"query.kernel": np.zeros((4, 2, 3)), "query.bias": np.zeros((2, 3))}
    twin, _ = opt.rebuild(blank, rename=RENAME, keep_weights=True)
    assert (
        twin.state["query.kernel"]["m"] == opt.state["query.weight"]["m"].T.reshape(4, 2, 3)
    ).all()
    assert (twin.params["query.bias"] == opt.params["query.bias"].reshape(2, 3)).all()


@pytest.mark.parametrize(("values", "options", "is_transposed"), [
    (lambda x: x, {}, False),
    (lambda x: x.T, {}, True),
    (np.zeros_like, {}, False),
    (np.zeros_like, {"transpose": {"y": (1, 0)}}, True),
    (lambda x: x.T, {"transpose": {"y": (0, 1)}}, False),
])  # fmt: skip
def test_a_square_weight_whose_name_says_nothing(values, options, is_transposed):
    opt = train(up.Optimizer(up.Adam(), random_arrays({"x": (3, 3)})), 2)
    new, _ = opt.rebuild({"y": values(opt.params["x"])}, rename={"x": "y"}, **options)
    assert (
        new.state["y"]["m"] == (opt.state["x"]["m"].T if is_transposed else opt.state["x"]["m"])
    ).all()


@pytest.mark.parametrize(("options", "message"), [
    ({"rename": {"*.wieght": "*.kernel"}}, "the old model has no '\\*.wieght'"),
    ({"rename": {"*.weight": "*.kernal"}}, "the new model has no 'conv.kernal'"),
    ({"rename": {"*.weight": "kernel"}}, "same number of"),
    ({"rename": RENAME, "transpose": {"up.kernel": (0, 1)}}, "expected an order"),
    ({"rename": RENAME, "transpose": {"down.kernel": (1, 0)}}, "not in both models"),
])  # fmt: skip
def test_a_wrong_correspondence_is_refused(options, message):
    opt = up.Optimizer(up.Adam(), random_arrays(SHAPES))
    with pytest.raises(up.LayoutError, match=message):
        opt.rebuild(as_flax(opt.params), **options)


def test_factors_that_have_no_counterpart_are_refused():
    opt = train(up.Optimizer(up.Adafactor(), random_arrays(SHAPES)), 1)
    with pytest.raises(up.LayoutError, match="(?s)conv.kernel.*no counterpart"):
        opt.rebuild(as_flax(opt.params), rename=RENAME)


def test_a_name_may_have_several_targets_and_rows_go_by_either_tied_name():
    table = np.ones((2, 2))
    opt = up.Optimizer(up.Adam(), {"a.w": np.ones(2), "embed": table, "head": table})
    opt.step({"a.w": np.ones(2), "embed": table})
    grown = np.ones((3, 2))
    for rename in ({"a": ["b", "c"]}, {"a.w": ["b.w", "c.w"]}):
        params = {"c.w": np.ones(2), "embed": grown, "head": grown}
        _, report = opt.rebuild(params, rename=rename, rows={"head": [0, 1, -1]})
        assert report.kept == ("c.w", "embed") and report.new_rows == {"embed": 1}
