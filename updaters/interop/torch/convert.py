"""Moves hyperparameters, groups and state between torch's optimizers and ours."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from updaters.config.matrix import axes_for, takes_batches
from updaters.config.schedule import Schedule, evaluate
from updaters.config.settings import Settings
from updaters.config.structure import FIRST_AXIS, Structure
from updaters.distributed.zero import Zero
from updaters.drops import Drop, Drops
from updaters.errors import ConfigError, LayoutError, listed
from updaters.interop.named import config_for, left_behind
from updaters.interop.torch import twins
from updaters.interop.torch.adapter import adapter_of
from updaters.interop.torch.backward import let_go
from updaters.interop.torch.flat_tensor import FlatTensor
from updaters.interop.torch.move_schedulers import move_schedulers, schedulers_to_move
from updaters.interop.torch.names import Model, ModelLike
from updaters.interop.torch.optimizer import Optimizer
from updaters.interop.torch.roles import structures
from updaters.interop.torch.schedulers import Reporter
from updaters.interop.torch.state_tensors import PER_WEIGHT_KEYS, tensors_of
from updaters.rules.sgd import Momentum, Sgd
from updaters.state.parameter import Parameter
from updaters.step.plan import cells_of, with_scheduled
from updaters.training.run import Run, run_of


def from_torch(
    model: ModelLike,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    scheduler: Any = None,
    drop: Drop = (),
) -> Optimizer:
    """Continue the run of one torch optimizer, or of several that share the model between them.

    Parameters that none of them holds are frozen. `scheduler` goes on to drive the new optimizer.
    """
    found = Model(model)
    sources = [optimizer] if isinstance(optimizer, torch.optim.Optimizer) else optimizer
    groups = [(source, group) for source in sources for group in source.param_groups]
    settings: dict[str, Settings] = {}
    states: dict[str, Mapping[str, Any]] = {}
    for number, (source, group) in enumerate(groups):
        own = twins.read(type(source), group, number)
        for parameter in group["params"]:
            name = found.names.get(parameter)
            if name is None or name in settings:
                raise LayoutError(
                    f"param group {number} holds a tensor of shape {tuple(parameter.shape)} that is "
                    "not in the model, or is in another group too. Pass the model that it trains."
                )
            settings[name], states[name] = own, source.state.get(parameter, {})
    moving = schedulers_to_move(sources, scheduler, drops := Drops(drop))
    if moving and len(sources) > 1:
        raise ConfigError(
            "a scheduler of one of several optimizers would drive them all. Write its schedule into "
            "the config, with rebuild(config=)."
        )
    for name in _sparse_names(found) & settings.keys():
        if isinstance(settings[name].updater, Momentum):
            drops.add(
                "sparse_momentum", f"torch's moving of the rows of {name!r} without a gradient"
            )
    drops.check("from_torch")
    settings |= {
        name: Settings(Sgd(), frozen=True) for name in found.names.values() if name not in settings
    }

    # torch's Muon takes the first axis for the outputs, whatever the layer.
    shapes = {
        name: tuple(found.parameters[name].shape)
        for name, x in settings.items()
        if takes_batches(x.updater)
    }
    known = structures(found, shapes) if shapes else {}
    as_torch = {
        x: known.get(x, Structure("matrix"))._replace(axes=FIRST_AXIS, is_stated=True)
        for x in shapes
    }
    params = found.parameters if found.module is None else model
    result = Optimizer(params, config_for(settings), roles=as_torch)
    adapter, run = adapter_of(result)
    adapter.foreign.update(name for name, own in settings.items() if own.frozen)
    for name, state in states.items():
        if any(value is not None for value in state.values()):
            # SGD and Muon keep no count.
            result.state[found.parameters[name]] = {"step": 1, **state}
    run.pull("edits")
    run.take_over(int(run.progress.counts.max()))
    if any(type(source) is torch.optim.SparseAdam for source in sources):
        run.attachments["from SparseAdam"] = True
    for group in result.param_groups:
        if own_groups := settings[found.names[group["params"][0]]].groups:
            group.update(adapter.groups.own_values(group, groups[own_groups[0]][1]))
    adapter.groups.show(run.progress)
    adapter.show(run)
    move_schedulers(moving, result, {})
    return result


def _sparse_names(model: Model) -> set[str]:
    modules: Any = model.module.modules() if model.module is not None else ()
    return {
        model.names[module.weight] for module in modules if getattr(module, "sparse", False) is True
    }


def to_torch(
    optimizer: Optimizer,
    only: type[torch.optim.Optimizer] | None = None,
    *,
    scheduler: Any = None,
    drop: Drop = (),
) -> torch.optim.Optimizer:
    """A torch optimizer that continues the run, with a copy of its state.

    If the rules need several of torch's classes, ask for each in turn with `only`. What torch has no
    place for is an error, unless `drop` names it. A torch `scheduler` goes on to drive the result.
    """
    inner = optimizer.inner
    adapter, run = adapter_of(optimizer)
    if isinstance(run.team, Zero):
        run.check_whole()
    run.pull()
    names, sparse = adapter.tensors.names, _sparse_names(adapter.model)
    drops = Drops(drop)
    moving = schedulers_to_move([optimizer], scheduler, drops)
    if any(isinstance(x, Reporter) for x, _ in moving):
        raise ConfigError("optimizer.scheduler() cannot drive torch's optimizer. Leave it out.")
    for part, what in left_behind(inner.config).items():
        drops.add(part, what)
    wanted = []
    for group in optimizer.param_groups:
        members = [run.layout[names[parameter]] for parameter in group["params"]]
        if not members or members[0].frozen:
            continue
        is_sparse = "from SparseAdam" in run.attachments or all(p.name in sparse for p in members)
        if only in (None, twins.twin_of(members[0].updater)) or only is torch.optim.SparseAdam:
            settings = _present(optimizer, members[0], drops)
            _check_reads_as_torch(members)
            kind, values = twins.write(settings, is_sparse, members[0].name, drops)
            if only not in (None, kind):
                continue
            notes = adapter.groups.own_values(group)
            wanted.append((kind, {**notes, **values, "params": list(group["params"])}))
    kinds = {kind for kind, _ in wanted}
    if len(kinds) != 1:
        raise ConfigError(
            f"expected rules that make one torch optimizer, "
            f"got {listed(k.__name__ for k in kinds) or 'none'}. "
            "Call to_torch once for each class, with only=."
        )
    if any("master" in x.arrays for x in run.layout.values()):
        drops.add("master_weights", "the float32 copy of 16-bit weights")
    drops.check("to_torch")
    groups = [group for _, group in wanted]
    result = twins.construct(kinds.pop(), groups)
    for kind, group in wanted:
        for parameter in group["params"]:
            if state := _torch_state(run, adapter.tensors.by_name[names[parameter]], kind):
                result.state[parameter] = state
    move_schedulers(moving, result, {})
    let_go(x for group in groups for x in group["params"])
    return result


def _check_reads_as_torch(members: list[Parameter]) -> None:
    """Raise if torch's Muon would step one of these differently, as it takes axis 0 for the outputs."""
    for parameter in (x for x in members if axes_for(x.updater) != FIRST_AXIS):
        is_symmetric = getattr(parameter.updater, "adjust_learning_rate", None) != "original"
        if len(parameter.shape) != 2 or not (is_symmetric or len(set(parameter.shape)) == 1):
            raise ConfigError(
                f"{parameter.name!r} has its outputs on the axes {parameter.axes.outputs}, and torch's Muon "
                'would take the first. Rebuild with a group whose "axes" are {"outputs": [0]}.'
            )


