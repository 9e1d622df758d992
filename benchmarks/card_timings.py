"""The timings of `benchmarks.card`: our step beside torch's, and beside a copy on the device."""

import torch

import updaters as up
from benchmarks.harness import duration, heading, race, row
from updaters.interop import torch as ut

# Each step's options, whether torch clips, and how many arrays ours reads or writes.
STEPS = {
    "alone": ({"on_nonfinite": "ignore"}, False, 7),
    "clipped, skipping NaN": ({"on_nonfinite": "skip", "clip": up.GlobalNorm(max_norm=1)}, True, 8),
}
REPEATS = 10  # between two waits for the device


def times(steps, device, rounds):
    def repeated(step):
        for _ in range(REPEATS):
            step()
        torch.get_device_module(device).synchronize()

    contenders = {number: lambda step=step: repeated(step) for number, step in enumerate(steps)}
    return [x / REPEATS for x in race(contenders, rounds if device == "cuda" else 1).values()]


def with_gradients(shapes, device):
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for parameter in params:
        parameter.grad = torch.randn_like(parameter)
    return params


def adamw_times(values, tensors, options, clips, device):
    params = with_gradients([values // tensors] * tensors, device)
    ours, theirs = ut.AdamW(params, **options), torch.optim.AdamW(params, fused=True)
    source, target = torch.zeros(2, values, device=device)

    def torch_step():
        if clips:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()

    return times([ours.step, torch_step, lambda: target.copy_(source)], device, 7)


def adamw(device):
    heading(
        "AdamW", "Values in tensors", "Step", "ut.AdamW", "torch fused", "torch / ours", "Device copy",
        "Of the copy's bandwidth",
    )  # fmt: skip
    # All the arrays together take 32 bytes for each value.
    large = (
        min(2**30, torch.cuda.mem_get_info()[0] // 48 // 2**20 * 2**20)
        if device == "cuda"
        else 2**16
    )
    for values, tensors in ((1_000_000, 400), (large, 128)):
        for label, (options, clips, arrays) in STEPS.items():
            ours, theirs, copy = adamw_times(values, tensors, options, clips, device)
            row(
                f"{values:,} in {tensors}", label, duration(ours), duration(theirs),
                f"{theirs / ours:.2f}", duration(copy), f"{arrays / ours / (2 / copy):.0%}",
            )  # fmt: skip


def muon(device):
    heading("Muon", "Matrices", "ut.Muon", "torch's", "torch / ours")
    for count, shape in (
        ((48, (768, 3072)), (16, (4096, 4096))) if device == "cuda" else ((2, (8, 32)),)
    ):
        params = with_gradients([shape] * count, device)
        steps = ut.Muon(params, on_nonfinite="skip").step, torch.optim.Muon(params).step
        ours, theirs = times(steps, device, 3)
        row(
            f"{count} of {shape[0]} x {shape[1]}",
            duration(ours),
            duration(theirs),
            f"{theirs / ours:.2f}",
        )
