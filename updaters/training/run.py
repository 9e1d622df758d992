"""Everything that a step depends on and a checkpoint holds, while it is live.

`Optimizer` is its public face. Adapters come in through `run_of`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np

from updaters.arrays import Array
from updaters.backends.host import HOST
from updaters.errors import LayoutError, UpdatersError
from updaters.process import Turns, uninterrupted
from updaters.state.buffers import Buffers
from updaters.state.clocks import Clocks, History
from updaters.state.layout import layout_of
from updaters.state.usage import is_used
from updaters.state.views import StateViews, Views
from updaters.step.protocols import Device
from updaters.training.report import StepReport
from updaters.training.starting import Starter
from updaters.training.stepper import Stepper
from updaters.training.team import ALONE, Team
from updaters.training.tuning import Tuning
from updaters.training.window import Window

T = TypeVar("T")


class Companion(Protocol):
    """An adapter's live state, which is saved and restored with the run as an attachment."""

    def sync(self) -> None:
        """Hand the run what the user has changed on the adapter's side."""

    def capture(self) -> Any: ...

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
        self.turns = Turns()
        self.occupation: str | None = None
        """What is in progress, and must not be disturbed by a signal handler."""
        self.training_weights: Array | None = None
        """The flat parameters, while others are swapped in for evaluation."""
        self.params = Views(buffers.catalog, buffers.flat["params"])
        self.grads = Views(buffers.catalog, buffers.flat["grads"], list_tied=False)
        self.reset(buffers, {})

    @property
    def evaluating(self) -> bool:
        return self.training_weights is not None

    def reset(self, buffers: Buffers, histories: Mapping[str, History]) -> None:
        """Begin anew on these buffers, whose parameters and gradients are the same memory."""
        self.buffers, self.catalog = buffers, buffers.catalog
        self.layout, self.state = layout_of(buffers.catalog), StateViews(buffers)
        self.tuning = Tuning(buffers.catalog)
        self.window = Window.empty(len(buffers.catalog))
        self.iteration = np.zeros(1, np.int64)  # an array, since engines advance it
        self.epoch = self.skipped_steps = 0
        self.extra: Any = {}
        self.attachments: dict[str, Any] = {}
        self.torn_by: str | None = None
        """What failed half-way, so that the arrays are of no one moment."""
        self.set_histories(histories)

    def set_histories(self, histories: Mapping[str, History]) -> None:
        """Replace the step counts and scalars. A parameter that is not named has a fresh history."""
        earlier: Clocks | None = getattr(self, "clocks", None)
        self.clocks = Clocks(self.catalog, histories)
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
            if (
                stepper is None
                or not stepper.indivisible
                or self.occupation
                or self.training_weights is not None
            ):
                return self.change(
                    "step", lambda: self._stepping().step(read, batch_size, grad_scale, zero_grads)
                )
            try:  # holding signals back would cost as much as a small step does
                self.occupation = "step"
                return stepper.step(read, batch_size, grad_scale, zero_grads)
            finally:
                self.occupation = None

    def flush(self) -> StepReport:
        return self.change("step", lambda: self._stepping().flush())

    def _stepping(self) -> Stepper:
        if self._stepper is None:
            self._stepper = Stepper(self)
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
        """The parameters whose state something has stepped, though their count says otherwise."""
        return [
            name
            for name, entry in self.catalog.items()
            if not self.clocks.counts[self.clocks.ranges[name]].any()
            and is_used(entry, self.buffers.parts[name].slots)
        ]

    def sync(self) -> None:
        for companion in self.companions.values():
            companion.sync()

    def all_attachments(self) -> dict[str, Any]:
        return self.attachments | {name: x.capture() for name, x in self.companions.items()}

    def weights_changed(self) -> None:
        for companion in self.companions.values():
            companion.weights_changed()

    def check_training(self, action: str) -> None:
        if self.evaluating:
            raise UpdatersError(
                f"cannot {action} while the evaluation weights are swapped in. "
                "Leave the `with` block first."
            )

    def check_whole(self) -> None:
        if self.team.size > 1:
            raise LayoutError(
                "this needs the whole state. Save the sharded run, and load it in one process."
            )


class HasRun(Protocol):
    """An `Optimizer`, or an adapter's."""

    @property
    def __run__(self) -> Run: ...


def run_of(optimizer: HasRun) -> Run:
    """The one door to an optimizer's inside. An object with an `inner` optimizer has that one's."""
    found: HasRun = optimizer if hasattr(optimizer, "__run__") else optimizer.inner  # type: ignore[attr-defined]
    return found.__run__
