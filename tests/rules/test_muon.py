"""Muon's blocks and its quicker iterations, beside the plain formula."""

import numpy as np
import pytest
from helpers import random_arrays

import updaters as up


def plain(x, steps=5, triple=(3.4445, -4.775, 2.0315)):
    """On the singular values alone."""
    left, values, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(steps):
        values = triple[0] * values + triple[1] * values**3 + triple[2] * values**5
    return (left * values) @ right * max(1, x.shape[0] / x.shape[1]) ** 0.5


def first_update(gradient, **fields):
    rule = up.Muon(learning_rate=1, weight_decay=0, **fields)
    opt = up.Optimizer(rule, {"x": np.zeros_like(gradient)})
    opt.step({"x": gradient})
    return -opt.params["x"]


@pytest.mark.parametrize("steps", [0, 1, 2, 5, 8])
@pytest.mark.parametrize("shape", [(6, 6), (6, 9), (6, 10), (30, 7), (515, 520), (800, 513)])
def test_each_form_is_the_same_polynomial(shape, steps):
    gradient = random_arrays({"x": shape})["x"]
    np.testing.assert_allclose(
        first_update(gradient, ns_steps=steps), plain(gradient, steps), atol=1e-11
    )


@pytest.mark.parametrize("rank", [1, 4, 128])
def test_the_gram_form_keeps_float32s_accuracy_on_any_spectrum(rank):
    factors = random_arrays({"left": (128, rank), "right": (rank, 512)})
    gradient = (factors["left"] @ factors["right"]).astype(np.float32)
    expected = plain(gradient.astype(float))
    assert np.linalg.norm(first_update(gradient) - expected) < 1e-3 * np.linalg.norm(expected)


def test_bfloat16_iterations_are_torchs_and_never_the_gram_form():
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    gradient = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    found = []
    for kind, options in ((torch.optim.Muon, {}), (ut.Muon, {"ns_dtype": "bfloat16"})):
        weight = torch.nn.Parameter(torch.zeros(16, 64))
        weight.grad = gradient
        kind([weight], 1, **options).step()
        found.append(-weight.detach().numpy())
    found.append(first_update(gradient.numpy(), ns_dtype="bfloat16"))
    assert all(np.linalg.norm(x - found[0]) < 0.03 * np.linalg.norm(x) for x in found)
    assert all((x == x.astype("bfloat16").astype(np.float32)).all() for x in found)
    spectrum = np.eye(16, 64, dtype=np.float32) * np.logspace(0, -8, 16, dtype=np.float32)[:, None]
    options = {"ns_dtype": "bfloat16", "ns_steps": 8, "ns_coefficients": "polar_express"}
    assert np.linalg.norm(first_update(spectrum, **options), 2) < 1.1


@pytest.mark.parametrize(
    "kind", [x for x in up.UpdaterConfig.registered().values() if issubclass(x, up.Muon)]
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("split", "sizes"), [(3, [8] * 3), ([12, 6, 6], [12, 6, 6]), ([8, 2, 2], [8, 2, 2] * 2)]
)
def test_each_block_is_a_parameter_of_its_own(kind, split, sizes, transposed, backend):
    def blocks(array):
        return dict(enumerate(np.split(array.T if transposed else array, np.cumsum(sizes)[:-1])))

    shapes = {"kernel": (5, 24)} if transposed else {"weight": (24, 5)}
    [(name, start)] = random_arrays(shapes).items()
    fused = up.Optimizer(kind(learning_rate=0.1, split=split), {name: start})
    apart = up.Optimizer(kind(learning_rate=0.1), blocks(start))
    for step in range(1, 4):
        fused.step(grads := random_arrays(shapes, step))
        apart.step(blocks(grads[name]))
    for number, found in blocks(fused.params[name]).items():
        np.testing.assert_allclose(found, apart.params[str(number)], atol=1e-13)


@pytest.mark.parametrize("split", [5, [4, 3]])
def test_a_split_that_does_not_fit_is_refused(split):
    with pytest.raises(up.LayoutError, match="'w'.*24 outputs"):
        up.Optimizer(up.Muon(split=split), {"w": np.ones((24, 5))})
