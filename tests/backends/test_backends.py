"""Every back end and device is held to the reference on numpy, for every registered rule."""

import numpy as np
import pytest
from helpers import FALLING, FEATURES, RULES, python, random_arrays, takes_rows
from ml_dtypes import bfloat16

import updaters as up
from updaters.training.run import run_of

SHAPES = {"a.w": (7, 5), "a.v": (2, 3), "b.w": (4, 9)}
PLACEHOLDER = "<a placeholder>"
OTHERS = [("cpu", "numpy"), ("cpu", "torch"), ("reference", "torch")]


def outcome(backend, device, config, dtype, monkeypatch):
    """Dense, missing and sparse gradients, in two memory orders, before and after rows are added."""
    monkeypatch.setenv("UPDATERS_BACKEND", backend)
    values = random_arrays(SHAPES, dtype=dtype)
    opt, reports = up.Optimizer(config, values | {"b.w": values["b.w"].copy("F")}), []
    for step in range(8):
        if step == 4:
            opt, _ = opt.rebuild(opt.params, rows={"b.w": [3, -1, 0, -1]})
        if device == "torch":
            run_of(opt).device = pytest.importorskip("updaters.backends.torch").TORCH_CPU
        gradients = random_arrays(SHAPES, step + 1, dtype)
        if step % 3 == 1:
            gradients["a.v"] = None
            if takes_rows(opt.config):
                gradients["b.w"] = up.SparseRows([2, 1, 2], gradients["b.w"][:3])
        if step == 5 and opt.config.on_nonfinite == "skip":
            opt.step(gradients | {"a.w": gradients["a.w"] * np.array(np.inf, dtype)})
        reports.append(opt.step(gradients, batch_size=2, zero_grads=step == 6))
    return {
        "reports": [[x or 0 for x in report] for report in reports],
        "counts": [opt.skipped_steps, *map(opt.step_count, SHAPES)],
        "params": opt.params.flat,
        "state": opt.state.flat,
        "evaluation": opt.evaluation_params().flat,
    }


def assert_all_agree(config, dtype, tolerance, monkeypatch):
    expected = outcome("reference", "numpy", config, dtype, monkeypatch)
    for other in OTHERS:
        for key, values in outcome(*other, config, dtype, monkeypatch).items():
            np.testing.assert_allclose(
                np.asarray(values, float), np.asarray(expected[key], float), err_msg=f"{other} {key}",
                rtol=max(tolerance, 1e-14) if key == "reports" else tolerance, atol=tolerance,
            )  # fmt: skip


# Sums are added in another order, and libraries differ in the last bit of a power or a root.
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-13), ("f4", 2e-6)])
def test_a_rule(rule, dtype, tolerance, monkeypatch):
    assert_all_agree(rule, dtype, tolerance, monkeypatch)


@pytest.mark.parametrize("rule", [up.Momentum, up.Lars, up.Muon])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_of_the_config(feature, rule, monkeypatch):
    config = {"updater": rule(learning_rate=FALLING, momentum=FALLING), **FEATURES[feature]}
    assert_all_agree(config, "f8", 1e-13, monkeypatch)


@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4", "f8"])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "float32", "float64"])
def test_rounding_is_the_same_to_the_bit(dtype, state_dtype, monkeypatch):
    config = {"updater": up.Momentum(learning_rate=0.1), "state_dtype": state_dtype, "ema": {}}
    assert_all_agree(config, dtype, 0, monkeypatch)


def test_the_reference_imports_no_compiler_and_shows_a_rule_its_numbers():
    script = f"""
import sys, numpy as np, updaters as up
class Loud(up.UpdaterConfig):
    def update(self, w, g, state, clock):
        print(g * 2, f"{{clock.t:.0f}}")
        return g
opt = up.Optimizer(Loud(), {{"w": np.zeros(2)}})
opt.step({{"w": np.ones(2)}})
opt.step({{"w": up.SparseRows([1, 1], [1.0, 2.0])}})
for name in {list(RULES)}:
    up.Optimizer({{"type": name}}, {{"w": np.ones((2, 2))}}).step()
assert not {{"numba", "llvmlite"}} & sys.modules.keys()
"""
    for env in ({"UPDATERS_BACKEND": "Reference"}, {"NUMBA_DISABLE_JIT": "1"}):
        assert (
            python("-c", script, env=env).stdout
            == f"[2. 2.] 1\n{PLACEHOLDER} {PLACEHOLDER}\n[6.] 2\n"
        )


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("UPDATERS_BACKEND", "refrence")
    with pytest.raises(up.ConfigError, match="UPDATERS_BACKEND.*Did you mean 'reference'"):
        up.Optimizer(up.Sgd(), {"w": 1.0}).step()
