"""The reference checkpoints in state/. `write` made the latest version's. For the next, adapt it:

torchrun --nproc-per-node 3 tests/references.py state/vN
"""

import json
import sys
from pathlib import Path

import numpy as np
from helpers import RULES

import updaters as up


def pattern(shape, number, dtype):
    """Exact in every dtype, and free of any random generator that could change."""
    return (
        ((np.arange(int(np.prod(shape))) * 7 + number * 5) % 23 / 8 - 1.25)
        .reshape(shape)
        .astype(dtype)
    )


def advance(opt, steps):
    for step in steps:
        opt.step(
            {
                name: pattern(place.shape, step, opt.params[name].dtype)
                for name, place in opt.layout.items()
                if name not in ("base.weight", "base.bias", "steps")
            }
        )
        if opt.config.plateau:
            opt.observe(1.0)
    return opt


def outcome(opt):
    """As version 1 recorded it."""
    advance(opt, range(10, 14))
    arrays = {
        "params": opt.params.flat,
        "state": opt.state.flat,
        "evaluation": opt.evaluation_params().flat,
    }
    return {
        "iteration": opt.iteration,
        **{name: x.astype(float).tolist() for name, x in arrays.items()},
    }


def torch_model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))


def outcome_by_name(opt):
    """Of a run that may have no one flat array. Large tensors are sampled."""
    advance(opt, range(10, 14))
    found = {"iteration": opt.iteration}
    for name in opt.layout:
        arrays = {"params": opt.params[name], "evaluation": opt.evaluation_params()[name]}
        for kind, x in (arrays | dict(opt.state[name])).items():
            found[f"{name}:{kind}"] = np.ravel(x).astype(float)[:: 1 + x.size // 12].tolist()
    return found


def mixed_model():
    """A frozen bfloat16 base, and integers, beside trained parameters of two dtypes."""
    import torch
    from torch.nn import Linear, ModuleDict, Parameter

    model = ModuleDict({name: Linear(3, 2) for name in ("base", "wide", "narrow")})
    for number, x in enumerate(model.parameters()):
        x.data = torch.from_numpy(pattern(x.shape, number, "f4"))
    model.steps = Parameter(torch.arange(3), requires_grad=False)
    model.base.bfloat16().requires_grad_(False)
    model.narrow.bfloat16()
    return model


MIXED = {"updater": up.AdamW(), "ema": {}}


def write(folder):
    """The expected values are those of the live runs, which no file has touched."""
    import torch
    import torch.distributed as dist
    from ml_dtypes import bfloat16

    from updaters.distributed import ShardedOptimizer
    from updaters.interop import torch as ut

    def values(dtype):
        shapes = {"a.w": (16, 300), "a.b": (3,), "long.w": (4100,), "table": (4, 2)}
        return {name: pattern(shape, 1, dtype) for name, shape in shapes.items()}

    dist.init_process_group("gloo")
    small = {"updater": up.AdamW(), "state_dtype": "8bit"}
    advance(ShardedOptimizer(small, values("f4")), range(3)).save(folder / "sharded.ckpt")
    if dist.get_rank():
        return
    runs = {}

    groups = [
        {"match": "long.w", "updater": up.Adan()}, {"match": "table", "state_dtype": "bfloat16"},
    ]  # fmt: skip
    config = small | {"master_weights": False, "groups": groups}
    runs["narrow.ckpt"] = advance(up.Optimizer(config, values(bfloat16)), range(3))

    rules = {name: RULES[name]() for name in ("StableAdamW", "RowWiseAdagrad", "Prodigy", "SOAP")}
    rules["cautious"] = up.AdamW(cautious=True)
    rules["stack"] = up.Muon(matrices="stack", ns_coefficients="polar_express")
    groups = [{"match": name, "updater": rule} for name, rule in rules.items()]
    config = {"updater": up.Sgd(), "groups": groups, "clip": up.AdaptiveClip(threshold=0.5)}
    params = {name: pattern((2, 3, 3) if name == "stack" else (3, 3), 1, "f8") for name in rules}
    runs["rules.ckpt"] = advance(up.Optimizer(config, params), range(3))

    optimizer = ut.Optimizer(mixed_model(), MIXED)
    optimizer.param_groups[0]["betas"] = (0.5, 0.75)
    runs["mixed.ckpt"] = advance(optimizer.inner, range(3))
    optimizer.save(folder / "adapter.ckpt", frozen=False)
    torch.save(optimizer.state_dict(), folder / "state_dict.pt")

    # The first release named this run's parameters "module.weight" and "module.bias".
    groups = [{"match": "module.bias", "learning_rate_scale": 2}]
    config = {"updater": up.Adam(), "state_dtype": "bfloat16", "groups": groups}
    model = mixed_model().wide
    named = {f"module.{name}": x.detach().numpy() for name, x in model.named_parameters()}
    advance(up.Optimizer(config, named), range(3)).save(folder / "renamed.ckpt")
    renamed = ut.Optimizer(torch.nn.DataParallel(model), config)
    renamed.restore(folder / "renamed.ckpt")
    runs["renamed.ckpt"] = renamed.inner

    for name, opt in runs.items():
        opt.save(folder / name)
    runs["sharded.ckpt"] = advance(up.Optimizer(small, values("f4")), range(3))
    lines = [f"{json.dumps(name)}: {json.dumps(outcome_by_name(x))}" for name, x in runs.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
