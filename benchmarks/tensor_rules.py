"""The rules that take sums or multiply matrices, through the torch adapter."""

from functools import partial

import numpy as np
import torch
from contenders import adapted, torchs
from harness import duration, heading, race, row

import updaters as up

SIZES = [(16, 1024), (400, 50)]


def squares(count, side, seed):
    rng = np.random.default_rng(seed)
    return {f"layer{i}.w": rng.standard_normal((side, side), np.float32) for i in range(count)}


def muons_products(count, side):
    """Those of five Newton-Schulz steps, in one batch, into arrays that are there already."""
    x = torch.randn(count, side, side) / side
    gram, square, out = (torch.empty_like(x) for _ in range(3))

    def run():
        for _ in range(5):
            torch.bmm(x, x.mT, out=gram)
            torch.bmm(gram, gram, out=square)
            torch.bmm(square, x, out=out)

    return run


def ten(step):
    """SOAP finds a new basis at every tenth step."""
    return lambda: [step() for _ in range(10)]


def tensor_rules():
    import pytorch_optimizer
    import timm.optim

    heading(
        "Rules with sums and matrices",
        "Rule",
        "Tensors",
        "ut.Optimizer",
        "Peer",
        "Its time",
        "Peer / ours",
    )
    for count, side in SIZES:
        data = squares(count, side, 0), squares(count, side, 1)

        def show(rule, peer, ours, theirs, steps=1, rounds=11, size=f"{count} of {side} x {side}"):
            own, other = (t / steps for t in race({"ours": ours, "peer": theirs}, rounds).values())
            row(rule, size, duration(own), peer, duration(other), f"{other / own:.2f}")

        ours = partial(adapted, weights=data[0], gradients=data[1])
        show("Lamb", "timm", ours(up.Lamb()), torchs(timm.optim.Lamb, *data))
        show("Lamb", "our AdamW", ours(up.Lamb()), ours(up.AdamW()))
        show("Adafactor", "torch", ours(up.Adafactor()), torchs(torch.optim.Adafactor, *data))
        rounds = 1 if side > 100 else 5
        show(
            "Muon",
            "its products alone",
            ours(up.Muon()),
            muons_products(count, side),
            rounds=3 * rounds,
        )
        show(
            "SOAP",
            "pytorch_optimizer",
            ten(ours(up.SOAP())),
            ten(torchs(pytorch_optimizer.SOAP, *data)),
            10,
            rounds,
        )
