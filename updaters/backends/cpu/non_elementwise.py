"""Steps the parameters that are not elementwise: by compiled passes, or else by the reference."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from updaters.arrays import Array
from updaters.backends.cpu import jobs
from updaters.backends.cpu.tables import Tables, Traced
from updaters.backends.reference.streams import flattened
from updaters.backends.reference.targets import Step
from updaters.step.gradients import Gradients
from updaters.step.plan import GRADIENT, AnyArray, Plan, Target, Values
from updaters.step.protocols import Device, Reduce
from updaters.step.trace import Trace

if TYPE_CHECKING:
    from updaters.backends.cpu.passes import Passes

# For each sparse gradient: its distinct rows, their values, and those as the kernels read them.
Sparse: TypeAlias = dict[int, tuple[Array, Array, AnyArray]]


class NonElementwise:
    """It keeps the `earlier` one's passes if only numbers have changed, as under a scheduler."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        tables: Tables,
        others: list[Traced],
        earlier: "NonElementwise | None",
    ) -> None:
        self._plan, self._device, self._tables = plan, device, tables
        self._indices = sorted(index for each in others for index in each.indices)
        # A shared sum needs all its parameters in one place.
        uncompiled = {
            recipe.settings.updater.type
            for indices, recipe, traced in others
            if traced is not None
            and traced.shares_sums
            and any(plan.targets[index].row_clocks is not None for index in indices)
        }
        compiled = [
            (index, recipe, traced)
            for indices, recipe, traced in others
            if traced is not None and recipe.settings.updater.type not in uncompiled
            for index in indices
            if _has_passes(plan.targets[index])
        ]
        self._traces = {index: traced for index, _, traced in compiled}
        self._code = [(index, traced.passes) for index, _, traced in compiled]
        self._passes: Passes | None = None
        self._inputs: dict[int, Array] = {}
        if earlier is not None and earlier._code == self._code:  # noqa: SLF001
            self._passes, self._inputs = earlier._passes, earlier._inputs  # noqa: SLF001
        for index, traced in self._traces.items():
            self._inputs.setdefault(index, np.empty(len(traced.inputs)))[:] = traced.inputs
        if compiled and self._passes is None:
            from updaters.backends.cpu import passes  # it takes a second to compile

            self._passes = passes.Passes(
                plan, tables, {i: (x, y, self._inputs[i]) for i, x, y in compiled}
            )

    @np.errstate(all="ignore")  # as in the compiled loops
    def step(
        self,
        gradients: Gradients,
        sparse: Sparse,
        values: Values,
        reduce: Reduce | None,
        drive: Callable[[Array, int], object],
    ) -> None:
        plan, device, tables = self._plan, self._device, self._tables
        left = (
            self._indices
            if len(self._traces) < len(self._indices)
            else sparse.keys() & self._traces.keys()
        )
        live = {}
        for index in left:
            gradient, geometry = gradients.arrays[index], plan.targets[index].geometry
            if gradient is None or _can_walk(
                self._traces.get(index), plan.targets[index], index in sparse
            ):
                continue
            tables.streams[index, GRADIENT] *= index not in self._traces
            rows, totals, _ = sparse.get(index, (None, None, None))
            live[index] = (
                flattened(gradient, geometry, device)
                if totals is None
                else device.from_host(totals),
                rows,
            )
        if self._passes is not None:
            self._passes.run(values, {index: x[0] for index, x in sparse.items()}, reduce, drive)
        if live or reduce is not None:
            scopes = tables.targets["scope"].tolist()
            Step(plan, device, values, scopes, np.sqrt(tables.norms)).take(live, reduce)
        for index in self._indices if values.zero_gradients else ():
            if gradients.arrays[index] is not None and index not in sparse:
                gradients.arrays[index][...] = 0


def _has_passes(target: Target) -> bool:
    takes_part = bool(target.piece) or target.gather is not None
    return bool(target.geometry.size) and takes_part and target.row_clocks is None


def _can_walk(traced: Trace | None, target: Target, is_sparse: bool) -> bool:
    return traced is not None and (not is_sparse or jobs.takes_rows(traced, target.geometry))
