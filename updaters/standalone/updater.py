"""A rule at work on one view of state."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from updaters import arrays
from updaters.arrays import FLOAT32, FLOAT64, Array, DType, Geometry
from updaters.config.fields import to_whole_number
from updaters.config.settings import Settings
from updaters.config.updater import TensorRule, UpdaterConfig
from updaters.errors import GradientError, LayoutError
from updaters.step.gradients import locate
from updaters.step.sparse import SparseRows
from updaters.step.target import Target

if TYPE_CHECKING:
    from updaters.backends.cpu.engine import Engine


class GradientUpdater:
    """Made by `UpdaterConfig.instantiate` or `Optimizer.updater`. Its step number is iteration + 1."""

    def __init__(
        self,
        config: UpdaterConfig,
        slots: Mapping[str, Array],
        scalars: Array,
        geometry: Geometry | None,
    ) -> None:
        self._config, self._slots, self._scalars, self._geometry = config, slots, scalars, geometry
        self._count, self._iteration = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._engines: dict[bool, Engine] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_engines": {}}  # they hold the addresses of this one's arrays

    @property
    def config(self) -> UpdaterConfig:
        return self._config

    @property
    def state(self) -> Mapping[str, Array]:
        """Each slot, as a view of the caller's memory."""
        if self._geometry is None:
            return MappingProxyType(self._slots)
        geometries = self._config._slot_geometries(self._geometry)
        return MappingProxyType({name: geometries[name].view(x) for name, x in self._slots.items()})

    @property
    def scalars(self) -> dict[str, float]:
        """The numbers that some rules keep beside their slots. Resuming such a rule needs them."""
        return dict(zip(self._config.scalars(), self._scalars[0].tolist(), strict=False))

    def apply(
        self, gradient: Array, iteration: int, epoch: int = 0, *, params: Array | None = None
    ) -> None:
        """Turn the gradient into the update, in place. `params` is for rules that read them."""
        arrays.check_writable(gradient, "the gradient")
        geometry = self._geometry_for(gradient, "the gradient", GradientError)
        flat = geometry.flatten(gradient)
        engine = self._engine(geometry, gradient.dtype, writes_update=True)
        if params is not None:
            if np.shape(params) != gradient.shape or np.asarray(params).dtype != gradient.dtype:
                raise LayoutError(
                    f"params: expected {gradient.dtype} of shape {gradient.shape}, like the "
                    f"gradient, got {np.asarray(params).dtype} of shape {np.shape(params)}."
                )
            engine.point_weights_at(weights := geometry.flatten(np.asarray(params)))  # noqa: F841
        elif engine.reads_weights:
            raise LayoutError(f"{self._config.type} reads the weights. Pass them as params=.")
        arrays.check_disjoint({"the gradient": flat, **self._slots})
        self._run(engine, geometry.view(flat), iteration, epoch)
        if not geometry.describes(gradient):
            gradient[...] = geometry.view(flat)

    def step(
        self, params: Array, gradient: Array | SparseRows, iteration: int, epoch: int = 0
    ) -> None:
        """Subtract the update from `params` in one pass, and leave the gradient alone."""
        geometry = self._geometry_for(
            arrays.check_writable(params, "params"), "params", LayoutError
        )
        flat = arrays.flat_view(params, "params", geometry)
        arrays.check_disjoint({"params": flat, **self._slots})
        engine = self._engine(geometry, params.dtype, writes_update=False)
        engine.point_weights_at(flat)
        self._run(engine, gradient, iteration, epoch)

    def _geometry_for(self, array: Array, what: str, error: type[Exception]) -> Geometry:
        """How `array` lines up with the state. Without a stated shape, any of its size will do."""
        slot = next(iter(self._slots.values()), None)
        if array.dtype not in (FLOAT32, FLOAT64) or (
            slot is not None and slot.itemsize > 2 and slot.dtype != array.dtype
        ):
            wanted = "float32 or float64" if slot is None or slot.itemsize == 2 else slot.dtype
            raise error(f"{what}: expected the dtype {wanted}, got {array.dtype}.")
        if self._geometry is not None:
            if array.shape == self._geometry.shape:
                return self._geometry
            if array.shape != (self._geometry.size,) or isinstance(self._config, TensorRule):
                raise error(
                    f"{what}: expected the shape {self._geometry.shape}, got {array.shape}."
                )
        if slot is None:
            return Geometry.of(array)
        if array.size != slot.size:
            raise error(
                f"{what}: expected {slot.size} values, which the state is for, got {array.size} "
                f"in the shape {array.shape}."
            )
        return Geometry.ordered(array.shape)

    def _engine(self, geometry: Geometry, dtype: DType, writes_update: bool) -> "Engine":
        from updaters.backends.cpu.engine import Engine

        engine = self._engines.get(writes_update)
        if engine is None or (engine.targets[0].geometry, engine.targets[0].dtype) != (
            geometry,
            dtype,
        ):
            target = Target(
                self._config.type,
                geometry,
                Settings(self._config),
                dtype,
                dtype,
                range(geometry.size),
            )
            engine = self._engines[writes_update] = Engine(
                [target._replace(slots=list(self._slots.values()))],
                (self._count, self._scalars, self._iteration),
                writes_update=writes_update,
            )
        return engine

    def _run(self, engine: "Engine", gradient: object, iteration: int, epoch: int) -> None:
        iteration = to_whole_number(iteration, "iteration", least=0)
        epoch = to_whole_number(epoch, "epoch", least=0)
        gradients = locate(engine.targets, [(0, gradient)])
        self._count[0] = self._iteration[0] = iteration
        engine.run_checked(gradients, self._config.learning_rate_at(iteration, epoch), epoch)
