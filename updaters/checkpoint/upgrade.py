"""All that reads what earlier releases stored, and gives it the meaning that it had then."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

from updaters.arrays import Geometry
from updaters.checkpoint import container
from updaters.checkpoint.contents import Contents
from updaters.checkpoint.records import RunRecord, named_dtype
from updaters.config import registry
from updaters.config.base import Config, tagged_in
from updaters.config.settings import Settings
from updaters.config.structure import FIRST_AXIS, Structure
from updaters.config.training import Stored, TrainingConfig, as_stored, stored_as
from updaters.errors import ConfigError
from updaters.standalone.layer import LayerUpdater
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter, Spec, arrays_of
from updaters.state.part import Part
from updaters.state.views import StateViews, Views

_BOX = ".value"  # ended the name of each NNX parameter in the first release


def config_of(run: RunRecord) -> TrainingConfig:
    """A checkpoint's config, marked as stored so that it keeps the meaning that it had."""
    with registry.with_own(run.own_types):
        config = TrainingConfig.parse(run.config)
    if run.own_types is None:
        _check_whose(config, run.config)
    unboxed = unboxed_names(run.parameters)
    boxed = {old: name for name, old in unboxed.items()}
    narrow_starts = run.own_types is None or run.narrow_starts
    structures = {name: (tuple(x.shape), x.structure) for name, x in run.parameters.items()}
    structures |= {name: structures[old] for name, old in unboxed.items()}
    return as_stored(
        config, Stored(boxed | run.aliases, narrow_starts, (*run.parameters,), structures)
    )


def with_first_axis(config: Any) -> Any:
    """A config's data as an earlier release wrote it, in which AdaptiveClip had the axis 0 by default."""
    if isinstance(config, list):
        return [*map(with_first_axis, config)]
    if not isinstance(config, dict):
        return config
    own = {key: with_first_axis(x) for key, x in config.items()}
    return {"axis": 0} | own if own.get("type") == "AdaptiveClip" else own


def unboxed_names(names: Iterable[str]) -> dict[str, str]:
    """Today's name for each that the first release gave to an NNX parameter."""
    return {name.removesuffix(_BOX): name for name in names if name.endswith(_BOX)}


def _check_whose(config: TrainingConfig, data: Mapping[str, Any]) -> None:
    """Before format 3, only its fields tell a user's type from ours of the same name."""
    ours = {x.type for x in tagged_in(config) if registry.is_built_in(type(x))}
    for part in (data, *data.get("groups", ())):
        for fields in (part.get("updater") or {}, part.get("clip") or {}):
            name = fields.get("type")
            if name in ours & registry.ADDED.keys() and registry.ADDED[name] not in fields:
                raise ConfigError(
                    f"its {name} is a type of your own, and not the one that updaters has now. "
                    "Register yours first, with @updaters.register."
                )


def is_config(stored: Any, config: TrainingConfig) -> bool:
    """Whether some JSON, as text or as data, means this config. An older one lacks newer fields."""
    with suppress(ConfigError):
        return TrainingConfig.parse(stored) == config
    return False


def first_state_dict(saved: Mapping[str, Any], name: str) -> Contents:
    """The first release kept the whole run in a torch state dict as bytes, under a key of its own."""
    manifest = container.unpack(saved["manifest"].cpu().numpy().tobytes(), name)
    buffers = {
        buffer: np.frombuffer(saved["buffers"][buffer].cpu().numpy(), named_dtype(dtype))
        for buffer, dtype in manifest["dtypes"].items()
    }
    return Contents(manifest["run"], buffers, manifest["extents"])


# Pickles. They name a class by its module, and hold its attributes as they were then.


def pickled_config(config: TrainingConfig) -> TrainingConfig:
    """The config of a pickled layout or torch optimizer, which earlier releases did not mark as stored."""
    return as_stored(config, stored_as(config) or Stored(narrow_starts=True))


def put_gradients(pickled: Any, grads: Views) -> None:
    """Restore pickled gradients. They are by name, or one flat array if from the first release."""
    if isinstance(pickled, Mapping):
        for name, values in pickled.items():
            grads[name] = values
    else:
        grads.flat[:] = pickled


def _config(self: Config, state: dict[str, Any]) -> None:
    fields = type(self).model_fields
    added = {x: y.get_default() for x, y in fields.items() if x not in state["__dict__"]}
    BaseModel.__setstate__(self, state | {"__dict__": state["__dict__"] | added})


