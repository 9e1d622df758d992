"""Values that were set in mid-run for the parameters that match some patterns."""

from collections.abc import Collection, Mapping
from typing import Generic, TypeAlias, TypeVar

from updaters.config.settings import matching
from updaters.state.catalog import Catalog

T = TypeVar("T")
Patterns: TypeAlias = tuple[str, ...] | None  # None is every parameter


class Overrides(Generic[T]):
    """A parameter follows the latest entry that matches it."""

    def __init__(self, catalog: Catalog, entries: Mapping[Patterns, T] | None = None) -> None:
        self._catalog = catalog
        self.entries: dict[Patterns, T] = dict(entries or {})
        self._assign()

    def _assign(self) -> None:
        self._followed = {name: key for key in self.entries for name in self.reach(key)}
        self._unrivalled: set[Patterns] = set()  # keys known to be followed by all that they match

    def reach(self, patterns: Patterns) -> list[str]:
        names = self._catalog.entries
        return list(names if patterns is None else matching(patterns, names, self._catalog.aliases))

    def set(self, patterns: Patterns, value: T | None) -> bool:
        """None takes an entry back. Returns whether some parameter now follows another entry."""
        if patterns is None and (value is None or len(self.entries) > 1):
            self.entries.clear()
        known = self.entries.pop(patterns, None) is not None
        if value is None:
            self._assign()
            return True
        self.entries[patterns] = value
        if known and patterns in self._unrivalled:  # as when a scheduler sets it at every step
            return False
        names = self.reach(patterns)
        self._unrivalled -= {self._followed.get(name, patterns) for name in names}
        self._unrivalled.add(patterns)
        self._followed |= dict.fromkeys(names, patterns)
        return True

    def without(self, patterns: Collection[str]) -> "Overrides[T]":
        entries = {
            key and tuple(x for x in key if x not in patterns): y for key, y in self.entries.items()
        }
        return Overrides(self._catalog, {key: x for key, x in entries.items() if key != ()})

    def key_of(self, name: str) -> Patterns:
        """The patterns of the entry that a parameter follows; () if there is none."""
        return self._followed.get(name, ())

    def of(self, name: str) -> T | None:
        return self.entries.get(self.key_of(name))
