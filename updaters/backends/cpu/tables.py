"""What the driver needs to know of a plan, as arrays of numbers and addresses."""

from collections.abc import Callable, Sequence

import numpy as np

from updaters import arrays
from updaters.arrays import Array
from updaters.backends.cpu import compiler, driver
from updaters.backends.cpu.intrinsics import YIELD_ADDRESS
from updaters.backends.cpu.spans import Work, is_masked, mask_of
from updaters.config.settings import Settings
from updaters.config.updater import TensorRule
from updaters.step.clipping import scopes_of
from updaters.step.plan import FIRST_SLOT, DeviceArray, Plan, Target
from updaters.step.rounding import seed_of

Address = Callable[[DeviceArray], int]


class Tables:
    def __init__(self, plan: Plan, address: Address) -> None:
        self._plan = plan
        self._examples: list[Target] = []  # a target of each recipe
        recipes: dict[object, int] = {}
        rows = []
        for target, scope in zip(plan.targets, scopes_of(plan.targets), strict=True):
            key = (
                target.cohort,
                target.settings.frozen,
                target.dtypes(),
                tuple(target.slots),
                is_masked(target),
            )
            if key not in recipes:
                recipes[key] = len(recipes)
                self._examples.append(target)
            rows.append(_row(target, recipes[key], scope))
        self.targets = np.array(rows, driver.TARGET)
        self.streams = _addresses(plan.targets, address)
        self._masks = {i: mask_of(x) for i, x in enumerate(plan.targets) if is_masked(x)}
        for index, mask in self._masks.items():
            target = plan.targets[index]
            start = arrays.address(mask) - target.piece.start * mask.itemsize
            self.streams[index, len(target.arrays())] = start
        self.squares = np.zeros(len(rows))
        self.norms = np.zeros(self.targets["scope"].max() + 1)
        self.settings: Sequence[Settings] = ()
        self._kernels: dict[int, tuple[Settings, compiler.Kernel]] = {}

    def compile(self, settings: Sequence[Settings]) -> None:
        """Point each target at the code for its cohort's settings."""
        for recipe, target in enumerate(self._examples):
            own = settings[target.cohort]
            if target.settings.frozen or isinstance(own.updater, TensorRule):
                continue
            if recipe not in self._kernels or self._kernels[recipe][0] is not own:
                self._kernels[recipe] = (
                    own,
                    compiler.kernel(self._plan.recipe(target, own), is_masked(target)),
                )
        kernels = {recipe: kernel for recipe, (_, kernel) in self._kernels.items()}
        code = np.zeros((len(self._examples), 2), np.int64)
        inputs = np.zeros((len(code), max((len(k.inputs) for k in kernels.values()), default=0)))
        for recipe, kernel in kernels.items():
            code[recipe] = kernel.prelude, kernel.body
            inputs[recipe, : len(kernel.inputs)] = kernel.inputs
        self.targets["prelude"], self.targets["body"] = code[self.targets["recipe"]].T
        width = max((kernel.coefficients for kernel in kernels.values()), default=0)
        coefficients = np.zeros((len(self._plan.counters.counts), width))
        self._arrays = (
            self.targets, self.streams, self.squares, self.norms, inputs, coefficients,
            *self._plan.counters,
        )  # fmt: skip
        self._index = np.vstack([driver.index_of(*self._arrays), [YIELD_ADDRESS, 0, 0]])
        self.settings = settings

    def index(self, work: Work) -> Array:
        """The driver's `index`. It holds addresses, so `work` must outlive its use."""
        return np.concatenate([driver.index_of(*work[:3]), self._index])


def _row(target: Target, recipe: int, scope: int) -> tuple[int, ...]:
    """A row of `driver.TARGET`, before its code is compiled."""
    frozen, dtype = target.settings.frozen, target.gradient_dtype
    fields = {
        "sum_of_squares": 0 if frozen else compiler.sum_of_squares(dtype),
        "recipe": recipe,
        "cohort": target.cohort,
        "first_clock": target.clocks.start,
        "end_clock": target.clocks.stop,
        "scope": scope,
        "divide_by_batch": target.settings.divide_by_batch,
        "seed": seed_of(target.key or target.name),
        "gradient_itemsize": dtype.itemsize,
    }
    return tuple(fields.get(name, 0) for name in driver.TARGET.names or ())


def _addresses(targets: Sequence[Target], address: Address) -> Array:
    """Where each stream's element 0 is, or would be if this process held the whole parameter."""
    width = FIRST_SLOT + max(len(target.slots) for target in targets) + 1  # and one for a mask
    table = np.zeros((len(targets), width), np.int64)
    for row, target in zip(table, targets, strict=True):
        streams = target.arrays()
        row[: len(streams)] = [
            0 if x is None else address(x) - target.piece.start * x.itemsize for x in streams
        ]
    return table
