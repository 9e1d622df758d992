"""Starts the state of a config's `plateau`, and picks out the metric that it monitors."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from updaters.config.base import fields_of
from updaters.config.fields import to_number
from updaters.config.plateau import Plateau, ReduceLROnPlateau
from updaters.config.problems import located
from updaters.errors import ConfigError

_PROGRESS = ("best", "metrics_window", "wait", "cooldown_counter")


def started(plateau: Plateau, earlier: ReduceLROnPlateau | None = None) -> ReduceLROnPlateau:
    """The state of a plateau, with as much of an `earlier` one's progress as still applies.

    Its `learning_rate` is the factor on all rates, and so has no floor.
    """
    worst, size = math.inf if plateau.minimize else -math.inf, plateau.window_size
    fields: dict[str, Any] = {"best": worst, "metrics_window": (worst,) * size} | fields_of(plateau)
    fields |= {"learning_rate": 1.0, "min_lr": 0.0}
    fresh = ReduceLROnPlateau(**fields)
    kept: dict[str, Any] = {} if earlier is None else {"learning_rate": earlier.learning_rate}
    missing = size if plateau.metrics_window is None else 0
    goal = fresh.monitor, fresh.minimize
    if earlier is not None and (earlier.monitor, earlier.minimize) == goal:
        kept |= {name: getattr(earlier, name) for name in _PROGRESS}
        missing = 0
        if earlier.window_size != size:
            window = (*(fresh.metrics_window or ()), *(earlier.metrics_window or ()))
            kept["metrics_window"] = window[-max(size, 1) :]
            missing = kept["metrics_window"].count(worst)
    if missing:  # a cooldown judges nothing, so it lasts until the window is full
        kept["cooldown_counter"] = max(
            kept.get("cooldown_counter", fresh.cooldown_counter or 0), missing
        )
    return fresh.replace(**kept)


def monitored(
    plateau: Plateau,
    metrics: Mapping[str, float] | float,
    as_number: Callable[[object], float] = to_number,
) -> float:
    name = plateau.monitor
    if isinstance(metrics, Mapping) and name not in metrics:
        raise ConfigError(
            f"observe: the plateau monitors {name!r}, got only {list(metrics)}. "
            "Pass that metric, or change plateau.monitor."
        )
    with located(f"the metric {name!r}"):
        return as_number(metrics[name] if isinstance(metrics, Mapping) else metrics)
