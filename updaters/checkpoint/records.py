"""The manifest's fields. They are untrusted, so each is checked for type, range and consistency."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from updaters.arrays import MAX_RANK, DType, Geometry, float_dtype, is_bfloat16
from updaters.config.problems import explain
from updaters.errors import DamagedCheckpointError, bullets
from updaters.state.buffers import PER_WEIGHT

VERSIONS = (1, 2)
SHARD_NAME = r"[0-9a-f]{16}-[0-9]{1,6}-of-[0-9]{1,6}\.shard"
_MAX_ELEMENTS = 2**48
_PLAIN_DTYPE = re.compile(r"[<>|]([biufc]\d\d?|[SU][1-9]\d{0,5}|[mM]8(\[\d{0,6}[a-zA-Z]{1,2}\])?)")

Whole = Annotated[int, Field(ge=0, le=2**53)]
Dimensions = Annotated[list[Whole], Field(max_length=MAX_RANK)]


def dtype_name(dtype: DType) -> str | None:
    """How the manifest spells a dtype, or None for one that it cannot hold."""
    if is_bfloat16(dtype):
        return "bfloat16"
    return dtype.str if _PLAIN_DTYPE.fullmatch(dtype.str) else None


def named_dtype(name: str) -> DType:
    if name == "bfloat16":
        return float_dtype(name)
    try:
        if _PLAIN_DTYPE.fullmatch(name):
            return np.dtype(name)
    except TypeError:
        pass
    raise ValueError(f"{name[:40]!r} is not a dtype that a checkpoint holds.")


def count_of(shape: list[int]) -> int:
    if math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
        raise ValueError(f"the shape {shape} is impossibly large.")
    return math.prod(shape)


class Record(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


R = TypeVar("R", bound=Record)


def validated(kind: type[R], data: object, source: str) -> R:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        faults = [str(problem) for problem in explain(error, "the format", ())]
        raise DamagedCheckpointError(
            f"{source}: the manifest is invalid:{bullets(faults)}"
        ) from None


class BufferRecord(Record):
    dtype: str
    size: Whole
    offset: Whole
    checksums: bytes

    @model_validator(mode="after")
    def _dtype_is_known(self) -> Self:
        named_dtype(self.dtype)
        return self


class SlotRecord(Record):
    shape: Dimensions
    offset: Whole


class ParameterRecord(Record):
    shape: Dimensions
    axes: Dimensions
    offset: Whole
    slots: dict[str, SlotRecord]
    steps: Annotated[list[Whole], Field(min_length=1)]
    scalars: dict[str, list[float]]
    pending: Literal["none", "rows", "all"]
    # These three follow from the config. They let a reader report on rules that it does not know.
    updater: str
    frozen: bool
    learning_rate: float

    @property
    def geometry(self) -> Geometry:
        return Geometry(tuple(self.shape), tuple(self.axes))

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        Geometry.ordered(tuple(self.shape), self.axes)
        if any(len(values) != len(self.steps) for values in self.scalars.values()):
            raise ValueError("each scalar needs one value for each step count.")
        if not self.shape and (len(self.steps) > 1 or self.pending == "rows"):
            raise ValueError("a scalar parameter has no rows.")
        return self


class OverrideRecord(Record):
    match: list[str] | None
    learning_rate: JsonValue


class FieldsRecord(Record):
    match: list[str]
    fields: dict[str, JsonValue]


class WindowRecord(Record):
    calls: Whole
    gradients: Whole
    examples: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class StoreRecord(Record):
    name: str
    metrics: dict[str, float]


class RunRecord(Record):
    config: dict[str, JsonValue]
    parameters: Annotated[dict[str, ParameterRecord], Field(min_length=1)]
    tied: dict[str, str]
    iteration: Whole
    epoch: Whole
    skipped_steps: Whole
    learning_rates: list[OverrideRecord]
    plateau: dict[str, JsonValue] | None
    accumulation: WindowRecord
    extra: Any
    attachments: dict[str, Any]
    store: StoreRecord | None = None
    fields: list[FieldsRecord] = []

    @model_validator(mode="after")
    def _offsets_follow_on(self) -> Self:
        params = state = 0
        for name, parameter in self.parameters.items():
            if parameter.offset != params:
                raise ValueError(f"{name!r} is at offset {parameter.offset}, not {params}.")
            params += count_of(parameter.shape)
            for slot_name, slot in parameter.slots.items():
                if slot.offset != state:
                    raise ValueError(f"{slot_name!r} of {name!r} is at {slot.offset}, not {state}.")
                state += count_of(slot.shape)
        return self

    def sizes(self) -> Mapping[str, int]:
        """The length that each of the run's flat buffers must have, if it is present."""
        parameters = self.parameters.values()
        trainable = sum(math.prod(p.shape) for p in parameters if not p.frozen)
        return {
            "params": sum(math.prod(p.shape) for p in parameters),
            "state": sum(math.prod(slot.shape) for p in parameters for slot in p.slots.values()),
            **dict.fromkeys(PER_WEIGHT, trainable),
        }


def version_for(run: Mapping[str, Any]) -> int:
    """The oldest format that can hold a run, so that the most releases can open it."""
    return 2 if "fields" in run else 1


class ShardRecord(Record):
    file: Annotated[str, Field(pattern=f"^{SHARD_NAME}$")]
    checksum: int


class Manifest(Record):
    """A whole checkpoint has `run`; the index of shards also `shards`; a shard only `extents`."""

    buffers: dict[str, BufferRecord]
    run: RunRecord | None = None
    shards: list[ShardRecord] | None = None
    extents: dict[str, list[Annotated[list[Whole], Field(min_length=2, max_length=2)]]] | None = (
        None
    )
