"""Matrix rules and sums among ranks: the results, and what travels. `test_owners.py` starts it."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import array_api_compat.torch.linalg
import torch
import torch.distributed as dist
from helpers import FEATURES
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

import updaters as up
from updaters.interop import torch as ut
from updaters.rules import muon

SHAPES = [(7, 5), (5, 11), (7, 5), (1, 4), (2, 6), (5, 2, 3, 2), (13, 4)]
MUONS = [x for x in up.UpdaterConfig.registered().values() if issubclass(x, up.Muon)]


def made(how, config, shapes):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(x, dtype=torch.float64) for x in shapes)
    given = nn.ModuleDict({"all": model})
    if how == "ddp":
        given = nn.parallel.DistributedDataParallel(given)
    optimizer = ut.Optimizer(fully_shard(Holder(model)) if how == "fsdp" else given, config)
    optimizer.kept = given
    return model, optimizer


class Holder(nn.Module):
    def __init__(self, parameters):
        super().__init__()
        self.all = parameters

    def forward(self):
        """FSDP2 takes no container without one."""


def fill(model, step):
    torch.manual_seed(step)
    for number, x in enumerate(model):
        gradient = torch.randn(x.shape, dtype=x.dtype)
        if hasattr(x, "device_mesh"):
            gradient = distribute_tensor(gradient, x.device_mesh, x.placements, src_data_rank=None)
        x.grad = None if (step, number) == (2, 1) else gradient


def fit(model, optimizer, steps):
    for step in steps:
        fill(model, step)
        optimizer.step()
    return [getattr(x, "full_tensor", x.detach)() for x in model]


def check_agrees_and_resumes(how, config, shapes=SHAPES):
    expected, unbroken = (fit(*made(x, config, shapes), range(5)) for x in ("alone", how))
    torch.testing.assert_close(unbroken, expected, rtol=0, atol=1e-9)
    fit(*(first := made(how, config, shapes)), range(2))
    first[1].save(FOLDER / "run.ckpt")
    dist.barrier()
    (second := made(how, config, shapes))[1].restore(FOLDER / "run.ckpt")
    dist.barrier()
    torch.testing.assert_close(fit(*second, range(2, 5)), unbroken, rtol=0, atol=0)


@contextmanager
def counting():
    """Of this rank: its collectives, the bytes that it sends to others, and the matrices that it works on."""
    counts = Counter()

    def spy(owner, name, note):
        real = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *x, **y: (counts.update(note(*x)), real(*x, **y))[1]
        )

    def to_all(_, flat, __, sent, *___):
        return {"collectives": 1, "bytes": (sum(sent) - sent[RANK]) * flat.itemsize}

    with (
        spy(dist, "all_to_all_single", to_all),
        spy(
            dist, "all_gather", lambda _, x, *__: {"collectives": 1, "small": x.nbytes * (SIZE - 1)}
        ),
        spy(dist, "all_reduce", lambda x, *_: {"collectives": 1, "bytes": x.nbytes}),
        spy(muon, "orthogonalised", lambda _, x, *__: {"matrices": len(x)}),
        spy(array_api_compat.torch.linalg, "qr", lambda x: {"matrices": len(x)}),
    ):
        yield counts


def counted(how, config, shapes, warm_up=1):
    model, optimizer = made(how, config, shapes)
    fit(model, optimizer, [9] * warm_up)
    with counting() as counts:
        optimizer.step()
    dist.all_gather_object(everyone := [None] * SIZE, counts)
    return everyone


def total(everyone, key):
    return sum(x[key] for x in everyone)


def check_muons_traffic():
    for how, passes in (("fsdp", 2 * (SIZE - 1) / SIZE), ("ddp", SIZE - 1)):
        few, many = (counted(how, up.Muon(), [(12, 10)] * n) for n in (8, 64))
        assert few[RANK]["collectives"] == many[RANK]["collectives"] == (5 if how == "fsdp" else 1)
        for n, everyone in ((8, few), (64, many)):
            assert total(everyone, "matrices") == n and everyone[RANK]["matrices"] <= -(-n // SIZE)
            assert total(everyone, "bytes") == round(passes * n * 12 * 10 * 8)
    with (
        mock.patch("updaters.backends.reference.targets._ROUND", 1),
        mock.patch("updaters.backends.reference.targets._BATCH", 1),
    ):
        assert counted("fsdp", up.Muon(), [(12, 10)] * 2 * SIZE)[RANK]["collectives"] == 3 + 2 * 2
        check_agrees_and_resumes("fsdp", up.Muon())


def check_whole_stacks_and_blocks_stay():
    stack = {"updater": up.Muon(), "groups": [{"match": "*", "axes": {"stacked": 0}}]}
    for config, shape, matrices in (
        (stack, (SIZE + 1, 4, 6), SIZE + 1),
        (up.Muon(matrices="stack"), (1 + SIZE, 4, 6), SIZE + 1),
        (up.Muon(split=2 * SIZE), (6 * SIZE, 5), 2 * SIZE),
        (up.Muon(split=[4, 1, 1]), (6 * SIZE, 5), 3 * SIZE),
    ):
        check_agrees_and_resumes("fsdp", config, [shape] * 2)
        everyone = counted("fsdp", config, [shape])
        assert (total(everyone, "bytes"), total(everyone, "matrices")) == (0, matrices)
    check_agrees_and_resumes("fsdp", up.Muon(split=[5, 1, 1]), [(7, 5)] * 2)


def check_soaps_decompositions_have_owners():
    soap = up.SOAP(precondition_every=2, max_precondition_size=5)
    for how in ("fsdp", "ddp"):
        check_agrees_and_resumes(how, soap, [*SHAPES[:3], (4, 4), (5,)])
        everyone = counted(how, soap, [(4, 4)] * 6, warm_up=2)
        assert total(everyone, "matrices") == 12 and everyone[RANK]["matrices"] == 12 // SIZE


def check_a_devices_sums_are_reduced():
    """The host's reference stands in for a device's plain calls."""
    with mock.patch("updaters.backends.torch.is_on_host", lambda tensor: False):
        clipped = {"updater": up.Muon(), "clip": up.AdaptiveClip(), "on_nonfinite": "skip"}
        check_agrees_and_resumes("fsdp", clipped)
        for rule in (
            up.Adafactor(),
            up.Lamb(),
            up.Prodigy(),
            up.RowWiseAdagrad(),
            up.AdamW(cautious=True),
        ):
            config = {"updater": rule, "on_nonfinite": "skip", "accumulate": 2}
            check_agrees_and_resumes("fsdp", config, [*SHAPES, (9,)])
            few, many = (counted("fsdp", rule, [(64, 64)] * n)[RANK] for n in (2, 9))
            assert few["collectives"] == many["collectives"] and not many["bytes"], (
                rule,
                few,
                many,
            )
            assert many["small"] < 0.1 * SIZE * 9 * 64 * 64 * 8


def check_the_host_never_waits():
    from updaters.backends.torch import TorchDevice

    with mock.patch("updaters.backends.torch.is_on_host", lambda tensor: False):
        for rule in (up.AdamW(), up.Lamb(), up.Muon()):
            config = {"updater": rule, "on_nonfinite": "ignore", "clip": up.GlobalNorm(max_norm=1)}
            model, optimizer = made("fsdp", config | {"accumulate": 2}, [(7, 5)] * 2)
            fit(model, optimizer, [0])
            with (
                mock.patch.object(TorchDevice, "to_host", side_effect=AssertionError),
                mock.patch.object(up.distributed.ranks.Ranks, "stack", side_effect=AssertionError),
            ):
                for _ in range(4):
                    optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK, SIZE, FOLDER = dist.get_rank(), dist.get_world_size(), Path(sys.argv[1])
    for kind in MUONS:
        for how in ("fsdp", "ddp"):
            check_agrees_and_resumes(
                how, {"updater": kind(learning_rate=0.1), "clip": up.GlobalNorm(max_norm=1)}
            )
    for name in (*up.Constraint.registered(), "cautious", "skip_spikes"):
        for rule in (up.AdamW(learning_rate=0.1), up.NorMuon(learning_rate=0.1)):
            check_agrees_and_resumes("fsdp", {"updater": rule, **FEATURES[name]})
    check_muons_traffic()
    check_whole_stacks_and_blocks_stay()
    check_soaps_decompositions_have_owners()
    check_a_devices_sums_are_reduced()
    check_the_host_never_waits()
    dist.destroy_process_group()
