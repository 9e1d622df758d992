"""bfloat16 state, and 16-bit parameters with float32 master weights."""

import numpy as np
import pytest
from helpers import fingerprint, random_arrays, train
from ml_dtypes import bfloat16

import updaters as up

pytestmark = pytest.mark.usefixtures("backend")
NARROW = [np.float16, bfloat16]


@pytest.mark.parametrize("rule", [up.Adam(), up.Lamb()])
def test_a_bfloat16_second_moment_really_decays(rule):
    opt = up.Optimizer({"updater": rule, "state_dtype": "bfloat16"}, {"w": np.ones(2000, "f4")})
    opt.state["w"]["v"][:] = 1
    assert bfloat16(0.999) == 1  # so rounding to nearest would never move it
    for _ in range(1000):
        opt.step()
    v = opt.state["w"]["v"].astype(float)
    assert v.mean() == pytest.approx(0.999**1000, rel=0.02)
    assert v.max() < 0.55 and v.std() > 0


def test_stochastic_rounding_picks_a_neighbour_without_bias():
    config = {"updater": up.Momentum(), "state_dtype": "bfloat16"}
    opt = up.Optimizer(config, {"w": np.zeros(10_001, "f4")})
    opt.step({"w": np.full(10_001, -(1 + 2**-9), "f4")})
    values, counts = np.unique(opt.state.flat.astype(float), return_counts=True)
    assert values.tolist() == [-(1 + 2**-7), -1]
    assert counts[0] / 10_001 == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("rule", [up.AdamW(), up.Lamb()])
def test_16_bit_weights_are_the_rounding_of_a_float32_run(rule, dtype, path):
    shapes = {"w": (7, 5), "b": (3,)}
    values = random_arrays(shapes, dtype=dtype)
    opt, wide = (
        up.Optimizer(rule, values),
        up.Optimizer(rule, {n: x.astype("f4") for n, x in values.items()}),
    )
    for step in range(20):
        gradients = random_arrays(shapes, step, dtype)
        opt.step({name: (x * dtype(256)) for name, x in gradients.items()}, grad_scale=256)
        wide.step({name: x.astype("f4") for name, x in gradients.items()})
        opt.save(path)
        opt = up.load(path)
    assert opt.state.flat.tobytes() == wide.state.flat.tobytes()
    assert opt.params.flat.tobytes() == wide.params.flat.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", NARROW)
def test_a_16_bit_weight_that_the_user_sets_wins_over_its_master(dtype):
    opt = up.Optimizer(up.Sgd(learning_rate=2**-14), {"w": np.ones(2, dtype)})
    opt.grads.flat = 1
    for step in range(256):
        if step == 128:
            opt.params["w"][1] = 0.5
        opt.step()
    assert opt.params.flat.tolist() == [1 - 2**-6, 0.5 - 2**-7]


def test_an_overflowed_float16_gradient_is_skipped():
    opt = train(
        up.Optimizer({"updater": up.Adam(), "on_nonfinite": "skip"}, {"w": np.ones(40, "f2")}), 1
    )
    before = fingerprint(opt)["w"]
    opt.grads["w"][17] = np.inf
    assert opt.step(grad_scale=2**16).skipped and fingerprint(opt)["w"] == before


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_moments_reach_zero_instead_of_lingering_as_subnormals(dtype):
    opt = up.Optimizer(up.Adam(), {"w": np.ones(21, dtype)})
    opt.state["w"]["m"][:] = np.finfo(dtype).tiny
    opt.step()
    assert not opt.state.flat.any()
