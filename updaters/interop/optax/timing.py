"""Schedules and the plateau, on a traced state."""

from typing import Any

import jax
import jax.numpy as jnp

from updaters.config.plateau import advanced, after_cuts
from updaters.config.schedule import FROM_ZERO, Bounds, Schedule
from updaters.config.settings import Settings, rate_scale
from updaters.config.traced import with_arrays
from updaters.config.training import TrainingConfig
from updaters.config.updater import rate_of
from updaters.errors import ConfigError
from updaters.interop.optax.state import UpdatersState, number
from updaters.interop.optax.values import admitted
from updaters.state.parameter import Parameter
from updaters.step.plan import cells_of
from updaters.training.plateau import started

_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Timing:
    """Each parameter's learning rate and scheduled fields at one iteration."""

    def __init__(self, config: TrainingConfig, state: UpdatersState, iteration: Any) -> None:
        self._config, self._state, self._admitted = with_arrays(config), state, [*admitted(config)]
        self._counters = [jnp.astype(x, int) for x in (iteration, state.epoch)]
        self._rows: dict[object, list[Any]] = {}
        self._values: dict[tuple[int, Bounds], Any] = {}

    def row(self, parameter: Parameter) -> list[Any]:
        """The parameter's row of `Values.scheduled`: its rate, and then each scheduled field."""
        own, settings = self._state.own.get(parameter.name, {}).get("rate"), parameter.settings
        key = settings.kind if own is None else parameter.name
        if key not in self._rows:
            self._rows[key] = [
                self._rate(settings, own),
                *(self._value(x.schedule, x.bounds) for x in cells_of(settings)),
            ]
        return self._rows[key]

    def are_usable(self) -> Any:
        """Whether each traced number, and each schedule that was asked for, suits its field."""
        scheduled = (bounds.admit(x) for (_, bounds), x in self._values.items())
        return jnp.all(jnp.array([*self._admitted, *scheduled], bool))

    def _rate(self, settings: Settings, own: Any) -> Any:
        if not settings.updater.has_learning_rate:
            return number(jnp.nan)
        rate = self._value(rate_of(settings.updater)) if own is None else own
        rate *= rate_scale(self._config, settings)
        if self._config.plateau is None:
            return rate
        return after_cuts(self._config.plateau, rate, self._state.plateau["learning_rate"])

    def _value(self, setting: float | Schedule, bounds: Bounds = FROM_ZERO) -> Any:
        if not isinstance(setting, Schedule):
            return number(with_arrays(setting))
        if (key := (id(setting), bounds)) not in self._values:
            self._values[key] = number(_traced(with_arrays(setting), *self._counters))
        return self._values[key]


def _traced(schedule: Schedule, iteration: Any, epoch: Any) -> Any:
    try:
        return schedule.value_at(iteration, epoch)
    except _UNTRACEABLE as error:
        raise ConfigError(
            f"the schedule {schedule.type} cannot be traced: under jit its counters are arrays, "
            "which `if`, min(), max(), math and numpy cannot take. Write it with operators alone, as "
            "in (i < 10) * a + (i >= 10) * b, or with jax.numpy's where, minimum and cos."
        ) from error
    except OverflowError:
        raise ConfigError(
            f"the schedule {schedule.type} has a count that JAX's int32 cannot hold. "
            "Lower it, or set jax_enable_x64."
        ) from None


def observed(config: TrainingConfig, state: UpdatersState, metric: Any) -> UpdatersState:
    """The state after the plateau has seen one more metric."""
    assert config.plateau is not None
    old = state.plateau
    window = jnp.append(old["metrics_window"][1:], number(metric))
    new = advanced(with_arrays(started(config.plateau)), old, jnp.mean(window)) | {
        "metrics_window": window
    }
    return state._replace(plateau={name: jnp.astype(x, old[name].dtype) for name, x in new.items()})
