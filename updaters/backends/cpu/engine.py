"""Builds the driver's tables for a list of parameters, and runs steps over them."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from updaters.arrays import FLOAT32, FLOAT64, Array, address
from updaters.backends.cpu import compiler, driver, spans, tensors, threads
from updaters.backends.cpu.driver import APPLY, MEASURE, REFUSE_NONFINITE, SYNC_SIZE, ZERO_GRADIENTS
from updaters.backends.cpu.intrinsics import YIELD_ADDRESS
from updaters.config.schedule import Schedule, evaluate
from updaters.config.training import Ema
from updaters.config.updater import Clock, TensorRule
from updaters.errors import ConfigError, GradientError, listed
from updaters.process import get_num_threads, uninterrupted
from updaters.step.gradients import Gradients
from updaters.step.maths import FIRST_SLOT, GRADIENT, WEIGHTS, Recipe
from updaters.step.target import Target

__all__ = ["APPLY", "MEASURE", "REFUSE_NONFINITE", "ZERO_GRADIENTS", "Engine"]


class Engine:
    """It holds addresses, so the targets' arrays and `clocks` must stay in place.

    `clocks` are the tables of step counts and of scalars, and the iteration. SGD needs none.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        clocks: tuple[Array, Array, Array] | None = None,
        *,
        ema: Ema | None = None,
        writes_update: bool = False,
    ) -> None:
        self.targets = targets
        unread: tuple[Array, ...] = np.zeros(1, np.int64), np.zeros((1, 0)), np.zeros(1, np.int64)
        self._counts, self._scalars, self._iteration = clocks or unread
        self._recipes: list[Recipe] = []
        recipe_of: dict[object, int] = {}
        scopes: dict[object, int] = {}
        rows = []
        for target in targets:
            key = id(target.settings), target.dtype, len(target.slots)
            if key not in recipe_of:
                recipe_of[key] = len(self._recipes)
                self._recipes.append(_recipe(target, ema, writes_update))
            rows.append(_row(target, recipe_of[key], scopes))
        self._table = np.array(rows, driver.TARGET)
        self._streams = _addresses(targets)
        self._norms = np.zeros(len(scopes))
        self._dense = [spans.dense(index, target) for index, target in enumerate(targets)]
        self._dense_work = spans.bundle(self._dense)
        self._whole_tensors = [
            index
            for index, target in enumerate(targets)
            if isinstance(target.settings.updater, TensorRule)
            and not target.settings.frozen
            and target.piece
        ]
        self._bound: Array | None = None
        self.team: threads.OpenMpTeam | None = None
        """Threads to use in place of our own."""
        self.tuning: dict[int, object] = {}
        """The fields that `retune` has changed, by recipe."""
        self.clips_by_norm = bool(scopes)
        self._compile()

    def _compile(self) -> None:
        kernels = {
            index: compiler.kernel(recipe)
            for index, recipe in enumerate(self._recipes)
            if not recipe.settings.frozen and not isinstance(recipe.settings.updater, TensorRule)
        }
        self.reads_weights = bool(self._whole_tensors) or any(
            k.reads_weights for k in kernels.values()
        )
        code = np.zeros((len(self._recipes), 2), np.int64)
        self._inputs = np.zeros(
            (len(code), max((len(k.inputs) for k in kernels.values()), default=0))
        )
        self._scheduled: list[tuple[int, int, Schedule]] = []
        for index, kernel in kernels.items():
            code[index] = kernel.prelude, kernel.body
            for column, value in enumerate(kernel.inputs):
                if isinstance(value, Schedule):
                    self._scheduled.append((index, column, value))
                else:
                    self._inputs[index, column] = value
        self._table["prelude"], self._table["body"] = code[self._table["recipe"]].T
        width = max((kernel.coefficients for kernel in kernels.values()), default=0)
        self._tables = (
            self._table, self._streams, self._norms, self._inputs,
            np.zeros((len(self._counts), width)), self._counts, self._scalars, self._iteration,
            YIELD_ADDRESS,
        )  # fmt: skip

    def retune(self, index: int, **fields: object) -> None:
        """Change fields of the rule that a target shares with others."""
        which = self._table["recipe"][index]
        settings = self._recipes[which].settings
        changed = replace(settings, updater=settings.updater.replace(**fields))
        if not changed.updater._shares_state_with(
            settings.updater, self.targets[index].geometry.shape
        ):
            raise ConfigError(
                f"{fields} would change the slots of {settings.updater.type} in mid-run."
            )
        self._recipes[which] = self._recipes[which]._replace(settings=changed)
        self.tuning[int(which)] = fields
        self._compile()

    def point_weights_at(self, weights: Array) -> None:
        """For an engine of one target, whose weights arrive with each call."""
        self._streams[0, WEIGHTS] = address(weights)

    @property
    def squares(self) -> Array:
        """Each raw gradient's sum of squares. A run that does not measure uses these."""
        return self._table["squares"]

    def run(
        self,
        gradients: Gradients,
        flags: int,
        rates: Array,
        rate_of: Array,
        epoch: int,
        divided: float = 1.0,
        undivided: float = 1.0,
    ) -> float:
        """One call of the driver. Returns the norm of the gradients, if they were measured.

        Target `i` steps at `rates[rate_of[i]]`. `divided` and `undivided` scale the gradients of
        the targets that do and do not divide by the batch size.
        """
        if gradients.addresses is not self._bound:
            self._streams[:, GRADIENT] = self._bound = gradients.addresses
        work = self._sparse_work(gradients) if gradients.rows else self._dense_work
        self.read_schedules(epoch)
        sync = np.zeros(SYNC_SIZE, np.int64)
        arguments = (sync, flags, divided, undivided, rates, rate_of, *work[:3], *self._tables)
        if not (self._whole_tensors and flags & APPLY):
            return self._drive(arguments, work.most_helpers)
        with uninterrupted():
            norm = self._drive(arguments, work.most_helpers)
            if math.isfinite(norm) or not flags & REFUSE_NONFINITE:
                self._step_tensors(rates[rate_of], epoch, bool(flags & ZERO_GRADIENTS))
        return norm

    def run_checked(self, gradients: Gradients, rate: float, epoch: int) -> None:
        """Step every target at one rate, or raise if a gradient is not finite."""
        rates, rate_of = np.array([rate], float), np.zeros(len(self.targets), np.int64)
        if not math.isfinite(
            self.run(gradients, MEASURE | APPLY | REFUSE_NONFINITE, rates, rate_of, epoch)
        ):
            raise self.nonfinite_error()

    def _drive(self, arguments: tuple[Any, ...], most_helpers: int) -> float:
        if not most_helpers:
            return driver.call_step(*arguments)
        if self.team is not None:
            from updaters.backends.cpu import openmp

            return openmp.step(self.team, arguments)
        helpers = min(most_helpers, get_num_threads() - 1)
        return float(threads.run_together(driver.call_step, arguments, helpers))

    def nonfinite_error(self) -> GradientError:
        """Why the last run was refused."""
        names = [
            self.targets[index].name
            for index in np.flatnonzero(~np.isfinite(self.squares)).tolist()
        ]
        return GradientError(
            f"the gradient of {listed(names) or 'the model'} holds a NaN or an infinity, or is so "
            "large that its norm is one. Nothing was changed. To pass over such steps, set "
            '"on_nonfinite": "skip" in a training config.'
        )

    def _sparse_work(self, gradients: Gradients) -> spans.Work:
        return spans.bundle(
            [
                spans.sparse(index, self.targets[index], gradients.rows[index])
                if index in gradients.rows
                else self._dense[index]
                for index in np.flatnonzero(gradients.addresses).tolist()
            ]
        )

    def read_schedules(self, epoch: int) -> None:
        """Evaluate every scheduled setting but the rates. Raises if one has broken down."""
        for row, column, schedule in self._scheduled:
            self._inputs[row, column] = evaluate(schedule, self._iteration.item(), epoch)
        # Rules of whole tensors read theirs after the compiled pass, too late to refuse the step.
        for recipe in self._recipes if self._whole_tensors else ():
            for config in (recipe.settings.updater, *recipe.settings.regularization):
                for name, value in config:
                    if isinstance(value, Schedule) and name != "learning_rate":
                        evaluate(value, self._iteration.item(), epoch)

    def _step_tensors(self, rates: Array, epoch: int, zero_gradients: bool) -> None:
        iteration = self._iteration.item() - 1  # the driver has advanced it
        value_of = partial(evaluate, iteration=iteration, epoch=epoch)
        for index in self._whole_tensors:
            target, row, streams = self.targets[index], self._table[index], self._streams[index]
            if not streams[GRADIENT]:
                continue
            t = int(self._counts[target.clocks.start])
            tensors.step_tensor(
                target, self._recipes[row["recipe"]], streams, self._scalars[target.clocks.start],
                Clock(t, iteration), float(rates[index]), float(row["scale"]), value_of,
                key=(int(row["seed"]) << 32) + t,
            )  # fmt: skip
            if zero_gradients:
                tensors.array_at(streams[GRADIENT], target.geometry, target.gradient_dtype)[...] = 0


