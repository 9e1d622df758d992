"""Tensors and numpy arrays over the same memory."""

from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from updaters.arrays import FLOATS, Array
from updaters.backends.torch import TORCH_CPU, is_fake
from updaters.errors import LayoutError
from updaters.step.sparse import SparseRows

try:  # it is private, and only buys speed
    from torch._C._dynamo.guards import TensorGuards
except ImportError:
    TensorGuards = None  # type: ignore[assignment, misc]

LARGEST_OFFSET = 2**40  # a tensor whose storage was freed has only its offset as an address
as_tensor = TORCH_CPU.from_host
_ARRAY_DTYPES = {
    getattr(torch, name)
    for name in (*FLOATS, "bool", "complex64", "complex128", "int8", "int16", "int32", "int64")
}


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")  # its module takes a second to import


def local_of(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or else the tensor itself."""
    local: Tensor = tensor
    if is_dtensor(tensor):
        with torch.no_grad():
            local = tensor.to_local()
    return local


def unshare(tensor: Tensor) -> None:
    """Give a tensor its own copy of its memory."""
    local = local_of(tensor)
    local.data = local.clone()


def any_overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two of these tensors may share memory. Each must be dense, without gaps."""
    starts, sizes = np.array(
        [[*map(Tensor.data_ptr, tensors)], [*map(attrgetter("nbytes"), tensors)]]
    )
    order = np.argsort(starts := starts[sizes > 0])
    return bool(((starts + sizes[sizes > 0])[order[:-1]] > starts[order[1:]]).any())


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two sequences hold the very same objects. `==` would compare tensors' values."""
    return len(first) == len(second) and all(map(is_, first, second))


def obstacle(tensor: Tensor) -> str | None:
    """Why a tensor's values cannot be read as an array, or None if they can."""
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialized yet"
    if tensor.is_meta:
        return "is on meta, where it has no values. Move it to a real device"
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_fake(tensor):
        return f"is a {type(tensor).__name__}, which keeps its values in a form of its own"
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return "is sparse, quantized or nested. Make it a dense tensor"
    if getattr(tensor, "_is_flat_param", False) or hasattr(tensor, "_fsdp_flattened"):
        return "belongs to FullyShardedDataParallel, which hides its shape. Use fully_shard (FSDP2)"
    return None


def guard(examples: Sequence[Tensor]) -> Callable[..., bool]:
    """A function that says whether tensors are like the `examples` in all but values and address.

    It compares class, device, layout, dtype, shape, strides and lazy flags. It is torch.compile's own
    check, which takes a fifth of the time that asking each tensor does. It also fails under another grad
    mode or autocast, so a failure only calls for a closer look.
    """
    try:
        return TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (TypeError, AttributeError):  # it is gone, or has changed
        return lambda *tensors: False


def has_memory(tensor: Tensor) -> bool:
    """Whether a tensor's values are in memory. Autograd's zeros may have none, or it may have been freed."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return (
        is_fake(tensor)
        or not tensor.numel()
        or (
            tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()
            and tensor.untyped_storage().nbytes() >= needed
        )
    )


def is_plain_array(tensor: Tensor) -> bool:
    """Whether numpy can use a tensor just as it is, in C order. It is quick, and may say no in error."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64)
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.data_ptr() > LARGEST_OFFSET
    )


def resolved(tensor: Tensor, where: str) -> Tensor:
    """A plain tensor with the same values, without a subclass or a lazy negation or conjugation."""
    if why := obstacle(tensor):
        raise LayoutError(f"{where} {why}.")
    tensor = tensor.detach() if is_fake(tensor) else tensor.detach().as_subclass(Tensor)
    if not has_memory(tensor):
        if not getattr(tensor, "_is_zerotensor", bool)():
            raise LayoutError(f"{where} has no memory: its storage was freed.")
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def memory_of(tensor: Tensor, where: str) -> Array:
    """An array over a tensor's memory, on its device. A dtype that numpy lacks comes as integers."""
    plain = resolved(tensor, where)
    if plain.dtype not in _ARRAY_DTYPES:
        plain = plain.view(getattr(torch, f"uint{8 * plain.element_size()}"))
    return TORCH_CPU.to_host(plain)


def as_array(tensor: Tensor, where: str) -> Array:
    """A tensor's values as a numpy array on the host."""
    return np.asarray(memory_of(tensor, where))


def as_rows(gradient: Tensor, where: str) -> SparseRows:
    try:  # only these private accessors give the rows without sorting them first
        rows, values = gradient._indices()[0], gradient._values()  # noqa: SLF001
    except AttributeError:
        gradient = gradient.coalesce()
        rows, values = gradient.indices()[0], gradient.values()
    return SparseRows(as_array(rows, where), as_array(values, where))
