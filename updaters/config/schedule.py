"""What a schedule is, and the field types that take a number or a schedule."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator

from updaters.config.arithmetic import at_least
from updaters.config.base import C, Config, Tagged, coerce, tagged_in
from updaters.config.fields import AnyCase, nested, refers_to, to_field
from updaters.config.length import check_filled, is_filled
from updaters.config.registry import is_built_in
from updaters.config.traced import traced_in
from updaters.errors import ConfigError, brief


class Schedule(Tagged):
    """A number that is a pure function of the iteration and the epoch, so it cannot reset."""

    _family: ClassVar[str] = "schedule"
    _example = '{"type": "WarmupCosine", "peak": 0.001, "total_steps": 1000}'

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        try:
            inspect.signature(cls.value_at).bind(cls, 0, 0)
        except TypeError:
            raise ConfigError(
                f"{cls.__name__}.value_at must take (self, iteration, epoch=0)."
            ) from None

    @abstractmethod
    def value_at(self, iteration: int, epoch: int = 0) -> float:
        """The value after `iteration` updates and `epoch` epochs, both counted from 0."""


class CounterSchedule(Schedule):
    """A schedule of one counter, which `schedule_type` picks."""

    schedule_type: Annotated[Literal["iteration", "epoch"], AnyCase] = "iteration"
    """What a step of this schedule is: an update or an epoch."""

    def value_at(self, iteration: int, epoch: int = 0) -> float:
        return self.at(epoch if self.schedule_type == "epoch" else iteration)

    @abstractmethod
    def at(self, i: int) -> float:
        """The value at step `i` of the chosen counter."""


@dataclass(frozen=True)
class Bounds:
    """The values that a field may take, whether from a number or from a schedule."""

    least: float = 0
    most: float = math.inf
    excludes_least: bool = False
    excludes_most: bool = True

    def admit(self, value: Any) -> Any:
        """Whether the value is within the bounds. It may be a JAX tracer."""
        above = value > self.least if self.excludes_least else value >= self.least
        return above & (value < self.most if self.excludes_most else value <= self.most)

    def __str__(self) -> str:
        lower = f"{'above' if self.excludes_least else 'at least'} {self.least}"
        upper = f"{'below' if self.excludes_most else 'at most'} {self.most}"
        return f"finite and {lower}" if math.isinf(self.most) else f"{lower} and {upper}"

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return PlainValidator(lambda x: to_setting(x, self)).__get_pydantic_core_schema__(
            source, handler
        )

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        number = {
            "type": "number",
            "exclusiveMinimum" if self.excludes_least else "minimum": self.least,
        }
        if math.isfinite(self.most):
            number["exclusiveMaximum" if self.excludes_most else "maximum"] = self.most
        return {"anyOf": [number, {"x-kind": "Schedule"}]}


FROM_ZERO = Bounds()


@cache
def bounds_of(kind: type[Config]) -> dict[str, Bounds]:
    """The bounds of each field that takes a schedule."""
    return {
        name: x
        for name, field in kind.model_fields.items()
        for x in field.metadata
        if isinstance(x, Bounds)
    }


def evaluate(
    setting: float | Schedule, iteration: int, epoch: int, bounds: Bounds = FROM_ZERO
) -> float:
    """The present value of a number or a schedule, refused unless it is usable."""
    if isinstance(setting, float | int):
        return setting
    try:
        value = float(setting.value_at(iteration, epoch))  # one written for JAX gives an array
    except OverflowError:
        value = math.inf
    except (ArithmeticError, ValueError):
        check_filled(setting)
        value = math.nan
    if not bounds.admit(value):
        raise ConfigError(
            f"the schedule {setting.to_json()} gives {value} at iteration {iteration}, "
            f"epoch {epoch}. Expected a value that is {bounds}: change its fields."
        )
    return value


def stated_peak(setting: float | Schedule) -> float | None:
    """The highest value that its fields name. A user's schedule names it by a field `peak`."""
    if not isinstance(setting, Schedule):
        return setting
    if not is_built_in(type(setting)):
        return getattr(setting, "peak", None)
    fields = vars(setting)
    parts = [*fields.get("schedules", ()), *fields.get("values", {}).values()]
    names = ("peak", "max_learning_rate", "base_schedule", "initial_value", "end_value", "value")
    peaks: list[Any] = [*map(stated_peak, parts + [fields[x] for x in names if x in fields])]
    return reduce(at_least, peaks) if peaks and all(x is not None for x in peaks) else None


def peak_of(setting: float | Schedule) -> float:
    """The highest value. A schedule whose fields do not say is tried at doubling counts."""
    if (peak := stated_peak(setting)) is not None:
        return peak
    return max(evaluate(setting, 2**x - 1, 2**x - 1) for x in range(24))


def by_epoch(config: object) -> list[Schedule]:
    """The schedules in a config whose values depend on the epoch. A user's own can only be tried."""

    def values(schedule: Schedule, epoch: int) -> Iterator[float | None]:
        for iteration in (0, 1, 1000):
            try:
                yield evaluate(schedule, iteration, epoch)
            except ConfigError:
                yield None

    def reads_it(schedule: Schedule) -> bool:
        if is_built_in(type(schedule)) or isinstance(schedule, CounterSchedule):
            return getattr(schedule, "schedule_type", None) == "epoch"
        return len({tuple(values(schedule, x)) for x in (0, 1, 2, 7, 31, 100, 10**4, 10**6)}) > 1

    return [x for x in tagged_in(config) if isinstance(x, Schedule) and reads_it(x)]


def with_values(config: C, value_of: Callable[[Schedule], Any], **given: Any) -> C:
    """A copy for one step, in which every scheduled field holds its value instead."""
    values = {
        name: value_of(setting)
        for name, setting in config
        if isinstance(setting, Schedule) and name not in given
    }
    return config.model_copy(update=values | given)


def to_setting(value: object, bounds: Bounds = FROM_ZERO) -> float | Schedule:
    if isinstance(value, Schedule | Mapping):
        schedule = coerce(Schedule, value)
        is_known = bounds != FROM_ZERO and is_filled(schedule) and not traced_in(schedule)
        if is_known and not bounds.admit(first := evaluate(schedule, 0, 0)):
            raise ConfigError(f"must stay {bounds}, but this schedule starts at {first}.")
        return schedule
    if callable(value):
        raise ConfigError(
            f"expected a number or a schedule, got the callable {brief(value)}, which could not "
            "be saved. Use a schedule of ours, such as WarmupCosine, or subclass updaters.Schedule "
            "and register it."
        )

    def admitted(number: float) -> float:
        if not bounds.admit(number):
            raise ConfigError(f"must be {bounds}, got {brief(value)}.")
        return number

    return to_field(value, admitted)


# These hold a float or a Schedule, but a rule's maths sees the step's value (`with_values`),
# so they are `Any` to a type checker.
Scheduled = Annotated[Any, FROM_ZERO]
ScheduledDecay = Annotated[Any, Bounds(most=1)]
LearningRate = Annotated[Scheduled, Field(description="The step size: a number or a schedule.")]
NestedSchedule = Annotated[Schedule, nested(Schedule), refers_to("Schedule")]
