"""The rates and settings that a run steps by: its config's, with overrides and the plateau's cuts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from updaters.config.base import plain
from updaters.config.fields import as_list
from updaters.config.length import check_filled
from updaters.config.plateau import ReduceLROnPlateau, after_cuts
from updaters.config.problems import located
from updaters.config.registry import is_built_in
from updaters.config.regularization import L2
from updaters.config.schedule import FROM_ZERO, Bounds, Schedule, bounds_of, evaluate, to_setting
from updaters.config.settings import Settings, coupled_decay, exactly, has_rate
from updaters.config.slots import shares_state
from updaters.config.updater import rate_of
from updaters.errors import ConfigError, brief, joined, listed, warn
from updaters.process import uninterrupted
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter
from updaters.state.patterns import dead, why_dead
from updaters.step.numbers import Edited, Numbers
from updaters.training import plateau as plateaus
from updaters.training.overrides import Overrides, Patterns

_JUMP = 0.01  # the share by which a rate may change unremarked

Rate: TypeAlias = float | Schedule
Fields: TypeAlias = Mapping[str, Any]
"""New values for a rule's fields, for `maximize`, and for the `coupled_decay` of its one `L2`."""


class Observation(NamedTuple):
    """What `Optimizer.observe` made of a metric, for early stopping."""

    improved: bool
    since_best: int
    """How many observations ago it last improved: 0 if it just has."""


class Cohorts(NamedTuple):
    """Sets of parameters that share all their settings, so that a step costs nothing per parameter."""

    of: list[int]
    """Each parameter's cohort."""
    examples: list[str]
    """The name of one parameter in each cohort."""


class Resolved(NamedTuple):
    """What a step needs of the hyperparameters."""

    cohorts: Cohorts
    settings: list[Settings]
    """Each cohort's settings."""
    numbers: Numbers
    cells: dict[Patterns, dict[str, tuple[Bounds, list[tuple[int, float]]]]]
    """What `set_numbers` can write in place. By override and field: the bounds, and (cohort, factor)s."""


