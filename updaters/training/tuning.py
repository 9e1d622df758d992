"""The settings that a run steps by: its config's, with overrides and the plateau's cuts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from updaters.config.base import plain
from updaters.config.fields import as_list
from updaters.config.plateau import ReduceLROnPlateau, after_cuts
from updaters.config.problems import located
from updaters.config.schedule import Schedule, evaluate, to_setting
from updaters.config.settings import Settings, exactly, has_rate
from updaters.config.slots import shares_state
from updaters.config.updater import rate_of
from updaters.errors import ConfigError, brief, joined, listed, warn
from updaters.process import Turns, uninterrupted
from updaters.state.catalog import Catalog, Parameter
from updaters.step.numbers import Numbers
from updaters.training import plateau as plateaus
from updaters.training.overrides import Overrides, Patterns

_JUMP = 0.01  # the share by which a rate may change unremarked

Rate: TypeAlias = float | Schedule
Fields: TypeAlias = Mapping[str, Any]
"""New values for a rule's fields, and for `maximize`."""


class Cohorts(NamedTuple):
    """Parameters that share all their settings, so that a step costs nothing per parameter."""

    of: list[int]
    """Each parameter's cohort."""
    examples: list[str]
    """A parameter of each."""


class Resolved(NamedTuple):
    cohorts: Cohorts
    settings: list[Settings]
    """Of each cohort."""
    numbers: Numbers


