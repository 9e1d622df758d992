"""A torch checkpoint holds the whole model, or is refused."""

import copy

import pytest
import torch
from helpers import ROOT, python
from torch import nn

import updaters as up
from updaters.interop import torch as ut


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def fit(model, optimizer, steps=2):
    for _ in range(steps):
        model.zero_grad()
        model(torch.randn(5, 3)).square().mean().backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def in_groups(model):
    groups = [{"params": model[3].parameters(), "lr": 0.1}, {"params": [model[1].bias]}]
    return ut.Optimizer(groups, up.AdamW(), model=model)


@pytest.mark.parametrize("make", [lambda model: ut.Optimizer(model, up.AdamW()), in_groups])
def test_buffers_dropout_and_parameters_outside_the_groups_resume_exactly(path, make):
    fit(model := network(), optimizer := make(model))
    optimizer.save(path)
    expected = fit(model, optimizer)
    (optimizer := make(model := network(seed=1))).restore(path)
    assert_equal(fit(model, optimizer), expected)


def test_parameters_outside_the_groups_are_left_alone_until_they_join_one():
    optimizer = in_groups(model := network())
    before = model[0].weight.clone()
    fit(model, optimizer)
    optimizer.zero_grad()
    assert model[0].weight.equal(before) and model[0].weight.grad is not None
    assert optimizer.inner.state.flat.size == 2 * 9 and len(optimizer.state) == 3
    optimizer.add_param_group({"params": model[0].weight})
    fit(model, optimizer, 1)
    assert not model[0].weight.equal(before) and optimizer.inner.step_count("0.weight") == 1
    with pytest.raises(up.LayoutError, match="holds none"):
        ut.Optimizer(model.parameters(), up.Sgd(), model=network())


def test_parameters_alone_save_only_a_model_that_has_nothing_else(path):
    whole, model = nn.Linear(2, 2), network()
    ut.Optimizer(whole.parameters(), up.Sgd()).save(path)
    ut.Optimizer([torch.ones(2, requires_grad=True)], up.Sgd()).save(path)
    for params, lost in ((model.parameters(), "1.running_mean"), ([whole.weight], "bias")):
        optimizer = ut.Optimizer(params, up.Sgd())
        with pytest.raises(up.CheckpointError, match=f"{lost}.*model=model"):
            optimizer.save(path)
        with pytest.raises(up.CheckpointError, match="model=model"):
            up.Checkpoints(path.parent, every_iterations=1000).maybe_save(optimizer)
    ut.Optimizer(model, up.Sgd()).save(path)
    with pytest.raises(up.CheckpointError, match="running_mean.*model=model"):
        ut.Optimizer(model.named_parameters(), up.Sgd()).restore(path)


def test_a_run_on_numbered_parameters_goes_on_with_its_module(path):
    fit(model := nn.Linear(3, 1), old := ut.Optimizer(model.parameters(), up.Adam()))
    old.save(path)
    (restored := ut.Optimizer(model.parameters(), up.Adam(), model=model)).restore(path)
    for new in (restored, old.rebuild(model)[0]):
        assert new.inner.state["bias"]["m"] == old.inner.state["1"]["m"] != 0


@pytest.mark.parametrize("steps", [0, 2])
def test_a_layer_that_joins_later_is_stepped_and_saved(path, steps):
    config = {"updater": up.AdamW(), "groups": [{"ndim": 1, "updater": {"weight_decay": 0}}]}
    fit(model := network(), optimizer := ut.Optimizer(model, config))
    model.append(layer := nn.Linear(1, 1))
    twin = copy.deepcopy(layer)
    groups = [{"params": [twin.weight]}, {"params": [twin.bias], "weight_decay": 0}]
    theirs = torch.optim.AdamW(groups)
    for _ in range(steps):
        fit(model, optimizer, 1)
        twin.weight.grad, twin.bias.grad = layer.weight.grad, layer.bias.grad
        theirs.step()
    optimizer.save(path)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())
    assert len(optimizer.param_groups) == 2
    ut.Optimizer(grown := network(1).append(nn.Linear(1, 1)), config).restore(path)
    assert_equal(grown.state_dict(), model.state_dict())


