"""Everything that a step depends on and a checkpoint holds, while it is live.

`Optimizer` is its public face. Adapters come in through `run_of`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from updaters.arrays import Array, is_finite, is_float
from updaters.backends.host import HOST
from updaters.checkpoint.lineage import Lineage
from updaters.errors import ConfigError, LayoutError, UpdatersError
from updaters.process import Turns, uninterrupted
from updaters.state.buffers import Buffers
from updaters.state.claims import claim
from updaters.state.clocks import Clocks, History
from updaters.state.layout import layout_of
from updaters.state.usage import is_used
from updaters.state.views import StateViews, Views, views_like, weight_views
from updaters.step.gradients import Gradients
from updaters.step.plan import Outcome, Target, Values
from updaters.step.protocols import Device
from updaters.step.trace import reads_counts
from updaters.training import rearranging
from updaters.training.base_weights import BaseWeights
from updaters.training.intake import named
from updaters.training.report import StepReport
from updaters.training.starting import Starter
from updaters.training.step import Stepper
from updaters.training.team import ALONE, Batch, Team
from updaters.training.tuning import Tuning
from updaters.training.window import Window

T = TypeVar("T")

CANNOT_STEP = (
    "cannot step"  # an attachment that says why, from a conversion that left something out
)


class Companion(Protocol):
    """An adapter's live state, which is saved and restored with the run as an attachment."""

    advice: str
    """How its users carry a checkpoint into a changed model."""

    def sync(self) -> None:
        """Hand the run what the user has changed on the adapter's side, moved weights included."""

    def sync_settings(self) -> None:
        """Hand it only the changed rates and fields, which is quick."""

    def gather(self) -> None:
        """Have the borrowed weights lie in one flat array, if they can."""

    def same_name(self, name: str) -> str:
        """A form in which the names of one parameter are equal, whichever release gave them."""

    def capture(self, frozen: bool) -> Any:
        """Raises if it would not be whole. Without `frozen`, weights that do not train are spared."""

    def diverged(self) -> list[str]:
        """What holds a NaN in the model, beside the weights that the run steps."""

    def generators(self) -> dict[str, bytes]:
        """The states of this process's random generators, by device."""

    def has_drawn(self) -> bool:
        """Whether they have changed since the optimizer was made."""

    def set_generators(self, states: Mapping[str, bytes]) -> None: ...

    def check(self, saved: Any) -> list[str]:
        """Why `saved` does not fit. It is None if the checkpoint has no such attachment."""

    def restore(self, saved: Any) -> None: ...

    def weights_changed(self) -> None:
        """The parameters were written, other than by a step."""


