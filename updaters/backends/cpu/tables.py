"""What the driver needs to know of a plan, as arrays of numbers and addresses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from updaters import arrays
from updaters.arrays import BYTE, Array, Shape
from updaters.backends.cpu import compiler, driver
from updaters.backends.cpu.intrinsics import YIELD_ADDRESS
from updaters.backends.cpu.spans import Work, is_coded, is_masked, mask_of
from updaters.config.blocks import Blocks
from updaters.config.matrix import takes_batches
from updaters.config.settings import Settings
from updaters.config.slots import slots_of
from updaters.config.updater import gets_arrays
from updaters.step.judge import scopes_of
from updaters.step.plan import FIRST_SLOT, AnyArray, Plan, Recipe, Target
from updaters.step.trace import Trace, trace

Address = Callable[[AnyArray], int]
_YIELD = np.array([[YIELD_ADDRESS, 0, 0]])


class Traced(NamedTuple):
    """The targets that share one recipe, and its trace."""

    indices: list[int]
    recipe: Recipe
    trace: Trace | None
    """None for a rule that takes arrays."""


class Tables:
    """A plan as the arrays of numbers and addresses that the compiled driver reads."""

    def __init__(self, plan: Plan, address: Address) -> None:
        self._plan = plan
        kinds: defaultdict[object, list[int]] = defaultdict(list)
        for index, x in enumerate(plan.targets):
            if not x.settings.frozen:  # a cohort's further arrays follow from these dtypes
                kinds[
                    x.cohort, x.dtype, x.state_dtype, x.encodings, tuple(x.slots), is_masked(x)
                ].append(index)
        self._kinds = list(kinds.values())
        """Targets that share a recipe."""
        self.targets = np.array([*map(_row, plan.targets, scopes_of(plan.targets))], driver.TARGET)
        self.streams = _addresses(plan.targets, address)
        self._masks = {i: mask_of(x) for i, x in enumerate(plan.targets) if is_masked(x)}
        for index, mask in self._masks.items():
            target = plan.targets[index]
            start = arrays.address(mask) - target.piece.start * mask.itemsize
            self.streams[index, len(target.arrays())] = start
        self.squares = np.zeros(len(plan.targets))
        self.norms = np.zeros(self.targets["scope"].max() + 1)
        self.settings: Sequence[Settings] = ()
        self._traces: dict[int, tuple[Settings, list[Traced]]] = {}

    def compile(self, settings: Sequence[Settings]) -> list[Traced]:
        """Point the elementwise targets at the code for their settings, and return the others."""
        traces: list[Traced] = []
        for kind, indices in enumerate(self._kinds):
            own = settings[self._plan.targets[indices[0]].cohort]
            if kind not in self._traces or self._traces[kind][0] is not own:
                self._traces[kind] = own, self._traced(indices, own)
            traces += self._traces[kind][1]
        kernels: list[compiler.Kernel] = []
        others = []
        for each in traces:
            indices, recipe, traced = each
            if traced is None or not traced.is_elementwise:
                self.targets["prelude"][indices] = self.targets["body"][indices] = 0
                others.append(each)
                continue
            kernel = compiler.kernel(recipe, traced, is_masked(self._plan.targets[indices[0]]))
            rows = np.array(indices)
            self.targets["prelude"][rows], self.targets["body"][rows] = kernel[:2]
            self.targets["recipe"][rows] = len(kernels)
            kernels.append(kernel)
        inputs = np.zeros(
            (len(kernels), max((len(kernel.inputs) for kernel in kernels), default=0))
        )
        for row, kernel in zip(inputs, kernels, strict=True):
            row[: len(kernel.inputs)] = kernel.inputs
        width = max((kernel.coefficients for kernel in kernels), default=0)
        coefficients = np.zeros((len(self._plan.counters.counts), width))
        window, deviations = self._plan.guard or (np.empty(0), 0.0)
        self._arrays = (
            self.targets, self.streams, self.squares, self.norms, inputs, coefficients,
            *self._plan.counters, window, np.array([deviations]),
        )  # fmt: skip
        self._index = np.concatenate([driver.index_of(*self._arrays), _YIELD])
        self.settings = settings
        return others

    def _traced(self, indices: list[int], settings: Settings) -> list[Traced]:
        first = self._plan.targets[indices[0]]
        recipe, masked = self._plan.recipe(first, settings), is_masked(first)
        if gets_arrays(settings.updater) or takes_batches(settings.updater):
            return [Traced(indices, recipe, None)]
        traces = {first.geometry.shape: trace(recipe, first.geometry.shape, masked)}
        if not traces[first.geometry.shape].reads_shape:
            return [Traced(indices, recipe, *traces.values())]
        by_shape: defaultdict[Shape, list[int]] = defaultdict(list)
        for index in indices:
            by_shape[self._plan.targets[index].geometry.shape].append(index)
        return [
            Traced(own, recipe, traces.get(shape) or trace(recipe, shape, masked))
            for shape, own in by_shape.items()
        ]

    def index(self, work: Work) -> Array:
        """The driver's `index`. It holds addresses, so `work` must outlive its use."""
        return np.concatenate([driver.index_of(*work[:3]), self._index])


def _row(target: Target, scope: int) -> tuple[int, ...]:
    """A row of `driver.TARGET`, before its code is compiled."""
    frozen, dtype = target.settings.frozen, target.gradient_dtype
    measure, clocks = 0 if frozen else compiler.sum_of_squares(dtype), target.clocks
    return (
        0, 0, measure, 0, target.cohort, clocks.start, clocks.stop, scope,
        target.settings.divide_by_batch, target.seed, dtype.itemsize,
    )  # fmt: skip


def _addresses(targets: Sequence[Target], address: Address) -> Array:
    """Where each stream's element 0 is, or would be if this process held the whole parameter."""
    width = FIRST_SLOT + max(len(target.slots) for target in targets) + 2  # a mask, and a width
    table = np.zeros((len(targets), width), np.int64)
    for row, target in zip(table, targets, strict=True):
        streams, start = target.arrays(), target.piece.start
        skipped = [0 if x is None else start * x.itemsize for x in streams]
        if start and target.slots:
            slots = slots_of(target.settings.updater, target.geometry).values()
            for stream, slot in enumerate(slots, start=FIRST_SLOT):
                if slot.geometry != target.geometry:  # it is whole
                    skipped[stream] = 0
                elif target.dtypes()[stream] == BYTE:
                    skipped[stream] = Blocks.of(target.geometry).offset(start)
        row[: len(streams)] = [
            0 if x is None else address(x) - y for x, y in zip(streams, skipped, strict=True)
        ]
        if is_coded(target):
            row[len(streams) + is_masked(target)] = Blocks.of(target.geometry).width
    return table
