"""Where each parameter and each slot lies in the flat arrays. `Layout` is its public view."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from updaters.arrays import Geometry, Order, Shape, as_shape
from updaters.config.clipping import AdaptiveClip, axes_within_a_unit
from updaters.config.settings import Settings, near_misses, resolve
from updaters.config.slots import Slot, in_bytes, slots_of
from updaters.config.training import TrainingConfig
from updaters.config.updater import UpdaterConfig
from updaters.errors import LayoutError, brief, suggest, warn

ConfigLike = TrainingConfig | UpdaterConfig | Mapping[str, Any] | str


class UnknownNameError(LayoutError, KeyError):
    """Also a KeyError, so that `in` and `get` work on mappings by name."""

    def __init__(self, name: object, kind: str = "", known: Any = ()) -> None:
        super().__init__(name)
        self._kind, self._known = kind, known

    def __str__(self) -> str:  # made late, as finding the nearest name takes time
        name = self.args[0]
        return f"there is no {self._kind} {brief(name)}. {suggest(name, self._known)}"


class Entry(NamedTuple):
    """One parameter."""

    name: str
    number: int
    """Its position among the parameters."""
    geometry: Geometry
    settings: Settings
    """As the config has them, without overrides."""
    params: slice
    state: slice
    slots: Mapping[str, Slot]
    slot_starts: Mapping[str, int]
    trainable_start: int
    """The values before it that are not frozen. Only `Placement`, whose fields are fixed, has it."""
    dormant: bool = False
    """It has no state yet, and gets it with its first gradient."""

    @property
    def idle(self) -> bool:
        """Whether it has nothing but its weights."""
        return self.dormant or self.settings.frozen

    def is_aside(self, slot: str | None) -> bool:
        """Whether a slot has another shape than the weights, so that it is never cut into pieces."""
        return slot is not None and self.slots[slot].geometry != self.geometry

    def stored(self, slot: str, piece: range) -> range:
        """Where a piece of a slot lies in the parameter's state."""
        about, start = self.slots[slot], self.slot_starts[slot] - self.state.start
        piece = range(about.geometry.size) if self.is_aside(slot) else piece
        return range(start + about.offset(piece.start), start + about.offset(piece.stop))

    @property
    def shape(self) -> Shape:
        return self.geometry.shape

    @property
    def axes(self) -> tuple[int, ...]:
        return self.geometry.axes

    @property
    def layer(self) -> str:
        return layer_of(self.name)

    @property
    def short_name(self) -> str:
        """Within its layer."""
        return self.name if self.name == self.layer else self.name.rpartition(".")[2]

    @property
    def rule_name(self) -> str:
        return "frozen" if self.frozen else self.updater.type

    @property
    def updater(self) -> UpdaterConfig:
        return self.settings.updater

    @property
    def frozen(self) -> bool:
        return self.settings.frozen


def layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


