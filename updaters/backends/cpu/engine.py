"""Runs a plan: notes where a step's gradients lie, and calls the driver."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from updaters.backends.cpu import driver, spans, threads
from updaters.backends.cpu.driver import APPLY, CHECK, MEASURE, SYNC_SIZE, ZERO_GRADIENTS
from updaters.backends.cpu.rows import summed
from updaters.backends.cpu.tables import Address, Tables
from updaters.backends.reference.target import flattened, step_target
from updaters.config.updater import TensorRule
from updaters.process import get_num_threads
from updaters.step.gradients import Gradients
from updaters.step.plan import GRADIENT, WEIGHTS, Outcome, Plan, Values
from updaters.step.protocols import Device, Reduce


class CpuEngine:
    """`borrow` offers another library's threads, to use in place of our own."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        address: Address,
        borrow: Callable[[], threads.OpenMpThreads | None] = lambda: None,
    ) -> None:
        self._plan, self._device, self._address, self._borrow = plan, device, address, borrow
        self._tables = Tables(plan, address)
        self._dense = [spans.dense(index, target) for index, target in enumerate(plan.targets)]
        self._dense_work = spans.bundle(self._dense)
        measures = plan.checks or len(self._tables.norms) > 1
        self._flags = APPLY | MEASURE * measures | CHECK * plan.checks
        self._whole_tensors = [
            index
            for index, target in enumerate(plan.targets)
            if isinstance(target.settings.updater, TensorRule) and not target.settings.frozen
        ]
        self._largest = plan.largest()
        self.indivisible = not self._whole_tensors
        self._remembered: Gradients | None = None

    def step(self, gradients: Gradients, values: Values, reduce: Reduce | None = None) -> Outcome:
        tables, work = self._tables, self._dense_work
        if values.settings is not tables.settings:
            tables.compile(values.settings)
            self._dense_index = tables.index(work)
        if gradients is not self._remembered:
            work, _kept_alive = self._point_at(gradients)
        if values.weights is not None:
            tables.streams[:, WEIGHTS] = [
                0 if weights is None else self._address(weights) for weights in values.weights
            ]
        flags = self._flags | ZERO_GRADIENTS * values.zero_gradients
        if reduce is not None and flags & MEASURE:
            self._drive(flags & ~APPLY, values, work)
            tables.squares[:] = reduce(tables.squares)
            flags &= ~MEASURE
        norm, applied = self._drive(flags, values, work)
        if applied and self._whole_tensors:
            self._step_whole_tensors(gradients, values)
        return Outcome(norm if self._flags & MEASURE else None, applied, tables.squares)

    def _point_at(self, gradients: Gradients) -> tuple[spans.Work, list[Any]]:
        """The spans of these gradients, and the arrays that were made on the way."""
        targets, address, made = self._plan.targets, self._address, []
        # An empty array may have no address, but it counts as a gradient.
        addresses = [0 if x is None else address(x) or 1 for x in gradients.arrays]
        work = self._dense_work
        if gradients.rows:
            own = {index: self._dense[index] for index, at in enumerate(addresses) if at}
            for index, listed in gradients.rows.items():
                rows, totals = summed(listed, self._device.to_host(gradients.arrays[index]))
                made.append(self._device.from_host(targets[index].geometry.flatten(totals)))
                addresses[index] = address(made[-1]) or 1
                own[index] = spans.sparse(index, targets[index], rows)
            work = spans.bundle([*own.values()])
        self._remembered = None
        self._tables.streams[:, GRADIENT] = addresses
        if gradients.buffer is not None:
            self._remembered = gradients
        return work, made

    def _drive(self, flags: int, values: Values, work: spans.Work) -> tuple[float, bool]:
        index = self._dense_index if work is self._dense_work else self._tables.index(work)
        # A helper that wakes late still reads its call's counters, so each call has its own.
        arguments = (
            np.zeros(SYNC_SIZE, np.int64), values.divided, values.undivided, self._largest,
            values.scheduled, index,
        )  # fmt: skip
        if not work.most_helpers:
            return driver.call_step(flags, *arguments)
        if (borrowed := self._borrow()) is not None:
            from updaters.backends.cpu import openmp

            return openmp.step(borrowed, (flags, *arguments))
        helpers = min(work.most_helpers, get_num_threads() - 1)
        threads.call_on_helpers(driver.call_step, (flags | driver.HELPER, *arguments), helpers)
        return driver.call_step(flags, *arguments)

    @np.errstate(all="ignore")  # as in the compiled loops
    def _step_whole_tensors(self, gradients: Gradients, values: Values) -> None:
        for index in self._whole_tensors:
            if (gradient := gradients.arrays[index]) is None:
                continue
            flat = flattened(gradient, self._plan.targets[index].geometry, self._device)
            norm = math.sqrt(self._tables.norms[self._tables.targets["scope"][index]])
            step_target(self._plan, self._device, index, flat, None, values, norm)
            if values.zero_gradients:
                flat[...] = 0
