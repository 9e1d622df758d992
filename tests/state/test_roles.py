"""Roles, axes and depths as names and shapes tell them, and what a config does by them."""

import pickle

import architectures
import numpy as np
import pytest
from helpers import ROOT, fingerprint, random_arrays, train

import updaters as up

MUON = up.TrainingConfig.load(ROOT / "config" / "muon.json").for_steps(10)
BY_HAND = {"fc1.W": (5, 8), "fc1.b": (8,), "fc2.W": (8, 8), "fc2.b": (8,), "last.M": (8, 3)}


@pytest.mark.parametrize("name", architectures.FLAX)
def test_flax_architectures(name, nnx):
    from updaters.interop.optax.trees import by_name

    make, answers = architectures.FLAX[name]
    layout = up.Layout(MUON, {key: x.shape for key, x in by_name(make()).items()})
    assert architectures.wrong_in(layout, answers) == {}


@pytest.mark.parametrize(("name", "shape", "role"), [
    ("Conv_0.kernel", (4, 4, 3, 8), "embedding"),
    ("proj.weight", (8, 3, 4, 4), "embedding"),
    ("proj.weight", (8, 32, 4, 4), "matrix"),  # it reads features
    ("proj.weight", (6, 3, 4, 4), "matrix"),  # its outputs are not the tokens
])  # fmt: skip
def test_a_patch_projection_is_told_without_its_name(name, shape, role):
    blocks = {f"blocks.{i}.{x}.weight": (8, 8) for i in range(2) for x in ("up", "down")}
    assert up.Layout(MUON, {name: shape, "pos_embed": (1, 5, 8)} | blocks)[name].role == role


def test_what_cannot_be_told_gets_the_general_rule_until_it_is_said():
    shapes = BY_HAND | {"fc3.W": (8, 8)}
    layout = up.Layout(MUON, shapes)
    assert (layout["last.M"].role, layout["last.M"].updater.type) == ("other", "AdamW")
    assert [layout[x].axes.outputs for x in ("fc1.W", "fc2.W")] == [(1,), (1,)]
    said = up.Layout(
        MUON, shapes, roles={"fc?.W": "Matrix", "fc1.W": "embedding", "last.M": "head"}
    )
    roles = [said[x].role for x in ("fc1.W", "fc2.W", "fc3.W", "last.M")]
    assert roles == ["embedding", "matrix", "matrix", "head"]


@pytest.mark.parametrize(("roles", "message"), [
    ({"fc1.w": "head"}, "no parameter matches 'fc1.w'"),
    ({"fc1.W": "hidden"}, "expected one of"),
    (["head"], "expected a mapping"),
])  # fmt: skip
def test_wrong_roles_are_refused(roles, message):
    with pytest.raises(up.LayoutError, match=message):
        up.Layout(MUON, BY_HAND, roles=roles)


@pytest.mark.parametrize("group", [{"role": "matrix", "optional": True}, {"layer_decay": 0.5}])
def test_numbered_parameters_have_no_roles_to_select_by(group):
    config, shapes = {"updater": up.Adam(), "groups": [group]}, {"0": (3, 3), "1": (3,)}
    with pytest.raises(up.ConfigError, match="only numbered"):
        up.Layout(config, shapes)


def test_numbered_parameters_take_stated_roles():
    layout = up.Layout(MUON, {"0": (3, 3), "1": (3,)}, roles={"0": "matrix"})
    assert [x.updater.type for x in layout.values()] == ["Muon", "AdamW"]


def test_stated_roles_are_stored_with_the_run(path):
    roles = {"last.M": "matrix", "fc1.W": "embedding"}
    opt = train(up.Optimizer(MUON, random_arrays(BY_HAND), roles=roles), 2)
    opt.save(path)
    unaware = up.Optimizer(MUON, random_arrays(BY_HAND))
    unaware.restore(path)
    others = up.load(path), pickle.loads(pickle.dumps(opt)), unaware, opt.rebuild(opt.params)[0]
    expected = fingerprint(train(opt, 2, 2))
    for other in others:
        assert other.layout["last.M"].updater.type == "Muon"
        assert fingerprint(train(other, 2, 2)) == expected


