"""Turns each rank's gradients into their sum over this rank's pieces."""

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from updaters.arrays import Array, allocate, widened
from updaters.errors import ConfigError, GradientError
from updaters.step.gradients import Gradients
from updaters.training.run import Run
from updaters.training.team import Batch

if TYPE_CHECKING:
    from updaters.distributed.zero import Zero

# What each rank tells the others before a step.
_FAILED, _EXAMPLES, _HAS_ALL, _UNSCALE, _SETTINGS = range(5)


class Reducer:
    """Reduce-scatters the gradients of a `Zero` team, and keeps the buffers for that."""

    def __init__(self, run: Run, ranges: list[range], rank: int) -> None:
        self.memory, self._ranges = run.memory, ranges
        weights = run.params.flat
        dtype, owned = weights.dtype, ranges[rank]
        self._sum = allocate(len(owned), widened(dtype), weights)
        self._received = allocate(len(owned), dtype, weights)
        self._staging = allocate(run.layout.size, dtype, weights)  # untouched if `grads` is used
        pieces, at = [], 0
        for piece in run.memory.pieces.values():
            pieces.append(run.device.from_host(self._sum[at : at + len(piece)]))
            at += len(piece)
        self._all = Gradients(pieces, buffer=self._sum)

    def reduce(self, run: Run, ranks: "Zero", prepare: Callable[[], Batch]) -> Batch:
        failure = None
        notice = np.zeros(5)
        try:
            batch = prepare()
            gradients, notice[_UNSCALE] = batch.gradients, batch.unscale
            notice[_EXAMPLES] = batch.examples or 1
            progress, hyperparameters = run.progress, run.progress.hyperparameters
            now = progress.iteration.item(), progress.epoch
            rates = hyperparameters.resolve().numbers.at(*now).tolist()
            shared = now, rates, [*hyperparameters.fields.entries.values()], batch.examples is None
            notice[_SETTINGS] = zlib.crc32(repr(shared).encode())
            has = np.array([array is not None for array in gradients.arrays], np.uint8)
            notice[_HAS_ALL] = has.all()
            flat = self._staged(run, gradients) if gradients.buffer is None else gradients.buffer
        except Exception as error:
            failure, notice[_FAILED] = error, 1
        notices = ranks.roll_call("step", *notice)
        if notices[:, _FAILED].any():
            ranks.each(lambda: _raise(failure))
        if (notices[:, _UNSCALE:] != notices[0, _UNSCALE:]).any():
            raise ConfigError(
                "the ranks disagree about the iteration, the epoch, a rate, a param group, grad_scale "
                "or whether there is a batch_size. Make the same calls on every rank."
            )

        self._reduce_scatter(ranks, flat)
        total = self._all
        if not notices[:, _HAS_ALL].any():
            present = ranks.stack(has).max(axis=0)
            total = Gradients(
                [x if some else None for x, some in zip(total.arrays, present, strict=True)]
            )
        examples = float(notices[:, _EXAMPLES].sum())
        return Batch(total, examples, batch.unscale, batch.to_clear, ranks.size)

    def _staged(self, run: Run, gradients: Gradients) -> Array:
        """This rank's gradients as one array, with zeros for those that it lacks."""
        for parameter, array in zip(run.layout.values(), gradients.arrays, strict=True):
            if parameter.number in gradients.rows:
                raise GradientError(
                    f"the gradient of {parameter.name!r}: a sharded step takes dense gradients only, got "
                    "SparseRows. Scatter the rows into an array, or give the table an Optimizer of "
                    "its own."
                )
            view = parameter.geometry.view(self._staging[parameter.params])
            view[...] = 0 if array is None else run.device.to_host(array)
        return self._staging

    def _reduce_scatter(self, ranks: "Zero", flat: Array) -> None:
        owned, total = self._ranges[ranks.rank], self._sum
        own, ranges = flat[owned.start : owned.stop], self._ranges
        if ranks.size == 1:
            total[:] = own
        for shift in range(1, ranks.size):
            # The first arrival can land in the sum itself, which saves a pass over memory.
            received = total if shift == 1 and total.dtype == own.dtype else self._received
            ranks.pass_along(flat, ranges, shift, received)
            with np.errstate(all="ignore"):  # the step itself reports a NaN
                np.add(own if shift == 1 else total, received, out=total, dtype=total.dtype)


def _raise(failure: Exception | None) -> None:
    if failure is not None:
        raise failure
