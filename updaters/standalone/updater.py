"""One rule applied to one array, with its state in the caller's memory."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from updaters import arrays
from updaters.arrays import FLOAT32, FLOAT64, Array, DType, Footprint, Geometry
from updaters.config.settings import Settings
from updaters.config.slots import needs_shape, slots_of
from updaters.config.updater import UpdaterConfig
from updaters.errors import GradientError, LayoutError
from updaters.standalone.stepper import Owner, StandaloneStepper
from updaters.step.gradients import checked
from updaters.step.plan import Counters, Plan, Target
from updaters.step.sparse import SparseRows


class GradientUpdater:
    """A rule with its state, which `UpdaterConfig.instantiate` or `Optimizer.updater` makes.

    The step number, which bias correction reads, is `iteration + 1`.
    """

    _owner: Owner | None = None

    def __init__(
        self,
        config: UpdaterConfig,
        slots: Mapping[str, Array],
        scalars: Array,
        geometry: Geometry | None,
        owner: Owner | None = None,
    ) -> None:
        self._owner = owner
        self._config, self._slots, self._scalars, self._geometry = config, slots, scalars, geometry
        self._engines: dict[bool, StandaloneStepper] = {}

    def __getstate__(self) -> dict[str, object]:
        if self._owner is not None:
            raise TypeError("this updater is part of an Optimizer. Copy or pickle that instead.")
        return {**vars(self), "_engines": {}}  # they work on this one's arrays

    @property
    def config(self) -> UpdaterConfig:
        return self._config

    @property
    def state(self) -> Mapping[str, Array]:
        """Each slot, as a view of the caller's memory."""
        if self._geometry is None:
            return MappingProxyType(self._slots)
        slots = slots_of(self._config, self._geometry)
        return MappingProxyType(
            {name: slots[name].geometry.view(x) for name, x in self._slots.items()}
        )

    @property
    def scalars(self) -> dict[str, float]:
        """The numbers that some rules keep beside their slots. Resuming such a rule needs them."""
        return dict(zip(self._config.scalars(), self._scalars[0].tolist(), strict=False))

    def apply(
        self,
        gradient: Array,
        iteration: int,
        epoch: int | None = None,
        *,
        params: Array | None = None,
    ) -> None:
        """Turn the gradient into the update, in place. `params` is for rules that read them."""
        arrays.check_writable(gradient, "the gradient")
        geometry = self._geometry_for(gradient, "the gradient", GradientError)
        flat = geometry.flatten(gradient)
        engine = self._engine(geometry, gradient.dtype, writes_update=True)
        weights = None
        if params is not None:
            if np.shape(params) != gradient.shape or np.asarray(params).dtype != gradient.dtype:
                raise LayoutError(
                    f"params: expected {gradient.dtype} of shape {gradient.shape}, like the "
                    f"gradient, got {np.asarray(params).dtype} of shape {np.shape(params)}."
                )
            weights = [geometry.flatten(np.asarray(params))]
        elif engine.reads_weights:
            raise LayoutError(f"{self._config.type} reads the weights. Pass them as params=.")
        arrays.check_disjoint({"the gradient": flat, **self._slots})
        engine.step(checked(engine.plan, [(0, geometry.view(flat))]), iteration, epoch, weights)
        if not geometry.describes(gradient):
            gradient[...] = geometry.view(flat)

    def step(
        self,
        params: Array,
        gradient: Array | SparseRows,
        iteration: int | None = None,
        epoch: int | None = None,
    ) -> None:
        """Subtract the update from `params` in one pass, and leave the gradient alone.

        Inside `Optimizer.stepping`, the run gives the iteration and the epoch.
        """
        if self._owner is not None and self._owner.takes(params, gradient):
            return
        geometry = self._geometry_for(
            arrays.check_writable(params, "params"), "params", LayoutError
        )
        flat = arrays.flat_view(params, "params", geometry)
        arrays.check_disjoint({"params": flat, **self._slots})
        engine = self._engine(geometry, params.dtype, writes_update=False)
        written = Footprint([flat, *self._slots.values()])
        engine.step(checked(engine.plan, [(0, gradient)], written), iteration, epoch, [flat])

    def __repr__(self) -> str:
        slots = ", ".join(f"{name} {x.shape}" for name, x in self.state.items())
        return f"<GradientUpdater: {self._config!r} on {slots or 'no state'}>"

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
            if array.shape != (self._geometry.size,) or needs_shape(self._config):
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

    def _engine(self, geometry: Geometry, dtype: DType, writes_update: bool) -> StandaloneStepper:
        engine = self._engines.get(writes_update)
        made_for = engine and (engine.plan.targets[0].geometry, engine.plan.targets[0].dtype)
        if engine is None or made_for != (geometry, dtype):
            target = Target(
                self._config.type, geometry, Settings(self._config), dtype, dtype,
                range(geometry.size), slots=self._slots,
                state_dtype=next((slot.dtype for slot in self._slots.values()), None),
            )  # fmt: skip
            counters = Counters.unread()._replace(scalars=self._scalars)
            engine = StandaloneStepper(
                Plan([target], counters, writes_update=writes_update), self._owner
            )
            self._engines[writes_update] = engine
        return engine
