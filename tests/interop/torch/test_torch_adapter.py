"""What the torch adapter does beyond torch's own optimizers, and what it refuses."""

import copy
import io
import os

import pytest
import torch
from helpers import RULES
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch_models import Net, assert_same, fit

import updaters as up
from updaters.interop import torch as ut


def lora(seed=0):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"base": nn.Linear(300, 300).bfloat16().requires_grad_(False)})
    model.codes = nn.Parameter(torch.arange(5, dtype=torch.int8), requires_grad=False)
    model["adapter"] = nn.Linear(300, 1)
    model.forward = lambda step: (
        model.adapter(model.base(torch.ones(300).bfloat16()).float()).square().sum()
    )
    return model


def test_the_weights_stay_where_they_are_until_one_array_is_asked_for():
    model = Net()
    before = [x.data_ptr() for x in model.parameters()]
    fit(model, optimizer := ut.Optimizer(model, up.Adam()), range(2))
    optimizer.state_dict()
    assert [x.data_ptr() for x in model.parameters()] == before
    optimizer.inner.layer("norm").params[:] = 7
    fit(model, optimizer, [])
    assert model.norm.bias.tolist() == [7] * 4 and optimizer.inner.params.flat.size == 70
    with pytest.raises(up.LayoutError, match="several dtypes"):
        _ = ut.Optimizer(lora(), up.Adam()).inner.params.flat


def test_a_frozen_base_has_no_state_and_can_be_left_out_of_a_checkpoint(path):
    fit(model := lora(), optimizer := ut.Optimizer(model, up.AdamW()), range(2))
    assert optimizer.inner.state.flat.size == 2 * 301
    optimizer.save(path)
    assert (
        up.load(path).params["codes"].tolist() == [0, 1, 2, 3, 4] and path.stat().st_size > 180_000
    )
    optimizer.save(path, frozen=False)
    assert path.stat().st_size < 8_000 + len(torch.get_rng_state())
    (second := ut.Optimizer(resumed := lora(), up.AdamW())).restore(path)
    assert_same(fit(resumed, second, range(2)), fit(model, optimizer, range(2)), 0)
    with pytest.raises(up.CheckpointError, match="'base.weight' was left out"):
        ut.Optimizer(lora(seed=1), up.AdamW()).restore(path)
    with pytest.raises(up.CheckpointError, match="frozen=False"):
        up.load(path)


def test_a_checkpoint_wakes_what_had_been_unfrozen(path):
    optimizer = ut.Optimizer(model := lora(), up.AdamW())
    fit(model, optimizer, [0])
    fit(model.requires_grad_(False), optimizer, [])
    model.base.requires_grad_(True)
    optimizer.add_param_group({"params": model.base.parameters(), "lr": 0.5})
    fit(model, optimizer, [1])
    optimizer.save(path)
    (second := ut.Optimizer(lora(), up.AdamW())).restore(path)
    assert [second.inner.step_count(x) for x in ("base.bias", "adapter.bias")] == [1, 1]
    assert second.inner.learning_rate("base.bias") == 0.5 and second.inner.iteration == 2


def test_overlaps_are_refused_and_identical_memory_is_one_parameter():
    memory = torch.zeros(3, 2)
    with pytest.raises(up.LayoutError, match="'0' and '1' overlap"):
        ut.Optimizer([nn.Parameter(memory[:2]), nn.Parameter(memory[1:])], up.Sgd())
    for views, moved in (((memory, memory), -2), ((memory[:, 0], memory[:, 1]), -3)):
        optimizer = ut.Optimizer(params := [*map(nn.Parameter, views)], up.Sgd(learning_rate=1))
        sum(x.sum() for x in params).backward()
        optimizer.step()
        assert (memory == moved).all()


def test_zero_grad_clears_what_the_config_freezes_but_not_other_optimizers_gradients():
    model = Net()
    frozen = {"updater": up.Sgd(), "groups": [{"match": "norm.*", "frozen": True}]}
    for optimizer, cleared in (
        (ut.from_torch(model, torch.optim.SGD(model.conv.parameters())), False),
        (ut.Optimizer(model, frozen), True),
    ):
        model(0).backward()
        optimizer.zero_grad()
        assert model.conv.weight.grad is None and (model.norm.bias.grad is None) == cleared


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"updater": {"type": "Adamm"}}, "Adamm"),
        ({"state_dtype": "4bit"}, "4bit"),
        ({"learning_rate_scale": "half"}, "half"),
        ({"betas": (2, 0.5)}, "beta1"),
        ({"differentiable": True}, "differentiable"),
        ({"lr": -1}, "-1"),
    ],
)
def test_what_a_group_cannot_say_raises_and_changes_nothing(values, message):
    model = Net()
    with pytest.raises(up.ConfigError, match=message):
        ut.Optimizer([{"params": model.parameters(), **values}], up.AdamW())
    optimizer = ut.Optimizer(model.conv.parameters(), up.AdamW())
    with pytest.raises(up.ConfigError, match=message):
        optimizer.add_param_group({"params": model.norm.parameters(), **values})
    assert len(optimizer.param_groups) == len(optimizer.inner.layout) == 1
    optimizer.param_groups[0].update(values)
    with pytest.raises(up.ConfigError, match=message):
        fit(model, optimizer, [0])
    assert optimizer.inner.iteration == 0


