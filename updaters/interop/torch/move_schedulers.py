"""Hands torch's schedulers on to the optimizer that a rebuild or a conversion returns."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from updaters.drops import Drops
from updaters.errors import ConfigError, brief
from updaters.interop.torch.adapter import adapter_of
from updaters.interop.torch.schedulers import Reporter

# What torch's schedulers keep for each param group: in themselves, and in the group.
_RATES = {"base_lrs", "_last_lr", "max_lrs"}
_OTHERS = {"lr_lambdas", "min_lrs", "base_momentums", "max_momentums"}
_RATES_IN_GROUP = {"initial_lr", "max_lr", "min_lr", "swa_lr"}
_OTHERS_IN_GROUP = {"base_momentum", "max_momentum"}


def schedulers_to_move(
    old: Sequence[torch.optim.Optimizer], given: Any, drops: Drops
) -> list[tuple[Any, list[dict[str, Any]]]]:
    """Each `given` scheduler, with the param groups that it drives.

    Any other scheduler of the `old` optimizers would be left behind, and is added to `drops`.
    """

    def within(scheduler: Any) -> list[Any]:
        """A scheduler and those inside it, as in SequentialLR or accelerate's wrapper."""
        values = [x for value in vars(scheduler).values() for x in _as_list(value)]
        parts = [x for part in values if isinstance(part, LRScheduler) for x in within(part)]
        return parts if driven(scheduler) is None else [scheduler, *parts]

    def driven(scheduler: Any) -> Any:
        return next((x for x in old if vars(scheduler).get("optimizer") is x), None)

    moving: list[Any] = []
    for each in [] if given is None else _as_list(given):
        if not (found := within(each) if hasattr(each, "__dict__") else []):
            raise ConfigError(
                f"scheduler: expected one that drives the optimizer, got {brief(each)}."
            )
        moving += found

    def left_behind() -> list[str]:
        """The schedulers that were not given. An optimizer knows none, so this searches all objects."""
        alive = (x for x in gc.get_objects() if issubclass(type(x), LRScheduler))
        acting = (x for x in alive if not (isinstance(x, Reporter) and x.only_reports))
        return [type(x).__name__ for x in acting if driven(x) is not None and x not in moving]

    if left_behind():
        gc.collect()
        for name in left_behind():
            drops.add(
                "scheduler", f"the {name}, which drives the old optimizer unless it is scheduler="
            )
    return [(x, list(driven(x).param_groups)) for x in moving]


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def configured_rates(optimizer: torch.optim.Optimizer) -> dict[Any, float]:
    """The config's learning rate for each tensor, where that is a number."""
    adapter, run = adapter_of(optimizer)
    settings = {x: run.layout[name].settings for x, name in adapter.tensors.names.items()}
    rates = {x: getattr(y.updater, "learning_rate", None) for x, y in settings.items()}
    return {
        x: y * settings[x].learning_rate_scale for x, y in rates.items() if isinstance(y, float)
    }


def move_schedulers(
    moving: list[tuple[Any, list[dict[str, Any]]]],
    new: torch.optim.Optimizer,
    same: dict[Any, Any],
    old_rates: dict[Any, float] | None = None,
) -> None:
    """Point the schedulers at `new`. Each of its groups continues from its members' old group.

    `same` maps old tensors to new ones. Given the `old_rates` of a rebuild, a group whose config has
    another rate is scaled to that.
    """
    new_rates = configured_rates(new) if moving and old_rates else {}
    for scheduler, groups in moving:
        scheduler.optimizer = new
        if isinstance(scheduler, Reporter):
            continue
        olds = {same.get(x, x): (i, x) for i, values in enumerate(groups) for x in values["params"]}
        first, sources = next(iter(olds.values())), []
        for values in new.param_groups:
            number, tensor = next((olds[x] for x in values["params"] if x in olds), first)
            then = (old_rates or {}).get(tensor)
            now = next((new_rates.get(x) for x in values["params"]), None)
            sources.append((number, factor := now / then if then and now is not None else 1))
            kept = _RATES_IN_GROUP | _OTHERS_IN_GROUP | (set() if now is None else {"lr"})
            for key in kept & groups[number].keys():
                values[key] = groups[number][key] * (1 if key in _OTHERS_IN_GROUP else factor)
        for key, each in vars(scheduler).items():
            if key in _RATES | _OTHERS and isinstance(each, list) and len(each) == len(groups):
                vars(scheduler)[key] = [
                    each[i] * x if key in _RATES else each[i] for i, x in sources
                ]
