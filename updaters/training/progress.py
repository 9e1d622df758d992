"""How far a run has come: all that it holds beside its large arrays."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from updaters.arrays import Array
from updaters.config.updater import TensorRule
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter
from updaters.step.gradients import Gradients
from updaters.step.spikes import UNKNOWN, window_of
from updaters.training.hyperparameters import Hyperparameters

TOTALS = ("calls", "gradients", "examples")


class History(NamedTuple):
    """One parameter's clocks. A clock is a step count with the rule's scalars.

    Rows that were added in mid-run have a clock of their own.
    """

    counts: list[int]
    scalars: dict[str, list[float]]
    row_clocks: Array | None = None
    """Which clock each row follows, if there are several."""

    @classmethod
    def fresh(cls, parameter: Parameter) -> "History":
        settings = parameter.settings
        scalars = {} if settings.frozen else settings.updater.scalars()
        return cls([0], {name: [value] for name, value in scalars.items()})

    def carried_to(self, parameter: Parameter, rows: Array | None) -> "History":
        """The clocks for a rebuilt parameter, whose row `i` comes from the old row `rows[i]`.

        Fresh rows get a new clock, and so step as in a new optimizer.
        """
        if parameter.frozen or isinstance(parameter.updater, TensorRule):
            return History(self.counts[:1], {name: x[:1] for name, x in self.scalars.items()})
        if rows is None:
            return self
        fresh = History.fresh(parameter)
        if not rows.size:
            return fresh
        clocks = np.full(len(rows), len(self.counts))
        clocks[rows >= 0] = 0 if self.row_clocks is None else self.row_clocks[rows[rows >= 0]]
        used, clocks = np.unique(clocks, return_inverse=True)
        return History(
            np.take(self.counts + fresh.counts, used).tolist(),
            {
                name: np.take(x + fresh.scalars[name], used).tolist()
                for name, x in self.scalars.items()
            },
            clocks.astype(np.int64) if len(used) > 1 else None,
        )


@dataclass
class Accumulation:
    """What has gone into the accumulator since the last update."""

    dense: Array
    """Which parameters have had a dense gradient."""
    rows: dict[int, list[Array]] = field(default_factory=dict)
    """The rows that sparse gradients have listed, by parameter."""
    calls: int = 0
    gradients: int = 0
    """The calls, counted once for each process."""
    examples: float = 0.0
    """The sum of the calls' batch sizes, where a call without one counts as 1."""

    def add(self, gradients: Gradients, count: int, examples: float) -> None:
        dense = np.array([array is not None for array in gradients.arrays])
        for index, rows in gradients.rows.items():
            dense[index] = False
            self.rows.setdefault(index, []).append(rows.copy())
        self.dense |= dense
        self.calls += 1
        self.gradients += count
        self.examples += examples

    def copy(self) -> "Accumulation":
        return replace(self, dense=self.dense.copy(), rows=dict(self.rows))

    def go_back_to(self, earlier: "Accumulation") -> None:
        vars(self).update(vars(earlier))

    def reset(
        self, calls: int = 0, gradients: int = 0, examples: float = 0.0, dense: Iterable[int] = ()
    ) -> None:
        self.calls, self.gradients, self.examples, self.rows = calls, gradients, examples, {}
        self.dense[:] = False
        self.dense[[*dense]] = True

    def totals(self) -> tuple[int, int, float]:
        return self.calls, self.gradients, self.examples

    def sparse_rows(self) -> dict[int, Array]:
        """The distinct rows of each parameter that has had only sparse gradients."""
        return {
            i: np.unique(np.concatenate(rows)) for i, rows in self.rows.items() if not self.dense[i]
        }


