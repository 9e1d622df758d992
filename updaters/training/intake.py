"""From the gradients that a user gives, by name or in `opt.grads`, to `Gradients`."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from updaters.arrays import Array, Footprint, check_writable, is_float
from updaters.config.fields import to_number
from updaters.errors import ConfigError, GradientError, brief, suggest
from updaters.state.catalog import Catalog
from updaters.state.nesting import dotted, is_branch
from updaters.state.views import LooseViews
from updaters.step.gradients import Gradients, checked
from updaters.step.plan import Plan
from updaters.step.sparse import added

if TYPE_CHECKING:
    from updaters.training.run import Run


class Intake:
    def __init__(self, run: "Run") -> None:
        self._run, self._buffers, self._device = run, run.buffers, run.device

    @cached_property
    def _written(self) -> Footprint:
        owned = [flat for name, flat in self._buffers.flat.items() if name != "grads"]
        return Footprint([*owned, *(self._buffers.borrowed or {}).values()])

    @cached_property
    def own(self) -> tuple[Gradients, list[Array]]:
        """The run's own gradients, and the arrays that they lie in."""
        grads = self._run.grads
        arrays = [grads[name] for name in self._run.catalog]
        on_device = [self._device.from_host(x) if is_float(x.dtype) else None for x in arrays]
        if isinstance(grads, LooseViews):
            return Gradients(on_device), arrays
        return Gradients(on_device, buffer=grads.flat), [grads.flat]

    def by_name(self, grads: Mapping[str, Any], plan: Plan) -> Gradients:
        found = checked(plan, self._by_index(grads).items(), self._written)
        arrays = [None if x is None else self._device.from_host(x) for x in found.arrays]
        return Gradients(arrays, found.rows)

    def _by_index(self, grads: Mapping[str, Any]) -> dict[int, Any]:
        """Those given under two names of one parameter are summed."""
        buffers, catalog = self._buffers, self._buffers.catalog
        found: dict[int, Any] = {}
        for name, gradient in grads.items():
            entry = catalog.get(name)
            if entry is None:
                if gradient is None and any(x.startswith(f"{name}.") for x in catalog):
                    continue  # a whole branch without gradients
                hint = suggest(name, catalog)
                raise GradientError(
                    f"got a gradient for {brief(name)}, which is no parameter. {hint}"
                )
            if gradient is None:
                continue
            if (earlier := found.get(entry.number)) is not None:
                if gradient is earlier and np.may_share_memory(gradient, self._run.grads[name]):
                    continue  # opt.grads holds the sum already, under both names
                where = f"the gradient of {name!r}"
                gradient = added(earlier, gradient, buffers.dtypes[entry.name], entry.shape, where)
            found[entry.number] = gradient
        return found


def named(grads: Any, catalog: Catalog) -> Mapping[str, Any]:
    if not is_branch(grads):
        raise GradientError(
            f"expected a mapping from names to gradients, got {brief(grads)}. "
            "Or fill opt.grads and call step()."
        )
    return dotted(grads, GradientError, catalog)


def positive(value: Any, name: str) -> float:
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
