"""Which of our rules each torch optimizer is, and what their fields and slots are called."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from torch import optim

from updaters.config.problems import located
from updaters.config.regularization import L2
from updaters.config.schedule import Schedule
from updaters.config.settings import Settings, coupled_decay
from updaters.config.updater import UpdaterConfig
from updaters.drops import Drops
from updaters.errors import ConfigError, brief, listed

# torch's keys that we spell differently. A pair is split over two fields.
_FIELDS = {
    "lr": ("learning_rate",),
    "betas": ("beta1", "beta2"),
    "eps": ("epsilon",),
    "lr_decay": ("learning_rate_decay",),
    "initial_accumulator_value": ("initial_accumulator",),
    "d": ("clip_threshold",),
    "adjust_lr_fn": ("adjust_learning_rate",),
}
EXECUTION = ("foreach", "fused", "capturable", "differentiable")
# The rules that become another under some of torch's keys.
CHANGE_TYPE = {
    "Sgd": ("momentum", "dampening", "nesterov"),
    "Adam": ("amsgrad", "decoupled_weight_decay"),
    "AMSGrad": ("amsgrad", "decoupled_weight_decay"),
}
_USUAL = ("betas", "momentum", "weight_decay", "eps")
RECORD = "updaters"  # the key under which a state dict's groups carry the run's record
# A new optimizer's state dict is empty, as torch's is. torch.distributed.checkpoint would then load
# no state into it and say nothing, but it does report a key that the checkpoint lacks.
NO_STATE_YET = "no state yet: load through get_state_dict"
_ADAM = {"m": "exp_avg", "v": "exp_avg_sq", "v_hat": "max_exp_avg_sq"}


class _Twin(NamedTuple):
    """Our rules that match one of torch's classes, and torch's names for their slots."""

    rules: tuple[str, ...]
    """The class converts to the first rule. The others are special cases of that."""
    slots: Mapping[str, str]


_TWINS: dict[type[optim.Optimizer], _Twin] = {
    optim.SGD: _Twin(("Momentum", "Sgd"), {"velocity": "momentum_buffer"}),
    optim.Adam: _Twin(("Adam", "AMSGrad"), _ADAM),
    optim.AdamW: _Twin(("AdamW",), _ADAM),
    optim.SparseAdam: _Twin(("Adam",), _ADAM),
    optim.NAdam: _Twin(("TorchNAdam",), _ADAM),
    optim.RAdam: _Twin(("RAdam",), _ADAM),
    optim.Adamax: _Twin(("TorchAdamax",), {"m": "exp_avg", "v": "exp_inf"}),
    optim.Adagrad: _Twin(("TorchAdagrad", "AdaGrad"), {"squares": "sum", "grad": "sum"}),
    optim.Adadelta: _Twin(
        ("TorchAdadelta", "AdaDelta"), {"msg": "square_avg", "msdx": "acc_delta"}
    ),
    optim.RMSprop: _Twin(
        ("TorchRMSprop",), {"v": "square_avg", "m": "grad_avg", "velocity": "momentum_buffer"}
    ),
    optim.Adafactor: _Twin(
        ("Adafactor",), {"row": "row_var", "column": "col_var", "v": "variance"}
    ),
    optim.Muon: _Twin(("Muon",), {"m": "momentum_buffer"}),
}


_BY_RULE = {rule: kind for kind, twin in reversed(_TWINS.items()) for rule in twin.rules}


SLOT_KEYS = {rule: _TWINS[kind].slots for rule, kind in _BY_RULE.items()}

# Each class's hyperparameters, with their defaults, and with our fields for each.
_DEFAULTS = {
    kind: {
        key: x.default
        for key, x in inspect.signature(kind).parameters.items()
        if key != "params" and key not in EXECUTION
    }
    for kind in _TWINS
}
_KEYS = {kind: {key: _FIELDS.get(key, (key,)) for key in keys} for kind, keys in _DEFAULTS.items()}
_KEYS[optim.Adafactor]["eps"] = ("epsilon", "min_scale")
ALL_KEYS = frozenset(key for keys in _KEYS.values() for key in keys)


CLASSES = (*_TWINS,)


def split(key: str, fields: tuple[str, ...], value: Any) -> dict[str, Any]:
    """The fields that one key's value stands for."""
    parts = value if len(fields) > 1 else (value,)
    if not isinstance(parts, tuple | list) or len(parts) != len(fields):
        raise ConfigError(f"{key} takes a pair, got {brief(value)}.")
    return dict(zip(fields, parts, strict=True))


def read(kind: type[optim.Optimizer], group: Mapping[str, Any], number: int | None) -> Settings:
    """The settings for the param group with this `number`, or with None for the class's arguments."""
    if kind not in _TWINS:
        raise ConfigError(
            f"cannot carry over a {kind.__module__}.{kind.__name__}. "
            f"Expected one of torch's own: {listed(known.__name__ for known in _TWINS)}."
        )
    if group.get("differentiable"):
        raise ConfigError(f"param group {number} is differentiable, and our step is not.")
    fields: dict[str, Any] = {}
    for key, names in _KEYS[kind].items():
        fields |= split(key, names, group[key])
    fields = {name: value for name, value in fields.items() if value is not None}
    tag, maximize, coupled = _TWINS[kind].rules[0], fields.pop("maximize", False), 0.0
    if kind is optim.Adam and fields.pop("decoupled_weight_decay"):
        tag = "AdamW"
    elif kind is optim.Adam:
        tag, coupled = "AMSGrad" if fields.pop("amsgrad") else "Adam", fields.pop("weight_decay")
        fields["epsilon_mode"] = "corrected"
    elif kind is optim.SGD and not fields["momentum"]:
        tag, coupled = "Sgd", fields["weight_decay"]
        fields = {"learning_rate": fields["learning_rate"]}
    with located(kind.__name__ if number is None else f"{kind.__name__}'s param group {number}"):
        rule = UpdaterConfig.parse({"type": tag, **fields})
    penalties = (L2(coefficient=coupled),) if coupled else ()
    return Settings(rule, penalties, maximize=maximize, groups=(number or 0,))


