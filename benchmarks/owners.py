"""Muon's time: beside its plain iterations, and on each of two ranks beside one process."""

import os
import time

import torch
import torch.distributed as dist
from harness import duration, free_port, heading, race, row
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from updaters.interop import torch as ut


def _plain_iterations(x):
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def wide_muon():
    heading(
        "Muon on 4 matrices of 768 x 3072", "A whole step", "Plain iterations alone", "Those / ours"
    )
    params = [torch.randn(768, 3072, requires_grad=True) for _ in range(4)]
    for parameter in params:
        parameter.grad = torch.randn_like(parameter)
    plain = {"plain": lambda: [_plain_iterations(x.grad) for x in params]}
    ours, theirs = race({"ours": ut.Muon(params).step, **plain}, rounds=5).values()
    row(duration(ours), duration(theirs), f"{theirs / ours:.2f}")


def _cpu_seconds(wrap):
    """The least of several steps, on one thread."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16))))
    optimizer, times = ut.Muon(model), []
    for x in model.parameters():
        gradient = torch.randn(x.shape)
        is_cut = hasattr(x, "device_mesh")
        x.grad = distribute_tensor(gradient, x.device_mesh, x.placements) if is_cut else gradient
    for _ in range(6):
        start = time.process_time()
        optimizer.step()
        times.append(time.process_time() - start)
    return min(times)


def _rank(rank, port):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "UPDATERS_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    alone = _cpu_seconds(lambda x: x)
    for name, wrap in (("FSDP2", fully_shard), ("DDP", nn.parallel.DistributedDataParallel)):
        dist.all_gather_object(each := [None, None], _cpu_seconds(wrap))
        if not rank:
            row(name, duration(max(each)), duration(alone), f"{max(each) / alone:.2f}")
    dist.destroy_process_group()


def muon_on_ranks():
    title = "Muon on 16 matrices of 512 x 512: CPU time"
    heading(title, "Under", "The busier of 2 ranks", "One process", "Ratio")
    torch.multiprocessing.spawn(_rank, (free_port(),), nprocs=2)
