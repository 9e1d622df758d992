"""The manifest's fields. They are untrusted, so each is checked for type, range and consistency."""

import json
import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    model_validator,
)

from updaters.arrays import MAX_RANK, DType, Geometry, float_dtype, is_bfloat16
from updaters.config.problems import explain
from updaters.config.slots import Slot
from updaters.config.structure import Axes, Role, Structure
from updaters.config.text import check_limits
from updaters.errors import MOST_LISTED, DamagedCheckpointError, bullets
from updaters.process import no_fork
from updaters.state.parameter import KINDS, kind_of

VERSIONS = (1, 2, 3)
STORE_NAME = re.compile(r"save-([0-9]{6,})-iteration-([0-9]+)\.ckpt")
SHARD_NAME = r"[0-9a-f]{16}-[0-9]{1,6}-of-[0-9]{1,6}\.shard"
MAX_ELEMENTS = 2**48
_PLAIN_DTYPE = re.compile(r"[<>|]([biufc]\d\d?|[SU][1-9]\d{0,5}|[mM]8(\[\d{0,6}[a-zA-Z]{1,2}\])?)")

LARGEST_COUNT = 2**53
_ONE_OF_EACH, _ONLY_WEIGHTS = {kind: kind for kind in KINDS}, {"params": "params"}

T = TypeVar("T")
Whole = Annotated[int, Field(ge=0, le=LARGEST_COUNT)]
# These stop at their first fault, since a manifest has room for millions.
List = Annotated[list[T], Field(fail_fast=True)]
ByName = Annotated[
    dict[str, T],
    GetPydanticSchema(lambda source, schema_of: schema_of(source) | {"fail_fast": True}),
]  # before pydantic 2.14, Field takes fail_fast for lists alone
Dimensions = Annotated[List[Whole], Field(max_length=MAX_RANK)]


def _plain_json(value: Any) -> Any:
    check_limits(value)
    try:
        json.dumps(value)
    except TypeError as error:
        raise ValueError(f"expected JSON data: {error}.") from None
    return value


Json = Annotated[Any, AfterValidator(_plain_json)]
JsonObject = Annotated[ByName[Any], AfterValidator(_plain_json)]


class Location(NamedTuple):
    """Where an array begins in a checkpoint, however its buffer is cut into files."""

    buffer: str
    start: int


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
    count = math.prod(shape)
    if (count or math.prod(filter(None, shape))) > MAX_ELEMENTS:
        raise ValueError(f"the shape {shape} is impossibly large.")
    return count


class Record(BaseModel):
    """A part of the manifest. Types are strict, and unknown keys are refused."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _is_small(cls, data: Any) -> Any:
        if isinstance(data, dict) and len(data) > MOST_LISTED:
            raise ValueError(f"it has {len(data)} keys, far more than the format knows.")
        return data


R = TypeVar("R", bound=Record)


def validated(kind: type[R], data: object, source: str) -> R:
    try:
        with no_fork.lock:
            return kind.model_validate(data)
    except ValidationError as error:
        faults = [str(problem) for problem in explain(error, "the format", ())]
        raise DamagedCheckpointError(
            f"{source}: the manifest is invalid:{bullets(faults)}"
        ) from None


class BufferRecord(Record):
    """A buffer's dtype, its place in the file, and a checksum for each chunk."""

    dtype: str
    size: Whole
    offset: Whole
    checksums: bytes

    @model_validator(mode="after")
    def _dtype_is_known(self) -> Self:
        named_dtype(self.dtype)
        return self


class SlotRecord(Record):
    """One array of a rule's state, with its offset in the state buffer."""

    shape: Dimensions
    offset: Whole
    encoding: Literal["float32", "unsigned", "signed", "momentum"] | None = None  # from version 2


class ParameterRecord(Record):
    """One parameter: its shape, where its arrays lie, and its counters."""

    shape: Dimensions
    axes: Dimensions
    offset: Whole
    slots: ByName[SlotRecord]
    steps: Annotated[List[Whole], Field(min_length=1)]
    scalars: ByName[List[float]]
    pending: Literal["none", "rows", "all"]
    # These three follow from the config. They let a reader report on rules that it does not know.
    updater: str
    frozen: bool
    learning_rate: float
    # From version 2.
    dtype: str | None = None
    buffers: ByName[str] | None = None
    dormant: bool = False
    checksum: int | None = None
    key: str | None = None
    # From version 3.
    role: Role | None = None
    outputs: Dimensions | None = None
    stacked: Dimensions | None = None
    depth: Whole | None = None
    stated: bool = False

    @property
    def structure(self) -> Structure:
        outputs = (
            self.outputs if self.outputs is not None else [0] if self.shape or not self.role else []
        )
        return Structure(
            self.role, Axes(tuple(outputs), tuple(self.stacked or ())), self.depth, self.stated
        )

    @property
    def geometry(self) -> Geometry:
        return Geometry(tuple(self.shape), tuple(self.axes))

    def slot(self, name: str) -> Slot:
        """A slot's geometry and encoding. Its initial value is a placeholder, as files do not hold that."""
        record = self.slots[name]
        count_of(record.shape)
        geometry = (
            self.geometry if record.shape == self.shape else Geometry.ordered(tuple(record.shape))
        )
        return Slot(0.0, geometry, record.encoding)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if sorted(self.axes) != [*range(len(self.shape))]:
            Geometry.ordered(tuple(self.shape), self.axes)  # which says what is wrong
        if self.outputs is not None or self.stacked:
            used = [*self.structure.axes.outputs, *(self.stacked or ())]
            if (
                len(set(used)) < len(used)
                or max(used, default=-1) >= len(self.shape)
                or (len(self.shape) > len(used) and not self.structure.axes.outputs)
            ):
                raise ValueError(
                    "its outputs and its stacked axes are not distinct axes of its shape."
                )
        if (self.dtype is None) != (self.buffers is None):
            raise ValueError("dtype and buffers go together.")
        if self.dtype is not None and self.buffers is not None:
            named_dtype(self.dtype)
            if any(
                kind not in KINDS or kind_of(name) != kind for kind, name in self.buffers.items()
            ):
                raise ValueError("its buffers are not named after their kinds.")
            if (self.slots and "state" not in self.buffers) or (self.checksum is None) != (
                "params" in self.buffers
            ):
                raise ValueError("its slots need a buffer, and its weights a buffer or a checksum.")
        if not {len(self.steps)}.issuperset(map(len, self.scalars.values())):
            raise ValueError("each scalar needs one value for each step count.")
        if not self.shape and (len(self.steps) > 1 or self.pending == "rows"):
            raise ValueError("a scalar parameter has no rows.")
        return self


