"""All that reads what earlier releases stored, and gives it the meaning that it had then."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

from updaters.checkpoint import container
from updaters.checkpoint.records import RunRecord, named_dtype
from updaters.checkpoint.snapshot import Snapshot
from updaters.config import registry
from updaters.config.base import Config, tagged_in
from updaters.config.training import Stored, TrainingConfig, as_stored, stored_as
from updaters.errors import ConfigError
from updaters.standalone.layer import LayerUpdater
from updaters.state import catalog
from updaters.state.catalog import Catalog
from updaters.state.layout import Layout, Placement
from updaters.state.views import StateViews, Views

_BOX = ".value"  # ended the name of each NNX parameter in the first release


def config_of(run: RunRecord) -> TrainingConfig:
    """It is spared the refusals that a user's config meets."""
    with registry.with_own(run.own_types):
        config = TrainingConfig.parse(run.config)
    if run.own_types is None:
        _check_whose(config, run.config)
    boxed = {old: name for name, old in unboxed_names(run.parameters).items()}
    narrow_starts = run.own_types is None or run.narrow_starts
    return as_stored(config, Stored(boxed | run.aliases, narrow_starts, (*run.parameters,)))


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


def first_state_dict(saved: Mapping[str, Any], name: str) -> Snapshot:
    """The first release kept the whole run in a torch state dict as bytes, under a key of its own."""
    manifest = container.unpack(saved["manifest"].cpu().numpy().tobytes(), name)
    buffers = {
        buffer: np.frombuffer(saved["buffers"][buffer].cpu().numpy(), named_dtype(dtype))
        for buffer, dtype in manifest["dtypes"].items()
    }
    return Snapshot(manifest["run"], buffers, manifest["extents"])


# Pickles. They name a class by its module, and hold its attributes as they were then.


def pickled_config(config: TrainingConfig) -> TrainingConfig:
    """That of a torch optimizer, which earlier releases did not mark as stored."""
    return as_stored(config, stored_as(config) or Stored(narrow_starts=True))


def put_gradients(pickled: Any, grads: Views) -> None:
    """They are by name, or from the first release one flat array."""
    if isinstance(pickled, Mapping):
        for name, values in pickled.items():
            grads[name] = values
    else:
        grads.flat = pickled


def _config(self: Config, state: dict[str, Any]) -> None:
    fields = type(self).model_fields
    added = {x: y.get_default() for x, y in fields.items() if x not in state["__dict__"]}
    BaseModel.__setstate__(self, state | {"__dict__": state["__dict__"] | added})


def _layout(self: Layout, state: dict[str, Any]) -> None:
    vars(self).update(state)
    if places := vars(self).pop("_placements", None):
        shapes = {name: place.shape for name, place in places.items()}
        order = {name: place.axes for name, place in places.items()}
        vars(self)["_catalog"] = Catalog(self.config, shapes, order, self.tied)


def _placement(self: Placement, state: dict[str, Any]) -> None:
    if "_geometry" in state:
        shape, axes = state["_geometry"]
        rule = {"updater": state["_settings"].updater, "frozen": state["_settings"].frozen}
        public = {key: x for key, x in state.items() if not key.startswith("_")}
        state = public | rule | {"shape": shape, "axes": axes}
    vars(self).update(state)


def _views(self: Views, state: dict[str, Any]) -> None:
    vars(self).update(state)
    if "_layout" in state:
        vars(self)["_catalog"] = Catalog.like(state["_layout"])


class _Entry(tuple[Any, ...]):
    """It had one more field than a `Parameter`."""

    def __new__(cls, *fields: Any) -> Any:
        return catalog.Parameter(*fields[:8], *fields[9:])


def _layer_updater(self: LayerUpdater, state: dict[str, Any]) -> None:
    vars(self).update(state, _steppers={})


# Each module that is gone, with the present module of each class that it had.
_MOVED = {
    "kernels": {},
    "kernels.sparse": {"SparseRows": "step.sparse"},
    "kernels.updater": {"GradientUpdater": "standalone.updater"},
    "rules.legacy_adagrad": {"LegacyAdaGrad": "standalone.legacy_adagrad"},
    "training.rebuilding": {"RebuildReport": "training.rebuild"},
    "interop.torch.naming": {"Model": "interop.torch.names"},
}


def _moved(classes: Mapping[str, str], name: str) -> Any:
    if name not in classes:
        raise AttributeError(name)
    return getattr(import_module(f"updaters.{classes[name]}"), name)


def _read_old_pickles() -> None:
    for old, classes in _MOVED.items():
        module = sys.modules[f"updaters.{old}"] = ModuleType(f"updaters.{old}")
        vars(module)["__getattr__"] = partial(_moved, classes)
    vars(catalog)["Entry"] = _Entry
    readers = {
        Config: _config,
        Layout: _layout,
        Placement: _placement,
        LayerUpdater: _layer_updater,
        Views: _views,
        StateViews: _views,
    }
    for kind, reader in readers.items():
        kind.__setstate__ = reader  # type: ignore[attr-defined]


_read_old_pickles()