class Tuning:
    def __init__(
        self,
        catalog: Catalog,
        rates: Mapping[Patterns, Rate] | None = None,
        fields: Mapping[Patterns, Fields] | None = None,
        plateau: ReduceLROnPlateau | None = None,
    ) -> None:
        self.catalog, configured = catalog, catalog.config.plateau
        self.rates, self.fields = Overrides(catalog, rates), Overrides(catalog, fields)
        self.plateau = None if configured is None else plateaus.started(configured, plateau)
        self.turns = Turns()
        self._resolved: Resolved | None = None
        self._cohorts: Cohorts | None = None
        self._settings: list[Settings] | None = None

    def resolved(self) -> Resolved:
        """It is made anew after a change, but with those parts kept that still hold."""
        if (resolved := self._resolved) is not None:
            return resolved
        with self.turns.lock, uninterrupted():
            cohorts = self._cohorts = self._cohorts or self._grouped()
            settings = self._settings = self._settings or [*map(self.settings_of, cohorts.examples)]
            rates = [
                partial(self._rate, self.catalog[name].settings, self.source_of(name))
                if isinstance(self.source_of(name), Schedule)
                else self.rate_of(name, 0, 0)
                for name in cohorts.examples
            ]
            resolved = self._resolved = Resolved(cohorts, settings, Numbers(settings, rates))
        return resolved

    def _grouped(self) -> Cohorts:
        numbers: dict[object, int] = {}
        cohorts = Cohorts([], [])
        for name, entry in self.catalog.items():
            key = entry.settings.groups, id(self.rates.key_of(name)), id(self.fields.key_of(name))
            if key not in numbers:
                numbers[key] = len(numbers)
                cohorts.examples.append(name)
            cohorts.of.append(numbers[key])
        return cohorts

    def _changed(self, *, cohorts: bool = False, settings: bool = False) -> None:
        self._resolved = None
        if cohorts:
            self._cohorts = None
        if cohorts or settings:
            self._settings = None

    def set_rate(self, rate: object, match: str | Sequence[str] | None) -> None:
        patterns = None if match is None else tuple(as_list(match))
        with located("set_learning_rate"):
            setting = None if rate is None else to_setting(rate)
            if not all(isinstance(pattern, str) for pattern in patterns or ()):
                raise ConfigError(f"expected patterns as text, got {brief(match)}.")
            if patterns not in self.rates.entries and setting is not None:
                self._check_reach(patterns)
            elif patterns not in self.rates.entries and patterns is not None:
                raise ConfigError(f"no rate was set with the match {brief(match)}.")
        with self.turns.lock, uninterrupted():
            self._changed(cohorts=self.rates.set(patterns, setting))

    def _check_reach(self, patterns: Patterns) -> None:
        for pattern in self.catalog.dead(patterns or ()):
            raise ConfigError(self.catalog.why_dead(pattern))
        names = self.rates.reach(patterns)
        if not any(has_rate(self.catalog[name].settings) for name in names):
            raise ConfigError(
                f"there is no learning rate to set: {listed(sorted(names))} are frozen, or their "
                "rule has none."
            )

    def set_fields(self, patterns: tuple[str, ...], example: str, fields: Fields) -> None:
        """For parameters that the config treats like `example`. It replaces earlier changes."""
        current = fields_in(with_fields(self.catalog[example], fields))
        with self.turns.lock, uninterrupted():
            moved = self.fields.set(patterns, {name: current[name] for name in fields} or None)
            self._changed(cohorts=moved, settings=True)

    def forget(self, names: Iterable[str]) -> None:
        """Take back what was set for these parameters by their exact names."""
        with self.turns.lock, uninterrupted():
            patterns = set(map(exactly, names))
            self.rates, self.fields = self.rates.without(patterns), self.fields.without(patterns)
            self._changed(cohorts=True)

    def observe(self, metric: float) -> None:
        assert self.plateau is not None
        with self.turns.lock, uninterrupted():
            self.plateau = self.plateau.update(metric)
            self._changed()

    def settings_of(self, name: str) -> Settings:
        entry = self.catalog[name]
        return with_fields(entry, self.fields.of(entry.name) or {})

    def source_of(self, name: str) -> Rate:
        """The number or schedule that a parameter's rate follows, before any scale."""
        entry = self.catalog[name]
        override = self.rates.of(entry.name)
        return rate_of(entry.updater) if override is None else override

    def rate_of(self, name: str, iteration: int, epoch: int) -> float:
        return self._rate(self.catalog[name].settings, self.source_of(name), iteration, epoch)

    def configured_rate(self, settings: Settings, iteration: int, epoch: int) -> float:
        return self._rate(settings, rate_of(settings.updater), iteration, epoch)

    def _rate(self, settings: Settings, source: Rate, iteration: int, epoch: int) -> float:
        if not has_rate(settings):
            return 0.0 if settings.frozen else math.nan
        rate = evaluate(source, iteration, epoch) * settings.learning_rate_scale
        if self.plateau is not None and self.catalog.config.plateau is not None:
            return after_cuts(self.catalog.config.plateau, rate, self.plateau.learning_rate)
        return rate

    def rates_to_report(self, iteration: int, epoch: int) -> list[float]:
        """Each parameter's rate. A schedule that has broken down must not prevent a save."""
        cohorts = self.resolved().cohorts
        rates = [math.nan] * len(cohorts.examples)
        for cohort, name in enumerate(cohorts.examples):
            with suppress(ConfigError):
                rates[cohort] = self.rate_of(name, iteration, epoch)
        return [rates[cohort] for cohort in cohorts.of]

    def warn_of_jump(
        self, other: "Tuning", sources: Mapping[str, str], iteration: int, epoch: int
    ) -> None:
        """Where a run goes on under `other`, whose parameters have the names `sources` here."""
        before, after = (
            dict(zip(x.catalog, x.rates_to_report(iteration, epoch), strict=True))
            for x in (self, other)
        )
        jumps = {
            (before[source], after[name]): name
            for name, source in reversed([*sources.items()])
            if abs(before[source] - after[name]) > _JUMP * before[source]
            and not (self.catalog[source].idle or other.catalog[name].idle)
        }
        if jumps and iteration:
            changes = (f"from {old:.3g} to {new:.3g} for {x!r}" for (old, new), x in jumps.items())
            warn(
                f"under the new config, the rate at iteration {iteration} jumps {joined(changes)}."
            )

    def carried_to(self, catalog: Catalog, sources: Mapping[str, str]) -> "Tuning":
        """For another model or config, in which `sources` gives parameters their names here.

        An override follows its parameter to a new name. A rate or a field that the new config sets
        differently is the config's again.
        """
        rates = Overrides(catalog, self.rates.entries)
        changed = {
            name
            for name, source in sources.items()
            if plain(rate_of(catalog[name].updater)) != plain(rate_of(self.catalog[source].updater))
        }
        if any(rates.of(name) is not None for name in changed):
            followers: dict[Patterns, list[str]] = {key: [] for key in (*rates.entries, ())}
            for name in (x for x in catalog if x not in changed):
                followers[rates.key_of(name)].append(exactly(name))
            kept_rates = rates.entries.items()
            rates = Overrides(
                catalog, {tuple(followers[x]): y for x, y in kept_rates if followers[x]}
            )
        fields: dict[object, tuple[list[str], Fields]] = {}
        for name, source in sources.items():
            before, after = self.catalog[source], catalog[name]
            rate = None if name in changed else self.rates.of(before.name)
            if rate is not None and rate != rates.of(name):
                rates.set((exactly(name),), rate)
            if kept := _still_meant(self.fields.of(before.name) or {}, before, after):
                key = after.settings.groups, *kept.items()
                fields.setdefault(key, ([], kept))[0].append(exactly(name))
        by_patterns: dict[Patterns, Fields] = {tuple(names): x for names, x in fields.values()}
        return Tuning(catalog, rates.entries, by_patterns, self.plateau)


def fields_in(settings: Settings) -> Fields:
    return {**dict(settings.updater), "maximize": settings.maximize}


def with_fields(entry: Parameter, fields: Fields) -> Settings:
    if not fields:
        return entry.settings
    changes = dict(fields)
    maximize = bool(changes.pop("maximize", entry.settings.maximize))
    rule = entry.updater.replace(**changes)
    if not shares_state(rule, entry.updater, entry.shape):
        raise ConfigError(f"{changes} would change the slots of {rule.type}. Set it in the config.")
    return replace(entry.settings, updater=rule, maximize=maximize)


def _still_meant(fields: Fields, before: Parameter, after: Parameter) -> Fields:
    if not fields or after.frozen or type(before.updater) is not type(after.updater):
        return {}
    old, new = fields_in(before.settings), fields_in(after.settings)
    kept = {name: value for name, value in fields.items() if old[name] == new[name]}
    with suppress(ConfigError):  # they may clash with the new config's other fields
        with_fields(after, kept)
        return kept
    return {}
