"""Wrote the folder 2ec0235, with that release on the path. It is never written again.

Each run has a config that a user could no longer give, and `expected.json` says how it went on.
"""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np

import updaters as up

FOLDER = Path(__file__).with_name("2ec0235")
SHAPES = {"body.weight": (3, 2), "body.bias": (3,), "head.weight": (2, 3)}
ADAMW = {"type": "AdamW", "learning_rate": 0.25}
CONFIGS = {
    "dead pattern": {
        "updater": ADAMW, "groups": [{"match": ["head.*", "bias"], "frozen": True}],
    },
    "typed group": {
        "updater": ADAMW, "groups": [{"ndim": 1, "updater": {"type": "AdamW", "weight_decay": 0}}],
    },
    "poly": {
        "type": "Sgd",
        "learning_rate": {"type": "poly", "initial_value": 0.25, "power": 1, "max_iter": 20},
    },
    "accuracy": {
        "updater": ADAMW, "plateau": {"monitor": "accuracy", "window_size": 1, "patience": 2},
    },
    "negative reward": {
        "updater": ADAMW,
        "plateau": {"monitor": "reward", "minimize": False, "window_size": 1, "patience": 2},
    },
    "no cooldown": {"updater": ADAMW, "plateau": {"window_size": 6, "patience": 2, "cooldown": 0}},
    "narrow start": {"updater": {"type": "ScheduleFreeAdamW"}, "state_dtype": "bfloat16"},
}  # fmt: skip
BOXED = {"updater": ADAMW, "groups": [{"match": "*.bias.value", "learning_rate_scale": 2}]}


def values(number):
    return {
        name: ((np.arange(np.prod(shape)) * 7 + number * 5) % 23 / 8 - 1.3)
        .reshape(shape)
        .astype("f4")
        for name, shape in SHAPES.items()
    }


def advance(opt, steps):
    for step in steps:
        opt.step(values(step))
        opt.observe(step - 100.0)
    return np.concatenate([opt.params[name].ravel() for name in SHAPES]).tolist()


def advance_in_jax(tx, params, state, steps):
    import jax
    import optax

    for step in steps:
        gradients = jax.tree.map(lambda x, step=step: np.cos(np.asarray(x) + step), params)
        updates, state = tx.update(gradients, state, params, metric=step - 100.0)
        params = optax.apply_updates(params, updates)
    return params, state


def flat(tree):
    import jax

    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]).tolist()


def boxed_params():
    from flax import nnx

    layer = {"weight": values(0)["body.weight"], "bias": values(0)["body.bias"]}
    return nnx.State({"body": {name: nnx.Param(x) for name, x in layer.items()}})


def torch_model():
    import torch

    model = torch.nn.ModuleDict(
        {"body": torch.nn.Linear(2, 3), "head": torch.nn.Linear(3, 2, False)}
    )
    model.load_state_dict({name: torch.from_numpy(x) for name, x in values(0).items()})
    return model


def write():
    import orbax.checkpoint as orbax
    import torch

    from updaters.interop import optax as uo
    from updaters.interop import torch as ut

    FOLDER.mkdir()
    expected, pickled = {}, {}
    for name, config in CONFIGS.items():
        advance(opt := up.Optimizer(config, values(0)), range(3))
        opt.save(FOLDER / f"{name}.ckpt")
        pickled[name] = pickle.dumps({"optimizer": opt, "layout": opt.layout, "params": opt.params})
        expected[name] = advance(opt, range(3, 9))

    layout = up.Layout(CONFIGS["dead pattern"], SHAPES)
    updater = layout.instantiate("body", np.empty(18), initialize=True)
    updater.step(np.ones(9), np.ones(9), 0)
    pickled["layer"] = pickle.dumps({"updater": updater, "placement": layout["body.bias"]})
    updater.step(weights := np.ones(9), np.arange(9.0), 1)
    expected["layer"] = weights.tolist()

    optimizer = ut.Optimizer(torch_model(), CONFIGS["dead pattern"])
    advance(optimizer.inner, range(3))
    pickled["torch"] = pickle.dumps(optimizer)

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    ut.Optimizer(model.parameters(), up.Adam()).save(FOLDER / "without the module.ckpt")

    store, opt = up.Checkpoints(FOLDER / "store", keep_best="loss"), up.Optimizer(ADAMW, values(0))
    for step, loss in enumerate((1, 2)):
        advance(opt, [step])
        store.save(opt, metrics={"loss": loss})

    tx = uo.transformation(CONFIGS["negative reward"])
    params, state = advance_in_jax(tx, values(0), tx.init(values(0)), range(3))
    with orbax.StandardCheckpointer() as saver:
        saver.save(FOLDER.absolute() / "orbax", {"params": params, "state": state})
    pickled["jax"] = pickle.dumps((params, state))
    expected["jax"] = flat(advance_in_jax(tx, params, state, range(3, 9))[0])

    tx = uo.transformation(BOXED)
    params, state = advance_in_jax(tx, boxed_params(), tx.init(boxed_params()), range(3))
    uo.from_optax(BOXED, params, state).save(FOLDER / "boxed.ckpt")
    expected["boxed"] = flat(advance_in_jax(tx, params, state, range(3, 9))[0])

    @up.register
    class StableAdamW(up.UpdaterConfig):
        learning_rate: up.LearningRate = 0.1

        def slots(self):
            return {"m": 0.0, "v": 0.0}

        def update(self, w, g, state, clock):
            return self.learning_rate * g

    up.Optimizer(StableAdamW(), values(0)).save(FOLDER / "own rule.ckpt")
    (FOLDER / "pickles.pkl").write_bytes(pickle.dumps(pickled))
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", up.UpdatersWarning)
    write()
