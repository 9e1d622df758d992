import json

import numpy as np
import pytest
from helpers import RECORDED, ROOT, fingerprint, python, random_arrays, train

import updaters as up
from updaters.cli import plotting
from updaters.config import registry

DIGITS = ROOT / "examples" / "digits.json"
ZIP = RECORDED / "dl4j-runs" / "mlp_float32.zip"
SHAPES = {"fc.weight": (3, 2), "fc.bias": (3,)}


@pytest.fixture
def opt(path):
    opt = train(
        up.Optimizer(up.TrainingConfig.load(DIGITS).replace(ema={}), random_arrays(SHAPES)), 5
    )
    opt.save(path, extra={"seed": np.arange(2)})
    return opt


def test_check_prints_the_canonical_config_and_a_models_groups(run, opt, path):
    assert run("check", DIGITS, "--json") == up.TrainingConfig.load(DIGITS).to_dict()
    found = run("check", DIGITS, "--model", path, "--json")
    assert [(p["name"], p["groups"]) for p in found["parameters"]] == [
        ("fc.weight", []),
        ("fc.bias", [0]),
    ]
    assert found["bytes"] == {"params": 72, "grads": 72, "state": 144}
    assert "memory: 288 bytes" in run("check", DIGITS, "--model", path)


def test_inspect_shows_counters_rates_and_nonfinite_state(run, opt, path):
    opt.state["fc.bias"]["v"][:2] = np.nan
    opt.save(path)
    found = run("inspect", path, "--json")
    assert (found["iteration"], found["extra"]) == (5, ["seed"])
    assert [p["nonfinite"] for p in found["parameters"]] == [{}, {"v": 2}]
    assert found["parameters"][0]["learning_rate"] == pytest.approx(0.01 * 5 / 100)
    assert "2 in v" in run("inspect", path)


def test_a_file_with_an_unregistered_rule_and_odd_names_can_be_inspected(run, path):
    @up.register
    class Private(up.Sgd):
        pass

    up.Optimizer(Private(), {"[bold]w[/red]": np.ones(2)}).save(path, extra={"\x1b[2J": 1})
    del registry._types["updater"]["Private"]
    shown = run("inspect", path)
    assert "[bold]w[/red]" in shown and "Private" in shown and "\x1b" not in shown
    assert run("verify", path, "--json")["ok"]


def test_diff_compares_by_name(run, opt, path):
    reordered = up.Optimizer(
        opt.config, {name: np.zeros(SHAPES[name], order="F") for name in reversed(SHAPES)}
    )
    reordered.restore(path)
    reordered.save("b.ckpt")
    assert run("diff", path, "b.ckpt", "--exit-code") == "no differences\n"
    reordered.params["fc.weight"][0, 1] += 0.5
    reordered.end_epoch()
    reordered.save("b.ckpt")
    found = run("diff", path, "b.ckpt", "--json")
    assert found["fields"] == [{"field": "epoch", "a": 0, "b": 1}]
    assert found["values"] == [
        {"parameter": "fc.weight", "array": "params", "count": 1, "largest": pytest.approx(0.5)}
    ]
    assert "fc.weight" in run("diff", path, "b.ckpt", "--exit-code", code=3)


def test_dl4j_zips_are_inspected_converted_and_compared(run):
    assert run("inspect", ZIP, "--json")["iteration"] == 5
    run("convert", ZIP, "a.ckpt")
    run("convert", "a.ckpt", "a.zip")
    assert run("diff", ZIP, "a.zip", "--json")["identical"]
    assert "0.W" in run("diff", ZIP, ZIP.with_name("mlp_float32_after.zip"))


def test_safetensors_are_exported_and_started_from(run, opt, path):
    pytest.importorskip("safetensors")
    run("convert", path, "w.safetensors", "--average")
    run("convert", "w.safetensors", "new.ckpt", "--config", DIGITS)
    expected = up.Optimizer(up.TrainingConfig.load(DIGITS), opt.evaluation_params())
    assert fingerprint(up.load("new.ckpt")) == fingerprint(expected)
    assert "fc.bias" in run("check", DIGITS, "--model", "w.safetensors")