class _Record(tuple[Any, ...]):
    """Stands in for a named tuple that is gone."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


class _Object:
    """Stands in for another class that is gone."""


def _parameter_of(
    name: str, geometry: Geometry, settings: Settings, params: slice, state: slice, number: int
) -> Parameter:
    """A `Parameter` from an old pickle's fields. Those had no dtype, which only a run's layout needs."""
    config = as_stored(TrainingConfig(updater=settings.updater), Stored())
    arrays, dtypes = arrays_of(
        config,
        Spec(
            name,
            geometry,
            unallocated=not settings.frozen and state.start == state.stop and geometry.size > 0,
        ),
        settings,
    )
    lengths = {key[6:]: x.length for key, x in arrays.items() if key.startswith("state/")}
    ends = zip(lengths.items(), accumulate(lengths.values()), strict=True)
    slots = {x: slice(state.start + end - n, state.start + end) for (x, n), end in ends}
    return Parameter(
        name, geometry, params=params, state=state, slots=slots, number=number, settings=settings,
        idle=settings.frozen, arrays=arrays, dtypes=dtypes, structure=Structure(), axes=FIRST_AXIS,
    )  # fmt: skip


class _Entry(tuple[Any, ...]):
    """Stands in for the old record of a parameter in a layout or a layer's updater."""

    def __new__(cls, name: str, number: int, geometry: Any, settings: Any, *rest: Any) -> Any:
        return _parameter_of(name, geometry, settings, rest[0], rest[1], number)


def _parameter(self: Parameter, state: dict[str, Any]) -> None:
    if "_geometry" in state:
        keys = "name", "_geometry", "_settings", "params", "state", "_index"
        state = vars(_parameter_of(*(state[key] for key in keys)))
    vars(self).update(state)


def _layout(self: Layout, state: dict[str, Any]) -> None:
    if "_catalog" in state:
        state = state["_catalog"].__getstate__()
    elif "specs" not in state:
        places, idle = state.get("entries") or state["_placements"], state.get("dormant", ())
        wide = state.get("wide", ())
        specs = [
            (x, *y.geometry, "float32", x in idle, x in wide, (None, (0,), ()))
            for x, y in places.items()
        ]
        state = {"aliases": {}, **state, "specs": specs, "config": pickled_config(state["config"])}
    _set_layout(self, state)


_set_layout = Layout.__setstate__


def _views(self: Views | StateViews, state: dict[str, Any]) -> None:
    layout = state.pop("_catalog", None) or state["_layout"]
    vars(self).update(state, _layout=layout)
    if isinstance(self, StateViews) and "_parts" not in state:
        held = vars(self).pop("_buffers", None)
        vars(self)["_parts"] = {
            name: {
                f"state/{slot}": Part.whole(
                    x.slot_specs[slot], held.parts[name][4][slot] if held else state["_flat"][at]
                )
                for slot, at in x.slots.items()
            }
            for name, x in layout.items()
        }


def _layer_updater(self: LayerUpdater, state: dict[str, Any]) -> None:
    vars(self).update(state, _steppers={})
    if "_entries" in state:
        vars(self)["_members"] = vars(self).pop("_entries")


# Each module that is gone, with the present path of each class that it had.
_MOVED: dict[str, dict[str, Any]] = {
    "kernels": {},
    "kernels.sparse": {"SparseRows": "step.sparse"},
    "kernels.updater": {"GradientUpdater": "standalone.updater"},
    "rules.legacy_adagrad": {"LegacyAdaGrad": "standalone.legacy_adagrad"},
    "training.rebuilding": {"RebuildReport": "training.rebuild"},
    "training.report": {"StepReport": "training.step"},
    "interop.torch.naming": {"Model": "interop.torch.names"},
    "checkpoint.snapshot": {"Snapshot": _Record},
    "state.catalog": {"Catalog": Layout, "Entry": _Entry},
    "state.buffers": {"Buffers": _Object, "Part": _Record},
    "state.shelves": {"Shelves": _Object, "Spot": _Record},
}


def _moved(classes: Mapping[str, Any], name: str) -> Any:
    if name not in classes:
        raise AttributeError(name)
    found = classes[name]
    return getattr(import_module(f"updaters.{found}"), name) if isinstance(found, str) else found


def _read_old_pickles() -> None:
    for old, classes in _MOVED.items():
        module = sys.modules[f"updaters.{old}"] = ModuleType(f"updaters.{old}")
        vars(module)["__getattr__"] = partial(_moved, classes)
    vars(sys.modules[Layout.__module__])["Placement"] = Parameter
    readers = {
        Config: _config,
        Layout: _layout,
        Parameter: _parameter,
        LayerUpdater: _layer_updater,
        Views: _views,
        StateViews: _views,
    }
    for kind, reader in readers.items():
        kind.__setstate__ = reader  # type: ignore[attr-defined]


_read_old_pickles()
