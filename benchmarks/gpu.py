"""AdamW on a card, beside torch's fused one and a device copy: python -m benchmarks.gpu"""

import sys

import torch

import updaters as up
from benchmarks.harness import duration, heading, race, row
from updaters.interop import torch as ut

SIZES = ((1_000_000, 400), (2**30, 128))
# Each step's config, whether torch clips, and how many arrays ours reads or writes.
STEPS = {
    "alone": ({"on_nonfinite": "ignore"}, False, 7),
    "clipped, skipping NaN": ({"on_nonfinite": "skip", "clip": up.GlobalNorm(max_norm=1)}, True, 8),
}
REPEATS = 10  # between two waits for the device


def repeated(step, device):
    def run():
        for _ in range(REPEATS):
            step()
        torch.get_device_module(device).synchronize()

    return run


def times(values, tensors, options, clips, device):
    params = [
        torch.randn(values // tensors, device=device, requires_grad=True) for _ in range(tensors)
    ]
    for parameter in params:
        parameter.grad = torch.randn_like(parameter)
    ours = ut.Optimizer(params, {"updater": up.AdamW(), **options})
    theirs = torch.optim.AdamW(params, fused=True)
    source, target = torch.zeros(2, values, device=device)

    def torch_step():
        if clips:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()

    steps = {"ours": ours.step, "torch": torch_step, "copy": lambda: target.copy_(source)}
    found = race({name: repeated(step, device) for name, step in steps.items()}, rounds=7)
    return [seconds / REPEATS for seconds in found.values()]


def table(sizes, device):
    heading(
        "AdamW", "Values in tensors", "Step", "ut.Optimizer", "torch fused", "torch / ours",
        "Device copy", "Of the copy's bandwidth",
    )  # fmt: skip
    for values, tensors in sizes:
        for label, (options, clips, arrays) in STEPS.items():
            ours, theirs, copy = times(values, tensors, options, clips, device)
            row(
                f"{values:,} in {tensors}", label, duration(ours), duration(theirs),
                f"{theirs / ours:.2f}", duration(copy), f"{arrays / ours / (2 / copy):.0%}",
            )  # fmt: skip


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a card with 36 GB, and torch sees none.")
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}")
    table(SIZES, "cuda")
