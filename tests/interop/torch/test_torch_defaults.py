"""Under torch, a config hears from the loop and a state dict is read rightly, or either is refused."""

import copy

import pytest
import torch
from torch import nn, optim
from torch_models import Lookup, Net, assert_same, fit

import updaters as up
from updaters.interop import torch as ut

BY_EPOCH = up.Sgd(learning_rate=up.Exponential(initial_value=1, gamma=0.5, schedule_type="epoch"))
PLATEAU = {
    "updater": up.Sgd(learning_rate=1),
    "plateau": {"window_size": 1, "patience": 1, "decay_factor": 0.5, "cooldown": 0},
}


def one_weight(config):
    return ut.Optimizer({"w": nn.Parameter(torch.zeros(1))}, config)


def moved(optimizer):
    """By a gradient of -1, which is the rate."""
    (weight,) = optimizer.param_groups[0]["params"]
    before, weight.grad = weight.item(), -torch.ones(1)
    optimizer.step()
    return weight.item() - before


@pytest.mark.parametrize(
    ("config", "interval", "metrics", "expected"),
    [
        (BY_EPOCH, "epoch", [None] * 3, [0.5, 0.25, 0.125]),
        (BY_EPOCH, "manual", [None] * 2, [1, 1]),
        (PLATEAU, "epoch", [3.0, 2.0, torch.tensor(2.0)], [1, 1, 0.5]),
        (PLATEAU, "step", [{"loss": 3}, 3.0], [1, 0.5]),
        (PLATEAU, "manual", [3.0, None, 3.0], [1, 1, 0.5]),
    ],
)
def test_the_scheduler_ends_epochs_and_observes(config, interval, metrics, expected):
    scheduler = (optimizer := one_weight(config)).scheduler(interval=interval)
    assert moved(optimizer) == 1
    for metric, rate in zip(metrics, expected, strict=True):
        scheduler.step(metric)
        assert scheduler.get_last_lr() == [rate] == [moved(optimizer)]
    assert optimizer.inner.epoch == len(metrics) * (interval == "epoch")


def test_a_scheduler_that_would_leave_the_config_waiting_is_refused():
    for config, interval in ((BY_EPOCH, None), (BY_EPOCH, "step"), (PLATEAU, None), (up.Sgd(), 1)):
        with pytest.raises(up.ConfigError, match='Pass interval="epoch"'):
            one_weight(config).scheduler(interval=interval)
    scheduler = (optimizer := one_weight(PLATEAU)).scheduler(interval="epoch")
    with pytest.raises(up.ConfigError, match=r"scheduler.step\(metric\)"):
        scheduler.step()
    assert optimizer.inner.epoch == 0


def test_so_is_one_whose_config_has_changed_or_whose_loop_ends_epochs_too():
    scheduler = (optimizer := one_weight(up.Sgd())).scheduler()
    optimizer.inner.set_learning_rate(BY_EPOCH.learning_rate)
    with pytest.raises(up.ConfigError, match="waits for epochs"):
        scheduler.step()
    scheduler = optimizer.scheduler(interval="epoch")
    optimizer.inner.end_epoch()
    with pytest.raises(up.ConfigError, match="count twice"):
        scheduler.step()
    assert optimizer.inner.epoch == 1


@pytest.mark.parametrize(
    "config",
    [
        up.Sgd(learning_rate=0.25),
        {"updater": up.Sgd(learning_rate=1), "groups": [{"ndim": 1, "learning_rate_scale": 0.25}]},
    ],
)
def test_a_scheduler_goes_on_from_a_rebuilt_configs_rate(config):
    old = one_weight(up.Sgd(learning_rate=1))
    scheduler = optim.lr_scheduler.LambdaLR(old, lambda step: 0.5**step)
    moved(old), scheduler.step()
    new, _ = old.rebuild(
        {"w": old.param_groups[0]["params"][0]}, config=config, scheduler=scheduler
    )
    assert moved(new) == 0.125
    scheduler.step()
    assert moved(new) == 0.0625


def test_a_copy_steps_a_layer_that_joins_its_model():
    model = nn.Sequential(nn.Linear(1, 1))
    model, optimizer = copy.deepcopy((model, ut.Optimizer(model, up.Sgd(learning_rate=1))))
    before = model.append(nn.Linear(1, 1))[1].bias.item()
    model(torch.ones(1)).backward()
    optimizer.step()
    assert model[1].bias.item() == pytest.approx(before - 1)


@pytest.mark.parametrize(("theirs", "ours"), [(optim.RAdam, up.Adam), (optim.Adam, up.RAdam)])
def test_adams_and_radams_state_dicts_are_told_apart(theirs, ours):
    saved = theirs([nn.Parameter(torch.ones(1))]).state_dict()
    with pytest.raises(up.CheckpointError, match=f"it is {theirs.__name__}'s"):
        one_weight(ours()).load_state_dict(saved)


def test_torchs_scheduler_may_not_fight_a_warmup_that_starts_at_zero():
    optimizer = one_weight(
        up.Sgd(learning_rate=up.WarmupCosine(peak=1, warmup_steps=4, total_steps=9))
    )
    with pytest.raises(up.ConfigError, match="schedule"):
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        for _ in range(3):
            moved(optimizer)
            scheduler.step()