class Run:
    def __init__(self, buffers: Buffers, team: Team = ALONE) -> None:
        self.team = team
        self.device: Device = HOST
        self.companions: dict[str, Companion] = {}
        self.default_winner: Literal["current", "saved"] | None = None
        """Which config a restore keeps, if its caller does not say."""
        self.turns = Turns()
        self.occupation: str | None = None
        """What is in progress, and must not be disturbed by a signal handler."""
        self.training_weights: dict[str, Array] | None = None
        """Flat copies of the weights, while others are swapped in for evaluation."""
        self.iteration = np.zeros(1, np.int64)  # an array, since engines advance it
        self.late_report: StepReport | None = None
        """Of the last update that was waited for only afterwards."""
        self.lineage, self.base = Lineage(), BaseWeights()
        self.epochs_ended = 0
        """The calls of `end_epoch` on this object. It is not saved."""
        self._claimed: Buffers | None = None
        self._grads: Views | None = None
        self.reset(buffers, {})

    @property
    def evaluating(self) -> bool:
        return self.training_weights is not None

    @property
    def is_starting(self) -> bool:
        """Whether it has been neither stepped nor stored since it was made or restored."""
        return self.counted().iteration.item() == self.lineage.start and not self.lineage.is_stored

    @property
    def writer(self) -> str:
        return self.lineage.writer(self.team.job())

    def take_over(self, iteration: int) -> None:
        """Go on from another library's run, or from the caller's buffers."""
        self.iteration[0] = self.lineage.start = iteration

    @property
    def grads(self) -> Views:
        """Made when they are first needed, which for a torch model is never."""
        if self._grads is None:
            given = self.buffers.flat.get("grads")
            self._grads = (
                views_like(self.buffers, list_tied=False)
                if given is None
                else Views(self.catalog, given, list_tied=False)
            )
        return self._grads

    def reset(self, buffers: Buffers, histories: Mapping[str, History]) -> None:
        """Begin anew on these buffers."""
        self.tuning = Tuning(buffers.catalog)
        self.window = Window.empty(len(buffers.catalog))
        self.iteration[0] = self.epoch = self.skipped_steps = 0
        self.extra: Any = {}
        self.attachments: dict[str, Any] = {}
        self.rounding_keys: dict[str, str] = {}
        """The names under which renamed parameters began their runs."""
        self.absent: dict[str, int] = {}
        """The checksums of weights that its file lacked. Such a run is only converted."""
        self.torn_by: str | None = None
        """What failed half-way, so that the arrays are of no one moment."""
        self.measured: tuple[Sequence[Target], Values, Outcome] | None = None
        """The last call of an engine, for the gradients' norms. A named tuple would slow the step."""
        self.set_buffers(buffers, histories)

    def set_buffers(self, buffers: Buffers, histories: Mapping[str, History] | None = None) -> None:
        """Without `histories`, only the borrowed weights have moved."""
        if self._grads is not None and _model_of(buffers) != _model_of(self.buffers):
            self._grads = None
        self.buffers: Buffers = buffers
        self.catalog, self.layout = buffers.catalog, layout_of(buffers.catalog)
        self.params, self.state = weight_views(buffers), StateViews(buffers)
        if histories is None:
            histories = {name: self.clocks.history(name) for name in self.catalog}
        self.set_histories(histories)

    def set_histories(self, histories: Mapping[str, History]) -> None:
        """Replace the step counts and scalars. A parameter that is not named has a fresh history."""
        earlier: Clocks | None = getattr(self, "clocks", None)
        self.clocks: Clocks = Clocks(self.catalog, histories)
        if earlier is not None:
            self.clocks.take_over(earlier)
        self.starter = Starter(self.buffers, self.clocks)
        self._stepper: Stepper | None = None

    def step(
        self,
        read: Callable[[], Any] | None,
        batch_size: Any = None,
        grad_scale: Any = None,
        zero_grads: bool = False,
    ) -> StepReport:
        """`read` gives `Gradients` on the device, or a mapping by name. None means `self.grads`.

        If it raises in one process, the step raises in all.
        """
        with self.turns.lock:
            stepper = self._stepper
            is_busy = self.occupation or self.training_weights is not None
            if is_busy or stepper is None or not stepper.indivisible:
                return self.change(
                    "step", lambda: self._step(read, batch_size, grad_scale, zero_grads)
                )
            try:  # holding signals back would cost as much as a small step does
                self.occupation = "step"
                if read is None and not (self.companions or self.catalog.dormant or zero_grads):
                    return stepper.step_own(batch_size, grad_scale)
                return self._step(read, batch_size, grad_scale, zero_grads)
            finally:
                self.occupation = None

    def _step(self, read: Any, batch_size: Any, grad_scale: Any, zero_grads: bool) -> StepReport:
        batch = self.team.reduce(self, self._prepare, read, batch_size, grad_scale, zero_grads)
        assert self._stepper is not None
        return self._stepper.step(batch, zero_grads)

    def _prepare(self, read: Any, batch_size: Any, grad_scale: Any, zero_grads: bool) -> Batch:
        given = None if read is None else read()
        if type(given) is not Gradients:  # an adapter that gives those has done the following
            given = None if given is None else named(given, self.catalog)
            if self.companions:
                self.sync()
            if self.catalog.dormant:
                self._wake_for(given)
        stepper = self._stepper or self._stepping()
        return stepper.prepare(given, batch_size, grad_scale, zero_grads)

    def _wake_for(self, given: Mapping[str, Any] | None) -> None:
        catalog = self.catalog
        names = (
            catalog
            if given is None
            else [x for x in given if given[x] is not None and x in catalog]
        )
        waking = {catalog[name].name for name in names} & catalog.dormant
        if waking := {name for name in waking if is_float(self.buffers.dtypes[name])}:
            rearranging.wake(self, waking)

    def flush(self) -> StepReport:
        def work() -> StepReport:
            self.team.meet("flush")
            self.sync()
            return self.final(self._stepping().flush())

        return self.change("step", work)

    def is_provisional(self, report: StepReport) -> bool:
        """Whether the last step's report is to be replaced, once the device has been heard."""
        return report.updated and self._stepper is not None and self._stepper.is_late

    def final(self, report: StepReport) -> StepReport:
        """The last step's report, for a caller who can wait."""
        if not self.is_provisional(report):
            return report
        self.settle()
        assert self.late_report is not None
        return self.late_report

    def settle(self, wholly: bool = True) -> None:
        """Wait for a device, before the counts are read or, if `wholly`, the rules' scalars."""
        if self._stepper is not None and self._stepper.is_late:
            with self.turns.lock:
                self._stepper.settle(wholly)

    def gradient_norms(self) -> dict[str, float]:
        with self.turns.lock:
            self.settle()
            if self.measured is None:
                return {}
            targets, values, outcome = self.measured
            if outcome.norm is None:
                return {}
            return {
                target.name: math.sqrt(square) * values.scale_of(target)
                for target, square in zip(targets, outcome.squares.tolist(), strict=True)
                if target.name in self.catalog and not self.catalog[target.name].idle
            }

    def counted(self) -> "Run":
        """Itself, once it knows whether the last step counts."""
        self.settle(wholly=False)
        return self

    def _stepping(self) -> Stepper:
        if self._stepper is None:
            self.check_can_step()
            self._stepper = Stepper(self)
            self.base.note(self.buffers)
        return self._stepper

    def change(self, action: str, work: Callable[[], T]) -> T:
        """Do what changes the arrays, with other threads and signal handlers kept out until it ends."""
        with self.turns.lock, uninterrupted():
            self.check_training(action)
            if self.occupation:
                raise UpdatersError(
                    f"cannot {action} in the middle of a {self.occupation}, as from a signal handler "
                    "or a rule. A handler may save; for anything else, have it set a flag."
                )
            return self.occupied(action, work)

    def occupied(self, action: str, work: Callable[[], T]) -> T:
        """Do what needs the arrays to stay as they are, other than by its own hand."""
        with self.turns.lock:
            earlier = self.occupation
            try:
                self.occupation = earlier or action
                return work()
            finally:
                self.occupation = earlier

    def rate_of(self, name: str) -> float:
        """The rate of the parameter's next step."""
        return self.tuning.rate_of(name, self.iteration.item(), self.epoch)

    def used_without_count(self) -> list[str]:
        """The parameters whose state something has stepped, though a count that matters says not."""
        return [
            name
            for name, entry in self.catalog.items()
            if not self.clocks.counts[self.clocks.ranges[name]].any()
            and is_used(entry, self.buffers.parts[name].slots)
            and reads_counts(entry.settings, entry.geometry)
        ]

    def claim_state(self, initialize: bool = False) -> None:
        """Before its memory is used by the caller too."""
        if self._claimed is not self.buffers:
            slots = (slot for part in self.buffers.parts.values() for slot in part.slots.items())
            claim(self.buffers, slots, is_layout=True, initialize=initialize)
            self._claimed = self.buffers

    def nonfinite_weights(self) -> list[str]:
        trained = (name for name, entry in self.catalog.items() if not entry.idle)
        return [x for x in trained if not is_finite(np.asarray(self.buffers.parts[x].held))]

    def sync(self) -> None:
        self.settle()
        for companion in self.companions.values():
            companion.sync()

    def tuned(self) -> "Run":
        """Itself, with the rates that an adapter's scheduler has just set."""
        for companion in self.counted().companions.values():
            companion.sync_settings()
        return self

    def gathered(self) -> Views:
        """The weights as users get them: in one flat array wherever they can be."""
        for companion in self.companions.values():
            companion.gather()
        return self.params

    def all_attachments(self, frozen: bool = True) -> dict[str, Any]:
        return self.attachments | {name: x.capture(frozen) for name, x in self.companions.items()}

    def weights_changed(self) -> None:
        for companion in self.companions.values():
            companion.weights_changed()

    def check_training(self, action: str) -> None:
        if self.evaluating:
            raise UpdatersError(
                f"cannot {action} while the evaluation weights are swapped in. "
                "Leave the `with` block first, or in torch call optimizer.train()."
            )

    def check_can_step(self) -> None:
        if refusal := self.attachments.get(CANNOT_STEP):
            raise ConfigError(str(refusal))

    def check_whole(self) -> None:
        if self.team.size > 1:
            raise LayoutError(
                "this needs the whole state. Save the sharded run, and load it in one process."
            )


def _model_of(buffers: Buffers) -> object:
    return buffers.dtypes, [entry.geometry for entry in buffers.catalog.values()]


class HasRun(Protocol):
    """An `Optimizer`, or an adapter's."""

    @property
    def __run__(self) -> Run: ...


def run_of(optimizer: HasRun) -> Run:
    """The one door to an optimizer's inside. An object with an `inner` optimizer has that one's."""
    found: HasRun = (
        optimizer if hasattr(optimizer, "__run__") else getattr(optimizer, "inner", optimizer)
    )
    if not hasattr(found, "__run__"):
        raise ConfigError(
            f"expected one of our optimizers, got a {type(optimizer).__name__}. Make one with "
            "updaters.interop.torch.from_torch, or for JAX with updaters.interop.optax.from_optax."
        )
    return found.__run__
