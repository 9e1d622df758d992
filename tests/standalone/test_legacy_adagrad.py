import numpy as np
import pytest

import updaters as up


@pytest.mark.parametrize("shape", [(3, 2), (1, 4), (4,), (4, 1)])
def test_the_first_slice_call_touches_only_its_slice(shape):
    legacy = up.LegacyAdaGrad(shape=shape)
    update = legacy.slice_update(np.full(shape[1:] or 1, 2.0), 0)
    np.testing.assert_allclose(update, 0.1 * 2 / 1e-3)
    np.testing.assert_allclose(legacy.history[0], 1e-6 + 200**2)
    assert (legacy.history[1:] == 1e-6).all()


def test_it_goes_on_alike_after_serialization():
    legacy = up.LegacyAdaGrad(0.3, 1e-3)
    legacy.set_state_view(np.empty(6, np.float32), (2, 3), "F", initialize=True)
    gradient = np.arange(6, dtype=np.float32).reshape(2, 3)
    legacy.dense_update(gradient.copy())
    restored = up.LegacyAdaGrad.parse(legacy.to_json())
    assert (
        restored.dense_update(gradient.copy()).tobytes() == legacy.dense_update(gradient).tobytes()
    )
    assert restored.iterations == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.dense_update(np.ones((2, 3))), "set_state_view"),
        (lambda x: x.column_update(1.0, 6), "from 0 to 5"),
        (lambda x: x.column_update(np.nan, 0), "NaN"),
        (lambda x: x.slice_update(np.ones(2), 0), "3 floats"),
        (lambda x: x.subset(-1), "from 0 to 1"),
        (lambda x: x.set_state_view(np.ones(5), (2, 3), "C", True), "expected 6"),
        (lambda x: x.parse('{"learning_rate": 1}'), "epsilon"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    legacy = up.LegacyAdaGrad(shape=(2, 3))
    with pytest.raises(up.UpdatersError, match=message):
        call(legacy)
    assert (legacy.history, legacy.iterations) == (None, 0)
