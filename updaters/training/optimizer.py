"""The Optimizer: the public face of a `Run`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, TypeVar

from updaters.arrays import Array
from updaters.checkpoint import upgrade
from updaters.checkpoint.contents import Contents
from updaters.checkpoint.directory import note_opened
from updaters.checkpoint.places import Options
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import Place
from updaters.checkpoint.streams import Destination, Origin, Stream, place_of
from updaters.config.fields import to_whole_number
from updaters.config.schedule import Schedule
from updaters.config.training import TrainingConfig
from updaters.drops import Drop
from updaters.errors import CheckpointError, ConfigError
from updaters.state.inputs import Nested
from updaters.state.layout import ConfigLike, Layout
from updaters.state.views import LayerViews, StateViews, Views, layer_views
from updaters.training import plateau
from updaters.training.attachment import buffers_of
from updaters.training.create import Resumed, from_values, laid_out, on_buffers, weights_for
from updaters.training.evaluate import catch_up, evaluation_weights, swapped_in
from updaters.training.hyperparameters import Observation
from updaters.training.latest import open_latest
from updaters.training.layer_updaters import updater_of
from updaters.training.rebuild import Correspondence, RebuildReport, rebuilt
from updaters.training.restore import load_run, restore_file, warn_if_diverged
from updaters.training.run import Run, Winner
from updaters.training.save import contents, save_run
from updaters.training.step import StepReport
from updaters.training.stepping import stepping
from updaters.training.team import ALONE, Team

Kind = TypeVar("Kind", bound="Optimizer")


class Optimizer:
    """Holds a model's parameters, gradients and state in three flat arrays, and steps them.

    The initial values are copied in: from then on the model reads `params`. Nested mappings, and
    lists of them, give dotted names. `roles` says what a parameter is, where its name does not.

    >>> import numpy as np
    >>> opt = Optimizer({"type": "Sgd", "learning_rate": 0.5}, {"w": np.ones(2)})
    >>> opt.step({"w": np.array([1.0, -2.0])}).iteration
    1
    >>> opt.params["w"].tolist()
    [0.5, 2.0]
    """

    __run__: Run

    def __init__(
        self, config: ConfigLike, params: Nested, *, roles: Mapping[str, Any] | None = None
    ) -> None:
        self.__run__ = from_values(*laid_out(config, params, roles), ALONE)

    @classmethod
    def _default_team(cls) -> Team:
        return ALONE

    @classmethod
    def from_buffers(
        cls,
        layout: Layout,
        *,
        params: Array,
        grads: Array | None = None,
        state: Array | None = None,
        initialize: bool,
        iteration: int = 0,
        scalars: Mapping[str, Any] | None = None,
        step_counts: int | Mapping[str, Any] | None = None,
        drop: Drop = (),
    ) -> Self:
        """An optimizer over flat arrays that the caller owns, such as memory maps or shared memory.

        `params` holds the weights already. `initialize` fills the state with its initial values.
        Otherwise it is kept, and `iteration` says how many steps it has seen. `step_counts` says
        that by parameter or by layer, where it differs. `scalars` takes each layer's
        `updater.scalars`, for rules that keep any. `drop` accepts that the "ema" or the "plateau",
        which are in no buffer, start again.
        """
        given = {"params": params, "grads": grads, "state": state}
        resumed = Resumed(iteration, scalars, step_counts, drop)
        return over(on_buffers(layout, given, initialize, resumed, cls._default_team()), cls)

    @property
    def config(self) -> TrainingConfig:
        """The config as it was written. Rates that are set or cut during the run do not change it."""
        return self.__run__.layout.config

    @property
    def layout(self) -> Layout:
        self.__run__.pull("layout")
        return self.__run__.layout

    @property
    def params(self) -> Views:
        """The weights, as shaped views by name, and as `.flat`."""
        self.__run__.pull("flat weights")
        return self.__run__.params

    @property
    def grads(self) -> Views:
        """The gradients that `step()` reads, as shaped views by name, and as `.flat`."""
        self.__run__.pull("layout")
        return self.__run__.grads

    @property
    def state(self) -> StateViews:
        """The optimizer's state, as each parameter's slots by name, and as `.flat`."""
        self.__run__.pull("edits")
        return self.__run__.state

    @property
    def buffers(self) -> dict[str, Array]:
        """The model's arrays that are saved but not trained, such as batch norm's statistics."""
        return buffers_of(self.__run__)

    def layer(self, name: str) -> LayerViews:
        """One layer's contiguous slices of the three flat arrays."""
        run = self.__run__
        if run.stepper.opened is None:
            self.params, self.state  # noqa: B018  # which lay the arrays out in order
        return layer_views(run.memory, run.grads, [x.name for x in run.layout.members(name)])

    def updater(self, name: str) -> Any:
        """The `GradientUpdater` of a layer or a parameter, over this optimizer's state and at its rates.

        A layer's is like that of `Layout.instantiate`, and a parameter's applies its rule alone.
        Inside `stepping`, either does all that the config asks. Outside, it refuses what it cannot do
        by itself.
        """
        return updater_of(self.__run__, name)

    @property
    def iteration(self) -> int:
        """The number of updates so far, which schedules read. Setting it leaves step counts alone."""
        return int(self.__run__.counted().iteration[0])

    @iteration.setter
    def iteration(self, value: int) -> None:
        with self.__run__.changing():
            self.__run__.counted().set(to_whole_number(value, "iteration", least=0))

    @property
    def epoch(self) -> int:
        return self.__run__.progress.epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        self.__run__.progress.set(epoch=to_whole_number(value, "epoch", least=0))

    def end_epoch(self) -> None:
        """Add one to `epoch`, which schedules by the epoch read."""
        self.__run__.end_epoch(by_the_loop=True)

    @property
    def skipped_steps(self) -> int:
        """How many steps `on_nonfinite="skip"` and `skip_spikes` have passed over."""
        return self.__run__.counted().skipped_steps

    def step_count(self, name: str) -> int:
        """How many updates this parameter has had, which its bias correction reads."""
        name = self.layout[name].name
        return self.__run__.counted().history(name).counts[0]

    @property
    def extra(self) -> Any:
        """The user's data, which is saved and restored with the run."""
        return self.__run__.extra

    @extra.setter
    def extra(self, value: Any) -> None:
        self.__run__.set_extra(value)

    def step(
        self,
        grads: Nested | None = None,
        *,
        batch_size: float | None = None,
        grad_scale: float | None = None,
        zero_grads: bool = False,
    ) -> StepReport:
        """Update from `self.grads`, or from arrays, `SparseRows` and Nones by name.

        `batch_size` divides gradients that are sums, and `grad_scale` undoes a scaled loss.
        `zero_grads` clears the dense gradients that were read. A refused step changes nothing.
        """
        run, read = self.__run__, None if grads is None else lambda _: grads
        if run.adapter is None:
            return run.step(read, batch_size, grad_scale, zero_grads)
        with run.changing():
            return run.final(run.step(read, batch_size, grad_scale, zero_grads, after=Run.push))

    def stepping(
        self,
        *,
        batch_size: float | None = None,
        grad_scale: float | None = None,
        zero_grads: bool = False,
    ) -> AbstractContextManager[StepReport]:
        """A step that is taken layer by layer: `with opt.stepping():`, call each `updater`'s `step`.

        It measures and judges `grads` on entry, and counts the step on exit.
        """
        return stepping(self.__run__, batch_size, grad_scale, zero_grads)

    def reset(self, params: Nested | None = None) -> None:
        """Begin a fresh run in the same memory, from these weights or else from the present ones."""
        self.__run__.reset({} if params is None else weights_for(self.layout, params))

    def flush(self) -> StepReport:
        """Update now from the gradients accumulated so far, as at the end of an epoch, if any."""
        return self.__run__.flush()

    def gradient_norms(self) -> dict[str, float]:
        """Each trained parameter's part of the last step's `grad_norm`. Empty if that was None.

        After a step that was skipped or refused, the culprits are those that are not finite.
        """
        run = self.__run__
        return run.reading(lambda: run.stepper.gradient_norms(run))

    def learning_rate(self, name: str) -> float:
        """The rate that the next step will use: NaN for a rule without one, and 0 if frozen."""
        self.__run__.pull("rates")
        return self.__run__.progress.rate_of(name)

    def set_learning_rate(
        self,
        learning_rate: float | Schedule | Mapping[str, Any] | None,
        match: str | Sequence[str] | None = None,
    ) -> None:
        """Override the configured rate, for all parameters or those that `match`. None undoes that.

        A group's scale and the plateau's cuts still apply to it.
        """
        with self.__run__.changing():
            self.__run__.pull("rates")
            self.__run__.progress.hyperparameters.set_rate(learning_rate, match)

    def observe(self, metrics: Mapping[str, float] | float) -> Observation | None:
        """Report a metric to the config's `plateau`. Without a plateau, this does nothing."""
        if (configured := self.config.plateau) is None:
            return None
        run = self.__run__
        metric = run.team.agreed(run.lineage.model, lambda: plateau.monitored(configured, metrics))
        with run.changing():
            return run.progress.hyperparameters.observe(metric)

    def evaluation_params(self) -> Views:
        """A copy of the weights to evaluate or export: the moving average, or the rule's own."""
        return evaluation_weights(self.__run__)

    def evaluating(self) -> AbstractContextManager[None]:
        """A `with` block in which `params` holds the `evaluation_params`, and not the training weights."""
        return swapped_in(self.__run__)

    def catch_up(self) -> None:
        """Bring AdagradDA's rows that sparse steps left out up to date, before an export."""
        catch_up(self.__run__)

    def save(
        self, path: Destination, extra: Any = None, *, storage_options: Options = None
    ) -> None:
        """Write the whole run, atomically and durably. `extra`, if given, becomes `self.extra`.

        `path` may be a URL of fsspec's, whose file system gets `storage_options`, or a binary file object.
        """
        save_run(self.__run__, place_of(path, storage_options), extra)

    def restore(
        self, path: Origin, config: Winner = None, *, storage_options: Options = None
    ) -> None:
        """Go back to a checkpoint, in place and by name, so views held by the model stay valid.

        If its config differs, `config` says whether the "current" or the "saved" one wins.
        """
        place = place_of(path, storage_options)
        restore_file(self.__run__, place, config, str(place))

    def rebuild(
        self,
        params: Nested,
        *,
        rename: Mapping[str, str | Sequence[str]] | None = None,
        rows: Mapping[str, Any] | None = None,
        transpose: Mapping[str, Sequence[int]] | None = None,
        keep_weights: bool = False,
        roles: Mapping[str, Any] | None = None,
        config: ConfigLike | None = None,
        buffers: Mapping[str, Array | None] | None = None,
        drop: Drop = (),
    ) -> tuple["Optimizer", RebuildReport]:
        """A new optimizer with these values and this one's state, matched by name.

        `rename` maps old names of parameters or layers, or patterns of them, to new ones.
        `rows[name][i]` is the old row that new row `i` comes from, or -1 for a fresh one. State is
        transposed with its weight, by the axes or as `transpose` says. With `keep_weights`, a matched
        parameter's weights come over too, in place of the given ones.

        `buffers` gives flat arrays of your own for its "params", "grads" and "state", sized by the new
        model's `Layout`. One that was in a memory map must be given again, or as None to move it
        into RAM. `drop` accepts the loss of the "ema" or the "plateau".
        """
        how, team = Correspondence(rename, rows, transpose, roles, keep_weights), self._new_team()
        run, report = rebuilt(self.__run__, team, params, how, config, buffers, drop)
        return over(run, Optimizer if team is ALONE else type(self)), report

    def _new_team(self) -> Team:
        return ALONE

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("learning_rate", "lr"):
            raise ConfigError(f"assigning {name} would not reach the step. Call set_learning_rate.")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must not share the engines, so it is made as a checkpoint is loaded.
        run = self.__run__
        return _from_snapshot, run.reading(
            lambda: ((*contents(run).copied(),), dict(run.grads)), "copy"
        )

    def __repr__(self) -> str:
        dtypes = " and ".join(dict.fromkeys(str(x.dtype) for x in self.layout.values()))
        return (
            f"<{type(self).__name__}: {self.config.updater.type} on {self.layout.size:,} "
            f"{dtypes} values in {len(self.layout)} parameters, at iteration {self.iteration}>"
        )


