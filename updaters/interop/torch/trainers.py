"""What `attach` does under any trainer: read the config, fit it to the run, and tell it of the loop."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from updaters.config.clipping import GlobalNorm
from updaters.config.length import check_filled
from updaters.config.schedule import Schedule, by_epoch, evaluate
from updaters.config.text import is_file_name
from updaters.config.training import TrainingConfig
from updaters.config.updater import rate_of
from updaters.errors import ConfigError, listed
from updaters.interop.torch.adapter import adapter_of
from updaters.interop.torch.optimizer import Optimizer
from updaters.interop.torch.twins import reported
from updaters.state.layout import ConfigLike

Source = ConfigLike | os.PathLike[str]


class Length(NamedTuple):
    """The length of a trainer's run. A field is None where the trainer cannot tell."""

    steps: int | None
    epochs: int | None


def read(source: Source) -> TrainingConfig:
    if isinstance(source, os.PathLike) or (isinstance(source, str) and is_file_name(source)):
        return TrainingConfig.load(source)
    return TrainingConfig.parse(source)


def contradiction(argument: str, value: object, said: str) -> ConfigError:
    return ConfigError(
        f"the trainer has {argument}={value!r}, but the config has {said}. "
        "Make them agree, or take one of the two out."
    )


def accumulation(
    config: TrainingConfig, argument: str, theirs: int, options: Mapping[str, Any]
) -> int:
    """The number of batches in each update. The trainer accumulates them, as it counts steps by that."""
    if 1 not in (theirs, config.accumulate) and theirs != config.accumulate:
        raise contradiction(argument, theirs, f'"accumulate": {config.accumulate}')
    if (batches := max(theirs, config.accumulate)) > 1 and frees_gradients(options):
        raise ConfigError(
            f"gradients={options['gradients']!r} frees each gradient, so the trainer cannot add up "
            f'{batches} batches. Use gradients="keep", or no accumulation.'
        )
    return batches


def frees_gradients(options: Mapping[str, Any]) -> bool:
    return bool(options.get("gradients", "keep") != "keep")


def check_same_clip(config: TrainingConfig, argument: str, max_norm: float | None) -> None:
    if max_norm and config.clip is not None and config.clip != GlobalNorm(max_norm=max_norm):
        raise contradiction(argument, max_norm, f'"clip": {config.clip.to_json()}')


def filled(config: TrainingConfig, length: Length) -> TrainingConfig:
    """The config with each "auto" length filled in from the trainer's."""
    if length.steps is None:
        check_filled(config)
        return config
    return config.for_steps(length.steps, epochs=length.epochs)


def rates(optimizer: Optimizer) -> Iterator[float | Schedule]:
    """The learning rate or schedule of each rule that trains something, before any scale."""
    trained = {id(x.settings): x.updater for x in optimizer.inner.layout.values() if not x.idle}
    return (rate_of(rule) for rule in trained.values() if rule.has_learning_rate)


def check_lasts(optimizer: Optimizer, length: Length) -> None:
    """Refuse a schedule that would leave the end of the run at a rate of 0."""
    for rate in rates(optimizer):
        if not isinstance(rate, Schedule):
            continue
        last = (length.steps or 2**31) - 1, (length.epochs or 2**31) - 1
        is_known = length.epochs if by_epoch(rate) else length.steps
        if is_known and last[0] and not evaluate(rate, *last):
            raise ConfigError(
                f"the trainer runs for {length.steps} steps, but the config's {rate.to_json()} reaches "
                '0 before that. Give it the length "auto", or an end_value, or shorten the run.'
            )


def join_replicas(optimizer: Optimizer, wrapped: Any) -> None:
    adapter, run = adapter_of(optimizer)
    adapter.join_replicas(run, getattr(wrapped, "_orig_mod", wrapped))


def set_epoch(optimizer: Optimizer, epoch: int) -> None:
    """Set the run's epoch to the trainer's. Unlike counting epochs' ends, that is right after any resume."""
    if optimizer.inner.epoch != epoch:
        adapter, run = adapter_of(optimizer)
        run.pull("rates")
        run.progress.set(epoch=epoch)
        adapter.groups.show_rates(run.progress)


def observe(optimizer: Optimizer, metric: Any) -> None:
    adapter, run = adapter_of(optimizer)
    run.pull("rates")
    optimizer.inner.observe(metric)
    adapter.groups.show_rates(run.progress)


def monitored(config: TrainingConfig, metrics: Mapping[str, Any]) -> Any:
    """The plateau's metric. "loss", "val_loss" and "eval_loss" all find a trainer's held-out loss."""
    assert config.plateau is not None
    name = config.plateau.monitor
    bare = name.removeprefix("eval_").removeprefix("val_")
    held_out = f"eval_{bare}", f"val_{bare}"
    options = [name, *held_out] if name != bare else [*held_out, name]
    if (key := next((x for x in options if x in metrics), None)) is None:
        raise ConfigError(
            f"the config's plateau monitors {name!r}, but the trainer has only {listed(metrics)}. "
            "Log that metric, or change plateau.monitor."
        )
    return metrics[key]


def rates_to_log(optimizer: Optimizer) -> dict[str, float]:
    """The next update's highest rate, that of each rule if there are several, and Prodigy's `d`."""
    by_rule, shown = dict[str, float](), dict[str, float]()
    for group in adapter_of(optimizer)[0].groups.live:
        key = f"learning_rate_{group.rule.type}"
        by_rule[key] = max(by_rule.get(key, 0.0), float(group.values["lr"]))
        shown |= {x: group.values[x] for x in reported(group.rule)}
    return {"learning_rate": max(by_rule.values())} | (by_rule if len(by_rule) > 1 else {}) | shown
