"""A run in the form of torch's own state dicts, which `torch.load(weights_only=True)` accepts."""

import weakref
from itertools import count
from typing import Any

import numpy as np
import torch

from updaters.arrays import Array
from updaters.config.schedule import Schedule
from updaters.distributed.zero import Zero
from updaters.interop.torch import record
from updaters.interop.torch.adapter import Adapter
from updaters.interop.torch.arrays import local_of
from updaters.interop.torch.state_tensors import tensors_of
from updaters.interop.torch.twins import NO_STATE_YET, RECORD, twin_of
from updaters.training.evaluate import trains_elsewhere
from updaters.training.run import Run

TRAINING_WEIGHTS = "training_weights"
# In bytes. Larger state is shared until the next step, so that saving copies nothing.
COPIED_BELOW = 64 * 2**20


def state_dict_of(adapter: Adapter, run: Run) -> dict[str, Any]:
    """The run's state dict, which later steps do not change. A new optimizer's has no state, as in torch."""
    run.pull()
    views, dicts, memory = adapter.tensors, adapter.groups.dicts, run.memory
    if not adapter.in_eval:
        run.check_training("take the state_dict")
    size = sum(x.nbytes for kind, each in memory.blocks.items() if kind != "params" for x in each)
    is_small = size < COPIED_BELOW
    is_plain = adapter.model.as_torch is not None and _has_only_torchs(run)

    def prepare(array: Array) -> Array:
        return array.copy() if is_small or not array.ndim else array

    tensors = [tensor for values in dicts for tensor in values["params"]]
    state: dict[Any, Any] = {
        key: x for key, x in adapter.state.values.items() if not torch.is_tensor(key)
    }
    for number, tensor in enumerate(tensors):
        view, own = views.by_name[views.names[tensor]], {}
        if memory.is_allocated and not (parameter := run.layout[view.name]).idle:
            own = tensors_of(run, view, prepare)
            own["step"] = own["step"].float()
            if is_plain and twin_of(parameter.updater) in (torch.optim.SGD, torch.optim.Muon):
                del own["step"]  # torch's keep none
            # In eval mode, the model has other weights than those that train.
            if trains_elsewhere(parameter) or (adapter.in_eval and "average" in parameter.arrays):
                weights = (run.training_weights or {}).get(view.name, view.flat)
                own[TRAINING_WEIGHTS] = view.shaped(prepare(weights))
            if not is_small:
                adapter.shared.extend(weakref.ref(local_of(x)) for x in own.values())
        if own := own | adapter.state.notes(tensor):
            state[number] = own
    numbers, shown = count(), {id(x.values): x.shown for x in adapter.groups.live}
    groups = [
        {key: _copied(x) for key, x in values.items() if key != "params"}
        | {"params": [next(numbers) for _ in values["params"]]}
        for values in dicts
    ]
    if is_plain:
        return {"state": state, "param_groups": groups}
    text = record.packed(
        run,
        names=[views.names[tensor] for tensor in tensors],
        shown=[shown.get(id(values), {}) for values in dicts],
        share=share_of(run),
        in_eval=adapter.in_eval,
    )
    for values in groups:  # a flattened dict may be read from any one group on
        values[RECORD] = text
    if not memory.is_allocated:
        groups[0][NO_STATE_YET] = True
    return {"state": state, "param_groups": groups}


def _has_only_torchs(run: Run) -> bool:
    """Whether torch's keys describe the whole run. `optimizer.inner` can set things that they cannot."""
    rates = run.progress.hyperparameters.rates.entries.values()
    return not (
        run.progress.epoch
        or type(run.extra) is not dict
        or run.extra
        or any(isinstance(x, Schedule) for x in rates)
    )


def share_of(run: Run) -> list[int]:
    """The rank and the number of ranks if this process holds only a share of the state, or else []."""
    is_share = isinstance(run.team, Zero) and run.team.size > 1
    return [run.team.rank, run.team.size] if is_share else []


def _copied(value: Any) -> Any:
    if isinstance(value, np.generic):  # a scheduler's, which weights_only would refuse
        return value.item()
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value.detach().clone() if torch.is_tensor(value) else value
