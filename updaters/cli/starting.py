"""`updaters init`: a config to start from."""

import json
from pathlib import Path
from typing import Any

import yaml

import updaters
from updaters.checkpoint.places import replacing
from updaters.cli.output import say
from updaters.config import registry
from updaters.config.base import plain
from updaters.config.problems import located
from updaters.config.schedule import Schedule
from updaters.config.schema import json_schema
from updaters.config.training import TrainingConfig
from updaters.config.updater import UpdaterConfig, rate_of
from updaters.errors import ConfigError, LayoutError, brief, listed
from updaters.rules.adam import AdamW

_SCHEMA = "updaters.schema.json"


def recipes() -> dict[str, Path]:
    """The recipes' files by name. A wheel has them inside the package, and a checkout beside it."""
    package = Path(updaters.__file__).parent
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "config"
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def recipe(name: str, steps: int | None) -> TrainingConfig:
    if (path := recipes().get(name.lower())) is None:
        raise ConfigError(f"--recipe: expected one of {listed(recipes())}, got {brief(name)}.")
    config = TrainingConfig.load(path)
    return config if steps is None else config.for_steps(steps)


def starter(rule_name: str, schedule: str | None, steps: int) -> TrainingConfig:
    with located("--rule"):
        rule: UpdaterConfig = registry.look_up("updater", rule_name)()
    if schedule is not None:
        with located("--schedule"):
            if not rule.has_learning_rate:
                raise ConfigError(f"{rule.type} has no learning rate to schedule.")
            kind = registry.look_up("schedule", schedule)
            values = _starting_values(rule.learning_rate_at(0), steps)
            # The first two fall to a tenth by the end, and the sigmoid to half by the middle.
            gammas = {
                "Exponential": 0.1 ** (1 / steps),
                "Inverse": 9 / steps,
                "Sigmoid": -10 / steps,
            }
            values["gamma"] = gammas.get(kind.__name__, 0.999)
            wanted = (
                x
                for x, field in kind.model_fields.items()
                if field.is_required() or x in ("warmup_steps", "decay_steps")
            )
            rule = rule.replace(learning_rate=kind(**{name: values[name] for name in wanted}))
    try:
        rule.slot_shapes((2,))
    except LayoutError:  # it takes only matrices
        others = AdamW(learning_rate=rate_of(rule), weight_decay=0)
        own = rule.replace(learning_rate=rate_of(rule))  # a group's rule has to state its rate
        matrices = {"role": "matrix", "optional": True, "updater": own}
        return TrainingConfig(updater=others, groups=[matrices])
    return TrainingConfig(updater=rule)


def _starting_values(rate: float, steps: int) -> dict[str, Any]:
    """A starting value for each field that some schedule requires."""
    half, tenth = steps // 2, steps // 10
    return {
        **dict.fromkeys(("peak", "initial_value", "value", "max_learning_rate"), rate),
        **dict.fromkeys(("total_steps", "steps", "max_iter", "cycle_length"), steps),
        **dict.fromkeys(("cycle_steps", "step", "step_size"), half),
        **dict.fromkeys(("decay_steps", "annealing_length", "num_iter"), tenth),
        "warmup_steps": steps // 20,
        "initial_learning_rate": rate / 10,
        "decay_rate": 0.1,
        "power": 1,
        "values": {0: rate, half: rate / 10},
        "base_schedule": {"type": "Fixed", "value": rate},
        "boundaries": [half],
        "schedules": [
            {"type": "Fixed", "value": rate},
            {"type": "Linear", "initial_value": rate, "steps": half},
        ],
    }


def write(config: TrainingConfig, path: str, suffix: str) -> str:
    """Write the config, and its schema beside it for editors. Returns the schema's path."""
    data = {"$schema": f"./{_SCHEMA}", **config.to_dict()}
    text = (
        json.dumps(data, indent=2) + "\n"
        if suffix == ".json"
        else yaml.safe_dump(data, sort_keys=False)
    )
    schema = path.removesuffix(Path(path).name) + _SCHEMA
    for place, content in ((schema, json.dumps(json_schema("training"), indent=2)), (path, text)):
        with replacing(place) as file:
            file.write(content.encode())
    return schema


def show_types() -> None:
    say("Recipes:", *recipes())
    say()
    for heading, family in (("Rules", UpdaterConfig), ("Schedules", Schedule)):
        say(f"{heading}, with their defaults:")
        for name, kind in family.registered().items():
            fields = (
                x if field.is_required() else f"{x}={json.dumps(plain(field.get_default()))}"
                for x, field in kind.model_fields.items()
            )
            say(f"{name}:", *fields)
        say()
