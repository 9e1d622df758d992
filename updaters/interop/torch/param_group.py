"""One of torch's param groups, kept in step with the run: edits become overrides, or raise."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from updaters.config.base import Config
from updaters.config.group import Group
from updaters.config.problems import located
from updaters.config.schedule import Schedule, peak_of
from updaters.config.settings import Settings, exactly, has_rate
from updaters.config.text import is_sequence
from updaters.config.training import TrainingConfig
from updaters.errors import ConfigError, brief
from updaters.interop.torch import amendments, twins
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter
from updaters.training.hyperparameters import fields_in, with_fields
from updaters.training.progress import Progress


class ParamGroup:
    """One param group's dict, `values`. Its parameters all match the same groups of the config."""

    def __init__(self, first: Parameter, values: dict[str, Any], names: list[str]) -> None:
        self.values, self.names = values, names
        self._first, self._patterns = first, tuple(map(exactly, names))
        self._fields = {"lr": ("learning_rate",), **twins.fields_by_key(first.updater)}
        self.rule, self._reported = first.updater, twins.reported(first.updater)
        self.shown: dict[str, Any] = {}
        """The hyperparameters as the run has them."""
        self.seen: dict[str, Any] = {}
        """A copy of `values` from the last `take`, to find edits by. Empty if a value is mutable."""

    def follows_config(self, progress: Progress) -> bool:
        """Whether a schedule or a plateau decides its rate."""
        source = progress.hyperparameters.source_of(self._first.name)
        return isinstance(source, Schedule) or progress.layout.config.plateau is not None

    def moves_by_itself(self, progress: Progress) -> bool:
        """Whether a step may change what the dict shows."""
        return bool(self._reported) or self.follows_config(progress)

    def under(self, progress: Progress) -> "ParamGroup":
        """This group under an amended config. It keeps the dict, and the edits not yet taken."""
        values, first = self.values, progress.layout[self._first.name]
        edits = {x: values[x] for x, y in self.shown.items() if plain(values.get(x, y)) != y}
        if "lr" in edits and (before := self._first.settings.learning_rate_scale):
            edits["lr"] = edits["lr"] * (first.settings.learning_rate_scale / before)
        for key in {*self.shown, *self._reported} - {"lr"}:
            values.pop(key, None)
        group = ParamGroup(first, values, self.names)
        group.show(progress)
        values.update(edits)
        return group

    def rate(self, progress: Progress) -> float:
        """The learning rate of the next update."""
        first = self._first
        return progress.rate_of(first.name) if has_rate(first.settings) else float(not first.frozen)

    def peak(self, progress: Progress) -> float:
        """The highest rate of its schedule, or its present one if it has none."""
        source = progress.hyperparameters.source_of(self._first.name)
        if not isinstance(source, Schedule):
            return self.rate(progress)
        return peak_of(source) * self._first.settings.learning_rate_scale

    def edited(self, progress: Progress) -> set[str]:
        """The keys whose values are not the config's."""
        configured = twins.hyperparameters(self._first.settings)
        keys = {key for key, x in configured.items() if plain(self.values.get(key)) != x}
        is_set = progress.hyperparameters.rates.of(self._first.name) is not None
        return keys | {"lr"} if is_set or plain(self.values.get("lr")) != self.shown["lr"] else keys

    def align_with(self, progress: Progress, name: str) -> None:
        """Give all of the group's parameters the overrides of the parameter `name`."""
        found = progress.hyperparameters
        if (rate := found.rates.of(name)) is not None:
            found.set_rate(rate, self._patterns)
        if fields := found.fields.of(name):
            found.set_fields(self._patterns, name, fields)

    def take_epsilon_mode(self, progress: Progress, mode: str) -> None:
        """Set `epsilon_mode`. torch's Adam and SparseAdam differ in it, but their groups have no such key."""
        found, first = progress.hyperparameters, self._first
        if getattr(first.updater, "epsilon_mode", mode) != mode and not first.frozen:
            fields = {**(found.fields.of(first.name) or {}), "epsilon_mode": mode}
            found.set_fields(self._patterns, first.name, fields)

    def show(self, progress: Progress) -> None:
        """Write the run's hyperparameters into the dict."""
        shown = twins.hyperparameters(progress.hyperparameters.settings_of(self._first.name))
        self.shown, self.seen = {"lr": None, **shown}, {}
        for key, value in shown.items():
            if key not in self.values or plain(self.values[key]) != value:
                self.values[key] = value
        self.show_rate(progress)

    def show_rate(self, progress: Progress) -> None:
        rate = self.rate(progress)
        for key, scalar in self._reported.items():
            self.values[key] = progress.history(self._first.name).scalars[scalar][0]
            if self.seen:
                self.seen[key] = self.values[key]
        if isinstance(held := self.values.get("lr"), Tensor):
            self.shown["lr"] = float(held.detach().fill_(rate))
        else:
            self.values["lr"] = self.shown["lr"] = rate
            if self.seen:
                self.seen["lr"] = rate

    def take(self, progress: Progress) -> Group | None:
        """Hand the run the edits to the dict. Returns a group that the config must gain first, if any."""
        if self._take_numbers(progress):
            return None
        found, first, values, self.seen = progress.hyperparameters, self._first, self.values, {}
        if not first.frozen:
            if missing := [key for key in self.shown if key not in values]:
                raise ConfigError(
                    f"{missing[0]!r} was deleted from the param_group of {first.name!r}."
                )
            if isinstance(values.get("updater"), Config):  # a state dict holds only plain data
                values["updater"] = values["updater"].to_dict()
            now = found.settings_of(first.name)
            if group := amendments.wanted(progress.layout.config, first, now, self.names, values):
                return group
            if changed := changed_fields(first.settings, first.name, self.shown, values):
                configured = fields_in(first.settings)
                wanted = {**(found.fields.of(first.name) or {}), **changed}
                with located(f"the param_group of {first.name!r}"):
                    fields = {name: x for name, x in wanted.items() if x != configured[name]}
                    found.set_fields(self._patterns, first.name, fields)
                keys = {*self.shown, *changed.keys() & {"maximize"}} - {"lr"}
                self.shown |= {key: plain(values[key]) for key in keys}
            if (rate := plain(values["lr"])) != self.shown["lr"]:
                self._take_rate(progress, rate)
        each = [x for y in map(values.get, self.shown) for x in (y if type(y) is tuple else (y,))]
        if all(isinstance(x, float | int | str | tuple | None) for x in each):
            self.seen = dict(values)
        return None

    def _take_numbers(self, progress: Progress) -> bool:
        """The fast path of `take`, for edits of floats that the run sets in place. False if it fails."""
        values, seen, numbers, changed = self.values, self.seen, {}, {}
        if len(values) != len(seen):
            return False
        for key, value in values.items():
            if value is not (old := seen.get(key, seen)):
                fields = self._fields.get(key, ())
                now, then = (
                    (value, old) if type(value) is type(old) is tuple else ((value,), (old,))
                )
                if not len(now) == len(then) == len(fields) or key not in self.shown:
                    return False
                changed[key] = value
                for field, new, earlier in zip(fields, now, then, strict=True):
                    if type(new) is not float:
                        return False
                    if new != earlier:
                        numbers[field] = new
        scale = self._first.settings.learning_rate_scale
        if "learning_rate" in numbers:
            if not scale:
                return False
            numbers["learning_rate"] /= scale
        if numbers and not progress.hyperparameters.set_numbers(self._patterns, numbers):
            return False
        self.shown.update(changed)
        seen.update(changed)
        if scale != 1:
            self.show_rate(progress)
        return True

    def _take_rate(self, progress: Progress, rate: Any) -> None:
        follows_config = self.follows_config(progress)
        # A constant scheduler, such as a trainer insists on. From 0, any other looks constant too.
        if follows_config and rate and rate == plain(self.values.get("initial_lr")):
            return
        _check_rate(self._first, rate, follows_config)
        scale = self._first.settings.learning_rate_scale
        progress.hyperparameters.set_rate(rate / (scale or 1), self._patterns)
        self.shown["lr"] = rate


