"""One call of `step`: checks, accumulation, the update, and what to do about a NaN."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from updaters.arrays import Array, DType, Footprint, address, check_writable, widened
from updaters.backends.cpu.engine import APPLY, MEASURE, REFUSE_NONFINITE, ZERO_GRADIENTS, Engine
from updaters.backends.cpu.threads import OpenMpTeam
from updaters.config.fields import to_number
from updaters.errors import ConfigError, GradientError, brief, suggest
from updaters.process import uninterrupted
from updaters.step.gradients import Gradients, locate
from updaters.step.sparse import added
from updaters.step.target import Target
from updaters.training.accumulator import Accumulator
from updaters.training.report import StepReport
from updaters.training.run import Run


class Stepper:
    """Holds addresses of the run's arrays, so it is made anew when those are replaced."""

    execute = staticmethod(Engine.run)

    def __init__(self, run: Run, gradient_dtype: DType | None = None) -> None:
        self.run = run
        config, buffers, clocks = run.layout.config, run.buffers, run.clocks
        accumulates, given = config.accumulate > 1, gradient_dtype or buffers.dtype
        targets = list(_targets(run, widened(buffers.dtype) if accumulates else given))
        self.engine = Engine(
            targets, (clocks.counts, clocks.scalars, run.iteration), ema=config.ema
        )
        self._accumulator = Accumulator(run, targets, given) if accumulates else None
        self._checks = 0 if config.on_nonfinite == "ignore" else MEASURE | REFUSE_NONFINITE
        self._flags = APPLY | self._checks | (MEASURE if self.engine.clips_by_norm else 0)
        self._written = Footprint(flat for name, flat in buffers.flat.items() if name != "grads")
        grads = buffers.flat["grads"]
        starts = np.array([place.params.start for place in run.layout.values()], np.int64)
        self._own = Gradients(address(grads) + starts * grads.itemsize, {})

    def run_on(self, team: OpenMpTeam | None) -> None:
        self.engine.team = team
        if self._accumulator is not None:
            self._accumulator.engine.team = team

    def step(self, grads: Any, batch_size: Any, grad_scale: Any, zero_grads: bool) -> StepReport:
        examples, unscale = factors(batch_size, grad_scale)
        if grads is None:
            report = self.advance(self._own, 1, examples, unscale, ZERO_GRADIENTS * zero_grads)
            if zero_grads and report.skipped:
                self.run.buffers.flat["grads"][:] = 0
            return report
        if type(grads) is Gradients:  # from an adapter that has found them itself
            return self.advance(grads, 1, examples, unscale, 0)
        given = self.by_index(grads).items()
        gradients = locate(self.engine.targets, given, self.run.buffers.dtype, self._written)
        to_clear = to_be_cleared(grads) if zero_grads else ()
        report = self.advance(gradients, 1, examples, unscale, 0)
        for array in to_clear:
            array[...] = 0
        return report

    def by_index(self, grads: Any) -> dict[int, Any]:
        """The gradients by position. Those given under two names of one parameter are summed."""
        if not isinstance(grads, Mapping):
            raise GradientError(
                f"expected a mapping from names to gradients, got {brief(grads)}. "
                "Or fill opt.grads and call step()."
            )
        layout, buffers = self.run.layout, self.run.buffers
        found: dict[int, Any] = {}
        for name, gradient in grads.items():
            place = layout._placements.get(layout.tied.get(name) or name)
            if place is None:
                hint = suggest(name, layout)
                raise GradientError(
                    f"got a gradient for {brief(name)}, which is no parameter. {hint}"
                )
            if gradient is None:
                continue
            if (earlier := found.get(place._index)) is not None:
                if gradient is earlier and np.may_share_memory(gradient, buffers.flat["grads"]):
                    continue  # opt.grads holds the sum already, under both names
                where = f"the gradient of {name!r}"
                gradient = added(earlier, gradient, buffers.dtype, place.shape, where)
            found[place._index] = gradient
        return found

    def advance(
        self, gradients: Gradients, count: int, examples: float, unscale: float, zero: int
    ) -> StepReport:
        """Step from the sum of `count` gradients, which together cover `examples` examples."""
        if self._accumulator is None:
            return self._update(gradients, zero, unscale / examples, unscale / count)
        run, accumulator = self.run, self._accumulator
        # A schedule that fails must do so before the gradient is added.
        run.rates.at(run.iteration.item(), run.epoch)
        self.engine.read_schedules(run.epoch)
        with uninterrupted():
            flags = APPLY | self._checks | zero
            norm = self.execute(
                accumulator.engine, gradients, flags, *accumulator.rates, 0, unscale, unscale
            )
            if self._checks and not math.isfinite(norm):
                return self._refuse(accumulator.engine.nonfinite_error(), norm)
            window = run.window
            window.add(gradients, count, examples)
            if window.calls < run.layout.config.accumulate:
                return StepReport(
                    norm / examples if self._checks else None, False, run.iteration.item(), False
                )
            report = None
            try:
                report = self._update(
                    accumulator.total(), ZERO_GRADIENTS, 1 / window.examples, 1 / window.gradients
                )
                return report
            except GradientError:
                raise GradientError(
                    f"the sum of {window.calls} finite gradients overflowed, and they were dropped. "
                    "Scale the loss down."
                ) from None
            finally:
                accumulator.restart(clear=report is None or report.skipped)

    def _update(
        self, gradients: Gradients, zero: int, divided: float, undivided: float
    ) -> StepReport:
        run, flags = self.run, self._flags | zero
        rates = run.rates.at(run.iteration.item(), run.epoch)
        norm = self.execute(
            self.engine, gradients, flags, rates, run.rates.lane_of, run.epoch, divided, undivided
        )
        if self._checks and not math.isfinite(norm):
            return self._refuse(self.engine.nonfinite_error(), norm)
        return StepReport(norm if flags & MEASURE else None, False, run.iteration.item(), True)

    def _refuse(self, error: GradientError, norm: float) -> StepReport:
        if self.run.layout.config.on_nonfinite == "raise":
            raise error
        self.run.skipped_steps += 1
        return StepReport(norm, True, self.run.iteration.item(), False)


def factors(batch_size: Any, grad_scale: Any) -> tuple[float, float]:
    """How many examples a gradient covers, and what undoes the loss's scale."""
    return (
        1.0 if batch_size is None else _positive(batch_size, "batch_size"),
        1.0 if grad_scale is None else 1 / _positive(grad_scale, "grad_scale"),
    )


def _positive(value: Any, name: str) -> float:
    with suppress(ConfigError):
        if 0 < (number := to_number(value)) < math.inf:
            return number
    raise GradientError(f"{name}: expected a positive number, got {brief(value)}.")


def to_be_cleared(grads: Mapping[str, Any]) -> list[Array]:
    return [
        check_writable(gradient, f"zero_grads, for {name!r}")
        for name, gradient in grads.items()
        if isinstance(gradient, np.ndarray)
    ]


def _targets(run: Run, gradient_dtype: DType) -> Iterator[Target]:
    for name, place in run.layout.items():
        part = run.buffers.parts[name]
        yield Target(
            name=name,
            layer=place.layer,
            geometry=place._geometry,
            settings=place._settings,
            dtype=run.buffers.dtype,
            gradient_dtype=gradient_dtype,
            piece=part.piece,
            clocks=run.clocks.ranges[name],
            row_clocks=run.clocks.row_clocks[name],
            weights=part.weights,
            master=part.per_weight.get("master"),
            average=part.per_weight.get("average"),
            slots=list(part.slots.values()),
        )