def test_a_layer_that_joins_beside_groups_is_saved_and_not_stepped(path):
    optimizer = in_groups(model := network())
    before = model.append(nn.Linear(1, 1))[4].weight.item()
    fit(model, optimizer)
    optimizer.save(path)
    assert up.load(path).params["4.weight"] == before == model[4].weight.item()


def test_a_sparse_buffer_is_saved(path):
    model, other = nn.Linear(1, 1), nn.Linear(1, 1)
    model.register_buffer("edges", torch.eye(3).to_sparse())
    other.register_buffer("edges", torch.zeros(3, 3).to_sparse())
    ut.Optimizer(model, up.Sgd()).save(path)
    ut.Optimizer(other, up.Sgd()).restore(path)
    assert other.edges.to_dense().equal(torch.eye(3))


def test_a_key_that_no_checkpoint_holds_is_refused_unless_the_program_gave_it(path):
    weight = nn.Parameter(torch.ones(1))
    optimizer = ut.Optimizer([{"params": [weight], "dtype": torch.int8}], up.Sgd())
    optimizer.param_groups[0]["hook"] = print
    optimizer.save(path)
    optimizer.restore(path)
    assert optimizer.param_groups[0]["dtype"] is torch.int8
    for holder in (optimizer.param_groups[0], optimizer.state[weight]):
        holder["seen"] = {1, 2}
        with pytest.raises(up.CheckpointError, match="seen.*got set"):
            optimizer.save(path)
        del holder["seen"]


def test_another_optimizers_weights_are_not_left_out_as_frozen(path):
    ours, theirs = in_groups(model := network()), torch.optim.SGD(model[0].parameters(), 0.1)
    fit(model, ours, 1)
    theirs.step()
    ours.save(path, frozen=False)
    in_groups(other := network()).restore(path)
    assert_equal(other.state_dict(), model.state_dict())


def test_the_adapter_steps_without_torchs_private_names():
    script = """import torch, torch._dynamo
import updaters as up
guards, autograd = torch._C._dynamo.guards, torch._C._autograd
names = (guards, "TensorGuards"), (autograd, "_profiler_enabled")
hidden = [(x, name, vars(x).pop(name)) for x, name in names]
from updaters.interop import torch as ut
for module, name, value in hidden:
    setattr(module, name, value)
optimizer = ut.Optimizer([weight := torch.nn.Parameter(torch.ones(2))], up.Sgd(learning_rate=0.25))
for _ in range(2):
    weight.data, weight.grad = weight.data.clone(), torch.ones(2)
    optimizer.step()
print(weight.tolist())"""
    assert python("-c", script, cwd=ROOT).stdout == "[0.5, 0.5]\n"


@pytest.mark.parametrize("name", ["1.running_mean", "0.weight"])
def test_a_nan_in_a_buffer_or_another_optimizers_weight_replaces_no_finite_file(path, name):
    optimizer = in_groups(model := network())
    model.register_buffer("mask", torch.full((1,), -torch.inf))
    optimizer.save(path)
    optimizer.save(path)
    model.state_dict()[name].fill_(torch.nan)
    with pytest.raises(up.CheckpointError, match=name):
        optimizer.save(path)
    optimizer.restore(path)
    assert model.state_dict()[name].isfinite().all()


def test_a_few_rows_that_another_optimizer_changed_are_not_left_out(path):
    def start():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50_000, 2), nn.Linear(2, 1))
        return model, ut.Optimizer(model[1].parameters(), up.Adam(), model=model)

    (model, optimizer), (other, restarted) = start(), start()
    model[0].weight.data[1001] = 7
    optimizer.save(path, frozen=False)
    restarted.restore(path)
    assert_equal(other.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_a_quantized_backbone_is_left_out_only_if_asked(path):
    backbone = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 4)), {nn.Linear})
    model = nn.Sequential(backbone, nn.Linear(4, 1))
    expected = fit(model, optimizer := ut.Optimizer(model, up.Adam()))["1.weight"]
    with pytest.raises(up.CheckpointError, match="frozen=False"):
        optimizer.save(path)
    optimizer.save(path, frozen=False)
    fit(model, optimizer)
    optimizer.restore(path)
    assert model[1].weight.equal(expected)
