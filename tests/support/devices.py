"""A torch run on the host's reference, or on the way that a GPU's takes.

Without a card, that way is taken by CPU tensors, and the kernels run under Triton's interpreter.
"""

import os

import numpy as np
import torch
from helpers import random_arrays, takes_rows

import updaters as up
from updaters.interop import torch as ut

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
SHAPES = {"a.w": (7, 5), "a.v": (2, 3), "b.w": (4, 9)}


def choose(way, monkeypatch):
    """Returns the device for "host", "unfused" or "triton"."""
    monkeypatch.setenv("UPDATERS_BACKEND", "triton" if way == "triton" else "reference")
    if way == "unfused" and DEVICE == "cpu":
        monkeypatch.setattr("updaters.backends.torch.is_on_host", lambda tensor: False)
    return "cpu" if way == "host" else DEVICE


def tensors(shapes, seed=0, dtype=torch.float64, device="cpu"):
    values = random_arrays(shapes, seed).items()
    return {name: torch.tensor(x).to(dtype).to(device) for name, x in values}


def started(config, shapes=SHAPES, dtype=torch.float64, device="cpu"):
    """`b.w` lies in column-major order."""
    params = tensors(shapes, 0, dtype, device)
    if "b.w" in params:
        params["b.w"] = params["b.w"].mT.contiguous().mT
    params = {name: torch.nn.Parameter(x) for name, x in params.items()}
    return params, ut.Optimizer(params.items(), config)


def fill(params, step):
    shapes = {name: tuple(x.shape) for name, x in params.items()}
    for name, gradient in tensors(shapes, step + 1).items():
        params[name].grad = torch.empty_like(params[name]).copy_(gradient.to(params[name].dtype))


def trained(way, config, monkeypatch, steps=4, **model):
    """With dense, missing, sparse and infinite gradients."""
    with monkeypatch.context() as patch:
        params, opt = started(config, device=choose(way, patch), **model)
        reports, config = [], opt.inner.config
        for step in range(steps):
            fill(params, step)
            if step == 1 and "a.v" in params:
                params["a.v"].grad = None
                if takes_rows(config) and not isinstance(config.clip, up.AdaptiveClip):
                    params["b.w"].grad[0] = 0
                    params["b.w"].grad = params["b.w"].grad.to_sparse(1)
            if step == 2 and config.on_nonfinite == "skip":
                params["a.w"].grad[0] = torch.inf
            opt.step(batch_size=2)
            reports += [opt.report] * (step % 2 == 0)  # the others are never asked for
        inner = opt.inner
        return {
            "reports": np.array([[x or 0 for x in report] for report in reports]),
            "counts": np.array(
                [inner.iteration, inner.skipped_steps, *map(inner.step_count, params)]
            ),
            **{name: x.detach().double().cpu().numpy() for name, x in params.items()},
            **{
                f"{key} of {name}": x.double().cpu().numpy()
                for name in params
                for key, x in opt.state.get(params[name], {}).items()
            },
        }


def assert_agrees(way, config, tolerance, monkeypatch, **options):
    expected = trained("host", config, monkeypatch, **options)
    found = trained(way, config, monkeypatch, **options)
    assert found.keys() == expected.keys()
    for key, values in found.items():
        relative = max(tolerance, 1e-14) if key == "reports" else tolerance
        np.testing.assert_allclose(values, expected[key], relative, tolerance, err_msg=key)
