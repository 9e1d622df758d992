"""Starts a run from a safetensors file of weights, and exports weights to one."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field

from updaters.arrays import Array, float_dtype, is_float
from updaters.checkpoint.places import locate, replacing
from updaters.checkpoint.records import ByName, Record, validated
from updaters.checkpoint.storage import PathLike, failing_as
from updaters.errors import CheckpointError, require
from updaters.state.layout import ConfigLike
from updaters.training.attachment import BUFFERS, all_attachments
from updaters.training.evaluate import evaluation_weights, has_average, trains_elsewhere
from updaters.training.optimizer import Optimizer
from updaters.training.run import HasRun, run_of
from updaters.training.save import check_export

__all__ = ["load", "save"]

_safetensors, _numpy = (
    require("safetensors", "safetensors"),
    require("safetensors.numpy", "safetensors"),
)

# As torch, Keras and flax name them.
_STATISTIC = re.compile(
    r"(^|[./])((running_(mean|var)|moving_(mean|variance))(:0)?$|batch_stats[./])"
)


class _Carried(Record):
    """An attachment may have come through a file, so it is not trusted."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="ignore")

    buffers: ByName[np.ndarray] = Field(default_factory=dict)
    metadata: ByName[str] | None = None


def _carried(attachments: Mapping[str, Any], adapter: str) -> _Carried:
    return validated(_Carried, attachments.get(adapter, {}), f"the run's {adapter} attachment")


def load(path: PathLike, config: ConfigLike) -> Optimizer:
    """A new run at the file's weights. Batch norm's statistics, integers and metadata are kept for `save`."""
    float_dtype("bfloat16")  # teaches numpy the name, which safetensors asks it for
    place = locate(path)
    try:
        with (
            place.as_local_file() as local,
            failing_as(f"read {place}"),
            _safetensors.safe_open(local, "np") as file,
        ):
            tensors: dict[str, Array] = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
    except (_safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot read {place} as safetensors: {error}.") from None
    others = {
        name: x for name, x in tensors.items() if not is_float(x.dtype) or _STATISTIC.search(name)
    }
    optimizer = Optimizer(config, {name: x for name, x in tensors.items() if name not in others})
    run_of(optimizer).attachments["safetensors"] = {"buffers": others, "metadata": metadata}
    return optimizer


def save(optimizer: HasRun, path: PathLike, *, average: bool = False) -> None:
    """Export the weights that the rules evaluate at, and a torch model's buffers.

    With `average`, the moving average takes the weights' place.
    """
    run = run_of(optimizer)
    if average and not has_average(run):
        raise CheckpointError('this run keeps no average of its weights. Add "ema" to its config.')
    run.pull()
    if any(run.memory.held[name].size < x.geometry.size for name, x in run.layout.items()):
        run.check_whole()
    differ = average or any(map(trains_elsewhere, run.layout.values()))
    tensors = dict(evaluation_weights(run, by_rule=not average) if differ else run.params)
    tensors = {name: x for name, x in tensors.items() if run.layout[name].name not in run.absent}
    attachments = all_attachments(run, frozen=not run.absent)
    for adapter in ("safetensors", "torch", BUFFERS):
        tensors |= _carried(attachments, adapter).buffers
    # The format has no strides, and its writer does not look at them.
    tensors = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    metadata = _carried(attachments, "safetensors").metadata

    def write() -> None:
        check_export(locate(path), run)
        with replacing(path) as file:
            file.write(_numpy.save(tensors, metadata))

    run.team.first(write)
