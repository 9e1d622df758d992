"""Values that were set in mid-run, for the parameters that match some patterns."""

from collections.abc import Collection, Mapping
from typing import Generic, TypeAlias, TypeVar

from updaters.config.settings import matching
from updaters.state.layout import Layout

T = TypeVar("T")
Patterns: TypeAlias = tuple[str, ...] | None  # None is every parameter


class Overrides(Generic[T]):
    """Values by patterns. A parameter follows the latest entry that matches it."""

    def __init__(self, layout: Layout, entries: Mapping[Patterns, T] | None = None) -> None:
        self._layout = layout
        self.entries: dict[Patterns, T] = dict(entries or {})
        self._assign()

    def _assign(self) -> None:
        self.followed: dict[str, Patterns] = {}
        """The key of the entry that each parameter follows, if any."""
        for key in self.entries:
            self.followed |= dict.fromkeys(self.reach(key), key)
        self.unrivalled: set[Patterns] = set()
        """The keys that are known not to be shadowed, so that setting them again moves no parameter."""

    def reach(self, patterns: Patterns) -> list[str]:
        names = self._layout.parameters
        return list(names if patterns is None else matching(patterns, names, self._layout.aliases))

    def set(self, patterns: Patterns, value: T | None) -> bool:
        """Set an entry, or remove it with None. Returns whether a parameter may now follow another."""
        if patterns is None and (value is None or len(self.entries) > 1):
            self.entries.clear()
        known = self.entries.pop(patterns, None) is not None
        if value is None:
            self._assign()
            return True
        self.entries[patterns] = value
        if known and patterns in self.unrivalled:  # as when a scheduler sets it at every step
            return False
        names = self.reach(patterns)
        self.unrivalled -= {self.followed.get(name, patterns) for name in names}
        self.unrivalled.add(patterns)
        self.followed |= dict.fromkeys(names, patterns)
        return True

    def forget(self, patterns: Collection[str]) -> None:
        entries = {
            key and tuple(x for x in key if x not in patterns): y for key, y in self.entries.items()
        }
        self.entries = {key: x for key, x in entries.items() if key != ()}
        self._assign()

    def of(self, name: str) -> T | None:
        return self.entries.get(self.followed.get(name, ()))
