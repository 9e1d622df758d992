"""`ut.AdamW` and the like beside torch's own, and param groups as other libraries use them."""

import copy
import inspect
import io
import pickle
import runpy

import pytest
import torch
from helpers import ROOT
from torch import nn, optim
from torch_models import Net, assert_same, fit

import updaters as up
from updaters.interop import torch as ut

OPTIONS = {
    "SGD": [{"weight_decay": 0.1}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.5, "nesterov": True}],
    "Adam": [{"weight_decay": 0.1, "amsgrad": True}, {"weight_decay": 0.1, "decoupled_weight_decay": True}],
    "AdamW": [{"amsgrad": True, "betas": (0.5, 0.9), "maximize": True, "foreach": True}],
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}],
    "Adadelta": [{"rho": 0.5, "weight_decay": 0.1}],
    "RMSprop": [{"momentum": 0.5, "centered": True, "weight_decay": 0.1}],
    "Adamax": [{"weight_decay": 0.1, "eps": 0.01}],
    "NAdam": [{"momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}],
    "RAdam": [{"weight_decay": 0.1, "betas": (0.5, 0.6)}],
    "Adafactor": [{"weight_decay": 0.1, "d": 2.0, "eps": (1e-4, 0.01)}],
    "Muon": [{"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}],
}  # fmt: skip
CASES = [(name, x) for name, each in OPTIONS.items() for x in ({}, *each)]


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = (nn.Parameter(torch.randn(3, 6).double()) for _ in range(2))

    def forward(self, step):
        noise = torch.randn(2, 3, 6, generator=torch.Generator().manual_seed(step))
        return (self.first * noise[0] + self.second * noise[1]).sin().sum()


def tolerance(name):
    """torch's Muon iterates in bfloat16, and its NAdam keeps a product in float32."""
    return {"Muon": 2e-4, "NAdam": 1e-8}.get(name, 1e-12)


def stored(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def keys(state_dict):
    groups = [set(x) for x in state_dict["param_groups"]]
    return groups, {number: set(x) for number, x in state_dict["state"].items()}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_signature_begins_as_torchs(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters.values() for x in (ut, optim))
    assert [(x.name, x.default, x.kind) for x in ours][: len(theirs)] == [
        (x.name, x.default, x.kind) for x in theirs
    ]


@pytest.mark.parametrize("in_a_group", [False, True])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_changing_the_import_changes_neither_the_result_nor_the_keys(name, options, in_a_group):
    def made(library):
        model = Small()
        groups = [{"params": [model.first]}, {"params": [model.second], **options}]
        given = (groups, {}) if in_a_group else (model.parameters(), options)
        optimizer = getattr(library, name)(given[0], **given[1])
        assert keys(optimizer.state_dict())[0] == [set(x) for x in optimizer.param_groups]
        return fit(model, optimizer, range(7)), optimizer

    (model, ours), (expected, theirs) = made(ut), made(optim)
    assert_same(model, expected, tolerance(name))
    assert keys(ours.state_dict()) == keys(theirs.state_dict())
    assert ours.defaults.keys() == theirs.defaults.keys()


@pytest.mark.parametrize(("writer", "reader"), [(ut, optim), (optim, ut), (ut, ut)])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_state_dict_brings_its_hyperparameters_either_way(name, options, writer, reader):
    unbroken = Small()
    fit(unbroken, getattr(optim, name)(unbroken.parameters(), **options), range(6))
    first = getattr(writer, name)((model := Small()).parameters(), **options)
    fit(model, first, range(3))
    (second := getattr(reader, name)(model.parameters())).load_state_dict(
        stored(first.state_dict())
    )
    assert_same(fit(model, second, range(3, 6)), unbroken, tolerance(name))


@pytest.mark.parametrize("name", sorted({*ut.classes.__all__} - {*OPTIONS}))
def test_another_rules_class_is_that_rule(name):
    rule = getattr(up, name)(learning_rate=0.02)
    optimizer = getattr(ut, name)((model := Small()).parameters(), 0.02)
    assert optimizer.inner.config.updater == rule
    assert_same(
        fit(model, optimizer, range(3)), fit(x := Small(), ut.Optimizer(x, rule), range(3)), 0
    )


def test_further_keywords_reach_the_rule_and_the_config():
    rate = up.Linear(initial_value=0.1, steps=5)
    optimizer = ut.AdamW(Small().parameters(), rate, cautious=True, state_dtype="8bit", ema={})
    expected = {
        "updater": up.AdamW(learning_rate=rate, cautious=True),
        "state_dtype": "8bit",
        "ema": {},
    }
    assert optimizer.inner.config == up.TrainingConfig.parse(expected)
    soap = ut.SOAP(Small().parameters(), betas=(0.5, 0.6), precondition_every=3)
    assert soap.inner.config.updater == up.SOAP(beta1=0.5, beta2=0.6, precondition_every=3)


@pytest.mark.parametrize(("options", "error", "message"), [
    ({"learning_rate": 1}, TypeError, "no argument 'learning_rate'"),
    ({"betas": 0.9}, ValueError, "takes a pair"),
    ({"lr": -1}, ValueError, "learning_rate"),
    ({"differentiable": True}, ValueError, "differentiable"),
])  # fmt: skip
def test_wrong_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ut.AdamW(Small().parameters(), **options)


def test_a_nan_still_raises():
    optimizer = ut.AdamW([weight := nn.Parameter(torch.ones(2))], fused=True)
    weight.grad = torch.tensor([1, torch.nan])
    with pytest.raises(up.GradientError):
        optimizer.step()


@pytest.mark.parametrize("how", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_of_the_same_class_and_goes_on(how):
    rate = torch.tensor(0.1, dtype=torch.float64)
    optimizer = ut.SGD((model := Small()).parameters(), rate, momentum=0.9)
    fit(model, optimizer, range(2))
    rate.fill_(0.03)
    other, second = how((model, optimizer))
    assert type(second) is ut.SGD and keys(second.state_dict()) == keys(optimizer.state_dict())
    assert_same(fit(other, second, [2]), fit(model, optimizer, [2]), 0)
    assert second.inner.learning_rate("0") == 0.03


def test_the_stub_is_current():
    found = runpy.run_path(ROOT / "tests" / "support" / "write_stub.py")
    assert found["STUB"].read_text() == found["stub"](), "run `make surface`"


@pytest.mark.parametrize("through", ["state_dict", "file"])
@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_a_scheduler_gives_a_momentum_that_survives_a_resume(name, through, path):
    def made(library, model):
        optimizer = getattr(library, name)(model.parameters(), 0.01, weight_decay=0.1)
        return optimizer, optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=9)

    expected, model = Small(), Small()
    theirs, first = made(optim, expected), made(ut, model)
    fit(expected, theirs[0], range(8), theirs[1])
    fit(model, first[0], range(4), first[1])
    second = getattr(ut, name)(model.parameters(), 0.01, weight_decay=0.1)
    if through == "file":
        first[0].save(path)
        second.restore(path)
    else:
        second.load_state_dict(stored(first[0].state_dict()))
    scheduler = optim.lr_scheduler.OneCycleLR(second, 0.02, total_steps=9, last_epoch=3)
    assert_same(fit(model, second, range(4, 8), scheduler), expected)


def test_a_key_cannot_cost_a_parameter_its_state():
    optimizer = ut.RMSprop((model := Small()).parameters())
    fit(model, optimizer, [0])
    optimizer.param_groups[0]["centered"] = True
    with pytest.raises(up.ConfigError, match="other state"):
        fit(model, optimizer, [1])


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("fields", [
    {"updater": {"type": "Lion", "learning_rate": 0.5}}, {"updater": up.Lion(learning_rate=0.2)},
    {"updater": {"cautious": True}}, {"state_dtype": "bfloat16"}, {"learning_rate_scale": 0.25},
])  # fmt: skip
def test_our_own_fields_in_a_group_are_a_configs_group(fields, added):
    def made(model):
        groups = [{"params": [model.first]}, {"params": [model.second], **fields}]
        optimizer = ut.AdamW(groups[: 2 - added], lr=0.1)
        if added:
            optimizer.add_param_group(groups[1])
        return optimizer

    config = {"updater": up.AdamW(learning_rate=0.1), "groups": [{"match": "second", **fields}]}
    expected = fit(x := Small(), ut.Optimizer(x, config), range(4))
    first = made(model := Small())
    fit(model, first, range(2))
    (second := made(model)).load_state_dict(stored(first.state_dict()))
    noise = 1e-2 if "state_dtype" in fields else 0  # its rounding goes by the parameter's name
    assert_same(fit(model, second, range(2, 4)), expected, noise)
    assert second.inner.state["1"]["m"].dtype == ("bfloat16" if noise else "float64")


def test_a_scale_multiplies_a_groups_own_rate_and_can_change():
    optimizer = ut.SGD([{"params": Small().parameters(), "lr": 0.5, "learning_rate_scale": 0.5}])
    assert optimizer.inner.learning_rate("0") == 0.25
    for scale in (0.25, 0.5):
        optimizer.param_groups[0]["learning_rate_scale"] = scale
        assert optimizer.inner.learning_rate("0") == 0.5 * scale == optimizer.param_groups[0]["lr"]
    assert len(optimizer.inner.config.groups) == 1


def test_timms_scale_is_ours_only_under_the_configs_schedule():
    for rate, expected in ((1.0, 1), (up.Linear(initial_value=1, steps=9), 0.5)):
        optimizer = ut.AdamW([{"params": Small().parameters(), "lr_scale": 0.5}], rate)
        assert optimizer.inner.learning_rate("0") == expected


def test_own_keys_are_kept_whatever_their_name(path):
    own = {"rho": 0.05, "momentum": 0.3, "d": "x", "alpha": [1, 2], "name": "all"}
    config = {"updater": up.AdamW(), "groups": [{"ndim": 1, "updater": {"weight_decay": 0}}]}
    first = ut.Optimizer([{"params": (model := Net()).parameters(), **own}], config, model=model)
    assert_same(fit(model, first, [0]), fit(x := Net(), ut.Optimizer(x, config), [0]), 0)
    first.save(path)
    restored, loaded = (ut.Optimizer(model, config) for _ in range(2))
    restored.restore(path)
    loaded.load_state_dict(stored(first.state_dict()))
    for optimizer in (first, restored, loaded, first.rebuild(model)[0]):
        found = [{key: group[key] for key in own} for group in optimizer.param_groups]
        assert found == [own, own | {"name": "all/1"}]


def test_prodigy_shows_its_estimate_and_resumes():
    first = ut.Prodigy((model := Small()).parameters())
    fit(model, first, [0] * 9)
    (second := ut.Prodigy(model.parameters())).load_state_dict(stored(first.state_dict()))
    estimate = first.state[model.first]["estimate"].item()
    assert first.param_groups[0]["d"] == second.param_groups[0]["d"] == estimate > 1e-6


@pytest.mark.parametrize("config", [
    {"updater": up.AdamW(learning_rate=up.Linear(initial_value=0.1, steps=9))},
    {"updater": up.AdamW(), "groups": [{"ndim": 1, "updater": {"weight_decay": 0}}]},
])  # fmt: skip
def test_flattened_dicts_load_under_another_split_into_stages(config):
    from torch.distributed.checkpoint import state_dict as dcp

    flat = dcp.StateDictOptions(flatten_optimizer_state_dict=True)

    def staged(split):
        torch.manual_seed(0)
        layers = {name: nn.Linear(3, 3) for name in "abcd"}
        stages = [nn.ModuleDict({name: layers[name] for name in part}) for part in split]
        return nn.Sequential(*layers.values()), [(x, ut.Optimizer(x, config)) for x in stages]

    def train(model, stages):
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(3)).square().sum().backward()
            for _, optimizer in stages:
                optimizer.step()
        return model

    (first, old), (second, new) = staged(["ab", "cd"]), staged(["a", "bcd"])
    second.load_state_dict(train(first, old).state_dict())
    dicts = (dcp.get_optimizer_state_dict(*x, options=flat) for x in old)
    merged = copy.deepcopy({key: x for each in dicts for key, x in each.items()})
    for pair in new:
        dcp.set_optimizer_state_dict(*pair, merged, options=flat)
    assert_same(train(second, new), train(first, old), 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("writer", "reader"), [(ut, optim), (optim, ut)])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoints_load_both_ways(writer, reader, name, options, flatten, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as dcp

    how = {"options": dcp.StateDictOptions(flatten_optimizer_state_dict=flatten)}
    old = getattr(writer, name)((model := Small()).parameters(), **options)
    other = copy.deepcopy(fit(model, old, range(2)))
    other.zero_grad()
    checkpoint.save(dcp.get_optimizer_state_dict(model, old, **how), checkpoint_id=tmp_path)
    new = getattr(reader, name)(other.parameters(), **options)
    checkpoint.load(
        wanted := dcp.get_optimizer_state_dict(other, new, **how), checkpoint_id=tmp_path
    )
    dcp.set_optimizer_state_dict(other, new, wanted, **how)
    assert_same(fit(other, new, [2]), fit(model, old, [2]))


def test_the_module_stands_in_for_torch_optim_with_its_schedulers():
    rates = []
    for module in (optim, ut):
        optimizer = module.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
        scheduler = module.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
        optimizer.step()
        scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == [0.5, 0.5]