def _recipe(target: Target, ema: Ema | None, writes_update: bool) -> Recipe:
    arrays = (target.master, target.average, *target.slots)
    dtypes = (target.gradient_dtype, target.dtype, *(x if x is None else x.dtype for x in arrays))
    wide = any(dtype is not None and dtype == FLOAT64 for dtype in dtypes)
    return Recipe(target.settings, ema, dtypes, FLOAT64 if wide else FLOAT32, writes_update)


def _row(target: Target, recipe: int, scopes: dict[object, int]) -> tuple[float, ...]:
    """A row of `driver.TARGET`, before its code is compiled."""
    settings, clip = target.settings, target.settings.clip
    scope, max_norm = -1, None
    if clip is not None and clip._scope is not None and not settings.frozen:
        spanned = {"model": settings.clip_group, "layer": target.layer, "parameter": target.name}
        max_norm = clip._max_norm
        scope = scopes.setdefault((clip.type, max_norm, spanned[clip._scope]), len(scopes))
    fields = {
        "sum_of_squares": 0 if settings.frozen else compiler.sum_of_squares(target.gradient_dtype),
        "recipe": recipe,
        "first_clock": target.clocks.start,
        "end_clock": target.clocks.stop,
        "scope": scope,
        "max_norm": math.nan if max_norm is None else max_norm,
        "sign": -1.0 if settings.maximize else 1.0,
        "divide_by_batch": settings.divide_by_batch,
        "seed": zlib.crc32(target.name.encode()) >> 8,
        "gradient_itemsize": target.gradient_dtype.itemsize,
    }
    return tuple(fields.get(name, 0) for name in driver.TARGET.names or ())


def _addresses(targets: Sequence[Target]) -> Array:
    """Where each stream's element 0 is, or would be if this process held the whole parameter."""
    width = FIRST_SLOT + max((len(target.slots) for target in targets), default=0)
    table = np.zeros((len(targets), width), np.int64)
    for row, target in zip(table, targets, strict=True):
        arrays = (target.weights, target.master, target.average, *target.slots)
        row[WEIGHTS : WEIGHTS + len(arrays)] = [
            0 if array is None else address(array) - target.piece.start * array.itemsize
            for array in arrays
        ]
    return table
