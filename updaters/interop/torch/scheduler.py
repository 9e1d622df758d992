"""A torch scheduler that sets nothing, and reports the rates that the config gives."""

from typing import Any

import torch

from updaters.interop.torch.companion import binding_of


class Reporter(torch.optim.lr_scheduler.LRScheduler):
    """As with torch's own, `get_last_lr` changes at `step`, to the next update's rates."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        # The base's constructor would write an initial_lr, which marks a group as driven from outside.
        self.optimizer = optimizer
        self.last_epoch = self._step_count = 0
        self.base_lrs = self._last_lr = self.get_lr()

    def get_lr(self) -> list[Any]:
        (binding := binding_of(self.optimizer)).sync()
        rates = {id(x.values): x.rate() for x in binding.groups.live}
        return [rates.get(id(x), x["lr"]) for x in binding.owner.param_groups]

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        self._step_count += 1
        self._last_lr = self.get_lr()
