"""The command on the files that people have: Hugging Face folders, several runs, and near misses."""

import json
import warnings
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from dl4j_files import RUNS, configuration
from helpers import python, random_arrays, train

import updaters as up
from updaters.interop import dl4j

library = pytest.importorskip("safetensors")
files = pytest.importorskip("safetensors.numpy")
safetensors = pytest.importorskip("updaters.interop.safetensors")

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
LONG = "model.language_model.decoder.layers.11.self_attention.query_key_value.weight"
INDEX = "model.safetensors.index.json"


def tensors(value):
    return {
        "embed.weight": np.full((5, 2), value, BFLOAT16),
        LONG: np.full((6, 2), value, np.float16),
        "norm.weight": np.full(2, value, np.float32),
        "codes": np.ones((2, 2), ml_dtypes.float8_e4m3fn),
        "positions": np.arange(3),
    }


def folder(name, arrays):
    """As save_pretrained writes a model in shards."""
    Path(name).mkdir()
    where = {
        x: f"model-{number % 2 + 1:05}-of-00002.safetensors" for number, x in enumerate(arrays)
    }
    for shard in {*where.values()}:
        own = {x: arrays[x] for x in arrays if where[x] == shard}
        files.save_file(own, f"{name}/{shard}", {"format": "pt"})
    Path(name, INDEX).write_text("\ufeff" + json.dumps({"weight_map": where}), "utf-8")
    Path(name, "config.json").write_text('{"model_type": "llama"}')
    return name


def raw(path):
    return {
        x: (y["dtype"], y["shape"], bytes(y["data"]))
        for x, y in library.deserialize(Path(path).read_bytes())
    }


@pytest.mark.parametrize("suffix", ["", f"/{INDEX}"])
def test_a_sharded_model_of_mixed_dtypes_works_wherever_weights_do(run, suffix):
    a, b = (folder(name, tensors(value)) + suffix for name, value in (("a", 1), ("b", 3)))
    found = {x["name"]: x for x in run("inspect", b, "--json")["tensors"]}
    assert found.keys() == tensors(3).keys() and found[LONG]["norm"] == pytest.approx(3 * 12**0.5)
    assert any("key_value.weight" in x and "float16" in x for x in run("inspect", b).splitlines())
    assert "finite weights" in run("verify", a)
    assert "no differences" in run("diff", a, a)
    assert {x["largest"] for x in run("diff", a, b, "--json")["values"]} == {2}
    run("average", a, b, "-o", "mean.safetensors")
    files.save_file(tensors(2), "expected.safetensors")
    assert raw("mean.safetensors") == raw("expected.safetensors")

    run("init", "--recipe", "adamw", "--steps", 100)
    roles = {
        x["name"]: x["role"]
        for x in run("check", "config.json", "--model", a, "--json")["parameters"]
    }
    assert roles == {"embed.weight": "embedding", LONG: "matrix", "norm.weight": "norm"}
    run("convert", "mean.safetensors", "run.ckpt", "--config", "config.json")
    assert "no differences" in run("diff", "mean.safetensors", "run.ckpt")
    run("convert", "run.ckpt", "back.safetensors")
    assert raw("back.safetensors") == raw("expected.safetensors")


def test_verify_finds_a_nan_and_average_refuses_it_and_quantized_weights(run):
    folder("a", tensors(1)), folder("nan", tensors(np.nan))
    assert "non-finite" in run("verify", "nan", "--exit-code", code=3)
    assert "non-finite" in run("average", "a", "nan", "-o", "out.safetensors", code=1)
    folder("b", tensors(1) | {"codes": np.zeros((2, 2), ml_dtypes.float8_e4m3fn)})
    assert "quantized" in run("average", "a", "b", "-o", "out.safetensors", code=1)


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
SHARD = "model-00001-of-00002.safetensors"


@pytest.mark.parametrize(("file", "text", "message"), [
    (SHARD, None, "not in its folder"),
    (SHARD, LFS, "git lfs pull"),
    (INDEX, None, "shards without an index"),
    (INDEX, "[]", "weight_map"),
    (INDEX, json.dumps({"weight_map": {"w": f"../a/{SHARD}"}}), "not in its folder"),
    (INDEX, json.dumps({"weight_map": {"w": SHARD}}), "'w', which no shard has"),
])  # fmt: skip
def test_a_broken_folder_says_what_is_wrong(run, file, text, message):
    broken = Path(folder("a", tensors(1)), file)
    broken.unlink() if text is None else broken.write_text(text)
    assert message in " ".join(run("inspect", "a", code=1).split())


