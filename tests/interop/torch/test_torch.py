import copy
import io
from functools import partial

import numpy as np
import pytest
from helpers import fingerprint
from torch_models import Lookup, Net, assert_same, fit

import updaters as up
from updaters.training.run import run_of

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim
ut = pytest.importorskip("updaters.interop.torch")


@pytest.mark.parametrize("clear", ["optimizer", "optimizer in place", "model", "model in place"])
def test_it_is_a_drop_in_for_adamw(clear, backend):
    ours, theirs = Net(), Net()
    optimizer = ut.Optimizer(ours, up.AdamW(learning_rate=0.01))
    for model, each in ((ours, optimizer), (theirs, optim.AdamW(theirs.parameters(), 0.01))):
        for step in range(5):
            (each if clear.startswith("optimizer") else model).zero_grad(
                set_to_none="place" not in clear
            )

            def closure(model=model, step=step):
                (loss := model(step)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                return loss

            assert each.step(closure) > 0
    assert_same(ours, theirs)
    assert (
        isinstance(optimizer, optim.Optimizer) and optimizer.inner.step_count("unused.weight") == 0
    )
    assert optimizer.inner.params.flat.ctypes.data == ours.conv.weight.data_ptr()
    assert ours.conv.weight.stride() == theirs.conv.weight.stride()


SCHEDULERS = {
    "step": lambda o: optim.lr_scheduler.StepLR(o, 2, 0.5),
    "warmup": lambda o: optim.lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "one cycle": lambda o: optim.lr_scheduler.OneCycleLR(o, [0.1, 0.01], total_steps=9),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("through", ["state_dict", "checkpoint"])
def test_torchs_schedulers_drive_it_across_a_resume(schedule, through, path):
    config = {
        "updater": up.AdamW(learning_rate=0.02),
        "groups": [{"ndim": 1, "learning_rate_scale": 0.5}],
    }
    theirs = Net()
    groups = [
        {"params": [p for p in theirs.parameters() if (p.ndim == 1) == flat], "lr": lr}
        for flat, lr in ((False, 0.02), (True, 0.01))
    ]
    fit(theirs, reference := optim.AdamW(groups), range(8), schedule(reference))

    model = Net()
    fit(model, optimizer := ut.Optimizer(model, config), range(4), scheduler := schedule(optimizer))
    resumed = Net()
    second = ut.Optimizer(resumed, config)
    second_scheduler = schedule(second)
    if through == "checkpoint":
        optimizer.save(path)
        second.restore(path)
    else:
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        resumed.load_state_dict(weights)
        second.load_state_dict(state)
    second_scheduler.load_state_dict(scheduler.state_dict())
    assert_same(fit(resumed, second, range(4, 8), second_scheduler), theirs)


def test_a_configs_schedule_shows_in_the_groups_and_tolerates_only_a_constant_scheduler():
    config = up.Sgd(learning_rate=up.Linear(initial_value=0.4, steps=4))
    optimizer = ut.Optimizer(model := Net(), config)
    fit(model, optimizer, range(2), optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1))
    fit(model, optimizer, [2])
    assert optimizer.param_groups[0]["lr"] == 0.1
    optimizer.param_groups[0]["lr"] = 0.123
    with pytest.raises(up.ConfigError, match="Use one of the two"):
        optimizer.step()


def test_a_store_saves_and_restores_the_models_buffers(tmp_path):
    store, model, resumed = (
        up.Checkpoints(tmp_path),
        Net(),
        Net().to(memory_format=torch.contiguous_format),
    )
    fit(model, optimizer := ut.Optimizer(model, up.Adam()), range(3))
    store.save(optimizer)
    assert store.restore_latest(ut.Optimizer(resumed, up.Adam()))
    assert_same(resumed, model, 0)
    resumed.norm.register_buffer("more", torch.ones(1))
    with pytest.raises(up.CheckpointError, match="'norm.more'"):
        store.restore_latest(ut.Optimizer(resumed, up.Adam()))


def test_state_dicts_match_by_name_and_never_silently_change_the_config():
    model = Net()
    fit(model, optimizer := ut.Optimizer(model, up.Adam()), range(2))
    reordered = ut.Optimizer(
        [(n, p.detach().clone()) for n, p in reversed(list(model.named_parameters()))], up.Adam()
    )
    with pytest.raises(up.CheckpointError, match="tied"):
        reordered.load_state_dict(optimizer.state_dict())
    other = ut.Optimizer(copy.deepcopy(model), up.Adam(beta1=0.5))
    with pytest.raises(up.CheckpointError, match="beta1"):
        other.load_state_dict(optimizer.state_dict())
    other.load_state_dict(optimizer.state_dict(), config="saved")
    assert fingerprint(other.inner) == fingerprint(optimizer.inner)
    with pytest.raises(up.CheckpointError, match="from_torch"):
        fit(model, theirs := optim.Adagrad(model.parameters()), [0])
        other.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: model.load_state_dict(Net().state_dict(), assign=True),
        lambda model: setattr(model, "conv", Net().conv),
    ],
)
def test_a_replaced_parameter_is_an_error(replace, path):
    fit(model := Net(), optimizer := ut.Optimizer(model, up.Adam()), [0])
    replace(model)
    for action in (lambda: fit(model, optimizer, [1]), lambda: optimizer.save(path)):
        with pytest.raises(up.LayoutError, match="'conv.weight' has been replaced"):
            action()


