"""The optimizer's step alone: AdamW at three sizes, every other rule, and sparse rows."""

import itertools
from functools import partial

import numpy as np
import optax
import torch
from contenders import limit, numpy_adamw, optaxs, ours, torchs
from harness import duration, heading, model, race, row

import updaters as up

LARGE = 50_000_000, 48
FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)
CLIPPED = up.TrainingConfig(updater=up.AdamW(), clip=up.GlobalNorm(max_norm=1))
ALONE = up.TrainingConfig(updater=up.AdamW(), on_nonfinite="ignore")


def adamw():
    """Returns the clipped rows, for the chart."""
    heading(
        "AdamW",
        "Values in tensors",
        "Step",
        "updaters",
        "torch",
        "optax",
        "numpy",
        "torch / ours",
        "Of the limit",
    )
    charted = {}
    for values, tensors in [(10_000, 6), (1_000_000, 400), LARGE]:
        data = model(values, tensors), model(values, tensors, seed=1)
        large = values == LARGE[0]
        for clip in (True, False):
            configs = {"clipped": CLIPPED} if clip else {"checked for NaN": up.AdamW()}
            if large and not clip:
                configs |= {
                    "alone": ALONE,
                    "alone, bfloat16 state": ALONE.replace(state_dtype="bfloat16"),
                }
            chain = [optax.clip_by_global_norm(1.0)] * clip + [optax.adamw(1e-3, weight_decay=0.01)]
            contenders = {
                "torch": torchs(FUSED_ADAMW, *data, clip),
                "optax": optaxs(optax.chain(*chain), *data),
                "numpy": numpy_adamw(*data, clip),
            }
            for label, config in configs.items():
                contenders[label] = (opt := ours(config, *data)).step
                if large:
                    contenders[label, "limit"] = limit(opt, reads_first="alone" not in label)
            times = race(contenders, rounds=15 if large else 31)
            for label in configs:
                shown = {"updaters": times[label]} | {
                    peer: times[peer] for peer in ("torch", "optax", "numpy")
                }
                share = f"{times[label, 'limit'] / times[label]:.0%}" if large else ""
                row(
                    f"{values:,} in {tensors}",
                    label,
                    *map(duration, shown.values()),
                    f"{times['torch'] / times[label]:.2f}",
                    share,
                )
                if clip:
                    charted[f"{values:,} values\n{tensors} tensors"] = shown
    return charted


def in_torch(kind, fused=False, **options):
    paths = [{"fused": True}] if fused else [{"foreach": True}, {"foreach": False}]
    return [partial(kind, lr=1e-3, **options, **path) for path in paths]


def nearest_peers():
    """For each rule, the same algorithm or its closest namesake in torch and in optax."""
    optim, rate = torch.optim, 1e-3
    families = {
        ("Sgd", "NoOp"): (in_torch(optim.SGD, True), optax.sgd(rate)),
        ("Momentum", "Nesterovs"): (in_torch(optim.SGD, True, momentum=0.9), optax.sgd(rate, 0.9)),
        ("Adam",): (in_torch(optim.Adam, True), optax.adam(rate)),
        ("AMSGrad",): (in_torch(optim.Adam, True, amsgrad=True), optax.amsgrad(rate)),
        ("AdaBelief",): ([], optax.adabelief(rate)),
        ("AdaMax", "TorchAdamax"): (in_torch(optim.Adamax), optax.adamax(rate)),
        ("Nadam", "TorchNAdam"): (in_torch(optim.NAdam), optax.nadam(rate)),
        ("RAdam",): (in_torch(optim.RAdam), optax.radam(rate)),
        ("AdaGrad", "TorchAdagrad", "OptaxAdagrad"): (
            in_torch(optim.Adagrad, True),
            optax.adagrad(rate),
        ),
        ("RmsProp", "TorchRMSprop", "OptaxRMSprop"): (in_torch(optim.RMSprop), optax.rmsprop(rate)),
        ("AdaDelta", "TorchAdadelta"): (in_torch(optim.Adadelta), optax.adadelta(rate)),
        ("Lion",): ([], optax.lion(rate)),
        ("Adan",): ([], optax.adan(rate)),
        ("AdEMAMix",): ([], optax.contrib.ademamix(rate)),
        ("ScheduleFreeAdamW",): ([], optax.contrib.schedule_free_adamw(rate)),
    }
    covered = {"AdamW", *itertools.chain(*families)}
    for name, rule in up.UpdaterConfig.registered().items():
        if name not in covered and not issubclass(rule, up.TensorRule | up.RowWiseAdagrad):
            families[name,] = [], None
    return families


