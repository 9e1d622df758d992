"""The part of a checkpoint's manifest that depends only on the layout."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from updaters.arrays import DType, is_float
from updaters.checkpoint import upgrade
from updaters.checkpoint.records import Location, dtype_name
from updaters.config import registry
from updaters.config.base import tagged_in
from updaters.config.problems import located
from updaters.config.settings import NARROW
from updaters.config.slots import starts_at_weights
from updaters.config.structure import Structure
from updaters.config.text import check_limits
from updaters.config.updater import overrides
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter


@dataclass
class Outline:
    """A layout's config, and where its arrays lie in a file. It is computed once."""

    config: dict[str, Any]
    own_types: list[str]
    narrow_starts: bool
    evaluated_apart: bool
    sizes: dict[str, tuple[DType, int]] = field(default_factory=dict)
    """The dtype and length of each buffer in the file. There is one for each kind of array and dtype."""
    locations: dict[str, dict[str, Location]] = field(default_factory=dict)
    """Where each parameter's arrays lie in those buffers, by key."""
    starts: dict[str, dict[str, Location]] = field(default_factory=dict)
    """Where each parameter's first array of each kind lies."""
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each parameter's `ParameterRecord`, without its progress."""
    loaded_with: set[object] = field(default_factory=set)
    """The sets of user-defined types with which a save has passed a full check by reading it back."""


def outline_of(layout: Layout, absent: Collection[str] = ()) -> Outline:
    """A layout's `Outline`, cached. It leaves no room for the weights of `absent` parameters."""
    if (key := ("outline", *absent)) in layout.derived:
        known: Outline = layout.derived[key]
        return known
    config = layout.config.to_dict()
    with located("the config"):
        check_limits(config)
    kinds = {id(x.settings): x.settings for x in layout.values()}.values()
    narrows = any(x.state_dtype in NARROW and starts_at_weights(x.updater) for x in kinds)
    apart = any(overrides(type(x.updater), "evaluation_weight") and not x.frozen for x in kinds)
    outline = Outline(config, own_types(layout.config), narrows, apart)
    trained = [x for x in layout.values() if not x.idle]
    first = (trained or [*layout.values()])[0].dtypes
    # With one buffer of each kind, a file need not name them by parameter.
    is_plain = (
        layout.dtype is not None
        and is_float(layout.dtype)
        and not (layout.unallocated or absent)
        and is_float(first["state"])
        and ("master" in first or layout.dtype.itemsize > 2)
        and all(x.dtypes == first for x in trained)
    )
    if is_plain:  # it has these even where they are empty
        outline.sizes = {kind: (dtype, 0) for kind, dtype in first.items()}
    wanted = {
        name: {
            kind: dtype
            for kind, dtype in x.dtypes.items()
            if (name not in absent if kind == "params" else not x.idle)
        }
        for name, x in layout.items()
    }
    in_use = [kind for kind, _ in {pair for own in wanted.values() for pair in own.items()}]
    for name, parameter in layout.items():
        starts = outline.starts[name] = {}
        for kind, dtype in wanted[name].items():
            buffer = kind if in_use.count(kind) == 1 else f"{kind}/{dtype.name}"
            span = parameter.state if kind == "state" else parameter.params
            starts[kind] = Location(buffer, outline.sizes.get(buffer, (dtype, 0))[1])
            outline.sizes[buffer] = dtype, starts[kind].start + span.stop - span.start
        outline.locations[name] = own = dict(starts)
        for slot, at in parameter.slots.items():
            buffer, start = starts["state"]
            own[f"state/{slot}"] = Location(buffer, start + at.start - parameter.state.start)
        outline.records[name] = _record(parameter, own)
        if not is_plain:
            outline.records[name] |= {
                "dtype": dtype_name(parameter.dtype),
                "dormant": parameter.unallocated,
                "buffers": {kind: x.buffer for kind, x in starts.items()},
            }
    layout.derived[key] = outline
    return outline


def _record(parameter: Parameter, locations: Mapping[str, Location]) -> dict[str, Any]:
    return {
        "shape": list(parameter.shape),
        "axes": list(parameter.order),
        "offset": locations["params"].start if "params" in locations else 0,
        "slots": {
            name: {"shape": list(slot.geometry.shape), "offset": locations[f"state/{name}"].start}
            | ({"encoding": slot.encoding} if slot.encoding else {})
            for name, slot in parameter.slot_specs.items()
        },
        **dict.fromkeys(["steps", "scalars", "pending"]),
        "updater": parameter.updater.type,
        "frozen": parameter.frozen,
        **_structure(parameter.structure),
    }


def _structure(structure: Structure) -> dict[str, Any]:
    """A parameter's role, axes and depth as the file has them, with defaults left out."""
    role, (outputs, stacked), depth, is_stated = structure
    fields = {
        "role": role,
        "outputs": [*outputs],
        "stacked": [*stacked],
        "depth": depth,
        "stated": is_stated,
    }
    return {
        key: x
        for key, x in fields.items()
        if x is not None and x is not False and x != ([0] if key == "outputs" else [])
    }


def is_own_config(layout: Layout, stored: Any) -> bool:
    """Whether a stored config, as JSON text or as data, is this layout's."""
    own = outline_of(layout).config
    return stored in (own, json.dumps(own)) or upgrade.is_config(stored, layout.config)


def own_types(*configs: object) -> list[str]:
    """The names of the user's own rules and schedules among these."""
    return sorted({x.type for x in tagged_in(configs) if not registry.is_built_in(type(x))})
