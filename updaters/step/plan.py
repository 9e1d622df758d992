"""The records that pass between a run and a back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from updaters.arrays import (
    BYTE,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Geometry,
    Shape,
    is_bfloat16,
    widened,
)
from updaters.config.schedule import FROM_ZERO, Bounds, Schedule, bounds_of, with_values
from updaters.config.settings import Settings
from updaters.config.slots import CODES, slots_of
from updaters.config.updater import TensorRule, Value
from updaters.step.axes import Axes, axes_of
from updaters.step.rounding import STREAM_STRIDE, seed_of
from updaters.step.spikes import Guard

AnyArray: TypeAlias = Any

# The streams: the arrays that one parameter's step reads or writes.
GRADIENT, WEIGHTS, MASTER, AVERAGE, FIRST_SLOT = range(5)
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Exchange(Protocol):
    """The ranks that step one model together. Arrays stay on their device, if the ranks can send from it."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def are_in_step(self) -> bool:
        """Whether all of them are sure to be taking this step, from the same gradients."""

    def add_up(self, flat: AnyArray) -> AnyArray:
        """The sum over the ranks, the same to the bit on each."""

    def all_to_all(self, flat: AnyArray, sent: Sequence[int], received: Sequence[int]) -> AnyArray:
        """Send each rank its number of values in turn, and return what they have sent."""


class Target(NamedTuple):
    """One parameter as a back end sees it. Its arrays are flat, and cover `piece`."""

    name: str
    geometry: Geometry
    settings: Settings
    """The config's settings. A step goes by `Values.settings`, where a rule's fields may differ."""
    dtype: DType
    """The dtype of its weights."""
    gradient_dtype: DType
    piece: range
    """The values that this process steps: all, unless the state is sharded."""
    cohort: int = 0
    layer: str = ""
    clocks: range = range(1)
    """Its rows in the `Counters`."""
    row_clocks: Array | None = None
    """Which of those each of its rows follows, if some were added later."""
    weights: AnyArray = None
    master: AnyArray = None
    average: AnyArray = None
    slots: Mapping[str, AnyArray] = {}
    state_dtype: DType | None = None
    key: str = ""
    """What keys its rounding noise, if not its name."""
    gather: Callable[[Array], Array] | None = None
    """If all processes step it together: gives a whole array from each one's piece."""
    encodings: tuple[str | None, ...] = ()
    """Each slot's encoding, if the state is bytes."""
    rounds_weights: bool = False
    """Whether bfloat16 weights are rounded stochastically."""
    speaks: bool = True
    """Whether this piece counts in sums over the processes. Another may hold the same."""
    device: Any = None
    """The `Device` that its arrays are on, if that may not be the engine's."""
    shards: tuple[range, ...] = ()
    """Each rank's piece, if the plan has an exchange. A piece is whole rows of the first axis in memory."""

    @property
    def seed(self) -> int:
        """The seed of its rounding noise."""
        return seed_of(self.key or self.name)

    def arrays(self) -> tuple[AnyArray, ...]:
        """Its arrays by stream, with None for one that is absent or arrives with each step."""
        return None, self.weights, self.master, self.average, *self.slots.values()

    def dtypes(self) -> tuple[DType | None, ...]:
        further = [None if x is None else widened(self.dtype) for x in (self.master, self.average)]
        slots: Sequence[DType | None] = (
            [BYTE if x in CODES else FLOAT32 for x in self.encodings]
            if any(self.encodings)
            else [self.state_dtype] * len(self.slots)
        )
        return self.gradient_dtype, self.dtype, *further, *slots

    def roundings(self) -> tuple[str | None, ...]:
        """By stream: one of `CODES`, "bfloat16" if it is rounded stochastically, or else None."""
        encodings = dict(enumerate(self.encodings, start=FIRST_SLOT))

        def of(stream: int, dtype: DType | None) -> str | None:
            if encodings.get(stream) in CODES:
                return encodings[stream]
            is_noisy = stream >= FIRST_SLOT or (stream == WEIGHTS and self.rounds_weights)
            return "bfloat16" if is_noisy and dtype is not None and is_bfloat16(dtype) else None

        return tuple(of(stream, dtype) for stream, dtype in enumerate(self.dtypes()))


class Counters(NamedTuple):
    """What an engine advances beside the targets' arrays."""

    counts: Array
    """The number of updates on each clock."""
    scalars: Array
    """The rule's scalars on each clock."""
    iteration: Array

    @classmethod
    def unread(cls) -> "Counters":
        """Placeholder counters, for a rule that reads none of them."""
        return cls(np.zeros(1, np.int64), np.zeros((1, 0)), np.zeros(1, np.int64))


