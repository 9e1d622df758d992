"""A config as a `torch.optim.Optimizer`."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from updaters.checkpoint import upgrade
from updaters.checkpoint.places import Options
from updaters.checkpoint.streams import Destination, Origin, place_of
from updaters.config.fields import as_list
from updaters.config.training import Stored, TrainingConfig, as_stored, stored_as
from updaters.distributed.optimizer import ShardedOptimizer
from updaters.distributed.ranks import Ranks
from updaters.distributed.zero import Zero
from updaters.drops import Drop, Drops
from updaters.errors import CheckpointError, ConfigError, brief
from updaters.interop.torch.adapter import Adapter
from updaters.interop.torch.attachment import TorchAttachment
from updaters.interop.torch.backward import Mode
from updaters.interop.torch.gradients import INSTEAD
from updaters.interop.torch.load import load
from updaters.interop.torch.move_schedulers import (
    configured_rates,
    move_schedulers,
    schedulers_to_move,
)
from updaters.interop.torch.names import Model, ModelLike
from updaters.interop.torch.schedulers import Interval, Reporter, check_epochs_end
from updaters.interop.torch.start import started
from updaters.interop.torch.state_dict import share_of, state_dict_of
from updaters.interop.torch.tensors import Tensors
from updaters.state.layout import ConfigLike
from updaters.state.parameter import layer_of
from updaters.training import optimizer as core
from updaters.training.attachment import buffers_of
from updaters.training.rebuild import Correspondence, RebuildReport, carried, check_drops, matched
from updaters.training.renaming import Renaming
from updaters.training.run import Run, Winner
from updaters.training.save import save_run
from updaters.training.step import StepReport

try:  # private names, which only let a step go round torch's wrapper
    from torch._C._autograd import _profiler_enabled
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
except ImportError:
    _global_optimizer_pre_hooks = {0: print}  # so that every step counts as watched


def _hook_registrar(kind: str) -> Any:
    """Make a method like torch's `register_state_dict_pre_hook`, which stores hooks in `_hooks`."""

    def register(self: "Optimizer", hook: Any, prepend: bool = False) -> RemovableHandle:
        handle = RemovableHandle(hooks := self._hooks[kind])
        hooks[handle.id] = hook
        hooks.move_to_end(handle.id, last=not prepend)
        return handle

    return register


class _LateReport:
    """A descriptor for `Optimizer.report` after a step on a device. Reading it waits for the result."""

    def __get__(self, optimizer: "Optimizer | None", owner: type) -> StepReport | None:
        if optimizer is None:
            return None
        optimizer.__run__.settle()
        return optimizer.__run__.stepper.late_report


