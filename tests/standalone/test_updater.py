"""A rule on the caller's own memory, and the list form of SGD."""

import copy

import numpy as np
import pytest

import updaters as up

pytestmark = pytest.mark.usefixtures("backend")


def read_only(array):
    array.flags.writeable = False
    return array


def test_the_state_is_the_callers_view_laid_out_slot_after_slot():
    view = np.full(12, 9.0)
    updater = up.Adam(beta1=0.5, beta2=0.75).instantiate(
        view, initialize=True, shape=(2, 3), order="F"
    )
    updater.apply(np.array([[2.0, 4, 6], [8, 10, 12]]), 0)
    assert view.tolist() == [1, 4, 2, 5, 3, 6, 1, 16, 4, 25, 9, 36]
    assert np.shares_memory(updater.state["v"], view[6:]) and updater.state["v"].shape == (2, 3)


@pytest.mark.parametrize(("initialize", "m"), [(True, 1), (False, 3)])
def test_named_arrays_are_initialised_or_kept(initialize, m):
    slots = {"v": np.full((2, 2), 4.0), "m": np.full((2, 2), 4.0)}
    up.Adam(beta1=0.5).instantiate(slots, initialize).apply(np.full((2, 2), 2.0), 0)
    assert (slots["m"] == m).all()


def test_a_stateless_rule_takes_none_and_any_shape():
    updater = up.Sgd(learning_rate=0.5).instantiate(None, initialize=True)
    for weights in (np.ones((2, 3), order="F"), np.ones(4, "f4"), np.array(1.0)):
        updater.step(weights, np.ones_like(weights), 0)
        assert (weights == 0.5).all()


def test_a_rule_with_scalars_resumes_from_them():
    rule, view = up.TorchNAdam(), np.empty(2)
    first = rule.instantiate(view, True)
    first.apply(np.ones(1), 0)
    with pytest.raises(up.LayoutError, match="mu_product"):
        rule.instantiate(view, False)
    updates = []
    for updater in (
        rule.instantiate(view.copy(), False, scalars=first.scalars),
        copy.deepcopy(first),
        first,
    ):
        updater.apply(gradient := np.ones(1), 1)
        updates.append(gradient[0])
    assert updates[0] == updates[1] == updates[2]


@pytest.mark.parametrize(
    ("rule", "view", "options", "message"),
    [
        (up.Adam(), np.ones(5), {}, "2 state values per parameter"),
        (up.Adam(), np.ones(6), {"shape": (2, 3)}, "needs 12 state values.*got 6"),
        (up.Adam(), np.ones(12)[::2], {}, "would need a copy"),
        (up.Adam(), read_only(np.ones(6)), {}, "read-only"),
        (up.Adam(), np.ones(6, int), {}, "float32"),
        (up.Adam(), [1.0, 1.0], {}, "numpy array"),
        (up.Adam(), None, {}, "got None"),
        (up.Adam(), {"m": np.ones(2)}, {}, r"needs the arrays \['m', 'v'\]"),
        (up.Adam(), {"m": np.ones(2), "v": np.ones(3)}, {}, "slot 'v'"),
        (up.Adam(), dict.fromkeys("mv", np.ones(2)), {}, "share memory"),
        (up.Sgd(), np.ones(2), {}, "needs 0"),
        (up.Muon(), np.ones(4), {}, "shape="),
        (up.ScheduleFreeAdamW(), np.ones(4), {}, "params="),
    ],
)
def test_a_bad_view_is_refused_untouched(rule, view, options, message):
    before = repr(view)
    with pytest.raises(up.LayoutError, match=message):
        rule.instantiate(view, initialize=True, **options)
    assert repr(view) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda u, w: u.step(w, np.ones(4), 0), r"expected the shape \(3,\)"),
        (lambda u, w: u.step(np.ones(4), np.ones(4), 0), "expected 3 values"),
        (lambda u, w: u.step(w, np.ones(3, "f4"), 0), "dtype float64"),
        (lambda u, w: u.step(w, np.array([1, np.nan, 1]), 0), "NaN"),
        (lambda u, w: u.step(w, np.ones(3), -1), "iteration"),
        (lambda u, w: u.step(np.ones(6)[::2], np.ones(3), 0), "copy"),
        (lambda u, w: u.apply(w, 0), "params="),
        (lambda u, w: u.apply(read_only(np.ones(3)), 0, params=w), "read-only"),
        (lambda u, w: u.apply(u.state["m"], 0, params=w), "share memory"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    view, weights = np.empty(6), np.ones(3)
    with pytest.raises(up.UpdatersError, match=message):
        call(up.AdamW().instantiate(view, True), weights)
    assert not view.any() and (weights == 1).all()


def test_the_list_form_mixes_kinds_and_dtypes_and_takes_a_new_rate():
    dense, table, idle = np.ones((2, 2), "f4", order="F"), np.ones((3, 1)), np.ones(2, "f2")
    for rate in (0.5, 0.25):
        updates = [np.array([[0, 1], [2, 4]], "f4"), up.SparseRows([1, 1], np.ones((2, 1))), None]
        up.apply_sgd(updates, [dense, table, idle], rate)
    assert dense.tolist() == [[1, 0.25], [-0.5, -2]]
    assert (table.ravel().tolist(), idle.tolist()) == ([1, -0.5, 1], [1, 1])


@pytest.mark.parametrize(
    ("updates", "count", "message"),
    [
        ([np.ones(2)], 2, "one update per parameter"),
        ([], 0, "at least one"),
        ([None, None], 2, "every update is None"),
        ([np.ones(2), np.ones(2, "f4")], 2, r"parameters\[1\].*dtype"),
        ([np.ones(2), up.SparseRows([2], [1.0])], 2, "from 0 to 1"),
        ([np.ones(2), np.array([np.inf, 0])], 2, r"parameters\[1\].*NaN"),
    ],
)
def test_the_list_form_checks_everything_before_moving_anything(updates, count, message):
    parameters = [np.ones(2) for _ in range(count)]
    with pytest.raises(ValueError, match=message):
        up.apply_sgd(updates, parameters, 0.1)
    assert all((parameter == 1).all() for parameter in parameters)


def test_a_gradient_that_overlaps_the_weights_is_read_before_they_move():
    memory = np.arange(101, dtype="f4") ** 2
    expected = np.diff(memory)
    up.Sgd(learning_rate=1).instantiate(None, True).step(memory[1:], memory[:-1], 0)
    np.testing.assert_array_equal(memory[1:], expected)