def load(path: Origin, *, mmap: bool = False, storage_options: Options = None) -> Optimizer:
    """The optimizer in a checkpoint, from the file alone. `mmap` maps it copy-on-write.

    It also takes a binary file object, bytes, or the directory of a store for its latest.
    """
    place = place_of(path, storage_options)
    if isinstance(place, Stream):
        if mmap:
            raise CheckpointError("mmap needs a path.")
    elif place.kind() == "directory":
        return open_latest(place, partial(_load, mmap=mmap))
    return _load(place, mmap)


def _load(place: Place, mmap: bool) -> Optimizer:
    with Source.open(place) as source:
        note_opened(place, source.files[0].checksum)
        run = load_run(source, mmap)
        warn_if_diverged(source, run)
    return over(run, Optimizer)


def over(run: Run, kind: type[Kind]) -> Kind:
    """An optimizer of this class around a run."""
    optimizer = kind.__new__(kind)
    optimizer.__run__ = run
    return optimizer


def _from_snapshot(fields: Sequence[Any], grads: Array | Mapping[str, Array]) -> Optimizer:
    """Unpickle an optimizer from the `fields` of its `Contents`. Stored pickles name this function."""
    optimizer = over(load_run(Source.of(Contents(*fields))), Optimizer)
    upgrade.put_gradients(grads, optimizer.grads)
    return optimizer
