"""The two things that a back end provides."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from updaters.arrays import Array, DType
from updaters.config.settings import Settings
from updaters.step.gradients import Gradients
from updaters.step.judge import Verdict
from updaters.step.plan import AnyArray, Outcome, Plan, Values

# Adds a small float64 array up over the processes.
Reduce: TypeAlias = Callable[[Array], Array]


class Engine(Protocol):
    """Runs a plan. It keeps nothing that could not be made again from that."""

    indivisible: bool
    """Whether a step changes everything in one compiled call, which no signal can split."""

    def ready(self, settings: Sequence[Settings]) -> None:
        """Get ready to step by these, which decides `indivisible`."""

    def repoint(self, indices: Sequence[int]) -> None:
        """Note that these targets of the plan were replaced by ones whose weights lie elsewhere."""

    def measure(self, gradients: Gradients, values: Values) -> AnyArray:
        """The first half of a step: each raw gradient's sum of squares. It changes nothing."""

    def apply(
        self, gradients: Gradients, values: Values, verdict: Verdict, reduce: Reduce | None = None
    ) -> None:
        """The second half: count a step, and update each target that has a gradient.

        The iteration advances no later than anything else changes.
        """

    def step(self, gradients: Gradients, values: Values, reduce: Reduce | None = None) -> Outcome:
        """Both halves, with `judge` between them."""


class Arithmetic(Protocol):
    """As much of a device as the maths of a step needs."""

    @property
    def namespace(self) -> Any:
        """Its functions, as the array API standard names them."""

    def dtype(self, dtype: DType) -> Any:
        """The namespace's own form of a numpy dtype."""

    def from_host(self, array: Array) -> AnyArray:
        """The array on this device, sharing its memory where that is possible."""

    def to_host(self, array: AnyArray) -> Array:
        """The array in numpy, sharing its memory where that is possible."""

    def adopt(self, array: AnyArray) -> AnyArray:
        """An array of the namespace, moved here if it is on another device."""

    def in_float64(self, array: AnyArray) -> AnyArray:
        """The array in float64. It moves to the host if this device has no float64."""


class Device(Arithmetic, Protocol):
    """Where a step's arrays are."""

    def zeros(self, size: int, dtype: DType) -> AnyArray: ...

    def count_up(self, size: int) -> AnyArray:
        """0, 1, 2 and so on, as int32."""

    def as_rows(self, arrays: Sequence[AnyArray]) -> AnyArray | None:
        """One view of flat arrays from one buffer, if they lie at equal distances."""

    def spread(self, rows: AnyArray, arrays: Sequence[AnyArray]) -> None:
        """Copy each row into its flat array."""

    def engine(self, plan: Plan) -> Engine: ...
