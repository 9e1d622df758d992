"""Trains with sharded state, and picks up where it left off after a crash or a SIGTERM to any rank.

torchrun --nproc-per-node 2 --max-restarts 3 examples/sharded.py runs/sharded
"""

import datetime
import hashlib
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import updaters as up
from updaters.interop import torch as ut

STEPS = 200
CONFIG = up.TrainingConfig(
    updater=up.AdamW(learning_rate=up.WarmupCosine(peak=0.01, warmup_steps=20, total_steps=STEPS)),
    clip=up.GlobalNorm(max_norm=1),
)

# torchrun's store outlives a restart, so each attempt needs keys of its own: a rank could
# otherwise read the address that its dead peer left there.
timeout = datetime.timedelta(seconds=60)
store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
store = dist.PrefixStore(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = ut.Optimizer(model, CONFIG, sharded=True)
checkpoints = up.Checkpoints(
    sys.argv[1], keep_last=2, every_iterations=50, stop_on=[signal.SIGTERM]
)
if checkpoints.restore_latest(optimizer) and rank == 0:
    print(f"resumed at iteration {optimizer.inner.iteration}")


def loss_on(seed):
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed))
    return (model(x)[:, 0] - x[:, 0].sin() * x[:, 1]).square().mean()


for step in range(optimizer.inner.iteration, STEPS):
    optimizer.zero_grad()
    loss_on(step * ranks + rank).backward()  # the data follows from the step, so it resumes too
    optimizer.step()
    checkpoints.maybe_save(optimizer)
    if checkpoints.should_stop:  # on every rank, at the same step
        break

if rank == 0 and checkpoints.should_stop:
    print(f"stopped at iteration {optimizer.inner.iteration}")
elif rank == 0:
    digest = hashlib.sha256(optimizer.inner.params.flat).hexdigest()[:16]
    print(f"loss {loss_on(-1).item():.4f}, weights {digest}")
dist.barrier()
dist.destroy_process_group()
