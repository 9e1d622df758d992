"""`updaters plot` of a config: each group's rate over time."""

import numpy as np

from updaters.cli import figures
from updaters.config import schedules
from updaters.config.settings import Settings, apply_groups, has_rate, matching
from updaters.config.training import TrainingConfig
from updaters.config.updater import rate_of
from updaters.errors import ConfigError
from updaters.state.layout import Layout

_POINTS, _DEFAULT_STEPS, _MOST_CURVES = 2000, 1000, 40


def filled(config: TrainingConfig, steps: int | None, steps_per_epoch: int) -> TrainingConfig:
    """The config with each "auto" length set to the length of the plot."""
    steps = steps or _DEFAULT_STEPS
    return config.for_steps(steps, epochs=-(-steps // steps_per_epoch))


def curves(config: TrainingConfig, layout: Layout | None = None) -> dict[str, Settings]:
    """The settings to draw: those that a model's parameters get, or else each group's."""
    if layout is not None:
        examples = {
            parameter.settings.kind: parameter for parameter in reversed(list(layout.values()))
        }
        found = {
            f"like {parameter.name[:60]}": parameter.settings
            for _, parameter in sorted(examples.items())
        }
    else:
        found = {"default": apply_groups(config, ())}
        for index, group in enumerate(config.groups):
            selector = (
                ", ".join(group.match or group.role or ())
                or f"ndim {list(group.ndim or ())}" * bool(group.ndim)
                or "all"
            )
            found[f"{index}: {selector[:60]}"] = _alone(config, index)
    return {label: s for label, s in found.items() if has_rate(s)}


def _alone(config: TrainingConfig, index: int) -> Settings:
    """A group's settings, on top of the earlier groups that select all that it does."""
    group = config.groups[index]
    patterns = group.match or ("*",)
    covering = [
        number
        for number, earlier in enumerate(config.groups[:index])
        if matching(earlier.match or ["*"], patterns) == set(patterns)
        and earlier.ndim in (None, group.ndim)
        and earlier.role in (None, group.role)
    ]
    try:
        return apply_groups(config, (*covering, index))
    except ConfigError:
        raise ConfigError(
            f"which rule groups[{index}] changes depends on the model. Pass --model."
        ) from None


def _length(rate: object, steps_per_epoch: int) -> int:
    """The iterations after which a schedule has shown its shape, or 0 if it does not say."""
    unit = steps_per_epoch if getattr(rate, "schedule_type", None) == "epoch" else 1
    if isinstance(rate, schedules.Sequence):
        return unit * sum(rate.boundaries[-1:]) + (
            _length(rate.schedules[-1], steps_per_epoch) or _DEFAULT_STEPS
        )
    spans = [getattr(rate, field, 0) for field in ("total_steps", "steps", "max_iter")]
    spans += [
        3 * getattr(rate, field, 0) for field in ("cycle_steps", "cycle_length", "step", "num_iter")
    ]
    spans += [2 * step for step in getattr(rate, "values", ())]
    return int(unit * (max(spans) + getattr(rate, "delay_steps", 0)))


def plot(
    found: dict[str, Settings], output: str, steps: int | None, steps_per_epoch: int, log: bool
) -> None:
    if not found or len(found) > _MOST_CURVES:
        raise ConfigError(
            f"expected from 1 to {_MOST_CURVES} learning rates to plot, got {len(found)}."
        )
    steps = (
        steps
        or max(_length(rate_of(s.updater), steps_per_epoch) for s in found.values())
        or _DEFAULT_STEPS
    )
    iterations = np.unique(np.linspace(0, min(steps, 2**53), _POINTS).astype(int)).tolist()
    with figures.drawing(output, 8, 4.5) as figure:
        axes, labelled = figure.subplots(), []
        for index, (label, settings) in enumerate(found.items()):
            rates = [
                settings.updater.learning_rate_at(i, i // steps_per_epoch)
                * settings.learning_rate_scale
                for i in iterations
            ]
            style = "--" if index else "-"  # so that equal ones show
            (curve,) = axes.plot(iterations, rates, style)
            labelled.append((curve, label))
        scale = {"yscale": "log"} if log else {"ylim": (0, None)}
        axes.set(xlabel="iteration", ylabel="learning rate", **scale)
        figures.legend(axes, labelled)
