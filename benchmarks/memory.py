"""Training in six bytes per weight: the peak memory, the step's time, and what it does to the loss."""

import multiprocessing
import os
import resource
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from contenders import adapted, torchs
from harness import duration, heading, model, race, row
from steps import FUSED_ADAMW

import updaters as up
from updaters.interop import torch as ut

SIX_BYTES = {"state_dtype": "8bit", "master_weights": False}
WIDTH, DEPTHS = 1024, (32, 160)
SETUPS = {
    "float32, torch's fused AdamW": (torch.float32, None),
    "float32": (torch.float32, {}),
    "bfloat16, with a master": (torch.bfloat16, {}),
    "bfloat16, no master, bfloat16 state": (
        torch.bfloat16,
        SIX_BYTES | {"state_dtype": "bfloat16"},
    ),
    "bfloat16, no master, 8-bit state": (torch.bfloat16, SIX_BYTES),
    'The same, a global clip and `"8bit"` gradients': (
        torch.bfloat16,
        SIX_BYTES | {"clip": up.GlobalNorm(max_norm=1), "gradients": "8bit"},
    ),
    'The same, no clip and `"release"`': (torch.bfloat16, SIX_BYTES | {"gradients": "release"}),
}


def _peak(setup, depth):
    """Of a whole process that trains on one example, so that activations weigh nothing."""
    dtype, options = SETUPS[setup]
    layers = torch.nn.Sequential(
        *(torch.nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(depth))
    )
    optimizer = FUSED_ADAMW(layers.parameters()) if options is None else ut.AdamW(layers, **options)
    for _ in range(3):
        optimizer.zero_grad()
        layers(torch.ones(1, WIDTH, dtype=dtype)).sum().backward()
        optimizer.step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def bytes_per_weight():
    heading(
        f"Peak memory's slope from {DEPTHS[0]} to {DEPTHS[1]} layers",
        "Weights and state",
        "Bytes per weight",
    )
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # or freed gradients would linger in the heap
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for setup in SETUPS:
            # The first run fills the kernel cache.
            _, shallow, deep = pool.map(partial(_peak, setup), (1, *DEPTHS), chunksize=1)
            row(setup, f"{(deep - shallow) / (DEPTHS[1] - DEPTHS[0]) / (WIDTH + 1) / WIDTH:.2f}")


def narrow_steps():
    import bitsandbytes

    heading(
        "AdamW on 16 million values, in torch",
        "Weights",
        "State",
        "ut.Optimizer",
        "Peer",
        "Its time",
        "Peer / ours",
    )
    data = model(2**24, 16), model(2**24, 16, seed=1)
    eight_bit, half = {"updater": up.AdamW(), "state_dtype": "8bit"}, {"dtype": torch.bfloat16}
    narrow = {"updater": up.AdamW(), "state_dtype": "bfloat16", "master_weights": False}
    for weights, state, ours, peer, theirs in (
        (
            "float32",
            "8-bit",
            adapted(eight_bit, *data),
            "bitsandbytes' AdamW8bit",
            torchs(bitsandbytes.optim.AdamW8bit, *data),
        ),
        ("float32", "8-bit", adapted(eight_bit, *data), "our float32", adapted(up.AdamW(), *data)),
        (
            "bfloat16",
            "8-bit",
            adapted(eight_bit | SIX_BYTES, *data, **half),
            "our float32",
            adapted(up.AdamW(), *data),
        ),
        (
            "bfloat16",
            "bfloat16",
            adapted(narrow, *data, **half),
            "torch's fused",
            torchs(FUSED_ADAMW, *data, **half),
        ),
    ):
        own, other = race({"ours": ours, "peer": theirs}).values()
        row(weights, state, duration(own), peer, duration(other), f"{other / own:.2f}")


def transformer_loss():
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    from language_model import train

    heading(
        "The small transformer's held-out loss after 500 steps, over 5 seeds",
        "Weights",
        "State",
        "Mean",
        "Lowest",
        "Highest",
    )
    rate = up.WarmupCosine(peak=0.003, warmup_steps=25, total_steps=500)
    config = {"updater": up.AdamW(learning_rate=rate), "clip": up.GlobalNorm(max_norm=1)}
    for weights, state, dtype, options in (
        ("float32", "float32", torch.float32, {}),
        ("bfloat16, no master", "8-bit", torch.bfloat16, SIX_BYTES),
    ):
        losses = [next(train(config | options, 500, seed, dtype, checks=1))[2] for seed in range(5)]
        row(weights, state, *(f"{summary(losses):.4f}" for summary in (np.mean, min, max)))


def stashed_loss():
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    from language_model import train

    title = "The small transformer's held-out loss after 500 clipped steps, over 5 seeds"
    heading(title, "Spikes", "Gradients", "Mean", "Lowest", "Highest")
    rate = up.WarmupCosine(peak=0.003, warmup_steps=25, total_steps=500)
    config = {"updater": up.AdamW(learning_rate=rate), "clip": up.GlobalNorm(max_norm=1)}
    for spikes in (0, 0.02):
        for mode in ("keep", "8bit"):
            runs = (
                train(config, 500, seed, checks=1, spikes=spikes, gradients=mode)
                for seed in range(5)
            )
            losses = [next(x)[2] for x in runs]
            row(f"{spikes:.0%}", f'`"{mode}"`', *(f"{x(losses):.4f}" for x in (np.mean, min, max)))
