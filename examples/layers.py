"""A small framework, built as DL4J is: layers share three flat buffers, and each has an updater.

It trains on scikit-learn's digits, is checkpointed in mid-epoch, and resumes to the same bytes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import updaters as up

CONFIG = up.TrainingConfig.load(Path(__file__).with_name("layers.json"))
EPOCHS, BATCH = 20, 32


class Dense:
    """It owns no memory: its weights, gradients and state are slices of the network's."""

    def __init__(self, inputs, outputs, relu=True):
        self.shapes, self.relu = {"W": (inputs, outputs), "b": (outputs,)}, relu

    def attach(self, params, grads, updater):
        self.params, self.grads, self.updater = params, grads, updater
        self.W, self.b = self.split(params)
        self.dW, self.db = self.split(grads)

    def split(self, flat):
        outputs = self.shapes["b"][0]
        return flat[:-outputs].reshape(self.shapes["W"]), flat[-outputs:]

    def forward(self, x):
        self.x, self.y = x, x @ self.W + self.b
        return np.maximum(self.y, 0) if self.relu else self.y

    def backward(self, error):
        error = error * (self.y > 0) if self.relu else error
        self.dW[...], self.db[...] = self.x.T @ error, error.sum(axis=0)
        return error @ self.W.T

    def update(self, iteration, epoch):
        self.updater.step(self.params, self.grads, iteration, epoch)


class Network:
    def __init__(self, layers, config):
        self.layers, self.iteration = layers, 0
        self.layout = up.Layout(config, {name: layer.shapes for name, layer in layers.items()})
        self.params = np.zeros(self.layout.size, np.float32)
        self.grads = np.zeros(self.layout.size, np.float32)
        self.state = np.empty(self.layout.state_size, np.float32)
        self.attach(dict.fromkeys(layers), initialize=True)
        rng = np.random.default_rng(0)
        for layer in layers.values():
            layer.W[...] = rng.normal(0, (2 / len(layer.W)) ** 0.5, layer.W.shape)

    def attach(self, scalars, initialize):
        for name, layer in self.layers.items():
            at = self.layout.layer(name)
            updater = self.layout.instantiate(
                name, self.state[at.state], initialize=initialize, scalars=scalars[name]
            )
            layer.attach(self.params[at.params], self.grads[at.params], updater)

    def predict(self, x):
        for layer in self.layers.values():
            x = layer.forward(x)
        odds = np.exp(x - x.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def fit(self, x, y, epoch):
        error = self.predict(x)
        error[np.arange(len(y)), y] -= 1
        error /= len(y)
        for layer in reversed(self.layers.values()):
            error = layer.backward(error)
            layer.update(self.iteration, epoch)
        self.iteration += 1

    def as_optimizer(self):
        """The same memory, with what the flat state does not hold."""
        scalars = {name: layer.updater.scalars for name, layer in self.layers.items()}
        return up.Optimizer.from_buffers(
            self.layout, params=self.params, state=self.state, initialize=False,
            iteration=self.iteration, scalars=scalars,
        )  # fmt: skip

    def save(self, path):
        self.as_optimizer().save(path)

    def restore(self, path):
        opt = self.as_optimizer()
        opt.restore(path)  # into our buffers
        self.iteration = opt.iteration
        self.attach({name: opt.updater(name).scalars for name in self.layers}, initialize=False)


images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    (images / 16).astype(np.float32), labels, test_size=0.24, random_state=0, stratify=labels
)
PER_EPOCH = -(-len(x_train) // BATCH)


def new_network():
    layers = {"fc1": Dense(64, 128), "fc2": Dense(128, 64), "out": Dense(64, 10, relu=False)}
    return Network(layers, CONFIG)


def train(network, until):
    while network.iteration < until:
        # The batch follows from the iteration, so the data resumes too.
        epoch, number = divmod(network.iteration, PER_EPOCH)
        batch = np.random.default_rng(epoch).permutation(len(x_train))[number * BATCH :][:BATCH]
        network.fit(x_train[batch], y_train[batch], epoch)
    return network


def main():
    stop, end = 7 * PER_EPOCH + 11, EPOCHS * PER_EPOCH
    resumed = new_network()
    with tempfile.TemporaryDirectory() as folder:
        train(new_network(), stop).save(Path(folder) / "layers.ckpt")
        resumed.restore(Path(folder) / "layers.ckpt")
    print(f"resumed at iteration {resumed.iteration}, batch {stop % PER_EPOCH} of {PER_EPOCH}")
    train(resumed, end)
    unbroken = train(new_network(), end)

    for layer in resumed.layers.values():
        print(layer.updater)
    identical = all(
        getattr(resumed, name).tobytes() == getattr(unbroken, name).tobytes()
        for name in ("params", "state")
    )
    print(f"held-out accuracy: {(resumed.predict(x_test).argmax(axis=1) == y_test).mean():.1%}")
    print(f"weights and state identical to the unbroken run: {identical}")
    return 0 if identical else 1


if __name__ == "__main__":
    sys.exit(main())
