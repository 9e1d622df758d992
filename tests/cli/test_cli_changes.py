"""Writing and changing configs and checkpoints from the terminal."""

import json
import re

import jsonschema
import ml_dtypes
import numpy as np
import pytest
from helpers import RECORDED, ROOT, RULES, fingerprint, random_arrays, train

import updaters as up
from updaters.interop import dl4j

SHAPES = {"fc.weight": (3, 2), "fc.bias": (3,), "scale": ()}
ZIP = RECORDED / "dl4j-runs" / "mlp_float32.zip"
pytestmark = pytest.mark.filterwarnings("always::updaters.UpdatersWarning")
CHOICES = [
    *(("--rule", name) for name in RULES),
    *(("--schedule", name) for name in up.Schedule.registered()),
]


def test_the_version(run):
    assert run("--version") == f"updaters {up.__version__}\n"


@pytest.mark.parametrize("choice", CHOICES, ids=lambda choice: choice[1])
def test_every_starter_trains(run, choice):
    run("init", *choice)
    config = up.TrainingConfig.load("config.json")
    assert f'"type": "{choice[1]}"' in config.to_json()
    assert train(up.Optimizer(config, random_arrays({"w": (3, 2)})), 2).iteration == 2


def test_a_starter_fits_the_schema_beside_it_and_is_not_replaced(run, tmp_path):
    (tmp_path / "a").mkdir()
    run("init", "a/c.json", "--rule", "lion", "--schedule", "WarmupCosine", "--steps", 200)
    data = json.loads((tmp_path / "a" / "c.json").read_text())
    jsonschema.validate(data, json.loads((tmp_path / "a" / data["$schema"]).read_text()))
    rate = up.WarmupCosine(peak=1e-4, warmup_steps=10, total_steps=200)
    assert up.TrainingConfig.parse(data).updater == up.Lion(learning_rate=rate)
    assert "--force" in run("init", "a/c.json", code=1)
    run("init", "c.yaml", "--set", "updater.epsilon=1e-10")
    assert up.TrainingConfig.load("c.yaml").updater == up.AdamW(epsilon=1e-10)


def test_the_list_has_each_type_with_its_defaults(run):
    shown = run("init", "--list")
    assert all(f"\n{name}:" in shown for _, name in CHOICES)
    assert "Nesterovs: learning_rate=0.1 momentum=0.9" in shown


def test_set_takes_json_or_text(run):
    run("init")
    settings = [
        "updater.type=lion",
        "groups[0].match=*.b=c",
        "groups.0.frozen=True",
        'ema={"decay": 0.5}',
        "accumulate = 2",
    ]
    found = run("check", "config.json", "--json", *(f"--set={x}" for x in settings))
    expected = up.TrainingConfig(
        updater=up.Lion(learning_rate=1e-3),
        groups=[{"match": "*.b=c", "frozen": True}], ema={"decay": 0.5}, accumulate=2,
    )  # fmt: skip
    assert found == expected.to_dict()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "--set", "accumulate"], "PATH=VALUE"),
        (["init", "--set", "ema={decay: 1}"], "not valid JSON"),
        (["init", "--set", "updater.lr=1"], "Did you mean 'learning_rate'"),
        (["init", "--rule", "AdaDelta", "--schedule", "Linear"], "no learning rate"),
        (["init", "c.toml"], "ends in one of .json"),
        (["convert", ZIP, "a.ckpt", "--set", "groups.99.frozen=true"], "expected an index"),
    ],
)
def test_bad_input_writes_nothing(run, tmp_path, arguments, message):
    assert message in run(*arguments, code=1)
    assert not [*tmp_path.iterdir()]


def test_a_checkpoint_or_a_zip_gives_its_config(run, path):
    up.Optimizer(up.Lion(), random_arrays(SHAPES)).save(path)
    assert run("check", path, "--json")["updater"] == up.Lion().to_dict()
    assert run("check", ZIP, "--json") == dl4j.load(ZIP).config.to_dict()


def test_convert_gives_a_run_another_config_as_a_restore_would(run, path):
    config = up.TrainingConfig(updater=up.AdamW(), ema={})
    train(up.Optimizer(config, random_arrays(SHAPES)), 3).save(path, extra={"seed": 1})
    assert run("convert", path, "b.ckpt", "--set", "updater.beta1=0.8") == "wrote b.ckpt\n"
    expected = up.Optimizer(config.replace(updater=up.AdamW(beta1=0.8)), random_arrays(SHAPES))
    expected.restore(path, config="current")
    assert fingerprint(train(up.load("b.ckpt"), 2)) == fingerprint(train(expected, 2))
    assert up.load("b.ckpt").extra == {"seed": 1}


