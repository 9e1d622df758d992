"""JSON Schemas of the configs, for an editor's completion. Registered types are included."""

import inspect
from typing import Any

from updaters.config.base import Config, Tagged, family_of, plain
from updaters.config.clipping import Clip
from updaters.config.constraints import Constraint
from updaters.config.describing import description
from updaters.config.group import Group
from updaters.config.plateau import Plateau
from updaters.config.regularization import Regularization
from updaters.config.schedule import Schedule
from updaters.config.structure import GivenAxes
from updaters.config.training import Ema, SkipSpikes, TrainingConfig
from updaters.config.updater import UpdaterConfig

Schema = dict[str, Any]

# What each schema accepts at its top level.
ROOTS = {
    "training": ["TrainingConfig", "UpdaterConfig"],
    "updater": ["UpdaterConfig"],
    "schedule": ["Schedule"],
}
_FAMILIES: tuple[type[Tagged], ...] = (UpdaterConfig, Schedule, Regularization, Clip, Constraint)


def json_schema(root: str) -> Schema:
    definitions = _definitions()
    used: Schema = {}

    def resolve(node: Any) -> Any:
        """Turn each mark into a reference, and take in what it refers to."""
        if isinstance(node, list):
            return [resolve(item) for item in node]
        if not isinstance(node, dict):
            return node
        resolved = {key: resolve(value) for key, value in node.items() if key != "x-kind"}
        if kind := node.get("x-kind"):
            resolved["$ref"] = f"#/$defs/{kind}"
            if kind not in used:
                used[kind] = {}  # a schedule can hold schedules
                used[kind] = resolve(definitions[kind])
        return resolved

    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"updaters {root} config",
        "anyOf": resolve([{"x-kind": kind} for kind in ROOTS[root]]),
        "$defs": dict(sorted(used.items())),
    }


def _definitions() -> Schema:
    definitions = {
        cls.__name__: _object(cls)
        for cls in (TrainingConfig, Group, GivenAxes, Plateau, Ema, SkipSpikes)
    }
    for family in _FAMILIES:
        known = sorted(family.registered().items())  # not in the order that they were imported in
        members = {f"{family_of(family)}.{name}": cls for name, cls in known}
        definitions[family.__name__] = {"oneOf": [{"x-kind": key} for key in members]}
        definitions |= {key: _object(cls) for key, cls in members.items()}
    for name in ("match", "ndim", "role", "regularization", "constraints"):
        _allow_one_item(definitions["Group"]["properties"][name]["anyOf"][0])
    for name in ("outputs", "stacked"):
        _allow_one_item(definitions["GivenAxes"]["properties"][name]["anyOf"][0])
    _allow_one_item(definitions["TrainingConfig"]["properties"]["regularization"])

    any_rule_fields = {
        name: {"description": field.get("description", "")}
        for rule in sorted(UpdaterConfig.registered(), reverse=True)
        for name, field in definitions[f"updater.{rule}"]["properties"].items()
        if name not in ("type", "$schema")
    }
    any_rule_fields["learning_rate"] |= {"anyOf": [{"type": "number"}, {"x-kind": "Schedule"}]}
    definitions["UpdaterChanges"] = {
        "description": "Changes to the fields of the current updater.",
        "type": "object",
        "properties": dict(sorted(any_rule_fields.items())),
        "additionalProperties": False,
    }
    return definitions


def _allow_one_item(array: Schema) -> None:
    many = {key: array.pop(key) for key in ("type", "items", "minItems") if key in array}
    array["anyOf"] = [many["items"], many]


def _object(cls: type[Config]) -> Schema:
    schema = cls.model_json_schema()
    schema["description"] = summary = inspect.cleandoc(cls.__doc__ or "").split("\n\n")[0]
    for name, field in schema["properties"].items():
        field.pop("title", None)
        if not cls.model_fields[name].is_required():
            field["default"] = plain(cls.model_fields[name].get_default(call_default_factory=True))
        if about := description(cls, name):
            field["description"] = about
    if issubclass(cls, Tagged):
        tag = {"const": cls.__name__, "description": summary}
        schema["properties"] = {"type": tag, **schema["properties"]}
        schema["required"] = ["type", *schema.get("required", [])]
    schema["properties"]["$schema"] = {"type": "string", "description": "This schema's location."}
    return schema
