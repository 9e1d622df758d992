"""Our configs for optax's own optimizers, whose states hold no hyperparameters."""

import inspect
from typing import Any

import optax

from updaters.config.updater import UpdaterConfig
from updaters.errors import ConfigError, brief, listed

RULES = {
    "sgd": "Momentum", "adam": "Adam", "adamw": "AdamW", "adagrad": "OptaxAdagrad",
    "rmsprop": "OptaxRMSprop", "lion": "Lion",
}  # fmt: skip
FIELDS = {
    "b1": "beta1", "b2": "beta2", "eps": "epsilon", "eps_in_sqrt": "epsilon_in_root",
    "initial_accumulator_value": "initial_accumulator", "initial_scale": "initial_accumulator",
}  # fmt: skip


def updater(name: str, /, **arguments: Any) -> UpdaterConfig:
    """The config for `optax.<name>(**arguments)`, with optax's defaults. Give a schedule as ours."""
    if name not in RULES:
        raise ConfigError(
            f"cannot carry over optax's {brief(name)}. Expected one of: {listed(RULES)}."
        )
    signature = inspect.signature(getattr(optax, name))
    try:
        bound = signature.bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"optax.{name}: {error}.") from None
    bound.apply_defaults()
    tag = "Sgd" if name == "sgd" and bound.arguments["momentum"] is None else RULES[name]
    known = UpdaterConfig.registered()[tag].model_fields
    fields: dict[str, Any] = {"epsilon_mode": "corrected"} if tag == "Adam" else {}
    for key, value in bound.arguments.items():
        if FIELDS.get(key, key) in known and value is not None:
            fields[FIELDS.get(key, key)] = value
        elif value != signature.parameters[key].default:
            raise ConfigError(
                f"optax.{name}: {tag} has nothing like {key}. Leave it out"
                + (", and use a group to the same effect." if key == "mask" else ".")
            )
    return UpdaterConfig.parse({"type": tag, **fields})
