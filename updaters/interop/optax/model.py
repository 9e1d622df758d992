"""What a config means for a pytree of parameters. It is worked out as a function is traced."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from updaters.arrays import DType, Geometry, is_float, widened
from updaters.config.schedule import peak_of
from updaters.config.settings import Settings, is_corrected, rate_scale
from updaters.config.traced import Traced, traced_in, with_arrays
from updaters.config.training import TrainingConfig
from updaters.config.updater import rate_of
from updaters.errors import LayoutError, brief
from updaters.state.layout import Layout
from updaters.state.parameter import PER_WEIGHT, Parameter, Spec
from updaters.step.plan import Counters, Plan, Target

Roles: TypeAlias = tuple[tuple[str, Any], ...]
"""The items of a user's `roles`, in a form that can be part of a tree's structure."""

_SOME_ARRAY = object()  # a target's arrays come with each step


class Model:
    """The layout of a pytree of parameters under a config.

    If `trained` is given, only the parameters that it names can have state.
    """

    def __init__(
        self,
        config: TrainingConfig,
        leaves: Mapping[str, Any],
        trained: Collection[str] | None = None,
        aliases: Mapping[str, str] | None = None,
        roles: Roles = (),
    ) -> None:
        self.config, self.roles, self._is_traced = config, roles, bool(traced_in(config))
        specs = []
        for name, leaf in leaves.items():
            dtype = _dtype_of(name, leaf)
            idle = not is_float(dtype) or (trained is not None and name not in trained)
            specs.append(Spec(name, Geometry.ordered(np.shape(leaf)), dtype, idle))
        self.layout = Layout.of(config, specs, aliases=aliases, roles=dict(roles))
        self.trained = [x for x in self.layout.values() if not x.idle]

    def _with_peak(self, settings: Settings) -> Settings:
        """The settings with their peak rate, which the layout has as NaN if it depends on a traced number."""
        if not (is_corrected(settings) and self._is_traced):
            return settings
        rate = with_arrays(rate_of(settings.updater))
        peak = peak_of(rate) * rate_scale(with_arrays(self.config), settings)
        return replace(settings, peak_rate=Traced(jnp.where(peak > 0, peak, 1.0)))

    def plan(self, writes_update: bool = False) -> Plan:
        cohorts: dict[object, int] = {}
        targets = [
            Target(
                name=parameter.name,
                geometry=parameter.geometry,
                settings=self._with_peak(parameter.settings),
                dtype=parameter.dtype,
                gradient_dtype=widened(parameter.dtype),
                piece=range(parameter.geometry.size),
                cohort=cohorts.setdefault(id(parameter.settings), len(cohorts)),
                layer=parameter.layer,
                master=_SOME_ARRAY if "master" in parameter.dtypes else None,
                average=_SOME_ARRAY if "average" in parameter.dtypes else None,
                slots=dict.fromkeys(parameter.slots),
                state_dtype=parameter.dtypes["state"],
                encodings=tuple(slot.encoding for slot in parameter.slot_specs.values()),
                rounds_weights=not self.config.master_weights,
            )
            for parameter in self.trained
        ]
        return Plan(targets, Counters.unread(), self.config.judges_steps, writes_update)


def per_weight_arrays(parameter: Parameter) -> list[str]:
    """Which of "master", "average" and "accumulator" the parameter has."""
    return [kind for kind in PER_WEIGHT if kind in parameter.dtypes]


def _dtype_of(name: str, leaf: Any) -> DType:
    try:
        dtype: DType = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
    except TypeError:
        raise LayoutError(f"parameter {name!r}: expected an array, got {brief(leaf)}.") from None
    if jnp.issubdtype(dtype, jnp.inexact) and not is_float(dtype):
        raise LayoutError(
            f"parameter {name!r}: cannot train {dtype}. Keep it as floats of 16 bits or more."
        )
    return dtype