def test_a_gradient_whose_memory_was_freed_is_refused():
    optimizer = ut.Optimizer([weight := nn.Parameter(torch.ones(2))], up.Sgd())
    weight.grad = torch.ones(3)[1:]
    optimizer.step()
    weight.grad.untyped_storage().resize_(0)
    with pytest.raises(up.GradientError, match="storage was freed"):
        optimizer.step()


def test_state_that_does_not_fit_is_refused():
    fit(model := Net(), optimizer := ut.Optimizer(model, up.AdamW()), [0])
    state = optimizer.state[model.first.bias]
    assert state["m"] is state["exp_avg"] and "v" in state
    state["m"] = torch.ones(5)
    with pytest.raises(up.LayoutError, match="'exp_avg' of 'first.bias': expected the shape"):
        optimizer.step()
    state["m"] = torch.ones(4)
    model.norm.bias.data = torch.zeros(5).double()
    with pytest.raises(up.LayoutError, match="rebuild"):
        optimizer.step()


CONFIGS = {
    name: {
        "updater": up.AdamW(learning_rate=up.Exponential(initial_value=0.1, gamma=0.9)),
        "groups": [{"ndim": 2, "updater": rule().to_dict()}],
        "accumulate": 2,
        "ema": {},
        "state_dtype": "bfloat16",
    }
    for name, rule in RULES.items()
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_state_dict_resumes_every_rule_exactly(config, monkeypatch):
    monkeypatch.setenv("UPDATERS_BACKEND", "reference")  # the subject is not worth compiling for
    fit(model := Net().bfloat16(), optimizer := ut.Optimizer(model, config), range(5))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    second = ut.Optimizer(resumed := copy.deepcopy(model), config)
    assert not second.state_dict()["state"] and second.state  # as get_state_dict asks
    assert {*second.state_dict()["state"][0]} == {*optimizer.state_dict()["state"][0]}
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(fit(resumed, second, range(5, 8)), fit(model, optimizer, range(5, 8)), 0)
    assert (second.inner.evaluation_params().flat == optimizer.inner.evaluation_params().flat).all()


@pytest.mark.parametrize("limit", [0, 2**20])
def test_a_held_state_dict_keeps_its_moment(limit, monkeypatch):
    monkeypatch.setattr("updaters.interop.torch.state_dict.COPIED_BELOW", limit)
    optimizer = ut.Optimizer(model := Net(), up.Adam())
    live = optimizer.state[model.conv.weight]["exp_avg"]
    fresh, weights = optimizer.state_dict(), copy.deepcopy(model.state_dict())
    assert (fresh["state"][0]["exp_avg"].data_ptr() == live.data_ptr()) == (limit == 0)
    first = copy.deepcopy(fit(model, optimizer, range(3)))
    for _ in range(2):
        model.load_state_dict(weights)
        optimizer.load_state_dict(fresh)
        assert optimizer.inner.iteration == 0
        assert_same(fit(model, optimizer, range(3)), first, 0)


def test_hooks_run_and_notes_in_the_state_are_kept(path):
    optimizer, calls = ut.Optimizer(model := Net(), up.Adam()), []
    optimizer.register_state_dict_pre_hook(lambda o: calls.append("take"))
    optimizer.register_state_dict_post_hook(lambda o, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda o, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda o: calls.append("loaded"))
    optimizer.state[model.first.bias]["mask"] = torch.ones(2)
    optimizer.state["count"] = 3
    optimizer.save(path)
    saved = optimizer.state_dict()
    for load in (lambda: optimizer.load_state_dict(saved), lambda: optimizer.restore(path)):
        del optimizer.state[model.first.bias]["mask"], optimizer.state["count"]
        load()
        assert optimizer.rebuild(model)[0].state["count"] == 3
        assert optimizer.state[model.first.bias]["mask"].tolist() == [1, 1]
    optimizer.register_step_pre_hook(lambda o, arguments, options: calls.append(options))
    optimizer.register_step_post_hook(lambda o, *_: calls.append(o.report.iteration))
    with torch.profiler.profile() as profile:
        optimizer.step(batch_size=2)
    assert calls == ["take", "loaded", {"batch_size": 2}, 1]
    assert "Optimizer.step#Optimizer.step" in {event.name for event in profile.events()}


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("through", ["state_dict", "checkpoint"])
def test_a_schedule_free_run_resumes_from_either_mode(mode, through, path):
    config = up.ScheduleFreeAdamW(learning_rate=0.1)
    fit(unbroken := Net(), ut.Optimizer(unbroken, config), range(6))
    fit(model := Net(), optimizer := ut.Optimizer(model, config), range(3))
    average, before = optimizer.inner.evaluation_params()["norm.bias"], model.norm.bias.tolist()
    getattr(optimizer, mode)()
    assert model.norm.bias.tolist() == (average.tolist() if mode == "eval" else before) != [0] * 4
    second = ut.Optimizer(resumed := Net(), config)
    if through == "checkpoint":
        optimizer.save(path)
        second.restore(path)
    else:
        second.load_state_dict(optimizer.state_dict())
        resumed.load_state_dict(model.state_dict())
    second.train()
    assert_same(fit(resumed, second, range(3, 6)), unbroken, 0)
    second.eval()
    with pytest.raises(up.UpdatersError, match="optimizer.train()"):
        second.step()


def test_the_report_follows_a_grad_scaler_and_the_scheduler_the_config():
    rate = up.Linear(initial_value=0.4, steps=4)
    optimizer = ut.Optimizer(model := Net().float(), up.Sgd(learning_rate=rate))
    scaler, scheduler, seen = torch.amp.GradScaler("cpu"), optimizer.scheduler(), []
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model(0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        seen.append((*optimizer.report[1:], *scheduler.get_last_lr()))
    assert seen == [
        (False, 1, True, pytest.approx(0.3)),
        (True, 1, False, pytest.approx(0.3)),
        (False, 2, True, 0.2),
    ]


def test_on_config_change_serves_callers_that_pass_no_options(tmp_path):
    fit(model := Net(), old := ut.Optimizer(model, up.Adam(beta1=0.5)), [0])
    up.Checkpoints(tmp_path).save(old)
    for winner, beta1 in (("saved", 0.5), ("current", 0.9)):
        for load in (
            lambda o: o.load_state_dict(old.state_dict()),
            up.Checkpoints(tmp_path).restore_latest,
        ):
            load(new := ut.Optimizer(model, up.Adam(), on_config_change=winner))
            assert new.param_groups[0]["betas"][0] == new.inner.config.updater.beta1 == beta1
            assert new.inner.iteration == 1


class Counting(nn.Linear):
    seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen


def test_names_and_extra_state_do_not_depend_on_wrappers(path):
    def make(wrap):
        return nn.Sequential(wrap(nn.Sequential(Counting(2, 2), nn.BatchNorm1d(2))))

    for wrap, old in (
        (lambda x: torch.compile(x, backend="eager"), "0._orig_mod."),
        (checkpoint_wrapper, "0._checkpoint_wrapped_module."),
        (nn.DataParallel, "0.module."),
    ):
        config = {"updater": up.Adam(), "groups": [{"match": old + "0.bias", "frozen": True}]}
        optimizer = ut.Optimizer(model := make(wrap), config)
        assert list(optimizer.inner.layout) == ["0.0.weight", "0.0.bias", "0.1.weight", "0.1.bias"]
        assert optimizer.inner.layout[old + "0.bias"].frozen
        model.get_submodule(old + "0").seen = {"counts": torch.arange(2), "name": "a"}
        model(torch.randn(3, 2))
        optimizer.save(path)
        ut.Optimizer(plain := make(lambda x: x), up.Adam()).restore(path, config="saved")
        assert (
            plain[0][0].seen["counts"].tolist() == [0, 1] and plain[0][1].num_batches_tracked == 1
        )
    plain[0][0].seen = os.getcwd
    with pytest.raises(up.CheckpointError, match=r"state_dict\['0.0._extra_state'\]"):
        ut.Optimizer(plain, up.Adam()).save(path)
    with pytest.raises(up.CheckpointError, match="running_mean.*model=model"):
        ut.Optimizer(plain.parameters(), up.Adam()).save(path)


def test_the_advice_for_a_changed_model_works(path):
    def grow(model):
        model.norm.bias.data = torch.cat([model.norm.bias.data, torch.zeros(1)])
        return model

    fit(model := Net(), optimizer := ut.Optimizer(model, up.Adam()), range(2))
    optimizer.save(path)
    with pytest.raises(up.CheckpointError, match=r"as it was saved.*optimizer.rebuild\(model\)"):
        ut.Optimizer(grow(Net()), up.Adam()).restore(path)
    (second := ut.Optimizer(changed := Net(), up.Adam())).restore(path)
    second, _ = second.rebuild(grow(changed), rows={"norm.bias": [0, 1, 2, 3, -1]})
    expected = [*optimizer.state[model.norm.bias]["exp_avg"].tolist(), 0]
    assert second.state[changed.norm.bias]["exp_avg"].tolist() == expected
