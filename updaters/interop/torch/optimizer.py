"""A config as a `torch.optim.Optimizer`."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import torch

from updaters.backends.torch import TORCH_CPU
from updaters.checkpoint.places import Options
from updaters.checkpoint.storage import PathLike
from updaters.config.base import differences
from updaters.errors import ConfigError, LayoutError, listed, warn
from updaters.interop.torch import state_dict as state_dicts
from updaters.interop.torch.groups import Groups, plain_values, warn_of_scheduler
from updaters.interop.torch.model import Model, ModelLike
from updaters.interop.torch.tensors import as_array, as_tensor
from updaters.state.catalog import ConfigLike
from updaters.training import optimizer as core
from updaters.training import restoring
from updaters.training.rebuilding import RebuildReport
from updaters.training.report import StepReport
from updaters.training.restoring import Winner
from updaters.training.run import Run, run_of


class Optimizer(torch.optim.Optimizer):
    """The model's parameters become views of `inner.params`, and gradients are read where they lie.

    With `sharded`, `inner` is a `ShardedOptimizer` on `group`, which averages the gradients
    itself: do not wrap the model in DistributedDataParallel as well.
    """

    inner: core.Optimizer
    report: StepReport | None = None
    """Of the last step."""

    def __init__(
        self, model: ModelLike, config: ConfigLike, *, sharded: bool = False, group: Any = None
    ) -> None:
        found = Model(model)
        if sharded:
            from updaters.distributed import ShardedOptimizer
            from updaters.distributed.ranks import Ranks

            arrays = Ranks(group).together(found.arrays)
            self._wrap(found, ShardedOptimizer(config, arrays, group=group), sharded)
        else:
            self._wrap(found, core.Optimizer(config, found.arrays()), sharded)

    def _wrap(self, model: Model, inner: core.Optimizer, sharded: bool) -> None:
        self._model, self.inner, self._sharded = model, inner, sharded
        self.__run__ = run_of(inner)
        self.__run__.device = TORCH_CPU
        self._groups = Groups(self.__run__, self._model.names)
        groups = self._groups.fresh()
        common = {
            key for key in groups[0] if key != "params" and all(key in group for group in groups)
        }
        super().__init__(groups, {key: x for key, x in groups[0].items() if key in common})
        self._model.move_onto(self.inner)
        self._show_state()
        self.__run__.companions["torch"] = _ModelState(
            model, self.__run__, self.param_groups, self._sync, self._resume
        )

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        batch_size: float | None = None,
        grad_scale: float | None = None,
    ) -> Any:
        """Update from each parameter's `.grad`, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.report = self.__run__.step(self._gradients, batch_size, grad_scale)
        if self.report.updated:
            torch.autograd.graph.increment_version(
                [p for p in self._model.names if p.grad is not None]
            )
            self._groups.show_rates(self.param_groups)
        return loss

    def _gradients(self) -> Any:
        self._model.check_in_place()
        self._groups.take_rates(self.param_groups)
        self._groups.take_tunables(self.param_groups)
        located = self._model.located_gradients()
        return self._model.named_gradients() if located is None else located

    def zero_grad(self, set_to_none: bool = True) -> None:
        # torch's own misses frozen parameters, and spends longer on its profiler than on the work.
        for parameter in self._model.names:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().zero_()

    def save(self, path: PathLike, extra: Any = None, *, storage_options: Options = None) -> None:
        """Write a checkpoint of the run, with the model's parameters and buffers."""
        self.inner.save(path, extra, storage_options=storage_options)

    def restore(
        self, path: PathLike, config: Winner = None, *, storage_options: Options = None
    ) -> None:
        """Restore the run and the model, as `updaters.Optimizer.restore` does."""
        self.inner.restore(path, config, storage_options=storage_options)

    def state_dict(self) -> dict[str, Any]:
        """The run without the model. When sharded, it holds this rank's share."""
        self._sync()
        numbers = iter(range(len(self._model.names)))
        groups = [
            {
                **plain_values(group),
                "lr": float(group["lr"]),
                "params": [next(numbers) for _ in group["params"]],
            }
            for group in self.param_groups
        ]
        return {"state": {}, "param_groups": groups, "updaters": state_dicts.packed(self.__run__)}

    def load_state_dict(self, state_dict: Mapping[str, Any], config: Winner = None) -> None:
        """State is matched by name. `config` settles a differing config, as in `restore`."""
        source = state_dicts.source_of(state_dict)
        restoring.restore(self.__run__, source, config, with_params=False)
        self._resume(
            source.run.config, [plain_values(group) for group in state_dict["param_groups"]]
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "torch" in self.__run__.companions:
            raise LayoutError(
                "the flat buffers cannot grow. Use optimizer.rebuild(model), which keeps the state."
            )
        super().add_param_group(param_group)

    def rebuild(
        self,
        model: ModelLike,
        *,
        rename: Mapping[str, str] | None = None,
        rows: Mapping[str, Any] | None = None,
        config: ConfigLike | None = None,
    ) -> tuple["Optimizer", RebuildReport]:
        """An optimizer for a changed model, with this one's state. See `updaters.Optimizer.rebuild`."""
        self._sync()
        changed = Model(model)
        inner, report = self.inner.rebuild(
            changed.arrays(), rename=rename, rows=rows, config=config
        )
        new: Optimizer = Optimizer.__new__(Optimizer)
        new._wrap(changed, inner, self._sharded)
        if inner.config == self.inner.config:
            new._groups.inherit(new.param_groups, self._groups, self.param_groups)
        warn_of_scheduler(self.param_groups)
        return new, report

    def __reduce__(self) -> NoReturn:
        raise TypeError("this optimizer cannot be copied or pickled. Use state_dict, or save.")

    def _sync(self) -> None:
        with suppress(ConfigError):  # the next step reports it; it must not prevent a save
            self._groups.take_rates(self.param_groups)
            self._groups.take_tunables(self.param_groups)

    def _show_state(self) -> None:
        for parameter, name in self._model.names.items():
            self.state[parameter] = {
                slot: as_tensor(x) for slot, x in self.inner.state[name].items()
            }

    def _resume(self, saved_config: object, saved_groups: list[dict[str, Any]]) -> None:
        if self._groups.catalog is not self.__run__.catalog:
            self._groups = Groups(self.__run__, self._model.names)
            self.param_groups[:] = self._groups.fresh()
        self._groups.show_tunables(self.param_groups)
        if saved_config == self.inner.config.to_dict():
            for group, saved in zip(self.param_groups, saved_groups, strict=False):
                group.update(plain_values(saved))
        self._groups.show_rates(self.param_groups)
        self._show_state()


class _ModelState:
    """What a checkpoint holds beside the run: the model's buffers, and the param_groups."""

    def __init__(
        self,
        model: Model,
        run: Run,
        groups: list[dict[str, Any]],
        sync: Callable[[], None],
        resume: Any,
    ) -> None:
        self.model, self._run, self._groups = model, run, groups
        self._sync, self._resume = sync, resume

    def sync(self) -> None:
        self._sync()

    def capture(self) -> dict[str, Any]:
        self.model.check_in_place()
        if added := [name for name in self.model.current() if name not in self.model.parameters]:
            warn(
                f"{listed(added)} joined the model later, and are not saved. Use optimizer.rebuild(model)."
            )
        return {
            "buffers": {
                name: as_array(x, f"buffer {name!r}") for name, x in self.model.buffers().items()
            },
            "config": self._run.catalog.config.to_json(),
            "groups": [plain_values(group) for group in self._groups],
        }

    def check(self, saved: Any) -> list[str]:
        self.model.check_in_place()

        def described(arrays: Mapping[str, Any]) -> dict[str, str]:
            return {name: f"{x.dtype} of shape {x.shape}" for name, x in arrays.items()}

        here = described({name: as_array(x, name) for name, x in self.model.buffers().items()})
        there = described(saved["buffers"] if saved else {})
        return [
            f"the buffer {name!r} is {now or 'absent'} in the model, and {then or 'absent'} in the checkpoint"
            for name, now, then in differences(here, there)
        ]

    def restore(self, saved: Any) -> None:
        with torch.no_grad():
            for name, buffer in self.model.buffers().items():
                buffer.copy_(as_tensor(saved["buffers"][name]))
        self._resume(*((json.loads(saved["config"]), saved["groups"]) if saved else (None, [])))

    def weights_changed(self) -> None:
        torch.autograd.graph.increment_version(list(self.model.names))
