"""DL4J's schedules, with its formulas. `i` is the iteration or the epoch, from 0."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from updaters.config.arithmetic import at_most, choose, exp, floor, look_up, power, ratio
from updaters.config.base import FrozenMap
from updaters.config.fields import Count, Finite, ItemByItem, NonNegative, Positive, PositiveCount
from updaters.config.problems import explain, invalid
from updaters.config.registry import register
from updaters.config.schedule import CounterSchedule, NestedSchedule, Schedule

InitialValue = Annotated[NonNegative, Field(description="The value that the formula scales.")]


@register
class Fixed(Schedule):
    """A constant."""

    value: NonNegative
    """The value at every step."""

    def value_at(self, iteration: int, epoch: int = 0) -> float:
        return self.value


@register
class Exponential(CounterSchedule):
    """initial_value * gamma**i"""

    initial_value: InitialValue
    gamma: NonNegative
    """The factor per step."""

    def at(self, i: int) -> float:
        return self.initial_value * self.gamma**i


@register
class Inverse(CounterSchedule):
    """initial_value / (1 + gamma * i)**power"""

    initial_value: InitialValue
    gamma: NonNegative
    """How quickly the divisor grows."""
    power: Finite
    """The divisor's exponent."""

    def at(self, i: int) -> float:
        return self.initial_value / power(1 + self.gamma * i, self.power)


@register
class Step(CounterSchedule):
    """initial_value * decay_rate**floor(i / step)"""

    initial_value: InitialValue
    decay_rate: NonNegative
    """The factor at each drop."""
    step: Positive
    """Steps between drops; may be fractional."""

    def at(self, i: int) -> float:
        return self.initial_value * self.decay_rate ** floor(ratio(i, self.step))


@register
class Sigmoid(CounterSchedule):
    """initial_value / (1 + exp(-gamma * (i - step_size))). It rises for a positive gamma."""

    initial_value: InitialValue
    gamma: Finite
    """The steepness; negative for a falling curve."""
    step_size: Count
    """The step at which the value is half of initial_value."""

    def at(self, i: int) -> float:
        try:
            return self.initial_value / (1 + exp(-self.gamma * (i - self.step_size)))
        except OverflowError:
            return 0.0


@register
class Poly(CounterSchedule):
    """initial_value * (1 + i / max_iter)**power, then 0. It grows: for a decay use Polynomial."""

    initial_value: InitialValue
    power: Finite
    """The exponent; the value grows if it is positive."""
    max_iter: PositiveCount
    """The step from which the value is 0."""

    def at(self, i: int) -> float:
        return choose(
            i < self.max_iter,
            lambda: self.initial_value * power(1 + i / self.max_iter, self.power),
            0.0,
        )


def _steps_to_values(given: Any) -> FrozenMap:
    try:
        values = TypeAdapter[Any](Annotated[dict[Count, NonNegative], ItemByItem]).validate_python(
            given
        )
    except ValidationError as error:
        raise invalid(explain(error, "Map", ())) from None
    if len(values) < len(given):
        raise ValueError("one step is given twice, in different spellings. Keep one.")
    if 0 not in values:
        raise ValueError('there is no value for step 0. Add the key "0".')
    return FrozenMap(dict(sorted(values.items())))


@register
class Map(CounterSchedule):
    """The value of the largest key that is at most i."""

    values: Annotated[
        Mapping[int, float],
        PlainValidator(_steps_to_values),
        WithJsonSchema(
            {
                "type": "object",
                "required": ["0"],
                "propertyNames": {"pattern": "^[0-9]+$"},
                "additionalProperties": {"type": "number", "minimum": 0},
            }
        ),
    ]
    """From which step on each value holds. Step 0 is required."""

    @cached_property
    def _table(self) -> tuple[list[int], list[float]]:
        return list(self.values), list(self.values.values())

    def at(self, i: int) -> float:
        steps, values = self._table
        return look_up(steps, i, values)[0]


@register
class Cycle(CounterSchedule):
    """Straight up, straight down, then an exponential tail; repeated."""

    initial_learning_rate: NonNegative
    """The value at the start of a cycle."""
    max_learning_rate: NonNegative
    """The value at the top."""
    cycle_length: PositiveCount
    """Steps in a cycle, the tail included."""
    annealing_length: Count
    """Steps in the tail. As in DL4J, an odd remainder gives a one-step spike before it."""
    annealing_decay: Positive = 0.1
    """The factor per step in the tail."""

    @model_validator(mode="after")
    def _tail_fits(self) -> Self:
        if self.annealing_length > self.cycle_length:
            raise ValueError(
                f"annealing_length ({self.annealing_length}) must be at most "
                f"cycle_length ({self.cycle_length})."
            )
        return self

    def at(self, i: int) -> float:
        low, high = self.initial_learning_rate, self.max_learning_rate
        slopes, position = self.cycle_length - self.annealing_length, i % self.cycle_length
        half = slopes // 2
        slope = (high - low) / max(half, 1)
        sloped = choose(position < half, low + slope * position, high - slope * (position - half))
        return choose(
            position < 2 * half, sloped, lambda: low * self.annealing_decay ** (position - slopes)
        )


@register
class Ramp(Schedule):
    """Another schedule, scaled by min(1, (iteration + 1) / num_iter)."""

    base_schedule: NestedSchedule
    """The schedule to ramp up to."""
    num_iter: PositiveCount
    """Iterations in the ramp."""

    def value_at(self, iteration: int, epoch: int = 0) -> float:
        share = at_most(ratio(iteration + 1, self.num_iter), 1.0)
        return self.base_schedule.value_at(iteration, epoch) * share