def write(
    settings: Settings, sparse: bool, name: str, drops: Drops
) -> tuple[type[optim.Optimizer], dict[str, Any]]:
    """torch's class for these settings, and its param group's values."""
    rule = settings.updater
    if (kind := twin_of(rule)) is None:
        raise ConfigError(f"{name!r} uses {rule.type}, whose maths no torch optimizer has.")
    known = {"epsilon_mode", *(field for names in _KEYS[kind].values() for field in names)}
    for field, value in rule:
        if field not in known and value != type(rule).model_fields[field].default:
            raise ConfigError(f"torch's {kind.__name__} has no {field}, which {name!r} sets.")
    if kind is optim.Muon and not isinstance(dict(rule)["ns_coefficients"][0], float):
        raise ConfigError(
            f"torch's Muon takes one triple of coefficients, and {name!r} has several."
        )
    fields = {
        "learning_rate": 1.0,
        "amsgrad": rule.type == "AMSGrad",
        "maximize": settings.maximize,
        **dict(rule),
    }
    if fields.get("epsilon_mode") == "raw":
        if sparse and rule.type == "Adam":
            kind = optim.SparseAdam
        else:
            drops.add("epsilon_mode", "Adam's raw epsilon, where torch has the corrected one")
    keys = _KEYS[kind]
    has_room_for_l2 = kind in (optim.SGD, optim.Adam) and not fields.get("weight_decay")
    match settings.regularization:
        case ():
            pass
        case (L2(coefficient=coefficient),) if has_room_for_l2:
            fields["weight_decay"] = coefficient
        case _:
            raise ConfigError(
                f"torch's {kind.__name__} has no place for the regularization of {name!r}."
            )
    if settings.maximize and "maximize" not in keys:
        raise ConfigError(f"torch's {kind.__name__} cannot maximize, as {name!r} does.")
    values = {
        key: tuple(fields[field] for field in names) if len(names) > 1 else fields[names[0]]
        for key, names in keys.items()
        if names[0] in fields
    }
    return kind, values


def construct(kind: type[optim.Optimizer], groups: list[dict[str, Any]]) -> optim.Optimizer:
    defaults = {
        key: value for key, value in groups[0].items() if key in _KEYS[kind] and key != "lr"
    }
    return kind(groups, **defaults)


def twin_of(rule: UpdaterConfig) -> type[optim.Optimizer] | None:
    """torch's optimizer class with the same maths as the rule, if there is one."""
    return _BY_RULE.get(type(rule).__name__)


def slot_keys(rule: UpdaterConfig) -> Mapping[str, str]:
    """torch's name for those of the rule's slots that it has one for."""
    return SLOT_KEYS.get(type(rule).__name__, {})


def fields_by_key(rule: UpdaterConfig) -> dict[str, tuple[str, ...]]:
    """The keys of a param group that stand for fields of this rule, other than its rate."""
    kind = twin_of(rule)
    keys = {key: _FIELDS.get(key, (key,)) for key in _USUAL} | (_KEYS[kind] if kind else {})
    return {
        key: fields
        for key, fields in keys.items()
        if key != "lr" and set(fields) <= vars(rule).keys()
    }


@lru_cache(256)
def keys_of(settings: Settings) -> Mapping[str, tuple[str, ...]]:
    """All the keys but `lr` that a param group can set in mid-run, with the fields of each."""
    keys = {"maximize": ("maximize",), **fields_by_key(settings.updater)}
    if settings.updater.type in CHANGE_TYPE and coupled_decay(settings) is not None:
        keys["weight_decay"] = ("coupled_decay",)
    return keys


@lru_cache(256)
def hyperparameters(settings: Settings) -> Mapping[str, Any]:
    """The values that a param group shows beside `lr`: all that torch's own class needs to go on."""
    rule, values = settings.updater, {}
    if (kind := twin_of(rule)) is not None:
        values = dict(_DEFAULTS[kind])
        with suppress(ConfigError):  # the defaults leave out what torch has no place for
            values |= write(settings, False, "", Drops(()))[1]
    for key, fields in fields_by_key(rule).items():
        found = tuple(getattr(rule, field) for field in fields)
        values[key] = found if len(found) > 1 else found[0]
        if any(isinstance(x, Schedule) for x in found):
            del values[key]
    if kind is optim.AdamW:
        values["decoupled_weight_decay"] = True
    values.pop("lr", None)
    if kind is not optim.Muon or settings.maximize:  # torch's has no such key
        values["maximize"] = settings.maximize
    return values


def other_values(group: Mapping[str, Any], rule: UpdaterConfig | None) -> dict[str, Any]:
    """What schedulers and users have put into a group beside the hyperparameters of its rule."""
    taken = {*EXECUTION, "params", "param_names", "lr", "maximize", RECORD, NO_STATE_YET}
    if rule is None:
        taken |= ALL_KEYS
    else:
        taken |= {*fields_by_key(rule), *_KEYS.get(twin_of(rule), ()), *reported(rule)}  # type: ignore[arg-type]
        taken |= {"decoupled_weight_decay"}
    return {key: value for key, value in group.items() if key not in taken}


def reported(rule: UpdaterConfig) -> Mapping[str, str]:
    """Maps a param group's key to the rule's scalar that it shows, as Prodigy's own class shows `d`."""
    return {"d": "estimate"} if rule.type == "Prodigy" else {}
