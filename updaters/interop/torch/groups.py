"""Keeps torch's `param_groups`, which its schedulers write to, in step with the run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from updaters.config.schedule import Schedule
from updaters.config.settings import exactly
from updaters.config.updater import UpdaterConfig
from updaters.errors import ConfigError, listed, warn
from updaters.state.catalog import Entry
from updaters.training.run import Run

# torch's keys beside "lr" that schedulers write, and our fields behind each.
TUNABLE = {
    "betas": ("beta1", "beta2"),
    "momentum": ("momentum",),
    "weight_decay": ("weight_decay",),
    "eps": ("epsilon",),
}


def _tunables(rule: UpdaterConfig) -> dict[str, Any]:
    found = {
        key: tuple(getattr(rule, field, None) for field in fields)
        for key, fields in TUNABLE.items()
    }
    return {
        key: values if len(values) > 1 else values[0]
        for key, values in found.items()
        if all(isinstance(value, float) for value in values)
    }


class _Group:
    """The parameters that match the same groups of the config."""

    def __init__(self, places: list[Entry], tensors: list[torch.Tensor]) -> None:
        self.first, self.patterns = places[0], tuple(exactly(entry.name) for entry in places)
        self.steers = self.first.updater.has_learning_rate and not self.first.frozen
        self.configured = _tunables(self.first.updater)
        self.shown_fields = dict(self.configured)
        self.shown_rate = 0.0 if self.first.frozen else 1.0
        self.initial: dict[str, Any] = {"params": tensors, "lr": self.shown_rate, **self.configured}


class Groups:
    def __init__(self, run: Run, names: Mapping[torch.Tensor, str]) -> None:
        self._run, self.catalog = run, run.catalog
        members: defaultdict[tuple[int, ...], list[tuple[Entry, torch.Tensor]]] = defaultdict(list)
        for tensor, name in names.items():
            members[self.catalog[name].settings.groups].append((self.catalog[name], tensor))
        # Frozen parameters get no group, as they would in torch; but torch insists on one.
        trained = [key for key, pairs in members.items() if not pairs[0][0].frozen]
        self._groups, self.keys = [], sorted(trained or members)
        for key in self.keys:
            pairs = sorted(members[key], key=lambda pair: pair[0].number)
            self._groups.append(
                _Group([entry for entry, _ in pairs], [tensor for _, tensor in pairs])
            )

    def fresh(self) -> list[dict[str, Any]]:
        groups = [dict(group.initial) for group in self._groups]
        self.show_rates(groups)
        self.show_tunables(groups)
        return groups

    def inherit(
        self, shown: Sequence[dict[str, Any]], old: "Groups", old_shown: Sequence[dict[str, Any]]
    ) -> None:
        """Take over what was written into another optimizer's groups, under the same config."""
        earlier = dict(zip(old.keys, old_shown, strict=True))
        for group, values in zip(self._groups, shown, strict=True):
            values.update(plain_values(earlier.get(group.first.settings.groups, {})))

    def show_rates(self, shown: Sequence[dict[str, Any]]) -> None:
        for group, values in zip(self._groups, shown, strict=True):
            if group.steers:
                values["lr"] = group.shown_rate = self._run.rate_of(group.first.name)

    def take_rates(self, shown: Sequence[dict[str, Any]]) -> None:
        for group, values in zip(self._groups, shown, strict=True):
            if values["lr"] == group.shown_rate or group.first.frozen:
                continue
            rate, name = float(values["lr"]), group.first.name
            if (
                isinstance(self._run.tuning.source_of(name), Schedule)
                or self.catalog.config.plateau
            ):
                if rate == values.get("initial_lr"):
                    continue  # a constant scheduler, such as a trainer insists on
                raise ConfigError(
                    f"the rate of {name!r} follows the config's schedule or plateau, but its "
                    f"param_group's lr was set to {rate} as well. Use one of the two: make the "
                    "torch scheduler a constant one, or give the config a plain learning_rate."
                )
            self._run.tuning.set_rate(
                rate / (group.first.settings.learning_rate_scale or 1), group.patterns
            )
            group.shown_rate = rate

    def take_tunables(self, shown: Sequence[dict[str, Any]]) -> None:
        for group, values in zip(self._groups, shown, strict=True):
            applied = group.shown_fields
            if stray := (values.keys() & TUNABLE.keys()) - applied.keys():
                raise ConfigError(
                    f"{listed(stray)} was set in the param_group of {group.first.name!r}, but its "
                    f"{group.first.updater.type} has no such plain field. Change the config, with "
                    "optimizer.rebuild(model, config=...)."
                )
            if any(values[key] != value for key, value in applied.items()):
                rule = group.first.updater
                fields = tuned_fields(rule, values).items()
                changed = {name: x for name, x in fields if x != getattr(rule, name)}
                self._run.tuning.set_fields(group.patterns, group.first.name, changed)
                applied.update({key: values[key] for key in applied})

    def show_tunables(self, shown: Sequence[dict[str, Any]]) -> None:
        for group, values in zip(self._groups, shown, strict=True):
            group.shown_fields = _tunables(self._run.tuning.settings_of(group.first.name).updater)
            values.update(group.shown_fields)


def tuned_fields(rule: UpdaterConfig, group: Mapping[str, Any]) -> dict[str, Any]:
    """The rule's fields as a param group has them now."""
    fields: dict[str, Any] = {}
    for key in _tunables(rule):
        values = group[key] if len(TUNABLE[key]) > 1 else [group[key]]
        fields.update(zip(TUNABLE[key], values, strict=True))
    return fields


def plain_values(group: Mapping[str, Any]) -> dict[str, Any]:
    """What schedulers have written into a group, as far as a checkpoint can hold it."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return float(value) if isinstance(value, float | torch.Tensor) else value

    return {
        key: plain(value)
        for key, value in group.items()
        if key != "lr" and isinstance(value, float | int | str | tuple | torch.Tensor)
    }


def warn_of_scheduler(groups: Sequence[Mapping[str, Any]]) -> None:
    """For calls that return a new optimizer. A scheduler made anew would reset the rate."""
    if any("initial_lr" in group for group in groups):
        warn(
            "a torch scheduler still drives the old optimizer. To go on with it, set "
            "scheduler.optimizer to the returned one."
        )