class Progress:
    """The counters, each parameter's clocks, the hyperparameters and the accumulation.

    A parameter without one of the `histories` starts afresh.
    """

    def __init__(
        self,
        layout: Layout,
        histories: Mapping[str, History] | None = None,
        hyperparameters: Hyperparameters | None = None,
        rounding_keys: Mapping[str, str] | None = None,
        recent_norms: Iterable[float] = (),
    ) -> None:
        self.layout, self.hyperparameters = layout, hyperparameters or Hyperparameters(layout)
        self.iteration = np.zeros(1, np.int64)  # an array, since engines advance it
        self.epoch = self.skipped_steps = 0
        self.accumulation = Accumulation(np.zeros(len(layout.parameters), bool))
        self.recent_norms = window_of(layout.config.skip_spikes, recent_norms)
        """The window of `skip_spikes`, which engines advance."""
        self.rounding_keys = dict(rounding_keys or {})
        """The first name of each renamed parameter, which seeds its stochastic rounding."""
        self.clocks: dict[str, range] = {}
        """Each parameter's rows in `counts` and `scalars`, the tables that engines advance."""
        self.row_clocks: dict[str, Array] = {}
        self._scalar_names: dict[str, list[str]] = {}
        counts: list[int] = []
        fresh: dict[int, History] = {}
        with_scalars = []
        for name, parameter in layout.parameters.items():
            history = (histories and histories.get(name)) or fresh.get(id(parameter.settings))
            history = history or fresh.setdefault(id(parameter.settings), History.fresh(parameter))
            self.clocks[name] = range(len(counts), len(counts) + len(history.counts))
            self._scalar_names[name] = [*history.scalars]
            counts += history.counts
            if history.row_clocks is not None:
                self.row_clocks[name] = history.row_clocks
            if history.scalars:
                with_scalars.append((self.clocks[name], [*history.scalars.values()]))
        self.counts = np.array(counts, np.int64)
        self.scalars = np.zeros((len(counts), max(map(len, self._scalar_names.values()))))
        for rows, columns in with_scalars:
            self.scalars[rows.start : rows.stop, : len(columns)].T[...] = columns

    def reset(self) -> bool:
        """Go back to the start in place. Returns False if overrides, added rows or renames prevent it."""
        found = self.hyperparameters
        if self.row_clocks or self.rounding_keys or found.rates.entries or found.fields.entries:
            return False
        self.counts[:] = 0
        if self.scalars.size:
            self.scalars[:] = Progress(self.layout).scalars
        self.recent_norms[:] = UNKNOWN
        self.set(0, 0, 0)
        self.accumulation.reset()
        found.restart_plateau()
        return True

    def history(self, name: str) -> History:
        clocks, scalars = self.clocks[name], {}
        for column, scalar in enumerate(self._scalar_names[name]):
            scalars[scalar] = self.scalars[clocks.start : clocks.stop, column].tolist()
        counts = self.counts[clocks.start : clocks.stop].tolist()
        return History(counts, scalars, self.row_clocks.get(name))

    def set_clock(self, name: str, numbers: Mapping[str, float]) -> None:
        """Set a parameter's "step" or scalars. An unchanged value leaves added rows' clocks alone."""
        rows, names = self.clocks[name], self._scalar_names[name]
        for key, value in numbers.items():
            table = self.counts if key == "step" else self.scalars[:, names.index(key)]
            if value != table[rows.start]:
                table[rows.start : rows.stop] = value

    def set(
        self,
        iteration: int | None = None,
        epoch: int | None = None,
        skipped_steps: int | None = None,
    ) -> None:
        if iteration is not None:
            self.iteration[0] = iteration
        self.epoch = self.epoch if epoch is None else epoch
        self.skipped_steps = self.skipped_steps if skipped_steps is None else skipped_steps

    def rate_of(self, name: str) -> float:
        """The rate of the parameter's next step."""
        return self.hyperparameters.rate_of(name, self.iteration.item(), self.epoch)

    def carried_to(
        self,
        layout: Layout,
        sources: Mapping[str, str],
        keeping: Collection[str],
        rows: Mapping[str, Array],
        keeps_noise: bool,
    ) -> "Progress":
        """A copy for another layout. `sources` maps its parameters' names to the old ones.

        Only the parameters that are `keeping` their state keep their clocks. Without `keeps_noise`, a
        renamed parameter's stochastic rounding is seeded by its new name.
        """
        after, keys = layout.parameters, self.rounding_keys
        histories = {x: self.history(sources[x]).carried_to(after[x], rows.get(x)) for x in keeping}
        keys = {x: keys.get(old, old) for x, old in sources.items() if keeps_noise or x == old}
        hyperparameters = self.hyperparameters.carried_to(layout, sources)
        keys = {x: y for x, y in keys.items() if x != y}
        new = Progress(layout, histories, hyperparameters, keys, self.recent_norms)
        new.set(self.iteration.item(), self.epoch, self.skipped_steps)
        if (waiting := self.accumulation).calls:
            numbers = {after[x].number: self.layout[old].number for x, old in sources.items()}
            new.accumulation.reset(
                *waiting.totals(), (x for x, y in numbers.items() if waiting.dense[y])
            )
            new.accumulation.rows.update(
                {x: [*waiting.rows[y]] for x, y in numbers.items() if y in waiting.rows}
            )
        return new

    def move_into(self, earlier: "Progress") -> None:
        """Use the earlier tables' memory where it fits, since updaters and torch hold views of it."""
        if (self.clocks, self.scalars.shape) == (earlier.clocks, earlier.scalars.shape):
            earlier.counts[...], earlier.scalars[...] = self.counts, self.scalars
            self.counts, self.scalars = earlier.counts, earlier.scalars
