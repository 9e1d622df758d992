"""What a config means for a pytree of parameters. It is worked out as a function is traced."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from updaters.arrays import DType, is_float, widened
from updaters.config.training import TrainingConfig
from updaters.errors import LayoutError, brief
from updaters.state.catalog import Catalog, Parameter
from updaters.state.shelves import PER_WEIGHT, Shelves, kinds_of
from updaters.step.plan import Counters, Plan, Target

_SOME_ARRAY = object()  # a target's arrays come with each step


class Model:
    """Only the `trained` names, if they are given, can have state."""

    def __init__(
        self,
        config: TrainingConfig,
        leaves: Mapping[str, Any],
        trained: Collection[str] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.config = config
        self.dtypes = {name: _dtype_of(name, leaf) for name, leaf in leaves.items()}
        dormant = [
            name
            for name, dtype in self.dtypes.items()
            if not is_float(dtype) or (trained is not None and name not in trained)
        ]
        shapes = {name: np.shape(leaf) for name, leaf in leaves.items()}
        self.catalog = Catalog(config, shapes, aliases=aliases, dormant=dormant)
        self.entries = [entry for entry in self.catalog.values() if not entry.idle]
        """Those that are trained."""
        Shelves(self.catalog, self.dtypes)  # it refuses what cannot be trained

    def kinds(self, entry: Parameter) -> dict[str, DType]:
        return kinds_of(self.config, self.dtypes[entry.name], entry.settings.state_dtype)

    def further(self, entry: Parameter) -> list[str]:
        """Its arrays other than the weights and the slots."""
        return [kind for kind in PER_WEIGHT if kind in self.kinds(entry)]

    def plan(self, writes_update: bool = False) -> Plan:
        cohorts: dict[object, int] = {}
        targets = [
            Target(
                name=entry.name,
                geometry=entry.geometry,
                settings=entry.settings,
                dtype=self.dtypes[entry.name],
                gradient_dtype=widened(self.dtypes[entry.name]),
                piece=range(entry.geometry.size),
                cohort=cohorts.setdefault(entry.settings.groups, len(cohorts)),
                layer=entry.layer,
                master=_SOME_ARRAY if "master" in self.kinds(entry) else None,
                average=_SOME_ARRAY if "average" in self.kinds(entry) else None,
                slots=dict.fromkeys(entry.slots),
                state_dtype=self.kinds(entry)["state"],
                encodings=tuple(slot.encoding for slot in entry.slots.values()),
                rounds_weights=not self.config.master_weights,
            )
            for entry in self.entries
        ]
        checks = self.config.on_nonfinite != "ignore"
        return Plan(targets, Counters.unread(), self.config.ema, checks, writes_update)


def _dtype_of(name: str, leaf: Any) -> DType:
    try:
        dtype: DType = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
    except TypeError:
        raise LayoutError(f"parameter {name!r}: expected an array, got {brief(leaf)}.") from None
    if jnp.issubdtype(dtype, jnp.inexact) and not is_float(dtype):
        raise LayoutError(
            f"parameter {name!r}: cannot train {dtype}. Keep it as real floats of 16 bits or more."
        )
    return dtype
