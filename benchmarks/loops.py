"""Whole training loops: torch models, and the loss that less precision reaches."""

import copy
import runpy
from pathlib import Path

import numpy as np
import torch
from harness import duration, heading, race, row
from ml_dtypes import bfloat16
from torch import nn

import updaters as up
from updaters.interop import torch as ut


def _models():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    mlp = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    return {
        "MLP 784-256-256-10, batch 32": (mlp, torch.randn(32, 784)),
        "Transformer, 4 layers of width 128, 4 x 32 tokens": (
            nn.TransformerEncoder(layer, 4),
            torch.randn(4, 32, 128),
        ),
    }


def freed_gradients():
    heading("The transformer's whole loop", "Gradients", "Its time", '`"keep"`', "Ratio")
    model, batch = [*_models().values()][-1]
    target = torch.randn_like(model(batch))
    for mode, clip in (("release", None), ("8bit", up.GlobalNorm(max_norm=1))):
        loops = {
            x: _loop(own, ut.AdamW(own, clip=clip, gradients=x), batch, target, False)
            for x in (mode, "keep")
            for own in [copy.deepcopy(model)]
        }
        freed, kept = race(loops, rounds=21, burst=0.1).values()
        row(
            f'`"{mode}"`' + ", clipped" * bool(clip),
            duration(freed),
            duration(kept),
            f"{freed / kept:.2f}",
        )


def whole_loop():
    heading(
        "Forward, backward and step in torch",
        "Model",
        "updaters",
        "torch fused AdamW",
        "torch / ours",
    )
    for label, (model, batch) in _models().items():
        target = torch.randn_like(model(batch))
        for clip in (False, True):
            config = {"updater": up.AdamW(), "clip": up.GlobalNorm(max_norm=1) if clip else None}
            own, theirs = copy.deepcopy(model), copy.deepcopy(model)
            times = race(
                {
                    "ours": _loop(own, ut.Optimizer(own, config), batch, target, False),
                    "torch": _loop(
                        theirs,
                        torch.optim.AdamW(theirs.parameters(), fused=True),
                        batch,
                        target,
                        clip,
                    ),
                },
                rounds=21,
                burst=0.1,
            )
            row(
                label + ", clipped" * clip,
                *map(duration, times.values()),
                f"{times['torch'] / times['ours']:.2f}",
            )


def _loop(model, optimizer, batch, target, clip):
    def step():
        optimizer.zero_grad()
        # A target that keeps changing keeps the gradients from vanishing.
        nn.functional.mse_loss(model(batch), target.neg_()).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def precision():
    heading(
        "The digits example's final training loss, over 8 seeds",
        "Weights",
        "State",
        "Mean",
        "Lowest",
        "Highest",
    )
    digits = runpy.run_path(Path(__file__).parent.parent / "examples" / "digits.py")
    config = up.TrainingConfig.load(digits["CONFIG"])
    x, y = digits["x_train"], digits["y_train"]
    for dtype, state in [
        (np.float32, "float32"),
        (np.float32, "bfloat16"),
        (bfloat16, "bfloat16"),
        (np.float16, "float32"),
        (bfloat16, "8bit"),
    ]:
        losses = []
        for rng in map(np.random.default_rng, range(8)):
            opt = up.Optimizer(
                config.replace(state_dtype=state, master_weights=state != "8bit"),
                digits["initial_weights"](rng, dtype),
            )
            for _ in range(digits["EPOCHS"]):
                digits["train_epoch"](opt, rng)
            losses.append(-np.log(digits["forward"](opt.params, x)[1][np.arange(len(y)), y]).mean())
        row(np.dtype(dtype), state, *(f"{summary(losses):.5f}" for summary in (np.mean, min, max)))
