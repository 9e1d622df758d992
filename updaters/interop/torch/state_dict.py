"""A run in the form of torch's own state dicts, which `torch.load(weights_only=True)` accepts."""

from itertools import count
from typing import Any

import numpy as np
import torch

from updaters.arrays import Array
from updaters.distributed.zero import Zero
from updaters.interop.torch import record
from updaters.interop.torch.binding import Binding
from updaters.interop.torch.holding import COPIED_BELOW
from updaters.interop.torch.states import tensors_of
from updaters.interop.torch.twins import RECORD
from updaters.training.evaluate import trains_elsewhere
from updaters.training.run import Run

TRAINING_WEIGHTS = "training_weights"


def taken(binding: Binding) -> dict[str, Any]:
    binding.sync(adopt=True)
    run, owner, loan = binding.run, binding.owner, binding.loan
    if not binding.in_eval:
        run.check_training("take the state_dict")
    is_small = sum(flat.nbytes for flat in run.buffers.flat.values()) < COPIED_BELOW

    def prepare(array: Array) -> Array:
        return array.copy() if is_small or not array.ndim else array

    tensors = [tensor for values in owner.param_groups for tensor in values["params"]]
    state: dict[Any, Any] = {key: x for key, x in binding.state.items() if not torch.is_tensor(key)}
    for number, tensor in enumerate(tensors):
        name, own = loan.names[tensor], {}
        if not run.catalog[name].idle:
            own = tensors_of(run, loan.lent[name], prepare)
            own["step"] = own["step"].float()
            if trains_elsewhere(run.catalog[name]):  # in eval mode, the model has other weights
                weights = (run.training_weights or {}).get(name, loan.lent[name].flat)
                own[TRAINING_WEIGHTS] = loan.lent[name].shaped(prepare(weights))
            binding.held.watch(() if is_small else own.values())
        if own := own | binding.states.notes(binding.state, tensor):
            state[number] = own
    numbers = count()
    groups = [
        {key: _copied(x) for key, x in values.items() if key != "params"}
        | {"params": [next(numbers) for _ in values["params"]]}
        for values in owner.param_groups
    ]
    groups[0][RECORD] = record_of(binding)
    return {"state": state, "param_groups": groups}


def record_of(binding: Binding) -> str:
    groups, shown = binding.owner.param_groups, {id(x.values): x.shown for x in binding.groups.live}
    return record.packed(
        binding.run,
        names=[binding.loan.names[tensor] for values in groups for tensor in values["params"]],
        shown=[shown.get(id(values), {}) for values in groups],
        share=share_of(binding.run),
        in_eval=binding.in_eval,
    )


def share_of(run: Run) -> list[int]:
    is_share = isinstance(run.team, Zero) and run.team.size > 1
    return [run.team.rank, run.team.size] if is_share else []


def _copied(value: Any) -> Any:
    if isinstance(value, np.generic):  # a scheduler's, which weights_only would refuse
        return value.item()
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value.detach().clone() if torch.is_tensor(value) else value
