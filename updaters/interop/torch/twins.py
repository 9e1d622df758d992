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
from updaters.config.settings import Settings
from updaters.config.updater import UpdaterConfig
from updaters.drops import Drops
from updaters.errors import ConfigError, listed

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
_EXECUTION = ("params", "foreach", "fused", "capturable", "differentiable")
_USUAL = ("betas", "momentum", "weight_decay", "eps")
RECORD = "updaters"  # the key under which a state dict's first group carries the run's record
# A new optimizer's state dict is empty, as torch's is. torch.distributed.checkpoint would then load
# no state into it and say nothing, but it does report a key that the checkpoint lacks.
NO_STATE_YET = "no state yet: load through get_state_dict"
_ADAM = {"m": "exp_avg", "v": "exp_avg_sq", "v_hat": "max_exp_avg_sq"}


class _Twin(NamedTuple):
    """What one of torch's classes is among our rules, and what it calls their slots."""

    rules: tuple[str, ...]
    """The first is what it becomes; the others are special cases of it."""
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
        if key not in _EXECUTION
    }
    for kind in _TWINS
}
_KEYS = {kind: {key: _FIELDS.get(key, (key,)) for key in keys} for kind, keys in _DEFAULTS.items()}
_KEYS[optim.Adafactor]["eps"] = ("epsilon", "min_scale")
ALL_KEYS = frozenset(key for keys in _KEYS.values() for key in keys)


def read(kind: type[optim.Optimizer], group: Mapping[str, Any], number: int) -> Settings:
    """A param group's settings."""
    if kind not in _TWINS:
        raise ConfigError(
            f"cannot carry over a {kind.__module__}.{kind.__name__}. "
            f"Expected one of torch's own: {listed(known.__name__ for known in _TWINS)}."
        )
    if group.get("differentiable"):
        raise ConfigError(f"param group {number} is differentiable, and our step is not.")
    fields: dict[str, Any] = {}
    for key, names in _KEYS[kind].items():
        fields.update(zip(names, group[key] if len(names) > 1 else [group[key]], strict=True))
    fields = {name: value for name, value in fields.items() if value is not None}
    tag, maximize, coupled = _TWINS[kind].rules[0], fields.pop("maximize", False), 0.0
    if kind is optim.Adam and fields.pop("decoupled_weight_decay"):
        tag = "AdamW"
    elif kind is optim.Adam:
        tag, coupled = "AMSGrad" if fields.pop("amsgrad") else "Adam", fields.pop("weight_decay")
        fields["epsilon_mode"] = "corrected"
    elif kind is optim.SGD and not fields["momentum"]:
        tag, coupled, fields = (
            "Sgd",
            fields["weight_decay"],
            {"learning_rate": fields["learning_rate"]},
        )
    with located(f"{kind.__name__}'s param group {number}"):
        rule = UpdaterConfig.parse({"type": tag, **fields})
    penalties = (L2(coefficient=coupled),) if coupled else ()
    return Settings(rule, penalties, maximize=maximize, groups=(number,))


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
    match settings.regularization:
        case ():
            pass
        case (L2(coefficient=coefficient),) if kind in (optim.SGD, optim.Adam) and not fields.get(
            "weight_decay"
        ):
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
def hyperparameters(settings: Settings) -> Mapping[str, Any]:
    """What a param group shows beside the rate: all that torch's twin needs to go on."""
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
    return values | {"maximize": settings.maximize}


def other_values(group: Mapping[str, Any]) -> dict[str, Any]:
    """What schedulers and users have put into a group beside the hyperparameters."""
    taken = {*_EXECUTION, *ALL_KEYS, "param_names", RECORD, NO_STATE_YET}
    return {key: value for key, value in group.items() if key not in taken}
