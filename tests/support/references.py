"""The reference checkpoints in state/. `write` made the latest version's. For the next, adapt it:

torchrun --nproc-per-node 2 tests/support/references.py state/vN
"""

import json
import sys
from pathlib import Path

import numpy as np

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
RECIPE = {
    "updater": up.Yogi(learning_rate=0.1),
    "groups": [
        {"role": "matrix", "updater": up.NorMuon(learning_rate=0.1), "layer_decay": 0.5},
        {"match": "blocks.0.*", "updater": up.ScheduleFreeAdamW(learning_rate=0.1)},
        {"role": "head", "constraints": up.MaxNorm(max_norm=1)},
    ],
    "regularization": up.WeightDecay(coefficient=0.1, mode="cautious"),
    "skip_spikes": {"window": 4, "deviations": 0.5},
    "plateau": {"window_size": 1},
}


class Halving(up.UpdaterConfig):
    """A user's own rule."""

    def update(self, w, g, state, clock):
        return g / 2


def write(folder):
    """The expected values are those of the live runs, which no file has touched."""
    import torch
    import torch.distributed as dist

    from updaters.distributed import ShardedOptimizer
    from updaters.interop import torch as ut

    dist.init_process_group("gloo")
    rank, runs = dist.get_rank(), {}
    values = {"a.w": pattern((16, 3), 1, "f8"), "a.b": pattern((3,), 1, "f8")}
    advance(ShardedOptimizer(up.AdamW(), values), range(3)).save(folder / "sharded.ckpt")

    optimizer = ut.Optimizer(torch_model(), up.Adam())
    torch.manual_seed(rank)
    store = up.Checkpoints(folder / "store", keep_best="loss", every_iterations=10)
    advance(optimizer.inner, range(2))
    store.save(optimizer, metrics={"loss": 2})
    dist.barrier()
    advance(optimizer.inner, [2])
    store.maybe_save(optimizer, metrics={"loss": 1})
    dist.barrier()
    dist.destroy_process_group()
    if rank:
        return
    runs[f"store/{store.best().name}"] = optimizer.inner
    runs["sharded.ckpt"] = advance(up.Optimizer(up.AdamW(), values), range(3))

    optimizer = ut.Optimizer(model := mixed_model(), MIXED)
    advance(optimizer.inner, range(3))
    model.base.weight.add_(1)
    torch.save(optimizer.state_dict(), folder / "state_dict.pt")

    runs["own.ckpt"] = advance(up.Optimizer(up.register(Halving)(), values), range(3))
    runs["narrow.ckpt"] = up.load(Path(__file__).parents[1] / "released/2ec0235/narrow start.ckpt")
    shapes = {
        "blocks.0.kernel": (3, 4),
        "blocks.1.kernel": (4, 4),
        "experts.kernel": (2, 4, 3),
        "out": (2, 3),
    }
    values = {name: pattern(shape, 2, "f8") for name, shape in shapes.items()}
    roles = {"out": "head"}
    runs["recipe.ckpt"] = advance(up.Optimizer(RECIPE, values, roles=roles), range(5))
    for name in ("own.ckpt", "narrow.ckpt", "recipe.ckpt"):
        runs[name].save(folder / name)
    lines = [f"{json.dumps(name)}: {json.dumps(outcome_by_name(x))}" for name, x in runs.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