class Catalog(Mapping[str, Entry]):
    """An `Entry` by any of its names. It iterates over first names, in the order of the arrays."""

    def __init__(
        self,
        config: ConfigLike,
        shapes: Mapping[str, int | Sequence[int]],
        order: str | Mapping[str, Order] = "C",
        tied: Mapping[str, str] | None = None,
        aliases: Mapping[str, str] | None = None,
        dormant: Collection[str] = (),
        wide: Collection[str] = (),
    ) -> None:
        """`aliases` are names that an earlier release gave, which patterns match too.

        `wide` parameters keep float32 under "8bit", since others cut them where no block ends.
        """
        self.wide = frozenset(wide)
        self.config = TrainingConfig.parse(config)
        self.tied, self.aliases = dict(tied or {}), dict(aliases or {})
        self._first_names = self.tied | {x: self.tied.get(y, y) for x, y in self.aliases.items()}
        check_names(shapes)
        for name in (
            *self.tied.values(),
            *(self._first_names[x] for x in self.aliases),
            *(order if isinstance(order, Mapping) else ()),
        ):
            if name not in shapes:
                raise UnknownNameError(name, "parameter", shapes)
        if twice := self.tied.keys() & shapes.keys():
            raise LayoutError(
                f"{twice.pop()!r} is tied to another name. Leave it out of the shapes."
            )
        layers: dict[str, dict[str, Geometry]] = {}
        for name, shape in shapes.items():
            own_order = order.get(name, "C") if isinstance(order, Mapping) else order
            geometry = Geometry.ordered(as_shape(shape, f"parameter {name!r}"), own_order)
            layers.setdefault(layer_of(name), {})[name] = geometry
        ndims = {name: len(g.shape) for members in layers.values() for name, g in members.items()}
        settings = resolve(self.config, ndims, self.tied, self.aliases)
        self.dormant = frozenset(name for name in dormant if not settings[name].frozen)

        self.size = self.state_size = self.trainable_size = 0
        self.entries: dict[str, Entry] = {}
        self.layers = {
            layer: [self._append(name, shape, settings[name]) for name, shape in members.items()]
            for layer, members in layers.items()
        }

    @classmethod
    def like(
        cls,
        layout: Any,
        config: ConfigLike | None = None,
        dormant: Collection[str] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> "Catalog":
        """The parameters of a `Layout` or a `Catalog`, under its own config or another."""
        return cls(
            layout.config if config is None else config,
            {name: place.shape for name, place in layout.items()},
            {name: place.axes for name, place in layout.items()},
            layout.tied,
            {**(aliases or {}), **getattr(layout, "aliases", {})},
            getattr(layout, "dormant", ()) if dormant is None else dormant,
            getattr(layout, "wide", ()),
        )

    def _append(self, name: str, geometry: Geometry, settings: Settings) -> Entry:
        try:
            idle = settings.frozen or name in self.dormant
            slots = {} if idle else slots_of(settings.updater, geometry)
            if slots and settings.state_dtype == "8bit":
                slots = in_bytes(settings.updater, geometry, name in self.wide)
            if isinstance(settings.clip, AdaptiveClip) and not idle:
                axes_within_a_unit(settings.clip, len(geometry.shape))
        except LayoutError as error:
            raise LayoutError(f"parameter {name!r}: {error}") from None
        starts, state_start = {}, self.state_size
        for slot, about in slots.items():
            starts[slot] = self.state_size
            self.state_size += about.length
        self.entries[name] = Entry(
            name, len(self.entries), geometry, settings, slice(self.size, self.size + geometry.size),
            slice(state_start, self.state_size), slots, starts, self.trainable_size,
            name in self.dormant,
        )  # fmt: skip
        self.size += geometry.size
        self.trainable_size += 0 if settings.frozen else geometry.size
        return self.entries[name]

    def warn_of_patterns(self) -> None:
        """For a config that a user has just given. A stored one keeps its meaning in silence."""
        for index, group in enumerate(self.config.groups):
            names = {x for x in self if len(self[x].shape) in group.ndim} if group.ndim else None
            self.warn_of_misses(f"groups[{index}]", group.match or (), names)

    def warn_of_misses(
        self, subject: str, patterns: Collection[str], names: Collection[str] | None = None
    ) -> None:
        among = self.entries if names is None else names
        for advice in near_misses(patterns, among, self.tied, self.aliases):
            warn(f"{subject} has a pattern that matches no parameter: {advice}")

    def answer_to(self, names: Mapping[str, str]) -> None:
        """Let look-ups, but not patterns, find parameters by these further names."""
        self._first_names |= {x: y for x, y in names.items() if x not in self and y in self.entries}

    def layer(self, name: str) -> list[Entry]:
        if name not in self.layers:
            for alias in self.aliases:
                if layer_of(alias) == name:
                    return self.layers[self[alias].layer]
            raise UnknownNameError(name, "layer", self.layers)
        return self.layers[name]

    def __getitem__(self, name: str) -> Entry:
        try:
            return self.entries[self._first_names.get(name, name)]
        except KeyError:
            raise UnknownNameError(name, "parameter", self.entries) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def check_names(parameters: object) -> None:
    if not isinstance(parameters, Mapping) or not parameters:
        raise LayoutError(
            f"expected a mapping from names to parameters, with at least one, got {brief(parameters)}."
        )
    for name in parameters:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise LayoutError(f"expected printable text as a parameter's name, got {brief(name)}.")
