"""The config of a whole training run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PrivateAttr, field_validator

from updaters.arrays import Shape
from updaters.config import registry
from updaters.config.base import Config, Given, coerce, fields_of
from updaters.config.clipping import Clip
from updaters.config.fields import (
    AnyCase,
    Count,
    ItemByItem,
    Positive,
    PositiveCount,
    as_list,
    nested,
    refers_to,
)
from updaters.config.group import Group, Regularizations, StateDtype, is_partial
from updaters.config.length import filled
from updaters.config.plateau import Plateau
from updaters.config.problems import Problem, problems_of
from updaters.config.regularization import Regularization
from updaters.config.schedule import Bounds
from updaters.config.structure import Structure
from updaters.config.updater import UpdaterConfig, rate_of
from updaters.errors import MOST_LISTED, ConfigError


class Ema(Config):
    """An exponential moving average of the weights, which starts at their initial values."""

    decay: Annotated[Any, Bounds(most=1, excludes_most=False)] = 0.999
    """The share of the average that each update keeps: a number, or a schedule, which may reach 1."""
    warmup: bool = False
    """Cap the decay at (1 + t) / (10 + t), so that the initial weights are soon forgotten."""

    @field_validator("decay")
    @classmethod
    def _moves(cls, decay: Any) -> Any:
        if decay == 1:
            raise ValueError("must be below 1, or the average would never move.")
        return decay


class SkipSpikes(Config):
    """Skips a step whose gradient norm stands far above the recent ones."""

    _example = '{"window": 128, "deviations": 6}'

    window: Annotated[Count, Field(ge=2, le=10_000)] = 128
    """How many recent norms are kept. Nothing is skipped until half of them are known."""
    deviations: Positive = 6.0
    """By how many of their standard deviations a norm may exceed their mean."""


class Stored(NamedTuple):
    """What a config that was read from a checkpoint needs, to go on meaning what it meant."""

    aliases: Mapping[str, str] = {}
    narrow_starts: bool = False
    """Whether `state_dtype` also narrows the slots that start at the weights."""
    names: tuple[str, ...] = ()
    """The saved model's parameter names. A pattern that matched none may go on matching nothing."""
    structures: Mapping[str, tuple[Shape, Structure]] = {}
    """The saved parameters' structures. One of the same name and shape keeps its role and its axes."""


