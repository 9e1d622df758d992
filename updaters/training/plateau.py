"""A config's plateau at work in a run."""

from collections.abc import Callable, Mapping

from updaters.config.base import fields_of
from updaters.config.fields import to_number
from updaters.config.plateau import Plateau, ReduceLROnPlateau
from updaters.config.problems import located
from updaters.errors import ConfigError

_PROGRESS = ("best", "metrics_window", "wait", "cooldown_counter")


def started(plateau: Plateau, earlier: ReduceLROnPlateau | None = None) -> ReduceLROnPlateau:
    """Its `learning_rate` is the factor on all rates, which is why it has no floor of its own.

    It takes over as much of an `earlier` one's progress as still means the same.
    """
    fresh = ReduceLROnPlateau(**{**fields_of(plateau), "learning_rate": 1.0, "min_lr": 0.0})
    if earlier is None:
        return fresh
    kept: dict[str, object] = {"learning_rate": earlier.learning_rate}
    if (earlier.monitor, earlier.minimize) == (fresh.monitor, fresh.minimize):
        kept |= {name: getattr(earlier, name) for name in _PROGRESS}
        if earlier.window_size != fresh.window_size:
            window = (*(fresh.metrics_window or ()), *(earlier.metrics_window or ()))
            kept["metrics_window"] = window[-max(fresh.window_size, 1) :]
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
