"""The contract of a rule: what it declares, and what follows from that."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, Self, TypeAlias

from updaters.arrays import Array, Order, Shape, as_shape
from updaters.config import registry
from updaters.config.base import Tagged
from updaters.config.schedule import Schedule, evaluate
from updaters.errors import ConfigError, suggest

if TYPE_CHECKING:
    from updaters.standalone.updater import GradientUpdater

# One element's worth of a quantity, or a whole array of them. It takes operators and numpy ufuncs.
Value: TypeAlias = Any


class Start(Enum):
    """A slot's initial value, where that is not a number."""

    WEIGHTS = "weights"


FROM_WEIGHTS = Start.WEIGHTS
Slots: TypeAlias = dict[str, float | Start]


class Clock(NamedTuple):
    """When a step happens."""

    t: Value
    """This parameter's own step number, 1 on its first step."""
    iteration: Value
    """The optimizer's count of earlier updates, 0 on the first."""


class RuleState:
    """A rule's slots and scalars as attributes. Assign to one to store it."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Value:
        raise ConfigError(
            f"the rule uses state.{name}, which is not among its slots() or scalars(). "
            f"{suggest(name, vars(self))}"
        )

    def _not_a_mapping(self, name: str, *value: Value) -> NoReturn:
        raise ConfigError(f"inside a rule, write state.{name} rather than state[{name!r}].")

    __getitem__ = __setitem__ = _not_a_mapping

    def __setattr__(self, name: str, value: Value) -> None:
        getattr(self, name)
        vars(self)[name] = value


class UpdaterConfig(Tagged):
    """An update rule and its settings. A subclass declares fields, `slots` and `update`."""

    _family: ClassVar[str] = "updater"
    _example = '{"type": "Adam", "learning_rate": 0.001}'
    # Rules that name the same family can take over each other's slots of the same names.
    _state_family: ClassVar[str | None] = None

    def slots(self) -> Mapping[str, Any]:
        """The arrays of state, in order, each with its initial value or `FROM_WEIGHTS`."""
        return {}

    def scalars(self) -> dict[str, float]:
        """The float64 numbers kept per parameter, each with its initial value."""
        return {}

    @abstractmethod
    def update(self, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        """The amount to subtract from the weight `w`, given its gradient `g`.

        Use operators, numpy ufuncs, `np.where`, `np.sum`, `np.mean` and `np.linalg.norm`.
        Scheduled fields hold this step's value.
        What does not depend on `w`, `g` or a slot is computed once per step, in float64.
        To assign a weight, return `w - new_weight`: the new weight is then stored exactly.
        """

    def evaluation_weight(self, w: Value, state: RuleState) -> Value:
        """The weight to evaluate the model at, for rules that train at another point."""
        return w

    def caught_up_weight(self, w: Value, state: RuleState, clock: Clock) -> Value:
        """The weight that steps with zero gradients would have led to, if that is a closed form."""
        return w

    def slot_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The shape of each slot for a parameter of this shape."""
        return dict.fromkeys(self.slots(), shape)

    def state_size(self, shape: int | Sequence[int]) -> int:
        """How many state values a parameter needs. Takes a count or a shape."""
        return sum(map(math.prod, self.slot_shapes(as_shape(shape, "state_size")).values()))

    @property
    def has_learning_rate(self) -> bool:
        return "learning_rate" in vars(self)

    def learning_rate_at(self, iteration: int = 0, epoch: int = 0) -> float:
        """The configured rate at that time, or NaN for a rule without one."""
        return evaluate(rate_of(self), iteration, epoch)

    def with_learning_rate(self, learning_rate: float | Schedule | Mapping[str, Any]) -> Self:
        """A copy with another rate or schedule."""
        if not self.has_learning_rate:
            raise ConfigError(f"{self.type} has no learning rate to set. Use a rule that has one.")
        return self.replace(learning_rate=learning_rate)

    def instantiate(
        self,
        view: Array | Mapping[str, Array] | None,
        initialize: bool,
        *,
        shape: int | Sequence[int] | None = None,
        order: Order = "C",
        params: Array | None = None,
        scalars: Mapping[str, float] | None = None,
    ) -> "GradientUpdater":
        """An updater whose state is the caller's memory: one flat view, or an array per slot.

        `initialize` fills the state with its initial values; otherwise it is kept, which resumes
        a run. `params` gives the weights to rules whose state starts at them. `scalars` resumes
        a rule that has any, from an earlier updater's `scalars`.
        """
        from updaters.standalone.instantiate import instantiate

        return instantiate(self, view, initialize, shape, order, params, scalars)


class TensorRule(UpdaterConfig):
    """A rule that needs a whole tensor. Its `update` gets numpy arrays and may use all of numpy.

    Override `slot_shapes` if a slot is not shaped like the parameter, or to refuse a shape.
    """


def gets_arrays(rule: UpdaterConfig) -> bool:
    """Whether its `update` takes real arrays. That of our own tensor rules can be traced instead."""
    return isinstance(rule, TensorRule) and not is_ours(rule)


def is_ours(rule: UpdaterConfig) -> bool:
    return type(rule).update.__module__.startswith("updaters.")


def sum_over_parameters(value: Value) -> Value:
    """Inside a rule: the sum of all of a value, over all parameters that have that type of rule.

    Those without a gradient are left out. The scalars of such a rule are the same for them all.
    """
    if not hasattr(value, "sum_over_parameters"):
        raise ConfigError(
            "sum_over_parameters takes a value of the step, inside a rule that is no TensorRule."
        )
    return value.sum_over_parameters()


def rate_of(rule: UpdaterConfig) -> float | Schedule:
    """The number or the schedule in its `learning_rate`, or NaN for a rule without one."""
    rate: float | Schedule = getattr(rule, "learning_rate", math.nan)
    return rate


def overrides(kind: type[UpdaterConfig], method: str) -> bool:
    return getattr(kind, method) is not getattr(UpdaterConfig, method)


def state_family(cls: type[UpdaterConfig]) -> str:
    return cls._state_family or cls.__name__ + ("" if registry.is_built_in(cls) else " of a user")
