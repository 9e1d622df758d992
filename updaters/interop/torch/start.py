"""Starts a run on a torch model's tensors, with the ranks that share them."""

from collections.abc import Collection, Mapping
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from updaters.backends.torch import TORCH_CPU
from updaters.checkpoint import replicas
from updaters.checkpoint.lineage import Lineage
from updaters.distributed.ddp import Ddp, FirstForward
from updaters.distributed.fsdp import Fsdp
from updaters.distributed.zero import Zero
from updaters.errors import LayoutError
from updaters.interop.torch.names import Model
from updaters.interop.torch.tensors import Tensors
from updaters.state.layout import ConfigLike, Layout
from updaters.state.memory import Memory
from updaters.state.patterns import check_patterns
from updaters.training.run import Run
from updaters.training.team import Team

_replicated: WeakSet[Any] = WeakSet()  # the DDP wrappers that have had an optimizer


def started(
    model: Model,
    config: ConfigLike,
    sharded: bool,
    group: Any,
    roles: Mapping[str, Any] | None = None,
    with_state: Collection[str] = (),
    before: Layout | None = None,
) -> tuple[Run, Tensors]:
    """A new run on the model, and the views of its tensors. `before` is the layout being rebuilt, if any."""

    def survey() -> tuple[Tensors, Layout]:
        tensors = Tensors(model)
        if sharded and (why := tensors.why_not_one_array()):
            raise LayoutError(
                f"sharded=True needs the parameters in one array, of one dtype, {why}. "
                "Use DistributedDataParallel or fully_shard instead."
            )
        return tensors, tensors.layout(config, with_state, roles=roles)

    team: Team = Zero(group) if sharded else Ddp(model.process_group, wrapper=model.wrapper)
    tensors, layout = team.together(survey)
    check_patterns(layout, before)
    # Every rank makes a wrapped model's first optimizer, whatever others one of them has made.
    wrapper = model.wrapper and model.wrapper()
    is_first = wrapper is not None and wrapper not in _replicated
    name = replicas.model_name((is_first, [(name, x.shape) for name, x in layout.items()]))
    if is_first and not sharded:
        _replicated.add(wrapper)
        FirstForward(wrapper, name)
        team = Ddp(model.process_group, name, model.wrapper)
    team = fsdp_of(tensors, layout, group) or team
    team.check_agreement(layout)
    run = Run(Memory(layout, team.pieces(layout), tensors.flats), team, TORCH_CPU, Lineage(name))
    if sharded:
        tensors = gathered(run, model, tensors)
        team.start_alike(run.params)
    return run, tensors


def fsdp_of(tensors: Tensors, layout: Layout, group: Any) -> Fsdp | None:
    """The ranks that hold shards of these tensors, if any are DTensors."""
    if (mesh := tensors.mesh()) is None:
        return None
    if group is None and mesh.ndim == 1:
        group = mesh.get_group()
    elif group is None and mesh.size() < dist.get_world_size():
        group = dist.new_group(mesh.mesh.flatten().tolist(), use_local_synchronization=True)
    return Fsdp(group, layout, {name: x.piece for name, x in tensors.by_name.items()})


def gathered(run: Run, model: Model, tensors: Tensors) -> Tensors:
    """Move the model's tensors into one array, and return the new views of them."""
    flat = tensors.gather(run.layout)
    tensors = Tensors(model)
    run.borrow(tensors.flats, flat)
    return tensors
