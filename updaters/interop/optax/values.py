"""The numbers of a config that come with each call: by `values=`, or from `inject_hyperparams`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from updaters.config.base import Config
from updaters.config.fields import to_number
from updaters.config.schedule import bounds_of
from updaters.config.traced import Traced, as_traced, substituted, traced_in
from updaters.config.training import TrainingConfig
from updaters.errors import ConfigError, brief
from updaters.interop.optax.state import number

_READ_BY_INIT = ("initial_accumulator", "initial_estimate")


def with_values(config: TrainingConfig, values: Mapping[str, Any] | None) -> TrainingConfig:
    """The config with the numbers from `values=` put in as traced ones."""
    if not isinstance(values, Mapping | None):
        raise ConfigError(
            f'values: expected numbers by path, as in {{"clip.max_norm": 1}}, got {brief(values)}.'
        )
    if not values:
        return config
    for path in values:
        if str(path).endswith(_READ_BY_INIT):
            raise ConfigError(f"values: init has read {path!r} already. Set it in the config.")
    numbers = {
        path: Traced(to_number(x)) if as_traced(x) is None else x for path, x in values.items()
    }
    changed = config.override(numbers)
    if not {id(getattr(x, "array", x)) for x in numbers.values()} <= {
        id(x.array) for x in traced_in(changed)
    }:
        raise ConfigError(
            f"values: only float fields can change from call to call, and one of {[*values]} is none. "
            "Set it in the config."
        )
    return changed


def without_numbers(config: TrainingConfig) -> TrainingConfig:
    """The config with its traced numbers blanked, so that it can be static under `jit`."""
    blank: TrainingConfig = substituted(config, lambda _: Traced())
    return blank


def numbers_of(config: TrainingConfig) -> list[Any]:
    return [number(x.array) for x in traced_in(config)]


def with_numbers(config: TrainingConfig, numbers: list[Any]) -> TrainingConfig:
    """A config from `without_numbers`, with those from `numbers_of` put back in."""
    each = iter(numbers)
    filled: TrainingConfig = substituted(config, lambda _: Traced(next(each)))
    return filled


def for_init(config: TrainingConfig) -> TrainingConfig:
    """The config with each traced 0 made positive. It may yet change, so no slot may be left out for it."""
    filled: TrainingConfig = substituted(config, lambda x: x or Traced(math.ulp(0)))
    return filled


def admitted(config: Any) -> Iterator[Any]:
    """For each traced number, whether its field may take it."""
    if isinstance(config, Config):
        for name, value in config:
            if not isinstance(value, Traced):
                yield from admitted(value)
            elif bounds := bounds_of(type(config)).get(name):
                yield bounds.admit(value.array)
            elif not _may_be(config, name, -1.0):
                yield value.array >= 0
            else:
                yield value.array <= (math.inf if _may_be(config, name, 1.0) else 0)
    elif isinstance(config, tuple | Mapping):
        for item in config.values() if isinstance(config, Mapping) else config:
            yield from [item.array >= 0] if isinstance(item, Traced) else admitted(item)


def _may_be(config: Config, field: str, value: float) -> bool:
    try:
        config.replace(**{field: value})
    except ConfigError:
        return False
    return True