def _check_rate(parameter: Parameter, rate: Any, follows_config: bool) -> None:
    if follows_config:
        raise ConfigError(
            f"the rate of {parameter.name!r} follows the config's schedule or plateau, but its "
            f"param_group's lr was set to {brief(rate)} as well. Use one of the two: take "
            "optimizer.scheduler() and a learning_rate_scale, or give the config a plain "
            "learning_rate."
        )
    where = f"the param_group of {parameter.name!r}"
    if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
        raise ConfigError(f"{where}: expected a number from 0 as its lr, got {brief(rate)}.")
    if not parameter.updater.has_learning_rate or (
        rate and not parameter.settings.learning_rate_scale
    ):
        raise ConfigError(
            f"{where} cannot have the lr {rate}: its rule has no rate, or its scale is 0."
        )


def configured(progress: Progress, parameter: Parameter) -> dict[str, Any]:
    """The hyperparameters, by torch's keys, that the config now gives a group of such parameters."""
    settings, now = parameter.settings, (progress.iteration.item(), progress.epoch)
    rate = progress.hyperparameters.configured_rate(settings, *now)
    return {"lr": 1.0 if math.isnan(rate) else rate, **twins.hyperparameters(settings)}


def check_given_rate(progress: Progress, parameter: Parameter, values: Mapping[str, Any]) -> None:
    """Raise if a group that is about to be added cannot have its rate."""
    if "lr" not in values or parameter.frozen:
        return
    if (rate := plain(values["lr"])) != configured(progress, parameter)["lr"]:
        follows_config = amendments.is_scheduled(progress.layout.config, parameter.updater)
        _check_rate(parameter, rate, follows_config)


