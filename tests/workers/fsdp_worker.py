"""What every rank checks under DDP and FSDP2. `test_trainers.py` starts it on 2 ranks, then on 3."""

import copy
import datetime
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import updaters as up
from updaters.interop import torch as ut

CLIPPED = {"updater": up.AdamW(learning_rate=0.05), "clip": up.GlobalNorm(max_norm=0.1)}


def net(shard=False):
    """No layer's rows divide evenly, and the last has fewer than there are ranks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1))
    model.double()[2].bias.requires_grad_(False)
    for module in (model[0], model[2], model) if shard else ():
        fully_shard(module, mesh=init_device_mesh("cpu", (SIZE,)))
    return model


def fit(model, optimizer, steps, split=True):
    for step in steps:
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(step)).double()
        optimizer.zero_grad()
        (model(x[RANK::SIZE] if split else x) - 1).square().mean().backward()
        if not isinstance(optimizer, ut.Optimizer):
            norm = torch.cat([p.grad.ravel() for p in model.parameters() if p.requires_grad]).norm()
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                parameter.grad *= min(1, 0.1 / norm)  # clip_grad_norm_ adds 1e-6 to the norm
        optimizer.step()
    return model


def assert_same(model, expected):
    whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]
    torch.testing.assert_close(whole, [*expected.parameters()], rtol=0, atol=1e-12)


def torchs(steps):
    return fit(
        model := net(), torch.optim.AdamW(model.parameters(), 0.05), range(steps), split=False
    )


def check_fsdp_resumes_on_another_number_of_ranks():
    if SIZE == 2:
        fit(model := net(shard=True), optimizer := ut.Optimizer(model, CLIPPED), range(3))
        assert optimizer.inner.state.flat.size == 2 * (47, 29)[RANK]
        optimizer.save(FOLDER / "fsdp.ckpt")
        optimizer.save(FOLDER / "small.ckpt", frozen=False)
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=FOLDER / "dcp")
        return assert_same(model, torchs(3))
    for way in ("fsdp.ckpt", "small.ckpt", "dcp"):
        optimizer = ut.Optimizer(model := net(shard=True), CLIPPED)
        if way == "dcp":
            both = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.load(both, checkpoint_id=FOLDER / way)
            set_state_dict(
                model, optimizer, model_state_dict=both["model"], optim_state_dict=both["optimizer"]
            )
        else:
            optimizer.restore(FOLDER / way)
        assert_same(fit(model, optimizer, range(3, 6)), torchs(6))
        assert optimizer.inner.iteration == 6
    (alone := ut.Optimizer(plain := net(), CLIPPED)).restore(FOLDER / "fsdp.ckpt")
    assert_same(fit(plain, alone, range(3, 6), split=False), torchs(6))


def check_every_rule_steps_shards_as_it_does_whole_tensors():
    for number, rule in enumerate(RULES):
        config = {
            **CLIPPED,
            "groups": [{"ndim": 2, "updater": rule.to_dict()}],
            "ema": {},
            "accumulate": 2,
        }
        fit(whole := net(), alone := ut.Optimizer(whole, config), range(8), split=False)
        fit(model := net(shard=True), optimizer := ut.Optimizer(model, config), range(3))
        optimizer.save(FOLDER / f"{number}.ckpt")
        (optimizer := ut.Optimizer(model := net(shard=True), config)).restore(
            FOLDER / f"{number}.ckpt"
        )
        fit(model, optimizer, range(3, 5))
        saved, optimizer = optimizer.state_dict(), ut.Optimizer(model, config)
        optimizer.load_state_dict(saved)
        fit(model, optimizer, [5])
        assert_same(fit(model, optimizer := optimizer.rebuild(model)[0], range(6, 8)), whole)
        assert optimizer.report == pytest.approx(alone.report)
        with optimizer.inner.evaluating(), alone.inner.evaluating():
            assert_same(model, whole)


@torch.no_grad()
def check_a_forward_pass_leaves_no_stale_weights():
    x, config, losses = torch.ones(1, 4).double(), {**CLIPPED, "ema": {"decay": 0.5}}, []
    for shard, has_module in ((True, True), (True, False), (False, True)):
        model = net(shard)
        parameters = [*model.parameters()]
        model(x)
        optimizer = ut.Optimizer(model if has_module else parameters, config)
        for step in range(2):
            torch.enable_grad()(fit)(model, optimizer, [step], split=shard)
            losses.append(model(x))
            with optimizer.inner.evaluating():
                losses.append(model(x))
    torch.testing.assert_close(losses[:8], losses[8:] * 2, rtol=0, atol=1e-12)


def check_8_bit_state_moves_to_another_number_of_ranks():
    def stepped(shard, steps, load=lambda *_: None):
        torch.manual_seed(0)
        model, config = nn.Linear(17, 4099), {"updater": up.AdamW(), "state_dtype": "8bit"}
        optimizer = ut.Optimizer(fully_shard(model) if shard else model, config)
        load(model, optimizer)
        for _ in range(steps):
            model.weight.grad = model.weight.detach() * 2
            optimizer.step()
        return model, optimizer

    def load(model, optimizer):
        both = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(both, checkpoint_id=FOLDER / "bytes")
        set_state_dict(model, optimizer, model_state_dict=both["m"], optim_state_dict=both["o"])

    if SIZE == 2:
        (both := stepped(True, 2))[1].save(FOLDER / "bytes.ckpt")
        return dcp.save(
            dict(zip("mo", get_state_dict(*both), strict=True)), checkpoint_id=FOLDER / "bytes"
        )
    for shard, way in (
        (True, load),
        *((x, lambda _, o: o.restore(FOLDER / "bytes.ckpt")) for x in (True, False)),
    ):
        weight = stepped(shard, 2, way)[0].weight
        assert torch.equal(weight.full_tensor() if shard else weight, stepped(False, 4)[0].weight)


def check_one_ranks_nan_is_every_ranks_verdict():
    optimizer = ut.Optimizer(model := net(shard=True), {**CLIPPED, "on_nonfinite": "skip"})
    model(torch.ones(1, 4).double()).sum().backward()
    if RANK == 1:
        model[0].bias.grad.to_local()[0] = torch.nan
    optimizer.step()
    assert optimizer.report.skipped
    assert_same(model, net())


def check_other_placements():
    mesh, whole = (
        init_device_mesh("cpu", (1, SIZE)),
        nn.ParameterList(net()[0].weight.detach().clone() for _ in range(4)),
    )
    placements = [(Replicate(), Shard(1)), (Shard(0), Shard(1)), (Shard(0), Replicate())]
    model = nn.ParameterList(
        distribute_tensor(x.detach().clone(), mesh, at)
        for x, at in zip(whole, placements, strict=False)
    )
    model.append(copy.deepcopy(whole[3]))
    for each in (model, whole):
        optimizer = ut.Optimizer(each, CLIPPED)
        for _ in range(2):
            for parameter in each:
                parameter.grad = parameter.detach().cos()
            optimizer.step()
            optimizer.save(FOLDER / "placed.ckpt") if each is model else None
    assert_same(model, whole)
    torch.testing.assert_close(
        torch.tensor(up.load(FOLDER / "placed.ckpt").params["0"]), whole[0].data
    )


def check_ddp_stops_together_and_restores_everywhere():
    folder = FOLDER / f"ddp{SIZE}"
    store = up.Checkpoints(folder, every_iterations=2, stop_on=signal.SIGUSR1)
    optimizer = ut.Optimizer(model := nn.parallel.DistributedDataParallel(net()), CLIPPED)
    for step in range(9):
        fit(model, optimizer, [step])
        if (step, RANK) == (2, 1):
            signal.raise_signal(signal.SIGUSR1)
        path = store.maybe_save(optimizer, extra=RANK)
        if store.should_stop:
            break
    dist.barrier()
    assert path.name == "save-000002-iteration-3.ckpt" and len(store.paths()) == 2
    optimizer = ut.Optimizer(model := nn.parallel.DistributedDataParallel(net()), CLIPPED)
    assert store.restore_latest(optimizer) and optimizer.inner.extra == 0
    assert_same(fit(model, optimizer, range(3, 6)), torchs(6))
    for name in ["first"] * (RANK == 0) + ["all", f"own{RANK}"]:
        optimizer.save(folder / name, extra=RANK)
        assert up.load(folder / name).iteration == 6
    dist.barrier()
    assert [up.load(folder / name).extra for name in ("first", "all", f"own{RANK}")] == [0, 0, RANK]


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    RANK, SIZE, FOLDER = dist.get_rank(), dist.get_world_size(), Path(sys.argv[1])
    RULES = [
        up.Muon(),
        up.Adafactor(),
        up.Lamb(),
        up.ScheduleFreeAdamW(),
        up.Prodigy(),
        up.RowWiseAdagrad(),
        up.SOAP(precondition_every=2, max_precondition_size=4),
    ]
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    dist.barrier()
    dist.destroy_process_group()
