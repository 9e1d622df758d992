"""The GPU's way, fused and unfused, held to the reference on the host. See `devices.py`."""

import sys
import warnings
from unittest import mock

import numpy as np
import pytest
from helpers import FALLING, FEATURES, RULES, fingerprint, python, torchrun

import updaters as up
from updaters.step.operand import OPERATIONS
from updaters.training.run import run_of

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from devices import DEVICE, assert_agrees, choose, fill, started  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402

from updaters.backends.triton import engine, kernels, sample  # noqa: E402
from updaters.interop import torch as ut  # noqa: E402

WAYS = pytest.mark.parametrize("way", ["unfused", "triton"])
LARGE = {"a.w": (37, 300), "b.w": (2, 45, 50), "c": (4500,), "d": (520, 8)}


# Sums are added in another order, and libraries differ in the last bit of a power or a root.
@WAYS
def test_a_rule(way, rule, monkeypatch):
    assert_agrees(way, {"updater": rule, "on_nonfinite": "skip"}, 1e-13, monkeypatch)


@WAYS
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_of_the_config(way, feature, monkeypatch):
    config = {
        "updater": up.Momentum(learning_rate=FALLING, momentum=FALLING),
        **FEATURES[feature],
    }
    assert_agrees(way, config, 1e-13, monkeypatch)


@WAYS
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float16, {"state_dtype": "bfloat16", "ema": {}}),
        (torch.bfloat16, {"state_dtype": "float64"}),
        (torch.bfloat16, {"state_dtype": "8bit", "master_weights": False}),
    ],
)
def test_rounding_is_the_same_to_the_bit(way, dtype, options, monkeypatch):
    config = {"updater": up.Momentum(learning_rate=0.1), **options}
    assert_agrees(way, config, 0, monkeypatch, steps=2, shapes=LARGE, dtype=dtype)


@pytest.mark.parametrize("rule", [up.Adafactor, up.Lamb, up.RowWiseAdagrad, up.Prodigy])
def test_sums_over_several_tiles(rule, monkeypatch):
    shapes = {"b.w": (2, 45, 50), "long": (2, 4200), "one": ()}
    assert_agrees("triton", rule(), 2e-6, monkeypatch, steps=2, shapes=shapes, dtype=torch.float32)


def test_every_operation(monkeypatch):
    class Everything(up.UpdaterConfig):
        def update(self, w, g, state, clock):
            total = 0
            for x in (np.tanh(g) ** 2 + 0.25, 1 / (clock.t + 1)):  # in the body, and in the prelude
                for function in (getattr(np, name) for name in sorted(OPERATIONS)):
                    total = total + function(*[x, x * x + 0.5][: function.nin])
            return total

    assert_agrees("triton", Everything(), 1e-13, monkeypatch, steps=1)


@pytest.mark.filterwarnings("ignore:the optimizer was given parameters")
@pytest.mark.parametrize("rule", [up.Prodigy, up.ScheduleFreeAdamW, up.Muon])
def test_a_checkpoint_moves_to_the_host_and_back_and_resumes_exactly(rule, monkeypatch, path):
    config = {"updater": rule(), "on_nonfinite": "ignore", "ema": {}}

    def run(way, steps, restored=None):
        with monkeypatch.context() as patch:
            params, opt = started(config, device=choose(way, patch))
            if restored:
                opt.restore(restored)
            for step in steps:
                fill(params, step)
                opt.step()
            opt.save(path)
        return fingerprint(up.load(path))

    unbroken = run("triton", range(3))
    assert run("triton", range(2)) == run("host", (), path) != unbroken
    assert run("triton", [2], path) == unbroken


def test_a_model_may_span_devices_and_move(monkeypatch):
    config = {"updater": up.Prodigy(), "clip": up.GlobalNorm(max_norm=1)}
    choose("host", monkeypatch)
    (expected, peer), (params, opt) = started(config), started(config)
    for step in range(4):
        if step == 2:
            monkeypatch.setattr("updaters.backends.torch.is_on_host", lambda x: x.numel() != 35)
            params["a.w"].data = params["a.w"].data.to(DEVICE, copy=True)
        for each, optimizer in ((expected, peer), (params, opt)):
            fill(each, step)
            optimizer.step()
    assert len(run_of(opt).memory.blocks["state"]) == 2
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-13, check_device=False)


