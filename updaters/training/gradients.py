"""Takes in the gradients that a user gives, by name or in `opt.grads`."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from updaters.arrays import Array, Footprint, check_writable, is_float
from updaters.config.fields import to_number
from updaters.errors import ConfigError, GradientError, brief, suggest
from updaters.state.inputs import dotted, is_branch
from updaters.state.layout import Layout
from updaters.state.memory import Memory
from updaters.state.views import LooseViews, Views
from updaters.step.gradients import Gradients, checked
from updaters.step.plan import Plan
from updaters.step.protocols import Device
from updaters.step.sparse import added


class Intake:
    """Turns a user's gradients into the `Gradients` that an engine reads."""

    def __init__(self, memory: Memory, device: Device) -> None:
        self._memory, self._device = memory, device
        self.own: tuple[Gradients, list[Array]] | None = None
        """The run's own gradients, and the arrays that they lie in."""

    @cached_property
    def _written(self) -> Footprint:
        """The memory that a step writes. A gradient that lies in it has to be copied first."""
        blocks = self._memory.blocks
        borrowed = () if blocks["params"] else self._memory.held.values()
        return Footprint([*borrowed, *(x for each in blocks.values() for x in each)])

    def take_own(self, grads: Views) -> tuple[Gradients, list[Array]]:
        arrays = [grads[name] for name in self._memory.layout]
        on_device = [self._device.from_host(x) if is_float(x.dtype) else None for x in arrays]
        flat = None if isinstance(grads, LooseViews) else grads.flat
        self.own = Gradients(on_device, buffer=flat), arrays if flat is None else [flat]
        return self.own

    def by_name(self, grads: Mapping[str, Any], plan: Plan, own: Callable[[], Views]) -> Gradients:
        found = checked(plan, self._by_index(grads, own).items(), self._written)
        arrays = [None if x is None else self._device.from_host(x) for x in found.arrays]
        return Gradients(arrays, found.rows)

    def _by_index(self, grads: Mapping[str, Any], own: Callable[[], Views]) -> dict[int, Any]:
        """The gradients by parameter number. Those under two names of a tied parameter are summed."""
        layout = self._memory.layout
        found: dict[int, Any] = {}
        for name, gradient in grads.items():
            parameter = layout.get(name)
            if parameter is None:
                if gradient is None and any(x.startswith(f"{name}.") for x in layout):
                    continue  # a whole branch without gradients
                hint = suggest(name, layout)
                raise GradientError(
                    f"got a gradient for {brief(name)}, which is no parameter. {hint}"
                )
            if gradient is None:
                continue
            if (earlier := found.get(parameter.number)) is not None:
                if gradient is earlier and np.may_share_memory(gradient, own()[name]):
                    continue  # opt.grads holds the sum already, under both names
                where = f"the gradient of {name!r}"
                gradient = added(earlier, gradient, parameter.dtype, parameter.shape, where)
            found[parameter.number] = gradient
        return found


def named(grads: Any, layout: Layout) -> Mapping[str, Any]:
    if not is_branch(grads):
        raise GradientError(
            f"expected a mapping from names to gradients, got {brief(grads)}. "
            "Or fill opt.grads and call step()."
        )
    return dotted(grads, GradientError, layout)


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
