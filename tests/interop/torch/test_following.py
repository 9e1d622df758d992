"""Following an edit costs about what the edit does, and gives what torch gives."""

import gc
import sys
import tracemalloc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT
from torch import nn
from torch_models import Net, assert_same, fit

import updaters as up
from updaters.interop import torch as ut
from updaters.training.run import run_of


def calls_in(action):
    """Those of the library's own Python functions, once it has warmed up."""
    action()
    action()
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum(file.startswith(str(ROOT / "updaters")) for file in files)


def with_gradients(count, size=4):
    params = [nn.Parameter(torch.full([size], 1.0 + n, dtype=torch.float64)) for n in range(count)]
    for parameter in params:
        parameter.grad = parameter.detach().sin()
    return params


def test_a_step_a_save_and_a_restore_make_few_calls(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    optimizer = ut.Optimizer(model, up.AdamW())
    model(torch.ones(4)).sum().backward()
    assert calls_in(optimizer.step) <= 30
    assert calls_in(lambda: optimizer.save(path)) <= 450
    assert calls_in(lambda: optimizer.restore(path)) <= 1100


@pytest.mark.parametrize("edit", ["one cycle", "data", "group"])
def test_the_calls_for_an_edit_do_not_grow_with_the_model(edit):
    def calls(count):
        optimizer = ut.Optimizer(params := with_gradients(count), up.AdamW())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100)

        def action():
            if edit == "group":
                return optimizer.add_param_group({"params": with_gradients(1), "lr": 0.5})
            if edit == "data":
                params[0].data = params[0].data.clamp(-1, 1)
            optimizer.step()
            scheduler.step()

        action()
        return calls_in(action)

    if edit == "group":  # torch itself looks at each tensor once
        assert calls(200) - calls(100) <= 100
    else:
        assert calls(200) == calls(100)


@pytest.mark.parametrize("scale", [1, 0.3])
def test_fields_that_change_at_each_step_end_as_in_torch(backend, scale, path):
    config = {"updater": up.AdamW(), "groups": [{"match": "*", "learning_rate_scale": scale}]}
    models = Net(), Net()
    optimizers = ut.Optimizer(models[0], config), torch.optim.AdamW(models[1].parameters())
    for model, optimizer in zip(models, optimizers, strict=True):
        for step, decay in enumerate([0.1, 0.2, 0.3, 0.4, 0.0, 0.0, 0.5, 0.6, 0.01, 0.7]):
            optimizer.param_groups[0].update(weight_decay=decay, lr=0.1 / (1 + step // 2))
            optimizer.param_groups[0]["betas"] = (0.8 + min(step, 7) / 100, 0.99)
            fit(model, optimizer, [step])
            if step == 3 and model is models[0]:
                optimizer.save(path)
                optimizer.restore(path)
    assert_same(*models)
    optimizers[0].param_groups[0]["betas"] = (1.0, 0.99)
    with pytest.raises(up.ConfigError, match="below 1"):
        optimizers[0].step()


def test_a_group_shows_its_values_as_soon_as_it_is_added():
    first, *others = with_gradients(4)
    optimizer = ut.Optimizer([first], up.AdamW(learning_rate=0.5))
    optimizer.add_param_group(given := {"params": others[0], "eps": 0.1})
    assert (given["lr"], given["eps"], given["betas"]) == (0.5, 0.1, (0.9, 0.999))
    assert len(optimizer.inner.layout) == 2
    optimizer.inner.set_learning_rate(0.25)
    optimizer.add_param_group({"params": others[1]})
    assert optimizer.param_groups[-1]["lr"] == 0.25
    for bad in ({"params": nn.Parameter(first.data[:2])}, {"params": others[2], "eps": -1}):
        with pytest.raises(up.UpdatersError):
            optimizer.add_param_group(bad)
    optimizer.step()
    assert len(optimizer.param_groups) == len(optimizer.state) == 3


def test_new_data_that_overlaps_another_parameter_is_refused():
    (optimizer := ut.Optimizer(params := with_gradients(2), up.AdamW())).step()
    both = torch.ones(6, dtype=torch.float64)
    params[0].data, params[1].data = both[:4], both[2:]
    with pytest.raises(up.LayoutError, match="overlap"):
        optimizer.step()


def test_a_deleted_optimizer_is_freed_at_once():
    def alive():
        fit(model := Net(), optimizer := ut.Optimizer(model, up.AdamW()), range(2))
        watched = [weakref.ref(x) for x in (optimizer, optimizer.inner, model.conv.weight)]
        watched.append(weakref.ref(optimizer.state[model.conv.weight]["exp_avg"]))
        del model, optimizer
        return [x() for x in watched]

    alive()  # what compiles leaves cycles of its own
    gc.disable()
    try:
        assert alive() == [None] * 4
    finally:
        gc.enable()


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_unfreezing_copies_no_state_and_the_flat_state_can_still_be_had():
    late, large = with_gradients(1)[0].requires_grad_(False), with_gradients(1, 10**6)[0]
    late.grad = None
    (optimizer := ut.Optimizer([late, large], up.AdamW())).step()
    before = optimizer.state[large]["exp_avg"]
    late.requires_grad_(True).grad = torch.ones_like(late)
    assert peak_of(optimizer.step) < large.nbytes / 10
    assert optimizer.state[large]["exp_avg"].data_ptr() == before.data_ptr()
    flat, at = optimizer.inner.state.flat, optimizer.inner.layout["1"].slots["m"]
    assert (flat[at] == before.numpy()).all() and flat[0] == pytest.approx(0.1)
    flat[at] = 7
    assert optimizer.state[large]["exp_avg"][0] == 7


def test_matrices_whose_state_lies_in_different_blocks_are_stepped_together(backend):
    def trained(together):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(4, 4).double(), requires_grad=n == 1) for n in range(3)]
        sets = [params] if together else [[x] for x in params]
        optimizers = [ut.Optimizer(x, up.Muon(learning_rate=0.1)) for x in sets]
        for step in range(4):
            params[(1, 0, 2, 2)[step]].requires_grad_(True)
            for parameter in params:
                parameter.grad = parameter.detach().cos() if parameter.requires_grad else None
            for optimizer in optimizers:
                optimizer.step()
        return params

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=1e-13)