@WAYS
def test_a_refused_step_changes_nothing_and_a_skipped_one_is_heard_of_late(way, monkeypatch):
    device = choose(way, monkeypatch)
    for mode in ("raise", "skip"):
        params, opt = started({"updater": up.TorchNAdam(), "on_nonfinite": mode}, device=device)
        fill(params, 0)
        opt.step()
        before = fingerprint(opt.inner)
        params["a.v"].grad[0] = torch.nan
        if mode == "raise":
            with pytest.raises(up.GradientError, match="'a.v' holds a NaN"):
                opt.step()
        else:
            opt.step()
            assert run_of(opt).progress.skipped_steps == 0
            assert opt.report.skipped
            before["counters"] = (1, 0, 1)
        assert fingerprint(opt.inner) == before
        norms = {name: x.grad.norm().item() for name, x in params.items()}
        assert opt.gradient_norms() == pytest.approx(norms, rel=1e-6, nan_ok=True)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_a_step_on_fake_cuda_tensors_mixes_no_devices_and_reads_nothing_back(rule):
    config = {"updater": rule, "on_nonfinite": "ignore", "clip": up.GlobalNorm(max_norm=1)}
    config |= {"ema": {}, "state_dtype": "8bit"}
    with FakeTensorMode():
        params = [torch.empty(64, 64, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
        params = [torch.nn.Parameter(x) for x in params]
        opt = ut.Optimizer(params, config)
        for _ in range(2):
            for x in params:
                x.grad = torch.empty_like(x)
            opt.step()
        assert opt.inner.iteration == 2


@pytest.mark.parametrize(("rule", "count"), [(up.AdamW, 5), (up.Lamb, 8)])
def test_launches_do_not_grow_with_the_tensors(rule, count, monkeypatch):
    config = {"updater": rule(), "clip": up.GlobalNorm(max_norm=1)}
    device, operations = choose("triton", monkeypatch), []
    for tensors in (10, 1000):
        params, opt = started(config, {f"p{i}": (2, 3) for i in range(tensors)}, device=device)
        fill(params, 0)
        with mock.patch.object(kernels, "launch") as launch, mock.patch.object(sample, "check"):
            opt.step()
            launch.reset_mock()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
                opt.step()
        assert launch.call_count == count
        operations.append(len(seen.events()))
    assert operations[0] == operations[1]


@pytest.mark.parametrize("fault", [None, "no Triton", "does not compile", "disagrees"])
def test_kernels_that_cannot_be_trusted_give_way_to_the_reference(fault, monkeypatch):
    monkeypatch.setattr(engine, "_trusted", set())
    monkeypatch.setattr(engine, "_warned", set())
    monkeypatch.setattr(engine, "_tries_samples", lambda: True)
    real = kernels.kernel
    wrong = {"does not compile": ("tl.load", "tl.lode"), "disagrees": (" - ", " + ")}.get(fault)
    if wrong:
        monkeypatch.setattr(
            kernels, "kernel", lambda x: real(x._replace(text=x.text.replace(*wrong)))
        )
    elif fault:
        monkeypatch.delattr("updaters.backends.triton.kernels")
        monkeypatch.setitem(sys.modules, kernels.__name__, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", up.UpdatersWarning)
        for rule in (up.AdamW(), up.Lamb()):
            assert_agrees("triton", rule, 1e-13, monkeypatch, steps=1)
    assert sum("fused kernels cannot be used" in str(x.message) for x in caught) == bool(fault)


def test_every_kernel_compiles_for_an_h100_without_spills():
    env = {"TRITON_INTERPRET": "0", "UPDATERS_BACKEND": "triton"}
    assert int(python("tests/workers/compile_worker.py", env=env).stdout.split()[0]) > len(RULES)


@pytest.mark.trainers
def test_trainer_resumes(tmp_path, monkeypatch):
    from trainer_worker import compare

    compare(tmp_path, None, choose("triton", monkeypatch))


@pytest.mark.trainers
def test_ddp_and_fsdp2_on_gloo(tmp_path):
    torchrun(
        2,
        "tests/workers/fsdp_worker.py",
        tmp_path,
        env={"UPDATERS_BACKEND": "triton", "TRITON_INTERPRET": "1"},
    )
    assert up.load(tmp_path / "fsdp.ckpt").iteration == 3


@WAYS
@pytest.mark.parametrize("bad_call", [1, 2, 5])
def test_a_skipped_addition_is_taken_back_without_a_wait_in_its_call(way, bad_call, monkeypatch):
    """The third call of a window updates, and has to learn on the device that it must not."""

    def run(way):
        with monkeypatch.context() as patch:
            config = {"updater": up.TorchNAdam(), "accumulate": 3, "on_nonfinite": "skip"}
            params, opt = started(config, device=choose(way, patch))
            reports = []
            for call in range(8):
                fill(params, call)
                params["a.w"].grad[0] *= torch.inf if call == bad_call else 1
                opt.step()
                assert (run_of(opt).stepper.later is None) == (way == "host")
                reports += [opt.report[1:]] * (call in (bad_call, 6))
            return reports, opt.inner.skipped_steps, [x.detach().cpu() for x in params.values()]

    torch.testing.assert_close(run(way), run("host"), rtol=1e-13, atol=1e-13)


@pytest.mark.trainers
def test_the_command_for_a_card_runs_and_goes_on_past_a_failure(tmp_path):
    """On the host. A backend that does not exist fails every part."""
    command = "-m", "benchmarks.card", "--device=cpu", f"--report={tmp_path / 'report.md'}"
    python(*command, timeout=480)
    report = (tmp_path / "report.md").read_text()
    assert report.count(": passed") == 6 and all(f"ok: {name}\n" in report for name in RULES)
    assert python(*command, env={"UPDATERS_BACKEND": "none"}, check=False).returncode == 1
    report = (tmp_path / "report.md").read_text()
    assert report.count(": failed") == 6 and report.count("FAILED") > len(RULES)