class OverrideRecord(Record):
    """A learning rate that was set during the run, and the parameters that it is for."""

    match: List[str] | None
    learning_rate: Json


class FieldsRecord(Record):
    """Other fields of a rule that were set during the run, and the parameters that they are for."""

    match: List[str]
    fields: JsonObject


class AccumulationRecord(Record):
    """How far gradient accumulation has come since the last update."""

    calls: Whole
    gradients: Whole
    examples: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class StoreRecord(Record):
    """What `Checkpoints` notes in a file: the name it gave, the metrics, and how it ranks them."""

    name: str
    metrics: ByName[float]
    for_best: bool = False
    keep_best: str | None = None
    minimize: bool = True


class ReplicaRecord(Record):
    """Which rank wrote the file, with digests that tell whether another rank holds the same run."""

    job: str
    rank: Whole
    layout: str
    steps: Whole
    weights: List[int]
    digest: Annotated[int, Field(ge=0)]


class ProgressRecord(Record):
    """The fields of a run that change while its layout stays."""

    iteration: Whole
    epoch: Whole
    skipped_steps: Whole
    learning_rates: List[OverrideRecord]
    plateau: JsonObject | None
    accumulation: AccumulationRecord
    store: StoreRecord | None = None
    fields: List[FieldsRecord] = []
    since_best: Whole = 0
    recent_norms: List[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = []


class RunRecord(ProgressRecord):
    """All of a run but its arrays."""

    config: JsonObject
    parameters: Annotated[ByName[ParameterRecord], Field(min_length=1)]
    tied: ByName[str]
    extra: Any
    attachments: ByName[Any]
    aliases: ByName[str] = {}
    # From version 3.
    lineage: List[str] = []
    replica: ReplicaRecord | None = None
    changed: List[str] = []
    own_types: List[str] | None = None
    narrow_starts: bool = False
    evaluated_apart: bool = False

    @model_validator(mode="after")
    def _offsets_follow_on(self) -> Self:
        self.sizes()
        return self

    @cached_property
    def _located(self) -> tuple[dict[str, dict[str, Location]], dict[str, int]]:
        """The `locations` and the `sizes`. Raises unless each array begins where the one before it ends."""
        locations: dict[str, dict[str, Location]] = {}
        plain = all(parameter.buffers is None for parameter in self.parameters.values())
        sizes = dict.fromkeys(KINDS if plain else (), 0)
        for name, parameter in self.parameters.items():
            size, buffers = count_of(parameter.shape), parameter.buffers
            if buffers is None:
                buffers = _ONLY_WEIGHTS if parameter.frozen else _ONE_OF_EACH
            own = locations[name] = {}
            for kind, buffer in buffers.items():
                own[kind] = Location(buffer, start := sizes.get(buffer, 0))
                sizes[buffer] = start + size * (kind != "state")
            if "params" in own and parameter.offset != own["params"].start:
                raise ValueError(
                    f"{name!r} is at offset {parameter.offset}, not {own['params'].start}."
                )
            for slot, record in parameter.slots.items():
                if record.offset != (expected := sizes.get(buffers.get("state", ""))):
                    raise ValueError(
                        f"{slot!r} of {name!r} is at {record.offset}, not {expected or 0}."
                    )
                is_plain = record.encoding is None
                sizes[buffers["state"]] += (
                    count_of(record.shape) if is_plain else parameter.slot(slot).length
                )
        return locations, sizes

    @property
    def locations(self) -> Mapping[str, Mapping[str, Location]]:
        """Where each parameter's arrays lie, by kind, in those buffers that are present."""
        return self._located[0]

    def sizes(self) -> Mapping[str, int]:
        """The length that each of the run's flat buffers must have, if it is present."""
        return self._located[1]


class ShardRecord(Record):
    """A shard's file, as the index lists it."""

    file: Annotated[str, Field(pattern=f"^{SHARD_NAME}$")]
    checksum: int


class Manifest(Record):
    """A file's table of contents.

    A whole checkpoint has `run`, an index of shards also has `shards`, and a shard has only `extents`.
    """

    buffers: ByName[BufferRecord]
    run: RunRecord | None = None
    shards: List[ShardRecord] | None = None
    generators: ByName[bytes] | None = None
    extents: ByName[List[Annotated[List[Whole], Field(min_length=2, max_length=2)]]] | None = None
