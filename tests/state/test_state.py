"""The layout, the flat buffers and their views."""

import copy
import multiprocessing
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from helpers import fingerprint, random_arrays, train

import updaters as up

SHAPES = {
    "fc.weight": (2, 3),
    "scale": (),
    "fc.bias": (2,),
    "none.w": (0, 3),
    "embed.table": (2, 2),
}
ENDLESS = {}
ENDLESS["a"] = [ENDLESS]
CONFIG = {"updater": up.Adam(), "groups": [{"match": "embed.*", "frozen": True}]}


def test_a_layers_parameters_and_slots_lie_together_without_padding():
    layout = up.Layout(CONFIG, SHAPES)
    assert list(layout) == ["fc.weight", "fc.bias", "scale", "none.w", "embed.table"]
    assert (layout.size, layout.state_size) == (13, 18)
    assert layout["fc.bias"].slots == {"m": slice(12, 14), "v": slice(14, 16)}
    assert layout.layer("fc") == (slice(0, 8), slice(0, 16))
    assert layout["embed.table"].state == slice(18, 18)


def test_views_are_of_the_flat_arrays_and_keep_their_order():
    values = random_arrays(SHAPES) | {"fc.weight": np.arange(6.0).reshape(2, 3).copy("F")}
    opt = up.Optimizer(CONFIG, values)
    assert opt.params.flat[:6].tolist() == [0, 3, 1, 4, 2, 5]
    assert not np.shares_memory(opt.params.flat, values["fc.weight"])
    opt.grads.flat += 1
    opt.grads["scale"] += 1
    opt.step()
    assert opt.state["fc.weight"]["m"].flags.f_contiguous and opt.params["scale"].shape == ()
    np.testing.assert_allclose(
        opt.layer("fc").state, [0.1] * 6 + [0.001] * 6 + [0.1, 0.1, 0.001, 0.001]
    )
    assert opt.layer("scale").grads.tolist() == [2]
    assert np.shares_memory(opt.updater("fc.bias").state["v"], opt.state.flat[14:16])
    np.testing.assert_array_equal(opt.params["embed.table"], values["embed.table"])
    assert "fc.bais" not in opt.params
    with pytest.raises(up.LayoutError, match="Did you mean 'fc.bias'"):
        opt.params["fc.bais"]
    with pytest.raises(up.LayoutError, match="shape"):
        opt.grads["fc.weight"] = np.ones(3)


def test_one_array_under_two_names_is_stepped_once_by_the_sum(path):
    table = np.ones((2, 2))
    opt = up.Optimizer(up.Sgd(learning_rate=0.25), {"in.w": table, "out.w": table})
    opt.step({"in.w": np.ones((2, 2)), "out.w": up.SparseRows([1], [[2.0, 2.0]])})
    assert opt.params.flat.tolist() == [0.75, 0.75, 0.25, 0.25]
    opt.grads["out.w"] += 1
    opt.step(opt.grads)
    opt.save(path)
    loaded = up.load(path)
    assert loaded.params["out.w"] is loaded.params["in.w"]
    assert loaded.params.flat.tolist() == [0.5, 0.5, 0, 0]
    with pytest.raises(up.ConfigError, match="tied to 'in.w'"):
        up.Optimizer(
            {"updater": up.Sgd(), "groups": [{"match": "out.*"}]}, {"in.w": table, "out.w": table}
        )


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "at least one"),
        (np.ones(2), "mapping"),
        ({1.5: np.ones(2)}, "name"),
        ({"a": {"b": np.ones(2)}, "a.b": np.ones(2)}, "dotted name 'a.b'"),
        ({"a": [[1.0, 2.0], [1.0]]}, "'a'"),
        (ENDLESS, "holds itself"),
        ({"a": np.ones(2, int)}, "'a'.*int64"),
        ({"a": (shared := np.ones((2, 3))), "b": shared.T}, "same memory"),
    ],
)
def test_bad_parameters_are_refused(params, message):
    with pytest.raises(up.LayoutError, match=message):
        up.Optimizer(up.Adam(), params)


