"""One updater for all the parameters of a layer, on that layer's slices of the flat arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from updaters import arrays
from updaters.arrays import BYTE, FLOAT16, FLOAT32, FLOAT64, Array, DType, Footprint
from updaters.config.clipping import GlobalNorm
from updaters.config.length import check_filled
from updaters.config.training import TrainingConfig
from updaters.config.updater import FROM_WEIGHTS
from updaters.errors import ConfigError, GradientError, LayoutError, brief, suggest
from updaters.standalone.stepper import Owner, StandaloneStepper
from updaters.standalone.updater import GradientUpdater
from updaters.state.claims import claim
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter
from updaters.state.part import Part
from updaters.state.resume import check_possible, scalars_by_name
from updaters.state.views import slot_views
from updaters.step.gradients import Gradients, checked
from updaters.step.plan import Counters, Plan, Target
from updaters.step.sparse import SparseRows, as_gradient
from updaters.step.trace import shares_sums


class LayerUpdater(GradientUpdater):
    """The updater of one layer, which `Layout.instantiate` or `Optimizer.updater` makes.

    Each parameter has the rule, rate, penalties and clipping that the config's groups give it. The
    step number, which bias correction reads, is `iteration + 1`.
    """

    def __init__(
        self, layout: Layout, layer: str, view: Array, scalars: Array, owner: Owner | None = None
    ) -> None:
        self._training, self._layer, self._members = layout.config, layer, layout.members(layer)
        self._view, self._scalars, self._owner = view, scalars, owner
        self._size = self._members[-1].params.stop - self._members[0].params.start
        self._unstarted = False
        self._steppers: dict[tuple[DType, bool], StandaloneStepper] = {}
        if owner is None:  # an owner refuses only outside `Optimizer.stepping`
            check_can_stand_alone(layout, self._members, follows_a_run=False)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_steppers": {}}

    @property
    def config(self) -> TrainingConfig:  # type: ignore[override]
        return self._training

    @property
    def state(self) -> Mapping[str, Mapping[str, Array]]:  # type: ignore[override]
        """Each parameter's slots, under its name within the layer."""
        return {x.short_name: slot_views(self._slots_of(x)) for x in self._members}

    @property
    def scalars(self) -> dict[str, dict[str, float]]:  # type: ignore[override]
        """The rules' scalars, for each parameter that has any. Resuming needs them."""
        return {
            member.short_name: dict(zip(member.updater.scalars(), row, strict=False))
            for member, row in zip(self._members, self._scalars.tolist(), strict=True)
            if member.updater.scalars() and not member.frozen
        }

    def apply(
        self,
        gradient: Array,
        iteration: int,
        epoch: int | None = None,
        *,
        params: Array | None = None,
    ) -> None:
        """Turn the layer's flat gradient into its update, in place. A frozen part becomes 0."""
        flat = self._flat(gradient, "the gradient", GradientError)
        arrays.check_disjoint({"the gradient": flat, "the state": self._view})
        stepper = self._engine_for(flat.dtype, writes_update=True)
        weights = None
        if params is not None:
            weights = self._cut(np.array(as_gradient(params, flat.dtype, flat.shape, "params")))
        elif stepper.reads_weights or self._unstarted:
            raise LayoutError(f"the layer {self._layer!r} reads the weights. Pass them as params=.")
        self._run(stepper, Gradients(self._cut(flat)), iteration, epoch, weights)
        for member, part in zip(self._members, self._cut(flat), strict=True):
            if member.frozen:
                part[:] = 0

    def step(
        self,
        params: Array,
        gradient: Array | SparseRows | Mapping[str, Any],
        iteration: int | None = None,
        epoch: int | None = None,
    ) -> None:
        """Subtract the update from the layer's flat `params`, and leave the gradient alone.

        The gradient is flat too, or else a mapping by name, which may hold `SparseRows`.
        """
        if self._owner is not None and self._owner.takes(params, gradient):
            return
        flat = self._flat(params, "params", LayoutError)
        arrays.check_disjoint({"params": flat, "the state": self._view})
        stepper, written = self._engine_for(flat.dtype, False), Footprint([flat, self._view])
        if isinstance(gradient, SparseRows):
            if len(self._members) > 1:
                raise GradientError(
                    f"the layer {self._layer!r} has several parameters, so SparseRows go in a "
                    f"mapping by name, such as {{{self._members[0].short_name!r}: rows}}."
                )
            gradient = {self._members[0].short_name: gradient}
        if isinstance(gradient, Mapping):
            given = [(self._index_of(name), x) for name, x in gradient.items()]
            gradients = checked(stepper.plan, given, written)
        else:
            where = f"the gradient of the layer {self._layer!r}"
            dense = np.require(
                as_gradient(gradient, flat.dtype, flat.shape, where), requirements=("C", "A")
            )
            gradients = Gradients(self._cut(dense.copy() if written.overlaps(dense) else dense))
        self._run(stepper, gradients, iteration, epoch, self._cut(flat))

    def _run(
        self,
        stepper: StandaloneStepper,
        gradients: Gradients,
        iteration: int | None,
        epoch: int | None,
        weights: Any,
    ) -> None:
        if self._unstarted:
            self._start_at(weights)
        stepper.step(gradients, iteration, epoch, weights)
        self._unstarted = False

    def _start_at(self, weights: list[Array]) -> None:
        for member, part in zip(self._members, weights, strict=True):
            for slot in self._slots_of(member).values():
                if slot.slot.initial is FROM_WEIGHTS:
                    slot.initialize(part)

    def _initialize(self, params: Array | None) -> None:
        """Fill the state. Without `params`, slots that start at the weights wait for the first step."""
        weights = None
        if params is not None:
            weights = self._cut(
                as_gradient(params, np.asarray(params).dtype, (self._size,), "params")
            )
        slots = [part for member in self._members for part in self._slots_of(member).values()]
        for part in slots:
            part.initialize(np.zeros(()))
        if weights is None:
            self._unstarted = any(x.slot.initial is FROM_WEIGHTS for x in slots)
        else:
            self._start_at(weights)

    def _index_of(self, name: object) -> int:
        names = [member.short_name for member in self._members]
        if name not in names:
            raise GradientError(
                f"the layer {self._layer!r} has no parameter {brief(name)}. {suggest(name, names)}"
            )
        return names.index(name)

    def _flat(self, array: Array, what: str, error: type[Exception]) -> Array:
        flat, state = arrays.flat_view(array, what), self._view
        free = (
            any(x.settings.state_dtype for x in self._members)
            or not state.size
            or state.itemsize == 2
        )
        if flat.dtype not in ((FLOAT32, FLOAT64) if free else (state.dtype,)):
            wanted = "float32 or float64" if free else state.dtype
            raise error(f"{what}: expected the dtype {wanted}, got {flat.dtype}.")
        if array.shape != (self._size,):
            raise error(
                f"{what}: expected the {self._size} values of the layer {self._layer!r} as a flat "
                f"array, got the shape {array.shape}. Slice it by layout.layer({self._layer!r}).params."
            )
        return flat

    def _cut(self, flat: Array) -> list[Array]:
        start = self._members[0].params.start
        return [flat[x.params.start - start : x.params.stop - start] for x in self._members]

    def _slots_of(self, member: Parameter) -> dict[str, Part]:
        start, specs = self._members[0].state.start, member.slot_specs
        return {
            name: Part.whole(
                specs[name], specs[name].typed(self._view[at.start - start : at.stop - start])
            )
            for name, at in member.slots.items()
        }

    def _engine_for(self, dtype: DType, writes_update: bool) -> StandaloneStepper:
        if (dtype, writes_update) not in self._steppers:
            targets = [
                Target(
                    member.name, member.geometry, member.settings, dtype, dtype,
                    range(member.geometry.size), index,
                    member.layer, range(index, index + 1),
                    slots={name: x.flat for name, x in self._slots_of(member).items()},
                    state_dtype=self._view.dtype,
                    encodings=tuple(slot.encoding for slot in member.slot_specs.values()),
                )
                for index, member in enumerate(self._members)
            ]  # fmt: skip
            counters = Counters(
                np.zeros(len(targets), np.int64), self._scalars, np.zeros(1, np.int64)
            )
            checks = self._training.on_nonfinite != "ignore"
            self._steppers[dtype, writes_update] = StandaloneStepper(
                Plan(targets, counters, checks, writes_update), self._owner
            )
        return self._steppers[dtype, writes_update]

    def __repr__(self) -> str:
        parts = ", ".join(f"{x.short_name}: {x.shape} {x.rule_name}" for x in self._members)
        size = f"{self._view.size:,} state values"
        return f"<GradientUpdater of the layer {self._layer!r}: {parts}; {size}>"

    @classmethod
    def instantiate(
        cls,
        layout: Layout,
        layer: str,
        view: Array | None,
        initialize: bool,
        params: Array | None,
        scalars: Any,
    ) -> "LayerUpdater":
        """Make a layer's updater over `view`. Everything is checked before anything is written."""
        members = layout.members(layer)
        stated, *others = {x.settings.state_dtype for x in members if x.slots} or {None}
        if others:
            raise LayoutError(
                f"the layer {layer!r} has state of several dtypes, which no one view can hold."
            )
        stated = BYTE.name if stated == "8bit" else stated
        size, where = members[-1].state.stop - members[0].state.start, f"the state of {layer!r}"
        flat = (
            np.empty(0, stated and arrays.float_dtype(stated))
            if view is None
            else arrays.flat_view(view, where)
        )
        if flat.size != size:
            raise LayoutError(
                f"{where}: expected {size} values, got {'None' if view is None else flat.size}. "
                f"Slice the flat state by layout.layer({layer!r}).state."
            )
        if (
            not (arrays.is_float(flat.dtype) or stated == BYTE.name)
            or flat.dtype == FLOAT16
            or stated not in (None, flat.dtype.name)
        ):
            wanted = stated or "float32, float64 or bfloat16"
            raise LayoutError(f"{where}: expected the dtype {wanted}, got {flat.dtype}.")
        values = scalars_by_name(members, scalars, within_layer=True, required=not initialize)
        table = np.zeros((len(members), max(map(len, values.values()))))
        for row, own in zip(table, values.values(), strict=True):
            row[: len(own)] = list(own.values())
        self = cls(layout, layer, flat, table)
        slots = [(x, y.flat) for member in members for x, y in self._slots_of(member).items()]
        claim(self, slots, is_layout=True, initialize=initialize)
        if initialize:
            self._initialize(params)
        for member in () if initialize else members:
            check_possible(member.updater, repr(member.name), self._slots_of(member))
        return self


