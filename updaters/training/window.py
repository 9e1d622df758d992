"""The gradients that have been accumulated since the last update."""

from dataclasses import dataclass, field

import numpy as np

from updaters.arrays import Array
from updaters.step.gradients import Gradients

TOTALS = ("calls", "gradients", "examples")


@dataclass
class Window:
    """Their sums are in the accumulator buffer. This records what went into them."""

    dense: Array
    """Which parameters have had a dense gradient."""
    rows: dict[int, list[Array]] = field(default_factory=dict)
    """The rows that sparse gradients have listed, by parameter."""
    calls: int = 0
    gradients: int = 0
    """The calls, counted once for each process."""
    examples: float = 0.0
    """The sum of their batch sizes, where a call without one counts as 1."""

    @classmethod
    def empty(cls, parameters: int) -> "Window":
        return cls(np.zeros(parameters, bool))

    def add(self, gradients: Gradients, count: int, examples: float) -> None:
        dense = np.array([array is not None for array in gradients.arrays])
        for index, rows in gradients.rows.items():
            dense[index] = False
            self.rows.setdefault(index, []).append(rows.copy())
        self.dense |= dense
        self.calls += 1
        self.gradients += count
        self.examples += examples

    def totals(self) -> tuple[int, int, float]:
        return self.calls, self.gradients, self.examples

    def sparse_rows(self) -> dict[int, Array]:
        """The distinct rows of each parameter that has had only sparse gradients."""
        return {
            i: np.unique(np.concatenate(rows)) for i, rows in self.rows.items() if not self.dense[i]
        }