def test_the_latest_of_a_groups_rate_and_set_learning_rate_wins():
    (optimizer := one_weight(up.Sgd())).param_groups[0]["lr"] = 2
    assert optimizer.inner.learning_rate("w") == 2
    optimizer.param_groups[0]["lr"] = 3
    optimizer.inner.set_learning_rate(4)
    assert moved(optimizer) == 4


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
def test_a_scheduler_in_parts_follows_a_rebuild_that_adds_a_group():
    model, config = nn.Sequential(nn.Linear(1, 1, bias=False)), {
        "updater": up.Sgd(learning_rate=1),
        "groups": [{"ndim": 1, "learning_rate_scale": 2, "optional": True}],
    }  # fmt: skip
    old = ut.Optimizer(model, config)
    parts = [optim.lr_scheduler.ExponentialLR(old, x) for x in (0.5, 0.25)]
    scheduler = optim.lr_scheduler.SequentialLR(old, parts, [2])
    old.step(), scheduler.step()
    new, _ = old.rebuild(model.append(nn.Linear(1, 1)), scheduler=scheduler)
    rates = []
    for _ in range(3):
        rates.append([new.inner.learning_rate(x) for x in ("0.weight", "1.weight", "1.bias")])
        new.step(), scheduler.step()
    assert rates == [[x, x, 2 * x] for x in (0.5, 1, 0.25)]
    assert new.rebuild(model, drop=["scheduler"])[0] is not scheduler.optimizer is new


def test_patterns_need_the_parameters_names():
    config, model = {"updater": up.Sgd(), "groups": [{"match": "*.bias", "frozen": True}]}, Net()
    with pytest.raises(up.ConfigError, match="needs named parameters.*model=model"):
        ut.Optimizer(model.parameters(), config)
    assert ut.Optimizer(model.parameters(), config, model=model).inner.layout["first.bias"].frozen


def test_torchs_adam_brings_its_epsilons_mode():
    theirs = optim.Adam((expected := Net()).parameters(), 0.01, eps=1e-2)
    model = copy.deepcopy(fit(expected, theirs, range(2)))
    (ours := ut.Optimizer(model, up.Adam())).load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_same(fit(model, ours, range(2, 5)), fit(expected, theirs, range(2, 5)))


@pytest.mark.parametrize(
    "state",
    [
        {"step": 3, "state1": torch.ones(1)},
        {"step": 3, "__bnb_optimizer_quant_state__": {"state1": torch.ones(1)}},
        {"step": 3, "exp_avg": torch.ones(1).byte(), "exp_avg_sq": torch.ones(1).byte()},
        {"step": 3, "exp_avg": torch.ones(1)},
        {"step": 3},
    ],
)
def test_state_that_is_not_understood_is_never_read_as_zeros(state):
    moved(optimizer := one_weight(up.AdamW()))
    before = optimizer.inner.state.flat.tolist()
    theirs = optim.AdamW([nn.Parameter(torch.ones(1))]).state_dict() | {"state": {0: state}}
    with pytest.raises(up.CheckpointError, match="exp_avg"):
        optimizer.load_state_dict(theirs)
    assert optimizer.inner.state.flat.tolist() == before


def test_torchs_momentum_on_sparse_gradients_needs_drop():
    theirs = optim.SGD((model := Lookup()).parameters(), 0.1, momentum=0.9)
    with pytest.raises(up.ConfigError, match=r"drop=\['sparse_momentum'\]"):
        ut.from_torch(model, theirs)
    assert ut.from_torch(model, theirs, drop=["sparse_momentum"]).inner.iteration == 0


def test_an_export_has_the_evaluation_weights_and_its_statistics_do_not_train(tmp_path):
    safetensors = pytest.importorskip("updaters.interop.safetensors")
    from safetensors.torch import load_file

    optimizer = ut.Optimizer(model := Net(), up.ScheduleFreeAdamW(learning_rate=0.1))
    fit(model, optimizer, range(3))
    y, z = model.first.bias.detach().clone(), optimizer.state[model.first.bias]["z"]
    safetensors.save(optimizer, tmp_path / "a")
    torch.testing.assert_close(load_file(tmp_path / "a")["first.bias"], z + (y - z) / 0.9)
    again = safetensors.load(tmp_path / "a", up.AdamW(weight_decay=0.5))
    again.step()
    safetensors.save(again, tmp_path / "b")
    assert "norm.running_var" not in again.params and "norm.weight" in again.params
    assert load_file(tmp_path / "b")["norm.running_var"].equal(model.norm.running_var)


def test_a_step_is_refused_while_a_graph_is_captured(monkeypatch):
    moved(optimizer := one_weight(up.Sgd()))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert moved(optimizer)  # a model on the host is no part of the graph
    monkeypatch.setattr(optimizer._adapter, "_is_on_cuda", True)
    with pytest.raises(up.ConfigError, match="outside the graph"):
        optimizer.step()
    assert optimizer.inner.iteration == 2