def rules():
    heading(
        "Every other elementwise rule, alone, on 50 million values",
        "Rule",
        "updaters",
        "torch",
        "optax",
        "Best peer / ours",
        "Of the limit",
    )
    data = model(*LARGE), model(*LARGE, seed=1)
    for names, (makers, transformation) in nearest_peers().items():
        contenders = {("torch", i): torchs(make, *data) for i, make in enumerate(makers)}
        if transformation is not None:
            contenders["optax", 0] = optaxs(transformation, *data)
        for name in names:
            opt = ours({"updater": {"type": name}, "on_nonfinite": "ignore"}, *data)
            contenders |= {(name, "step"): opt.step, (name, "limit"): limit(opt)}
        times = race(contenders, rounds=11, burst=0.1)
        peers = [
            min((t for (who, _), t in times.items() if who == peer), default=None)
            for peer in ("torch", "optax")
        ]
        for name in names:
            own, known = times[name, "step"], [t for t in peers if t]
            ratio = f"{min(known) / own:.2f}" if known else "-"
            row(
                name,
                *(duration(t) if t else "-" for t in (own, *peers)),
                ratio,
                f"{times[name, 'limit'] / own:.0%}",
            )


def zero_gradients():
    heading(
        "AdamW on 1 million values, after 2,000 steps of zero gradients",
        "Library",
        "Fresh",
        "After",
        "After / fresh",
    )
    data = model(10**6, 1), model(10**6, 1, seed=1)
    opt, stale = ours(up.AdamW(), *data), torchs(FUSED_ADAMW, *data)
    for step in range(2001):
        opt.step(zero_grads=True)
        stale()
        if step == 0:
            stale.params[0].grad.zero_()
    fresh = {"updaters": ours(up.AdamW(), *data).step, "torch": torchs(FUSED_ADAMW, *data)}
    times = race(fresh | {"updaters after": opt.step, "torch after": stale})
    for name in fresh:
        row(
            name,
            duration(times[name]),
            duration(times[f"{name} after"]),
            f"{times[f'{name} after'] / times[name]:.2f}",
        )


def sparse():
    heading(
        "4,096 random rows of a 1,000,000 x 64 table",
        "Rule",
        "updaters",
        "Peer",
        "Its time",
        "Peer / ours",
    )
    rng = np.random.default_rng(0)
    table, values = (rng.standard_normal((rows, 64), np.float32) for rows in (10**6, 4096))
    batches = rng.integers(0, len(table), (200, len(values)))  # too many to stay in cache
    rows = itertools.cycle(batches)
    param = torch.tensor(table, requires_grad=True)
    theirs = torch.optim.SparseAdam([param])
    grads = itertools.cycle(
        [
            torch.sparse_coo_tensor(b[None], values, table.shape, check_invariants=False)
            for b in batches
        ]
    )

    def torch_step():
        param.grad = next(grads)
        theirs.step()

    def our_step(rule):
        opt = up.Optimizer(rule, {"table": table})
        return lambda: opt.step({"table": up.SparseRows(next(rows), values)})

    for rule, peer, step in (
        (up.Adam(), "torch's SparseAdam", torch_step),
        (up.RowWiseAdagrad(), "our AdaGrad", our_step(up.AdaGrad())),
    ):
        own, other = race({"ours": our_step(rule), "peer": step}, rounds=31).values()
        row(rule.type, duration(own), peer, duration(other), f"{other / own:.2f}")