def check_given(config: TrainingConfig, parameter: Parameter, values: Mapping[str, Any]) -> None:
    """Raise if a group that is about to be added or loaded has a bad value, other than its rate."""
    settings, name = parameter.settings, parameter.name
    if group := amendments.wanted(config, parameter, settings, [name], values):
        Layout.of(amendments.amended(config, [group]), [parameter], is_whole=False)
    elif not parameter.frozen:
        with_fields(
            parameter, changed_fields(settings, name, twins.hyperparameters(settings), values)
        )


def changed_fields(
    settings: Settings, name: str, shown: Mapping[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    """The rule's fields for those of a group's values that differ from the `shown` ones."""
    rule, changed, shown = settings.updater, {}, {"maximize": False, **shown}
    fields, keys = type(rule).model_fields, twins.keys_of(settings)
    for key, given in values.items():
        if key == "differentiable" and given:
            raise ConfigError(
                f"the param_group of {name!r} is differentiable, and our step is not."
            )
        # Any other key is the user's own, whatever another rule would make of it.
        is_a_setting = key in shown or key in keys or key == "weight_decay"
        if key == "lr" or not is_a_setting or key in twins.CHANGE_TYPE.get(rule.type, ()):
            continue
        value = plain(given)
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
        with located(f"the param_group of {name!r}"):
            parts = twins.split(key, keys[key], value)
        for field, part in parts.items():
            changed[field] = fields[field].default if part is None and field in fields else part
    return changed


def plain(value: Any) -> Any:
    """The value as plain Python: a number for a tensor or a numpy scalar, and a tuple for any sequence."""
    if type(value) is not float and is_sequence(value):
        return tuple(map(plain, value))
    return value.item() if hasattr(value, "item") and set(value.shape) <= {1} else value
