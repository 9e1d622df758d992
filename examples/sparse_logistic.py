"""A sparse logistic regression with AdagradDA, on scikit-learn's breast cancer data.

Each measurement is cut into 16 bins, so an example touches 30 of the 480 weights.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import updaters as up

BINS, EPOCHS, BATCH = 16, 20, 8

x, y = load_breast_cancer(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0, stratify=y)
edges = np.quantile(x_train, np.arange(1, BINS) / BINS, axis=0).T


def rows_of(examples):
    return (examples[:, :, None] > edges).sum(axis=2) + BINS * np.arange(len(edges))


def probability(rows):
    return 1 / (1 + np.exp(-(opt.params["weight"][rows].sum(axis=1) + opt.params["bias"])))


config = up.TrainingConfig.load(Path(__file__).with_name("sparse_logistic.json"))
opt = up.Optimizer(config, {"weight": np.zeros(BINS * len(edges)), "bias": 0.0})
rng = np.random.default_rng(0)
for _ in range(EPOCHS):
    for batch in np.array_split(rng.permutation(len(x_train)), len(x_train) // BATCH):
        rows = rows_of(x_train[batch])
        error = probability(rows) - y_train[batch]
        gradient = up.SparseRows(rows.ravel(), np.repeat(error, rows.shape[1]))
        opt.step({"weight": gradient, "bias": error.sum()}, batch_size=len(batch))

opt.catch_up()  # rows that the last batches left out still owe some L1 penalty
print(f"held-out accuracy: {((probability(rows_of(x_test)) > 0.5) == y_test).mean():.1%}")
print(
    f"exact zeros: {(opt.params['weight'] == 0).mean():.1%} of {opt.params['weight'].size} weights"
)
