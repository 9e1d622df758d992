"""A live run: its memory and its progress, and the one place where they change.

`Optimizer` is its public face. Adapters come in through `run_of`.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import numpy as np

from updaters.arrays import Array, is_finite, is_float
from updaters.backends.host import HOST
from updaters.checkpoint.lineage import Lineage
from updaters.config.length import check_filled
from updaters.errors import CheckpointError, ConfigError, LayoutError, UpdatersError
from updaters.process import Turns, uninterrupted
from updaters.state.claims import claim
from updaters.state.layout import Layout
from updaters.state.memory import Memory
from updaters.state.parameter import KINDS, Parameter
from updaters.state.resume import is_used
from updaters.state.views import StateViews, Views, views_like, weight_views
from updaters.step.gradients import Gradients
from updaters.step.protocols import Device
from updaters.step.trace import reads_counts
from updaters.training.base_weights import BaseWeights
from updaters.training.gradients import named
from updaters.training.progress import Progress
from updaters.training.starting import Starter
from updaters.training.step import Stepper, StepReport
from updaters.training.team import ALONE, Batch, Team
from updaters.training.transfer import Change, Parts, Snapshot, same_names, transfer

if TYPE_CHECKING:
    from updaters.training.attachment import ModelAttachment

T = TypeVar("T")
Need = Literal["layout", "rates so far", "rates", "edits", "everything", "flat weights"]
"""How much `Run.pull` takes from an adapter. Only "everything" includes newly added layers.

The first two never wait for a device, whose last step may yet turn out to be skipped.
"""
Winner = Literal["current", "saved"] | None
"""Which config a restore keeps, where the two differ."""

# The attachment that says why a run cannot step, if its conversion left something out.
CANNOT_STEP = "cannot step"


class Adapter(Protocol):
    """Keeps a framework's own objects in step with a run. It holds no reference to the run."""

    def pull(self, run: "Run", need: Need) -> None:
        """Hand the run what the user has changed on the framework's side."""

    def push(self, run: "Run") -> None:
        """Show the framework that the run's weights or state were written, other than by its step."""


