"""Turns a param group's keys into groups of the config, where they change more than a number.

A number can be set in mid-run and leave the config alone. Another rule, dtype or scale changes the
layout.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from updaters.config.base import Config
from updaters.config.fields import to_number
from updaters.config.group import Group
from updaters.config.problems import located
from updaters.config.schedule import Schedule
from updaters.config.settings import Settings, apply_groups, exactly
from updaters.config.slots import shares_state
from updaters.config.training import TrainingConfig, as_stored, stored_as
from updaters.config.updater import UpdaterConfig, rate_of
from updaters.interop.torch import twins
from updaters.state.parameter import Parameter

Changes = dict[str, Any]
"""The fields of a `Group`, other than those that select."""


def is_scheduled(config: TrainingConfig, rule: UpdaterConfig) -> bool:
    """Whether the config changes this rule's rate over time, by a schedule or a plateau."""
    return isinstance(rate_of(rule), Schedule) or config.plateau is not None


def of_own_keys(config: TrainingConfig, parameter: Parameter, values: Mapping[str, Any]) -> Changes:
    """The changes asked for by keys that torch lacks: `updater`, `state_dtype`, a scale, a rule's field."""
    settings, rule, changes = parameter.settings, parameter.updater, {}
    taken = twins.keys_of(settings)
    fields = {
        key: values[key] for key in type(rule).model_fields if key in values and key not in taken
    }
    if (given := values.get("updater")) is not None:
        own = given.to_dict() if isinstance(given, Config) else given
        if isinstance(own, Mapping) and "type" in own and rule.has_learning_rate:
            own = {"learning_rate": rate_of(rule), **own}
        changes["updater"] = {**own, **fields} if isinstance(own, Mapping) else own
    elif fields:
        changes["updater"] = fields
    if values.get("state_dtype") is not None:
        changes["state_dtype"] = values["state_dtype"]
    # timm's own schedulers apply its lr_scale, so it is ours only where the config decides the rate.
    factor = values.get("lr_scale") if is_scheduled(config, rule) else None
    scale = values.get("learning_rate_scale")
    if scale is not None or factor is not None:
        written = tuple(x for x in settings.groups if not config.groups[x].param_group)
        scale = apply_groups(config, written).learning_rate_scale if scale is None else scale
        with located(f"the scale in the param_group of {parameter.name!r}"):
            factor = 1 if factor is None else factor
            changes["learning_rate_scale"] = to_number(scale) * to_number(factor)
    return changes


def of_torchs_keys(parameter: Parameter, now: Settings, values: Mapping[str, Any]) -> Changes:
    """The changes asked for by torch's keys that need other state, such as `amsgrad` or a first momentum.

    `now` is the parameter's settings with the edits so far.
    """
    rule, kind, keys = now.updater, twins.twin_of(now.updater), twins.keys_of(now)
    if kind is not None and rule.type in twins.CHANGE_TYPE:
        theirs = twins.read(kind, {**twins.hyperparameters(now), **values, "lr": 1}, None)
        is_moot = theirs.updater.type == "AdamW" and not values.get("weight_decay")
        if theirs.updater.type == rule.type or is_moot:
            return {}
        kept = {
            x: y
            for x, y in rule
            if x in ("learning_rate", "epsilon_mode") or isinstance(y, Schedule)
        }
        own = theirs.updater.replace(
            **{x: kept[x] for x in kept.keys() & vars(theirs.updater).keys()}
        )
        moves_decay = "weight_decay" in vars(own) and "weight_decay" in keys
        return {"updater": own, **({"regularization": ()} if moves_decay else {})}
    fields = {
        keys[key][0]: values[key]
        for key in ("momentum", "centered", "amsgrad")
        if key in keys and key in values and bool(values[key]) != bool(getattr(rule, key))
    }
    with located(f"the param_group of {parameter.name!r}"):
        is_plain = not fields or shares_state(rule.replace(**fields), rule, parameter.shape)
    return {} if is_plain else {"updater": fields}


def wanted(
    config: TrainingConfig,
    parameter: Parameter,
    now: Settings,
    names: Sequence[str],
    values: Mapping[str, Any],
) -> Group | None:
    """The next group that the config needs for a param group with these `names`, if any."""
    if parameter.frozen:
        return None
    known = [config.groups[x] for x in parameter.settings.groups if config.groups[x].param_group]
    with located(f"the param_group of {parameter.name!r}"):
        selects: Changes = {"match": [*map(exactly, names)], "optional": True}
        if changes := of_own_keys(config, parameter, values):
            group = amended(config, [Group(param_group="ours", **selects, **changes)]).groups[-1]
            if all(x.replace(match=group.match) != group for x in known):
                return group
        changes = of_torchs_keys(parameter, now, values)
        return Group(param_group="torch", **selects, **changes) if changes else None


def amended(config: TrainingConfig, groups: Sequence[Group]) -> TrainingConfig:
    """The config with these groups added.

    A group made from our own keys replaces all earlier ones for the same param group.
    """
    replaced = {x.match for x in groups if x.param_group == "ours"}
    kept = (x for x in config.groups if not (x.param_group and x.match in replaced))
    result = config.replace(groups=[*kept, *groups])
    return result if (stored := stored_as(config)) is None else as_stored(result, stored)