def test_roles_that_contradict_the_saved_ones_need_a_decision(path):
    up.Optimizer(MUON, random_arrays(BY_HAND)).save(path)
    opt = up.Optimizer(MUON, random_arrays(BY_HAND), roles={"last.M": "matrix"})
    with pytest.raises(up.CheckpointError, match="other roles"):
        opt.restore(path)
    opt.restore(path, config="saved")
    assert opt.layout["last.M"].updater.type == "AdamW"


def test_ndim_counts_neither_stacked_axes_nor_a_bias_for_each_head():
    shapes = {"attn.query.kernel": (8, 2, 4), "attn.query.bias": (2, 4), "gains": (3, 8)}
    groups = [{"ndim": 1, "frozen": True}, {"match": "gains", "axes": {"stacked": 0}}]
    layout = up.Layout({"updater": up.Adam(), "groups": groups}, shapes)
    assert [x.frozen for x in layout.values()] == [False, True, True]


@pytest.mark.parametrize(("axes", "message"), [
    ({"outputs": [2]}, "no axis 2"), ({"outputs": [0], "stacked": [-2]}, "both"),
])  # fmt: skip
def test_impossible_axes_are_refused(axes, message):
    with pytest.raises(up.ConfigError, match=f"(?s)'w'.*{message}"):
        up.Layout({"updater": up.Adam(), "groups": [{"ndim": 2, "axes": axes}]}, {"w": (2, 3)})


RULES = {
    "Muon": {"updater": up.Muon(learning_rate=0.1)},
    "SOAP": {"updater": up.SOAP(precondition_every=2)},
    "AdaptiveClip": {"updater": up.Sgd(learning_rate=0.1), "clip": up.AdaptiveClip(threshold=0.5)},
}


@pytest.mark.parametrize("config", RULES.values(), ids=RULES)
@pytest.mark.parametrize(("shape", "axes", "as_plain"), [
    ((4, 5), {"outputs": [-1]}, lambda x: [x.T]),
    ((4, 2, 2), {"outputs": [1, 2]}, lambda x: [x.reshape(4, 4).T]),
    ((3, 5, 4), {"stacked": [0]}, list),
    ((4, 2, 5), {"stacked": [1], "outputs": [2]}, lambda x: [x[:, 0].T, x[:, 1].T]),
], ids=["last", "heads", "stack", "inner stack"])  # fmt: skip
def test_a_parameter_steps_as_the_plain_matrices_that_its_axes_mean(
    config, shape, axes, as_plain, backend
):
    def plain(array):
        return {f"p{i}": np.ascontiguousarray(x) for i, x in enumerate(as_plain(array))}

    start = random_arrays({"x": shape})
    opt = up.Optimizer(config | {"groups": [{"match": "x", "axes": axes}]}, start)
    apart = up.Optimizer(config, plain(start["x"]))
    for step in range(5):
        opt.step(grads := random_arrays({"x": shape}, step + 1))
        apart.step(plain(grads["x"]))
    for name, got in plain(opt.params["x"]).items():
        np.testing.assert_allclose(got, apart.params[name], atol=1e-7)


def test_layer_decay_multiplies_with_a_groups_scale():
    shapes = {f"blocks.{i}.{x}.weight": (4, 4) for i in range(3) for x in ("up", "down")}
    shapes |= {"head.weight": (2, 4), "embed.weight": (9, 4)}
    groups = [{"layer_decay": 0.5}, {"match": "*.up.*", "learning_rate_scale": 3}]
    opt = up.Optimizer(
        {"updater": up.Sgd(learning_rate=1), "groups": groups}, random_arrays(shapes)
    )
    before = opt.evaluation_params()
    opt.step({name: np.ones(shape) for name, shape in shapes.items()})
    moved = [(before[name] - opt.params[name]).mean() for name in shapes]
    assert moved == pytest.approx([3 / 8, 1 / 8, 3 / 4, 1 / 4, 3 / 2, 1 / 2, 1, 1 / 16])


def test_layer_decay_refuses_layers_that_share_one_array():
    shapes = {"layers.up.kernel": (3, 4, 4), "layers.up.bias": (3, 4), "head.kernel": (4, 2)}
    with pytest.raises(up.ConfigError, match="no one depth"):
        up.Layout({"updater": up.Sgd(), "groups": [{"layer_decay": 0.5}]}, shapes)
