"""Finding out from the terminal what went wrong in a run."""

import io
import math
import os
import sys
import warnings

import numpy as np
import pytest
from helpers import python

import updaters as up
from updaters.cli import main

LONG = "model.decoder.layers.11.self_attention.query_key_value.base_layer"


def saved_run(norm_weights, name="bn", metric="loss"):
    params = {
        f"{name}.weight": np.ones(4),
        f"{name}.bias": np.zeros(4),
        f"{LONG}.w": np.ones((3, 3)),
    }
    opt, store = up.Optimizer(up.Adam(), params), up.Checkpoints("run")
    for number, weight in enumerate(norm_weights):
        for _ in range(10):
            opt.step({name: np.ones_like(x) for name, x in params.items()})
        opt.params[f"{name}.weight"] = weight
        with warnings.catch_warnings(action="ignore"):
            store.save(opt, metrics={metric: 1 / (number + 1)})
    return opt, store.paths()


def test_inspect_gives_each_layers_norms(run):
    opt, (path,) = saved_run([-160])
    layer = run("inspect", path, "--json")["layers"][0]
    names = ("bn.weight", "bn.bias")
    expected = {"params": np.linalg.norm(opt.layer("bn").params)}
    expected |= {x: np.linalg.norm([opt.state[name][x] for name in names]) for x in "mv"}
    assert layer == {"name": "bn", "norms": pytest.approx(expected, rel=1e-12), "largest": 160}
    shown = run("inspect", path)
    assert "largest trained weight: 160, in bn.weight" in shown
    assert [x.split()[1:] for x in shown.splitlines() if f"{LONG[-30:]}.w " in x] == [
        ["(3,", "3)", "Adam", "0.001", "10"]
    ]


def test_a_norm_does_not_overflow_and_a_frozen_mask_does_not_stand_out(run, path):
    config = {"updater": up.Sgd(), "groups": [{"match": "mask", "frozen": True}]}
    up.Optimizer(config, {"w": np.full(4, 1e300), "mask": np.full(2, -np.inf)}).save(path)
    assert run("inspect", path, "--json")["layers"][0]["norms"] == {"params": 2e300}
    assert "largest trained weight: 1e+300, in w" in run("inspect", path)


@pytest.mark.parametrize("late", [160, math.inf, math.nan])
def test_the_layer_and_the_step_that_diverged_stand_out(run, tmp_path, late):
    saved_run([1, 3, late, late])
    assert "bn.weight stands out at iteration 30" in run("inspect", "run")
    pytest.importorskip("matplotlib")
    run("plot", "run", "-o", "run.svg")
    drawn = (tmp_path / "run.svg").read_text()
    for words in ("bn.weight stands out at iteration 30", "norm of v", "learning rate", "loss"):
        assert words in drawn


def test_a_healthy_run_is_listed_and_nothing_stands_out(run):
    saved_run([1, 2, 3])
    found = run("inspect", "run", "--json")
    assert [(x["iteration"], x["metrics"]["loss"]) for x in found["checkpoints"]] == [
        (10, 1), (20, 1 / 2), (30, 1 / 3),
    ]  # fmt: skip
    assert found["grown"] == [] and "stands out" not in run("inspect", "run")


def test_a_damaged_file_does_not_hide_the_others(run):
    _, paths = saved_run([1, 1, 1])
    paths[0].write_bytes(paths[0].read_bytes()[:-9])
    assert [x["ok"] for x in run("verify", "run", "--json", code=1)] == [False, True, True]
    assert run("verify", *paths[1:]).count("is whole") == 2
    shown = run("inspect", "run")
    assert "is damaged" in shown and paths[2].name in shown


def test_files_named_by_hand_come_in_the_order_of_their_numbers(run):
    assert "without any .ckpt" in run("verify", ".", code=1)
    for step in (100, 20):
        up.Optimizer(up.Sgd(), {"w": np.ones(1)}).save(f"step{step}.ckpt")
    assert [x["file"] for x in run("verify", ".", "--json")] == ["step20.ckpt", "step100.ckpt"]


def test_diff_leads_with_the_weights_and_the_config(run):
    opt, (path,) = saved_run([1])
    opt, _ = opt.rebuild(opt.params, config=up.Adam(beta1=0.8))
    opt.step()
    opt.params["bn.bias"] += 5
    opt.save("b.ckpt")
    lines = run("diff", path, "b.ckpt").splitlines()
    assert lines[0].startswith("weights differ in 3 parameters") and lines[0].endswith("bn.bias")
    assert [line.split()[0] for line in lines[3:6]] == [
        "config.updater.beta1",
        "iteration",
        "steps",
    ]


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_odd_names_stay_text_in_any_encoding(run, monkeypatch, encoding):
    _, paths = saved_run([1, 50], name="[b]層😀$x$", metric="a\nb😀")
    os.rename(paths[0], odd := "run/é 😀.ckpt")
    reports = [("inspect", odd), ("inspect", "run"), ("verify", "run"), ("diff", odd, paths[1])]
    for arguments in [*reports, ("check", odd, "--model", odd)]:
        monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), encoding))
        monkeypatch.setattr(sys, "argv", ["updaters", *map(str, arguments)])
        with pytest.raises(SystemExit, match="0"):
            main()
        out.seek(0)
        shown = out.read()
        assert ("😀" if encoding == "utf-8" else r"\U0001f600") in shown and "a\nb" not in shown
        assert max(map(len, shown.splitlines())) <= 80


def test_a_plot_spells_out_what_its_font_lacks(run, tmp_path):
    pytest.importorskip("matplotlib")
    saved_run([1, 2], name="_層$x$", metric="$\\b\n")
    assert run("plot", "run", "-o", "run.svg") == "wrote run.svg\n"
    assert r"_\u5c64$x$" in (tmp_path / "run.svg").read_text()


def test_progress_shows_only_on_a_terminal(run):
    saved_run([1])
    script = "import sys; sys.stderr.isatty = lambda: True; from updaters.cli import main; main()"
    done = python("-c", script, "verify", os.path.abspath("run"), env={"TERM": "xterm"})
    assert "━" in done.stderr and "is whole" in done.stdout
    assert "━" not in run("verify", "run")