class Hyperparameters:
    """A run's learning rates and rule fields: the config's, with overrides and the plateau's cuts.

    Overrides are saved with the run, and leave the config as it was written.
    """

    def __init__(
        self,
        layout: Layout,
        rates: Mapping[Patterns, Rate] | None = None,
        fields: Mapping[Patterns, Fields] | None = None,
        plateau: ReduceLROnPlateau | None = None,
        since_best: int = 0,
    ) -> None:
        self.layout, configured = layout, layout.config.plateau
        self.rates, self.fields = Overrides(layout, rates), Overrides(layout, fields)
        self.plateau = None if configured is None else plateaus.started(configured, plateau)
        self.since_best = since_best if configured else 0
        """The observations since the plateau's metric last improved."""
        self.version = 0
        """The number of changes so far, not counting those of `set_numbers`."""
        self.resolved: Resolved | None = None
        """None after a change, until `resolve` is called."""
        self._cohorts: Cohorts | None = None
        self._settings: list[Settings] | None = None
        self._varying: set[str] = set()  # the fields that have been set again and again

    def resolve(self) -> Resolved:
        """Compute what a step needs. What has not changed stays the same object, as engines check that."""
        if self.resolved is not None:
            return self.resolved
        version, cohorts = self.version, self.cohorts()
        settings = self._settings or [*map(self._with_cells, cohorts.examples)]
        rates: list[Any] = []
        cells: dict[Patterns, Any] = {}
        for cohort, name in enumerate(cohorts.examples):
            own, source = settings[cohort], self.source_of(name)
            rate = partial(self._rate, own, source)
            rates.append(rate if isinstance(source, Schedule) else rate(0, 0))
            settable = [
                (self.fields, x, 1.0) for x, y in vars(own.updater).items() if type(y) is Edited
            ]
            if type(source) is float and has_rate(own) and self.plateau is None:
                settable.append((self.rates, "learning_rate", own.learning_rate_scale))  # type: ignore[arg-type]
            for overrides, field, factor in settable:
                if (key := overrides.followed.get(name, ())) in overrides.unrivalled:
                    bounds = bounds_of(type(own.updater)).get(field, FROM_ZERO)
                    cells.setdefault(key, {}).setdefault(field, (bounds, []))[1].append(
                        (cohort, factor)
                    )
        resolved = Resolved(cohorts, settings, Numbers(settings, rates), cells)
        if version == self.version:  # or a signal handler has changed something meanwhile
            self._cohorts, self._settings, self.resolved = cohorts, settings, resolved
        return resolved

    def cohorts(self) -> Cohorts:
        if self._cohorts is not None:
            return self._cohorts
        numbers: dict[object, int] = {}
        cohorts, rates, fields = Cohorts([], []), self.rates.followed, self.fields.followed
        for name, parameter in self.layout.parameters.items():
            key = id(parameter.settings), id(rates.get(name, ())), id(fields.get(name, ()))
            if key not in numbers:
                numbers[key] = len(numbers)
                cohorts.examples.append(name)
            cohorts.of.append(numbers[key])
        return cohorts

    def _with_cells(self, name: str) -> Settings:
        """A parameter's settings, with the fields that keep changing marked as `Edited`.

        Such a field is read from the table of numbers, and so needs no new trace. That is not done
        for a 0, since a rule may leave a term out for it, nor for a field of a user's rule.
        """
        settings = self.settings_of(name)
        rule, varying = type(settings.updater), self._varying & {*(self.fields.of(name) or ())}
        if not (varying and is_built_in(rule)):
            return settings
        values = {x: getattr(settings.updater, x) for x in varying & bounds_of(rule).keys()}
        cells = {x: Edited(value=y) for x, y in values.items() if type(y) is float and y}
        return replace(settings, updater=settings.updater.model_copy(update=cells))

    def _changed(self, *, cohorts: bool = False, settings: bool = False) -> None:
        if self.resolved is not None and any(
            len(x) > ("learning_rate" in x) for x in self.resolved.cells.values()
        ):
            settings = True  # their cells have moved on
        self.version, self.resolved = self.version + 1, None
        if cohorts:
            self._cohorts = None
        if cohorts or settings:
            self._settings = None

    def set_numbers(self, patterns: Patterns, numbers: Mapping[str, float]) -> bool:
        """Set a "learning_rate" or fields again in place, cheaply, as a scheduler does at each step.

        Returns False, and changes nothing, if one of them needs `set_rate` or `set_fields`.
        """
        resolved = self.resolved
        if resolved is None or (cells := resolved.cells.get(patterns)) is None:
            return False
        for field, value in numbers.items():
            if not (
                field in cells and value and cells[field][0].least < value < cells[field][0].most
            ):
                return False
        for field, value in numbers.items():
            if field == "learning_rate":
                self.rates.entries[patterns] = value
            else:
                self.fields.entries[patterns] = {**self.fields.entries[patterns], field: value}
            for cohort, factor in cells[field][1]:
                resolved.numbers.set(cohort, field, value * factor)
        return True

    def set_rate(self, rate: object, match: str | Sequence[str] | None) -> None:
        patterns = None if match is None else tuple(as_list(match))
        with located("set_learning_rate"):
            setting = None if rate is None else to_setting(rate)
            check_filled(setting)
            if not all(isinstance(pattern, str) for pattern in patterns or ()):
                raise ConfigError(f"expected patterns as text, got {brief(match)}.")
            if patterns not in self.rates.entries and setting is not None:
                self._check_reach(patterns)
            elif patterns not in self.rates.entries and patterns is not None:
                raise ConfigError(f"no rate was set with the match {brief(match)}.")
        with uninterrupted():
            self._changed(cohorts=self.rates.set(patterns, setting))

    def _check_reach(self, patterns: Patterns) -> None:
        for pattern in dead(self.layout, patterns or ()):
            raise ConfigError(why_dead(self.layout, pattern))
        names = self.rates.reach(patterns)
        if not any(has_rate(self.layout[name].settings) for name in names):
            raise ConfigError(
                f"there is no learning rate to set: {listed(sorted(names))} are frozen, or their "
                "rule has none."
            )

    def set_fields(self, patterns: tuple[str, ...], example: str, fields: Fields) -> None:
        """Override fields of the rule for the matching parameters, which are configured like `example`."""
        current = fields_in(with_fields(self.layout[example], fields))
        earlier = self.fields.entries.get(patterns, {})
        with uninterrupted():
            self._varying.update(x for x in fields if earlier.get(x, current[x]) != current[x])
            moved = self.fields.set(patterns, {name: current[name] for name in fields} or None)
            self._changed(cohorts=moved, settings=True)

    def forget(self, names: Iterable[str]) -> None:
        """Remove the overrides that name these parameters exactly."""
        if patterns := {
            exactly(x) for x in names if x in self.rates.followed or x in self.fields.followed
        }:
            with uninterrupted():
                self.rates.forget(patterns)
                self.fields.forget(patterns)
                self._changed(cohorts=True)

    def observe(self, metric: float) -> Observation:
        assert self.plateau is not None
        best = self.plateau.best
        self.set_plateau(new := self.plateau.update(metric))
        # Until the window is full, its mean is the worst value, and there is nothing to stall at.
        is_judged = new.best is not None and (math.isfinite(new.best) or math.isnan(metric))
        self.since_best = 0 if new.best != best else self.since_best + is_judged
        return Observation(new.best != best, self.since_best)

    def restart_plateau(self) -> None:
        if (configured := self.layout.config.plateau) is not None:
            self.since_best = 0
            self.set_plateau(plateaus.started(configured))

    def set_plateau(self, plateau: ReduceLROnPlateau) -> None:
        self.plateau = plateau
        self._changed()

    def settings_of(self, name: str) -> Settings:
        parameter = self.layout[name]
        return with_fields(parameter, self.fields.of(parameter.name) or {})

    def source_of(self, name: str) -> Rate:
        """The number or schedule that a parameter's rate follows, before any scale."""
        parameter = self.layout[name]
        override = self.rates.of(parameter.name)
        return rate_of(parameter.updater) if override is None else override

    def rate_of(self, name: str, iteration: int, epoch: int) -> float:
        return self._rate(self.layout[name].settings, self.source_of(name), iteration, epoch)

    def configured_rate(self, settings: Settings, iteration: int, epoch: int) -> float:
        return self._rate(settings, rate_of(settings.updater), iteration, epoch)

    def _rate(self, settings: Settings, source: Rate, iteration: int, epoch: int) -> float:
        if not has_rate(settings):
            return 0.0 if settings.frozen else math.nan
        rate = evaluate(source, iteration, epoch) * settings.learning_rate_scale
        if self.plateau is not None and self.layout.config.plateau is not None:
            return after_cuts(self.layout.config.plateau, rate, self.plateau.learning_rate)
        return rate

    def rates_to_report(self, iteration: int, epoch: int) -> list[float]:
        """Each parameter's rate, or NaN if its schedule fails, since that must not prevent a save."""
        cohorts = self.cohorts()
        rates = [math.nan] * len(cohorts.examples)
        for cohort, name in enumerate(cohorts.examples):
            with suppress(ConfigError):
                rates[cohort] = self.rate_of(name, iteration, epoch)
        return [rates[cohort] for cohort in cohorts.of]

    def warn_of_jump(
        self, other: "Hyperparameters", sources: Mapping[str, str], iteration: int, epoch: int
    ) -> None:
        """Warn if a rate jumps as the run goes on under `other`. `sources` maps its names to ours."""
        before, after = (
            dict(zip(x.layout, x.rates_to_report(iteration, epoch), strict=True))
            for x in (self, other)
        )
        jumps = {
            (before[source], after[name]): name
            for name, source in reversed([*sources.items()])
            if abs(before[source] - after[name]) > _JUMP * before[source]
            and not (self.layout[source].idle or other.layout[name].idle)
        }
        if jumps and iteration:
            changes = (f"from {old:.3g} to {new:.3g} for {x!r}" for (old, new), x in jumps.items())
            warn(
                f"under the new config, the rate at iteration {iteration} jumps {joined(changes)}."
            )

    def carried_to(self, layout: Layout, sources: Mapping[str, str]) -> "Hyperparameters":
        """A copy for another model or config. `sources` maps its parameters' names to the old ones.

        An override follows its parameter to a new name. A rate or a field that the new config sets
        differently is the config's again.
        """
        if not (self.rates.entries or self.fields.entries):
            return Hyperparameters(layout, plateau=self.plateau, since_best=self.since_best)
        rates = Overrides(layout, self.rates.entries)
        changed = {
            name
            for name, source in sources.items()
            if layout.config is not self.layout.config
            or layout[name].settings.kind != self.layout[source].settings.kind
            if plain(rate_of(layout[name].updater)) != plain(rate_of(self.layout[source].updater))
        }
        if any(rates.of(name) is not None for name in changed):
            followers: dict[Patterns, list[str]] = {key: [] for key in (*rates.entries, ())}
            for name in (x for x in layout if x not in changed):
                followers[rates.followed.get(name, ())].append(exactly(name))
            kept_rates = rates.entries.items()
            rates = Overrides(
                layout, {tuple(followers[x]): y for x, y in kept_rates if followers[x]}
            )
        fields: dict[object, tuple[list[str], Fields]] = {}
        for name, source in sources.items():
            before, after = self.layout[source], layout[name]
            rate = None if name in changed else self.rates.of(before.name)
            if rate is not None and rate != rates.of(name):
                rates.set((exactly(name),), rate)
            if kept := _still_meant(self.fields.of(before.name) or {}, before, after):
                key = after.settings.kind, *kept.items()
                fields.setdefault(key, ([], kept))[0].append(exactly(name))
        by_patterns: dict[Patterns, Fields] = {tuple(names): x for names, x in fields.values()}
        return Hyperparameters(layout, rates.entries, by_patterns, self.plateau, self.since_best)


