"""Fine-tunes distilgpt2 on Python's own manual, with Hugging Face's Trainer and the Muon recipe."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers as hf

from updaters.interop.transformers import attach

NAME, LENGTH = "distilbert/distilgpt2", 64
RECIPE = Path(__file__).parent.parent / "config" / "muon.json"

tokens = hf.AutoTokenizer.from_pretrained(NAME)("\n".join(topics.values())[:60_000]).input_ids
blocks = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
data = [{"input_ids": block, "labels": block} for block in blocks]

with tempfile.TemporaryDirectory() as folder:
    trainer = hf.Trainer(
        hf.AutoModelForCausalLM.from_pretrained(NAME),
        hf.TrainingArguments(folder, max_steps=8, save_strategy="no", report_to="none"),
        train_dataset=data[16:],
        eval_dataset=data[:16],
    )
    attach(trainer, RECIPE)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
