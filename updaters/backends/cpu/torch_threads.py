"""Finds torch's OpenMP threads, for our kernels to run on."""

import ctypes
import sys
from functools import cache

import torch

from updaters.backends.cpu.threads import OpenMpThreads
from updaters.process import get_num_threads, was_forked


@cache
def _gomp_parallel() -> int | None:
    # Looked up through torch's own library, since a process may hold several OpenMP runtimes.
    library = getattr(sys.modules.get("torch._C"), "__file__", None)
    function = getattr(library and ctypes.CDLL(library), "GOMP_parallel", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def torch_threads() -> OpenMpThreads | None:
    """None if there are none, or more than we may use, or after a fork, which they do not survive."""
    size, parallel = torch.get_num_threads(), _gomp_parallel()
    if parallel and 1 < size <= get_num_threads() and not was_forked():
        return OpenMpThreads(parallel, size)
    return None