def fields_in(settings: Settings) -> Fields:
    around = {"maximize": settings.maximize, "coupled_decay": coupled_decay(settings)}
    return {**dict(settings.updater), **around}


def with_fields(parameter: Parameter, fields: Fields) -> Settings:
    if not fields:
        return parameter.settings
    changes = dict(fields)
    maximize = bool(changes.pop("maximize", parameter.settings.maximize))
    penalties = parameter.settings.regularization
    if "coupled_decay" in changes:
        decay = changes.pop("coupled_decay")
        penalties = (L2(coefficient=decay),) if decay else ()
    rule = parameter.updater.replace(**changes)
    if not shares_state(rule, parameter.updater, parameter.shape):
        raise ConfigError(f"{changes} would change the slots of {rule.type}. Set it in the config.")
    return replace(parameter.settings, updater=rule, maximize=maximize, regularization=penalties)


def _still_meant(fields: Fields, before: Parameter, after: Parameter) -> Fields:
    """The overridden fields that still apply: those that the old and the new config set alike."""
    if not fields or after.frozen or type(before.updater) is not type(after.updater):
        return {}
    old, new = fields_in(before.settings), fields_in(after.settings)
    kept = {name: value for name, value in fields.items() if old[name] == new[name]}
    with suppress(ConfigError):  # they may clash with the new config's other fields
        with_fields(after, kept)
        return kept
    return {}
