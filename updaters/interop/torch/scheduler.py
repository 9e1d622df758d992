"""A torch scheduler that sets nothing, and reports the rates that the config gives."""

from typing import Any

import torch

from updaters.interop.torch.binding import Binding


class Reporter(torch.optim.lr_scheduler.LRScheduler):
    """As with torch's own, `get_last_lr` changes at `step`, to the next update's rates."""

    def __init__(self, optimizer: torch.optim.Optimizer, binding: Binding) -> None:
        # The base's constructor would write an initial_lr, which marks a group as driven from outside.
        self.optimizer, self._binding = optimizer, binding
        self.last_epoch = self._step_count = 0
        self.base_lrs = self._last_lr = self.get_lr()

    def get_lr(self) -> list[Any]:
        self._binding.sync()
        rates = {id(x.values): x.rate() for x in self._binding.groups.live}
        return [rates.get(id(x), x["lr"]) for x in self._binding.owner.param_groups]

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        self._step_count += 1
        self._last_lr = self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("optimizer", "_binding")}