def test_plot_draws_each_groups_rate(run, tmp_path):
    pytest.importorskip("matplotlib")
    groups = [{"match": r"_a$\b$", "learning_rate_scale": 0.5}, {"match": "z", "frozen": True}]
    config = up.TrainingConfig.load(DIGITS).replace(groups=groups)
    (tmp_path / "c.json").write_text(config.to_json())
    run("plot", "c.json", "-o", "rates.svg")
    assert r"0: _a$\b$" in (tmp_path / "rates.svg").read_text()
    assert [curve.learning_rate_scale for curve in plotting.curves(config).values()] == [1, 0.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "absent.json"], "No such file"),
        (["check", "cut.ckpt"], "cut short"),
        (["inspect", DIGITS], "not an updaters checkpoint"),
        (["verify", "cut.ckpt"], "cut short"),
        (["diff", ".", "run.ckpt"], "not a file"),
        (["convert", "run.ckpt", "cut.ckpt"], "--force"),
        (["convert", "run.ckpt", "a.zip"], "dl4j.load"),
        (["convert", "run.ckpt", "a.txt"], "ends in"),
    ],
)
def test_bad_input_is_one_message(run, opt, path, arguments, message):
    path.with_name("cut.ckpt").write_bytes(path.read_bytes()[:-70])
    shown = run(*arguments, code=1)
    assert shown.startswith("error: ") and message in shown


def test_a_missing_extra_says_how_to_install_it():
    script = "import sys; sys.modules['matplotlib'] = None; from updaters.cli import main; main()"
    done = python("-c", script, "plot", DIGITS, check=False)
    assert (done.returncode, done.stdout) == (1, "") and 'pip install ".[plot]"' in done.stderr
    done = python(
        "-c", "import sys; sys.modules['torch'] = None; import updaters.interop.torch", check=False
    )
    assert 'pip install ".[torch]"' in done.stderr


def test_it_runs_as_a_module():
    assert "updater.Adam" in json.loads(python("-m", "updaters", "schema").stdout)["$defs"]


def test_plot_stacks_groups_as_a_model_would(run, opt, path):
    pytest.importorskip("matplotlib")
    groups = [
        {"match": "fc.*", "updater": up.Sgd(learning_rate=0.5)},
        {"match": "fc.bias", "learning_rate_scale": 0.1},
    ]
    config = up.TrainingConfig(updater=up.Adam(), groups=groups)
    for layout, expected in ((None, [1e-3, 0.5, 0.05]), (up.Layout(config, SHAPES), [0.5, 0.05])):
        found = plotting.curves(config, layout).values()
        assert [s.updater.learning_rate * s.learning_rate_scale for s in found] == expected
    assert "wrote" in run("plot", DIGITS, "--model", path, "--log")


def test_a_models_buffers_are_inspected_and_compared(run):
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    optimizer = ut.Optimizer(model := torch.nn.BatchNorm1d(2), up.Sgd())
    optimizer.save("a.ckpt")
    model.running_mean[0] = np.nan
    with pytest.warns(up.UpdatersWarning, match="running_mean"):
        optimizer.save("b.ckpt")
    assert run("inspect", "b.ckpt", "--json")["nonfinite_buffers"] == ["running_mean"]
    assert "buffers.running_mean" in run("diff", "a.ckpt", "b.ckpt")


def test_verify_says_whether_the_weights_are_finite(run, opt, path):
    assert "finite weights" in run("verify", path)
    opt.params["fc.bias"] = np.nan
    with pytest.warns(up.UpdatersWarning, match="diverged"):
        opt.save(path := path.with_name("diverged.ckpt"))
    assert "non-finite weights in 'fc.bias'" in run("verify", path)
    run("verify", path, "--exit-code", code=3)


def test_the_deepest_extra_is_valid_and_a_newline_stays_text(run, opt, path):
    extra = 1
    for _ in range(63):
        extra = [extra]
    opt.save("b.ckpt", extra={"x\nno differences\ny": extra})
    assert "is whole" in run("verify", "b.ckpt")
    assert r"x\nno differences\ny" in run("diff", path, "b.ckpt")
