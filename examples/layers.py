"""A small framework, built as DL4J is: layers share three flat buffers, and each has an updater.

It trains on scikit-learn's digits under a global clip, accumulation and a plateau, with two layers
that share their weights. It is checkpointed in mid-epoch, and resumes to the same bytes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import updaters as up

CONFIG = up.TrainingConfig.load(Path(__file__).with_name("layers.json"))
EPOCHS, BATCH = 25, 16


class Dense:
    """It owns no memory: its weights, gradients and state are slices of the network's."""

    def __init__(self, weights, relu=True):
        self.initial, self.relu = {"W": weights, "b": np.zeros(weights.shape[1], np.float32)}, relu

    def attach(self, opt, name):
        self.W, self.b, self.dW, self.db = (
            x[f"{name}.{key}"] for x in (opt.params, opt.grads) for key in "Wb"
        )
        self.slices, self.updater = opt.layer(name), opt.updater(name)

    def forward(self, x):
        self.x, self.y = x, x @ self.W + self.b
        return np.maximum(self.y, 0) if self.relu else self.y

    def backward(self, error):
        """It adds to its gradients, since a tied weight gets one from each of its layers."""
        error = error * (self.y > 0) if self.relu else error
        self.dW += self.x.T @ error
        self.db += error.sum(axis=0)
        return error @ self.W.T

    def update(self):
        self.updater.step(self.slices.params, self.slices.grads)


class Network:
    def __init__(self, layers, config):
        self.layers = layers
        self.opt = up.Optimizer(config, {name: layer.initial for name, layer in layers.items()})
        for name, layer in layers.items():
            layer.attach(self.opt, name)

    def predict(self, x):
        for layer in self.layers.values():
            x = layer.forward(x)
        odds = np.exp(x - x.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def loss(self, x, y):
        return -np.log(self.predict(x)[np.arange(len(y)), y] + 1e-12).mean()

    def fit(self, x, y):
        error = self.predict(x)
        error[np.arange(len(y)), y] -= 1
        for layer in reversed(self.layers.values()):
            error = layer.backward(error)
        with self.opt.stepping(batch_size=len(y), zero_grads=True):
            for layer in self.layers.values():
                layer.update()


images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    (images / 16).astype(np.float32), labels, test_size=0.24, random_state=0, stratify=labels
)
x_train, x_held, y_train, y_held = train_test_split(x_train, y_train, test_size=0.1, random_state=0)
PER_EPOCH = -(-len(x_train) // BATCH)


def new_network():
    rng = np.random.default_rng(0)
    first, shared, last = (
        rng.normal(0, (2 / shape[0]) ** 0.5, shape).astype(np.float32)
        for shape in ((64, 96), (96, 96), (96, 10))
    )
    layers = {"fc1": Dense(first), "fc2": Dense(shared), "fc3": Dense(shared)}
    return Network(layers | {"out": Dense(last, relu=False)}, CONFIG)


def train(network, until):
    opt = network.opt
    while (seen := opt.extra.get("batches", 0)) < until:
        # The batch follows from a count that is saved with the run, so the data resumes too.
        epoch, number = divmod(seen, PER_EPOCH)
        batch = np.random.default_rng(epoch).permutation(len(x_train))[number * BATCH :][:BATCH]
        network.fit(x_train[batch], y_train[batch])
        opt.extra["batches"] = seen + 1
        if number == PER_EPOCH - 1:
            opt.observe(network.loss(x_held, y_held))
    return network


def main():
    stop, end = 7 * PER_EPOCH + 12, EPOCHS * PER_EPOCH
    resumed = new_network()
    with tempfile.TemporaryDirectory() as folder:
        train(new_network(), stop).opt.save(Path(folder) / "layers.ckpt")
        resumed.opt.restore(Path(folder) / "layers.ckpt")
    print(f"resumed at iteration {resumed.opt.iteration}, batch {stop % PER_EPOCH} of {PER_EPOCH}")
    ours, unbroken = train(resumed, end).opt, train(new_network(), end).opt

    for layer in resumed.layers.values():
        print(layer.updater)
    identical = all(
        getattr(ours, name).flat.tobytes() == getattr(unbroken, name).flat.tobytes()
        for name in ("params", "state")
    )
    print(f"final rate: {ours.learning_rate('fc1.W'):.1e}")
    print(f"held-out accuracy: {(resumed.predict(x_test).argmax(axis=1) == y_test).mean():.1%}")
    print(f"weights and state identical to the unbroken run: {identical}")
    return 0 if identical else 1


if __name__ == "__main__":
    sys.exit(main())