@pytest.mark.parametrize("command", ["inspect", "verify", "check"])
def test_other_files_are_named(run, command):
    Path("model.safetensors").write_text(LFS)
    assert "git lfs pull" in run(command, "model.safetensors", code=1)
    with zipfile.ZipFile("optimizer.pt", "w") as file:
        file.writestr("optimizer/data.pkl", b"")
    assert "load_state_dict" in run(command, "optimizer.pt", code=1)
    with pytest.raises(up.CheckpointError, match="git lfs pull"):
        dl4j.load("model.safetensors")


def test_a_folder_of_pickles_is_named(run):
    Path("old").mkdir(), Path("old/pytorch_model.bin").touch()
    assert "save_pretrained" in run("inspect", "old", code=1)


def test_a_dl4j_networks_json_is_a_config_and_a_model(run):
    Path("net.json").write_text(json.dumps(configuration(source := RUNS / "graph_branches.zip")))
    assert run("check", "net.json", "--json") == dl4j.load(source).config.to_dict()
    assert run("check", source, "--model", "net.json") == run("check", source, "--model", source)
    with pytest.raises(up.ConfigError, match="a DL4J network"):
        up.TrainingConfig.load("net.json")
    Path("net.json").write_text(json.dumps(configuration(source) | {"dataType": "INT"}))
    assert "dataType: expected one of" in run("check", "net.json", code=1)


OWN = """
import numpy as np, updaters as up

@up.register
class Halved(up.UpdaterConfig):
    def update(self, w, g, state, clock):
        return g / 2

@up.register
class Elsewhere(Halved):
    def evaluation_weight(self, w, state):
        return 2 * w

for rule in (Halved, Elsewhere):
    opt = up.Optimizer({"updater": rule(), "ema": {"decay": 0.5}}, {"w": np.ones((2, 3), order="F")})
    opt.buffers["mean"] = np.ones(2)
    for step in range(2):
        opt.step({"w": np.arange(6.0).reshape(2, 3)})
        opt.save(f"{rule.__name__}{step}.ckpt")
"""


@pytest.mark.filterwarnings("ignore:.*has the trained weights")
def test_exporting_weights_needs_no_rule_unless_that_defines_them(run):
    python("-c", OWN, cwd=Path.cwd())
    gradient = np.arange(6.0).reshape(2, 3)
    for arguments, share in (
        (["convert", "Halved1.ckpt"], 1),
        (["convert", "--average", "Halved1.ckpt"], 0.625),
        (["average", "Halved0.ckpt", "Halved1.ckpt", "-o"], 0.75),
    ):
        run(*arguments, "out.safetensors", "--force")
        found = files.load_file("out.safetensors")
        assert (found["w"].tolist(), found["mean"].tolist()) == (
            (1 - share * gradient).tolist(),
            [1, 1],
        )
    assert "evaluated at other weights" in run(
        "convert", "Elsewhere1.ckpt", "no.safetensors", code=1
    )


def test_dtype_converts_from_the_master_and_to_one(run):
    opt = train(up.Optimizer(up.Adam(), random_arrays({"w": (40,)}, dtype="f4")), 2)
    opt.save("wide.ckpt")
    run("convert", "wide.ckpt", "narrow.ckpt", "--dtype", "BFloat16")
    narrow = up.load("narrow.ckpt")
    np.testing.assert_array_equal(narrow.params["w"], opt.params["w"].astype(BFLOAT16), strict=True)
    assert narrow.state.flat.tobytes() == opt.state.flat.tobytes() and narrow.step_count("w") == 2
    run("convert", "narrow.ckpt", "again.ckpt", "--dtype", "float32")
    assert "no differences" in run("diff", "wide.ckpt", "again.ckpt")
    run("convert", "narrow.ckpt", "out.safetensors", "--dtype", "float32")
    assert files.load_file("out.safetensors")["w"].tobytes() == opt.params["w"].tobytes()
    opt.params["w"] = 1e6
    opt.save("large.ckpt")
    for target in ("no.ckpt", "no.safetensors"):
        assert "beyond the range" in run(
            "convert", "large.ckpt", target, "--dtype", "float16", code=1
        )
        assert not Path(target).exists()


def stored(name, rate, scores, **options):
    opt, store = (
        up.Optimizer(up.Adam(learning_rate=rate), {"w": np.ones(2)}),
        up.Checkpoints(name, **options),
    )
    others = {f"a_long_metric_{x}": x for x in range(5)}
    for score in scores:
        store.save(train(opt, 1), metrics={**others, "accuracy": score, "loss": score})
    return store.paths()


def test_convert_takes_a_directorys_latest_or_its_best(run):
    paths = stored("a", 0.1, [0.2, 0.9, 0.1, 0.5], keep_best="accuracy", minimize=False)
    for flags, path in (([], paths[3]), (["--best"], paths[1])):
        run("convert", "a", "out.safetensors", "--force", *flags)
        assert "no differences" in run("diff", path, "out.safetensors")
    assert "no directory" in run("convert", paths[0], "no.ckpt", "--best", code=1)
    up.Checkpoints("b").save(up.load(paths[0]), metrics={"score": 1})
    assert "which metric" in run("convert", "b", "no.ckpt", "--best", code=1)


