"""A convolutional network trains in torch, goes on in its flax twin, and comes back."""

import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import torch
from flax.traverse_util import unflatten_dict
from sklearn.datasets import load_digits

import updaters as up
from updaters.interop import optax as uo
from updaters.interop import torch as ut

jax.config.update("jax_enable_x64", True)
STEPS, BATCH = 90, 32
RECIPE = up.TrainingConfig.load(Path(__file__).parent.parent / "config" / "muon.json")
PEAKS = {"updater.learning_rate.peak": 0.03, "groups.0.updater.learning_rate.peak": 0.03}
CONFIG = RECIPE.override(PEAKS).for_steps(STEPS)
TO_FLAX = {"*.weight": ["*.kernel", "*.scale"], "*.running_*": "*.*"}
TO_TORCH = {
    "*.kernel": "*.weight", "*.scale": "*.weight", "*.mean": "*.running_mean", "*.var": "*.running_var"
}  # fmt: skip
images, labels = load_digits(return_X_y=True)
images = images.reshape(-1, 8, 8, 1) / 16


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = torch.nn.Conv2d(1, 16, 3, bias=False)
        self.norm = torch.nn.BatchNorm2d(16)
        self.conv2 = torch.nn.Conv2d(16, 32, 3)
        self.hidden = torch.nn.Linear(32, 32)
        self.head = torch.nn.Linear(32, 10)

    def forward(self, x):
        x = self.norm(self.conv1(x.permute(0, 3, 1, 2))).relu()
        return self.head(self.hidden(self.conv2(x).relu().mean((2, 3))).relu())


class FlaxNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (3, 3), padding="VALID", use_bias=False, name="conv1")(x)
        x = nn.relu(nn.BatchNorm(False, momentum=0.9, param_dtype=float, name="norm")(x))
        x = nn.relu(nn.Conv(32, (3, 3), padding="VALID", name="conv2")(x)).mean((1, 2))
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(32, name="hidden")(x)))


def batches(start, stop):
    for step in range(start, stop):
        chosen = np.random.default_rng(step).integers(len(images), size=BATCH)
        yield images[chosen], labels[chosen]


def in_torch(stop, path=None):
    torch.manual_seed(0)
    model = TorchNet().double()
    optimizer = ut.Optimizer(model, CONFIG)
    if path is not None:
        optimizer.restore(path)
    for x, y in batches(optimizer.inner.iteration, stop):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    return model, optimizer


def in_flax(stop, run):
    model, tx = FlaxNet(), uo.transformation(CONFIG)

    def loss(params, stats, x, y):
        variables = {"params": params, "batch_stats": stats}
        logits, changed = model.apply(variables, x, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), changed

    @jax.jit
    def step(params, state, stats, x, y):
        grads, changed = jax.grad(loss, has_aux=True)(params, stats, x, y)
        updates, state = tx.update(grads, state, params)
        # torch's running variance takes the unbiased estimate, and flax's the biased one.
        norm, n = changed["batch_stats"]["norm"], BATCH * 6 * 6
        norm["var"] += (norm["var"] - 0.9 * stats["norm"]["var"]) / (n - 1)
        return optax.apply_updates(params, updates), state, changed["batch_stats"]

    params = jax.tree.map(np.float64, model.init(jax.random.key(0), images[:1])["params"])
    twin, _ = run.rebuild(params, rename=TO_FLAX, keep_weights=True)
    params, state = uo.to_optax(twin, params, tx.init(params))
    stats = unflatten_dict({x: twin.buffers[x] for x in ("norm.mean", "norm.var")}, sep=".")
    for x, y in batches(twin.iteration, stop):
        params, state, stats = step(params, state, stats, x, y)
    return uo.from_optax(CONFIG, params, state, buffers=stats)


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "run.ckpt"
    in_torch(STEPS // 3)[1].save(path)
    first = up.load(path)
    second = in_flax(2 * STEPS // 3, first)
    second.rebuild(first.params, rename=TO_TORCH, keep_weights=True)[0].save(path)
    moved = in_torch(STEPS, path)[0].eval()

unbroken = in_torch(STEPS)[0].state_dict()
arrays = {name: x for name, x in moved.state_dict().items() if x.is_floating_point()}
print(f"accuracy: {np.mean(moved(torch.tensor(images)).argmax(1).numpy() == labels):.1%}")
print(
    f"largest difference: {max((x - unbroken[name]).abs().max() for name, x in arrays.items()):.1e}"
)
