"""The checks of `benchmarks.card`. Each holds a run on the card to the same run on the host."""

import io
import os
import traceback
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import updaters as up
from updaters.interop import torch as ut

FALLING = up.Exponential(initial_value=0.1, gamma=0.8)
CLIP = up.GlobalNorm(max_norm=0.5)
SIX_BYTES = {"state_dtype": "8bit", "master_weights": False}


def each_of(cases):
    """Returns 1 if any fails. A warning counts, since it means that the kernels were not used."""
    warnings.simplefilter("error", up.UpdatersWarning)
    failed = []
    for name, check in cases.items():
        try:
            check()
            print(f"- ok: {name}")
        except Exception:
            failed.append(name)
            print(f"- FAILED: {name}\n\n```\n{traceback.format_exc(-3)}```\n")
    return int(bool(failed))


def made(config, device, dtype=torch.float64, wrap=lambda x: x, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 37, bias=False), nn.Tanh(), nn.Linear(37, 130, bias=False))
    model = wrap(model.to(device, dtype))
    return model, ut.Optimizer(model, config, **options)


def fit(model, optimizer, steps):
    first = next(model.parameters())
    for step in steps:
        batch = torch.randn(400, 300, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(batch.to(first.device, first.dtype)).sin().sum().backward()
        optimizer.step()
    return [getattr(x, "full_tensor", x.detach)().cpu() for x in model.parameters()]


def agreeing(config, device, tolerance=1e-8, wrap=lambda x: x, **options):
    def check():
        found = fit(*made(config, device, wrap=wrap, **options), range(4))
        expected = fit(*made(config, "cpu", **options), range(4))
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)

    return check


def comparable(rule):
    """bfloat16 iterations, and a basis of low rank, would differ by more than rounding."""
    fields = {"ns_dtype": "float64", "max_precondition_size": 37}
    return rule(**{name: x for name, x in fields.items() if name in rule.model_fields})


def rules(device):
    known = up.UpdaterConfig.registered().items()
    return each_of({name: agreeing(comparable(rule), device) for name, rule in known})


def features(device):
    parts = {
        **{
            x: {"clip": CLIP if y is up.GlobalNorm else y()}
            for x, y in up.Clip.registered().items()
        },
        **{
            x: {"regularization": y(coefficient=FALLING)}
            for x, y in up.Regularization.registered().items()
        },
        **{
            x: {"on_nonfinite": x, "accumulate": 2, "clip": CLIP}
            for x in ("raise", "skip", "ignore")
        },
        "ema": {"ema": {}},
        "spikes": {"skip_spikes": {"window": 4, "deviations": 0.01}},
        "cautious": {"regularization": up.WeightDecay(coefficient=0.1, mode="cautious")},
        "constraints": {"groups": {"match": "*", "constraints": [up.NonNegative(), up.UnitNorm()]}},
    }
    rule = up.Momentum(learning_rate=FALLING.replace(initial_value=1e-4))
    cases = {name: agreeing({"updater": rule, **x}, device) for name, x in parts.items()}
    cases["release"] = agreeing(rule, device, gradients="release")
    cases["8-bit gradients"] = agreeing({"updater": rule, "clip": CLIP}, device, gradients="8bit")
    return each_of(cases)


def resuming(config, device, dtype):
    def check():
        unbroken, first, second = (made(config, device, dtype) for _ in range(3))
        fit(*first, range(3))
        first[1].save(file := io.BytesIO())
        second[1].restore(file.getvalue())
        torch.testing.assert_close(
            fit(*second, range(3, 6)), fit(*unbroken, range(6)), rtol=0, atol=0
        )

    return check


def resume(device):
    clipped = {"updater": up.AdamW(learning_rate=FALLING), "clip": CLIP, "on_nonfinite": "skip"}
    return each_of({
        "AdamW": resuming(clipped | {"ema": {}, "accumulate": 2}, device, torch.float32),
        "AdamW in six bytes": resuming(clipped | SIX_BYTES, device, torch.bfloat16),
        "Muon": resuming(up.Muon(), device, torch.float32),
        "Prodigy": resuming(up.Prodigy(), device, torch.float32),
    })  # fmt: skip


def ranks(device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    print(f"{dist.get_backend()}, rank {dist.get_rank()} of {dist.get_world_size()}\n")
    wrappers = {"FSDP2": fully_shard, "DDP": nn.parallel.DistributedDataParallel}
    failed = each_of({
        f"{rule.__name__} under {name}": agreeing(config, device, wrap=wrap)
        for name, wrap in wrappers.items()
        for rule in (up.AdamW, up.Muon, up.Adafactor, up.SOAP)
        for config in [{"updater": comparable(rule), "clip": CLIP, "on_nonfinite": "skip"}]
    })  # fmt: skip
    dist.destroy_process_group()
    return failed
