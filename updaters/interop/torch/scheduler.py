"""Our scheduler, which tells the run of epochs and metrics; and moving any scheduler to a new optimizer."""

import gc
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch.optim.lr_scheduler import LRScheduler

from updaters.config.schedule import Schedule, by_epoch
from updaters.drops import Drops
from updaters.errors import ConfigError, brief
from updaters.interop.torch.companion import binding_of
from updaters.training.run import Run

Interval: TypeAlias = Literal["epoch", "step", "manual"] | None
_WAYS = (
    'Pass interval="epoch" if you step the scheduler after each epoch, "step" if after each update, '
    'or "manual" if your loop calls optimizer.inner.end_epoch and observe itself.'
)


class Reporter(LRScheduler):
    """It sets no rate. As with torch's own, `get_last_lr` changes at `step`, to the next update's."""

    def __init__(self, optimizer: torch.optim.Optimizer, interval: Interval) -> None:
        # The base's constructor would write an initial_lr, which marks a group as driven from outside.
        self.optimizer, self._interval = optimizer, interval
        run = binding_of(optimizer).run
        if interval not in (None, "epoch", "step", "manual"):
            raise ConfigError(f"scheduler: there is no interval {brief(interval)}. {_WAYS}")
        self._check_it_is_heard(run)
        self._epochs_ended = run.epochs_ended
        self.last_epoch = self._step_count = 0
        self.base_lrs = self._last_lr = self.get_lr()

    def _check_it_is_heard(self, run: Run) -> None:
        """At each step too, since a restore or a rebuild may bring another config."""
        if self._interval in (None, "step") and (schedules := _by_epoch(run)):
            raise ConfigError(f"the config's {schedules[0].type} waits for epochs to end. {_WAYS}")
        if run.catalog.config.plateau is not None and self._interval is None:
            raise ConfigError(f"the config's plateau waits for scheduler.step(metric). {_WAYS}")

    def get_lr(self) -> list[Any]:
        (binding := binding_of(self.optimizer)).sync()
        rates = {id(x.values): x.rate() for x in binding.groups.live}
        return [rates.get(id(x), x["lr"]) for x in binding.owner.param_groups]

    def step(self, metrics: Any = None) -> None:
        """Observe the plateau's metric, and with `interval="epoch"` end an epoch."""
        binding = binding_of(self.optimizer)
        inner: Any = vars(binding.owner)["inner"]
        binding.sync()
        self._check_it_is_heard(run := binding.run)
        if self._interval == "epoch" and run.epochs_ended > self._epochs_ended:
            raise ConfigError(f"the loop calls end_epoch too, so epochs would count twice. {_WAYS}")
        if metrics is not None:
            inner.observe(metrics)
        elif (plateau := inner.config.plateau) and self._interval != "manual":
            raise ConfigError(
                f"the config's plateau needs {plateau.monitor!r}: call scheduler.step(metric). In "
                'Lightning, give the scheduler a "monitor" and "reduce_on_plateau": True. To observe '
                'only now and then, pass interval="manual".'
            )
        if self._interval == "epoch":
            run.epoch += 1
        if metrics is not None or self._interval == "epoch":
            binding.groups.show_rates()
        self.last_epoch += 1
        self._step_count += 1
        self._last_lr = self.get_lr()

    @property
    def only_reports(self) -> bool:
        return self._interval is None

    def state_dict(self) -> dict[str, Any]:
        live = ("_interval", "_epochs_ended")
        return {key: x for key, x in super().state_dict().items() if key not in live}


def _by_epoch(run: Run) -> list[Schedule]:
    return by_epoch((run.catalog.config, *run.tuning.rates.entries.values()))


def check_epochs_end(run: Run, closure: Any) -> None:
    """Lightning's closure holds its module, which knows whether an epoch has passed unheard."""
    module = next(iter(getattr(closure, "args", ())), None)
    if not run.epoch and getattr(module, "current_epoch", None) and (schedules := _by_epoch(run)):
        raise ConfigError(
            f"an epoch has passed, but the config's {schedules[0].type} was not told. Return "
            '[optimizer], [optimizer.scheduler(interval="epoch")] from configure_optimizers.'
        )


def schedulers_to_move(
    old: Sequence[torch.optim.Optimizer], given: Any, drops: Drops
) -> list[tuple[Any, list[dict[str, Any]]]]:
    """Each with the groups that it drives. One that is not `given` would stay with the old optimizer."""

    def within(scheduler: Any) -> list[Any]:
        """SequentialLR's and ChainedScheduler's parts, and what accelerate's wrapper holds."""
        values = [
            x for y in vars(scheduler).values() for x in (y if isinstance(y, list | tuple) else [y])
        ]
        parts = [x for part in values if isinstance(part, LRScheduler) for x in within(part)]
        return [scheduler] * (driven(scheduler) is not None) + parts

    def driven(scheduler: Any) -> Any:
        return next((x for x in old if vars(scheduler).get("optimizer") is x), None)

    moving: list[Any] = []
    for each in [] if given is None else given if isinstance(given, list | tuple) else [given]:
        if not (found := within(each) if hasattr(each, "__dict__") else []):
            raise ConfigError(
                f"scheduler: expected one that drives the optimizer, got {brief(each)}."
            )
        moving += found

    def left_behind() -> list[str]:
        """An optimizer does not know its schedulers, so this looks through Python's objects."""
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


def configured_rates(optimizer: torch.optim.Optimizer) -> dict[Any, float]:
    """By tensor, for those whose config gives them a plain rate."""
    binding = binding_of(optimizer)
    settings = {x: binding.run.catalog[name].settings for x, name in binding.loan.names.items()}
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
    """`same` maps an old tensor to the new one. Each new group goes on from that of its members.

    Given the `old_rates` of a rebuild, a group whose config has another rate is scaled to that.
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
            kept = {*_RATES_IN_GROUP, *_OTHERS_IN_GROUP, *["lr"] * (now is not None)}
            for key in kept & groups[number].keys():
                values[key] = groups[number][key] * (1 if key in _OTHERS_IN_GROUP else factor)
        for key, each in vars(scheduler).items():
            if key in _RATES | _OTHERS and isinstance(each, list) and len(each) == len(groups):
                vars(scheduler)[key] = [
                    each[i] * x if key in _RATES else each[i] for i, x in sources
                ]


# What torch's schedulers keep for each param group: in themselves, and in the group.
_RATES = {"base_lrs", "_last_lr", "max_lrs"}
_OTHERS = {"lr_lambdas", "min_lrs", "base_momentums", "max_momentums"}
_RATES_IN_GROUP = {"initial_lr", "max_lr", "min_lr", "swa_lr"}
_OTHERS_IN_GROUP = {"base_momentum", "max_momentum"}