class Run:
    """Everything that a step depends on and a checkpoint holds."""

    def __init__(
        self,
        memory: Memory,
        team: Team = ALONE,
        device: Device = HOST,
        lineage: Lineage | None = None,
    ) -> None:
        check_filled(memory.layout.config)
        self.memory, self.layout, self.progress = memory, memory.layout, Progress(memory.layout)
        self.team, self.device, self.stepper = team, device, Stepper()
        self.lineage, self.base = lineage or Lineage(), BaseWeights()
        self.extra: Any = {}
        self.attachments: dict[str, Any] = {}
        """Further data that is saved with the run, such as what an import needs to export again."""
        self.absent: Mapping[str, int] = {}
        """The checksums of weights that its file left out. Such a run can only be converted."""
        self.training_weights: dict[str, Array] | None = None
        """Flat copies of the weights, while others are swapped in for evaluation."""
        self.epochs_ended = 0
        """The calls of `Optimizer.end_epoch` on this object. It is not saved."""
        self.adapter: Adapter | None = None
        self.model: ModelAttachment | None = None
        self.default_winner: Winner = None
        self.torn_by: str | None = None
        """What failed half-way, if anything, and left some arrays updated and others not."""
        self._turns = Turns()
        self._occupation: str | None = None  # what a signal handler must not disturb

    def attach(self, adapter: Adapter, model: "ModelAttachment", default_winner: Winner) -> None:
        self.adapter, self.model, self.default_winner = adapter, model, default_winner

    # Taking turns.

    @contextmanager
    def changing(self, action: str | None = None, *, exclusive: bool = False) -> Iterator[None]:
        """A block in which the run may change, with other threads and signal handlers kept out.

        If an `action` is named, all ranks must enter for it. An `exclusive` one is refused inside
        another, and while evaluation weights are swapped in.
        """
        with uninterrupted(), self._turns.lock:
            earlier = self._occupation
            if exclusive:
                self.check_training(str(action))
                if earlier:
                    raise UpdatersError(
                        f"cannot {action} in the middle of a {earlier}, as from a signal handler "
                        "or a rule. A handler may save; for anything else, have it set a flag."
                    )
            try:
                self._occupation = action if exclusive else earlier
                if action not in (None, "step"):  # a step's ranks meet over its gradients
                    self.team.meet(str(action))
                yield
            finally:
                self._occupation = earlier

    def reading(self, work: Callable[[], T], action: str | None = None) -> T:
        """Do slow `work` with other threads kept out. Signals are let in, so Ctrl-C can end it.

        If an `action` is named, their handlers cannot change the run meanwhile.
        """
        with self._turns.lock:
            earlier = self._occupation
            try:
                self._occupation = earlier or action
                return work()
            finally:
                self._occupation = earlier

    def pull(self, need: Need = "everything") -> None:
        """Wait for the device, and take in what the user has changed in an adapter's framework."""
        if self.adapter is not None:  # only an adapter's weights can be on a device
            with self._turns.lock:
                if need not in ("layout", "rates so far"):
                    self.settle(wholly=need != "rates")
                self.adapter.pull(self, need)

    def push(self) -> None:
        if self.adapter is not None:
            self.adapter.push(self)

    def settle(self, wholly: bool = True) -> None:
        """Wait until the device says whether the last step was skipped, so that the counts are final.

        If `wholly`, so are the rules' scalars.
        """
        if self.stepper.later is not None:
            with self._turns.lock:
                self.stepper.settle(self, wholly)

    def counted(self) -> Progress:
        """The progress, with counts that are final."""
        self.settle(wholly=False)
        return self.progress

    # Stepping.

    def step(
        self,
        read: Callable[["Run"], Any] | None,
        batch_size: Any = None,
        grad_scale: Any = None,
        zero_grads: bool = False,
        after: Callable[["Run"], None] | None = None,
    ) -> StepReport:
        """Take one step with the gradients from `read`, or from `self.grads` if that is None.

        `read` returns `Gradients` on the device, or a nesting by name. If it raises on one rank, the
        step raises on all. `after` is called if the weights were updated.
        """
        with self._turns.lock:
            stepper = self.stepper
            if self._occupation or self.training_weights is not None or not stepper.indivisible:
                with self.changing("step", exclusive=True):
                    batch = self.team.reduce(
                        self, self.prepare, read, batch_size, grad_scale, zero_grads
                    )
                    return self._advance(lambda: stepper.step(self, batch, zero_grads), after)
            try:  # one compiled call cannot be interrupted, and holding signals would double its cost
                self._occupation = "step"
                batch = self.prepare(read, batch_size, grad_scale, zero_grads)
                if not stepper.indivisible:  # something has changed
                    with self.changing():
                        return self._advance(lambda: stepper.step(self, batch, zero_grads), after)
                report = stepper.step(self, batch, zero_grads)
                if after is not None and report.updated:
                    after(self)
                return report
            finally:
                self._occupation = None

    def prepare(self, read: Any, batch_size: Any, grad_scale: Any, zero_grads: bool) -> Batch:
        given = None if read is None else read(self)
        if type(given) is not Gradients:  # an adapter that gives `Gradients` has done all this
            given = None if read is None else named(given, self.layout)
            if self.adapter is not None:
                self.pull()
            if self.layout.unallocated:
                has = self.layout if given is None else [x for x in given if given[x] is not None]
                self.allocate([self.layout[x].name for x in has if x in self.layout])
        return self.stepper.prepare(self, given, batch_size, grad_scale, zero_grads)

    def step_by(
        self,
        take: Callable[["Run", Batch], StepReport],
        read: Callable[["Run"], Any],
        batch_size: Any,
        grad_scale: Any,
        after: Callable[["Run"], None],
    ) -> StepReport:
        """A step that `take` carries out, since it was handed some gradients during backward."""
        with self.changing("step", exclusive=True):
            batch = self.team.reduce(self, self.prepare, read, batch_size, grad_scale, False)
            return self._advance(lambda: take(self, batch), after)

    def tear(self, cause: str) -> None:
        """Note that `cause` failed half-way, so that the run is not saved until it is restored."""
        self.torn_by = cause

    def tear_step(self, error: BaseException) -> None:
        self.tear(f"a step ({type(error).__name__}: {error})")

    def reset(self, weights: Mapping[str, Array]) -> None:
        """Begin again in the same memory. The engines stay, unless something was set in mid-run."""
        with self.changing("reset", exclusive=True):
            self.pull()
            for name, array in weights.items():
                self.params[name] = array
            self.team.start_alike(self.params)
            self.memory.restart(KINDS)
            if not self.progress.reset():
                self.progress = Progress(self.layout)
                self.stepper.reset()
            self.stepper.forget_last()
            self.lineage, self.extra, self.torn_by = Lineage(self.lineage.model), {}, None
            self._drop("starter")
            self.push()

    def _advance(self, work: Callable[[], StepReport], after: Any) -> StepReport:
        """Do a step's `work`, and mark the run as torn if it fails after it has begun.

        An engine advances the iteration before all else, so that tells whether it had begun.
        """
        iteration = self.progress.iteration.item()
        try:
            report = work()
        except BaseException as error:
            if self.progress.iteration.item() != iteration:
                self.tear_step(error)
            raise
        if after is not None and report.updated:
            after(self)
        return report

    def flush(self) -> StepReport:
        with self.changing("flush", exclusive=True):
            self.pull()
            self.check_can_step()
            return self.final(self._advance(lambda: self.stepper.flush(self), Run.push))

    def final(self, report: StepReport) -> StepReport:
        """The last step's report, after waiting for a device that has yet to give its verdict."""
        if not self.stepper.is_late(report):
            return report
        self.settle()
        assert self.stepper.late_report is not None
        return self.stepper.late_report

    def end_epoch(self, by_the_loop: bool) -> None:
        self.progress.set(epoch=self.progress.epoch + 1)
        self.epochs_ended += by_the_loop

    # Replacing what it holds.

    def snapshot(self, gather: bool = False) -> Snapshot:
        """A snapshot over the live arrays. With `gather`, it reads whole copies from all ranks' shards."""
        memory, team, waits = self.memory, self.team, self.progress.accumulation.calls

        def read(before: Parameter, after: Parameter, wanted: Parts) -> Parts:
            parts = memory.parts[before.name]
            keys = [x for x in parts if x in wanted and (waits or x != "accumulator")]
            return {x: team.whole_part(memory, before, x) if gather else parts[x] for x in keys}

        return Snapshot(
            "the run", self.layout, self.progress, read if memory.is_allocated else None
        )

    def commit(self, change: Change, saved: Snapshot | None = None) -> None:
        """Carry out a transfer's `change`, inside `changing`.

        A restore also passes `saved`, whose `extra` and attachments replace the run's.
        """
        if saved is None:
            change.write()
        else:
            self.torn_by = f"restoring {saved.name}"
            self.team.together(change.write)
            self.torn_by, self.extra, self.attachments = None, saved.extra, dict(saved.attachments)
            self.stepper.forget_last()
        if change.progress is not self.progress:
            change.progress.move_into(self.progress)
        stale = ["starter"]
        if change.memory is not self.memory:
            stale += ["params", "state"]
            if _model_of(change.memory) != _model_of(self.memory):
                stale.append("grads")
        self.memory, self.progress = change.memory, change.progress
        self.layout = self.memory.layout
        self._drop(*stale)
        self.stepper.reset()

    def _drop(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)

    def move(
        self,
        layout: Layout,
        borrowed: Mapping[str, Array] | None = None,
        team: Team | None = None,
        compact: bool = False,
    ) -> None:
        """Switch to a changed layout. A parameter keeps its state, unless its shape or shard changes."""
        old, team = self.memory, team or self.team
        new = old.following(layout, team.pieces(layout), borrowed, compact)
        kept = [
            name
            for name, x in layout.items()
            if name in old.held
            and (old.layout[name].shape, old.pieces[name]) == (x.shape, new.pieces[name])
        ]
        with self.changing():
            self.settle()
            self.commit(transfer(self.snapshot(), new, same_names(kept), resumes=False))
            self.team = team
            if (swapped := self.training_weights) is not None:
                self.training_weights = {name: new.held[name].copy() for name in swapped}
                for name in swapped.keys() & kept:
                    then, now = old.layout[name].geometry, layout[name].geometry
                    target, source = self.training_weights[name], swapped[name]
                    target[:] = source if then == now else now.flatten(then.view(source))

    def allocate(self, names: Collection[str]) -> None:
        """Give state to those of these parameters that have none yet, and can be trained."""
        layout = self.layout
        if new := {x for x in layout.unallocated.intersection(names) if is_float(layout[x].dtype)}:
            self.move(layout.changed(unallocated=layout.unallocated - new))

    def unload(self) -> None:
        """Free all arrays but the weights, once the caller has copied their values elsewhere."""
        with self.changing():
            self.settle()
            self.memory.unload()
            self.stepper.reset()
            self._drop("state", "starter")

    def borrow(self, borrowed: Mapping[str, Array], block: Array | None = None) -> None:
        """Point at weights whose memory has moved, and which are otherwise the same."""
        self.memory.borrow(borrowed, block)
        self._drop("params")
        self.stepper.follow_weights(self, borrowed)

    def inherit(self, old: "Run", sources: Mapping[str, str]) -> None:
        """Copy what a rebuilt run keeps beside its state. `sources` maps its names to the old ones."""
        trained = {
            name for name, x in old.layout.items() if not x.idle and old.progress.iteration[0]
        }
        self.lineage, self.base = copy.copy(old.lineage), old.base.carried(sources, trained)
        self.extra, self.attachments = copy.deepcopy(old.extra), dict(old.attachments)
        self.torn_by = old.torn_by

    def take_over(self, iteration: int) -> None:
        """Start at the `iteration` that another library's run, or the caller's buffers, had reached."""
        self.progress.set(iteration)
        self.lineage.began_at(iteration)

    def set_extra(self, extra: Any) -> None:
        self.extra = extra

    def set_absent(self, checksums: Mapping[str, int]) -> None:
        self.absent = checksums

    def set_training_weights(self, weights: dict[str, Array] | None) -> None:
        self.training_weights = weights

    # What it shows.

    @cached_property
    def params(self) -> Views:
        return weight_views(self.memory)

    @cached_property
    def grads(self) -> Views:
        """The run's own gradient arrays. They are allocated on first use, so never for a torch model."""
        if (given := self.memory.given.get("grads")) is None:
            return views_like(self.memory, list_tied=False)
        return Views(self.layout, given, list_tied=False)

    @cached_property
    def state(self) -> StateViews:
        """The state as a user sees it: in one flat array where possible, so that it can be sliced."""
        if not self.memory.is_compact:
            self.move(self.layout, compact=True)
            self.push()
        self.claim_state(initialize=False)
        return StateViews(self.layout, self.memory.flat("state"), self.memory.parts)

    @cached_property
    def starter(self) -> Starter:
        return Starter(self.memory, self.progress)

    def claim_state(self, initialize: bool) -> None:
        memory = self.memory
        slots = ((slot, x.flat) for name in self.layout for slot, x in memory.slots(name).items())
        claim(memory, slots, is_layout=True, initialize=initialize)

    @property
    def is_starting(self) -> bool:
        """Whether it has been neither stepped nor stored since it was made or restored."""
        return self.counted().iteration.item() == self.lineage.start and not self.lineage.is_stored

    @property
    def writer(self) -> str:
        return self.lineage.writer(self.team.job())

    def used_without_count(self) -> list[str]:
        """The parameters whose state has been stepped, but whose step count is 0 and is read."""
        return [
            name
            for name, parameter in self.layout.items()
            if not any(self.progress.history(name).counts)
            and is_used(self.memory.slots(name).values())
            and reads_counts(parameter.settings, parameter.geometry)
        ]

    def nonfinite_weights(self) -> list[str]:
        trained = (name for name, parameter in self.layout.items() if not parameter.idle)
        return [x for x in trained if not is_finite(np.asarray(self.memory.held[x]))]

    def check_training(self, action: str) -> None:
        if self.training_weights is not None:
            raise UpdatersError(
                f"cannot {action} while the evaluation weights are swapped in. "
                "Leave the `with` block first, or in torch call optimizer.train()."
            )

    def check_can_step(self) -> None:
        if refusal := self.attachments.get(CANNOT_STEP):
            raise ConfigError(str(refusal))

    def check_not_torn(self) -> None:
        if self.stepper.opened is not None:
            raise CheckpointError(
                "cannot save in the middle of a step. Leave `with opt.stepping()` first, or with "
                'gradients="release" call step.'
            )
        if self.torn_by:
            raise CheckpointError(
                f"cannot save: {self.torn_by} failed half-way, so some parameters have moved and "
                "others have not. Restore a checkpoint first."
            )

    def check_whole(self) -> None:
        if self.team.size > 1:
            raise LayoutError(
                "this needs the whole state. Save the sharded run, and load it in one process."
            )


def _model_of(memory: Memory) -> object:
    return [(x.name, x.geometry, x.dtype) for x in memory.layout.values()]


class HasRun(Protocol):
    """An `Optimizer`, or an adapter's optimizer: anything with a run inside."""

    @property
    def __run__(self) -> Run: ...


def run_of(optimizer: HasRun) -> Run:
    """The run inside an optimizer, or inside the `inner` optimizer of a wrapper."""
    found: HasRun = (
        optimizer if hasattr(optimizer, "__run__") else getattr(optimizer, "inner", optimizer)
    )
    if not hasattr(found, "__run__"):
        raise ConfigError(
            f"expected one of our optimizers, got a {type(optimizer).__name__}. Make one with "
            "updaters.interop.torch.from_torch, or for JAX with updaters.interop.optax.from_optax."
        )
    return found.__run__
