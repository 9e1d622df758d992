"""Warmups, decays and restarts, as optax and torch have them. Each holds its last value."""

import math
from collections import abc
from functools import cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator

from updaters.config.arithmetic import (
    at_least,
    at_most,
    choose,
    cos,
    is_array,
    look_up,
    power,
    ratio,
)
from updaters.config.base import Given
from updaters.config.fields import (
    AnyCase,
    Count,
    Decay,
    ItemByItem,
    NonNegative,
    Positive,
    PositiveCount,
    PositiveShare,
    Share,
    to_number,
    to_whole_number,
)
from updaters.config.length import AUTO, check_filled
from updaters.config.registry import register
from updaters.config.schedule import CounterSchedule, NestedSchedule, Schedule
from updaters.errors import ConfigError, brief

Peak = Annotated[NonNegative, Field(description="The highest value.")]
StartValue = Annotated[NonNegative, Field(description="The value at the start.")]
EndValue = Annotated[NonNegative, Field(description="The value that the decay ends at.")]


def _not_a_share(value: object) -> object:
    if isinstance(value, float | str) and 0 < to_number(value) < 1:
        raise ValueError(f"expected a count of steps, got {value}. Write a share as warmup_share.")
    return value


WarmupSteps = Annotated[
    Count, BeforeValidator(_not_a_share), Field(description="Steps of linear rise to the peak.")
]
WarmupShare = Annotated[
    Decay | None,
    Field(description="The share of total_steps that the rise takes, in place of warmup_steps."),
]


def _count_or_auto(value: object) -> int | str:
    if isinstance(value, str) and value.lower() == AUTO:
        return AUTO
    try:
        return to_whole_number(value, least=1)
    except ConfigError:
        raise ConfigError(
            f'expected a whole number from 1, or "auto", got {brief(value)}.'
        ) from None


Length = Annotated[
    int | Literal["auto"],
    PlainValidator(_count_or_auto),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": AUTO}]}),
]
TotalSteps = Annotated[
    Length, Field(description='Steps in all, any warmup included. "auto" is the length of the run.')
]
Curve = Annotated[
    Literal["linear", "cosine"], AnyCase, Field(description="The shape of the change.")
]


def _blend(start: float, end: float, progress: float, curve: str, exponent: float = 1.0) -> float:
    progress = at_most(at_least(progress, 0.0), 1.0)
    if curve == "cosine":
        remaining = (1 + cos(math.pi * progress)) / 2
    else:
        remaining = 1 - (progress if curve == "linear" else power(progress, 0.5))
    return end + (start - end) * power(remaining, exponent)


def _known(length: int | str, schedule: Schedule) -> int:
    if isinstance(length, str):
        check_filled(schedule)
    return int(length)


def _share_of(total: int, share: float) -> int:
    """A share of the steps, rounded up as Hugging Face's Trainer does.

    It is first rounded to 6 places, since 0.07 of 100 is a hair over 7 in floats.
    """
    return math.ceil(round(total * share, 6))


_WithWarmup: TypeAlias = "WarmupCosine | WarmupStableDecay"


def _warmup(schedule: _WithWarmup, total: int, least_after: int) -> int:
    """The steps of the warmup. One given as a share leaves at least `least_after` steps after it."""
    if schedule.warmup_share is None:
        return schedule.warmup_steps
    return max(min(_share_of(total, schedule.warmup_share), total - least_after), 0)


def _check_one_warmup(schedule: _WithWarmup) -> None:
    if schedule.warmup_steps and schedule.warmup_share is not None:
        raise ValueError("give warmup_steps or warmup_share, not both.")


def _warmed(schedule: _WithWarmup, i: int, steps: int, afterwards: float) -> float:
    first, peak = schedule.initial_value, schedule.peak
    return choose(i < steps, lambda: _blend(first, peak, ratio(i, steps), "linear"), afterwards)


@register
class Linear(CounterSchedule):
    """A straight line between two values, flat on both sides (optax's linear_schedule)."""

    initial_value: StartValue
    end_value: EndValue = 0.0
    steps: Length
    """Steps that the change takes. "auto" is the rest of the run."""
    delay_steps: Count = 0
    """Steps before the change begins."""

    def at(self, i: int) -> float:
        progress = ratio(i - self.delay_steps, _known(self.steps, self))
        return _blend(self.initial_value, self.end_value, progress, "linear")