class TrainingConfig(Config):
    """How a model is trained: an updater, groups that differ from it, and what surrounds it."""

    _example = '{"updater": {"type": "Adam"}}'
    _stored: Stored | None = PrivateAttr(None)

    updater: Annotated[UpdaterConfig, nested(UpdaterConfig), refers_to("UpdaterConfig")]
    """The rule for every parameter that no group says otherwise about."""
    groups: Annotated[
        tuple[Annotated[Group, nested(Group), refers_to("Group")], ...], ItemByItem
    ] = ()
    """Settings for some parameters. Every matching group applies, in order."""
    regularization: Regularizations = ()
    """Penalties on the weights, applied in order."""
    clip: Annotated[Clip, nested(Clip), refers_to("Clip")] | None = None
    """Clipping or normalization of the gradients."""
    plateau: Annotated[Plateau, nested(Plateau), refers_to("Plateau")] | None = None
    """Cut the rates when an observed metric stops improving."""
    accumulate: PositiveCount = 1
    """Update once per this many calls of step, from the mean of their gradients."""
    ema: Annotated[Ema, nested(Ema), refers_to("Ema")] | None = None
    """Keep a moving average of the weights, for evaluation."""
    on_nonfinite: Annotated[Literal["raise", "skip", "ignore"], AnyCase] = "raise"
    """What a NaN or infinite gradient does: raise an error, skip the step, or go unchecked."""
    skip_spikes: Annotated[SkipSpikes, nested(SkipSpikes), refers_to("SkipSpikes")] | None = None
    """Skip a step whose gradient norm stands far above the recent ones."""
    state_dtype: Annotated[StateDtype, AnyCase] | None = None
    """The dtype of the rules' state. Defaults to the parameters', or float32 for 16-bit ones."""
    master_weights: bool = True
    """Keep a float32 copy of 16-bit weights. Without it, bfloat16 ones are rounded stochastically."""

    if TYPE_CHECKING:  # it takes more forms than it keeps

        def __init__(
            self,
            *,
            updater: Given[UpdaterConfig],
            groups: Given[Group] | Sequence[Given[Group]] = (),
            regularization: Given[Regularization] | Sequence[Given[Regularization]] = (),
            clip: Given[Clip] | None = None,
            plateau: Given[Plateau] | None = None,
            accumulate: int = 1,
            ema: Given[Ema] | None = None,
            on_nonfinite: Literal["raise", "skip", "ignore"] = "raise",
            skip_spikes: Given[SkipSpikes] | None = None,
            state_dtype: StateDtype | None = None,
            master_weights: bool = True,
        ) -> None: ...

    @property
    def reads_roles(self) -> bool:
        """Whether a group goes by the parameters' roles or depths."""
        return any(group.role or group.layer_decay for group in self.groups)

    @property
    def judges_steps(self) -> bool:
        """Whether a step can be refused or skipped."""
        return self.on_nonfinite != "ignore" or self.skip_spikes is not None

    def for_steps(self, steps: int, *, epochs: int | None = None) -> Self:
        """A copy in which each "auto" length is that of a run of this many updates.

        A schedule that counts epochs takes its length from `epochs`.
        """
        return filled(self, steps, epochs)

    @classmethod
    def _coerce(cls, value: object) -> Self:
        bare = isinstance(value, Mapping) and "updater" not in value and not is_partial(value)
        if bare or isinstance(value, UpdaterConfig):
            return cls(updater=coerce(UpdaterConfig, value))
        return super()._coerce(value)

    @classmethod
    def _prepare(cls, fields: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
        """Check each group's updater against those that it could change or replace."""
        if "groups" not in fields:
            return fields
        candidates = _as_candidate(fields.get("updater"))
        groups, faulty, stated = [], 0, _rate(fields.get("updater"), stated=True)
        for index, group in enumerate(as_list(fields["groups"])):
            if len(problems) + faulty > MOST_LISTED:  # the rest would not be shown
                break
            if isinstance(group, Group):
                group = fields_of(group)
            updater = group.get("updater") if isinstance(group, Mapping) else None
            if updater is not None and not is_partial(updater):
                candidates |= (found := _as_candidate(updater))
                if next(iter(found.values()), None) is None:
                    faulty += 1
                elif stated is None:
                    stated = _rate(updater, stated=True)
                elif (rate := _rate(updater, stated=False)) not in (None, stated):
                    problems.append(
                        Problem(("groups", index, "updater"), _RATE_NEEDED.format(rate))
                    )
            elif updater is not None and candidates:
                changes, faults = _check_changes(group["updater"], candidates)
                problems += [fault.under("groups", index, "updater") for fault in faults]
                group = {**group, "updater": changes}
                stated = changes.get("learning_rate", stated)
            groups.append(group)
        return {**fields, "groups": groups}


def stored_as(config: TrainingConfig) -> Stored | None:
    """What a config remembers of the checkpoint that it came from. None for one that a user gave."""
    return (config.__pydantic_private__ or {}).get("_stored")


def as_stored(config: TrainingConfig, stored: Stored | None) -> TrainingConfig:
    object.__setattr__(config := config.model_copy(), "__pydantic_private__", {"_stored": stored})
    return config


_RATE_NEEDED = (
    'with a "type" it replaces the whole rule, and so would train at that type\'s default rate of {}. '
    'Give it a "learning_rate", or leave "type" out to change only some fields.'
)


def _rate(updater: object, *, stated: bool) -> object:
    """A rule's rate, but only if the user `stated` it, or else only if it is the default."""
    with suppress(ConfigError):
        rule = coerce(UpdaterConfig, updater)
        if rule.has_learning_rate and ("learning_rate" in rule.model_fields_set) == stated:
            return rate_of(rule)
    return None


_Candidates = dict[type[UpdaterConfig], dict[str, Any] | None]


def _as_candidate(updater: object) -> _Candidates:
    """An updater's class and fields; the class alone if a field is at fault."""
    with suppress(ConfigError):
        parsed = coerce(UpdaterConfig, updater)
        return {type(parsed): fields_of(parsed)}
    with suppress(ConfigError):
        if isinstance(updater, Mapping):
            return {registry.look_up("updater", updater.get("type")): None}
    return {}


def _check_changes(
    given: Mapping[Any, Any], candidates: _Candidates
) -> tuple[dict[str, Any], list[Problem]]:
    """The changes in canonical form, or their faults under the rule that fits them best."""
    changes = {str(name): value for name, value in given.items()}
    attempts = []
    # A clash with the current fields may be mended by another group, so the defaults get a try too.
    for rule, fields in [*candidates.items(), *((rule, {}) for rule in candidates)]:
        try:
            changed = rule(**((fields or {}) | changes))
            return {name: getattr(changed, name) for name in changes}, []
        except ConfigError as error:
            attempts.append([f for f in problems_of(error) if f.path and f.path[0] in changes])
    return changes, min(attempts, key=len)
