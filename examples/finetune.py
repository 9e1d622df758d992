"""Fine-tunes distilgpt2 with Hugging Face's Trainer, stops, resumes, and compares with torch's AdamW.

It needs transformers and accelerate. With --tiny it builds a small model instead of downloading one.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics  # Python's own manual is the text to learn

import torch
import transformers as hf

import updaters as up
from updaters.interop import torch as ut

NAME, TINY = "distilbert/distilgpt2", "--tiny" in sys.argv
CONFIG = up.TrainingConfig.load(Path(__file__).with_suffix(".json"))
SCHEDULE = CONFIG.updater.learning_rate
LENGTH, BATCH = 64, 4

text = "\n".join(topics.values())[:100_000]
tokens = list(text.encode()) if TINY else hf.AutoTokenizer.from_pretrained(NAME)(text).input_ids
blocks = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
DATA = [{"input_ids": block, "labels": block} for block in blocks]


def new_model():
    torch.manual_seed(0)
    if TINY:
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2))
    return hf.AutoModelForCausalLM.from_pretrained(NAME)


class StopAfterSaving(hf.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def trainer(model, optimizers, folder, callbacks=(), **options):
    arguments = hf.TrainingArguments(
        folder, max_steps=SCHEDULE.total_steps, per_device_train_batch_size=BATCH, logging_steps=1,
        save_steps=SCHEDULE.total_steps // 2, use_cpu=True, report_to="none", **options,
    )  # fmt: skip
    made = hf.Trainer(
        model,
        arguments,
        train_dataset=DATA,
        optimizers=optimizers,
        callbacks=list(callbacks),
    )
    made.remove_callback(hf.ProgressCallback)
    return made


def ours(folder, callbacks=()):
    # The config has the schedule and the clipping, so the Trainer's own are turned off.
    model = new_model()
    optimizer = ut.Optimizer(model, CONFIG)
    return trainer(model, (optimizer, optimizer.scheduler()), folder, callbacks, max_grad_norm=0)


def torchs(folder):
    model = new_model()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, SCHEDULE.peak, weight_decay=CONFIG.updater.weight_decay)
    return trainer(
        model, (optimizer, None), folder, lr_scheduler_type="cosine", warmup_steps=SCHEDULE.warmup_steps,
        max_grad_norm=CONFIG.clip.max_norm, save_strategy="no",
    )  # fmt: skip


def losses(made, **options):
    made.train(**options)
    return [entry["loss"] for entry in made.state.log_history if "loss" in entry]


with tempfile.TemporaryDirectory() as folder:
    first_half = losses(ours(folder, [StopAfterSaving()]))
    resumed = losses(ours(folder), resume_from_checkpoint=True)
    reference = losses(torchs(folder))

print(f"resumed from step {len(first_half)}\nstep  updaters  torch")
for step in range(0, len(resumed), 5):
    print(f"{step + 1:4}  {resumed[step]:8.4f}  {reference[step]:.4f}")
print(f"largest difference: {max(abs(a - b) for a, b in zip(resumed, reference, strict=True)):.1e}")