class Optimizer(torch.optim.Optimizer):
    """Steps a model's tensors where they lie, from gradients where autograd left them.

    `params` is the module, or whatever torch's optimizers take. In that case `model` is their
    module, which gives them names and roles, and lets `save` see buffers. `roles` gives parameters the roles
    that the module does not tell, by name or pattern.

    `gradients` says what backward does with each gradient: "keep" it, store it in "8bit", or step its
    parameter at once and "release" it. `on_config_change` is the default `config=` of a load.

    With `sharded`, `inner` is a `ShardedOptimizer` on `group`, which averages the gradients
    itself: do not wrap the model in DistributedDataParallel as well.
    """

    inner: core.Optimizer
    report: StepReport | None = _LateReport()  # type: ignore[assignment]
    """The last step's report. On a GPU, reading it waits for that step."""

    def __init__(
        self,
        params: ModelLike | None = None,
        config: ConfigLike | None = None,
        *,
        model: ModelLike | None = None,
        roles: Mapping[str, Any] | None = None,
        gradients: Mode = "keep",
        sharded: bool = False,
        group: Any = None,
        on_config_change: Winner = None,
    ) -> None:
        if config is None:
            raise ConfigError("the second argument is the config, such as updaters.AdamW().")
        found = model_of(params, model)
        self._bind(
            found, *started(found, config, sharded, group, roles), on_config_change, gradients
        )

    def _bind(
        self, model: Model, run: Run, tensors: Tensors, on_config_change: Winner, gradients: Mode
    ) -> None:
        if on_config_change not in (None, "current", "saved"):
            raise ConfigError(
                f'on_config_change: expected "current" or "saved", got {brief(on_config_change)}.'
            )
        super().__init__([{"params": []}], {})
        self._hooks: defaultdict[str, OrderedDict[int, Any]] = defaultdict(OrderedDict)
        self.__run__, self._adapter = run, Adapter(run, model, tensors, gradients)
        run.attach(self._adapter, TorchAttachment(self._adapter), on_config_change)
        self.inner = core.over(
            run, ShardedOptimizer if isinstance(run.team, Zero) else core.Optimizer
        )
        self._gradients = gradients
        self.defaults.update(self._adapter.groups.defaults | (model.as_torch or {}))
        if isinstance(run.team, Zero):
            for buffer in [] if model.module is None else model.module.buffers():
                run.team.broadcast(buffer)

    # torch's constructor sets these two before there is an adapter.

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group that was given, split by the config's own groups. Edits reach the run."""
        return self._adapter.groups.dicts

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if hasattr(self, "_adapter"):
            self._adapter.groups.use(groups)

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """Each trained parameter's live state, under torch's names. Edits reach the run."""
        state: defaultdict[torch.Tensor, Any] = self._adapter.shown_state(self.__run__)
        return state

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        if hasattr(self, "_adapter"):
            self._adapter.shown_state(self.__run__)  # so that what it lacks counts as deleted
            self._adapter.state.use(state)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        batch_size: float | None = None,
        grad_scale: float | None = None,
    ) -> Any:
        """Update from each parameter's `.grad`, and return what `closure` returns."""
        if closure is not None:
            check_epochs_end(self.__run__, closure)
        if self._is_watched():
            given = {"batch_size": batch_size, "grad_scale": grad_scale}
            options = {name: value for name, value in given.items() if value is not None}
            step = self.profile_hook_step(Optimizer._step)
            return step(self, **options) if closure is None else step(self, closure, **options)
        return self._step(closure, batch_size=batch_size, grad_scale=grad_scale)

    step.hooked = True  # type: ignore[attr-defined]  # or torch would wrap every step in its profiler

    def _is_watched(self) -> bool:
        """Whether a step hook or the profiler is on. torch's wrapper for those costs twice a small step."""
        return bool(
            getattr(self, "_optimizer_step_pre_hooks", True)
            or getattr(self, "_optimizer_step_post_hooks", True)
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or _profiler_enabled()
        )

    def _step(self, closure: Any = None, *, batch_size: Any = None, grad_scale: Any = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        step, run = self._adapter.step, self.__run__
        if torch.compiler.is_compiling():
            step = torch.compiler.disable(step)  # type: ignore[no-untyped-call]
        self.report = report = step(run, batch_size, grad_scale)
        if run.stepper.later is not None and run.stepper.is_late(report):
            del self.report  # so that reading it goes to _LateReport, which waits for the device
        return loss

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler reads this before each step, even one that it skips.

        That is the only sign of a GradScaler, so its checks are here, and the report is set to "skipped".
        """
        if self._gradients != "keep":
            if self._gradients == "release":
                self.__run__.tear("a step under GradScaler")
            raise ConfigError(
                f"gradients={self._gradients!r} has freed what GradScaler would unscale. Train in "
                'bfloat16, or use gradients="keep".'
            )
        if self._adapter.edits is not None:
            raise ConfigError(
                "with sharded=True, GradScaler would see only this rank's gradients, and skip the step "
                f'on some ranks. {INSTEAD} For overflows, set "on_nonfinite": "skip".'
            )
        self.report = StepReport(None, True, self.inner.iteration, False)
        return False

    def zero_grad(self, set_to_none: bool = True) -> None:
        # torch's own misses frozen parameters, and spends longer on its profiler than on the work.
        for parameter in self._adapter.to_clear(self.__run__):
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().zero_()

    def gradient_norms(self) -> dict[str, float]:
        """Each gradient's norm in the last step, by name. See `updaters.Optimizer.gradient_norms`."""
        return self.inner.gradient_norms()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as in torch. A parameter of the model that has had no gradient yet moves to it."""
        if hasattr(self, "_adapter"):
            self._adapter.add_param_group(self.__run__, param_group, self.defaults)

    def eval(self, *, average: bool = False) -> None:
        """Put a schedule-free rule's evaluation weights, or the moving `average`, into the model."""
        self._adapter.set_eval(self.__run__, True, average)

    def train(self) -> None:
        """Put the training weights back, after `eval`."""
        self._adapter.set_eval(self.__run__, False)

    def scheduler(self, interval: Interval = None) -> torch.optim.lr_scheduler.LRScheduler:
        """A scheduler for trainers that want one. It sets nothing, and reports the config's rates.

        Its `step(metric)` observes. `interval` says when you call that: after each "epoch", which it
        then ends, or each "step". With "manual", the loop ends epochs and observes by itself.
        """
        return Reporter(self, interval)

    def save(
        self,
        path: Destination,
        extra: Any = None,
        *,
        frozen: bool = True,
        storage_options: Options = None,
    ) -> None:
        """Write a checkpoint of the run, with all that the model's `state_dict` has.

        Without `frozen`, weights that do not train are left out, and only their checksums kept.
        """
        save_run(self.__run__, place_of(path, storage_options), extra, frozen)

    def restore(
        self, path: Origin, config: Winner = None, *, storage_options: Options = None
    ) -> None:
        """Restore the run and the model, as `updaters.Optimizer.restore` does."""
        self.inner.restore(path, config, storage_options=storage_options)

    register_state_dict_pre_hook = _hook_registrar("before saving")
    register_state_dict_post_hook = _hook_registrar("after saving")
    register_load_state_dict_pre_hook = _hook_registrar("before loading")
    register_load_state_dict_post_hook = _hook_registrar("after loading")

    def state_dict(self, *, share: bool = False) -> dict[str, Any]:
        """The run without the model, in torch's form.

        With `sharded`, pass `share=True` to get this rank's share, since no rank has the whole.
        """
        if share_of(self.__run__) and not share:
            raise CheckpointError(
                "with sharded=True, each rank holds only a share of the state, which cannot resume "
                "the run by itself. Call optimizer.save on every rank. Or call "
                "state_dict(share=True), and keep one for each rank."
            )
        for before in self._hooks["before saving"].values():
            before(self)
        taken = self.__run__.reading(lambda: state_dict_of(self._adapter, self.__run__), "save")
        for after in self._hooks["after saving"].values():
            taken = after(self, taken) or taken
        return taken

    def load_state_dict(self, state_dict: Mapping[str, Any], config: Winner = None) -> None:
        """Load a state dict of ours by name, or one of torch's by position. `config` is as in `restore`."""
        given = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
        for before in self._hooks["before loading"].values():
            given = before(self, given) or given
        run = self.__run__
        run.reading(lambda: load(self._adapter, run, given, config or run.default_winner))
        for after in self._hooks["after loading"].values():
            after(self)

    def rebuild(
        self,
        params: ModelLike | None = None,
        *,
        model: ModelLike | None = None,
        rename: Mapping[str, str | Sequence[str]] | None = None,
        rows: Mapping[str, Any] | None = None,
        transpose: Mapping[str, Sequence[int]] | None = None,
        roles: Mapping[str, Any] | None = None,
        config: ConfigLike | None = None,
        scheduler: Any = None,
        drop: Drop = (),
    ) -> tuple["Optimizer", RebuildReport]:
        """An optimizer for a changed model, with this one's state. See `updaters.Optimizer.rebuild`.

        `scheduler` goes on to drive the new one.
        """
        old, changed = self.__run__, model_of(params, model)
        wanted = self.inner.config if config is None else TrainingConfig.parse(config)
        moving = schedulers_to_move([self], scheduler, drops := Drops(drop))
        check_drops(old, wanted, drops)
        rename = self._renamed_in(changed, rename or {})
        group = old.team.group if isinstance(old.team, Ranks) else None
        with self._adapter.as_it_was(old):
            sources = Renaming(rename, old.layout).sources(
                changed.parameters, changed.aliases, buffers_of(old)
            )
            before = {name: old.layout[source] for name, source in sources.items()}
            # The module gives the roles anew, but for those that the user or an earlier release fixed.
            fixed = {
                name: x
                for name, x in before.items()
                if (x.structure.is_stated or (x.structure.role is None and not wanted.reads_roles))
                and x.shape[1:] == changed.parameters[name].shape[1:]
            }
            trained = [name for name, x in before.items() if not x.idle]
            is_sharded, roles = isinstance(old.team, Zero), {**fixed, **(roles or {})}
            run, tensors = started(changed, wanted, is_sharded, group, roles, trained, old.layout)
            how = Correspondence(rename, rows, transpose)
            values = {
                name: run.params[name] for name in run.layout if run.memory.held_part(name).is_whole
            }
            matching = matched(
                old, run.layout, run.layout.aliases, how, values if run.team.size == 1 else {}
            )
            report = carried(old, run.layout, matching, lambda: run)[1]
        new: Optimizer = Optimizer.__new__(Optimizer)
        new._bind(changed, run, tensors, old.default_winner, self._gradients)
        renamed = {source: name for name, source in matching.sources.items()}
        new._inherit(self._adapter, self.inner.config, renamed)
        names = self._adapter.tensors.names
        same = {x: changed.parameters.get(renamed.get(name, name), x) for x, name in names.items()}
        move_schedulers(moving, new, same, configured_rates(self))
        return new, report

    def _renamed_in(self, changed: Model, rename: Mapping[str, Any]) -> Mapping[str, Any]:
        """`rename`, plus each tensor that now has another name, as after PEFT wraps its layer."""
        if not isinstance(rename, Mapping):
            return rename  # the rebuild says what is wrong
        stated = {*rename, *(x for targets in rename.values() for x in as_list(targets))}
        return {
            name: now
            for name, view in self._adapter.tensors.by_name.items()
            if (now := changed.names.get(view.tensor, name)) != name
            and changed.parameters.get(name) is not view.tensor
            and stated.isdisjoint({name, now, layer_of(name), layer_of(now)})
        } | dict(rename)

    def _inherit(self, old: Adapter, config: TrainingConfig, rename: Mapping[str, str]) -> None:
        """Take over the param groups and the notes of the optimizer that this was rebuilt from."""
        adapter = self._adapter

        def renamed(name: str) -> str:
            return rename.get(name, name)

        adapter.foreign.update(map(renamed, old.foreign))
        notes = old.state.all_notes(old.tensors)
        adapter.state.set_notes(adapter.tensors, {renamed(x): own for x, own in notes.items()})
        same_config = self.inner.config == config
        keys = [
            old.groups.own_values(x) if x["params"] else x for x in old.groups.dicts if same_config
        ]
        adapter.resume_groups(self.__run__, [[*map(renamed, x)] for x in old.members()], keys)
        adapter.show(self.__run__)

    def __copy__(self) -> "Optimizer":
        new = type(self).__new__(type(self))
        vars(new).update(vars(self))
        return new

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle. As in torch, it has the parameters, but not the module or the hooks."""
        if isinstance(self.__run__.team, Zero):
            raise TypeError("a sharded optimizer cannot be copied or pickled. Use save.")
        state = self.__run__.reading(lambda: state_dict_of(self._adapter, self.__run__), "copy")
        layout = self.__run__.layout
        stored = stored_as(layout.config) or Stored(names=(*layout,))
        stored = stored._replace(
            structures={x.name: (x.shape, x.structure) for x in layout.values()}
        )
        return {
            "model": self._adapter.model.detached(self.param_groups),
            "config": as_stored(self.inner.config, stored),
            "state_dict": state,
            "on_config_change": self.__run__.default_winner,
            "foreign": self._adapter.foreign,
            "gradients": self._gradients,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "state_dict" not in state:  # torch's way to replace the state and the groups
            for name, value in state.items():
                setattr(self, name, value)
            return
        model, config = state["model"], upgrade.pickled_config(state["config"])
        self._bind(
            model,
            *started(model, config, False, None),
            state["on_config_change"],
            state.get("gradients", "keep"),
        )
        self._adapter.foreign.update(state["foreign"])
        self._adapter.show(self.__run__)
        self.load_state_dict(state["state_dict"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimizer":
        new = memo[id(self)] = type(self).__new__(type(self))
        state = copy.deepcopy(self.__getstate__(), memo)
        if (module := memo.get(id(self._adapter.model.module))) is not None:  # it was copied first
            state["model"].rejoin(module, self._adapter.model)
        new.__setstate__(state)
        return new


def model_of(params: Any, model: Any) -> Model:
    return Model(model) if params is None else Model(params, model)
