"""Runs a plan: notes where a step's gradients lie, and calls the driver."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from updaters.arrays import Array
from updaters.backends.cpu import driver, spans, threads
from updaters.backends.cpu.driver import APPLY, CALL, CHECK, MEASURE, SYNC_SIZE, ZERO_GRADIENTS
from updaters.backends.cpu.non_elementwise import NonElementwise, Sparse
from updaters.backends.cpu.rows import summed
from updaters.backends.cpu.tables import Address, Tables
from updaters.config.settings import Settings
from updaters.process import get_num_threads
from updaters.step.gradients import Gradients
from updaters.step.judge import Verdict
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
        self._largest = plan.largest()
        self._remembered: Gradients | None = None
        self._others: NonElementwise | None = None
        self.indivisible = False

    def ready(self, settings: Sequence[Settings]) -> None:
        if settings is not self._tables.settings:
            others = self._tables.compile(settings)
            self._dense_index = self._tables.index(self._dense_work)
            self._others = (
                NonElementwise(self._plan, self._device, self._tables, others, self._others)
                if others
                else None
            )
            self.indivisible = not others

    def repoint(self, indices: Sequence[int]) -> None:
        for index in indices:
            target = self._plan.targets[index]
            skipped = target.piece.start * target.dtype.itemsize
            self._tables.streams[index, WEIGHTS] = self._address(target.weights) - skipped

    def measure(self, gradients: Gradients, values: Values) -> Array:
        self._run(MEASURE, gradients, values, None)
        return self._tables.squares

    def apply(
        self, gradients: Gradients, values: Values, verdict: Verdict, reduce: Reduce | None = None
    ) -> None:
        self._tables.norms[:] = verdict.norms**2  # a square's root is exactly what was squared
        self._run(APPLY | driver.GIVEN_NORMS, gradients, values, reduce)

    def step(self, gradients: Gradients, values: Values, reduce: Reduce | None = None) -> Outcome:
        """In one compiled call, unless other ranks have a part of the norms."""
        return self._run(self._flags, gradients, values, reduce)

    def _run(
        self, flags: int, gradients: Gradients, values: Values, reduce: Reduce | None
    ) -> Outcome:
        tables, work = self._tables, self._dense_work
        sparse: Sparse = {}
        if values.settings is not tables.settings:
            self.ready(values.settings)
        if gradients is not self._remembered:
            work, sparse = self._point_at(gradients)
        if values.weights is not None:
            tables.streams[:, WEIGHTS] = [
                0 if weights is None else self._address(weights) for weights in values.weights
            ]
        index = self._dense_index if work is self._dense_work else tables.index(work)
        flags |= ZERO_GRADIENTS * values.zero_gradients
        if reduce is not None and flags & MEASURE:
            self._drive(flags & ~APPLY, values, index, work.most_helpers)
            tables.squares[:] = reduce(self._plan.counted(tables.squares))
            flags &= ~MEASURE
        norm, applied = self._drive(flags, values, index, work.most_helpers)
        if applied and self._others is not None:
            self._others.step(gradients, sparse, values, reduce, partial(self._drive, CALL, values))
        return Outcome(norm if self._flags & MEASURE else None, applied, tables.squares)

    def _point_at(self, gradients: Gradients) -> tuple[spans.Work, Sparse]:
        """The spans of these gradients, and the sparse ones with their repeated rows summed."""
        targets, address = self._plan.targets, self._address
        made: Sparse = {}
        # An empty array may have no address, but it counts as a gradient.
        addresses = [0 if x is None else address(x) or 1 for x in gradients.arrays]
        work = self._dense_work
        if gradients.rows:
            own = {index: self._dense[index] for index, at in enumerate(addresses) if at}
            for index, listed in gradients.rows.items():
                rows, totals = summed(listed, self._device.to_host(gradients.arrays[index]))
                flat = self._device.from_host(targets[index].geometry.flatten(totals))
                made[index] = np.ascontiguousarray(rows), totals, flat
                addresses[index] = address(flat) or 1
                is_elementwise = self._tables.targets["body"][index]
                own[index] = (
                    spans.sparse(index, targets[index], rows)
                    if is_elementwise
                    else spans.to_measure(index, totals.size)
                )
            work = spans.bundle([*own.values()])
            if any(spans.rows_share_blocks(targets[index]) for index in gradients.rows):
                work = work._replace(most_helpers=0)
        self._remembered = None
        self._tables.streams[:, GRADIENT] = addresses
        if gradients.buffer is not None:
            self._remembered = gradients
        return work, made

    def _drive(self, flags: int, values: Values, index: Array, helpers: int) -> tuple[float, bool]:
        # A helper that wakes late still reads its call's counters, so each call has its own.
        arguments = (
            np.zeros(SYNC_SIZE, np.int64), values.divided, values.undivided, self._largest,
            values.scheduled, index,
        )  # fmt: skip
        if not helpers:
            return driver.call_step(flags, *arguments)
        if (borrowed := self._borrow()) is not None:
            from updaters.backends.cpu import openmp

            return openmp.step(borrowed, (flags, *arguments))
        helpers = min(helpers, get_num_threads() - 1)
        threads.call_on_helpers(driver.call_step, (flags | driver.HELPER, *arguments), helpers)
        return driver.call_step(flags, *arguments)
