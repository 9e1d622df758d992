"""A snapshot of the names that the manual shows. After a change, run `make surface` and review it."""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import typer
from helpers import ROOT

import updaters as up
from updaters.cli.commands import app
from updaters.config.base import Config

SNAPSHOT = Path(__file__).with_name("surface.json")
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
CODE = re.findall(r"```.*?```|`[^`]+`", "".join(x.read_text() for x in PAGES), re.DOTALL)
SHOWN = {"__init__", *re.findall(r"\w+", " ".join(CODE))}
MODULES = [
    "updaters",
    "updaters.distributed",
    *(
        f"updaters.interop.{x}"
        for x in ("dl4j", "lightning", "optax", "safetensors", "torch", "transformers")
    ),
]
FIXED = {"type": "Fixed", "value": 1}
REQUIRED = {
    "updater": {"type": "Sgd"}, "values": {"0": 1}, "base_schedule": FIXED, "schedules": [FIXED],
    "boundaries": [],
}  # fmt: skip
ONE_OF = {up.Group: {"match": "*"}, up.WarmupStableDecay: {"decay_steps": 2}}


def signature(function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def members(cls, described):
    """Those that it defines or inherits from our own classes, other than from those described already."""
    found = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("updaters") and not any(
            owner in other.__mro__ for other in described
        ):
            fields = [*getattr(owner, "_fields", ())] if issubclass(owner, tuple) else []
            fields += (
                [f.name for f in dataclasses.fields(owner)]
                if dataclasses.is_dataclass(owner)
                else []
            )
            found |= {
                name: f"field {index}"
                for index, name in enumerate(fields)
                if not name.startswith("_")
            }
            for name, member in vars(owner).items():
                if name == "__init__" or not (name.startswith(("_", "model_")) or name in fields):
                    callable_ = inspect.isroutine(getattr(owner, name))
                    settable = isinstance(member, property) and member.fset
                    found[name] = (
                        signature(getattr(owner, name))
                        if callable_
                        else "settable"
                        if settable
                        else "attribute"
                    )
    return {name: about for name, about in found.items() if name in SHOWN}


def describe(value, described):
    if not inspect.isclass(value):
        return signature(value) if callable(value) else "constant"
    bases = [base for base in described if issubclass(value, base) and base is not value]
    about = {
        "bases": [
            b.__name__ for b in value.__mro__[1:] if b in described or b.__module__ == "builtins"
        ],
        **members(value, bases),
    }
    if issubclass(value, Config) and value.model_fields:
        required = {
            n: REQUIRED.get(n, 2) for n, field in value.model_fields.items() if field.is_required()
        }
        about["fields"], about["required"] = " ".join(value.model_fields), " ".join(required)
        about["json"] = value(**required, **ONE_OF.get(value, {})).to_json()
    return about | {"bases": " ".join(about["bases"])}


def surface():
    values = {
        f"{m}.{name}": getattr(module, name)
        for m in MODULES
        for module in [importlib.import_module(m)]
        for name in module.__all__
        if name in SHOWN
    }
    opt = up.Optimizer(up.Adam(), {"a.w": np.ones(1)})
    returned = {
        "params": opt.params,
        "state": opt.state,
        "layer": opt.layer("a"),
        "placement": opt.layout["a.w"],
        "layer slices": opt.layout.layer("a"),
    }
    values |= {f"returned {name}": type(value) for name, value in returned.items()}
    classes = [value for value in values.values() if isinstance(value, type)]
    found = {
        name: "type" if hasattr(value, "__metadata__") else describe(value, classes)
        for name, value in values.items()
    }
    for name, command in typer.main.get_command(app).commands.items():
        found[f"command {name}"] = [f"{'/'.join(p.opts)}={p.default}" for p in command.params]
    return found


def test_the_snapshot_is_up_to_date():
    for extra in ("torch", "optax", "safetensors", "transformers", "lightning"):
        pytest.importorskip(extra)
    assert surface() == json.loads(SNAPSHOT.read_text())


if __name__ == "__main__":
    SNAPSHOT.write_text(json.dumps(surface(), indent=1) + "\n")
