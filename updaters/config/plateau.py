"""Cutting the rate when a metric stops improving, as TensorFlow Federated does."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from updaters.config.arithmetic import Number, at_least, at_most, choose
from updaters.config.base import Config, fields_of
from updaters.config.fields import (
    AnyFloat,
    Count,
    Integer,
    ItemByItem,
    Limit,
    NonNegative,
    Share,
    to_number,
)
from updaters.config.metrics import direction_needed, is_loss
from updaters.config.problems import Problem, located

MAX_WINDOW = 100_000


class _PlateauFields(Config):
    """The fields that `Plateau` and `ReduceLROnPlateau` share."""

    monitor: str = "loss"
    """The name of the metric to watch."""
    decay_factor: Share = 0.1
    """What each cut multiplies the rate by."""
    minimize: bool = True
    """Whether a lower metric is better. A config must say, unless the metric is plainly a loss."""
    min_delta: Limit = 1e-4
    """How much better than the best a mean must be to count, in the metric's own units."""
    min_lr: NonNegative = 0.0
    """Cuts never take the rate below this."""
    window_size: Annotated[Count, Field(le=MAX_WINDOW)] = 100
    """How many of the latest metrics are averaged."""
    patience: Integer = 100
    """How many observations without improvement lead to a cut."""
    cooldown: Integer | None = None
    """Observations to wait after a cut, and at the start. Defaults to window_size."""
    best: AnyFloat | None = None
    """The best mean so far. Starts at the worst there is; on its own, at 0 when maximizing."""
    metrics_window: Annotated[tuple[AnyFloat, ...], ItemByItem] | None = None
    """The latest metrics. Starts full of the value that `best` starts at."""
    wait: Integer = 0
    """Observations since the last improvement."""
    cooldown_counter: Integer | None = None
    """Observations left in the cooldown. Starts at cooldown."""

    @classmethod
    def _prepare(cls, fields: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
        # There is one kind of plateau, but people write its name as they do for other parts.
        if str(fields.get("type")).lower() in ("reducelronplateau", "plateau"):
            del fields["type"]
        return fields

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        window = self.metrics_window
        if window is not None and len(window) not in (self.window_size, max(self.window_size, 1)):
            raise ValueError(
                f"metrics_window must hold window_size ({self.window_size}) values, "
                f"got {len(window)}."
            )
        return self


class Plateau(_PlateauFields):
    """Scales every rate of a training run down when `Optimizer.observe` sees no improvement."""

    @model_validator(mode="after")
    def _has_a_direction(self) -> Self:
        if "minimize" not in self.model_fields_set and not is_loss(self.monitor):
            raise direction_needed(self.monitor, '"minimize": false', '"minimize": true')
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. A new `monitor` does not inherit this one's `minimize`."""
        fields = fields_of(self)
        if changes.get("monitor", self.monitor) != self.monitor:
            del fields["minimize"]
        return type(self)(**(fields | changes))


class ReduceLROnPlateau(_PlateauFields):
    """A rate and the progress towards its next cut, for use on its own.

    >>> state = ReduceLROnPlateau(learning_rate=1.0, window_size=1, patience=2, cooldown=0)
    >>> for loss in [3.0, 2.0, 2.0, 2.0]:
    ...     state = state.update(loss)
    >>> state.learning_rate
    0.1
    """

    learning_rate: NonNegative
    """The present rate."""

    def model_post_init(self, context: Any) -> None:
        worst = math.inf if self.minimize else 0.0
        cooldown = self.window_size if self.cooldown is None else self.cooldown
        inferred = {
            "best": worst,
            "metrics_window": (worst,) * self.window_size,
            "cooldown": cooldown,
            "cooldown_counter": cooldown,
        }
        fields = vars(self)
        fields.update({name: value for name, value in inferred.items() if fields[name] is None})
        fields["learning_rate"] = max(self.learning_rate, self.min_lr)

    def improves_best(self, metric: float) -> bool:
        """Whether `metric` is better than the best so far, by more than `min_delta`."""
        with located(f"the metric {self.monitor!r}"):
            return bool(_improves(self, to_number(metric), self.best))

    def update(self, metric: float) -> Self:
        """The state after one more observation. NaN counts as no improvement."""
        assert self.metrics_window is not None
        with located(f"the metric {self.monitor!r}"):
            window = (*self.metrics_window[1:], to_number(metric))
        progress = advanced(self, vars(self), sum(window) / len(window))
        # Not `replace`, which would validate the whole window again.
        return self.model_copy(update={**progress, "metrics_window": window})


def _improves(plateau: ReduceLROnPlateau, metric: Number, best: Number) -> Number:
    return (
        metric < best - plateau.min_delta if plateau.minimize else metric > best + plateau.min_delta
    )


def advanced(
    plateau: ReduceLROnPlateau, progress: Mapping[str, Number], mean: Number
) -> dict[str, Number]:
    """The fields that change, other than the window, given its new mean."""
    rate, cooling = progress["learning_rate"], progress["cooldown_counter"]
    wait = choose(cooling > 0, 0, progress["wait"])
    cooling = choose(cooling > 0, cooling - 1, cooling)
    improved = _improves(plateau, mean, progress["best"])
    stalls = choose(improved, False, cooling <= 0)
    wait = choose(improved, 0, wait + stalls)
    cuts = stalls & (wait >= plateau.patience) & (rate > plateau.min_lr)
    return {
        "learning_rate": choose(cuts, at_least(rate * plateau.decay_factor, plateau.min_lr), rate),
        "best": choose(improved, mean, progress["best"]),
        "wait": choose(cuts, 0, wait),
        "cooldown_counter": choose(cuts, plateau.cooldown or 0, cooling),
    }


def after_cuts(plateau: Plateau, rate: Number, factor: Number) -> float:
    """The rate after the plateau's cuts. `min_lr` never raises a rate that is scheduled below it."""
    cut: float = at_least(rate * factor, at_most(rate, plateau.min_lr))
    return cut
