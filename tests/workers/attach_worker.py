"""Trainer, TRL and Lightning under `attach`, beside the same runs on torch's AdamW."""

import os
import sys
from pathlib import Path

import accelerate
import lightning
import peft
import pytest
import torch
import transformers as hf
from torch import nn

import updaters as up
from updaters.interop import lightning as ul
from updaters.interop.transformers import attach

TOKENS = torch.randint(50, (24, 8), generator=torch.Generator().manual_seed(1))
DATA = [{"input_ids": x, "labels": x} for x in TOKENS]
RATE = {"type": "WarmupCosine", "peak": 0.01, "warmup_share": 0.25, "total_steps": "auto"}
CONFIG = {
    "updater": {"type": "AdamW", "learning_rate": RATE, "weight_decay": 0.1},
    "groups": [{"ndim": 1, "optional": True, "updater": {"weight_decay": 0}}],
    "clip": {"type": "GlobalNorm", "max_norm": 0.5},
}
AS_ARGUMENTS = {
    "learning_rate": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.5, "lr_scheduler_type": "cosine",
    "warmup_steps": 0.25,
}  # fmt: skip


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2)).double()


class Stop(hf.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def trainer_of(folder, sft=False, stop=False, late=False, fsdp=False, **arguments):
    """It saves at step 4, which is in the middle of an epoch on one process and on two."""
    arguments = {
        "num_train_epochs": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2,
        "save_steps": 4, "logging_steps": 1, "use_cpu": True, "report_to": "none", "disable_tqdm": True,
        "ddp_find_unused_parameters": False, **arguments,
    }  # fmt: skip
    shared = {"train_dataset": DATA, "eval_dataset": DATA[:8], "callbacks": [Stop()] * stop}
    if not sft:
        model = {"model_init": language_model} if late else {"model": language_model()}
        trainer = hf.Trainer(args=hf.TrainingArguments(folder, **arguments), **model, **shared)
        return with_fsdp2(trainer) if fsdp else trainer
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(x): x for x in range(50)}, "0"))
    shared |= dict.fromkeys(
        ("train_dataset", "eval_dataset"),
        datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}),
    )
    return trl.SFTTrainer(
        language_model(), trl.SFTConfig(folder, bf16=False, **arguments), **shared,
        processing_class=hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2"),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
    )  # fmt: skip


def with_fsdp2(trainer):
    """accelerate turns it on only for a GPU, though it works on gloo."""
    state, trainer.is_fsdp_enabled = trainer.accelerator.state, True
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
    )
    return trainer


def trained(trainer, resume=None):
    """The weights, and the logged rates and norms."""
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.wait_for_everyone()
    assert trainer.is_fsdp_enabled == hasattr(next(trainer.model.parameters()), "full_tensor")
    weights = [getattr(x, "full_tensor", x.detach)() for x in trainer.model.parameters()]
    logs = [x for x in trainer.state.log_history if "loss" in x]
    return weights, [(x["learning_rate"], x["grad_norm"]) for x in logs]


def compare_trainers(folder, **options):
    expected = trained(trainer_of(folder / "torch", **options, **AS_ARGUMENTS))
    unbroken = trained(attach(trainer_of(folder / "unbroken", **options), CONFIG))
    torch.testing.assert_close(unbroken, expected, rtol=1e-4, atol=1e-6)  # torch's clip adds 1e-6
    trained(attach(trainer_of(folder / "ours", stop=True, **options), CONFIG))
    resumed = trained(attach(trainer_of(folder / "ours", **options), CONFIG), True)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def compare_freed(folder, **options):
    """Under `gradients=`, beside the same run that keeps them."""

    def run(mode, config, **arguments):
        arguments |= {"gradient_accumulation_steps": 1, "max_grad_norm": 0, "save_strategy": "no"}
        trainer = attach(trainer_of(folder, **arguments, **options), config, gradients=mode)
        trainer.add_callback(Freed()) if mode != "keep" else None
        return trained(trainer)

    unclipped = CONFIG | {"clip": None}
    torch.testing.assert_close(
        run("release", unclipped)[0], run("keep", unclipped)[0], rtol=0, atol=0
    )
    # One step of SGD moves a weight by its gradient, which a code holds to 1 part in 16.
    start, plain = [*language_model().parameters()], CONFIG | {"updater": up.Sgd(), "groups": []}
    (coded, logs), (exact, exact_logs) = (run(x, plain, max_steps=1) for x in ("8bit", "keep"))
    torch.testing.assert_close(logs, exact_logs)
    for before, found, expected in zip(start, coded, exact, strict=True):
        below_range = (expected - before).abs().max().item() * 2**-15
        torch.testing.assert_close(found - before, expected - before, rtol=1 / 16, atol=below_range)


class Freed(hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        assert all(x.grad is None for x in model.parameters())


class Module(lightning.LightningModule):
    """Its batch goes by the step, since Lightning does not resume a plain loader in mid-epoch."""

    gradients = "keep"

    def __init__(self, config: dict | str | None = None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        self.config, self.validated = config, []

    def loss(self, seed):
        x = torch.randn(4, 3, generator=torch.Generator().manual_seed(seed)).double()
        return (self.net(x) - 1).square().mean()

    def training_step(self, _):
        return self.loss(10 * self.global_step + self.global_rank)

    def validation_step(self, _):
        self.validated.append(self.net[2].bias.item())
        self.log("val_loss", 1.0 + self.global_rank)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(6))

    def val_dataloader(self):
        return torch.utils.data.DataLoader(range(2), 2)

    def configure_optimizers(self):
        if self.config is not None:
            return ul.attach(self, self.config, gradients=self.gradients)
        groups = [
            {"params": [x for x in self.parameters() if x.ndim == n], "weight_decay": decay}
            for n, decay in ((2, 0.1), (1, 0))
        ]
        optimizer, steps = torch.optim.AdamW(groups, 0.01), self.trainer.estimated_stepping_batches
        scheduler = hf.get_cosine_schedule_with_warmup(optimizer, -(-steps // 4), steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fitted(folder, config, resume=None, **options):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=4
    )
    trainer = lightning.Trainer(**{
        "max_epochs": 3, "accelerator": "cpu", "devices": int(os.environ.get("WORLD_SIZE", 1)),
        "logger": False, "enable_progress_bar": False, "enable_model_summary": False, "callbacks": [saving],
        "num_sanity_val_steps": 0, **options,
    })  # fmt: skip
    trainer.fit(module := Module(config), ckpt_path=resume)
    trainer.strategy.barrier()
    return module


def compare_lightning(folder):
    expected = fitted(folder / "torch", None, gradient_clip_val=0.5).state_dict()
    torch.testing.assert_close(
        fitted(folder / "plain", CONFIG).state_dict(), expected, rtol=0, atol=1e-6
    )
    config = CONFIG | {"ema": {"decay": 0.5}, "plateau": {"window_size": 1, "patience": 1}}
    unbroken = fitted(folder / "ours", config).state_dict()
    resumed = fitted(folder / "resumed", config, folder / "ours" / "step=4.ckpt").state_dict()
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


if __name__ == "__main__":
    folder, kind = Path(sys.argv[1]), sys.argv[2]
    if kind == "lightning":
        compare_lightning(folder)
    elif kind == "freed":
        with pytest.raises(up.ConfigError, match="DistributedDataParallel"):
            compare_freed(folder)
        compare_freed(folder, fsdp=True)
    else:
        compare_trainers(folder, sft=kind == "sft", fsdp=kind == "fsdp")
    assert torch.distributed.get_world_size() == 2
