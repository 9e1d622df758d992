"""Keeps a state dict as it was taken, without copying a large one that is only being written out."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from updaters.interop.torch.tensors import local_of

COPIED_BELOW = 64 * 2**20  # bytes


class Held(list[weakref.ref[Tensor]]):
    """Tensors over the run's own memory. Those that still exist when it is to change get a copy."""

    def watch(self, tensors: Iterable[Tensor]) -> None:
        self.extend(weakref.ref(local_of(x)) for x in tensors)

    def forget(self, tensors: Iterable[Any]) -> list[Tensor]:
        """Returns those of these that were watched."""
        given = {id(local_of(x)) for x in tensors}
        found = [x for reference in self if (x := reference()) is not None and id(x) in given]
        self[:] = [reference for reference in self if id(reference()) not in given]
        return found

    def let_go(self) -> None:
        for reference in self:
            if (tensor := reference()) is not None:
                unshare(tensor)
        self.clear()


def unshare(tensor: Tensor) -> None:
    local = local_of(tensor)
    local.data = local.clone()
