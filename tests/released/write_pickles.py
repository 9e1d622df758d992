"""Wrote pickles.pkl, with the first release (8fb0ad3) on the path. It is never written again."""

import pickle
from pathlib import Path

import numpy as np

import updaters as up


def objects():
    config = up.TrainingConfig(
        updater=up.TorchNAdam(learning_rate=up.Map(values={0: 0.5, 2: 0.25})),
        groups=[{"match": "*.b", "updater": {"beta1": 0.5}}, {"match": "ice", "frozen": True}],
        regularization=[up.L2(coefficient=0.125)], clip=up.GlobalNorm(max_norm=4),
        plateau={"window_size": 2}, ema={},
    )  # fmt: skip
    table = np.arange(6.0).reshape(3, 2).copy("F")
    opt = up.Optimizer(config, {"a.w": table, "a.b": np.ones(2), "ice": 1.0, "tied.w": table})
    opt.grads.flat = 1
    report = opt.step()
    updater = up.TorchNAdam().instantiate(np.empty(4), True, shape=2)
    updater.apply(np.ones(2), 0)
    legacy = up.LegacyAdaGrad(shape=(2, 2))
    legacy.column_update(2.0, 1)
    return {
        "config": config,
        "rules": [rule() for name, rule in up.UpdaterConfig.registered().items()][:32],
        "optimizer": opt,
        "layout": opt.layout,
        "params": opt.params,
        "updater": updater,
        "legacy": legacy,
        "rows": up.SparseRows([1], [[1.0, 2.0]]),
        "reports": [report, opt.rebuild(opt.params)[1]],
    }


if __name__ == "__main__":
    Path(__file__).with_name("pickles.pkl").write_bytes(pickle.dumps(objects()))
