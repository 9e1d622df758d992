"""`attach` under Trainer, TRL and Lightning, and our classes under their callers (make test-trainers)."""

import json

import pytest
import torch
from helpers import ROOT, python, torchrun
from torch import nn

import updaters as up
from updaters.interop import torch as ut

pytestmark = pytest.mark.trainers


@pytest.fixture
def w():
    import attach_worker

    return attach_worker


def same(first, second, tolerance=0):
    torch.testing.assert_close(first, second, rtol=100 * tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "options", [{}, {"sft": True}, {"late": True}], ids=["Trainer", "TRL", "model_init"]
)
def test_a_trainer_follows_torch_and_resumes_in_mid_epoch(w, tmp_path, options):
    w.compare_trainers(tmp_path, **options)


def test_lightning_follows_torch_and_resumes_in_mid_epoch(w, tmp_path):
    w.compare_lightning(tmp_path)


@pytest.mark.parametrize("kind", ["trainer", "sft", "fsdp", "freed", "lightning"])
def test_on_two_processes(tmp_path, kind):
    torchrun(2, "tests/workers/attach_worker.py", tmp_path, kind)


@pytest.mark.parametrize("is_ours_first", [True, False])
@pytest.mark.parametrize("has_schedule", [True, False])
def test_a_folder_goes_between_attach_and_a_stock_trainer(w, tmp_path, is_ours_first, has_schedule):
    def trainer(is_ours, stop):
        made = w.trainer_of(tmp_path, stop=stop, **w.AS_ARGUMENTS)
        return w.attach(made, w.CONFIG if has_schedule else up.AdamW()) if is_ours else made

    expected = w.trained(w.trainer_of(tmp_path / "torch", **w.AS_ARGUMENTS))
    w.trained(trainer(is_ours_first, True))
    same(w.trained(trainer(not is_ours_first, False), True), expected, 1e-6)


def test_freed_gradients_under_either_trainer(w, tmp_path, monkeypatch):
    w.compare_freed(tmp_path, activation_checkpointing=True)
    with pytest.raises(up.ConfigError, match="cannot add up 2 batches"):
        w.attach(w.trainer_of(tmp_path), w.CONFIG, gradients="8bit")
    config = w.CONFIG | {"clip": None}
    expected = w.fitted(tmp_path, config).state_dict()
    monkeypatch.setattr(w.Module, "gradients", "release")
    same(w.fitted(tmp_path, config).state_dict(), expected)
    with pytest.raises(up.ConfigError, match="GlobalNorm"):
        w.fitted(tmp_path, config, gradient_clip_val=1)


def test_what_a_config_lacks_comes_from_the_arguments(w, tmp_path):
    given = {"learning_rate": 0.002, "weight_decay": 0.3, "adam_beta2": 0.9, "warmup_steps": 2}
    ours = w.trainer_of(tmp_path, gradient_accumulation_steps=1, **given)
    w.attach(ours, {"updater": {"type": "AdamW"}, "accumulate": 2})
    same(w.trained(ours), w.trained(w.trainer_of(tmp_path, **given)), 1e-6)


@pytest.mark.parametrize(("arguments", "changes", "message"), [
    ({"learning_rate": 2e-5}, {}, "learning_rate=2e-05.*peaks at 0.01"),
    ({"weight_decay": 0.2}, {}, 'weight_decay=0.2.*"weight_decay": 0.1'),
    ({"max_grad_norm": 2}, {}, 'max_grad_norm=2.*"max_norm": 0.5'),
    ({"optim": "adafactor"}, {}, "optim='adafactor'.*AdamW"),
    ({"warmup_steps": 2}, {}, "warmup_steps=2.*WarmupCosine"),
    ({"lr_scheduler_type": "constant"}, {}, "lr_scheduler_type='constant'.*WarmupCosine"),
    ({}, {"accumulate": 3}, 'gradient_accumulation_steps=2.*"accumulate": 3'),
    ({}, {"updater.learning_rate.total_steps": 10}, "18 steps.*reaches 0"),
    ({}, {"plateau": {}}, "eval_strategy"),
])  # fmt: skip
def test_a_contradiction_names_both_sides_before_any_step(w, tmp_path, arguments, changes, message):
    trainer, config = w.trainer_of(tmp_path, **arguments), up.TrainingConfig.parse(w.CONFIG)
    with pytest.raises(up.ConfigError, match=message):
        w.attach(trainer, config.override(changes)).train()
    assert trainer.state.global_step == 0


