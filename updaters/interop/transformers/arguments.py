"""Reconciles a config with `TrainingArguments`: each fills the other's gaps, and they must not differ."""

import math
from bisect import bisect_left
from typing import Any

import torch
from transformers import get_scheduler

from updaters.config.clipping import GlobalNorm
from updaters.config.schedule import Schedule, by_epoch, evaluate, peak_of
from updaters.config.training import TrainingConfig
from updaters.config.updater import UpdaterConfig
from updaters.errors import ConfigError
from updaters.interop.torch import trainers, twins
from updaters.interop.torch.trainers import contradiction

_FIELDS = {
    "learning_rate": "learning_rate",
    "weight_decay": "weight_decay",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "adam_epsilon": "epsilon",
}
_SAMPLES = 50  # places at which two schedules are compared


def is_changed(args: Any, name: str) -> bool:
    """Whether an argument differs from its own class's default. TRL's subclasses have other defaults."""
    value = getattr(args, name)
    return bool(value != getattr(type(args), name, None) and value != {})


def merged(config: TrainingConfig, args: Any) -> tuple[TrainingConfig, bool]:
    """The config with its gaps filled from the arguments, and whether the weight decay came from them."""
    rule, changes = config.updater, dict[str, Any]()
    is_adam = twins.twin_of(rule) in (torch.optim.Adam, torch.optim.AdamW)
    optim = getattr(args.optim, "value", args.optim)
    if is_changed(args, "optim") and not (rule.type == "AdamW" and optim.startswith("adamw_torch")):
        raise contradiction("optim", optim, f"the rule {rule.type}")
    for argument, field in _FIELDS.items():
        value, stated = getattr(args, argument), _stated(config, field)
        if not is_changed(args, argument):
            # Trainer's defaults are meant for Adam, and would be far off for Prodigy or SGD.
            changes |= {field: value} if is_adam and not stated and field in vars(rule) else {}
        elif field in vars(rule) and field not in rule.model_fields_set:
            changes[field] = value
        elif not any(math.isclose(value, peak_of(x)) for x in stated):
            said = " and ".join(dict.fromkeys(_text(field, x) for x in stated))
            raise contradiction(argument, value, said or f"no {field} in its {rule.type}")
    if is_changed(args, "max_grad_norm"):
        trainers.check_same_clip(config, "max_grad_norm", args.max_grad_norm)
    if config.plateau is not None and args.eval_strategy == "no":
        raise ConfigError(
            "the config's plateau needs evaluations. Give the trainer an eval_strategy."
        )
    clip = config.clip or (GlobalNorm(max_norm=args.max_grad_norm) if args.max_grad_norm else None)
    whole = config.replace(updater=rule.replace(**changes), clip=clip, accumulate=1)
    return whole, "weight_decay" in changes


def _stated(config: TrainingConfig, field: str) -> list[Any]:
    """The values that the config sets explicitly for a field, without its rules' defaults."""
    found = []
    for rule in (config.updater, *(group.updater for group in config.groups)):
        if isinstance(rule, UpdaterConfig):
            found += [getattr(rule, field)] if field in rule.model_fields_set else []
        elif rule is not None and rule.get(field):
            found.append(rule[field])
    return [x for x in found if x is not None]


def _text(field: str, value: Any) -> str:
    if isinstance(value, Schedule):
        return f'a "{field}" that peaks at {peak_of(value)!r}'
    return f'"{field}": {value!r}'


def check_same_schedule(schedule: Schedule, args: Any, steps: int) -> None:
    """Raise if the arguments were given a warmup or a curve that this one does not have."""
    said = f"the schedule {schedule.to_json()}"
    given = [x for x in ("lr_scheduler_type", "lr_scheduler_kwargs") if is_changed(args, x)]
    if not (given or args.warmup_steps):
        return

    def rate(step: int) -> float:
        return evaluate(schedule, step, 0)

    warmup = bisect_left(range(steps), True, key=lambda step: rate(step + 1) <= rate(step))
    if args.warmup_steps and min(args.get_warmup_steps(steps), steps) != warmup:
        raise contradiction("warmup_steps", args.warmup_steps, said)
    if given:
        probe = torch.optim.SGD([torch.zeros(())], rate(warmup))
        theirs = get_scheduler(
            args.lr_scheduler_type, probe, warmup, steps, args.lr_scheduler_kwargs
        )
        factors = getattr(theirs, "lr_lambdas", None)
        places = range(0, steps, max(steps // _SAMPLES, 1))
        is_same = factors and all(
            math.isclose(factors[0](x) * rate(warmup), rate(x), rel_tol=1e-6) for x in places
        )
        if by_epoch(schedule) or not is_same:
            value = getattr(args, given[0])
            raise contradiction(given[0], getattr(value, "value", value), said)