def _present(optimizer: Optimizer, parameter: Parameter, drops: Drops) -> Settings:
    """A parameter's settings, with each schedule at its present value."""
    inner, hyperparameters = optimizer.inner, run_of(optimizer).progress.hyperparameters
    settings = hyperparameters.settings_of(parameter.name)

    def value_of(schedule: Schedule) -> float:
        drops.add("schedule", f"{schedule.type} beyond its present value")
        return evaluate(schedule, inner.iteration, inner.epoch)

    if isinstance(source := hyperparameters.source_of(parameter.name), Schedule):
        value_of(source)
    if settings.clip is not None:
        drops.add("clip", settings.clip.type)
    for constraint in settings.constraints:
        drops.add("constraints", constraint.type)
    return with_scheduled(
        settings := replace(settings, ema=None),
        [inner.learning_rate(parameter.name), *(value_of(x.schedule) for x in cells_of(settings))],
    )


def _torch_state(run: Run, view: FlatTensor, kind: type) -> dict[str, Any]:
    counts = run.progress.history(view.name).counts
    if len(counts) > 1:
        raise LayoutError(
            f"{view.name!r} has rows with their own step counts, which torch cannot hold."
        )
    if run.layout[view.name].idle or not (counts[0] or kind is torch.optim.Adagrad):
        return {}  # the others start their own
    scalar_dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    numbers = ("step", *run.layout[view.name].updater.scalars())
    state: dict[str, Any] = {
        key: tensor.to(scalar_dtype if key in numbers else view.tensor.dtype, copy=True)
        for key, tensor in tensors_of(run, view, decode=True).items()
        if key not in PER_WEIGHT_KEYS.values()
    }
    if kind is torch.optim.SparseAdam:
        state["step"] = counts[0]
    elif kind in (torch.optim.SGD, torch.optim.Muon):
        del state["step"]
    return state