def test_other_devices_and_swapped_arguments_are_refused():
    with pytest.raises(up.LayoutError, match="'weight' is on meta"):
        ut.Optimizer(nn.Linear(2, 2, device="meta"), up.Adam())
    with pytest.raises(up.LayoutError, match="the model itself"):
        ut.Optimizer({"type": "Adam"}, Net())


def test_autograd_learns_that_a_step_changed_the_weights():
    optimizer = ut.Optimizer(model := Net(), up.Adam())
    (loss := model(0)).backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_large_step_on_torchs_threads_gives_the_same_bits(monkeypatch):
    from updaters.backends.cpu import openmp

    if "OpenMP" not in torch.__config__.parallel_info() or torch.get_num_threads() < 2:
        pytest.skip("torch has no OpenMP threads here")
    results, on_openmp, step = [], [], openmp.step
    monkeypatch.setattr(openmp, "step", lambda *x: on_openmp.append(threads) or step(*x))
    for threads in (1, 64):
        up.set_num_threads(threads)
        torch.manual_seed(0)
        model = nn.Linear(700, 700)
        optimizer = ut.Optimizer(model, {"updater": up.AdamW(), "clip": up.GlobalNorm(max_norm=1)})
        for _ in range(3):
            model.weight.grad = torch.randn(700, 700)
            optimizer.step()
        results.append((fingerprint(optimizer.inner), optimizer.report))
    assert results[0] == results[1] and on_openmp == [64] * 3


def test_a_bfloat16_model_trains_and_a_grown_one_keeps_its_state():
    model = Net().bfloat16()
    before = model(0).item()
    fit(model, optimizer := ut.Optimizer(model, up.AdamW(learning_rate=0.02)), [0] * 20)
    assert model(0).item() < before / 2
    model.more = nn.Linear(1, 1, dtype=torch.bfloat16)
    grown, report = optimizer.rebuild(model)
    assert report.new == ("more.weight", "more.bias")
    fit(model, grown, [0])
    assert grown.inner.step_count("conv.weight") == 21


def in_groups(model, kind):
    if kind is optim.Muon:
        return [model.first.weight]
    first, *rest = model.parameters()
    return [{"params": [first]}, {"params": rest[:-1], "lr": 0.003}] if rest else [first]


