"""flax's kernels under rules that read their axes."""

import jax
import numpy as np
import optax
import pytest
from helpers import random_arrays
from jax_runs import assert_same_run, both, fit, stepper

import updaters as up
from updaters.interop import optax as uo

# Each kernel's shape, and its axes of inputs and of outputs.
KERNELS = {
    "mlp.up.kernel": ((6, 20), 0, 1),
    "mlp.down.kernel": ((20, 6), 0, 1),
    "conv.kernel": ((3, 3, 2, 24), (0, 1, 2), 3),
    "attention.query.kernel": ((6, 4, 3), 0, (1, 2)),
    "attention.out.kernel": ((4, 3, 6), (0, 1), 2),
    "layers.up.kernel": ((3, 5, 12), 1, 2),
}
SHAPES = {name: shape for name, (shape, _, _) in KERNELS.items()}


def test_muon_is_optaxs_with_the_right_dimension_numbers():
    numbers = {x: optax.contrib.MuonDimensionNumbers(*axes) for x, (_, *axes) in KERNELS.items()}
    peer = optax.contrib.muon(0.1, nesterov=False, eps=0, muon_weight_dimension_numbers=numbers)
    start = jax.tree.map(jax.numpy.array, random_arrays(SHAPES))
    expected, _ = fit(stepper(peer), start, peer.init(start), range(6))
    on_host, under_jit, _ = both(up.Muon(learning_rate=0.1, nesterov=False, weight_decay=0), SHAPES)
    for name in SHAPES:
        np.testing.assert_allclose(
            under_jit[name], expected[name], atol=1e-6
        )  # optax's triple is float32
        np.testing.assert_allclose(on_host.params[name], under_jit[name], atol=1e-12)


@pytest.mark.parametrize("config", [
    {"updater": up.SOAP(precondition_every=2, max_precondition_size=6)},
    {"updater": up.Adam(), "clip": up.AdaptiveClip()},
], ids=["SOAP", "AdaptiveClip"])  # fmt: skip
def test_jax_reads_the_axes_as_the_host_does(config):
    shapes = {x: SHAPES[x] for x in ("mlp.up.kernel", "attention.query.kernel", "layers.up.kernel")}
    on_host, params, state = both(config, shapes)
    assert_same_run(uo.from_optax(config, params, state), on_host, 1e-8)


def test_stated_roles_travel_with_the_state_and_must_agree():
    config = {"updater": up.Adam(), "groups": [{"role": "head", "optional": True, "frozen": True}]}
    params = jax.tree.map(jax.numpy.array, random_arrays({"a": (2, 2), "z": (2, 2)}))
    tx, before = uo.transformation(config, roles={"z": "head"}), np.array(params["z"])
    params, state = fit(stepper(tx), params, tx.init(params), range(2))
    opt = uo.from_optax(config, params, state)
    assert (params["z"] == before).all() and opt.layout["z"].frozen
    with pytest.raises(up.LayoutError, match="roles=optimizer.layout"):
        uo.to_optax(opt, params, uo.transformation(config).init(params))
    agreed = uo.transformation(config, roles=opt.layout)
    assert (
        fit(stepper(agreed), *uo.to_optax(opt, params, agreed.init(params)), [2])[1].iteration == 3
    )