def test_slots_that_are_swapped_or_replaced_need_no_further_copies():
    (optimizer := ut.Optimizer(params := with_gradients(8, 10**5), up.AdamW())).step()
    own = optimizer.state[params[0]]
    m, v = own["exp_avg"].clone(), own["exp_avg_sq"].clone()
    own["exp_avg"], own["exp_avg_sq"] = own["exp_avg_sq"], own["exp_avg"]
    for parameter in params[1:]:
        optimizer.state[parameter]["exp_avg"] = torch.ones_like(parameter)
    assert peak_of(lambda: optimizer.inner.state) < 3 * m.nbytes
    assert own["exp_avg"].equal(v) and own["exp_avg_sq"].equal(m)
    assert optimizer.state[params[1]]["exp_avg"].eq(1).all()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_new_optimizer_has_no_state_until_it_is_used(tmp_path):
    (large,) = with_gradients(1, 10**6)

    def as_accelerate_does():
        optimizer = ut.Optimizer([large], {"updater": up.AdamW(), "ema": {}})
        optimizer.load_state_dict(saved := optimizer.state_dict())
        assert saved["state"] == {}

    assert peak_of(as_accelerate_does) < large.nbytes / 4  # its state would be 3 times it
    optimizer, model = ut.Optimizer(ours := Net(), up.AdamW()), Net()
    (theirs := torch.optim.AdamW(model.parameters())).load_state_dict(optimizer.state_dict())
    assert_same(fit(ours, optimizer, range(2)), fit(model, theirs, range(2)))
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="get_state_dict"):
        dcp.load(
            {"optimizer": ut.Optimizer(Net(), up.AdamW()).state_dict()}, checkpoint_id=tmp_path
        )


@pytest.mark.parametrize("comes_back", [True, False])
@pytest.mark.parametrize("options", [{}, {"state_dtype": "8bit", "ema": {}}])
def test_offloaded_state_is_freed_and_never_held_twice(options, comes_back):
    def trained(offloads):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 3))
        optimizer = ut.AdamW(model, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(70)).square().sum().backward()
            optimizer.step()
            if offloads:
                offload(optimizer)
        return model, optimizer.inner.step_count("0.weight")

    def move(optimizer):
        """A copy stands in for `to`, which does nothing within one device."""
        copies = []
        for own in optimizer.state.values():
            for key, value in own.items():
                own[key] = copy = value.clone()
                copies += [weakref.ref(copy)] * bool(copy.ndim)
        return copies

    def offload(optimizer):
        block = weakref.ref(run_of(optimizer).memory.blocks["state"][0])
        move(optimizer)
        assert block() is None
        if comes_back:
            assert sum(x() is not None for x in move(optimizer)) == 0

    (model, steps), (expected, _) = trained(True), trained(False)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert steps == 3