def check_can_stand_alone(layout: Layout, members: list[Parameter], follows_a_run: bool) -> None:
    """Raise if the config needs more than an updater has: these parameters, and one call."""
    check_filled(layout.config)
    config, trained = layout.config, [x for x in members if not x.frozen]

    def spans_others(key: Callable[[Parameter], object], members: list[Parameter]) -> bool:
        keys, names = set(map(key, members)), {x.name for x in members}
        others = (x for x in layout.values() if not (x.frozen or x.name in names))
        return bool(members) and any(key(x) in keys for x in others)

    parts = {
        "GlobalNorm": spans_others(
            lambda x: (type(x.settings.clip), x.settings.clip_group),
            [x for x in trained if isinstance(x.settings.clip, GlobalNorm)],
        ),
        "a rule's sums over other layers": spans_others(
            lambda x: x.updater.type, [x for x in trained if shares_sums(x.settings, x.geometry)]
        ),
        "accumulate": config.accumulate > 1,
        "ema": config.ema is not None,
        "plateau": config.plateau is not None and not follows_a_run,
        "skip_spikes": config.skip_spikes is not None,
        'on_nonfinite "skip"': config.on_nonfinite == "skip",
    }
    if trained and (left := [name for name, present in parts.items() if present]):
        raise ConfigError(
            f"an updater sees one layer and one call, so it cannot carry out {', '.join(left)}. "
            "Step an Optimizer's updaters inside `with opt.stepping():`, or take that out of the config."
        )
