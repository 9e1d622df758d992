"""With a stop and a resume, each trainer ends where it does on torch's AdamW (make test-trainers)."""

from contextlib import nullcontext

import pytest
import torch
from helpers import python, torchrun
from torch import nn

import updaters as up
from updaters.interop import torch as ut

pytestmark = pytest.mark.trainers


def test_trainer_with_a_lora_on_a_bfloat16_base(tmp_path):
    from trainer_worker import compare, plain, train

    # In float32 adapters the last bit can tip a bfloat16 activation, so only float64 can be held tight.
    compare(tmp_path, torch.float64)
    train(tmp_path / "stopped", plain, torch.float32, stop=True)
    resumed = train(tmp_path / "stopped", plain, torch.float32, resume=True)
    unbroken = train(tmp_path / "unbroken", plain, torch.float32)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_trainer_on_two_processes(tmp_path):
    torchrun(2, "tests/workers/trainer_worker.py", tmp_path)
    assert (tmp_path / "plain" / "checkpoint-6" / "optimizer.pt").exists()


@pytest.mark.parametrize("stop", [1, 3])
def test_lightning_with_base_finetuning(tmp_path, stop):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            torch.manual_seed(0)
            self.backbone, self.head, self.make = nn.Linear(3, 4), nn.Linear(4, 1), make
            self.double()

        def training_step(self, batch):
            return (self.head(self.backbone(batch).tanh()) - 1).square().mean()

        def configure_optimizers(self):
            optimizer = self.make(x for x in self.parameters() if x.requires_grad)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    class Unfreeze(lightning.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.backbone)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 2:
                self.unfreeze_and_add_param_group(module.backbone, optimizer)
            elif epoch > 2:  # on resuming, Lightning restores the group but leaves it frozen
                self.make_trainable(module.backbone)

    def fit(make, epochs, resume=None):
        trainer = lightning.Trainer(
            max_epochs=epochs, callbacks=[Unfreeze()], gradient_clip_val=0.5, accelerator="cpu",
            logger=False, enable_checkpointing=False, enable_progress_bar=False, default_root_dir=tmp_path,
        )  # fmt: skip
        batches = torch.utils.data.DataLoader(torch.arange(24.0).double().view(8, 3).sin(), 4)
        trainer.fit(module := Module(make), batches, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.state_dict()

    def ours(params):
        return ut.Optimizer(params, up.AdamW(learning_rate=0.05))

    expected = fit(lambda params: torch.optim.AdamW(params, 0.05), 5)
    fit(ours, stop)
    torch.testing.assert_close(fit(ours, 5, tmp_path / "last.ckpt"), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("is_told", "has_plateau"), [(True, False), (True, True), (False, False)])
def test_lightning_tells_the_config_of_epochs_and_metrics(tmp_path, is_told, has_plateau):
    import lightning

    rate = up.Exponential(initial_value=1, gamma=0.5, schedule_type="epoch")
    plateau = {"window_size": 1, "patience": 1, "decay_factor": 0.25} if has_plateau else None

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            self.log("loss", 1.0)
            return -self.weight

        def configure_optimizers(self):
            optimizer = ut.Optimizer(
                self, {"updater": up.Sgd(learning_rate=rate), "plateau": plateau}
            )
            watching = {"monitor": "loss", "reduce_on_plateau": True} if has_plateau else {}
            if not is_told:
                return optimizer
            return [optimizer], [{"scheduler": optimizer.scheduler(interval="epoch"), **watching}]

    trainer = lightning.Trainer(
        max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False,
        enable_progress_bar=False, default_root_dir=tmp_path,
    )  # fmt: skip
    with nullcontext() if is_told else pytest.raises(up.ConfigError, match="configure_optimizers"):
        trainer.fit(module := Module(), torch.utils.data.DataLoader([0.0, 1.0]))
    assert module.weight == 2 + is_told * 2 * (0.5 + 0.25 * (0.25 if has_plateau else 1))


def test_ddp_and_fsdp2_end_where_torchs_adamw_does(tmp_path):
    for ranks in (2, 3):
        torchrun(ranks, "tests/workers/fsdp_worker.py", tmp_path)
    assert up.load(tmp_path / "fsdp.ckpt").iteration == 3


def test_replicas_save_together_through_delays_kills_and_restarts(tmp_path):
    assert (
        "kills_and_restarts"
        in python("tests/workers/replicas_worker.py", tmp_path, timeout=900).stdout
    )
