"""Brings a layer's older fields into the 1.0 form, as DL4J 1.0 does when it loads one."""

import math
from collections.abc import Iterator

from updaters.config.regularization import L1, Regularization, WeightDecay
from updaters.config.updater import UpdaterConfig
from updaters.errors import ConfigError
from updaters.interop.dl4j.layers import Json

_UPDATERS = {
    "SGD": "Sgd", "NONE": "NoOp", "NESTEROVS": "Nesterovs", "ADAM": "Adam", "ADAMAX": "AdaMax",
    "NADAM": "Nadam", "ADAGRAD": "AdaGrad", "RMSPROP": "RmsProp", "ADADELTA": "AdaDelta",
}  # fmt: skip
_LOOSE_FIELDS = {
    "learning_rate": "learningRate", "momentum": "momentum", "beta1": "adamMeanDecay",
    "beta2": "adamVarDecay", "epsilon": "epsilon", "rms_decay": "rmsDecay", "rho": "rho",
}  # fmt: skip


def _number(fields: Json, key: str) -> float:
    return math.nan if fields.get(key) is None else float(fields[key])


def predates_blocks(layer: Json) -> bool:
    return layer.get("iupdater") is None and isinstance(layer.get("updater"), str)


def updater_key(layer: Json) -> str:
    """The key of a layer's updater. SameDiff layers keep the new form under the old key."""
    return "updater" if isinstance(layer.get("updater"), dict) else "iupdater"


def upgrade(layer: Json) -> None:
    if predates_blocks(layer):
        if layer["updater"] not in _UPDATERS:
            raise ConfigError(f"the updater {layer['updater']!r} is not one of {list(_UPDATERS)}.")
        rule = UpdaterConfig.registered()[_UPDATERS[layer["updater"]]]
        fields = {
            field: _number(layer, _LOOSE_FIELDS[field])
            for field in rule.model_fields
            if field in _LOOSE_FIELDS
        }
        layer["iupdater"] = rule(**{f: x for f, x in fields.items() if not math.isnan(x)}).to_dl4j()
    for key, suffix in (("regularization", ""), ("regularizationBias", "Bias")):
        l1, l2 = _number(layer, f"l1{suffix}"), _number(layer, f"l2{suffix}")
        if layer.get(key) is None:
            penalties: list[Regularization] = [L1(coefficient=l1)] if l1 > 0 else []
            penalties += [WeightDecay(coefficient=l2, apply_lr=False)] if l2 > 0 else []
            layer[key] = [penalty.to_dl4j() for penalty in penalties]
        for old in (f"l1{suffix}", f"l2{suffix}"):
            layer.pop(old, None)


def ignored_settings(layer: Json, conf: Json) -> Iterator[str]:
    """The old settings in use that DL4J 1.0 drops without a word."""
    if abs(_number(layer, "biasLearningRate") - _number(layer, "learningRate")) > 0:
        yield "biasLearningRate"
    yield from (key for key in ("biasL1", "biasL2") if _number(layer, key) > 0)
    yield from (key for key in ("learningRateSchedule", "momentumSchedule") if layer.get(key))
    if conf.get("learningRatePolicy") not in (None, "None"):
        yield "learningRatePolicy"
    if conf.get("useRegularization") is False and (
        _number(layer, "l1") > 0 or _number(layer, "l2") > 0
    ):
        yield "useRegularization=false"
