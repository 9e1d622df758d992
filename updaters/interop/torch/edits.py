"""With `sharded=True`, a gradient is one rank's until the step. Clipping it earlier would be wrong."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from updaters.errors import GradientError

INSTEAD = "Put GlobalNorm into the config, and pass grad_scale= or batch_size= to step."


class GradientEdits:
    """Notes each gradient as backward leaves it."""

    def __init__(self) -> None:
        self._left: dict[Tensor, tuple[weakref.ref[Tensor], object, Tensor]] = {}
        self._hooks: dict[Tensor, Any] = {}
        weakref.finalize(self, _remove, self._hooks)

    def watch(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and tensor not in self._hooks:
                note = partial(_note, self._left)
                self._hooks[tensor] = tensor.register_post_accumulate_grad_hook(note)

    def forget(self) -> None:
        self._left.clear()

    def check(self, names: Mapping[Tensor, str]) -> None:
        for tensor, (gradient, version, size) in self._left.items():
            if (now := tensor.grad) is not None and (
                now is not gradient()
                or _version(now) != version
                or not _size(now).allclose(size, 0, 0, equal_nan=True)
            ):
                raise GradientError(
                    f"the gradient of {names[tensor]!r} was changed after backward, as clip_grad_norm_ "
                    f"does. With sharded=True it is still this rank's alone. {INSTEAD}"
                )
        self.forget()


def _version(tensor: Tensor) -> object:
    return getattr(tensor, "_version", None)  # autograd's count of changes in place


def _size(gradient: Tensor) -> Tensor:
    """It shows an edit through `.data`, which autograd does not count."""
    size: Tensor = torch.linalg.vector_norm(gradient.detach().to_dense())
    return size


def _note(left: dict[Tensor, Any], tensor: Tensor) -> None:
    if tensor.grad is not None:
        left[tensor] = weakref.ref(tensor.grad), _version(tensor.grad), _size(tensor.grad)


def _remove(hooks: dict[Tensor, Any]) -> None:
    for handle in hooks.values():
        handle.remove()
