"""The matrix operations that Muon and SOAP need, in the quickest form that each array library has."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from updaters.arrays import Shape, float_dtype
from updaters.config.updater import Value
from updaters.errors import warn

T = TypeVar("T")
Work = tuple[Callable[..., Sequence[Value]], Sequence[Value]]
"""A function and its arguments, which are batches of whole arrays. It returns a new batch for each."""

_BANDS, _BANDS_FROM = 4, 512  # rows. Below that, one whole product is quicker than its bands.


class Shard(NamedTuple):
    """The part of a parameter that this rank holds."""

    shape: Shape
    """The shape of the whole parameter."""
    axis: int
    own: range
    edges: Sequence[int]
    """Where each rank's part begins along the axis."""


class Kit:
    """A matrix rule's operations. Subclasses adapt them to JAX's tracing and to several ranks."""

    shard: Shard | None = None
    """This rank's part, if the arrays that are shaped like the weights are not whole."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def by_owners(self, work: Sequence[Work]) -> list[Sequence[Value]]:
        """Run each function, perhaps on one rank for all. Call this only once in a step."""
        return [function(*arrays) for function, arrays in work]

    def either(self, condition: Value, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return then() if condition else otherwise()

    def warn_unless(self, fine: Value, message: str) -> None:
        if not fine:
            warn(message)

    def is_on_gpu(self, x: Value) -> bool:
        return bool(getattr(x, "is_cuda", False))

    def narrowed(self, x: Value) -> Value:
        """`x` in bfloat16. numpy cannot multiply such matrices, so there it is only rounded."""
        if isinstance(x, np.ndarray):
            return x.astype(float_dtype("bfloat16")).astype(np.float32)
        return self.xp.astype(x, self.xp.bfloat16, copy=False)

    def eye(self, size: int, like: Value) -> Value:
        return self.xp.eye(size, dtype=like.dtype, device=getattr(like, "device", None))

    def norms(self, x: Value) -> Value:
        """The Frobenius norm of each matrix in a batch."""
        return self.xp.linalg.vector_norm(x, axis=(1, 2), keepdims=True)

    def mix(self, mean: Value, sample: Value, decay: float) -> Value:
        """One step of a running mean. torch does it in one call."""
        if hasattr(self.xp, "lerp"):
            return self.xp.lerp(mean, sample, 1 - decay)
        return decay * mean + (1 - decay) * sample

    def product_plus(self, scale: float, a: Value, b: Value, weight: float, c: Value) -> Value:
        """`scale * a @ b + weight * c`, for batches. torch does it in one call."""
        if hasattr(self.xp, "baddbmm"):
            return self.xp.baddbmm(c, a, b, beta=weight, alpha=scale)
        result = a @ b
        result *= scale
        result += weight * c
        return result

    def symmetric(
        self, a: Value, b: Value, scale: float = 1.0, weight: float | None = None
    ) -> Value:
        """`a @ b`, or `scale * a @ b + weight * a`, where that is known to be symmetric.

        Of a large one, each band of rows is multiplied from the diagonal on, and then mirrored.
        """

        def part(rows: slice, columns: slice) -> Value:
            if weight is None:
                return a[:, rows] @ b[:, :, columns]
            return self.product_plus(
                scale, a[:, rows], b[:, :, columns], weight, a[:, rows, columns]
            )

        if (size := a.shape[1]) < _BANDS_FROM or not self._writes_in_place(a):
            return a @ b if weight is None else self.product_plus(scale, a, b, weight, a)
        result = self.xp.empty(
            (a.shape[0], size, size), dtype=a.dtype, device=getattr(a, "device", None)
        )
        for start, stop in pairwise(size * x // _BANDS for x in range(_BANDS + 1)):
            result[:, start:stop, start:] = band = part(slice(start, stop), slice(start, None))
            result[:, stop:, start:stop] = self.xp.matrix_transpose(band[:, :, stop - start :])
        return result

    def plus_identity(self, x: Value, weight: float) -> Value:
        """`x + weight * I`, which may be written into `x`."""
        if not self._writes_in_place(x):
            return x + weight * self.eye(x.shape[1], x)
        diagonal = np.einsum("bii->bi", x) if isinstance(x, np.ndarray) else x.diagonal(0, 1, 2)
        diagonal += weight
        return x

    def _writes_in_place(self, x: Value) -> bool:
        return not hasattr(x, "at")  # JAX's way to do so
