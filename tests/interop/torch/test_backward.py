"""`gradients="release"` and `"8bit"`, which free each gradient in backward."""

import copy
import gc
import weakref

import pytest
import torch
from devices import DEVICE, choose
from helpers import FALLING, FEATURES, fingerprint
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import Lookup, Net, assert_same, fit

import updaters as up
from updaters.interop import torch as ut

MODES = pytest.mark.parametrize("mode", ["release", "8bit"])
SPANNING = (
    "GlobalNorm",
    "ClipL2PerLayer",
    "RenormalizeL2PerLayer",
    "accumulate",
    "skip",
    "skip_spikes",
)


@pytest.fixture(autouse=True, params=[1, 1000], ids=["each alone", "in buckets"])
def _bucket(request, monkeypatch):
    monkeypatch.setattr("updaters.training.sections._BUCKET", request.param)


class Linear(nn.Module):
    """Its gradients are the step's own numbers, which with `coarse` have 3 bits of mantissa."""

    def __init__(self, coarse=False, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        shapes = {"a": {"w": (4, 3), "v": (3, 300)}, "b": {"w": (2, 3, 2)}}
        for layer, own in shapes.items():
            self.add_module(
                layer, nn.ParameterDict({x: torch.randn(y).to(dtype) for x, y in own.items()})
            )
        self.coarse = coarse

    def forward(self, step):
        torch.manual_seed(step)
        given = [torch.randn(x.shape) for x in self.parameters()]
        given = [x.to(torch.float8_e4m3fn) if self.coarse else x for x in given]
        return sum(
            (x * g.float().to(x)).sum() for x, g in zip(self.parameters(), given, strict=True)
        )


def assert_as_ordinary(config, mode, make=Linear, device="cpu", steps=4):
    models = make().to(device), make().to(device)
    plain, ours = ut.Optimizer(models[0], config), ut.Optimizer(models[1], config, gradients=mode)
    for step in range(steps):
        fit(models[0], plain, [step])
        ours.zero_grad()
        models[1](step).backward()
        assert all(
            x.grad is None
            for name, x in models[1].named_parameters()
            if not ours.inner.layout[name].idle
        )
        ours.step()
        assert ours.report[1:] == plain.report[1:]
        assert (ours.report.grad_norm or 0) == pytest.approx(plain.report.grad_norm or 0, rel=1e-14)
    assert_same(*models, 0)
    assert fingerprint(ours.inner) == fingerprint(plain.inner)


def test_release_is_the_ordinary_step_for_every_rule(rule):
    if isinstance(rule, up.Prodigy):
        with pytest.raises(up.ConfigError, match="Prodigy"):
            ut.Optimizer(Linear(), rule, gradients="release")
    else:
        assert_as_ordinary(rule, "release")


@pytest.mark.parametrize("feature", FEATURES)
def test_release_does_a_feature_or_refuses_it(feature):
    config = {"updater": up.TorchNAdam(learning_rate=FALLING), **FEATURES[feature]}
    if feature in SPANNING:
        with pytest.raises(up.ConfigError, match="all the gradients first"):
            ut.Optimizer(Linear(), config, gradients="release")
    else:
        assert_as_ordinary(config, "release")


def test_8bit_is_the_ordinary_step_on_gradients_that_have_codes(rule):
    assert_as_ordinary(
        {"updater": rule, "clip": up.GlobalNorm(max_norm=1)}, "8bit", lambda: Linear(True)
    )


@pytest.mark.parametrize("feature", FEATURES)
def test_8bit_keeps_every_feature(feature):
    config = {"updater": up.TorchNAdam(learning_rate=FALLING), **FEATURES[feature]}
    assert_as_ordinary(config, "8bit", lambda: Linear(True))


@MODES
@pytest.mark.parametrize("way", ["host", "unfused", "triton"])
def test_on_every_back_end_in_six_bytes(mode, way, monkeypatch):
    pytest.importorskip("triton")
    config = {"updater": up.TorchNAdam(), "state_dtype": "8bit", "master_weights": False}
    config |= {"clip": up.ClipL2PerParamType(threshold=2)}
    choose(way, monkeypatch)
    assert_as_ordinary(
        config, mode, lambda: Linear(True, torch.bfloat16), "cpu" if way == "host" else DEVICE, 2
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_8bit_rounds_to_the_nearest_and_clips_by_the_exact_norm(dtype):
    weight = nn.Parameter(torch.zeros(1000, dtype=dtype))
    config = {"updater": up.Sgd(learning_rate=1), "clip": up.GlobalNorm(max_norm=1)}
    optimizer, given = (
        ut.Optimizer([weight], config, gradients="8bit"),
        torch.linspace(-99, 77, 1000, dtype=dtype),
    )
    (weight * given).sum().backward()
    optimizer.step()
    assert optimizer.report.grad_norm == pytest.approx(given.double().norm().item(), rel=1e-7)
    mantissa, exponent = given.frexp()
    expected = ((mantissa * 16).round() / 16).ldexp(exponent) / given.norm()
    torch.testing.assert_close(-weight.detach(), expected)


def test_release_with_tied_unused_and_channels_last_weights_under_a_scheduler():
    def trained(**options):
        optimizer = ut.AdamW((model := Net()).parameters(), **options)
        return fit(
            model, optimizer, range(5), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 6)
        )

    assert_same(trained(gradients="release"), trained(), 0)


@MODES
def test_a_sparse_gradient_and_a_layer_that_is_unfrozen_later(mode):
    def trained(**options):
        first, second = Lookup(), Linear(True)
        model = nn.ModuleList([first, second])
        model.forward = lambda step: first(step) + second(step)
        second.b.requires_grad_(False)
        fit(model, optimizer := ut.Optimizer(model, up.Adam(), **options), range(2))
        second.b.requires_grad_()
        return fit(model, optimizer, range(2, 5))

    assert_same(trained(gradients=mode), trained(), 0)


class Checkpointed(nn.Module):
    def __init__(self, reentrant, share=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.reentrant, self.share = (
            nn.ModuleList(nn.Linear(3, 3) for _ in range(3)),
            reentrant,
            share,
        )
        if share == "tied":
            self.layers[2].weight = self.layers[0].weight

    def forward(self, step):
        x = torch.full((3,), float(step), requires_grad=True)
        for layer in [*self.layers, *self.layers[: self.share == "called twice"]]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant).tanh()
        return x.sum()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("share", [None, "tied", "called twice"])
def test_activation_checkpointing(reentrant, share):
    ours, expected = Checkpointed(reentrant, share), Checkpointed(reentrant, share)
    fit(expected, ut.AdamW(expected.parameters()), range(3))
    optimizer = ut.Optimizer(ours, up.AdamW(), gradients="release")
    if reentrant and share == "called twice":
        with pytest.raises(up.GradientError, match="use_reentrant=False"):
            fit(ours, optimizer, range(3))
    else:
        assert_same(fit(ours, optimizer, range(3)), expected, 0)


@MODES
def test_what_needs_the_gradients_is_refused_and_the_step_still_ends(mode):
    optimizer = ut.Optimizer(model := Linear(True), up.Adam(), gradients=mode)
    model(0).backward()
    with pytest.raises(up.GradientError, match="none to clip"):
        nn.utils.clip_grad_norm_(model.b.parameters(), 1)
    with pytest.raises(up.GradientError, match="second gradient"):
        model(1).backward()
    optimizer.step()
    assert_same(model, fit(x := Linear(True), ut.Optimizer(x, up.Adam()), [0]), 0)
    assert {type(x) for x in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize(("call", "message"), [
    (lambda x, path: x.zero_grad(), "cannot take back"),
    (lambda x, path: x.save(path), "middle of a step"),
    (lambda x, path: x.step(batch_size=2), "too late"),
    (lambda x, path: (x.param_groups[0].update(lr=1), x.step()), "before backward"),
    (lambda x, path: ((s := torch.amp.GradScaler("cpu")).scale(torch.ones(())), s.step(x)), "GradScaler"),
])  # fmt: skip
def test_release_refuses_what_comes_after_its_step(call, message, path):
    optimizer = ut.Optimizer(model := Linear(), up.Adam(), gradients="release")
    model(0).backward()
    with pytest.raises(up.UpdatersError, match=message):
        call(optimizer, path)


def test_a_nan_under_release_reaches_no_weight_and_needs_a_restore(path, monkeypatch):
    monkeypatch.setattr("updaters.training.sections._BUCKET", 1)
    optimizer = ut.Optimizer(model := Linear(), up.Adam(), gradients="release")
    optimizer.save(path)
    with pytest.raises(up.GradientError, match="'a.w'.*restore"):
        (model.a["w"].sum() * torch.nan + model.b["w"].sum()).backward()
    assert all(x.isfinite().all() for x in model.parameters())
    with pytest.raises(up.CheckpointError, match="half-way"):
        optimizer.save(path)
    optimizer.restore(path)
    assert_same(fit(model, optimizer, [0]), fit(x := Linear(), ut.Optimizer(x, up.Adam()), [0]), 0)


def test_a_nan_under_8bit_is_skipped_whole():
    config = {"updater": up.Adam(), "on_nonfinite": "skip"}
    optimizer = ut.Optimizer(model := Linear(), config, gradients="8bit")
    (model(0) + model.a["w"].sum() * torch.nan).backward()
    optimizer.step()
    assert optimizer.report.skipped
    assert_same(model, Linear(), 0)


@MODES
def test_only_the_latest_optimizer_takes_the_gradients_and_none_outlives_itself(mode):
    first = ut.Optimizer(model := Linear(True), up.Adam(), gradients=mode)
    fit(model, first, [0])
    second, _ = first.rebuild(model)
    model, third = copy.deepcopy((fit(model, second, [1]), second))
    fit(model, third, [2])
    assert (first.inner.iteration, second.inner.iteration, third._gradients) == (1, 2, mode)
    assert_same(model, fit(x := Linear(True), ut.Optimizer(x, up.Adam()), range(3)), 0)
    gc.disable()
    try:
        run = weakref.ref(third.__run__)
        del third
        assert run() is None
    finally:
        gc.enable()
    model(0).backward()
    assert all(x.grad is not None for x in model.parameters())
