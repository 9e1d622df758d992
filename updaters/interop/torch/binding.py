"""Ties a run to a torch optimizer's parameters, `param_groups` and `state`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from updaters.distributed.zero import Zero
from updaters.errors import ConfigError, LayoutError
from updaters.interop.torch import following
from updaters.interop.torch.edits import GradientEdits
from updaters.interop.torch.gradients import Reader
from updaters.interop.torch.groups import Groups
from updaters.interop.torch.holding import Held
from updaters.interop.torch.loan import Loan, needs_gradient
from updaters.interop.torch.names import Model
from updaters.interop.torch.states import States, assignment
from updaters.process import uninterrupted
from updaters.training.report import StepReport
from updaters.training.run import Run


class Binding:
    def __init__(self, owner: torch.optim.Optimizer, run: Run, model: Model, loan: Loan) -> None:
        self.owner, self.run, self.model, self.loan = owner, run, model, loan
        self.groups, self.states, self.held = Groups(run, model), States(run), Held()
        self.foreign: set[str] = set()
        """Parameters that other optimizers train, and whose gradients are theirs."""
        self.state: Any = defaultdict(dict)
        self.state_was_seen = False
        """Until it is, nobody can have edited it, and a step need not look."""
        self.in_eval = False
        self.edits = GradientEdits() if isinstance(run.team, Zero) and run.team.size > 1 else None
        self._config, self._paused = run.catalog.config, False
        self._with_gradients: list[Tensor] = []
        self.groups.given = [list(values["params"]) for values in model.groups]
        owner.param_groups[:] = self.groups.arrange(model.groups)
        self.groups.take()
        self.show()

    def step(self, batch_size: float | None, grad_scale: float | None) -> StepReport:
        if self._is_on_cuda and _is_capturing():
            raise ConfigError(
                "cannot step while a CUDA graph is captured: each replay would repeat this step's "
                "count and rate. Capture forward and backward, and call step outside the graph."
            )
        with self.run.turns.lock:
            if not self.loan.copies:
                return self._step(batch_size, grad_scale)
            with uninterrupted():  # a handler's save would read stale tensors into the copies
                return self._step(batch_size, grad_scale)

    def _step(self, batch_size: float | None, grad_scale: float | None) -> StepReport:
        report = self.run.step(self._read, batch_size, grad_scale)
        if report.updated:
            for lent in self._stepped_copies:
                lent.write_back()
            torch.autograd.graph.increment_version(self._with_gradients)
            self.groups.show_rates()
        return report

    def _read(self) -> Any:
        self.run.settle(wholly=False)
        if was_changed := self.model.was_changed():
            self._adopt()
        self.follow()
        for lent in self._stepped_copies:
            lent.refresh()
        self.groups.take()
        if self.edits is not None:
            self.edits.check(self.loan.names)
        gradients, self._with_gradients = self._reader.read()
        if was_changed and len(self._with_gradients) < len(self._reader.tensors):
            current, names = self.model.current(), self.model.names
            idle = [names[x] for x in self._reader.tensors if x.grad is None]
            self.model.check_not_replaced(
                x for x in idle if getattr(current.get(x), "grad", None) is not None
            )
        return gradients

    def _adopt(self) -> None:
        """Take in the parameters that have joined the module, each beside those with its settings."""
        model, dicts = self.model, self.owner.param_groups
        with uninterrupted():
            self.follow()
            newcomers = model.adopt_newcomers(self.groups.stepped())
            if model.names.keys() != self.loan.names.keys():
                before = self.run.catalog
                catalog = Loan(model).catalog(before.config, (), before.aliases)
                homes = {
                    before[x.names[0]].settings.groups: x.values for x in self.groups.live[::-1]
                }
                for tensor in newcomers:
                    values = homes.get(catalog[model.names[tensor]].settings.groups, dicts[0])
                    values["params"] = [*values["params"], tensor]
                self._adapt(rearranged=bool(newcomers), moved=False)
            model.note_contents()

    def seen_state(self) -> Any:
        self.run.settle()
        if self.states.is_stale() or (self._dormant and needs_gradient(self._dormant)):
            self.sync()
        self.state_was_seen = True
        return self.state

    def to_clear(self) -> list[Tensor]:
        """The tensors whose gradients `zero_grad` clears."""
        if self.edits is not None:
            self.edits.forget()
        if self.groups.is_rearranged(self.owner.param_groups):
            self.sync()
        return self._cleared

    def sync(self, adopt: bool = False) -> None:
        """New parameters are taken in only when they are needed: `add_param_group` may yet come."""
        with self.run.turns.lock:
            self.run.settle()
            if not self._paused:
                if adopt and self.model.was_changed():
                    self._adopt()
                self.follow()
                for lent in self.loan.copies:
                    lent.refresh()
            self.take_settings()

    def take_settings(self) -> None:
        with suppress(ConfigError):  # the next step reports it; it must not prevent a save
            self.groups.take()

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        """For a rebuild, which needs the state of parameters whose shapes have since changed."""
        with self.run.turns.lock:
            if not following.reshaped(self.loan, now := Loan(self.model)):
                self.sync()
            elif self.loan.has_moved():  # memory that has been moved may also have been freed
                changed, flats = following.reshaped(self.loan, now), self.loan.flats
                flats |= {x: now.flats[x] for x in flats.keys() & now.lent.keys() - changed}
                self.run.buffers.borrow(flats)
            try:
                self._paused = True
                self.sync()
                yield
            finally:
                self._paused = False

    def follow(self) -> None:
        if self.held:
            self.held.let_go()
        owner = self.owner
        rearranged, moved = self.groups.is_rearranged(owner.param_groups), self.loan.has_moved()
        if (
            rearranged
            or moved
            or self.states.is_stale()
            or (self.state_was_seen and self.states.is_edited(self.state))
            or (self._dormant and needs_gradient(self._dormant))
        ):
            with uninterrupted():
                self._adapt(rearranged, moved)

    def _adapt(self, rearranged: bool, moved: bool) -> None:
        """A failure leaves the user's side as it is, so that the next call finds the same."""
        run, owner, model, old = self.run, self.owner, self.model, self.loan
        run.settle()
        for lent in () if moved else old.copies:  # state may be about to start from them
            lent.refresh()
        if rearranged:
            for before, after in self.groups.swaps(owner.param_groups):
                model.replace(before, after)
            for values, taken in zip(
                owner.param_groups, model.take_in(owner.param_groups), strict=True
            ):
                values["params"] = taken["params"]
        is_same = (model.names.keys(), model.outside) == (old.names.keys(), old.outside)
        new = old if is_same and not moved else Loan(model)
        reshaped = following.reshaped(old, new)
        edits = self.states.edits(self.state, new, reshaped)
        for name in reshaped:
            if not any(run.clocks.history(name).counts):
                edits.pop(name, None)
            elif not self.states.was_replaced(self.state, new, name):
                raise LayoutError(
                    f"parameter {name!r} had the shape {old.lent[name].geometry.shape} and now has "
                    f"{new.lent[name].geometry.shape}, or is sharded otherwise, so its state no longer "
                    "fits. Use optimizer.rebuild(model, rows=...), or del optimizer.state[parameter]."
                )
        awake = [name for name, values in edits.items() if values.get("step") is not None]
        if new is not old or awake or needs_gradient(self._dormant):
            self.loan = following.follow(run, model, old, new, awake)
        edited = [name for name in edits if not run.catalog[name].idle]
        assignments = [assignment(run.buffers, self.loan.lent[x], edits[x]) for x in edited]
        for name, assign in zip(edited, assignments, strict=True):
            self.states.let_go(name, edits[name])
            assign(run)
        if edited:
            run.set_buffers(run.buffers)  # what starts at the weights may be waiting again
        if rearranged or reshaped:
            self.groups.note_given(owner.param_groups)
            owner.param_groups[:] = self.groups.arrange(owner.param_groups, by_hand=True)
        self.show()

    def show(self) -> None:
        run, loan, stepped = self.run, self.loan, self.groups.stepped()
        if run.catalog.config != self._config:
            self.owner.param_groups[:] = self.groups.regrouped(self.owner.param_groups)
            self._config, stepped = run.catalog.config, self.groups.stepped()
        self.states.show(self.state, loan)
        self._reader = Reader(loan, run.catalog, stepped)
        others = [x for x, name in loan.names.items() if x in loan.outside or name in self.foreign]
        run.base.changed.update(
            loan.names[x] for x in others if x.requires_grad
        )  # another trains them
        self._is_on_cuda = any(x.is_cuda for x in self._reader.tensors)
        if self.edits is not None:
            self.edits.watch(self._reader.tensors)
        self._stepped_copies = [x for x in loan.copies if not run.catalog[x.name].idle]
        self._dormant = [
            x
            for name in run.catalog.dormant
            if loan.lent[name].can_train
            for x in loan.in_groups(name)
        ]
        self._cleared = [
            tensor
            for tensor, name in loan.names.items()
            if name not in self.foreign
            and (tensor in stepped or (run.catalog[name].frozen and tensor not in loan.outside))
        ]

    def gather(self) -> None:
        with self.run.turns.lock:
            self.sync()
            if self.run.buffers.gathered is not None or self.loan.why_not_one_array():
                return
            on_host = [x for x in self.loan.names if x.is_cpu]
            if not any(map(Tensor.is_shared, on_host)):  # other processes would lose them
                with uninterrupted():
                    self.loan = following.gathered(self.run, self.model, self.loan)
                    self.show()

    def weights_changed(self) -> None:
        for lent in self.loan.copies:
            lent.write_back()
        torch.autograd.graph.increment_version(
            [x.tensor for x in self.loan.lent.values() if not x.obstacle]
        )
        self.model.reshard()
        if self.states.is_stale():
            self.show()


def _is_capturing() -> bool:
    with suppress(RuntimeError):  # a fake tensor needs no driver
        return torch.cuda.is_current_stream_capturing()
    return False
