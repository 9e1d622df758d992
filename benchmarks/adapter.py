"""What a torch user gets: the step through the adapter, and the memory of a LoRA."""

import ctypes
import gc
import io
import multiprocessing

import psutil
import torch
from contenders import adapted, torchs
from harness import duration, heading, model, paired, race, row
from steps import CLIPPED, FUSED_ADAMW, LARGE

import updaters as up
from updaters.interop import torch as ut


def adapter():
    heading(
        "AdamW in torch", "Values in tensors", "Step", "ut.Optimizer", "torch fused", "torch / ours"
    )
    for values, tensors in [(10_000, 6), (1_000_000, 400), LARGE]:
        data = model(values, tensors), model(values, tensors, seed=1)
        for label, config in (("clipped", CLIPPED), ("checked for NaN", up.AdamW())):
            contenders = {
                "ours": adapted(config, *data),
                "torch": torchs(FUSED_ADAMW, *data, config is CLIPPED),
            }
            times = race(contenders, rounds=15 if values == LARGE[0] else 31)
            ratio = f"{times['torch'] / times['ours']:.2f}"
            row(f"{values:,} in {tensors}", label, *map(duration, times.values()), ratio)


def recipe_parts():
    """Each is beside the same step with AdamW's own decay."""
    heading(
        "What a part adds to a clipped AdamW step",
        "Values in tensors",
        "Without",
        "Guard",
        "Cautious decay",
        "Corrected decay",
    )
    plain = up.TrainingConfig.parse(CLIPPED)
    configs = [plain, plain.replace(skip_spikes={})] + [
        plain.replace(
            updater=plain.updater.replace(weight_decay=0),
            regularization=up.WeightDecay(coefficient=0.01, mode=mode),
        )
        for mode in ("cautious", "corrected")
    ]
    for values, tensors in [(10_000, 6), (1_000_000, 400), LARGE]:
        data = model(values, tensors), model(values, tensors, seed=1)
        contenders = [adapted(x, *data) for x in configs]
        without, ratios = paired(contenders, rounds=100 if values == LARGE[0] else 1000)
        row(
            f"{values:,} in {tensors}",
            duration(without),
            *(f"{x - 1:+.1%}" for x in ratios),
        )


def _resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
    return psutil.Process().memory_info().rss


def _lora_costs(ours):
    import peft
    import transformers

    def make(model):
        return ut.Optimizer(model, up.AdamW()) if ours else torch.optim.AdamW(model.parameters())

    def step(model):
        optimizer = make(model)
        optimizer.step()
        return optimizer

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    lora = peft.get_peft_model(base, peft.LoraConfig(r=8, fan_in_fan_out=True))
    small = torch.nn.Linear(700, 700)
    for parameter in (*lora.parameters(), *small.parameters()):
        parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        parameter.sum()  # as a forward pass would, this reads in the weights that are mapped from the file
    start = _resident()
    kept = [step(small)]  # what is loaded once, whatever the model
    before = _resident()
    kept.append(step(lora))
    added = _resident() - before
    torch.save(kept[-1].state_dict(), file := io.BytesIO())
    return added, file.tell(), before - start


def lora():
    heading("A LoRA of rank 8 on distilgpt2", "", "ut.Optimizer", "torch AdamW", "ours / torch")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, theirs = pool.map(_lora_costs, (True, False), chunksize=1)
    labels = "Memory added", "State dict", "Once per process, with a first small optimizer"
    for label, own, peer in zip(labels, ours, theirs, strict=True):
        row(label, f"{own / 1e6:.2f} MB", f"{peer / 1e6:.2f} MB", f"{own / peer:.2f}")