def test_convert_says_what_the_new_config_changes(run, path):
    opt = train(up.Optimizer({"updater": up.Adam(), "ema": {}}, random_arrays(SHAPES)), 3)
    opt.set_learning_rate(0.5)
    opt.save(path)
    run("init", "--rule", "Lion")
    assert "--drop ema" in run("convert", path, "b.ckpt", "--config", "config.json", code=1)
    shown = run("convert", path, "b.ckpt", "--config", "config.json", "--drop", "ema")
    for words in ("no use for the state", "from 0.5 to 0.0001"):
        assert words in shown
    assert up.load("b.ckpt").learning_rate("scale") == 1e-4


def test_convert_gives_a_zip_another_config(run):
    run("init", "--rule", "Nesterovs")
    run("convert", ZIP, "b.zip", "--config", "config.json")
    before, after = dl4j.load(ZIP), dl4j.load("b.zip")
    assert {x.updater for x in after.layout.values()} == {up.Nesterovs()}
    assert (after.iteration, after.params.flat.tolist()) == (5, before.params.flat.tolist())


def saved_steps(config, dtype=float):
    params = {name: x.astype(dtype) for name, x in random_arrays(SHAPES).items()}
    opt, store = up.Optimizer(config, params), up.Checkpoints("run")
    return [up.load(store.save(train(opt, 2))) for _ in range(4)]


def test_average_has_the_mean_weights_and_the_latest_state(run):
    steps = saved_steps(up.Adam(learning_rate=0.1))
    run("average", "run", "--last", 3, "-o", "mean.ckpt")
    mean = up.load("mean.ckpt")
    np.testing.assert_allclose(
        mean.params.flat, np.mean([x.params.flat for x in steps[1:]], 0), 1e-14
    )
    assert (mean.iteration, mean.state.flat.tolist()) == (8, steps[-1].state.flat.tolist())


def test_the_last_files_are_those_of_the_latest_iterations(run):
    opt = up.Optimizer(up.Sgd(), {"w": 0.0})
    for opt.iteration in (8, 9, 10):
        opt.params["w"] = opt.iteration
        opt.save(f"step{opt.iteration}.ckpt")
    run("average", "step10.ckpt", "step8.ckpt", "step9.ckpt", "--last", 2, "-o", "mean.ckpt")
    assert up.load("mean.ckpt").params["w"] == 9.5


@pytest.mark.parametrize(
    "config",
    [up.ScheduleFreeAdamW(learning_rate=0.1), {"updater": up.Sgd(), "ema": {"decay": 0.5}}],
)
def test_the_evaluation_weights_are_averaged_too(run, config):
    expected = np.mean([x.evaluation_params().flat for x in saved_steps(config)], 0)
    run("average", "run", "-o", "mean.ckpt")
    np.testing.assert_allclose(up.load("mean.ckpt").evaluation_params().flat, expected, 1e-12)


def test_a_master_follows_the_average(run):
    steps = saved_steps(up.Sgd(learning_rate=0.5), ml_dtypes.bfloat16)
    run("average", "run", "-o", "mean.ckpt")
    mean = up.load("mean.ckpt")
    mean.step()  # of zeros, which writes the master's value
    expected = np.mean([x.params.flat.astype(float) for x in steps], 0)
    np.testing.assert_allclose(
        mean.params.flat.astype(float), expected, atol=2**-7 * abs(expected).max()
    )


def test_average_matches_by_name_in_any_order_and_refuses_another_model(run):
    first, second = random_arrays(SHAPES), random_arrays(SHAPES, seed=1)
    up.Optimizer(up.Sgd(), first).save("a.ckpt")
    up.Optimizer(up.Adam(), {x: np.array(second[x], order="F") for x in reversed(SHAPES)}).save(
        "b.ckpt"
    )
    run("average", "a.ckpt", "b.ckpt", "-o", "mean.ckpt")
    for name, values in up.load("mean.ckpt").params.items():
        np.testing.assert_allclose(values, (first[name] + second[name]) / 2, 1e-14)
    up.Optimizer(up.Sgd(), first | {"fc.bias": np.ones(4)}).save("c.ckpt")
    assert "'fc.bias' is (3,) there, and (4,) here" in run(
        "average", "a.ckpt", "c.ckpt", "-o", "x.ckpt", code=1
    )
    with pytest.warns(up.UpdatersWarning, match="diverged"):
        up.Optimizer(up.Sgd(), first | {"scale": np.array(np.nan)}).save("d.ckpt")
    assert "non-finite weights in 'scale'" in run(
        "average", "a.ckpt", "d.ckpt", "-o", "x.ckpt", code=1
    )


