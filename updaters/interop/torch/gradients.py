"""Reads gradients where autograd left them. One that is not a plain tensor is converted or refused."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from updaters.arrays import Array
from updaters.errors import GradientError, LayoutError
from updaters.interop.torch.arrays import (
    LARGEST_OFFSET,
    as_rows,
    as_tensor,
    guard,
    has_memory,
    obstacle,
)
from updaters.interop.torch.tensors import Tensors
from updaters.state.layout import Layout
from updaters.step.gradients import Gradients

_GRAD = attrgetter("grad")
INSTEAD = "Put GlobalNorm into the config, and pass grad_scale= or batch_size= to step."


class Reader:
    """Reads the `.grad` of the tensors that are `stepped`.

    The result has one entry for each of the `names`, which are consecutive in the layout.
    """

    def __init__(
        self, views: Tensors, layout: Layout, stepped: Collection[Tensor], names: Sequence[str]
    ) -> None:
        self._views, self._count, first = views, len(names), layout[names[0]].number
        self.tensors = [
            x
            for name in names
            if not layout[name].idle
            for x in views.sharing[name]
            if x in stepped
        ]
        self._numbers = [layout[views.names[x]].number - first for x in self.tensors]
        self._ordinary = len(set(self._numbers)) == len(self._numbers) and all(
            views.by_name[views.names[x]].is_ordinary for x in self.tensors
        )
        self._guarded: list[int] = []
        self._are_plain: Callable[..., bool] = lambda *grads: False

    def read(self) -> tuple[Gradients | dict[str, Any], list[Tensor]]:
        """The gradients, and the tensors that have one."""
        grads, tensors, numbers = [*map(_GRAD, self.tensors)], self.tensors, self._numbers
        if NoneType in map(type, grads):
            has = [g is not None for g in grads]
            grads, tensors = [*compress(grads, has)], [*compress(tensors, has)]
            numbers = [*compress(numbers, has)]
        is_plain = numbers == self._guarded and self._are_plain(*grads)
        if not (
            is_plain and min(map(Tensor.data_ptr, grads), default=0) > LARGEST_OFFSET
        ) and not self._lie_like(grads, tensors, numbers):
            if any(map(_lists_rows, grads)) and self._views.mesh() is None:
                return dict(self._by_name(tensors)), tensors
            numbers, grads = self._resolved(tensors, numbers)
        if len(grads) < self._count:
            arrays: list[Any] = [None] * self._count
            for number, gradient in zip(numbers, grads, strict=True):
                arrays[number] = gradient
            grads = arrays
        return Gradients(grads), tensors

    def _lie_like(self, grads: list[Tensor], tensors: list[Tensor], numbers: list[int]) -> bool:
        """Whether all gradients are plain tensors with their parameters' strides. If so, guard them."""
        if lie_alike := self._ordinary and all(map(_is_plain, grads, tensors)):
            self._guarded, self._are_plain = numbers, guard(grads)
        return lie_alike

    def _resolved(
        self, tensors: list[Tensor], numbers: list[int]
    ) -> tuple[list[int], list[Tensor]]:
        """The gradients as dense tensors, summed where two tensors are one parameter."""
        found: dict[int, Array] = {}
        for tensor, number in zip(tensors, numbers, strict=True):
            array = self._dense(tensor)
            found[number] = found[number] + array if number in found else array
        numbers = sorted(found)
        return numbers, [as_tensor(found[number]) for number in numbers]

    def _dense(self, tensor: Any) -> Array:
        view = self._views.by_name[self._views.names[tensor]]
        where = f"the gradient of {view.name!r}"
        if tensor.grad.dtype != tensor.dtype:
            raise GradientError(
                f"{where}: expected {tensor.dtype}, as the parameter has, got {tensor.grad.dtype}."
            )
        if tensor.grad.device != tensor.device:
            raise GradientError(
                f"{where}: expected it on {tensor.device}, as the parameter is, got {tensor.grad.device}."
            )
        try:
            flat = view.flattened(tensor.grad, where)
        except LayoutError as error:
            raise GradientError(str(error)) from None
        return view.geometry.view(flat) if flat.size == view.geometry.size else flat

    def _by_name(self, tensors: list[Any]) -> Iterator[tuple[str, Any]]:
        for tensor in tensors:
            name = self._views.own_names[tensor]
            if _lists_rows(tensor.grad):
                yield name, as_rows(tensor.grad, f"the gradient of {name!r}")
            else:
                yield name, self._dense(tensor)


def _lists_rows(gradient: Tensor) -> bool:
    """Whether a gradient is sparse by rows, as an embedding's is."""
    return gradient.is_sparse and gradient.sparse_dim() == 1 and not gradient.is_complex()


def _is_plain(gradient: Tensor, parameter: Tensor) -> bool:
    if type(gradient) is not Tensor or obstacle(gradient) or gradient.is_neg():
        return False
    strides = zip(gradient.shape, gradient.stride(), parameter.stride(), strict=False)
    return (
        (gradient.dtype, gradient.shape) == (parameter.dtype, parameter.shape)
        and gradient.device == parameter.device
        and all(length == 1 or own == expected for length, own, expected in strides)
        and has_memory(gradient)
    )


class GradientEdits:
    """Notices a gradient that was changed after backward.

    With `sharded=True` a gradient is not averaged until the step, so clipping it earlier would be wrong.
    """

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
    """A gradient's norm. It reveals an edit through `.data`, which autograd does not count."""
    size: Tensor = torch.linalg.vector_norm(gradient.detach().to_dense())
    return size


def _note(left: dict[Tensor, Any], tensor: Tensor) -> None:
    if tensor.grad is not None:
        left[tensor] = weakref.ref(tensor.grad), _version(tensor.grad), _size(tensor.grad)


def _remove(hooks: dict[Tensor, Any]) -> None:
    for handle in hooks.values():
        handle.remove()
