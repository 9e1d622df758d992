"""Where each parameter and each slot lies in the flat arrays. `Layout` is its public view."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from updaters.arrays import Geometry, Order, Shape, as_shape
from updaters.config.clipping import AdaptiveClip, axes_within_a_unit
from updaters.config.problems import Problem, invalid
from updaters.config.settings import (
    NEEDS_NAMES,
    Settings,
    has_letters,
    matching,
    near_misses,
    resolve,
)
from updaters.config.slots import Slot, in_bytes, slots_of
from updaters.config.training import TrainingConfig, stored_as
from updaters.config.updater import UpdaterConfig
from updaters.errors import MOST_LISTED, LayoutError, brief, suggest, warn

ConfigLike = TrainingConfig | UpdaterConfig | Mapping[str, Any] | str


class UnknownNameError(LayoutError, KeyError):
    """Also a KeyError, so that `in` and `get` work on mappings by name."""

    def __init__(self, name: object, kind: str = "", known: Any = ()) -> None:
        super().__init__(name)
        self._kind, self._known = kind, known

    def __str__(self) -> str:  # made late, as finding the nearest name takes time
        name = self.args[0]
        return f"there is no {self._kind} {brief(name)}. {suggest(name, self._known)}"


class Parameter(NamedTuple):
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


class Catalog(Mapping[str, Parameter]):
    """A `Parameter` by any of its names. It iterates over first names, in the order of the arrays."""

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
        """`aliases` are further names that patterns match, such as those with a wrapper's parts.

        `wide` parameters keep float32 under "8bit", since others cut them where no block ends.
        """
        self.wide = frozenset(wide)
        self.config = TrainingConfig.parse(config)
        check_names(shapes)
        self.tied, self.aliases = dict(tied or {}), dict(aliases or {})
        if stored := stored_as(self.config):
            self.aliases |= {
                x: y for x, y in stored.aliases.items() if y in shapes and x not in shapes
            }
        self._first_names = self.tied | {x: self.tied.get(y, y) for x, y in self.aliases.items()}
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

        self.size = self.state_size = 0
        self.entries: dict[str, Parameter] = {}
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

    def _append(self, name: str, geometry: Geometry, settings: Settings) -> Parameter:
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
        self.entries[name] = Parameter(
            name, len(self.entries), geometry, settings, slice(self.size, self.size + geometry.size),
            slice(state_start, self.state_size), slots, starts, name in self.dormant,
        )  # fmt: skip
        self.size += geometry.size
        return self.entries[name]

    def check_patterns(self, before: "Catalog | None" = None) -> None:
        """For a config that a user has just given, or for one that a model had `before` it changed."""
        if before is not None and before.config != self.config:
            before = None
        stored, problems = stored_as(self.config) if before is None else None, []
        for index, group in enumerate(self.config.groups):
            patterns = group.match or ()
            if stored is not None:
                patterns = tuple(x for x in patterns if matching([x], stored.names))
            if group.optional and has_letters(self):
                for advice in near_misses(patterns, self.entries, self.tied, self.aliases):
                    warn(
                        f"groups[{index}] is optional, and a pattern of it matches nothing: {advice}"
                    )
                continue
            excused = [] if before is None else before.dead(patterns)
            for pattern in (x for x in self.dead(patterns) if x not in excused):
                if has_letters([pattern]) and not has_letters(self):
                    problems.append(Problem(("groups", index), NEEDS_NAMES.format(pattern)))
                    break
                if not group.optional:
                    advice = f'{self.why_dead(pattern)} Or take it out, or set "optional": true.'
                    problems.append(Problem(("groups", index), advice))
            if len(problems) > MOST_LISTED:
                break
        if problems:
            raise invalid(problems)

    def dead(self, patterns: Collection[str]) -> list[str]:
        """Those that select nothing. A tied parameter's second name counts if its first is selected."""
        selected = matching(patterns, self.entries, self.aliases) if self.tied else set()
        seconds = [name for name, first in self.tied.items() if first in selected]
        dead = (
            x
            for x in patterns
            if not (matching([x], self.entries, self.aliases) or matching([x], seconds))
        )
        return list(islice(dead, MOST_LISTED))

    def why_dead(self, pattern: str) -> str:
        advice = near_misses([pattern], self.entries, self.tied, self.aliases)
        return f"no parameter matches {pattern!r}. {' '.join(advice) or suggest(pattern, self)}"

    def answer_to(self, names: Mapping[str, str]) -> None:
        """Let look-ups, but not patterns, find parameters by these further names."""
        self._first_names |= {x: y for x, y in names.items() if x not in self and y in self.entries}

    def layer(self, name: str) -> list[Parameter]:
        if name not in self.layers:
            for alias in self.aliases:
                if layer_of(alias) == name:
                    return self.layers[self[alias].layer]
            raise UnknownNameError(name, "layer", self.layers)
        return self.layers[name]

    def __getitem__(self, name: str) -> Parameter:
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
