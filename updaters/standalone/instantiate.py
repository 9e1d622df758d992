"""Lays a rule's slots over the caller's memory."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from updaters import arrays
from updaters.arrays import FLOAT16, Array, Geometry, Order, is_float
from updaters.config.length import check_filled
from updaters.config.slots import needs_shape, slots_of, starts_at_weights
from updaters.config.updater import UpdaterConfig
from updaters.errors import LayoutError, listed
from updaters.standalone.updater import GradientUpdater
from updaters.state.claims import claim
from updaters.state.part import Part
from updaters.state.resume import check_possible


def instantiate(
    rule: UpdaterConfig,
    view: Array | Mapping[str, Array] | None,
    initialize: bool,
    shape: int | Sequence[int] | None,
    order: Order,
    params: Array | None,
    scalars: Mapping[str, float] | None,
) -> GradientUpdater:
    """Make a rule's updater over `view`. Everything is checked before anything is written."""
    check_filled(rule)
    geometry = None
    first = next(iter(view.values()), None) if isinstance(view, Mapping) else None
    if shape is not None:
        geometry = Geometry.ordered(arrays.as_shape(shape, "shape"), order)
    elif params is not None:
        stated = order != "C"
        geometry = (
            Geometry.ordered(np.shape(params), order) if stated else Geometry.of(np.asarray(params))
        )
    elif needs_shape(rule):
        raise LayoutError(f"{rule.type} needs the parameter's shape. Pass shape=.")
    elif isinstance(first, np.ndarray):
        geometry = Geometry.of(first) if first.ndim > 1 else None
    elif order not in ("C", "c"):
        raise LayoutError(f"the order {order!r} means nothing without a shape. Pass shape= too.")
    slots = (
        _named_slots(rule, view, geometry)
        if isinstance(view, Mapping)
        else _cut(rule, view, geometry)
    )

    dtypes = {slot.dtype for slot in slots.values()}
    if len(dtypes) > 1 or not all(is_float(dtype) and dtype != FLOAT16 for dtype in dtypes):
        raise LayoutError(
            f"{rule.type}'s state: expected one of float32, float64 and bfloat16, "
            f"got {listed(map(str, dtypes))}."
        )
    if scalars is None and rule.scalars() and not initialize:
        raise LayoutError(
            f"resuming {rule.type} needs {listed(rule.scalars())} as well as its view. "
            "Pass the earlier updater's .scalars as scalars=."
        )
    values = rule.scalars() if scalars is None else scalars
    if set(values) != set(rule.scalars()):
        raise LayoutError(f"scalars: expected {list(rule.scalars())}, got {list(values)}.")
    row = np.array([[values[name] for name in rule.scalars()]], float)
    weights, declared = None, slots_of(rule, geometry or Geometry.ordered((2,)))
    if initialize and starts_at_weights(rule):
        if params is None or geometry is None or np.size(params) != geometry.size:
            raise LayoutError(f"{rule.type}'s state starts at the weights. Pass them as params=.")
        weights = geometry.flatten(np.reshape(params, geometry.shape))
        if (dtype := dtypes.pop()).itemsize < min(weights.itemsize, 4):
            raise LayoutError(
                f"{rule.type} keeps a copy of the weights, which {dtype} would round. "
                "Give it a view of their dtype."
            )
    updater = GradientUpdater(rule, slots, row, geometry)
    claim(updater, slots.items(), is_layout=False, initialize=initialize)
    parts = {name: Part(declared[name], range(flat.size), flat) for name, flat in slots.items()}
    for part in parts.values() if initialize else ():
        part.initialize(weights)
    if not initialize and len(slots) > 1:
        check_possible(rule, "its view", parts)
    return updater


def _cut(rule: UpdaterConfig, view: Array | None, geometry: Geometry | None) -> dict[str, Array]:
    names = list(rule.slots())
    if view is None and names:
        raise LayoutError(
            f"{rule.type} has state ({listed(names)}), got None as its view. "
            "Allocate config.state_size(n) values."
        )
    flat = np.empty(0) if view is None else arrays.flat_view(view, f"{rule.type}'s view")
    if geometry is None:
        if names and flat.size % len(names):
            raise LayoutError(
                f"{rule.type} needs {len(names)} state values per parameter ({listed(names)}), "
                f"got {flat.size} in all. Allocate the buffer with config.state_size(n)."
            )
        geometry = Geometry.ordered((flat.size // max(len(names), 1),))
    shapes = {name: slot.geometry.shape for name, slot in slots_of(rule, geometry).items()}
    if flat.size != (needed := rule.state_size(geometry.shape)):
        raise LayoutError(
            f"{rule.type} needs {needed} state values ({listed(shapes) or 'no slots'} for the shape "
            f"{geometry.shape}), got {flat.size}. Allocate the buffer with config.state_size(shape)."
        )
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
    return dict(zip(shapes, np.split(flat, ends), strict=False))


def _named_slots(
    rule: UpdaterConfig, views: Mapping[str, Array], geometry: Geometry | None
) -> dict[str, Array]:
    size = np.size(next(iter(views.values()), []))
    declared = slots_of(rule, geometry or Geometry.ordered((size,)))
    geometries = {name: slot.geometry for name, slot in declared.items()}
    if set(views) != set(geometries):
        raise LayoutError(f"{rule.type} needs the arrays {list(geometries)}, got {list(views)}.")
    slots = {}
    for name, expected in geometries.items():
        slots[name] = arrays.flat_view(views[name], f"{rule.type}'s slot {name!r}", expected)
        is_one_value = views[name].size == expected.size == 1
        if views[name].shape not in (expected.shape, (expected.size,)) and not is_one_value:
            raise LayoutError(
                f"{rule.type}'s slot {name!r}: expected the shape {expected.shape}, "
                f"got {views[name].shape}."
            )
    arrays.check_disjoint(slots)
    return slots