def test_a_torch_models_statistics_are_averaged_and_exported(run):
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    load_file = pytest.importorskip("safetensors.torch").load_file
    optimizer = ut.Optimizer(model := torch.nn.BatchNorm1d(2), up.Sgd())
    for name, value in (("a", 1), ("b", 4)):
        for tensor in model.state_dict().values():
            tensor.fill_(value)
        optimizer.save(f"{name}.ckpt")
        run("convert", f"{name}.ckpt", f"{name}.safetensors")
    run("average", "a.ckpt", "b.ckpt", "-o", "mean.ckpt")
    optimizer.restore("mean.ckpt")
    assert [x.max().item() for x in model.state_dict().values()] == [2.5, 2.5, 2.5, 2.5, 4]
    run("average", "a.safetensors", "b.safetensors", "-o", "mean.safetensors")
    torch.testing.assert_close(load_file("mean.safetensors"), dict(model.state_dict()))


def test_a_mask_that_is_infinite_in_one_file_stays_so(run):
    config = {"updater": up.Sgd(), "groups": [{"match": "mask", "frozen": True}]}
    for name, mask in (("a", [-np.inf, -np.inf, 0.1]), ("b", [0, -np.inf, 0.1])):
        up.Optimizer(config, {"mask": np.array(mask)}).save(f"{name}.ckpt")
    run("average", "a.ckpt", "b.ckpt", "-o", "mean.ckpt")
    assert up.load("mean.ckpt").params["mask"].tolist() == [-np.inf, -np.inf, 0.1]


def test_convert_keeps_the_gradients_that_are_waiting(run, path):
    config = up.TrainingConfig(updater=up.Adam(), accumulate=3)
    train(up.Optimizer(config, random_arrays(SHAPES)), 2).save(path)
    assert "2 accumulated gradients" in run("convert", path, "b.ckpt", "--set=accumulate=2", code=1)
    run("convert", path, "b.ckpt", "--set=accumulate=4")
    expected = train(up.Optimizer(config.replace(accumulate=4), random_arrays(SHAPES)), 4)
    assert fingerprint(train(up.load("b.ckpt"), 2, start=2)) == fingerprint(expected)


def test_files_without_their_frozen_weights_are_averaged_changed_and_exported(run):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    groups = [{"match": "fc.weight", "frozen": True}]
    config = up.TrainingConfig(updater=up.Adam(learning_rate=0.1), groups=groups)
    opt, biases = up.Optimizer(config, random_arrays(SHAPES)), []
    with up.Checkpoints("run", frozen=False, every_iterations=1, background=True) as store:
        for _ in range(3):
            store.maybe_save(train(opt, 1))
            biases.append(opt.params["fc.bias"].copy())
    run("average", "run", "-o", "mean.ckpt")
    run("convert", "mean.ckpt", "b.ckpt", "--set", "updater.beta1=0.5")
    assert "stay frozen" in run("convert", "b.ckpt", "c.ckpt", "--set=groups=[]", code=1)
    run("convert", "b.ckpt", "b.safetensors")
    assert load_file("b.safetensors").keys() == {"fc.bias", "scale"}

    again = up.Optimizer(config, random_arrays(SHAPES))
    assert store.restore_latest(again) and fingerprint(again) == fingerprint(opt)
    again.restore("b.ckpt", config="saved")
    np.testing.assert_allclose(again.params["fc.bias"], np.mean(biases, 0), 1e-14)
    assert (again.params["fc.weight"] == opt.params["fc.weight"]).all()
    opt.params["fc.weight"] += 1
    store.save(opt)
    assert "checksum" in run("average", "run", "-o", "x.ckpt", code=1)


def test_a_recipe_is_written_and_checked_on_a_model(run, path):
    shapes = {f"blocks.{i}.{x}.weight": (4, 4) for i in range(3) for x in ("up", "down")}
    up.Optimizer(up.Sgd(), random_arrays(shapes | {"head.weight": (2, 4)}, dtype=np.float32)).save(
        path
    )
    run("init", "muon.json", "--recipe", "Muon")
    assert up.TrainingConfig.load("muon.json") == up.TrainingConfig.load(
        ROOT / "config" / "muon.json"
    )
    assert run("check", "muon.json", "--model", path, "--json")["rules"] == {
        "Muon": {"parameters": 6, "values": 96, "state_bytes": 96 * 4},
        "AdamW": {"parameters": 1, "values": 8, "state_bytes": 2 * 8 * 4},
    }
    assert re.search(
        r"blocks\.\*\.up\.weight x3 .* matrix .* Muon", run("check", "muon.json", "--model", path)
    )
    assert "expected one of" in run("init", "x.json", "--recipe", "moon", code=1)