def test_inspect_and_plot_compare_runs_and_mark_the_best(run):
    stored("a", 0.1, [0.2, 0.9, 0.1], keep_best="accuracy", minimize=False)
    stored("b", 0.3, [0.4, 0.3, 0.25, 0.5])
    heading, *lines = run("inspect", "a").splitlines()
    assert heading.split()[6] == "accuracy" and [x[:13] for x in lines[:3]] == [
        "  save-000001", "* save-000002", "  save-000003",
    ]  # fmt: skip
    found = run("inspect", "a", "b", "--json")
    assert [(x["best"]["metric"], x["best"]["file"][-6:]) for x in found] == [
        ("accuracy", "2.ckpt"),
        ("loss", "3.ckpt"),
    ]
    shown = [x.split() for x in run("inspect", "a", "b").splitlines()]
    assert [x[1] for x in shown if x[:1] == ["b"]] == ["4", "3"]
    assert ["updater.learning_rate", "b", "0.1", "0.3"] in shown
    run("plot", "a", "b", "-o", "runs.svg")
    assert Path("runs.svg").read_text().count('id="best"') == 2
    for name in "xy":
        run("init", f"{name}.json")
    run("plot", "x.json", "y.json", "-o", "rates.svg")
    assert all(f"{name}.json: default" in Path("rates.svg").read_text() for name in "xy")


def trainer_folder(losses):
    """As Trainer writes its output, with each weight at the number of its step."""
    log, best = [], min(losses, key=losses.get)
    for step, loss in losses.items():
        (save := Path(f"out/checkpoint-{step}")).mkdir(parents=True)
        files.save_file({"fc.weight": np.full(2, step, np.float32)}, save / "model.safetensors")
        log += [
            {"step": step, "loss": 9.0, "learning_rate": 1 / step},
            {"step": step, "eval_loss": loss, "eval_runtime": 0.1},
        ]
        state = {"global_step": step, "epoch": step / 4, "log_history": log}
        state |= {"best_metric": losses[best], "best_model_checkpoint": f"old/checkpoint-{best}"}
        (save / "trainer_state.json").write_text(json.dumps(state))


def test_a_trainers_output_folder_is_a_run(run):
    trainer_folder({6: 3.0, 12: 1.0, 18: 2.0})
    found = run("inspect", "out", "--json")
    assert [(x["iteration"], x["metrics"]) for x in found["checkpoints"]][1:] == [
        (12, {"loss": 9, "eval_loss": 1}),
        (18, {"loss": 9, "eval_loss": 2}),
    ]
    assert "* checkpoint-12" in (shown := run("inspect", "out")) and "best eval_loss" in shown
    assert len(run("verify", "out", "--json")) == 3
    as_a_shell_lists = [f"out/checkpoint-{x}" for x in (12, 18, 6)]
    for expected, *arguments in [
        (18, "convert", "out"),
        (12, "convert", "out", "--best"),
        (15, "average", "out", "--last", 2, "-o"),
        (15, "average", *as_a_shell_lists, "--last", 2, "-o"),
    ]:
        run(*arguments, "w.safetensors", "--force")
        assert files.load_file("w.safetensors")["fc.weight"].tolist() == [expected] * 2
    assert "the average already" in run("convert", "out", "x.safetensors", "--average", code=1)
    pytest.importorskip("matplotlib")
    for runs in (["out"], ["out", "out"]):
        run("plot", *runs, "-o", "run.svg")
        assert 'id="best"' in Path("run.svg").read_text(encoding="utf-8")


def test_the_last_of_weights_without_an_iteration_are_refused(run):
    names = [folder(x, tensors(1)) for x in "ab"]
    assert "their iteration" in run("average", *names, "--last", 1, "-o", "x.safetensors", code=1)
    Path("a/trainer_state.json").write_text("{}")
    assert "global_step" in run("average", *names, "--last", 1, "-o", "x.safetensors", code=1)


def test_convert_fills_a_recipes_length_and_set_names_a_rate_that_it_leaves(run):
    files.save_file({"fc.weight": np.ones((2, 2), np.float32)}, "w.safetensors")
    with warnings.catch_warnings(action="default"):
        said = run(
            "init", "muon.json", "--recipe", "muon", "--set", "updater.learning_rate.peak=0.1"
        )
    assert "groups.0.updater.learning_rate is another" in said
    arguments = "convert", "w.safetensors", "run.ckpt", "--config", "muon.json"
    assert "--steps" in run(*arguments, code=1)
    run(*arguments, "--steps", 50)
    assert up.load("run.ckpt").config == up.TrainingConfig.load("muon.json").for_steps(50)
