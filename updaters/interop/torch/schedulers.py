"""Our scheduler, which tells the run of epochs and metrics."""

from typing import Any, Literal, TypeAlias

import torch
from torch.optim.lr_scheduler import LRScheduler

from updaters.config.schedule import Schedule, by_epoch
from updaters.errors import ConfigError, brief
from updaters.interop.torch.adapter import adapter_of
from updaters.training.optimizer import Optimizer, over
from updaters.training.run import Run

Interval: TypeAlias = Literal["epoch", "step", "manual"] | None
_WAYS = (
    'Pass interval="epoch" if you step the scheduler after each epoch, "step" if after each update, '
    'or "manual" if your loop calls optimizer.inner.end_epoch and observe itself.'
)


class Reporter(LRScheduler):
    """A scheduler that sets no rate. As in torch, `step` moves `get_last_lr` on to the next update's."""

    def __init__(self, optimizer: torch.optim.Optimizer, interval: Interval) -> None:
        # The base's constructor would write an initial_lr, which marks a group as driven from outside.
        self.optimizer, self._interval = optimizer, interval
        run = adapter_of(optimizer)[1]
        if interval not in (None, "epoch", "step", "manual"):
            raise ConfigError(f"scheduler: there is no interval {brief(interval)}. {_WAYS}")
        self._check_it_is_heard(run)
        self._epochs_ended = run.epochs_ended
        self.last_epoch = self._step_count = 0
        self.base_lrs = self._last_lr = self.get_lr()

    def _check_it_is_heard(self, run: Run) -> None:
        """Raise if the config needs epochs or a metric that this scheduler would never pass on.

        Each step checks again, since a restore may bring another config.
        """
        if self._interval in (None, "step") and (schedules := _by_epoch(run)):
            raise ConfigError(f"the config's {schedules[0].type} waits for epochs to end. {_WAYS}")
        if run.layout.config.plateau is not None and self._interval is None:
            raise ConfigError(f"the config's plateau waits for scheduler.step(metric). {_WAYS}")

    def get_lr(self) -> list[Any]:
        adapter, run = adapter_of(self.optimizer)
        run.pull("rates so far")
        rates = {id(x.values): x.rate(run.progress) for x in adapter.groups.live}
        return [rates.get(id(x), x["lr"]) for x in adapter.groups.dicts]

    def step(self, metrics: Any = None) -> None:
        """Observe the plateau's metric, and with `interval="epoch"` end an epoch."""
        adapter, run = adapter_of(self.optimizer)
        inner = over(run, Optimizer)
        run.pull("rates so far")
        self._check_it_is_heard(run)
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
            run.end_epoch(by_the_loop=False)
        if metrics is not None or self._interval == "epoch":
            adapter.groups.show_rates(run.progress)
        self.last_epoch += 1
        self._step_count += 1
        self._last_lr = self.get_lr()

    @property
    def only_reports(self) -> bool:
        return self._interval is None

    def state_dict(self) -> dict[str, Any]:
        """A state dict that a `LambdaLR` can load too. Its base rates are each group's peak."""
        live, (adapter, run) = ("_interval", "_epochs_ended"), adapter_of(self.optimizer)
        peaks = {id(x.values): x.peak(run.progress) for x in adapter.groups.live}
        base = [peaks.get(id(x), max(peaks.values(), default=0.0)) for x in adapter.groups.dicts]
        own = {key: x for key, x in super().state_dict().items() if key not in live}
        return own | {"base_lrs": base, "lr_lambdas": [None] * len(base)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({key: x for key, x in state_dict.items() if key != "lr_lambdas"})


def _by_epoch(run: Run) -> list[Schedule]:
    return by_epoch((run.layout.config, *run.progress.hyperparameters.rates.entries.values()))


def check_epochs_end(run: Run, closure: Any) -> None:
    """Raise if Lightning is past its first epoch, and a schedule by epoch was not told.

    Lightning's closure holds its module, which knows the epoch.
    """
    module = next(iter(getattr(closure, "args", ())), None)
    if (
        not run.progress.epoch
        and getattr(module, "current_epoch", None)
        and (schedules := _by_epoch(run))
    ):
        raise ConfigError(
            f"an epoch has passed, but the config's {schedules[0].type} was not told. Return "
            '[optimizer], [optimizer.scheduler(interval="epoch")] from configure_optimizers.'
        )
