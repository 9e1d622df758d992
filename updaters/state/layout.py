"""A model's parameters under a config, and where each lies in the flat arrays."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from updaters.arrays import Array, DType, Geometry, as_shape
from updaters.config.settings import Settings, resolve
from updaters.config.structure import Axes, Structure
from updaters.config.training import TrainingConfig, stored_as
from updaters.config.updater import UpdaterConfig
from updaters.errors import LayoutError, brief, joined, suggest
from updaters.state.inputs import Nested, check_names, dotted
from updaters.state.parameter import Parameter, Spec, arrays_of, layer_of
from updaters.state.patterns import check_patterns
from updaters.state.roles import by_names, stated

if TYPE_CHECKING:
    from updaters.standalone.layer import LayerUpdater

ConfigLike = TrainingConfig | UpdaterConfig | Mapping[str, Any] | str


class UnknownNameError(LayoutError, KeyError):
    """A name that is not there. It is also a KeyError, so that `get` works on mappings by name."""

    def __init__(self, name: object, kind: str = "", known: Any = ()) -> None:
        super().__init__(name)
        self._kind, self._known = kind, known

    def __str__(self) -> str:  # made late, as finding the nearest name takes time
        name = self.args[0]
        return f"there is no {self._kind} {brief(name)}. {suggest(name, self._known)}"


class LayerSlices(NamedTuple):
    """One layer's part of the flat parameters or gradients, and of the flat state."""

    params: slice
    state: slice


