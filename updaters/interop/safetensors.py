"""Starts a run from weights in safetensors files, and exports weights to one."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field

from updaters.arrays import FLOATS, Array, DType, Geometry, Shape, converted, float_dtype, is_float
from updaters.checkpoint.places import locate, replacing
from updaters.checkpoint.records import ByName, Record, validated
from updaters.checkpoint.storage import PathLike, failing_as
from updaters.errors import CheckpointError, ConfigError, brief, listed, require
from updaters.interop.model_files import files_of
from updaters.state.layout import ConfigLike, Layout
from updaters.state.memory import precise
from updaters.state.parameter import Spec
from updaters.training.attachment import BUFFERS, all_attachments
from updaters.training.evaluate import evaluation_weights, has_average, trains_elsewhere
from updaters.training.optimizer import Optimizer
from updaters.training.run import HasRun, Run, run_of
from updaters.training.save import check_export

__all__ = ["load", "save"]

_safetensors = require("safetensors", "safetensors")
_numpy = require("safetensors.numpy", "safetensors")

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    **{f"{x[0].upper()}{bits}": f"{x}{bits}" for x in ("int", "uint") for bits in (8, 16, 32, 64)},
    "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
# Batch norm's statistics, as torch, Keras and flax name them.
_STATISTIC = re.compile(
    r"(^|[./])((running_(mean|var)|moving_(mean|variance))(:0)?$|batch_stats[./])"
)


class _Carried(Record):
    """The buffers and metadata that a run keeps for an export. They may come from a file, so are checked."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="ignore")

    buffers: ByName[np.ndarray] = Field(default_factory=dict)
    metadata: ByName[str] | None = None
    dtypes: ByName[str] = Field(default_factory=dict)
    """The dtypes of the buffers that are 8-bit floats. A checkpoint holds those as bytes."""


def _carried(attachments: Mapping[str, Any], adapter: str) -> _Carried:
    return validated(_Carried, attachments.get(adapter, {}), f"the run's {adapter} attachment")


class _Listed(NamedTuple):
    """A tensor that a file's header lists, with its values if they were read."""

    shape: Shape
    dtype: DType
    array: Array | None

    def is_weight(self, name: str) -> bool:
        return is_float(self.dtype) and not _STATISTIC.search(name)


def _read(path: PathLike, values: bool) -> tuple[dict[str, _Listed], dict[str, str] | None]:
    """The tensors of all the model's files, and their metadata."""
    float_dtype("bfloat16")  # teaches numpy the names of all the narrow floats
    model, tensors, metadata = files_of(locate(path)), dict[str, _Listed](), None
    for place in model.files:
        try:
            with (
                place.as_local_file() as local,
                failing_as(f"read {place}"),
                _safetensors.safe_open(local, "np") as file,
            ):
                # Its numpy reader knows no 8-bit floats.
                raw = dict(_safetensors.deserialize(local.read_bytes())) if values else {}
                for name in file.keys():  # noqa: SIM118
                    shape, kind = (x := file.get_slice(name)).get_shape(), x.get_dtype()
                    if name in tensors:
                        raise CheckpointError(
                            f"cannot read {place}: {name!r} is in another shard too."
                        )
                    if kind not in _DTYPES:
                        raise CheckpointError(
                            f"cannot read {place}: {name!r} has the dtype {kind}."
                        )
                    dtype = np.dtype(_DTYPES[kind])
                    array = (
                        np.frombuffer(raw[name]["data"], dtype).reshape(shape) if values else None
                    )
                    tensors[name] = _Listed(tuple(shape), dtype, array)
                metadata = metadata or file.metadata()
        except (_safetensors.SafetensorError, TypeError) as error:
            raise CheckpointError(f"cannot read {place} as safetensors: {error}.") from None
    if missing := [name for name in model.names or () if name not in tensors]:
        raise CheckpointError(
            f"{locate(path)}: its index lists {listed(missing)}, which no shard has."
        )
    return tensors, metadata


def layout_of(path: PathLike, config: ConfigLike) -> Layout:
    """The layout that `load` would give, from the files' headers alone."""
    weights = ((name, x) for name, x in _read(path, values=False)[0].items() if x.is_weight(name))
    return Layout.of(
        config, [Spec(name, Geometry.ordered(x.shape), x.dtype) for name, x in weights]
    )


def load(path: PathLike, config: ConfigLike) -> Optimizer:
    """A new run at the weights of a file, of a sharded model's index, or of a Hugging Face folder.

    Batch norm's statistics, tensors that cannot be trained and the metadata are kept for `save`.
    """
    tensors, metadata = _read(path, values=True)
    optimizer = Optimizer(
        config, {name: x.array for name, x in tensors.items() if x.is_weight(name)}
    )
    others: dict[str, Any] = {name: x.array for name, x in tensors.items() if not x.is_weight(name)}
    dtypes = {name: x.dtype.name for name, x in others.items() if x.dtype.name.startswith("float8")}
    others |= {name: others[name].view(np.uint8) for name in dtypes}
    run_of(optimizer).attachments["safetensors"] = {
        "buffers": others,
        "metadata": metadata,
        "dtypes": dtypes,
    }
    return optimizer


def save(
    optimizer: HasRun, path: PathLike, *, average: bool = False, dtype: str | None = None
) -> None:
    """Export the weights that the rules evaluate at, and a torch model's buffers.

    With `average`, the moving average takes the weights' place. With `dtype`, all floats get that one.
    """
    if dtype not in (None, *FLOATS):
        raise ConfigError(f"dtype: expected one of {listed(FLOATS)}, got {brief(dtype)}.")
    run = run_of(optimizer)
    if average and not has_average(run):
        raise CheckpointError('this run keeps no average of its weights. Add "ema" to its config.')
    run.pull()
    if any(run.memory.held[name].size < x.geometry.size for name, x in run.layout.items()):
        run.check_whole()
    differ = average or any(map(trains_elsewhere, run.layout.values()))
    tensors = dict(evaluation_weights(run, by_rule=not average) if differ else run.params)
    tensors = {name: x for name, x in tensors.items() if run.layout[name].name not in run.absent}
    if dtype is not None:
        kind = "average" if average else "master"
        tensors = {name: _unrounded(run, name, kind, x) for name, x in tensors.items()}
    attachments = all_attachments(run, frozen=not run.absent)
    for adapter in ("safetensors", "torch", BUFFERS):
        tensors |= _carried(attachments, adapter).buffers
    carried = _carried(attachments, "safetensors")
    for name, x in tensors.items():
        if dtype is not None and is_float(x.dtype):
            tensors[name] = converted(np.asarray(x), float_dtype(dtype), name)
        elif carried.dtypes.get(name, "").startswith("float8") and x.dtype == np.uint8:
            float_dtype("bfloat16")  # teaches numpy the names of all the narrow floats
            tensors[name] = x.view(carried.dtypes[name])
    # The format has no strides, and its writer does not look at them.
    tensors = {name: np.require(array, requirements="C") for name, array in tensors.items()}

    def write() -> None:
        check_export(locate(path), run)
        with replacing(path) as file:
            file.write(_numpy.save(tensors, carried.metadata))

    run.team.first(write)


def _unrounded(run: Run, name: str, kind: str, exported: Array) -> Array:
    """The master or the average that 16-bit weights were rounded from, if this process has all of it."""
    part = run.memory.parts[run.layout[name].name].get(kind)
    if part is None or not part.is_whole:
        return exported
    return precise(np.asarray(part.shaped()), np.asarray(exported))
