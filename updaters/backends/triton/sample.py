"""Tries newly compiled kernels on small parameters, against the reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from updaters.arrays import BYTE, FLOAT64, Array, Geometry, widened
from updaters.backends.host import HOST
from updaters.backends.reference.engine import ReferenceEngine
from updaters.backends.triton.layout import Fused
from updaters.config.blocks import Blocks
from updaters.config.settings import Settings
from updaters.config.slots import slots_of
from updaters.config.updater import FROM_WEIGHTS
from updaters.step.gradients import Gradients
from updaters.step.plan import FIRST_SLOT, Counters, Plan, Target, Values, cells_of
from updaters.step.protocols import Device, Engine

_SIZE = 5000  # about: enough for whole tiles and a tail
_RATE = 0.01
# A last bit may decide a sign or a rounding, and so a few values may differ by much.
_TOLERANCE, _OUTLIERS = 1e-4, 0.01


def check(
    plan: Plan,
    settings: Sequence[Settings],
    fused: Mapping[int, Fused],
    device: Any,
    engine_of: Callable[[Plan, Any], Engine],
) -> None:
    """Raises if they disagree."""
    examples = {}
    for index, (recipe, traced, _) in fused.items():
        target = plan.targets[index]
        examples[traced.passes, recipe.dtypes, recipe.roundings, target.geometry.axes] = target
    targets = [x for x in examples.values() if x.geometry.size]
    if not targets:
        return
    expected = _outcome(plan, targets, settings, HOST, ReferenceEngine)
    for name, found in _outcome(plan, targets, settings, device, engine_of).items():
        scale = _TOLERANCE * np.abs(expected[name]).mean()
        agrees = np.isclose(found, expected[name], _TOLERANCE, scale, equal_nan=True)
        if np.mean(~agrees) > _OUTLIERS:
            raise ArithmeticError(f"on a sample, they disagree with the reference about {name}")


def _outcome(
    plan: Plan, examples: list[Target], settings: Sequence[Settings], device: Device, engine_of: Any
) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    targets = [_small(x, number, rng, device) for number, x in enumerate(examples)]
    counts = np.zeros(len(targets), np.int64)
    initial = [[*settings[x.cohort].updater.scalars().values()] for x in targets]
    scalars = np.array([x + [0] * (max(map(len, initial)) - len(x)) for x in initial], FLOAT64)
    counters = Counters(counts, scalars, np.zeros(1, np.int64))
    engine = engine_of(Plan(targets, counters, plan.checks), device)
    scheduled = np.full((len(settings), 1 + max(len(cells_of(x)) for x in settings)), _RATE)
    for _ in range(3):
        gradients = [rng.normal(size=len(x.piece)).astype(x.gradient_dtype) for x in targets]
        outcome = engine.step(
            Gradients([*map(device.from_host, gradients)]), Values(settings, scheduled)
        )
    return {"the norm": np.array([outcome.norm or 0])} | {
        f"array {stream} of {target.name!r}": device.to_host(array).astype(FLOAT64)
        for target in targets
        for stream, array in enumerate(target.arrays())
        if array is not None
    }


def _small(target: Target, clock: int, rng: np.random.Generator, device: Device) -> Target:
    shape, axes = target.geometry
    longest = max(round(_SIZE ** (1 / max(sum(x > 1 for x in shape), 1))), 2)
    geometry = Geometry(tuple(min(x, longest) for x in shape), axes)
    weights = rng.normal(0, 0.1, geometry.size).astype(target.dtype)
    slots, dtypes = {}, target.dtypes()[FIRST_SLOT:]
    described = slots_of(target.settings.updater, geometry).items()
    for (name, slot), dtype in zip(described, dtypes, strict=False):
        if dtype == BYTE:
            values = np.zeros(Blocks.of(geometry).offset(geometry.size), BYTE)
        else:
            initial: Any = weights if slot.initial is FROM_WEIGHTS else slot.initial
            values = np.full(slot.geometry.size, initial, dtype)
        slots[name] = device.from_host(values)
    master, average = (
        None if x is None else device.from_host(weights.astype(widened(target.dtype)))
        for x in (target.master, target.average)
    )
    return target._replace(
        geometry=geometry, piece=range(geometry.size), clocks=range(clock, clock + 1), gather=None,
        weights=device.from_host(weights), master=master, average=average, slots=slots, device=device,
    )  # fmt: skip
