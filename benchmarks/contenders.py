"""One step of each library, as a function without arguments."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import jax
import numba
import numpy as np
import optax
import torch

import updaters as up
from updaters.interop import torch as ut

THREADS = up.get_num_threads()
torch.set_num_threads(THREADS)  # XLA takes every CPU that the process may use, as we do


def ours(config, weights, gradients):
    opt = up.Optimizer(config, weights)
    for name, gradient in gradients.items():
        opt.grads[name] = gradient
    return opt


def torchs(make, weights, gradients, clip=False, dtype=torch.float32):
    params = [torch.tensor(values, dtype=dtype, requires_grad=True) for values in weights.values()]
    for param, gradient in zip(params, gradients.values(), strict=True):
        param.grad = torch.tensor(gradient, dtype=dtype)
    optimizer = make(params)

    def step():
        if clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    step.params = params
    return step


def adapted(config, weights, gradients, **options):
    """Ours as a torch user runs it."""
    return torchs(lambda params: ut.Optimizer(params, config), weights, gradients, **options)


def optaxs(transformation, weights, gradients):
    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params, state, grads):
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, grads = ([jax.numpy.array(x) for x in tree.values()] for tree in (weights, gradients))
    run = [params, transformation.init(params)]

    def step():
        run[:] = jax.block_until_ready(update(*run, grads))

    return step


def numpy_adamw(weights, gradients, clip):
    """At its best: one flat array, and no temporaries."""
    w, g = (np.concatenate(list(tree.values())) for tree in (weights, gradients))
    m, v, scratch, t = np.zeros_like(w), np.zeros_like(w), np.empty_like(w), 0

    def step():
        nonlocal w, m, v, scratch, t
        t += 1
        scale = min(1.0, 1 / float(np.sqrt(g @ g))) if clip else 1.0
        m *= 0.9
        m += np.multiply(g, 0.1 * scale, out=scratch)
        v *= 0.999
        np.square(g, out=scratch)
        scratch *= 0.001 * scale**2
        v += scratch
        root = (1 - 0.999**t) ** 0.5
        np.sqrt(v, out=scratch)
        scratch += 1e-8 * root
        np.divide(m, scratch, out=scratch)
        scratch *= 1e-3 * root / (1 - 0.9**t)
        w *= 1 - 1e-5
        w -= scratch

    return step


@numba.njit(nogil=True)
def _touch(zero, g, w, a=None, b=None, c=None, d=None):
    for i in range(len(w)):
        x = g[i] & zero
        w[i] += x
        if a is not None:
            a[i] += x
        if b is not None:
            b[i] += x
        if c is not None:
            c[i] += x
        if d is not None:
            d[i] += x


@numba.njit(nogil=True)
def _read(g):
    bits = np.uint32(0)
    for i in range(len(g)):
        bits = np.uint32(bits | g[i])
    return bits


@cache
def _pool():
    return ThreadPoolExecutor(THREADS)


def limit(opt, reads_first=False):
    """A loop that only reads the optimizer's gradients, and rewrites its weights and state."""

    def pieces(name):
        arrays = (opt.grads[name], opt.params[name], *opt.state[name].values())
        return [x.view(f"u{x.itemsize}") for x in arrays] + [None] * (6 - len(arrays))

    tensors = [pieces(name) for name in opt.layout]

    def read(queue):
        for arrays in queue:
            _read(arrays[0])

    def touch(queue):
        for arrays in queue:
            _touch(np.uint32(0), *arrays)

    def run():
        for work in [read] * reads_first + [touch]:
            queue = iter(tensors)  # shared, so that no thread waits for a slower one
            helpers = [_pool().submit(work, queue) for _ in range(THREADS - 1)]
            work(queue)
            for helper in helpers:
                helper.result()

    return run
