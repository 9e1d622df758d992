"""One of torch's param groups, kept in step with the run: edits become overrides, or raise."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from updaters.config.problems import located
from updaters.config.schedule import Schedule
from updaters.config.settings import Settings, exactly, has_rate
from updaters.config.updater import rate_of
from updaters.errors import ConfigError, brief
from updaters.interop.torch import twins
from updaters.state.catalog import Parameter
from updaters.training.run import Run
from updaters.training.tuning import fields_in, with_fields


class Group:
    """Its parameters match the same groups of the config."""

    def __init__(self, run: Run, values: dict[str, Any], names: list[str]) -> None:
        self._run, self.values, self.names = run, values, names
        self._first, self._patterns = run.catalog[names[0]], tuple(map(exactly, names))
        self._steers = has_rate(self._first.settings)
        self.shown: dict[str, Any] = {}
        """The hyperparameters as the run has them."""

    @property
    def follows_config(self) -> bool:
        """Whether a schedule or a plateau decides its rate."""
        source = self._run.tuning.source_of(self._first.name)
        return isinstance(source, Schedule) or self._run.catalog.config.plateau is not None

    def rate(self) -> float:
        """Of the next update."""
        return (
            self._run.rate_of(self._first.name) if self._steers else float(not self._first.frozen)
        )

    def edited(self) -> set[str]:
        """The keys whose values are not the config's."""
        configured = twins.hyperparameters(self._first.settings)
        keys = {key for key, x in configured.items() if plain(self.values.get(key)) != x}
        is_set = self._run.tuning.rates.of(self._first.name) is not None
        return keys | {"lr"} if is_set or plain(self.values.get("lr")) != self.shown["lr"] else keys

    def align_with(self, name: str) -> None:
        """Give all members the overrides of this one."""
        tuning = self._run.tuning
        rate, fields = tuning.rates.of(name), tuning.fields.of(name)
        if rate is not None:
            tuning.set_rate(rate, self._patterns)
        if fields:
            tuning.set_fields(self._patterns, name, fields)

    def take_epsilon_mode(self, mode: str) -> None:
        """torch's Adam and SparseAdam differ in it, though their groups have no such key."""
        tuning, first = self._run.tuning, self._first
        if getattr(first.updater, "epsilon_mode", mode) != mode and not first.frozen:
            fields = {**(tuning.fields.of(first.name) or {}), "epsilon_mode": mode}
            tuning.set_fields(self._patterns, first.name, fields)

    def show(self) -> None:
        settings = self._run.tuning.settings_of(self._first.name)
        self.shown = {"lr": self.rate(), **twins.hyperparameters(settings)}
        for key, value in self.shown.items():
            if key != "lr" and (key not in self.values or plain(self.values[key]) != value):
                self.values[key] = value
        self._show_rate(self.shown["lr"])

    def show_rate(self) -> bool:
        """Returns whether it has changed."""
        rate = self.rate()
        if changed := not (self.values["lr"] is self.shown["lr"] == rate):
            self._show_rate(rate)
        return changed

    def _show_rate(self, rate: float) -> None:
        if isinstance(held := self.values.get("lr"), Tensor):
            self.shown["lr"] = float(held.detach().fill_(rate))
        else:
            self.values["lr"] = self.shown["lr"] = rate

    def take(self) -> None:
        """Hand the run what has been written into the group."""
        tuning, first, values = self._run.tuning, self._first, self.values
        if first.frozen:
            return
        if missing := [key for key in self.shown if key not in values]:
            raise ConfigError(f"{missing[0]!r} was deleted from the param_group of {first.name!r}.")
        if changed := changed_fields(first.settings, first.name, self.shown, values):
            configured = fields_in(first.settings)
            wanted = {**(tuning.fields.of(first.name) or {}), **changed}
            with located(f"the param_group of {first.name!r}"):
                fields = {name: x for name, x in wanted.items() if x != configured[name]}
                tuning.set_fields(self._patterns, first.name, fields)
            self.shown |= {key: plain(values[key]) for key in self.shown if key != "lr"}
        if (rate := plain(values["lr"])) != self.shown["lr"]:
            self._take_rate(rate)

    def _take_rate(self, rate: Any) -> None:
        # A constant scheduler, such as a trainer insists on. From 0, any other looks constant too.
        if self.follows_config and rate and rate == plain(self.values.get("initial_lr")):
            return
        _check_rate(self._first, rate, self.follows_config)
        scale = self._first.settings.learning_rate_scale
        self._run.tuning.set_rate(rate / (scale or 1), self._patterns)
        self.shown["lr"] = rate


