"""A group: which parameters it selects, and what it changes for them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from updaters.config.base import Config, FrozenMap, Given, coerce
from updaters.config.clipping import Clip
from updaters.config.constraints import Constraint
from updaters.config.fields import (
    AnyCase,
    Count,
    ItemByItem,
    NonNegative,
    OneOrMany,
    PositiveShare,
    nested,
    refers_to,
)
from updaters.config.problems import Problem
from updaters.config.regularization import Regularization
from updaters.config.structure import GivenAxes, Role
from updaters.config.updater import UpdaterConfig

StateDtype = Literal["float32", "float64", "bfloat16", "8bit"]
Regularizations = Annotated[
    tuple[Annotated[Regularization, nested(Regularization), refers_to("Regularization")], ...],
    ItemByItem,
    OneOrMany,
]


def is_partial(updater: object) -> bool:
    """Whether a group's `updater` changes fields of the current one, rather than replacing it."""
    return isinstance(updater, Mapping) and "type" not in updater and "@class" not in updater


def _updater_or_changes(value: Any) -> UpdaterConfig | FrozenMap:
    # Changes are validated by the TrainingConfig, which knows what they could apply to.
    return FrozenMap(value) if is_partial(value) else coerce(UpdaterConfig, value)


def _clip_or_off(value: object) -> Clip | Literal[False]:
    return False if value is False else coerce(Clip, value)


class Group(Config):
    """Settings for some parameters. Each matching group applies in turn, changing what it sets."""

    _example = '{"match": "*.bias", "frozen": true}'

    match: Annotated[tuple[str, ...], Field(min_length=1), ItemByItem, OneOrMany] | None = None
    """Case-sensitive patterns such as "*.bias"; a name must match one of them."""
    ndim: Annotated[tuple[Count, ...], Field(min_length=1), ItemByItem, OneOrMany] | None = None
    """Select only parameters with this number of axes, or one of these. Stacked axes do not count."""
    role: (
        Annotated[tuple[Annotated[Role, AnyCase], ...], Field(min_length=1), ItemByItem, OneOrMany]
        | None
    ) = None
    """Select only parameters with this role in the model, or one of these."""
    optional: bool = False
    """Allow the group to match nothing."""
    updater: (
        Annotated[
            UpdaterConfig | Mapping[str, Any],
            PlainValidator(_updater_or_changes),
            WithJsonSchema({"anyOf": [{"x-kind": "UpdaterConfig"}, {"x-kind": "UpdaterChanges"}]}),
        ]
        | None
    ) = None
    """With a type, another updater. Without one, changes to the fields of the current updater."""
    learning_rate_scale: NonNegative | None = None
    """A factor on the learning rate, whatever its schedule."""
    layer_decay: PositiveShare | None = None
    """A further factor on the learning rate, for each layer between a parameter and the head."""
    axes: Annotated[GivenAxes, nested(GivenAxes), refers_to("GivenAxes")] | None = None
    """What these parameters' axes mean, in place of what was found."""
    param_group: Literal["ours", "torch"] | None = None
    """Whose keys in a torch param group it stands for. A restore takes it from the saved run."""
    frozen: bool | None = None
    """Keep no state for these parameters, and never change them."""
    regularization: Regularizations | None = None
    """Replaces the list of penalties; [] turns them off."""
    clip: (
        Annotated[
            Clip | Literal[False],
            PlainValidator(_clip_or_off),
            WithJsonSchema({"anyOf": [{"x-kind": "Clip"}, {"const": False}]}),
        ]
        | None
    ) = None
    """Replaces the clipping or normalization; false turns it off."""
    constraints: (
        Annotated[
            tuple[Annotated[Constraint, nested(Constraint), refers_to("Constraint")], ...],
            ItemByItem,
            OneOrMany,
        ]
        | None
    ) = None
    """Applied to the weights after each update, in order; [] turns them off."""
    divide_by_batch: bool | None = None
    """Whether a step's batch_size divides these gradients. By default it does."""
    maximize: bool | None = None
    """Climb the gradient instead of descending it."""
    state_dtype: Annotated[StateDtype, AnyCase] | None = None
    """Replaces the config's, so that an embedding can keep float32."""

    if TYPE_CHECKING:  # it takes more forms than it keeps

        def __init__(
            self,
            *,
            match: str | Sequence[str] | None = None,
            ndim: int | Sequence[int] | None = None,
            role: Role | Sequence[Role] | None = None,
            optional: bool = False,
            updater: Given[UpdaterConfig] | None = None,
            learning_rate_scale: float | None = None,
            layer_decay: float | None = None,
            axes: Given[GivenAxes] | None = None,
            param_group: Literal["ours", "torch"] | None = None,
            frozen: bool | None = None,
            regularization: Given[Regularization] | Sequence[Given[Regularization]] = ...,
            clip: Given[Clip] | Literal[False] = ...,
            constraints: Given[Constraint] | Sequence[Given[Constraint]] = ...,
            divide_by_batch: bool | None = None,
            maximize: bool | None = None,
            state_dtype: StateDtype | None = None,
        ) -> None: ...

    @classmethod
    def _prepare(cls, fields: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
        for name, off in (("clip", "false"), ("regularization", "[]"), ("constraints", "[]")):
            if fields.get(name, ...) is None:
                advice = f"Write {off} to turn it off, or leave it out to keep it."
                problems.append(Problem((name,), f"null is ambiguous in a group. {advice}"))
        return fields

    @model_validator(mode="after")
    def _selects_something(self) -> Self:
        if self.match is None and self.ndim is None and self.role is None and not self.layer_decay:
            raise ValueError('a group needs match, ndim or role. To select everything, match "*".')
        return self
