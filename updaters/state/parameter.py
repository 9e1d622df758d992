"""One parameter: what the model says about it, and what a config adds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from updaters.arrays import (
    BYTE,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    Geometry,
    Shape,
    float_dtype,
    widened,
)
from updaters.config.clipping import AdaptiveClip, axes_within_a_unit
from updaters.config.constraints import NormConstraint, axes_of_norm
from updaters.config.settings import Settings
from updaters.config.slots import Slot, in_bytes, slots_of, starts_at_weights
from updaters.config.structure import Axes, Structure
from updaters.config.training import TrainingConfig, stored_as
from updaters.config.updater import FROM_WEIGHTS, UpdaterConfig
from updaters.errors import LayoutError

# The kinds of array that a parameter can have. Each array has a key: its kind, or "state/<slot>".
PER_WEIGHT = ("master", "average", "accumulator")
KINDS = ("params", "state", *PER_WEIGHT)


def kind_of(key: str) -> str:
    return key.partition("/")[0]


def layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


@dataclass(frozen=True)
class Spec:
    """What a model says about one parameter, whatever the config."""

    name: str
    geometry: Geometry
    dtype: DType = field(default=FLOAT32, compare=False, repr=False)
    unallocated: bool = field(default=False, repr=False)
    """It has no state yet, and gets it with its first gradient."""
    wide: bool = field(default=False, compare=False, repr=False)
    """Its "8bit" state stays float32, since its shards do not end where the 8-bit blocks do."""
    structure: Structure | None = field(default=None, compare=False, repr=False)
    """Its role, axes and depth. None if they must be guessed from its name."""

    @property
    def shape(self) -> Shape:
        return self.geometry.shape

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes in memory order, slowest first: (0, 1) is C order, and (1, 0) is F order."""
        return self.geometry.axes

    @property
    def layer(self) -> str:
        return layer_of(self.name)

    @property
    def short_name(self) -> str:
        """Its name within its layer."""
        return self.name if self.name == self.layer else self.name.rpartition(".")[2]


@dataclass(frozen=True, kw_only=True)
class Parameter(Spec):
    """One parameter of a `Layout`."""

    params: slice
    """Its part of the flat parameters, and of the flat gradients."""
    state: slice
    """Its part of the flat state: all its slots, end to end."""
    slots: Mapping[str, slice]
    structure: Structure = field(compare=False, repr=False)
    axes: Axes = field(compare=False)
    """Which axes are its `outputs`, and along which ones layers or experts are `stacked`."""
    number: int = field(repr=False)
    """Its position in the layout."""
    settings: Settings = field(repr=False)
    """What the config gives it, without the changes that were made in mid-run."""
    idle: bool = field(repr=False)
    """Whether it is frozen or has no state yet, and so has only its weights."""
    arrays: Mapping[str, Slot] = field(compare=False, repr=False)
    """Its weights, its slots and its further arrays, by key."""
    dtypes: Mapping[str, DType] = field(compare=False, repr=False)
    """The dtype of each kind of its arrays."""

    @property
    def role(self) -> str:
        """What it is in the model, as a group's `role` selects it."""
        return self.structure.role or "other"

    @property
    def updater(self) -> UpdaterConfig:
        """Its rule, after all groups."""
        return self.settings.updater

    @property
    def frozen(self) -> bool:
        return self.settings.frozen

    @property
    def rule_name(self) -> str:
        return "frozen" if self.frozen else self.updater.type

    @property
    def slot_specs(self) -> dict[str, Slot]:
        return {name: self.arrays[f"state/{name}"] for name in self.slots}

    def is_aside(self, key: str) -> bool:
        """Whether an array differs from the weights in shape or order, so that it is never sharded."""
        return self.arrays[key].geometry != self.geometry


def arrays_of(
    config: TrainingConfig, spec: Spec, settings: Settings
) -> tuple[dict[str, Slot], dict[str, DType]]:
    """A parameter's `arrays` and `dtypes`. Raises if it cannot be trained with these settings."""
    geometry, rule, state = spec.geometry, settings.updater, settings.state_dtype
    arrays, wide = {"params": Slot(0.0, geometry)}, widened(spec.dtype)
    dtypes = {
        "params": spec.dtype,
        "state": wide if state is None else BYTE if state == "8bit" else float_dtype(state),
    }
    further = {
        "master": spec.dtype != wide and config.master_weights,
        "average": config.ema is not None,
        "accumulator": config.accumulate > 1,
    }
    dtypes |= {kind: wide for kind, is_needed in further.items() if is_needed}
    if settings.frozen or spec.unallocated:
        return arrays, dtypes
    try:
        slots = in_bytes(rule, geometry, spec.wide) if state == "8bit" else slots_of(rule, geometry)
        if isinstance(settings.clip, AdaptiveClip):
            axes_within_a_unit(settings.clip, len(geometry.shape), settings.axes)
        for constraint in settings.constraints:
            if isinstance(constraint, NormConstraint):
                axes_of_norm(constraint, len(geometry.shape), settings.axes)
    except LayoutError as error:
        raise LayoutError(f"parameter {spec.name!r}: {error}") from None
    if spec.dtype == FLOAT16 and "master" not in dtypes:
        raise LayoutError(
            f"{spec.name!r} is float16, whose range is too small to train without a master. "
            'Use bfloat16, or take "master_weights": false out of the config.'
        )
    is_narrowed = spec.dtype == FLOAT64 and state == "8bit" and starts_at_weights(rule)
    if is_narrowed and not stored_as(config):
        raise LayoutError(
            f"{spec.name!r} is float64, and 8-bit state would round {rule.type}'s copy of "
            'it to float32. Use float32 weights, or take "state_dtype" out of the config.'
        )
    for name, slot in slots.items():
        arrays[f"state/{name}"] = slot
    for kind in PER_WEIGHT:
        if kind in dtypes:
            arrays[kind] = Slot(0.0 if kind == "accumulator" else FROM_WEIGHTS, geometry)
    return arrays, dtypes
