"""A step across ranks: reduce-scatter the gradients, step this rank's range, all-gather."""

import zlib
from typing import Any

import numpy as np

from updaters.arrays import Array, address, allocate, widened
from updaters.backends.cpu.engine import APPLY, MEASURE, Engine
from updaters.distributed.partition import partition
from updaters.distributed.ranks import Ranks
from updaters.errors import ConfigError, GradientError
from updaters.step.gradients import Gradients
from updaters.step.sparse import SparseRows, as_gradient
from updaters.training.report import StepReport
from updaters.training.run import Run
from updaters.training.stepper import Stepper, factors, to_be_cleared

# What each rank tells the others before a step. Which gradients it has follows these.
_FAILED, _EXAMPLES, _UNSCALE, _SETTINGS, _PRESENT = range(5)


class ShardedStepper(Stepper):
    def __init__(self, run: Run, ranks: Ranks) -> None:
        dtype, owned = run.buffers.dtype, run.buffers.owned
        super().__init__(run, gradient_dtype=widened(dtype))
        self._ranks, self._ranges = ranks, partition(run.layout, ranks.size)
        self._sum = allocate(len(owned), widened(dtype))
        self._received = allocate(len(owned), dtype)
        self._staging = allocate(run.layout.size, dtype)  # untouched unless gradients come by name
        starts = np.array([place.params.start for place in run.layout.values()], np.int64)
        self._addresses = address(self._sum) + (starts - owned.start) * self._sum.itemsize
        for index in run.window.rows:  # restored from one process; a share has no whole rows
            run.window.dense[index] = True

    def step(self, grads: Any, batch_size: Any, grad_scale: Any, zero_grads: bool) -> StepReport:
        run, failure = self.run, None
        notice = np.zeros(_PRESENT + len(run.layout))
        try:
            if isinstance(grads, Exception):  # an adapter's failure, which all must learn of
                raise grads
            notice[_EXAMPLES], notice[_UNSCALE] = factors(batch_size, grad_scale)
            rates = run.rates.at(run.iteration.item(), run.epoch).tolist()
            shared = run.iteration.item(), run.epoch, rates, self.engine.tuning, batch_size is None
            notice[_SETTINGS] = zlib.crc32(repr(shared).encode())
            flat = self._flat(grads, notice[_PRESENT:])
            to_clear = [] if not zero_grads else [flat] if grads is None else to_be_cleared(grads)
        except Exception as error:
            failure, notice[_FAILED] = error, 1
        notices = self._ranks.stack(notice)
        if notices[:, _FAILED].any():
            self._ranks.each(lambda: _raise(failure))
        if (notices[:, _UNSCALE:_PRESENT] != notices[0, _UNSCALE:_PRESENT]).any():
            raise ConfigError(
                "the ranks disagree about the iteration, the epoch, a rate, a param group, grad_scale "
                "or whether there is a batch_size. Make the same calls on every rank."
            )

        self._reduce_scatter(flat)
        gradients = Gradients(np.where(notices[:, _PRESENT:].any(axis=0), self._addresses, 0), {})
        examples = float(notices[:, _EXAMPLES].sum())
        report = self.advance(gradients, self._ranks.size, examples, float(notice[_UNSCALE]), 0)
        if report.updated:
            self._ranks.all_gather(run.buffers.flat["params"], self._ranges)
        for array in to_clear:
            array[...] = 0
        return report

    def _flat(self, grads: Any, present: Array) -> Array:
        """This rank's gradients as one array, with zeros for those that it lacks."""
        if grads is None:
            present[:] = 1
            return self.run.buffers.flat["grads"]
        given = self.by_index(grads)
        for index, place in enumerate(self.run.layout.values()):
            view = place._geometry.view(self._staging[place.params])
            where = f"the gradient of {place.name!r}"
            if isinstance(given.get(index), SparseRows):
                raise GradientError(
                    f"{where}: a sharded step takes dense gradients only, got SparseRows. Scatter "
                    "the rows into an array, or give the table an Optimizer of its own."
                )
            present[index] = index in given
            view[...] = (
                as_gradient(given[index], view.dtype, place.shape, where) if index in given else 0
            )
        return self._staging

    def _reduce_scatter(self, flat: Array) -> None:
        owned, total = self.run.buffers.owned, self._sum
        own = flat[owned.start : owned.stop]
        if self._ranks.size == 1:
            total[:] = own
        for shift in range(1, self._ranks.size):
            # The first arrival can land in the sum itself, which saves a pass over memory.
            received = total if shift == 1 and total.dtype == own.dtype else self._received
            self._ranks.pass_along(flat, self._ranges, shift, received)
            with np.errstate(all="ignore"):  # the step itself reports a NaN
                np.add(own if shift == 1 else total, received, out=total, dtype=total.dtype)

    def execute(self, engine: Engine, gradients: Gradients, flags: int, *rest: Any) -> float:
        """Norms are summed over the ranks between the two passes, so all decide alike."""
        if flags & MEASURE:
            engine.run(gradients, flags & ~APPLY, *rest)
            engine.squares[:] = self._ranks.stack(engine.squares).sum(axis=0)
        return engine.run(gradients, flags & ~MEASURE, *rest)


def _raise(failure: Exception | None) -> None:
    if failure is not None:
        raise failure