def test_a_trainer_tells_of_epochs_and_metrics_and_logs_the_true_rates(w, tmp_path):
    rate = up.Exponential(initial_value=1e-9, gamma=0.5, schedule_type="epoch")
    plateau = {"monitor": "val_loss", "window_size": 1, "patience": 1, "decay_factor": 0.1}
    config = {"updater": up.Sgd(learning_rate=rate), "plateau": plateau}
    options = {
        "eval_strategy": "epoch",
        "save_steps": 6,
    }  # a save that comes before its epoch's end
    w.trained(
        w.attach(w.trainer_of(tmp_path / "a", stop=True, save_strategy="epoch", **options), config)
    )
    resumed = w.trained(w.attach(w.trainer_of(tmp_path / "a", **options), config), True)
    for _, logs in (resumed, w.trained(w.attach(w.trainer_of(tmp_path, **options), config))):
        assert [x * 1e9 for x, _ in logs] == pytest.approx([1] * 6 + [0.5] * 6 + [0.025] * 6)


@pytest.mark.parametrize("config", [
    {"updater": up.AdamW(learning_rate=0.05), "ema": {"decay": 0.9}},
    {"updater": up.ScheduleFreeAdamW(learning_rate=0.05)},
], ids=["ema", "schedule-free"])  # fmt: skip
def test_a_trainer_evaluates_and_exports_the_evaluation_weights(w, tmp_path, config):
    from safetensors.torch import load_file

    wanted = {}

    class Note(w.hf.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            wanted[state.global_step] = optimizer.optimizer.inner.evaluation_params()

    def holds(folder, step):
        saved = load_file(folder / "model.safetensors")
        return all((x.numpy() == wanted[step][name]).all() for name, x in saved.items())

    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    trainer = w.attach(w.trainer_of(tmp_path, eval_strategy="steps", eval_steps=4, **best), config)
    trainer.add_callback(Note())
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert holds(tmp_path / "checkpoint-18", 18) and holds(tmp_path / "final", 4)
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    unbroken = w.trained(w.attach(w.trainer_of(tmp_path / "a", save_strategy="no"), config))
    resumed = w.trained(
        w.attach(w.trainer_of(tmp_path / "b"), config), str(tmp_path / "checkpoint-4")
    )
    same(resumed, unbroken)


def test_lightning_validates_and_saves_the_average_and_hears_of_the_loop(w, tmp_path):
    rate = up.Exponential(initial_value=0.1, gamma=0.5, schedule_type="epoch")
    plateau = {"window_size": 1, "patience": 1, "decay_factor": 0.1}
    config = {"updater": up.Sgd(learning_rate=rate), "ema": {"decay": 0.5}, "plateau": plateau}
    module, by_hand, averages = w.fitted(tmp_path, config), w.Module(), []
    average = (bias := by_hand.net[2].bias).item()
    for step in range(18):
        by_hand.loss(10 * step).backward()
        torch.optim.SGD(by_hand.parameters(), (0.1, 0.05, 0.0025)[step // 6]).step()
        by_hand.zero_grad()
        averages.append(average := (average + bias.item()) / 2)
    assert module.validated == pytest.approx(averages[5::6], abs=1e-12)
    saved = w.Module.load_from_checkpoint(tmp_path / "step=4.ckpt")
    assert [x.net[2].bias.item() for x in (saved, module)] == pytest.approx(
        averages[3::14], abs=1e-12
    )


@pytest.mark.parametrize(("options", "changes", "message"), [
    ({"gradient_clip_val": 2}, {}, 'gradient_clip_val=2.*"max_norm": 0.5'),
    ({"accumulate_grad_batches": 2}, {"accumulate": 3}, "accumulate_grad_batches=2"),
    ({}, {"updater.learning_rate.total_steps": 10}, "18 steps.*reaches 0"),
    ({"max_epochs": -1}, {}, "for_steps"),
])  # fmt: skip
def test_lightning_refuses_a_contradiction(w, tmp_path, options, changes, message):
    with pytest.raises(up.ConfigError, match=message):
        w.fitted(tmp_path, up.TrainingConfig.parse(w.CONFIG).override(changes), **options)


@pytest.mark.parametrize("how", ["mapping", "path", "class"])
def test_lightnings_command_line(w, tmp_path, monkeypatch, how):
    from lightning.pytorch.cli import LightningCLI

    def run(**fields):
        trainer = {
            "max_epochs": 1,
            "accelerator": "cpu",
            "logger": False,
            "enable_checkpointing": False,
        }
        (tmp_path / "run.yaml").write_text(json.dumps({"trainer": trainer, **fields}))
        return LightningCLI(
            w.Module, save_config_callback=None, args=["fit", "-c", "run.yaml"]
        ).model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["run"])
    if how == "class":
        given = {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-4}
        ours, expected = (
            run(optimizer={"class_path": f"{library}.AdamW", "init_args": given})
            for library in ("updaters.interop.torch", "torch.optim")
        )
        assert type(ours.trainer.optimizers[0]) is ut.AdamW
    else:
        (tmp_path / "config.json").write_text(json.dumps(w.CONFIG))
        ours = run(model={"config": w.CONFIG if how == "mapping" else "config.json"})
        expected = w.fitted(tmp_path, w.CONFIG, max_epochs=1)
    same(ours.state_dict(), expected.state_dict(), 1e-12)


def stepped(model, optimizer):
    for seed in range(3):
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight) if weight.requires_grad else None
        optimizer.step()
    return model.state_dict()


def by_trainer(w, kind, folder):
    trainer = w.trainer_of(folder, weight_decay=0.1)
    trainer.optimizer_cls_and_kwargs = kind, {"lr": 0.01}
    return w.trained(trainer)


def by_skorch(w, kind, folder):
    import skorch

    net = skorch.NeuralNetRegressor(
        w.Module().net, optimizer=kind, lr=0.01, max_epochs=2, train_split=None, verbose=0,
        optimizer__weight_decay=0.1, optimizer__param_groups=[("0.*", {"lr": 0.1})],
    )  # fmt: skip
    x = torch.arange(24.0).double().view(8, 3).sin()
    net.fit(x, x[:, :1]).set_params(lr=0.03)
    return net.partial_fit(x, x[:, :1]).module_.state_dict()


def by_lora_plus(w, kind, folder):
    from peft.optimizers import create_loraplus_optimizer

    model = w.peft.get_peft_model(w.language_model(), w.peft.LoraConfig(r=2))
    return stepped(model, create_loraplus_optimizer(model, kind, lr=0.01, loraplus_lr_ratio=4))


def by_timm(w, kind, folder):
    import timm.optim
    import timm.scheduler

    torch.manual_seed(0)
    model = timm.create_model("test_vit").double()
    name = kind.__module__.replace(".", "").lower()
    timm.optim._optim_factory.default_registry.register(timm.optim.OptimInfo(name, kind))
    optimizer = timm.optim.create_optimizer_v2(model, name, 0.01, weight_decay=0.1, layer_decay=0.5)
    timm.scheduler.CosineLRScheduler(optimizer, 10).step(3)
    return stepped(model, optimizer)


def by_hydra(w, kind, folder):
    from hydra.utils import instantiate

    library = "torch.optim" if kind is torch.optim.AdamW else "updaters.interop.torch"
    make = instantiate({"_target_": f"{library}.AdamW", "_partial_": True, "betas": [0.5, 0.9]})
    return stepped(model := w.Module(), make(params=model.parameters()))


@pytest.mark.parametrize("caller", [by_trainer, by_skorch, by_lora_plus, by_timm, by_hydra])
def test_our_class_goes_where_torchs_does(w, tmp_path, caller):
    same(caller(w, ut.AdamW, tmp_path), caller(w, torch.optim.AdamW, tmp_path), 1e-9)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit"])
def test_bitsandbytes_state_loads_decoded(name):
    import bitsandbytes as bnb

    torch.manual_seed(0)
    theirs = getattr(bnb.optim, name)((model := nn.Linear(100, 70)).parameters(), 0.01)
    stepped(model, theirs)
    (ours := ut.AdamW(model.parameters())).load_state_dict(theirs.state_dict())
    assert ours.inner.learning_rate("0") == 0.01 and ours.inner.step_count("0") == 3
    for weight in model.parameters():
        own = theirs.state[weight]
        for number, key in ((1, "exp_avg"), (2, "exp_avg_sq")):
            if (expected := own[f"state{number}"]).dtype == torch.uint8:
                tables = {"absmax": own[f"absmax{number}"], "code": own[f"qmap{number}"]}
                expected = bnb.functional.dequantize_blockwise(expected, **tables, blocksize=256)
            same(ours.state[weight][key], expected, 1e-9)


def test_neither_trainer_is_imported_unasked():
    loaded = "assert not {'transformers', 'lightning'} & sys.modules.keys()"
    python("-c", f"import sys, updaters, updaters.interop.torch; {loaded}", cwd=ROOT)