HANDOVERS = [
    (optim.SGD, {"weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adam, {"weight_decay": 0.1, "betas": (0.8, 0.9)}),
    (optim.Adam, {"amsgrad": True}),
    (optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.AdamW, {"amsgrad": True, "fused": True}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    (optim.Adadelta, {"rho": 0.8}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (optim.RMSprop, {}),
    (optim.Adamax, {"weight_decay": 0.1}),
    (optim.NAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.RAdam, {}),
    (optim.SparseAdam, {}),
    (optim.Adafactor, {"weight_decay": 0.1}),
    (optim.Muon, {}),
]


@pytest.mark.parametrize(
    ("kind", "options"), HANDOVERS, ids=[kind.__name__ for kind, _ in HANDOVERS]
)
def test_a_run_is_handed_over_and_back(kind, options, monkeypatch):
    # torch's Muon orthogonalises in bfloat16, whose noise would hide a fault of ours.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    unbroken, model = (Lookup() if kind is optim.SparseAdam else Net() for _ in range(2))
    fit(unbroken, kind(in_groups(unbroken, kind), lr=0.01, **options), range(12))
    fit(model, theirs := kind(in_groups(model, kind), lr=0.01, **options), range(4))
    fit(model, ours := ut.from_torch(model, theirs), range(4, 8))
    fit(model, ut.to_torch(ours), range(8, 12))
    # torch's NAdam keeps a product in float32, where we keep it in float64.
    assert_same(model, unbroken, 1e-8 if kind is optim.NAdam else 1e-14)


def test_muon_and_adamw_are_handed_over_together():
    model = Net()
    rest = [p for p in model.parameters() if p is not model.first.weight]
    ours = ut.from_torch(model, [optim.Muon([model.first.weight]), optim.AdamW(rest)])
    fit(model, ours, range(2))
    with pytest.raises(up.ConfigError, match="only="):
        ut.to_torch(ours)
    assert list(ut.to_torch(ours, only=optim.Muon).state) == [model.first.weight]


def test_what_cannot_be_handed_over_is_named():
    model = Net()
    with pytest.raises(up.ConfigError, match="LBFGS"):
        ut.from_torch(model, optim.LBFGS(model.parameters()))
    with pytest.raises(up.ConfigError, match="Lion"):
        ut.to_torch(ut.Optimizer(model, up.Lion()))
    config = {
        "updater": up.Adam(learning_rate=up.Fixed(value=1)),
        "clip": up.GlobalNorm(max_norm=1),
        "ema": {},
    }
    with pytest.raises(up.ConfigError, match="(?s)ema.*Fixed.*GlobalNorm.*raw epsilon"):
        ut.to_torch(ut.Optimizer(model, config))
    drop = ["ema", "schedule", "clip", "epsilon_mode"]
    assert ut.to_torch(ut.Optimizer(model, config), drop=drop).param_groups[0]["lr"] == 1
    with pytest.raises(up.ConfigError, match="no cautious"):
        ut.to_torch(ut.Optimizer(model, up.AdamW(cautious=True)))
    with pytest.raises(up.ConfigError, match="master_weights"):
        ut.to_torch(ut.Optimizer(Net().bfloat16(), up.AdamW()))


def test_an_export_loads_straight_into_the_model(tmp_path):
    safetensors = pytest.importorskip("updaters.interop.safetensors")
    from safetensors.torch import load_file

    model, loaded = Net().bfloat16(), Net().bfloat16()
    fit(model, optimizer := ut.Optimizer(model, up.Adam(learning_rate=0.1)), range(2))
    safetensors.save(optimizer, tmp_path / "a")
    safetensors.save(safetensors.load(tmp_path / "a", up.Sgd()), tmp_path / "b")
    loaded.load_state_dict(load_file(tmp_path / "b"))
    assert_same(loaded, model, 0)
    with pytest.raises(up.CheckpointError, match="no average"):
        safetensors.save(optimizer, tmp_path / "c", average=True)
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-1])
    with pytest.raises(up.CheckpointError, match="as safetensors"):
        safetensors.load(tmp_path / "a", up.Sgd())


def test_a_scheduler_follows_the_run_to_each_new_optimizer_and_is_not_left_behind():
    def start(model):
        optimizer = optim.AdamW(list(model.parameters())[:-1], 0.01)
        return optimizer, optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=13)

    optimizer, scheduler = start(unbroken := Net())
    fit(unbroken, optimizer, range(12), scheduler)
    optimizer, scheduler = start(model := Net())
    fit(model, optimizer, range(3), scheduler)
    moves = (partial(ut.from_torch, model), lambda o, **x: o.rebuild(model, **x)[0], ut.to_torch)
    for first, move in zip((3, 6, 9), moves, strict=True):
        with pytest.raises(up.ConfigError, match="OneCycleLR.*scheduler="):
            move(optimizer)
        optimizer = move(optimizer, scheduler=scheduler)
        fit(model, optimizer, range(first, first + 3), scheduler)
    assert_same(model, unbroken)


def test_a_weight_decay_that_the_rule_lacks_is_refused():
    optimizer = ut.Optimizer(Net(), up.AdaBelief())
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(up.ConfigError, match="'weight_decay' was set"):
        optimizer.step()


def test_a_groups_new_weight_decay_reaches_matrices_and_vectors_and_is_saved(path):
    ours, theirs = Net(), Net()
    optimizer = ut.Optimizer(ours, up.Adafactor())
    for model, each in ((ours, optimizer), (theirs, optim.Adafactor(theirs.parameters()))):
        fit(model, each, range(2))
        each.param_groups[0]["weight_decay"] = 0.5
        fit(model, each, range(2, 4))
    assert_same(ours, theirs)
    optimizer.save(path)
    loaded = up.load(path)
    for each in (loaded, optimizer.inner):
        each.step({name: np.ones(x.shape) for name, x in loaded.layout.items()})
    assert fingerprint(loaded) == fingerprint(optimizer.inner)


def test_new_betas_reach_schedule_frees_evaluation_weights_until_a_config_changes_them(path):
    model = nn.Linear(1, 1).double()
    optimizer = ut.Optimizer(model, up.ScheduleFreeAdamW(learning_rate=0.1))
    for _ in range(3):
        model.bias.grad = torch.ones(1).double()
        optimizer.step()
    optimizer.param_groups[0]["betas"] = (0.5, 0.999)
    y, z = model.bias.item(), optimizer.inner.state["bias"]["z"].item()
    assert optimizer.inner.evaluation_params()["bias"] == pytest.approx(z + (y - z) / 0.5)
    optimizer.save(path)
    loaded = up.load(path)
    for config, beta1 in ((None, 0.5), ({"epsilon": 1}, 0.5), ({"beta1": 0.25}, 0.25)):
        config = config and loaded.config.updater.replace(**config)
        for opt in (loaded.rebuild(loaded.params, config=config)[0], loaded):
            opt.restore(path, config="current")
            opt = opt.rebuild(opt.params, config=config)[0]
            assert opt.evaluation_params()["bias"] == pytest.approx(z + (y - z) / beta1)
    optimizer.param_groups[0]["betas"] = (0.9, 0.999)
    optimizer.save(path)
    assert not run_of(up.load(path)).progress.hyperparameters.fields.entries


def test_from_torch_keeps_a_module_whose_length_is_0(tmp_path):
    class EmptyBank(nn.BatchNorm1d):
        def __len__(self):
            return 0

    model = EmptyBank(2)
    optimizer = ut.from_torch(model, optim.AdamW(model.parameters()))
    optimizer.save(tmp_path / "run.ckpt")
    model.running_mean.fill_(1)
    optimizer.restore(tmp_path / "run.ckpt")
    assert not model.running_mean.any()