@register
class Polynomial(CounterSchedule):
    """end_value + (initial_value - end_value) * (1 - i / steps)**power"""

    initial_value: StartValue
    end_value: EndValue = 0.0
    steps: Length
    """Steps that the decay takes. "auto" is the length of the run."""
    power: Positive = 1.0
    """The exponent; 1 is a straight line."""

    def at(self, i: int) -> float:
        progress = ratio(i, _known(self.steps, self))
        return _blend(self.initial_value, self.end_value, progress, "linear", self.power)


@register
class WarmupCosine(CounterSchedule):
    """A linear warmup, then half a cosine (optax's warmup_cosine_decay_schedule).

    >>> schedule = WarmupCosine(peak=1.0, warmup_steps=2, total_steps=6)
    >>> [round(schedule.value_at(i), 2) for i in range(8)]
    [0.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """

    peak: Peak
    warmup_steps: WarmupSteps = 0
    warmup_share: WarmupShare = None
    total_steps: TotalSteps
    initial_value: StartValue = 0.0
    end_value: EndValue = 0.0
    power: Positive = 1.0
    """An exponent on the cosine; above 1 it falls sooner."""

    @model_validator(mode="after")
    def _warmup_fits(self) -> Self:
        _check_one_warmup(self)
        if self.total_steps != "auto" and self.warmup_steps >= self.total_steps:
            raise ValueError(
                f"warmup_steps ({self.warmup_steps}) must be below total_steps "
                f"({self.total_steps}), which includes the warmup."
            )
        return self

    def at(self, i: int) -> float:
        warmup = _warmup(self, total := _known(self.total_steps, self), 1)
        progress = ratio(i - warmup, total - warmup)
        return _warmed(
            self, i, warmup, _blend(self.peak, self.end_value, progress, "cosine", self.power)
        )


@register
class WarmupStableDecay(CounterSchedule):
    """A linear warmup, a plateau at the peak, and a decay over the last steps."""

    peak: Peak
    warmup_steps: WarmupSteps = 0
    warmup_share: WarmupShare = None
    decay_steps: PositiveCount | None = None
    """Steps in the final decay."""
    decay_share: PositiveShare | None = None
    """The share of total_steps that the final decay takes, in place of decay_steps."""
    total_steps: TotalSteps
    initial_value: StartValue = 0.0
    end_value: EndValue = 0.0
    curve: Annotated[Literal["linear", "cosine", "1-sqrt"], AnyCase] = "linear"
    """The shape of the decay."""

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        _check_one_warmup(self)
        if (self.decay_steps is None) == (self.decay_share is None):
            raise ValueError("give either decay_steps or decay_share.")
        if (self.warmup_share or 0) + (self.decay_share or 0) > 1:
            raise ValueError("warmup_share plus decay_share must be at most 1.")
        if (
            self.total_steps != "auto"
            and sum(steps := self._phases(self.total_steps)) > self.total_steps
        ):
            raise ValueError(
                f"warmup_steps ({steps[0]}) plus decay_steps ({steps[1]}) must "
                f"be at most total_steps ({self.total_steps})."
            )
        return self

    def _phases(self, total: int) -> tuple[int, int]:
        """The steps of the warmup and of the decay."""
        decay = self.decay_steps or max(_share_of(total, self.decay_share or 0), 1)
        return _warmup(self, total, decay), decay

    def at(self, i: int) -> float:
        warmup, decay = self._phases(total := _known(self.total_steps, self))
        progress = ratio(i - (total - decay), decay)
        return _warmed(self, i, warmup, _blend(self.peak, self.end_value, progress, self.curve))


@register
class CosineRestarts(CounterSchedule):
    """Half cosines end to end, without end (torch's CosineAnnealingWarmRestarts)."""

    peak: Peak
    cycle_steps: PositiveCount
    """Steps in the first cycle."""
    cycle_growth: PositiveCount = 1
    """How many times longer each cycle is than the last."""
    end_value: EndValue = 0.0

    def at(self, i: int) -> float:
        if self.cycle_growth == 1:
            i, length = i % self.cycle_steps, float(self.cycle_steps)
        else:
            starts, lengths = _growing_cycles(self.cycle_steps, self.cycle_growth)
            start, length = look_up(starts, i, starts, lengths)
            i = i - start
        return _blend(self.peak, self.end_value, ratio(i, length), "cosine")


