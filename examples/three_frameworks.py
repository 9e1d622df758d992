"""One run, one JSON file: a third of its steps in numpy, a third in torch, and a third in JAX."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import torch
from sklearn.datasets import load_digits

import updaters as up
from updaters.interop import optax as uo
from updaters.interop import torch as ut

jax.config.update("jax_enable_x64", True)
CONFIG = up.TrainingConfig.load(Path(__file__).with_name("digits.json"))
STEPS, BATCH = 300, 32
SHAPES = {"0.weight": (32, 64), "0.bias": (32,), "2.weight": (10, 32), "2.bias": (10,)}
images, labels = load_digits(return_X_y=True)
images, targets = images / 16, np.eye(10)[labels]


def batches(start, stop):
    for step in range(start, stop):
        chosen = np.random.default_rng(step).integers(len(images), size=BATCH)
        yield images[chosen], targets[chosen]


def forward(xp, p, x):
    hidden = xp.tanh(x @ p["0.weight"].T + p["0.bias"])
    return hidden, hidden @ p["2.weight"].T + p["2.bias"]


def in_numpy(stop):
    rng = np.random.default_rng(0)
    opt = up.Optimizer(CONFIG, {name: rng.normal(0, 0.1, shape) for name, shape in SHAPES.items()})
    for x, y in batches(0, stop):
        hidden, logits = forward(np, opt.params, x)
        error = (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True) - y) / BATCH
        inner = error @ opt.params["2.weight"] * (1 - hidden**2)
        first = {"weight": inner.T @ x, "bias": inner.sum(axis=0)}
        opt.step({"0": first, "2": {"weight": error.T @ hidden, "bias": error.sum(axis=0)}})
    return opt


def in_torch(path, stop):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))
    optimizer = ut.Optimizer(model.double(), CONFIG)
    optimizer.restore(path)
    for x, y in batches(optimizer.inner.iteration, stop):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    optimizer.save(path)


def in_jax(path, stop):
    tx = uo.transformation(CONFIG)

    def loss(params, x, y):
        return optax.softmax_cross_entropy(forward(jax.numpy, params, x)[1], y).mean()

    @jax.jit
    def step(params, state, x, y):
        updates, state = tx.update(jax.grad(loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    params = {name: jax.numpy.zeros(shape) for name, shape in SHAPES.items()}
    params, state = uo.to_optax(up.load(path), params, tx.init(params))
    for x, y in batches(int(state.iteration), stop):
        params, state = step(params, state, x, y)
    uo.from_optax(CONFIG, params, state).save(path)


def report(where, opt):
    accuracy = np.mean(forward(np, opt.params, images)[1].argmax(axis=1) == labels)
    print(f"{where:>8}: iteration {opt.iteration}, accuracy {accuracy:.1%}")
    return opt


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "run.ckpt"
    report("numpy", in_numpy(STEPS // 3)).save(path)
    in_torch(path, 2 * STEPS // 3)
    report("torch", up.load(path))
    in_jax(path, STEPS)
    moved = report("JAX", up.load(path))

unbroken = report("unbroken", in_numpy(STEPS))
difference = max(np.abs(moved.params[name] - unbroken.params[name]).max() for name in SHAPES)
print(f"largest difference: {difference:.1e}")
