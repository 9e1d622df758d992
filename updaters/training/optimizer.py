"""The Optimizer: a config at work on a whole model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from updaters.arrays import Array
from updaters.checkpoint.atomic import PathLike
from updaters.checkpoint.snapshot import Snapshot
from updaters.checkpoint.source import Source
from updaters.config.fields import to_whole_number
from updaters.config.schedule import Schedule
from updaters.config.training import TrainingConfig
from updaters.errors import CheckpointError, ConfigError, LayoutError, UpdatersError
from updaters.process import uninterrupted
from updaters.standalone.updater import GradientUpdater
from updaters.state.buffers import Buffers
from updaters.state.layout import ConfigLike, Layout
from updaters.state.values import InitialValues, initial_values
from updaters.state.views import LayerViews, StateViews, Views
from updaters.training import evaluation, rebuilding, restoring, saving
from updaters.training.rebuilding import RebuildReport
from updaters.training.report import StepReport
from updaters.training.restoring import Winner
from updaters.training.run import Companion, Run, run_in_buffers
from updaters.training.team import Team

if TYPE_CHECKING:
    from updaters.training.stepper import Stepper


class Optimizer:
    """Holds a model's parameters, gradients and state in three flat arrays, and steps them.

    The initial values are copied in: from then on the model reads `params`.

    >>> import numpy as np
    >>> opt = Optimizer({"type": "Sgd", "learning_rate": 0.5}, {"w": np.ones(2)})
    >>> opt.step({"w": np.array([1.0, -2.0])}).iteration
    1
    >>> opt.params["w"].tolist()
    [0.5, 2.0]
    """

    _team = Team()
    _evaluating = False

    def __init__(self, config: ConfigLike, params: Mapping[str, Any]) -> None:
        self._fill(initial_values(config, params))
        self._run.buffers.initialize()

    def _fill(self, values: InitialValues) -> None:
        layout, dtype, arrays = values
        self._start(Run(Buffers(layout, dtype, owned=self._team.owned(layout))))
        for name, array in arrays.items():
            self.params[name] = array

    @staticmethod
    def from_buffers(
        layout: Layout,
        *,
        params: Array,
        grads: Array | None = None,
        state: Array | None = None,
        initialize: bool,
        iteration: int = 0,
    ) -> "Optimizer":
        """An optimizer over flat arrays that the caller owns, such as memory maps or shared memory.

        `params` holds the weights already. `initialize` fills the state with its initial values.
        Otherwise it is kept, and `iteration` says how many steps it has seen.
        """
        return over(run_in_buffers(layout, params, grads, state, initialize, iteration))

    def _start(self, run: Run) -> None:
        self._companions: dict[str, Companion] = {}
        self._params = Views(run.layout, run.buffers.flat["params"])
        self._grads = Views(run.layout, run.buffers.flat["grads"], list_tied=False)
        self._adopt(run)

    def _adopt(self, run: Run) -> None:
        self._run, self._state = run, StateViews(run.buffers)
        self._stepper: Stepper | None = None

    def _make_stepper(self) -> "Stepper":
        from updaters.training.stepper import Stepper  # only a step needs numba

        return Stepper(self._run)

    def _ready(self) -> "Stepper":
        self._check_training("step")
        if self._stepper is None:
            self._run.begin()
            self._stepper = self._make_stepper()
        return self._stepper

    def _check_training(self, action: str) -> None:
        if self._evaluating:
            raise UpdatersError(
                f"cannot {action} while the evaluation weights are swapped in. "
                "Leave the `with` block first."
            )

    @property
    def config(self) -> TrainingConfig:
        """As it was written: rates set or cut during the run do not change it."""
        return self._run.layout.config

    @property
    def layout(self) -> Layout:
        return self._run.layout

    @property
    def params(self) -> Views:
        """Shaped views by name, and `.flat`."""
        return self._params

    @property
    def grads(self) -> Views:
        """Shaped views by name, and `.flat`. `step()` reads these."""
        return self._grads

    @property
    def state(self) -> StateViews:
        """Each parameter's slots by name, and `.flat`."""
        return self._state

    def layer(self, name: str) -> LayerViews:
        """One layer's contiguous slices of the three flat arrays."""
        return self._state._layer(name)

    def updater(self, name: str) -> GradientUpdater:
        """The parameter's bare rule over its slice of the state, at the configured rate."""
        place = self.layout[name]
        part, clock = self._run.buffers.parts[place.name], self._run.clocks.ranges[place.name].start
        if place.frozen or len(part.piece) < place._geometry.size:
            raise LayoutError(
                f"{name!r} has no updater: it is frozen, or its state is on another rank."
            )
        scalars = self._run.clocks.scalars[clock : clock + 1]
        return GradientUpdater(place.updater, part.slots, scalars, place._geometry)

    @property
    def iteration(self) -> int:
        """The number of updates so far, which schedules read. Setting it leaves step counts alone."""
        return int(self._run.iteration[0])

    @iteration.setter
    def iteration(self, value: int) -> None:
        self._run.iteration[0] = to_whole_number(value, "iteration", least=0)

    @property
    def epoch(self) -> int:
        return self._run.epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        self._run.epoch = to_whole_number(value, "epoch", least=0)

    def end_epoch(self) -> None:
        self._run.epoch += 1

    @property
    def skipped_steps(self) -> int:
        """How many steps `on_nonfinite="skip"` has passed over."""
        return self._run.skipped_steps

    def step_count(self, name: str) -> int:
        """How many updates this parameter has had, which its bias correction reads."""
        return self._run.clocks.history(self.layout[name].name).counts[0]

    @property
    def extra(self) -> Any:
        """The user's data, which is saved and restored with the run."""
        return self._run.extra

    @extra.setter
    def extra(self, value: Any) -> None:
        self._run.extra = value

    def step(
        self,
        grads: Mapping[str, Any] | None = None,
        *,
        batch_size: float | None = None,
        grad_scale: float | None = None,
        zero_grads: bool = False,
    ) -> StepReport:
        """Update from `self.grads`, or from arrays, `SparseRows` and Nones by name.

        `batch_size` divides gradients that are sums, and `grad_scale` undoes a scaled loss.
        `zero_grads` clears the dense gradients that were read. A refused step changes nothing.
        """
        return self._ready().step(grads, batch_size, grad_scale, zero_grads)

    def learning_rate(self, name: str) -> float:
        """The rate that the next step will use: NaN for a rule without one, and 0 if frozen."""
        return self._run.rates.of(name, self.iteration, self.epoch)

    def set_learning_rate(
        self,
        learning_rate: float | Schedule | Mapping[str, Any] | None,
        match: str | Sequence[str] | None = None,
    ) -> None:
        """Use this in place of the configured rate; None takes back an earlier call.

        A group's scale and the plateau's cuts still apply to it.
        """
        self._run.rates.set(learning_rate, match)

    def observe(self, metrics: Mapping[str, float] | float) -> None:
        """Show the config's `plateau` its metric. Without one this does nothing, so loops can stay."""
        if self.config.plateau is not None:
            values = self._team.each(lambda: self._run.rates.monitored(metrics))
            self._run.rates.observe(sum(values) / len(values))

    def evaluation_params(self) -> Views:
        """A copy of the weights to evaluate or export: the moving average, or the rule's own."""
        flat = (
            self.params.flat.copy()
            if self._evaluating
            else evaluation.evaluation_weights(self._run)
        )
        self._team.share(self.layout, flat)
        return Views(self.layout, flat)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Swap `evaluation_params` into `params`, and the training weights back afterwards."""
        training, nested = self.params.flat.copy(), self._evaluating
        try:
            self.params.flat[:] = self.evaluation_params().flat
            self._evaluating = True
            self._weights_changed()
            yield
        finally:
            self.params.flat[:], self._evaluating = training, nested
            self._weights_changed()

    def catch_up(self) -> None:
        """Bring AdagradDA's rows that sparse steps left out up to date, before an export."""
        self._check_training("catch up")
        evaluation.catch_up(self._run)
        self._team.share(self.layout, self.params.flat)
        self._weights_changed()

    def _weights_changed(self) -> None:
        for companion in self._companions.values():
            companion.weights_changed()

    def save(self, path: PathLike, extra: Any = None) -> None:
        """Write the whole run, atomically and durably. `extra`, if given, becomes `self.extra`."""
        saving.write(path, self._snapshot(extra), self._team)
        if extra is not None:
            self.extra = extra

    def _attachments(self) -> dict[str, Any]:
        return self._run.attachments | {name: c.capture() for name, c in self._companions.items()}

    def _snapshot(self, extra: Any = None) -> Snapshot:
        def take() -> Snapshot:
            self._check_training("save")
            attachments = self._attachments()
            return saving.snapshot(
                self._run, self.extra if extra is None else extra, attachments, self._team.size > 1
            )

        return self._team.together(take)

    def restore(self, path: PathLike, config: Winner = None) -> None:
        """Go back to a checkpoint, in place and by name, so views held by the model stay valid.

        If its config differs, `config` says whether the "current" or the "saved" one wins.
        """
        with ExitStack() as files:
            source = self._team.together(lambda: files.enter_context(Source.open(path)))
            if len(set(self._team.each(lambda: source.files[0].checksum))) > 1:
                raise CheckpointError(f"the ranks were given different checkpoints; here, {path}.")
            self._restore(source, config)

    def _restore(self, source: Source, config: Winner, with_params: bool = True) -> None:
        self._check_training("restore")
        old, companions = self._run, self._companions if with_params else {}
        plan = self._team.together(
            lambda: restoring.plan_restore(old, source, config, self._team, companions, with_params)
        )
        with uninterrupted():
            run = self._team.together(plan.carry_out)
            run.take_over(old)
            self._adopt(run)
            for name, companion in companions.items():
                companion.restore(run.attachments.pop(name, None))
            self._weights_changed()

    def rebuild(
        self,
        params: Mapping[str, Any],
        *,
        rename: Mapping[str, str] | None = None,
        rows: Mapping[str, Any] | None = None,
        config: ConfigLike | None = None,
    ) -> tuple["Optimizer", RebuildReport]:
        """A new optimizer with these values and this one's state, matched by name.

        `rename` maps old parameter or layer names to new ones. `rows[name][i]` is the old row that
        new row `i` comes from, or -1 for a fresh one.
        """
        self._check_training("rebuild")
        new = Optimizer(self.config if config is None else config, params)
        return new, rebuilding.carry_over(self._run, new._run, rename or {}, rows or {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("learning_rate", "lr"):
            raise ConfigError(f"assigning {name} would not reach the step. Call set_learning_rate.")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must not share the tables of addresses, so it is made as a checkpoint is loaded.
        return _from_snapshot, (self._snapshot(), self.grads.flat)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {self.config.updater.type} on {self.layout.size:,} "
            f"{self.params.flat.dtype} values in {len(self.layout)} parameters, "
            f"at iteration {self.iteration}>"
        )


def load(path: PathLike, *, mmap: bool = False) -> Optimizer:
    """The optimizer in a checkpoint, from the file alone. `mmap` maps it copy-on-write."""
    with Source.open(path) as source:
        return over(restoring.load_run(source, mmap))


def over(run: Run) -> Optimizer:
    optimizer = Optimizer.__new__(Optimizer)
    optimizer._start(run)
    return optimizer


def _from_snapshot(snapshot: Snapshot, grads: Array) -> Optimizer:
    optimizer = over(restoring.load_run(Source.of(snapshot)))
    optimizer.grads.flat = grads
    return optimizer
