"""Trains with Hugging Face's Trainer: unbroken on torch's AdamW, and on ours with a stop and a resume."""

import sys
from pathlib import Path

import peft
import torch
import transformers as hf

import updaters as up
from updaters.interop import torch as ut

STEPS = 6


def model_with_lora(lora):
    """`lora` is the adapters' dtype, or None to train the whole model."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 50, "n_positions": 8}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    if lora is None:
        return model.double()
    model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=2, fan_in_fan_out=True))
    for name, module in model.named_modules():
        if ".lora_" in name:
            module.to(lora)
    return model


class Stop(hf.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def train(folder, make, lora, stop=False, resume=None, device="cpu"):
    model = model_with_lora(lora).to(device)
    tokens = torch.randint(50, (32, 8), generator=torch.Generator().manual_seed(1))
    arguments = hf.TrainingArguments(
        folder, max_steps=STEPS, save_steps=3, logging_steps=1, per_device_train_batch_size=2,
        use_cpu=device == "cpu", report_to="none", disable_tqdm=True, lr_scheduler_type="linear",
        ddp_find_unused_parameters=False,
    )  # fmt: skip
    trainer = hf.Trainer(
        model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in tokens],
        optimizers=make(model), callbacks=[Stop()] * stop,
    )  # fmt: skip
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.wait_for_everyone()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
    return [x.detach() for x in model.parameters() if x.requires_grad], rates


def plain(model):
    return ut.Optimizer(model, up.AdamW(learning_rate=0.01)), None


def compare(folder, lora, device="cpu"):
    def with_schedule(model):
        rate = up.Linear(initial_value=0.01, steps=STEPS)
        optimizer = ut.Optimizer(model, up.AdamW(learning_rate=rate))
        return optimizer, optimizer.scheduler()

    def torchs(model):
        return torch.optim.AdamW(model.parameters(), 0.01), None

    expected, rates = train(folder / "torch", torchs, lora, device=device)
    for make in (plain, with_schedule):
        own = folder / make.__name__
        train(own, make, lora, stop=True, device=device)
        weights, logged = train(own, make, lora, resume=True, device=device)
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)
        torch.testing.assert_close(logged, rates)


if __name__ == "__main__":
    compare(Path(sys.argv[1]), lora=None)