class Recipe(NamedTuple):
    """What decides the maths of one target's step."""

    settings: Settings
    slots: tuple[str, ...]
    dtypes: tuple[DType | None, ...]
    writes_update: bool
    roundings: tuple[str | None, ...]

    @property
    def work_dtype(self) -> DType:
        return FLOAT64 if any(x is not None and x == FLOAT64 for x in self.dtypes) else FLOAT32

    def geometries(self, geometry: Geometry) -> list[Geometry]:
        """Each stream's geometry, for a parameter of this geometry."""
        slots = slots_of(self.settings.updater, geometry)
        return [geometry] * FIRST_SLOT + [slots[name].geometry for name in self.slots]

    def axes(self, shape: Shape) -> list[Axes]:
        return [axes_of(x.shape) for x in self.geometries(Geometry.ordered(shape))]

    def noise_offset(self, stream: int) -> int:
        """What is added to the seed of a stream's rounding noise."""
        if isinstance(self.settings.updater, TensorRule):  # their stored runs go on with these
            return ((stream << 56) + FIRST_SLOT * STREAM_STRIDE) % 2**64
        return stream * STREAM_STRIDE % 2**64


@dataclass(frozen=True)
class Plan:
    """What stays the same from step to step. An engine works on its arrays in place."""

    targets: Sequence[Target]
    counters: Counters
    checks: bool = True
    """Whether a step needs the verdict."""
    writes_update: bool = False
    """Write the update over the gradient, and leave the weights alone."""
    exchange: Exchange | None = None
    guard: Guard | None = None
    """The guard against spikes, if any. A whole step adds its norm to the guard's window."""
    takes_rows: dict[int, bool] = field(default_factory=dict)
    """Whether a target can have a sparse gradient, for those that have been given one."""

    def recipe(self, target: Target, settings: Settings) -> Recipe:
        return Recipe(
            settings,
            tuple(target.slots),
            target.dtypes(),
            self.writes_update,
            target.roundings(),
        )

    def counted(self, squares: Array) -> Array:
        """This process's part of a number for each target, in a sum over the processes."""
        return np.where([target.speaks for target in self.targets], squares, 0.0)

    def largest(self) -> float:
        """The largest number that the arithmetic of every target can hold."""
        wide = all(target.dtype == FLOAT64 for target in self.targets if not target.settings.frozen)
        return float(np.finfo(np.float64).max) if wide else LARGEST_FLOAT32


@dataclass(slots=True)  # quicker to make than a NamedTuple
class Values:
    """What one step is given beside its gradients."""

    settings: Sequence[Settings]
    """Each cohort's settings. It is the same object for as long as none of them changes."""
    scheduled: Array
    """A row for each cohort: its rate, then the value of each of its `cells_of`."""
    divided: float = 1.0
    """The scale of the gradients that the batch size divides."""
    undivided: float = 1.0
    """The scale of the others."""
    zero_gradients: bool = False
    """Clear the dense gradients, if the step goes ahead."""
    weights: Sequence[AnyArray] | None = None
    """The weights, for targets that have none of their own."""
    may_defer: bool = False
    """Whether the caller can go on before the outcome is known."""
    unless: AnyArray = None
    """An earlier step's verdict on the device. Where it is false, this step changes nothing either."""

    @property
    def largest_scale(self) -> float:
        return max(self.divided, self.undivided)

    def scale_of(self, target: Target) -> float:
        return self.divided if target.settings.divide_by_batch else self.undivided


@dataclass(slots=True)
class Outcome:
    """What a step reports: the gradients' norms, and whether it was applied."""

    norm: Value
    """The norm of all the scaled gradients. None if nothing needed it."""
    applied: Value
    squares: Array
    """Each raw gradient's sum of squares, if there is a norm. Valid until the next step."""
    later: "Callable[[], Outcome] | None" = None
    """Set if this outcome is provisional: it waits for the real one, and corrects the counters.

    If the plan checks, call it before the next step.
    """
    verdict: AnyArray = None
    """With `later`, the real value of `applied`, on the device."""


class Cell(NamedTuple):
    """A field whose value comes with each step, in the table of numbers."""

    field: str
    schedule: Schedule
    bounds: Bounds


def cells_of(settings: Settings) -> list[Cell]:
    """The scheduled fields of the rule, the penalties and the EMA, other than the learning rate."""
    return [
        Cell(name, value, bounds_of(type(config)).get(name, FROM_ZERO))
        for config in (settings.updater, *settings.regularization, settings.ema)
        if config is not None
        for name, value in vars(config).items()
        if isinstance(value, Schedule) and name != "learning_rate"
    ]


def with_scheduled(settings: Settings, row: Sequence[Value]) -> Settings:
    """The settings as the maths sees them, with a row of `Values.scheduled` put in."""
    values = iter(row[1:])
    rate = {"learning_rate": row[0]} if settings.updater.has_learning_rate else {}
    return replace(
        settings,
        updater=with_values(settings.updater, lambda _: next(values), **rate),
        regularization=tuple(
            with_values(penalty, lambda _: next(values)) for penalty in settings.regularization
        ),
        ema=settings.ema and with_values(settings.ema, lambda _: next(values)),
    )
