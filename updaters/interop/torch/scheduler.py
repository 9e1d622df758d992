"""Our scheduler, which tells the run of epochs and metrics."""

from typing import Any, Literal, TypeAlias

import torch
from torch.optim.lr_scheduler import LRScheduler

from updaters.config.schedule import Schedule, by_epoch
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
