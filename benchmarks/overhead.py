"""What a program does around its steps, on small tensors, where Python's share is all of the time."""

import copy
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from contenders import torchs
from harness import duration, heading, model, race, row
from steps import FUSED_ADAMW

import updaters as up
from updaters.interop import torch as ut

ADAPTED = partial(ut.Optimizer, config=up.AdamW())
VALUES = 64  # in each tensor


def stepped(make, tensors):
    params = [torch.randn(VALUES, requires_grad=True) for _ in range(tensors)]
    for parameter in params:
        parameter.grad = torch.randn(VALUES)
    (optimizer := make(params)).step()
    return params, optimizer


def one_cycle(make, tensors, folder):
    _, optimizer = stepped(make, tensors)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10**6)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    return lambda: (optimizer.step(), scheduler.step())


def new_data(make, tensors, folder):
    params, optimizer = stepped(make, tensors)

    def step():
        params[0].data = params[0].data.clamp(-1, 1)
        optimizer.step()

    return step


def load_state_dict(make, tensors, folder):
    _, optimizer = stepped(make, tensors)
    return partial(optimizer.load_state_dict, copy.deepcopy(optimizer.state_dict()))


def save(make, tensors, folder):
    params, optimizer = stepped(make, tensors)

    def synced():
        with open(folder / "torch.pt", "wb") as file:
            torch.save({"model": params, "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    return partial(optimizer.save, folder / "run.ckpt") if make is ADAPTED else synced


def add_param_groups(make, tensors, folder):
    params, _ = stepped(make, tensors)

    def add():
        optimizer = make(params[:1])
        for number, parameter in enumerate(params[1:]):
            optimizer.add_param_group({"params": [parameter], "lr": 0.999**number})
        optimizer.step()

    return add


def first_step(make, tensors, folder):
    data = model(VALUES * tensors, tensors), model(VALUES * tensors, tensors, seed=1)
    if make is ADAPTED:
        config = up.TrainingConfig(updater=up.Sgd(learning_rate=0.1))
        return lambda: up.Optimizer(config, data[0]).step(data[1])
    params = torchs(torch.optim.SGD, *data).params
    return lambda: torch.optim.SGD(params, lr=0.1).step()


JOBS = [
    ("A step under `OneCycleLR`", one_cycle, (6, 60, 400, 4000)),
    ("A step after `p.data = ...`", new_data, (500, 5000)),
    ("`load_state_dict`", load_state_dict, (400, 4000)),
    ("`save`, beside a synced `torch.save`", save, (3000, 30_000)),
    ("`add_param_group` for each tensor, and a step", add_param_groups, (80, 800)),
    ("A new `up.Optimizer` and its first step, beside torch's SGD", first_step, (6, 60)),
]


def overhead():
    heading("Around the step", "Job", "Tensors", "updaters", "torch", "torch / ours")
    with tempfile.TemporaryDirectory() as folder:
        for label, job, counts in JOBS:
            for tensors in counts:
                jobs = {make: job(make, tensors, Path(folder)) for make in (ADAPTED, FUSED_ADAMW)}
                own, theirs = race(jobs, rounds=5 if tensors > 3000 else 15).values()
                row(label, f"{tensors:,}", duration(own), duration(theirs), f"{theirs / own:.2f}")
