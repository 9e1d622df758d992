"""Translates between DL4J's `@class` JSON and ours, as plain data."""

from collections.abc import Mapping
from typing import Any

from pydantic.alias_generators import to_camel, to_snake

from updaters.errors import ConfigError, brief, suggest

_UPDATERS = (
    "Sgd", "NoOp", "Nesterovs", "AdaGrad", "RmsProp", "AdaDelta", "Adam", "AdaMax", "Nadam",
    "AMSGrad", "AdaBelief",
)  # fmt: skip
_SCHEDULES = ("Fixed", "Exponential", "Inverse", "Step", "Sigmoid", "Poly", "Map", "Cycle", "Ramp")
_NORMALIZATIONS = (
    "RenormalizeL2PerLayer", "RenormalizeL2PerParamType", "ClipElementWiseAbsoluteValue",
    "ClipL2PerLayer", "ClipL2PerParamType",
)  # fmt: skip
_CLASSES = {
    **{name: f"org.nd4j.linalg.learning.config.{name}" for name in _UPDATERS},
    **{name: f"org.nd4j.linalg.schedule.{name}Schedule" for name in _SCHEDULES},
    "L1": "org.nd4j.linalg.learning.regularization.L1Regularization",
    "L2": "org.nd4j.linalg.learning.regularization.L2Regularization",
    "WeightDecay": "org.nd4j.linalg.learning.regularization.WeightDecay",
}
_TYPES = {java_class: name for name, java_class in _CLASSES.items()}
_COEFFICIENT_KEYS = {"L1": "l1", "L2": "l2", "WeightDecay": "coeff"}
# Where we have one field for a number or a schedule, DL4J has two. It writes the first key here.
_SCHEDULE_KEYS = {
    "learning_rate": ("learningRateSchedule",),
    "momentum": ("momentumISchedule", "momentumSchedule"),
}


def recognises(data: Mapping[str, Any]) -> bool:
    return "@class" in data or "gradientNormalization" in data


def is_network(data: object) -> bool:
    return isinstance(data, Mapping) and ("confs" in data or "vertices" in data)


def read(data: Mapping[str, Any]) -> dict[str, Any]:
    """One DL4J object in our form. Nested schedules are translated when they are parsed."""
    if "@class" not in data:
        tag = data["gradientNormalization"]
        threshold = {"threshold": data.get("gradientNormalizationThreshold", 1.0)}
        return {"type": tag, **(threshold if str(tag).startswith("Clip") else {})}
    tag = _TYPES.get(str(data["@class"]))
    if tag is None:
        raise ConfigError(
            f"@class: {brief(data['@class'])} is not a DL4J class that we know. "
            f"{suggest(data['@class'], _TYPES)}"
        )
    given = {key: value for key, value in data.items() if value is not None and key != "@class"}
    if tag == "Ramp" and not given:
        raise ConfigError(
            "DL4J saves a RampSchedule without its fields. Add baseSchedule and numIter to it."
        )
    if tag == "Cycle":  # these two are derived from the others
        given.pop("stepSize", None)
        given.pop("increment", None)
    schedules = {}
    for name, keys in _SCHEDULE_KEYS.items():
        for key in keys:
            schedule = given.pop(key, {})
            # A map without a class is a field of DL4J 0.9 that nothing reads.
            if not isinstance(schedule, Mapping) or "@class" in schedule:
                schedules[name] = schedule
    if _COEFFICIENT_KEYS.get(tag) in given:
        coefficient = given.pop(_COEFFICIENT_KEYS[tag])
        fixed = isinstance(coefficient, Mapping) and coefficient.get("@class") == _CLASSES["Fixed"]
        given["coefficient"] = coefficient.get("value") if fixed else coefficient
    fields = {key if key.islower() else to_snake(key): value for key, value in given.items()}
    return {"type": tag, **fields, **schedules}


def write(data: Mapping[str, Any]) -> dict[str, Any]:
    """One of our objects, given as its `to_dict()`, in DL4J's form."""
    fields = dict(data)
    tag = fields.pop("type")
    if tag in _NORMALIZATIONS:
        threshold = fields.get("threshold", 1.0)
        return {"gradientNormalization": tag, "gradientNormalizationThreshold": threshold}
    if tag not in _CLASSES:
        raise ConfigError(f"DL4J has no {tag}. Use a type that it has.")
    if fields.pop("epsilon_mode", "raw") != "raw":
        raise ConfigError(f"DL4J's {tag} has no epsilon_mode 'corrected'. Use 'raw'.")
    if (mode := fields.pop("mode", "plain")) != "plain":
        raise ConfigError(f"DL4J's {tag} has no mode {mode!r}. Use 'plain'.")
    written: dict[str, Any] = {"@class": _CLASSES[tag]}
    for name, value in fields.items():
        scheduled = isinstance(value, dict) and "type" in value
        if name == "coefficient":
            schedule = value if scheduled else {"type": "Fixed", "value": value}
            written[_COEFFICIENT_KEYS[tag]] = write(schedule)
        elif scheduled and name in _SCHEDULE_KEYS:
            written |= {to_camel(name): "NaN", _SCHEDULE_KEYS[name][0]: write(value)}
        elif scheduled and tag in _UPDATERS:
            raise ConfigError(f"DL4J's {tag} cannot schedule its {name}. Give it a number.")
        elif name == "schedule_type":
            written["scheduleType"] = value.upper()
        else:
            key = "applyLR" if name == "apply_lr" else to_camel(name)
            written[key] = write(value) if scheduled else value
    return written