@cache
def _growing_cycles(length: int, growth: int) -> tuple[list[int], list[float]]:
    """The start and the length of each cycle that a counter can reach."""
    starts, lengths, start = [], [], 0
    while start < 2**63:
        starts.append(start)
        lengths.append(float(length))
        start, length = start + length, length * growth
    return starts, lengths


@register
class OneCycle(CounterSchedule):
    """Up to the peak and down to almost nothing, once (torch's OneCycleLR).

    Divisors below 1 turn it upside down, which gives that policy's momentum.
    """

    peak: Peak
    total_steps: TotalSteps
    warmup_share: Share = 0.3
    """The share of the steps spent rising (torch's pct_start)."""
    initial_divisor: Positive = 25.0
    """The first value is the peak divided by this."""
    final_divisor: Positive = 1e4
    """The last value is the first divided by this."""
    curve: Curve = "cosine"
    three_phase: bool = False
    """Come back to the first value as quickly as it rose, then decay."""

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        if self.three_phase and self.warmup_share > 0.5:
            raise ValueError(
                f"with three_phase, warmup_share must be at most 0.5, got {self.warmup_share}."
            )
        return self

    def at(self, i: int) -> float:
        total = _known(self.total_steps, self)
        first, top = self.peak / self.initial_divisor, self.warmup_share * total - 1
        last = first / self.final_divisor
        back = [(2 * top, first)] if self.three_phase else []
        knots = [(0.0, first), (top, self.peak), *back, (total - 1.0, last)]
        value = last
        for (start, start_value), (end, end_value) in reversed([*pairwise(knots)]):
            if start < end:
                phase = partial(
                    _blend, start_value, end_value, ratio(i - start, end - start), self.curve
                )
                value = choose(i <= end, phase, value)
        return value


@register
class Sequence(CounterSchedule):
    """Schedules one after another. Each sees this counter start again from 0 at its boundary."""

    schedules: Annotated[tuple[NestedSchedule, ...], Field(min_length=1), ItemByItem]
    """The schedules, in order."""
    boundaries: Annotated[tuple[PositiveCount, ...], ItemByItem]
    """The step at which each schedule after the first takes over."""

    if TYPE_CHECKING:  # it takes more forms than it keeps

        def __init__(
            self,
            *,
            schedules: abc.Sequence[Given[Schedule]],
            boundaries: abc.Sequence[int],
            schedule_type: Literal["iteration", "epoch"] = "iteration",
        ) -> None: ...

    @model_validator(mode="after")
    def _boundaries_fit(self) -> Self:
        for index, schedule in enumerate(self.schedules if self.schedule_type == "epoch" else ()):
            if (
                isinstance(schedule, CounterSchedule)
                and "schedule_type" not in schedule.model_fields_set
            ):
                raise ValueError(
                    f"this sequence counts epochs, but schedules[{index}] would count iterations. "
                    "Give it a schedule_type of its own."
                )
        rising = all(earlier < later for earlier, later in pairwise(self.boundaries))
        if len(self.boundaries) != len(self.schedules) - 1 or not rising:
            raise ValueError(
                f"{len(self.schedules)} schedules need {len(self.schedules) - 1} rising "
                f"boundaries, got {list(self.boundaries)}."
            )
        return self

    def value_at(self, iteration: int, epoch: int = 0) -> float:
        by_epoch = self.schedule_type == "epoch"
        i, starts = epoch if by_epoch else iteration, (0, *self.boundaries)

        def value_of(index: int) -> float:
            own = i - starts[index]
            return self.schedules[index].value_at(*((iteration, own) if by_epoch else (own, epoch)))

        indices = range(len(starts))
        if is_array(i):
            return look_up(starts, i, [*map(value_of, indices)])[0]
        return value_of(*look_up(starts, i, indices))

    def at(self, i: int) -> float:
        return self.value_at(i, i)
