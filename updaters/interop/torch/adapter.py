"""Keeps a run in step with three things that torch lets users change: tensors, param groups and state.

Before a step, a save or a restore, it checks cheaply whether any has changed. It hands a change to
the run, and then shows what the run has in all three again.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.parallel import DistributedDataParallel

from updaters.arrays import device_of
from updaters.config.settings import exactly, has_letters
from updaters.distributed.ddp import Ddp
from updaters.distributed.ranks import Ranks
from updaters.distributed.zero import Zero
from updaters.errors import ConfigError, LayoutError
from updaters.interop.torch.amendments import amended
from updaters.interop.torch.arrays import any_overlap, unshare
from updaters.interop.torch.backward import InBackward, Mode, let_go
from updaters.interop.torch.flat_tensor import FlatTensor
from updaters.interop.torch.gradients import GradientEdits, Reader
from updaters.interop.torch.names import Model
from updaters.interop.torch.param_group import ParamGroup, check_given, check_given_rate, configured
from updaters.interop.torch.param_groups import ParamGroups
from updaters.interop.torch.start import fsdp_of, gathered
from updaters.interop.torch.state import State
from updaters.interop.torch.state_tensors import TensorReader, clock_in
from updaters.interop.torch.tensors import Tensors, needs_gradient
from updaters.interop.torch.twins import RECORD
from updaters.state.layout import Layout
from updaters.training.evaluate import swap_in, swap_out, trains_elsewhere
from updaters.training.run import Need, Run, run_of
from updaters.training.step import StepReport
from updaters.training.transfer import Snapshot, keeps_state, same_names, transfer


class Adapter:
    """Keeps one optimizer's tensors, param groups and state in step with its run.

    The run holds the adapter, so each method is given the run. With no cycle between the two, `del
    optimizer` frees both at once.
    """

    def __init__(self, run: Run, model: Model, tensors: Tensors, gradients: Mode) -> None:
        self.model, self.tensors = model, tensors
        self.groups, self.state = ParamGroups(run.progress, model), State()
        self.foreign: set[str] = set()
        """Parameters that other optimizers train, and whose gradients are theirs."""
        self.shared: list[weakref.ref[Tensor]] = []
        """State dicts' tensors over the run's memory. Each gets a copy before that changes."""
        self.in_eval = False
        self.edits = GradientEdits() if isinstance(run.team, Zero) and run.team.size > 1 else None
        self._config, self._is_paused, self._has_new_groups = run.layout.config, False, False
        self._with_gradients: list[Tensor] = []
        self._freed: list[Tensor] = []
        is_wrapped = model.wrapper is not None
        self.in_backward = None if gradients == "keep" else InBackward(run, gradients, is_wrapped)
        let_go(x for values in self.groups.dicts for x in values["params"])
        self.show(run)
        self._take_groups(run)

    # The run's two hooks.

    def pull(self, run: Run, need: Need) -> None:
        """Hand the run what the user has changed, as far as `need` calls for."""
        needs_tensors = self._has_new_groups or need not in ("layout", "rates so far", "rates")
        if needs_tensors and not self._is_paused:
            # New layers are adopted no sooner, since add_param_group may yet be called for them.
            if need == "everything" and self.model.was_changed():
                self._adopt(run)
            self._follow(run)
            for view in self.tensors.copies:
                view.refresh()
        elif need == "layout":
            return
        with suppress(ConfigError):  # the next step reports it; it must not prevent a save
            self._take_groups(run)
        if need == "flat weights":
            self._gather(run)

    def push(self, run: Run) -> None:
        """Update torch's side after something other than a step has written the run's arrays."""
        for view in self.tensors.copies:
            view.write_back()
        increment_version([x.tensor for x in self.tensors.by_name.values() if not x.obstacle])
        self.model.reshard()
        if run.layout is not self._layout or self.state.is_stale(run):
            self.show(run)

    # A step.

    def step(self, run: Run, batch_size: float | None, grad_scale: float | None) -> StepReport:
        if self._is_on_cuda and _is_capturing():
            raise ConfigError(
                "cannot step while a CUDA graph is captured: each replay would repeat this step's "
                "count and rate. Capture forward and backward, and call step outside the graph."
            )
        if self.in_backward is not None:
            self._freed = self.in_backward.before_step()
            return run.step_by(
                self.in_backward.step, self._read, batch_size, grad_scale, self._stepped
            )
        if not self.tensors.copies:
            return run.step(self._read, batch_size, grad_scale, False, self._stepped)
        with run.changing():  # a handler's save would read stale tensors into the copies
            return run.step(self._read, batch_size, grad_scale, False, self._stepped)

    def _read(self, run: Run) -> Any:
        """Take in the user's changes, and return the gradients for a step."""
        if run.stepper.later is not None:
            run.settle(wholly=False)
        if was_changed := self.model.was_changed():
            self._adopt(run)
        self._follow(run)
        for view in self._stepped_copies:
            view.refresh()
        self._take_groups(run)
        if self.edits is not None:
            self.edits.check(self.tensors.names)
        gradients, self._with_gradients = self._reader.read()
        if was_changed and len(self._with_gradients) < len(self._reader.tensors):
            current, names = self.model.current(), self.model.names
            idle = [names[x] for x in self._reader.tensors if x.grad is None]
            self.model.check_not_replaced(
                x for x in idle if getattr(current.get(x), "grad", None) is not None
            )
        return gradients

    def _stepped(self, run: Run) -> None:
        """Update torch's side after a step."""
        for view in self._stepped_copies:
            view.write_back()
        increment_version(self._with_gradients + self._freed)
        self.groups.show_rates(run.progress)

    def join_replicas(self, run: Run, wrapper: Any) -> None:
        """Join the DistributedDataParallel that a trainer has put around the model, if there is one."""
        if isinstance(wrapper, DistributedDataParallel) and isinstance(run.team, Ddp):
            self.model.note_wrapper(wrapper)
            run.move(run.layout, team=Ddp(wrapper.process_group, wrapper=self.model.wrapper))
            self.show(run)

    def to_clear(self, run: Run) -> list[Tensor]:
        """Forget the pending gradients, and return the tensors whose `.grad` `zero_grad` clears."""
        if self.edits is not None:
            self.edits.forget()
        if self.in_backward is not None:
            self.in_backward.zero(run)
        if self.groups.is_rearranged():
            run.pull("edits")
        return self._cleared

    def set_eval(self, run: Run, on: bool, average: bool = False) -> None:
        """Swap a schedule-free rule's weights or the moving `average` into the model, or out again."""
        if on and run.training_weights is None:
            average = average and run.layout.config.ema is not None
            if average or any(map(trains_elsewhere, run.layout.values())):
                self.in_eval = True
                swap_in(run, by_rule=not average)
        elif self.in_eval and not on:
            swap_out(run)
            self.in_eval = False

    def resume_eval(self, run: Run, training_weights: dict[str, Any]) -> None:
        self.in_eval = bool(training_weights)
        run.set_training_weights(training_weights or None)

    # From torch to the run.

    def _follow(self, run: Run) -> None:
        """Bring the run up to date with moved tensors, rearranged groups and edited state."""
        while self.shared:
            if (tensor := self.shared.pop()()) is not None:
                unshare(tensor)
        rearranged, moved = self.groups.is_rearranged(), self.tensors.has_moved()
        if (
            rearranged
            or run.layout is not self._layout
            or (self.state.is_shown and (self.state.is_stale(run) or self.state.is_edited()))
            or (self._unallocated and needs_gradient(self._unallocated))
        ):
            with run.changing():
                self._adapt(run, rearranged, moved)
        elif moved:
            with run.changing():
                flats = None if isinstance(run.team, Zero) else self.tensors.follow()
                if flats is None:
                    self._adapt(run, rearranged=False, moved=True)
                else:
                    run.borrow(flats)

    def _take_groups(self, run: Run) -> None:
        """Apply the edits to the param groups, and amend the config where they need that."""
        while wanted := self.groups.take(run.progress):
            with run.changing():
                layout = run.layout.changed(amended(run.layout.config, wanted))
                _check_nothing_is_lost(run, layout, self.groups.live)
                run.move(layout)
                self._config = layout.config
                self.groups.rebind(run.progress)
                self.show(run)

    def _adapt(self, run: Run, rearranged: bool, moved: bool) -> None:
        """Fit the run to the tensors, the groups and the state as they are now.

        A failure leaves the user's side as it is, so that the next call finds the same changes.
        """
        model, groups, old = self.model, self.groups, self.tensors
        run.settle()
        for view in () if moved else old.copies:  # state may be about to start from them
            view.refresh()
        if rearranged:
            model.replace(groups.swaps())
            for values, taken in zip(groups.dicts, model.take_in(groups.dicts), strict=True):
                values["params"] = taken["params"]
        is_same = (model.names.keys(), model.outside) == (old.names.keys(), old.outside)
        new = old if is_same and not moved else Tensors(model)
        reshaped = new.reshaped(old)
        if (
            run.memory.is_allocated
            and not self.state.is_shown
            and old.names.keys() - new.names.keys()
        ):
            self.state.show(run, old)  # as in torch, a tensor that is swapped in has no state
        edits = self.state.edits(run, new, reshaped)
        for name in reshaped:
            if not any(run.progress.history(name).counts):
                edits.pop(name, None)
            elif not self.state.was_replaced(new.by_name[name].tensor, name):
                raise LayoutError(
                    f"parameter {name!r} had the shape {old.by_name[name].geometry.shape} and now has "
                    f"{new.by_name[name].geometry.shape}, or is sharded otherwise, so its state no longer "
                    "fits. Use optimizer.rebuild(model, rows=...), or del optimizer.state[parameter]."
                )
        with_state = [name for name, values in edits.items() if values.get("step") is not None]
        if (
            new is not old
            or run.layout.unallocated.intersection(with_state)
            or needs_gradient(self._unallocated)
        ):
            self._move(run, new, with_state, bool(reshaped))
        if edits := {name: x for name, x in edits.items() if not run.layout[name].idle}:
            self._take_state(run, edits)
        if rearranged or reshaped:
            groups.note_given(run.progress, groups.dicts)
            groups.arrange(run.progress, groups.dicts, by_hand=True)
        self._has_new_groups = False
        self.show(run)

    def _move(self, run: Run, new: Tensors, with_state: list[str], is_reshaped: bool) -> None:
        """Put the run onto these tensors, with all the state that still fits."""
        before, team = run.layout, run.team
        trained = {*with_state, *(name for name, x in before.items() if not x.idle)}
        layout, flats = new.layout(before.config, trained, before), new.flats
        same_model = _outline(before) == _outline(layout) and not is_reshaped
        same_dtypes = same_model and all(x.dtype == before[x.name].dtype for x in layout.values())
        if isinstance(team, Zero) and not same_dtypes:
            raise LayoutError(
                "the model's parameters have changed, and with them each rank's share. "
                "Use optimizer.rebuild(model), which keeps the state."
            )
        if not same_model:
            group = team.group if isinstance(team, Ranks) else None
            team = fsdp_of(new, layout, group) or Ddp(
                self.model.process_group, wrapper=self.model.wrapper
            )
        stays = same_dtypes and all(
            device_of(x) is device_of(run.memory.held[name]) for name, x in flats.items()
        )
        if not stays or layout.unallocated != before.unallocated:
            run.move(layout, flats, team)
        elif new is not self.tensors:
            run.borrow(flats)
        must_gather = isinstance(team, Zero) and run.memory.flat("params") is None
        self.tensors = gathered(run, self.model, new) if must_gather else new

    def _take_state(self, run: Run, edits: Mapping[str, Mapping[str, Any]]) -> None:
        """Copy the user's edits of `optimizer.state` into the run."""
        clocks = {name: clock_in(run.layout[name], values) for name, values in edits.items()}
        read = TensorReader(run, self.tensors, lambda parameter: edits[parameter.name])
        snapshot = Snapshot("optimizer.state", run.layout, run.progress, read)
        change = transfer(
            snapshot, run.memory, same_names(edits), resumes=True, progress=run.progress
        )
        self.state.let_go(edits)
        run.commit(change)
        for name, numbers in clocks.items():
            run.progress.set_clock(name, numbers)

    def _adopt(self, run: Run) -> None:
        """Take in the module's new parameters. Each joins a group that has its settings."""
        model, groups = self.model, self.groups
        with run.changing():
            self._follow(run)
            newcomers = model.adopt_newcomers(groups.stepped())
            if model.names.keys() != self.tensors.names.keys():
                before = run.layout
                layout = Tensors(model).layout(before.config, (), before)
                homes = {before[x.names[0]].settings.kind: x.values for x in groups.live[::-1]}
                for tensor in newcomers:
                    values = homes.get(layout[model.names[tensor]].settings.kind, groups.dicts[0])
                    values["params"] = [*values["params"], tensor]
                self._adapt(run, rearranged=bool(newcomers), moved=False)
            model.note_contents()

    def _gather(self, run: Run) -> None:
        """Move the weights into one flat array, where that is possible."""
        if run.memory.flat("params") is None and not self.tensors.why_not_one_array():
            on_host = [x for x in self.tensors.names if x.is_cpu]
            if not any(map(Tensor.is_shared, on_host)):  # other processes would lose them
                with run.changing():
                    self.tensors = gathered(run, self.model, self.tensors)
                    self.show(run)

    @contextmanager
    def as_it_was(self, run: Run) -> Iterator[None]:
        """Stop following the model during a rebuild, which needs the old state of resized tensors."""
        with run.changing():
            if not (changed := (now := Tensors(self.model)).reshaped(self.tensors)):
                run.pull("edits")
            elif self.tensors.has_moved():  # memory that has been moved may also have been freed
                kept = run.memory.held.keys() - changed
                run.borrow({name: flat for name, flat in now.flats.items() if name in kept})
        try:
            self._is_paused = True
            run.pull("edits")
            yield
        finally:
            self._is_paused = False

    def add_param_group(self, run: Run, given: dict[str, Any], defaults: Mapping[str, Any]) -> None:
        """Add a param group, or raise and leave the groups as they were.

        The run is laid out again only when it is next used, so that adding many takes linear time.
        """
        model, dicts = self.model, self.groups.dicts
        with run.changing(), model.restored_on_failure():
            if not self._has_new_groups:
                run.pull("edits")
            given.update(model.take_in([given])[0])
            for key, value in defaults.items():
                if value != self.groups.defaults.get(key):
                    given.setdefault(key, value)
            shown = self._checked_group(run, given)
            moving = set(given["params"]).intersection(
                chain.from_iterable(x["params"] for x in dicts)
            )
            names = (self.tensors.names[x] for x in moving if x in self.tensors.names)
            if moving and (
                not model.is_given_whole or any(run.progress.history(x).counts[0] for x in names)
            ):
                raise LayoutError("some parameters appear in more than one parameter group.")
            before = [(values, values["params"]) for values in dicts]
            for values in dicts if moving else ():
                values["params"] = [x for x in values["params"] if x not in moving]
                self.groups.name(values)
            dicts.append(given)
            if shown is None:
                try:
                    self._follow(run)
                except BaseException:
                    dicts[:] = [values for values, _ in before]
                    for values, tensors in before:
                        values["params"] = tensors
                    raise
                self._take_groups(run)
            model.note_given([given])
            if shown is not None:
                given.update(shown | given)
                self.groups.name(given)
                self._has_new_groups = True

    def _checked_group(self, run: Run, given: dict[str, Any]) -> dict[str, Any] | None:
        """Check a new group, and return its hyperparameters.

        Returns None if they cannot be told without laying the whole model out.
        """
        model, progress = self.model, run.progress
        views = [FlatTensor(model.names[x], x) for x in given["params"]]
        patterns = "".join(
            chain.from_iterable(x or "*" for x in progress.hyperparameters.rates.entries)
        )
        known, groups = run.layout.parameters, run.layout.config.groups
        needs_model = any(x.role or x.layer_decay or x.ndim for x in groups)
        is_simple = (
            views
            and run.team.size == 1
            and not (self.tensors.unusual or model.aliases or run.layout.aliases)
            and all(x.is_ordinary for x in views)
            and exactly(patterns) == patterns
            and (
                all(x.name in known for x in views)
                or not (needs_model and has_letters(model.parameters))
            )
            and not any_overlap([*model.names])
        )
        if is_simple:
            specs = [
                x.spec(x.tensor.requires_grad, getattr(known.get(x.name), "structure", None))
                for x in views
            ]
            layout = Layout.of(run.layout.config, specs, is_whole=False)
        else:
            layout = Tensors(model).layout(run.layout.config, (), run.layout)
        kinds = [*{id(layout[x.name].settings): layout[x.name] for x in views}.values()]
        for parameter in kinds:
            check_given(run.layout.config, parameter, given)
            check_given_rate(progress, parameter, given)
        is_simple = is_simple and given.keys().isdisjoint(
            ("updater", "learning_rate_scale", "lr_scale")
        )
        if is_simple and len(kinds) == 1 and not kinds[0].frozen:
            return configured(progress, kinds[0]) | self.groups.marks
        return None

    # From the run to torch.

    def shown_state(self, run: Run) -> Any:
        """`optimizer.state`, which is filled when it is first asked for."""
        run.settle()
        is_waking = self._unallocated and needs_gradient(self._unallocated)
        if not self.state.is_shown:
            with run.changing():
                if not run.memory.is_allocated:  # the model may have moved since
                    run.pull("edits")
                self.state.show(run, self.tensors)
        if self._has_new_groups or is_waking or self.state.is_stale(run):
            run.pull("edits")
        return self.state.values

    def show(self, run: Run) -> None:
        """Update `param_groups`, `state` and all that a step caches, after the run has changed."""
        layout, tensors = run.layout, self.tensors
        if layout.config is not self._config and layout.config != self._config:
            self.groups.regroup(run.progress)
        self._config, self._layout, stepped = layout.config, layout, self.groups.stepped()
        if self.state.is_shown:
            self.state.show(run, tensors)
        self._reader = Reader(tensors, layout, stepped, [*layout])
        self._is_on_cuda = any(x.is_cuda for x in self._reader.tensors)
        if self.edits is not None:
            self.edits.watch(self._reader.tensors)
        if self.in_backward is not None:
            self.in_backward.watch(run, tensors, stepped)
        self._stepped_copies = [x for x in tensors.copies if not layout[x.name].idle]
        waiting = (name for name in layout.unallocated if tensors.by_name[name].can_train)
        self._unallocated = [x for name in waiting for x in tensors.in_groups(name)]
        self._cleared = []
        for tensor, name in tensors.names.items():
            is_anothers = name in self.foreign or tensor in tensors.outside
            if is_anothers and tensor.requires_grad:
                run.base.changed.add(name)
            if name not in self.foreign and (
                tensor in stepped or (layout[name].frozen and not is_anothers)
            ):
                self._cleared.append(tensor)

    def members(self) -> list[list[str]]:
        """The names in each param group."""
        return [
            [*map(self.tensors.names.__getitem__, values["params"])] for values in self.groups.dicts
        ]

    def resume_groups(
        self, run: Run, members: Sequence[Sequence[str]] | None, saved: Sequence[Mapping[str, Any]]
    ) -> None:
        """Restore a saved run's param groups from their `members`' names and their `saved` keys."""
        members = self.members() if members is None else members
        for values, number in self.groups.split_as(run.progress, self.tensors.names, members):
            if number < len(saved):
                kept = saved[number].keys() - {"params", "param_names", RECORD}
                values.update(
                    {x: saved[number][x] for x in kept if x != "lr" or not values["params"]}
                )


def adapter_of(optimizer: Any) -> tuple[Adapter, Run]:
    """An optimizer's adapter and run, through any wrapper that a trainer has put around it."""
    while not hasattr(optimizer, "inner"):
        optimizer = optimizer.optimizer
    run = run_of(optimizer)
    return cast(Adapter, run.adapter), run


def _check_nothing_is_lost(run: Run, layout: Layout, groups: list[ParamGroup]) -> None:
    """Raise if a group's key other than "updater" would cost a parameter its state."""
    for group in groups:
        before, after = run.layout[name := group.names[0]], layout[name]
        is_used = before.slots and any(any(run.progress.history(x).counts) for x in group.names)
        is_lost = not keeps_state(before, after) and "updater" not in group.values
        if is_used and (is_lost or isinstance(run.team, Zero)):
            raise ConfigError(
                f"the keys of the param_group of {name!r} ask for other state than it has. "
                "Change the config, with optimizer.rebuild(model, config=...)."
            )


def _outline(layout: Layout) -> object:
    return [(name, x.geometry) for name, x in layout.items()], layout.tied


def _is_capturing() -> bool:
    with suppress(RuntimeError):  # a fake tensor needs no driver
        return torch.cuda.is_current_stream_capturing()
    return False