class Layout(Mapping[str, Parameter]):
    """Where each parameter and its state lie in the flat arrays: a `Parameter` by name, in order.

    Nested mappings, and lists of them, give dotted names.
    `order` is "C", "F" or a tuple of axes, for all parameters or by name. `tied` maps each further
    name of a parameter to its first. `roles` says by name or pattern what a parameter is, where its
    name does not.

    >>> layout = Layout({"type": "Adam"}, {"fc.weight": (3, 2), "fc.bias": (3,)})
    >>> layout.size, layout.state_size, layout["fc.bias"].slots["v"]
    (9, 18, slice(15, 18, None))
    """

    def __init__(
        self,
        config: ConfigLike,
        shapes: Nested,
        *,
        order: str | Mapping[str, Any] = "C",
        tied: Mapping[str, str] | None = None,
        roles: Mapping[str, Any] | None = None,
    ) -> None:
        check_names(shapes := dotted(shapes))
        orders = dotted(order) if isinstance(order, Mapping) else dict.fromkeys(shapes, order)
        for name in orders.keys() - shapes.keys():
            raise UnknownNameError(name, "parameter", shapes)
        specs = [
            Spec(name, Geometry.ordered(as_shape(x, f"parameter {name!r}"), orders.get(name, "C")))
            for name, x in shapes.items()
        ]
        self._lay_out(config, specs, tied, None, roles)
        check_patterns(self)

    @classmethod
    def of(
        cls,
        config: ConfigLike,
        specs: Iterable[Spec],
        tied: Mapping[str, str] | None = None,
        aliases: Mapping[str, str] | None = None,
        roles: Mapping[str, Any] | None = None,
        is_whole: bool = True,
    ) -> Self:
        """A layout from the specs that an adapter has found.

        `aliases` are further names that patterns match. Without `is_whole`, the specs are only a part
        of the model, so a group may match none of them.
        """
        layout = cls.__new__(cls)
        layout._lay_out(config, specs, tied, aliases, roles, is_whole)  # noqa: SLF001
        return layout

    def changed(
        self,
        config: ConfigLike | None = None,
        unallocated: Iterable[str] | None = None,
        aliases: Mapping[str, str] | None = None,
        roles: Mapping[str, Any] | None = None,
    ) -> "Layout":
        """The same model under another config, with state for other parameters, or with other roles."""
        names = self.unallocated if unallocated is None else set(unallocated)
        specs = [
            x if x.unallocated == (x.name in names) else replace(x, unallocated=x.name in names)
            for x in self.values()
        ]
        config = self.config if config is None else config
        return Layout.of(config, specs, self.tied, {**(aliases or {}), **self.aliases}, roles)

    def _lay_out(
        self,
        config: ConfigLike,
        specs: Iterable[Spec],
        tied: Mapping[str, str] | None,
        aliases: Mapping[str, str] | None,
        roles: Mapping[str, Any] | None = None,
        is_whole: bool = True,
    ) -> None:
        self.config = config if type(config) is TrainingConfig else TrainingConfig.parse(config)
        by_layer: dict[str, list[Spec]] = {}
        by_name = {}
        for spec in specs:
            by_layer.setdefault(layer_of(spec.name), []).append(spec)
            by_name[spec.name] = spec
        check_names(by_name)
        self._name(by_name, tied or {}, aliases or {})
        structures = _structures(self.config, by_name)
        structures = structures if roles is None else stated(structures, roles, self._first_names)
        model = {name: (len(x.geometry.shape), structures[name]) for name, x in by_name.items()}
        settings = resolve(self.config, model, self.tied, self.aliases, is_whole)
        self.size = self.state_size = 0
        self.parameters: dict[str, Parameter] = {}
        """The parameters by name. A tied one is here under its first name only."""
        self.derived: dict[object, Any] = {}
        """A cache for what is computed from this layout, which never changes."""
        self._layers = {
            layer: [self._append(x, structures[x.name], *settings[x.name]) for x in members]
            for layer, members in by_layer.items()
        }
        self.unallocated = frozenset(x.name for x in self.parameters.values() if x.unallocated)
        dtypes = {x.dtype for x in self.parameters.values()}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else None
        """The dtype of all the parameters, or None if they differ."""

    def _name(
        self, names: Mapping[str, Any], tied: Mapping[str, str], aliases: Mapping[str, str]
    ) -> None:
        self.tied, self.aliases = dict(tied), dict(aliases)
        if stored := stored_as(self.config):
            self.aliases |= {
                x: y for x, y in stored.aliases.items() if y in names and x not in names
            }
        self._first_names = self.tied | {x: self.tied.get(y, y) for x, y in self.aliases.items()}
        for name in self._first_names.values():
            if name not in names:
                raise UnknownNameError(name, "parameter", names)
        for name in self.tied.keys() & names.keys():
            raise LayoutError(f"{name!r} is tied to another name. Leave it out of the shapes.")

    def _append(
        self, spec: Spec, structure: Structure, settings: Settings, axes: Axes
    ) -> Parameter:
        alike = id(settings), spec.geometry, spec.dtype, spec.unallocated, spec.wide
        if alike not in self.derived:
            arrays, dtypes = arrays_of(self.config, spec, settings)
            lengths = {x[6:]: y.length for x, y in arrays.items() if x.startswith("state/")}
            self.derived[alike] = arrays, dtypes, lengths, spec.geometry.size
        arrays, dtypes, lengths, size = self.derived[alike]
        slots, start = {}, self.state_size
        for name, length in lengths.items():
            slots[name] = slice(self.state_size, self.state_size + length)
            self.state_size += length
        parameter = self.parameters[spec.name] = Parameter(
            spec.name, spec.geometry, spec.dtype, spec.unallocated and not settings.frozen, spec.wide,
            params=slice(self.size, self.size + size), state=slice(start, self.state_size),
            slots=slots, number=len(self.parameters), settings=settings,
            idle=settings.frozen or spec.unallocated, arrays=arrays, dtypes=dtypes,
            structure=structure, axes=axes,
        )  # fmt: skip
        self.size += size
        return parameter

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers' names, in the order of the flat arrays."""
        return tuple(self._layers)

    @property
    def state_dtype(self) -> DType:
        """The dtype of the state of the first parameter that is being trained."""
        parameters = self.parameters.values()
        return next((x for x in parameters if not x.idle), next(iter(parameters))).dtypes["state"]

    def instantiate(
        self,
        layer: str,
        view: Array | None,
        initialize: bool,
        *,
        params: Array | None = None,
        scalars: Mapping[str, Any] | None = None,
    ) -> "LayerUpdater":
        """One updater for a layer, whose state is `view`: the layer's slice of the flat state.

        `initialize` fills the state with its initial values; otherwise it is kept, and `scalars`
        takes the earlier updater's. State that starts at the weights takes them from `params`,
        or else from the first step.
        """
        from updaters.standalone.layer import LayerUpdater

        return LayerUpdater.instantiate(self, layer, view, initialize, params, scalars)

    def layer(self, name: str) -> LayerSlices:
        """The slices of a layer, which is a parameter's name up to its last dot."""
        first, last = (members := self.members(name))[0], members[-1]
        return LayerSlices(
            slice(first.params.start, last.params.stop), slice(first.state.start, last.state.stop)
        )

    def members(self, layer: str) -> list[Parameter]:
        """The parameters of a layer, in order."""
        if layer in self._layers:
            return self._layers[layer]
        for alias in self.aliases:
            if layer_of(alias) == layer:
                return self._layers[self[alias].layer]
        raise UnknownNameError(layer, "layer", self._layers)

    def named(self, name: str) -> list[Parameter]:
        """The parameter of this name, or those of the layer. Empty if it is neither."""
        return [self[name]] if name in self else self._layers.get(name, [])

    def answer_to(self, names: Mapping[str, str]) -> None:
        """Add names under which `layout[name]` finds a parameter. Patterns do not match them."""
        self._first_names |= {
            x: y for x, y in names.items() if x not in self and y in self.parameters
        }

    def __getitem__(self, name: str) -> Parameter:
        try:
            return self.parameters[self._first_names.get(name, name)]
        except KeyError:
            raise UnknownNameError(name, "parameter", self.parameters) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def values(self) -> ValuesView[Parameter]:
        return self.parameters.values()

    def items(self) -> ItemsView[str, Parameter]:
        return self.parameters.items()

    def __getstate__(self) -> dict[str, Any]:
        specs = []
        for x in self.values():
            structure = x.structure.role, *x.structure.axes, *x.structure[2:]
            specs.append((x.name, *x.geometry, x.dtype, x.unallocated, x.wide, structure))
        return {"config": self.config, "specs": specs, "tied": self.tied, "aliases": self.aliases}

    def __setstate__(self, state: dict[str, Any]) -> None:
        specs = []
        for name, shape, order, dtype, idle, wide, stored in state["specs"]:
            role, outputs, stacked, *rest = stored
            structure = Structure(role, Axes(outputs, stacked), *rest)
            specs.append(Spec(name, Geometry(shape, order), np.dtype(dtype), idle, wide, structure))
        self._lay_out(state["config"], specs, state["tied"], state["aliases"])

    def __repr__(self) -> str:
        parts = joined(f"{name!r}: {x.shape} {x.rule_name}" for name, x in self.items())
        return f"<Layout of {self.size:,} values and {self.state_size:,} state values: {parts}>"


def _structures(config: TrainingConfig, specs: Mapping[str, Spec]) -> dict[str, Structure]:
    """Each parameter's role and axes.

    What the user stated wins, then what was saved with the config, then what the adapter found, and
    last what the names suggest.
    """
    stored, found = stored_as(config), {}
    needs_roles = config.reads_roles
    for name, spec in specs.items():
        own = spec.structure
        if stored is not None and not (own and own.is_stated):
            shape, saved = stored.structures.get(name, (None, None))
            own = saved if shape == spec.geometry.shape else own
        if own is not None and (own.role or not needs_roles):
            found[name] = own
    if len(found) == len(specs):
        return found
    return by_names(tuple((name, x.geometry.shape) for name, x in specs.items())) | found