def _check_rate(entry: Parameter, rate: Any, follows_config: bool) -> None:
    if follows_config:
        raise ConfigError(
            f"the rate of {entry.name!r} follows the config's schedule or plateau, but its "
            f"param_group's lr was set to {brief(rate)} as well. Use one of the two: take "
            "optimizer.scheduler() and a learning_rate_scale, or give the config a plain "
            "learning_rate."
        )
    where = f"the param_group of {entry.name!r}"
    if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
        raise ConfigError(f"{where}: expected a number from 0 as its lr, got {brief(rate)}.")
    if not entry.updater.has_learning_rate or (rate and not entry.settings.learning_rate_scale):
        raise ConfigError(
            f"{where} cannot have the lr {rate}: its rule has no rate, or its scale is 0."
        )


def check_given_rate(run: Run, entry: Parameter, values: Mapping[str, Any]) -> None:
    """For a group that is about to be added."""
    follows_config = isinstance(rate_of(entry.updater), Schedule) or bool(
        run.catalog.config.plateau
    )
    if "lr" in values and not entry.frozen:
        present = run.tuning.configured_rate(entry.settings, run.iteration.item(), run.epoch)
        if plain(values["lr"]) != (1.0 if math.isnan(present) else present):
            _check_rate(entry, plain(values["lr"]), follows_config)


def check_given(entry: Parameter, values: Mapping[str, Any]) -> None:
    """For the values of a group that is about to be added or loaded."""
    if entry.frozen:
        return
    shown = twins.hyperparameters(entry.settings)
    with_fields(entry, changed_fields(entry.settings, entry.name, shown, values))


def changed_fields(
    settings: Settings, name: str, shown: Mapping[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    """The rule's fields for those of a group's values that differ from the `shown` ones."""
    rule, changed = settings.updater, {}
    fields = type(rule).model_fields
    for key, given in values.items():
        if key == "differentiable" and given:
            raise ConfigError(
                f"the param_group of {name!r} is differentiable, and our step is not."
            )
        if key == "lr" or not (key in twins.all_keys() or key in fields):
            continue
        value = plain(given)
        keys = {"maximize": ("maximize",), **twins.fields_by_key(rule)}
        if key in keys and key not in shown:
            raise ConfigError(
                f"{key!r} of {name!r} follows the config's schedule, but was set in its param_group "
                "as well. Use one of the two: a group in the config can give it another value."
            )
        if value == shown.get(key, 0):  # what the rule lacks can be turned off
            continue
        if key == "decoupled_weight_decay" and key not in fields and not values.get("weight_decay"):
            continue
        if key not in shown or key not in keys:
            raise ConfigError(
                f"{key!r} was set to {brief(value)} in the param_group of {name!r}, but under its "
                f"{rule.type} a group can set only lr, {', '.join(x for x in keys if x in shown)}. "
                "Change the config, with optimizer.rebuild(model, config=...)."
            )
        parts = value if len(keys[key]) > 1 else (value,)
        if not isinstance(parts, tuple) or len(parts) != len(keys[key]):
            raise ConfigError(
                f"the param_group of {name!r}: {key} takes a pair, got {brief(value)}."
            )
        for field, part in zip(keys[key], parts, strict=True):
            changed[field] = fields[field].default if part is None and field in fields else part
    return changed


def plain(value: Any) -> Any:
    """Without tensors and numpy's numbers, and with a tuple for a list."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value.item() if hasattr(value, "item") and set(value.shape) <= {1} else value
