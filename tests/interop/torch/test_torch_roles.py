"""Roles, axes and depths as a module tells them."""

import copy

import architectures
import pytest
import torch
from helpers import ROOT

import updaters as up
from updaters.interop import torch as ut

MUON = up.TrainingConfig.load(ROOT / "config" / "muon.json").for_steps(10)
timm = pytest.importorskip("timm")


def made(name):
    for package in ("transformers", "peft", "lightning"):
        pytest.importorskip(package)
    return architectures.TORCH[name][0]()


def step(*pairs, seed=0):
    for model, optimizer in pairs:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()


@pytest.mark.parametrize("name", architectures.TORCH)
def test_architectures(name):
    layout = ut.Optimizer(made(name), MUON).inner.layout
    assert architectures.wrong_in(layout, architectures.TORCH[name][1]) == {}
    assert all(
        (x.updater.type == "Muon") == (x.role == "matrix") for x in layout.values() if not x.idle
    )


def test_bare_parameters_need_their_module():
    model = made("LSTM")
    with pytest.raises(up.ConfigError, match="model=model"):
        ut.Optimizer(model.parameters(), MUON)
    optimizer = ut.Optimizer(
        model.parameters(), MUON, model=model, roles={"rnn.weight_hh*": "other"}
    )
    rules = {name: x.updater.type for name, x in optimizer.inner.layout.items()}
    assert [name for name in rules if rules[name] == "Muon"] == [
        "rnn.weight_ih_l0",
        "rnn.weight_ih_l1",
    ]


@pytest.mark.parametrize("name", ["GPT-2", "Mixtral", "autoencoder"])
def test_a_file_and_a_copy_know_what_the_module_told(name, path):
    optimizer = ut.Optimizer(model := made(name), MUON)
    step((model, optimizer))
    optimizer.save(path)
    for layout in (up.load(path).layout, copy.deepcopy(optimizer).inner.layout):
        for key, own in optimizer.inner.layout.items():
            assert (layout[key].role, layout[key].axes) == (own.role, own.axes)


@pytest.mark.parametrize("name", ["test_vit", "deit3_small_patch16_224", "beit_base_patch16_224"])
def test_layer_decay_is_timms(name):
    model = timm.create_model(name, embed_dim=12, depth=4, num_heads=2)
    groups = pytest.importorskip("timm.optim").param_groups_layer_decay(model, layer_decay=0.75)
    theirs = {x: group["lr_scale"] for group in groups for x in group["params"]}
    config = {"updater": up.AdamW(learning_rate=1), "groups": [{"layer_decay": 0.75}]}
    optimizer = ut.Optimizer(model, config)
    shown = {x: group["lr"] for group in optimizer.param_groups for x in group["params"]}
    for key, weight in model.named_parameters():
        assert (
            optimizer.inner.learning_rate(key) == pytest.approx(theirs[weight]) == shown[weight]
        ), key


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_from_torch_keeps_torchs_reading_of_a_transposed_matrix():
    block = made("GPT-2").transformer.h[0].mlp.requires_grad_(False)
    block.c_fc.weight.requires_grad_()
    twin = copy.deepcopy(block)
    theirs, taken = (torch.optim.Muon([x.c_fc.weight], lr=0.1) for x in (twin, block))
    start = block.c_fc.weight.detach().clone()
    step((twin, theirs), (block, ut.from_torch(block, taken)))
    moved, expected = ((x.c_fc.weight - start).norm() for x in (block, twin))
    assert moved.item() == pytest.approx(
        expected.item(), rel=0.02
    )  # the other reading is twice this
    with pytest.raises(up.ConfigError, match="torch's Muon would take the first"):
        ut.to_torch(
            ut.Optimizer(block, {"updater": up.Muon(), "groups": [{"ndim": 1, "frozen": True}]})
        )
