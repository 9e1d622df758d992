"""Adds gradients up over several calls, and hands their sum to the update."""

from collections.abc import Sequence

import numpy as np

from updaters.arrays import Array, DType, address
from updaters.backends.cpu.engine import Engine
from updaters.config.settings import Settings
from updaters.rules.sgd import Sgd
from updaters.step.gradients import Gradients, locate
from updaters.step.sparse import SparseRows
from updaters.step.target import Target
from updaters.training.run import Run
from updaters.training.window import Window


class Accumulator:
    """Adding is a step of SGD at the rate -1, on the sums in place of the weights."""

    def __init__(self, run: Run, targets: Sequence[Target], gradient_dtype: DType) -> None:
        self._run, self._targets = run, targets
        self._sums = [run.buffers.parts[t.name].per_weight.get("accumulator") for t in targets]
        settings = {frozen: Settings(Sgd(), frozen=frozen) for frozen in (False, True)}
        self.engine = Engine(
            [
                Target(
                    name=target.name,
                    geometry=target.geometry,
                    settings=settings[target.settings.frozen],
                    dtype=target.gradient_dtype,
                    gradient_dtype=gradient_dtype,
                    piece=target.piece,
                    weights=sums,
                )
                for target, sums in zip(targets, self._sums, strict=True)
            ]
        )
        self.rates = np.array([-1.0]), np.zeros(len(targets), np.int64)
        self._addresses = np.array(
            [
                0 if sums is None else address(sums) - target.piece.start * sums.itemsize
                for target, sums in zip(targets, self._sums, strict=True)
            ],
            np.int64,
        )

    def total(self) -> Gradients:
        """The sums so far. One that only sparse gradients went into is sparse too."""
        window, sparse = self._run.window, []
        for index, rows in window.sparse_rows().items():
            sums = self._shaped(index)
            sparse.append((index, SparseRows(rows, sums[rows])))
            sums[rows] = 0  # the update clears only what it reads in place
        located = locate(self._targets, sparse)
        return located._replace(
            addresses=np.where(window.dense, self._addresses, located.addresses)
        )

    def restart(self, *, clear: bool) -> None:
        self._run.window = Window.empty(len(self._targets))
        if clear:
            self._run.buffers.flat["accumulator"][:] = 0

    def _shaped(self, index: int) -> Array:
        sums = self._sums[index]
        assert sums is not None
        return self._targets[index].geometry.view(sums)
