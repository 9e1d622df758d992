"""Starts a run on a loan, and keeps it on the tensors when they move, change or are joined."""

from collections.abc import Collection
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from updaters.backends.torch import TORCH_CPU
from updaters.checkpoint import replicas
from updaters.distributed.ddp import Ddp, FirstForward
from updaters.distributed.fsdp import Fsdp
from updaters.distributed.ranks import Ranks
from updaters.distributed.zero import Zero
from updaters.errors import LayoutError
from updaters.interop.torch.loan import Loan
from updaters.interop.torch.names import Model
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog, ConfigLike
from updaters.training import rearranging
from updaters.training.run import Run
from updaters.training.team import Team

_replicated: WeakSet[Any] = WeakSet()  # the DDP wrappers that have had an optimizer


def started(
    model: Model,
    config: ConfigLike,
    sharded: bool,
    group: Any,
    awake: Collection[str] = (),
    before: Catalog | None = None,
) -> tuple[Run, Loan]:
    """`before` is the layout that is being rebuilt, if any."""

    def survey() -> tuple[Loan, Catalog]:
        loan = Loan(model)
        if sharded and (why := loan.why_not_one_array()):
            raise LayoutError(
                f"sharded=True needs the parameters in one array, of one dtype, {why}. "
                "Use DistributedDataParallel or fully_shard instead."
            )
        return loan, loan.catalog(config, awake)

    team: Team = Zero(group) if sharded else Ddp(model.process_group)
    loan, catalog = team.together(survey)
    catalog.check_patterns(before)
    # Every rank makes a wrapped model's first optimizer, whatever others one of them has made.
    wrapper = model.wrapper and model.wrapper()
    is_first = wrapper is not None and wrapper not in _replicated
    name = replicas.model_name((is_first, [(name, x.shape) for name, x in catalog.items()]))
    if is_first and not sharded:
        _replicated.add(wrapper)
        FirstForward(wrapper, name)
        team = Ddp(model.process_group, name)
    team = _scattering(loan, catalog, group) or team
    team.check_agreement(catalog, loan.dtypes)
    run = Run(Buffers(catalog, loan.dtypes, None, team.pieces(catalog), loan.flats), team)
    run.device = TORCH_CPU
    run.lineage.model = name
    if sharded:
        loan = gathered(run, model, loan)
        team.start_alike(run.params)
    run.buffers.initialize()
    return run, loan


def _scattering(loan: Loan, catalog: Catalog, group: Any) -> Fsdp | None:
    if (mesh := loan.mesh()) is None:
        return None
    if group is None and mesh.ndim == 1:
        group = mesh.get_group()
    elif group is None and mesh.size() < dist.get_world_size():
        group = dist.new_group(mesh.mesh.flatten().tolist(), use_local_synchronization=True)
    return Fsdp(group, catalog, {name: x.piece for name, x in loan.lent.items()})


def gathered(run: Run, model: Model, loan: Loan) -> Loan:
    """The loan after its tensors have been moved into one array."""
    flat = loan.gather(run.catalog)
    loan = Loan(model)
    run.buffers.borrow(loan.flats, flat)
    run.set_buffers(run.buffers)
    return loan


def reshaped(old: Loan, new: Loan) -> list[str]:
    """The parameters whose state no longer fits them."""
    return [
        name
        for name, x in new.lent.items()
        if name in old.lent
        and (x.geometry.shape, x.piece) != (old.lent[name].geometry.shape, old.lent[name].piece)
    ]


def follow(run: Run, model: Model, old: Loan, new: Loan, awake: Collection[str]) -> Loan:
    """Put the run onto another loan, with all the state that still fits."""
    before = run.catalog
    catalog = new.catalog(
        before.config, {*awake, *(x for x in before if not before[x].idle)}, before.aliases
    )
    same_model = _outline(before) == _outline(catalog) and not reshaped(old, new)
    if isinstance(run.team, Zero) and not (same_model and new.dtypes == old.dtypes):
        raise LayoutError(
            "the model's parameters have changed, and with them each rank's share. "
            "Use optimizer.rebuild(model), which keeps the state."
        )
    if not same_model:
        group = run.team.group if isinstance(run.team, Ranks) else None
        run.team = _scattering(new, catalog, group) or Ddp(model.process_group)
    if same_model and (catalog.dormant, new.dtypes, new.homes) == (
        before.dormant,
        old.dtypes,
        old.homes,
    ):
        if new is not old:
            run.buffers.borrow(new.flats)
            run.set_buffers(run.buffers)
    else:
        rearranging.rearrange(run, catalog, new.dtypes, new.flats)
    if isinstance(run.team, Zero) and run.buffers.gathered is None:
        return gathered(run, model, new)
    return new


def _outline(catalog: Catalog) -> object:
    return [(name, entry.geometry) for name, entry in catalog.items()], catalog.tied