def test_a_run_goes_on_in_the_callers_memory_maps(tmp_path):
    layout, values = up.Layout(CONFIG, SHAPES), random_arrays(SHAPES)
    unbroken = up.Optimizer(CONFIG, values)

    def mapped(mode, **options):
        params = np.memmap(tmp_path / "params", "f8", mode, shape=layout.size)
        state = np.memmap(tmp_path / "state", "f8", mode, shape=layout.state_size)
        return up.Optimizer.from_buffers(layout, params=params, state=state, **options)

    first = mapped("w+", initialize=True)
    first.params.flat = unbroken.params.flat
    train(first, 3)
    resumed = train(mapped("r+", initialize=False, iteration=3), 2, start=3)
    assert fingerprint(resumed) == fingerprint(train(unbroken, 5))


def step_one_layer(name, layer):
    memory = SharedMemory(name)
    flat = np.ndarray(12, "f8", memory.buf)
    layout = up.Layout(up.Nesterovs(learning_rate=1, momentum=0.5), {"a.w": 3, "b.w": 3})
    opt = up.Optimizer.from_buffers(layout, params=flat[:6], state=flat[6:], initialize=False)
    for _ in range(2):
        opt.step({f"{layer}.w": np.ones(3) * (1 if layer == "a" else 2)})


def test_two_processes_step_their_own_layers_of_shared_memory():
    memory = SharedMemory(create=True, size=96)
    try:
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=step_one_layer, args=(memory.name, layer)) for layer in "ab"
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(120)
        assert (
            np.frombuffer(bytes(memory.buf[:96])).tolist()
            == np.repeat([-3.25, -6.5, -1.5, -3], 3).tolist()
        )
    finally:
        memory.unlink()


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        (lambda flat: {"params": flat[:2]}, "expected a flat array of 3"),
        (lambda flat: {"params": flat[:3], "state": flat[2:8]}, "share memory"),
        (lambda flat: {"params": flat[:3], "state": np.ones(6, "f4")}, "float64"),
        (lambda flat: {"params": flat[:6:2]}, "copy"),
    ],
)
def test_bad_buffers_are_refused_untouched(buffers, message):
    flat = np.ones(9)
    with pytest.raises(up.LayoutError, match=message):
        up.Optimizer.from_buffers(up.Layout(up.Adam(), {"w": 3}), initialize=True, **buffers(flat))
    assert (flat == 1).all()


def test_a_copy_is_independent_of_its_original():
    opt = train(up.Optimizer(CONFIG, random_arrays(SHAPES)), 2)
    before, twin = fingerprint(opt), train(copy.deepcopy(opt), 2, start=2)
    assert fingerprint(opt) == before
    assert fingerprint(train(opt, 2, start=2)) == fingerprint(twin)


def test_a_copy_of_the_views_does_not_follow_the_run(path):
    train(up.Optimizer(CONFIG, random_arrays(SHAPES)), 1).save(path)
    opt, unchanged = up.load(path), up.load(path)
    params, state = copy.deepcopy(opt.params), copy.deepcopy(opt.state)
    train(opt, 1)
    assert params["scale"] == unchanged.params["scale"] != opt.params["scale"]
    assert state["scale"]["v"] == unchanged.state["scale"]["v"]


def test_a_tie_is_one_gradient_and_restores_under_either_name(path):
    opt = up.Optimizer(up.Adam(beta1=0), dict.fromkeys("ab", np.ones(1)))
    opt.grads["b"] = 3
    opt.step({name: gradient.copy() for name, gradient in opt.grads.items()})
    opt.save(path)
    other = up.Optimizer(up.Adam(beta1=0), dict.fromkeys("ba", np.ones(1)))
    other.restore(path)
    assert (other.state["a"]["m"], other.step_count("b")) == (3, 1)
