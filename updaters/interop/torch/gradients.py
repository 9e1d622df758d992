"""Reads gradients where autograd left them, if they are plain. All others are resolved or refused."""

from collections.abc import Callable, Collection, Iterator
from itertools import compress
from operator import attrgetter
from types import NoneType
from typing import Any

from torch import Tensor

from updaters.arrays import Array
from updaters.errors import GradientError, LayoutError
from updaters.interop.torch.loan import Loan
from updaters.interop.torch.tensors import as_rows, as_tensor, guard, has_memory, obstacle
from updaters.state.catalog import Catalog
from updaters.step.gradients import Gradients

_GRAD = attrgetter("grad")
_LARGEST_OFFSET = 2**40


class Reader:
    """For the tensors that are `stepped`."""

    def __init__(self, loan: Loan, catalog: Catalog, stepped: Collection[Tensor]) -> None:
        self._loan, self._count = loan, len(catalog)
        self.tensors = [
            x
            for name in catalog
            if not catalog[name].idle
            for x in loan.tensors[name]
            if x in stepped
        ]
        self._numbers = [catalog[loan.names[x]].number for x in self.tensors]
        self._ordinary = len(set(self._numbers)) == len(self._numbers) and all(
            loan.lent[loan.names[x]].is_ordinary for x in self.tensors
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
        if not self._lie_like(grads, tensors, numbers):
            if any(map(_lists_rows, grads)) and self._loan.mesh() is None:
                return dict(self._by_name(tensors)), tensors
            numbers, grads = self._resolved(tensors, numbers)
        if len(grads) < self._count:
            arrays: list[Any] = [None] * self._count
            for number, gradient in zip(numbers, grads, strict=True):
                arrays[number] = gradient
            grads = arrays
        return Gradients(grads), tensors

    def _lie_like(self, grads: list[Tensor], tensors: list[Tensor], numbers: list[int]) -> bool:
        """Whether all are plain, and lie in memory as their parameters do."""
        if not (numbers == self._guarded and self._are_plain(*grads)):
            if not self._ordinary or not all(map(_is_plain, grads, tensors)):
                return False
            self._guarded, self._are_plain = numbers, guard(grads)
        # One whose storage was freed has only its offset as an address.
        return min(map(Tensor.data_ptr, grads), default=0) > _LARGEST_OFFSET or all(
            map(has_memory, grads)
        )

    def _resolved(
        self, tensors: list[Tensor], numbers: list[int]
    ) -> tuple[list[int], list[Tensor]]:
        found: dict[int, Array] = {}
        for tensor, number in zip(tensors, numbers, strict=True):
            array = self._dense(tensor)
            found[number] = found[number] + array if number in found else array
        numbers = sorted(found)
        return numbers, [as_tensor(found[number]) for number in numbers]

    def _dense(self, tensor: Any) -> Array:
        lent = self._loan.lent[self._loan.names[tensor]]
        where = f"the gradient of {lent.name!r}"
        if tensor.grad.dtype != tensor.dtype:
            raise GradientError(
                f"{where}: expected {tensor.dtype}, as the parameter has, got {tensor.grad.dtype}."
            )
        if tensor.grad.device != tensor.device:
            raise GradientError(
                f"{where}: expected it on {tensor.device}, as the parameter is, got {tensor.grad.device}."
            )
        try:
            flat = lent.flattened(tensor.grad, where)
        except LayoutError as error:
            raise GradientError(str(error)) from None
        return lent.geometry.view(flat) if flat.size == lent.geometry.size else flat

    def _by_name(self, tensors: list[Any]) -> Iterator[tuple[str, Any]]:
        for tensor in tensors:
            name = self._loan.own_names[tensor]
            sparse = _lists_rows(tensor.grad)
            yield (
                name,
                as_rows(tensor.grad, f"the gradient of {name!r}")
                if sparse
                else self._dense(tensor),
            )


def _lists_rows(gradient: Tensor) -> bool:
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
