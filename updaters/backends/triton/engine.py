"""Runs a plan by launches whose number does not grow with its targets."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from updaters.arrays import FLOAT64
from updaters.backends.reference.engine import ReferenceEngine
from updaters.backends.triton import layout, sample
from updaters.backends.triton.layout import Fused, Launches
from updaters.backends.triton.writer import COUNT, GRADIENT_AT, ITERATION, NOW_SIZE, SCALE, Source
from updaters.config.matrix import takes_batches
from updaters.config.settings import Settings
from updaters.errors import warn
from updaters.step import sharing
from updaters.step.gradients import Gradients
from updaters.step.judge import Verdict
from updaters.step.plan import AnyArray, Outcome, Plan, Recipe, Values, cells_of
from updaters.step.protocols import Reduce
from updaters.step.trace import Trace, trace

if TYPE_CHECKING:
    from updaters.backends.torch import TorchDevice

_trusted: set[tuple[object, Source]] = set()
_warned: set[str] = set()


class TritonEngine:
    """Fused kernels, with a reference engine beside them.

    The reference steps sparse gradients, added rows, matrix rules and sums across ranks. It steps
    everything if the kernels cannot be trusted.
    """

    indivisible = False

    def __init__(self, plan: Plan, device: "TorchDevice", *, is_sample: bool = False) -> None:
        self._plan, self._device, self._is_sample, self.is_fused = plan, device, is_sample, True
        self._plain = ReferenceEngine(plan, device, device.fetch)
        self._settings: Sequence[Settings] = ()
        self._traces: dict[object, tuple[Settings, Recipe, Trace]] = {}
        self._code: object = None
        self._first_clocks = [target.clocks.start for target in plan.targets]
        self._one = device.zeros(1, FLOAT64) + 1
        self._measuring = layout.measuring(plan, device) if self._plain.measures else None
        self._adding_up = layout.adding_up(self._plain.scope_starts, device)
        self._uploaded: tuple[Gradients, Values, list[AnyArray]] | None = None
        """The step that the device's table is for, and the gradients that it points to."""

    def ready(self, settings: Sequence[Settings]) -> None:
        if settings is self._settings or not self.is_fused:
            return
        fused = self._fused(settings)
        code = [(index, x.fields, x.trace.passes) for index, x in fused.items()]
        if code != self._code:
            self._stepping, self._code = layout.stepping(self._plan, fused, self._device), code
            self._is_left = np.array([x not in fused for x in range(len(self._plan.targets))])
            kinds = {x.recipe.settings.updater.type for x in fused.values() if x.trace.shares_sums}
            self._sharing = [sharing.clocks_sharing(self._plan, kind) for kind in sorted(kinds)]
            self._compile(settings, fused)
        self._settings = settings

    def repoint(self, indices: Sequence[int]) -> None:
        """The launches hold addresses, so the next step lays them out again."""
        self._settings, self._code = (), None

    @property
    def launches(self) -> list[layout.Launch]:
        """The kernel launches of one step."""
        measuring = [] if self._measuring is None else [self._measuring, self._adding_up]
        return [launch for each in (*measuring, self._stepping) for launch in each.all]

    def _fused(self, settings: Sequence[Settings]) -> dict[int, Fused]:
        """The targets that kernels can step, with where their numbers lie in the step's table.

        That has a row for each target, then the traces' inputs, then the schedules.
        """
        plan, found, left = self._plan, {}, set()
        for index, target in enumerate(plan.targets):
            own = settings[target.cohort]
            if target.settings.frozen or takes_batches(own.updater):
                continue
            key = target.cohort, target.geometry.shape, target.dtypes(), target.encodings
            if key not in self._traces or self._traces[key][0] is not own:
                recipe = plan.recipe(target, own)
                self._traces[key] = own, recipe, trace(recipe, target.geometry.shape)
            traced = self._traces[key][2]
            is_whole = target.gather is None and target.geometry.size > 0
            if target.row_clocks is None and (is_whole or traced.is_elementwise):
                found[index] = key
            elif traced.shares_sums:  # such a sum needs all its parameters in one place
                left.add(own.updater.type)
        starts, inputs = {}, list[float]()
        for key in dict.fromkeys(found.values()):
            starts[key] = NOW_SIZE * len(plan.targets) + len(inputs)
            inputs += self._traces[key][2].inputs
        self._inputs, end = np.array(inputs), NOW_SIZE * len(plan.targets) + len(inputs)
        self._row_length = 1 + max(len(cells_of(x)) for x in settings if not x.frozen)
        fused = {}
        for index, key in found.items():
            (own, recipe, traced), target = self._traces[key], plan.targets[index]
            fields = {
                "input": starts[key],
                "scheduled": end + target.cohort * self._row_length,
                "scalar": target.clocks.start * plan.counters.scalars.shape[1],
                "scope": self._plain.scopes[index],
            }
            if own.updater.type not in left:
                fused[index] = Fused(recipe, traced, fields)
        return fused

    def _compile(self, settings: Sequence[Settings], fused: dict[int, Fused]) -> None:
        """Compile and check new kernels before anything changes, so that the reference can take over."""
        new = [x for x in self.launches if (self._device, x.source) not in _trusted]
        if not new or self._is_sample:
            return
        try:
            self._ints = self._one.view(torch.int64)
            self._launch(new, self._one, self._one, self._one, only_compile=True)
            if _tries_samples():
                sample.check(self._plan, settings, fused, self._device, _of_a_sample)
        except Exception as error:  # Triton's own have no common base
            self.is_fused = False
            reason = f"{type(error).__name__}: {str(error).strip()[-300:]}"
            if not _warned:
                _warned.add(reason)
                warn(
                    f"the fused kernels cannot be used on {self._device}, so steps are slower. {reason}"
                )
        else:
            _trusted.update((self._device, x.source) for x in new)

    def _launch(
        self, launches: Sequence[layout.Launch], *arrays: AnyArray, only_compile: bool = False
    ) -> None:
        """Launch the kernels. `arrays` are the norms, the scalars and the verdict."""
        from updaters.backends.triton import kernels

        place, tables = self._device.place, (self._ints, self._ints.view(torch.float64))
        context: Any = torch.cuda.device(place) if place.type == "cuda" else nullcontext()
        with context:
            for source, tiles, jobs in launches:
                programs = 0 if only_compile else len(tiles)
                kernels.launch(source, programs, tiles, jobs, *tables, *arrays)

    def _run(self, launches: Launches, *arrays: AnyArray) -> AnyArray:
        self._launch(launches.all, *(arrays or [self._one] * 3))
        return launches.room

    def step(self, gradients: Gradients, values: Values, reduce: Reduce | None = None) -> Outcome:
        self.ready(values.settings)
        if not self.is_fused:
            return self._plain.step(gradients, values, reduce)
        return self._plain.step_with(self, self._by_scope, gradients, values, reduce)

    def measure(self, gradients: Gradients, values: Values) -> AnyArray:
        if not self.is_fused or self._measuring is None:
            return self._plain.measure(gradients, values)
        self._upload(gradients, values)
        self._measuring.room.zero_()
        squares = self._run(self._measuring)[: len(self._plan.targets)]
        if not gradients.rows:
            return squares
        sparse = [x if i in gradients.rows else None for i, x in enumerate(gradients.arrays)]
        return squares + self._plain.measure(Gradients(sparse, gradients.rows), values)

    def _by_scope(self, scaled: AnyArray) -> AnyArray:
        torch.index_select(
            scaled, 0, self._plain.scope_order, out=self._adding_up.room[: len(scaled)]
        )
        return self._run(self._adding_up)[len(scaled) :]

    def apply(
        self, gradients: Gradients, values: Values, verdict: Verdict, reduce: Reduce | None = None
    ) -> None:
        if not self.is_fused:
            return self._plain.apply(gradients, values, verdict, reduce)
        if not (self._uploaded and self._uploaded[0] is gradients and self._uploaded[1] is values):
            self._upload(gradients, values)
        left, put = self._present & (self._is_left | ~self._is_dense), self._device.from_host
        with self._plain.counting(self._present, values, verdict) as step:
            step.take(self._plain.live(gradients, left), reduce)
            step.begin_storing()
            for clocks in self._sharing:
                sharing.hand_to_newcomers(step.plan, clocks, put)
            if self._sharing:  # a parameter without a gradient leaves its parts as they were
                self._stepping.room.zero_()
            go = self._one if verdict.goes_ahead is None else verdict.goes_ahead.double()
            scalars = step.plan.counters.scalars
            self._run(
                self._stepping, step.norms, scalars if math.prod(scalars.shape) else self._one, go
            )
            for clocks in self._sharing:
                stepped = set(np.compress(self._is_dense, self._first_clocks).tolist())
                sharing.hand_to_the_idle(step.plan, clocks, stepped, put)
        self._uploaded = None

    def _upload(self, gradients: Gradients, values: Values) -> None:
        """All that differs from step to step goes to the device as one table."""
        self._present = self._plain.present(gradients)
        self._is_dense = self._present.copy()
        self._is_dense[[*gradients.rows]] = False
        held = [*map(self._device.adopt, compress(gradients.arrays, self._is_dense))]
        now, counters = np.zeros((len(self._present), NOW_SIZE), np.int64), self._plan.counters
        # An empty array may have no address, but it counts as a gradient.
        now[self._is_dense, GRADIENT_AT] = [x.data_ptr() or 1 for x in held]
        now[:, COUNT] = counters.counts[self._first_clocks] + 1
        floats = now.view(FLOAT64)
        floats[:, SCALE] = self._plain.scales(values)
        floats[:, ITERATION] = counters.iteration[0]
        rest = np.concatenate([self._inputs, values.scheduled[:, : self._row_length].ravel()])
        self._ints = self._device.from_host(np.concatenate([now.ravel(), rest.view(np.int64)]))
        self._uploaded = gradients, values, held


def _tries_samples() -> bool:
    """Whether to check kernels on a sample. The interpreter compiles nothing that could be wrong."""
    from updaters.backends.triton import kernels

    return not kernels.IS_INTERPRETED


def _of_a_sample(plan: Plan, device: "TorchDevice") -> TritonEngine:
    return TritonEngine(plan, device, is_sample=True)
