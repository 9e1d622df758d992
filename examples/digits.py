"""Trains a numpy MLP on scikit-learn's digits, stops half-way, and resumes in a new process."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import updaters as up

CONFIG = Path(__file__).with_name("digits.json")
EPOCHS, BATCH, HIDDEN = 40, 32, 128

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    (images / 16).astype(np.float32), labels, test_size=0.24, random_state=0, stratify=labels
)


def initial_weights(rng, dtype=np.float32):
    weights = {}
    for layer, (inputs, outputs) in {"fc1": (64, HIDDEN), "fc2": (HIDDEN, 10)}.items():
        weights[f"{layer}.weight"] = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
        weights[f"{layer}.bias"] = np.zeros(outputs)
    return {name: values.astype(dtype) for name, values in weights.items()}


def forward(params, x):
    hidden = np.maximum(x @ params["fc1.weight"] + params["fc1.bias"], 0)
    logits = hidden @ params["fc2.weight"] + params["fc2.bias"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def backward(params, grads, x, y):
    """Write the gradients of the cross-entropy, summed over the batch."""
    hidden, error = forward(params, x)
    error[np.arange(len(y)), y] -= 1
    hidden_error = error @ params["fc2.weight"].T * (hidden > 0)
    grads["fc2.weight"], grads["fc2.bias"] = hidden.T @ error, error.sum(axis=0)
    grads["fc1.weight"], grads["fc1.bias"] = x.T @ hidden_error, hidden_error.sum(axis=0)


def train_epoch(opt, rng):
    order = rng.permutation(len(x_train))
    for batch in np.split(order, range(BATCH, len(order), BATCH)):
        backward(opt.params, opt.grads, x_train[batch], y_train[batch])
        opt.step(batch_size=len(batch))
    opt.end_epoch()


def train(opt, rng, until, label):
    for _ in track(range(opt.epoch, until), f"{label:<24}"):
        train_epoch(opt, rng)
    return opt


def from_scratch(until, label):
    rng = np.random.default_rng(0)
    opt = up.Optimizer(up.TrainingConfig.load(CONFIG), initial_weights(rng))
    return train(opt, rng, until, label), rng


def resume(path):
    opt, rng = up.load(path), np.random.default_rng()
    rng.bit_generator.state = opt.extra["rng"]
    train(opt, rng, EPOCHS, "resumed in a new process").save(path)


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "digits.ckpt"
        opt, rng = from_scratch(EPOCHS // 2, "first half")
        opt.save(path, extra={"rng": rng.bit_generator.state})
        subprocess.run([sys.executable, __file__, path], check=True)
        resumed = up.load(path)
    unbroken, _ = from_scratch(EPOCHS, "unbroken run")

    accuracy = (forward(resumed.params, x_test)[1].argmax(axis=1) == y_test).mean()
    identical = (
        resumed.params.flat.tobytes() == unbroken.params.flat.tobytes()
        and resumed.state.flat.tobytes() == unbroken.state.flat.tobytes()
    )
    print(f"held-out accuracy: {accuracy:.1%} after {resumed.iteration} steps")
    print(f"weights and state identical to the unbroken run: {identical}")
    return 0 if identical and accuracy >= 0.96 else 1


if __name__ == "__main__":
    sys.exit(resume(sys.argv[1]) if sys.argv[1:] else main())
