import json
import math

import jsonschema
import numpy as np
import pytest
from helpers import ROOT, python, train
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

import updaters as up
from updaters.config.schema import ROOTS, json_schema

ADAM = {"type": "Adam"}
SHIPPED = sorted((ROOT / "config").glob("*.json"))


def adam(**fields):
    return {"updater": {"type": "Adam", **fields}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (adam(learning_rte=1), "updater.learning_rte: .*Did you mean 'learning_rate'"),
        (adam(lr=1), "Did you mean 'learning_rate'"),
        ({"type": "Adamm"}, "type: 'Adamm' .*Did you mean 'Adam'"),
        ({"type": "RMSprop"}, "'RmsProp' .* 'TorchRMSprop'"),
        ({"type": ["Adam"]}, "not a registered"),
        ({"updater": {"beta1": 0.9}}, "updater.type: .*needs this field"),
        ({"updator": ADAM}, "Did you mean 'updater'"),
        ('{"type": "Adam", "beta1": 0.9, "beta1": 0.8}', "'beta1' is repeated"),
        ('{"type": "Adam",\n}', "line [12]"),
        ("[]", "expected an object"),
        ("examples/digits.json", "TrainingConfig.load"),
        (adam() | {"clip": 1.0}, 'clip: expected an object such as {"type": "GlobalNorm"'),
        (adam() | {"groups": {"match": "*", "learning_rate": 1}}, 'inside "updater"'),
        (adam(weight_decay=0.1), "AdamW"),
        ({"type": "Nesterovs", "momentum": {"type": "Fixed", "value": 9}}, "below 1"),
        (
            adam(
                learning_rate={
                    "type": "Sequence",
                    "schedule_type": "epoch",
                    "boundaries": [],
                    "schedules": [{"type": "Linear", "initial_value": 1, "steps": 5}],
                }
            ),
            "would count iterations",
        ),
        (adam(learning_rate=True), "updater.learning_rate: expected a number, got True"),
        (adam(learning_rate=None), "expected a number, got None"),
        (adam(learning_rate="0,001"), "expected a number, got '0,001'"),
        (adam(learning_rate=math.nan), "must be finite and at least 0, got nan"),
        (adam(learning_rate=-1), "at least 0, got -1"),
        (adam(learning_rate=lambda step: 1), "callable.*register"),
        (adam(beta1=1), "updater.beta1: must be at least 0 and below 1, got 1"),
        (adam(beta2=False), "updater.beta2: expected a number"),
        (adam(learning_rate={"type": "Map", "values": {"1": 1}}), "values: .*step 0"),
        (adam(learning_rate={"type": "Map", "values": {"0": 1, "00": 2}}), "twice"),
        (adam(learning_rate={"type": "Map", "values": {"0": -1}}), "values.0: must be greater"),
        (adam(learning_rate={"type": "Linear", "initial_value": 1, "steps": 1.5}), "whole number"),
        (
            adam(
                learning_rate={
                    "type": "WarmupCosine",
                    "peak": 1,
                    "warmup_steps": 9,
                    "total_steps": 9,
                }
            ),
            "below total_steps",
        ),
        (
            adam() | {"groups": [{"match": "*", "updater": {"weight_decay": 0}}]},
            r"groups\[0\].updater.weight_decay: Adam has no such",
        ),
        (adam() | {"groups": [{"frozen": True}]}, "needs match, ndim or role"),
        (adam() | {"groups": [{"match": "*", "clip": None}]}, "null is ambiguous"),
        (adam() | {"plateau": {"learning_rate": 1}}, "plateau.learning_rate"),
        (adam() | {"plateau": {"decay_factor": 2}}, "plateau.decay_factor"),
        (adam() | {"plateau": {"window_size": 2, "metrics_window": [1]}}, "window_size"),
        ({"type": "AdagradDA", "initial_accumulator": 0}, "greater than 0"),
        ({"@class": "os.system"}, "not a DL4J class"),
        (
            adam(learning_rate={"@class": "org.nd4j.linalg.schedule.RampSchedule"}),
            "without its fields",
        ),
        pytest.param("[" * 100_000, "nests deeper", id="deep"),
        pytest.param(" " * 2**23, "larger than the limit", id="large"),
    ],
)
def test_a_fault_is_named_with_its_place(config, message):
    with pytest.raises(up.ConfigError, match=message):
        up.TrainingConfig.parse(config)


def test_all_faults_are_reported_together():
    config = adam(beta1=2, learning_rate={"type": "Step", "step": 0}) | {
        "groups": [{"match": "*", "frozn": True, "updater": {"beta2": 5}}],
        "on_nonfinite": "panic",
    }
    with pytest.raises(up.ConfigError, match="7 problems") as caught:
        up.TrainingConfig.parse(config)
    for place in (
        "beta1",
        "rate.step",
        "decay_rate",
        "[0].frozn",
        "[0].updater.beta2",
        "on_nonfinite",
    ):
        assert f"{place}: " in str(caught.value)


def test_constructors_raise_our_error_and_configs_are_frozen():
    with pytest.raises(up.ConfigError, match="Adam: beta1"):
        up.Adam(beta1=-1)
    with pytest.raises(up.ConfigError, match="frozen.*replace"):
        up.Adam().beta1 = 0.5
    with pytest.raises(TypeError):
        up.Map(values={0: 1}).values[0] = 2


JSON_TEXT = (
    '{\n"$schema": "x", "updater": {"type": "adam", "learning_rate": "1e-3"},\n"accumulate": 2.0}\n'
)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", JSON_TEXT),
        ("a.TOML", '# rate\naccumulate = 2\n[updater]\ntype = "ADAM"\nlearning_rate = 1e-3\n'),
        ("a.yml", "accumulate: 2  # calls\nupdater:\n  type: Adam\n  learning_rate: 1e-3\n"),
    ],
)
def test_files_load_as_people_save_them(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert up.TrainingConfig.load(tmp_path / name) == up.TrainingConfig(
        updater=up.Adam(), accumulate=2
    )


def test_text_may_begin_with_a_byte_order_mark():
    assert up.UpdaterConfig.parse('\ufeff{"type": "Adam"}') == up.Adam()


def yaml_bomb(entry):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{i + 1}: &a{i + 1} {entry.replace('@', f'*a{i}')}\n" for i in range(25)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("type: Adam\nbeta1: 0.9\nbeta1: 0.8\n", "repeated"),
        ("type: !!python/object/apply:os.getpid []\n", "not valid YAML"),
        ("groups:\n- match: *.bias\n", "quotes"),
        ("&a [*a]", "nests deeper"),
        (yaml_bomb("[@, @, @, @]"), "limit"),
        (
            yaml_bomb("{<<: [@, @, @, @]}") + "type: none",
            "(limit|'none')",
        ),  # newer PyYAML folds them
    ],
    ids=["repeat", "code", "star", "cycle", "aliases", "merges"],
)
def test_bad_yaml_is_refused_with_the_file_name(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(up.ConfigError, match=f"(?s)a.yaml: .*{message}"):
        up.TrainingConfig.load(tmp_path / "a.yaml")


KEYS = st.sampled_from(
    [
        "type",
        "updater",
        "groups",
        "match",
        "clip",
        "learning_rate",
        "values",
        "@class",
        "plateau",
        "ema",
        "0",
        "self",
    ]
)
LEAVES = (
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["Adam", "Map", "*"])
)
TREES = st.recursive(
    LEAVES, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x, max_size=4)
)


@given(st.dictionaries(KEYS, TREES, max_size=2), st.dictionaries(KEYS, TREES, max_size=2))
def test_any_data_parses_and_round_trips_or_is_a_config_error(top, group):
    try:
        config = up.TrainingConfig.parse(adam() | {"groups": [{"match": "*"} | group]} | top)
    except up.ConfigError:
        return
    assert up.TrainingConfig.parse(config.to_json()) == config


def test_infinity_survives_strict_json():
    config = up.TrainingConfig(updater=up.Sgd(), clip=up.GlobalNorm(max_norm=math.inf))
    data = json.loads(config.to_json(), parse_constant=pytest.fail)
    assert up.TrainingConfig.parse(data).clip.max_norm == math.inf
    jsonschema.validate(data, json_schema("training"))


def test_a_partial_updater_is_saved_with_only_its_own_fields():
    config = up.TrainingConfig.parse(
        adam() | {"groups": [{"match": "a", "updater": {"beta1": "0.5"}}]}
    )
    assert config.to_dict()["groups"][0]["updater"] == {"beta1": 0.5}
    assert config.model_dump() == config.to_dict()


def test_groups_apply_in_order_and_change_only_what_they_set():
    groups = [
        {"match": "head.*", "updater": {"type": "Nesterovs"}, "learning_rate_scale": 0.5},
        {"match": "head.*", "ndim": 1, "updater": {"momentum": 0.5}},
        {"match": ["embed.t*", "embed.b*"], "frozen": True},
        {"match": "embed.bias", "frozen": False},
        {"match": "absent", "optional": True},
    ]
    shapes = {"embed.table": (2, 2), "embed.bias": 2, "head.weight": (2, 2), "head.bias": 2}
    opt = up.Optimizer(adam() | {"groups": groups}, {n: np.ones(s) for n, s in shapes.items()})
    assert [place.frozen for place in opt.layout.values()] == [True, False, False, False]
    assert opt.layout["head.weight"].updater == up.Nesterovs()
    assert opt.layout["head.bias"].updater == up.Nesterovs(momentum=0.5)
    assert [opt.learning_rate(name) for name in shapes] == [0, 1e-3, 0.05, 0.05]


def test_faults_that_need_the_model_are_reported_together_when_it_is_known():
    groups = [
        {"match": "haed.bias", "frozen": True},
        {"match": "head.*", "updater": {"type": "Nesterovs"}},
        {"match": "*.bias", "updater": {"beta1": 0.5}},
    ]
    with pytest.raises(
        up.ConfigError, match=r"(?s)groups\[0\].*'head.bias'.*groups\[2\].updater.beta1"
    ):
        up.Layout(adam() | {"groups": groups}, {"head.bias": 2})


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (up.Polynomial(initial_value=5, end_value=1, steps=4, power=2), [5, 3.25, 2, 1.25, 1, 1]),
        (
            up.WarmupStableDecay(peak=4, warmup_steps=2, decay_steps=2, total_steps=5),
            [0, 2, 4, 4, 2, 0, 0],
        ),
        (up.OneCycle(peak=1, total_steps=1, initial_divisor=2, final_divisor=5), [0.1, 0.1]),
        (up.Sigmoid(initial_value=1, gamma=-1000, step_size=1), [1, 0.5, 0]),
        (
            up.Sequence(
                schedule_type="epoch",
                schedules=[
                    up.Fixed(value=9),
                    up.Exponential(initial_value=4, gamma=0.5, schedule_type="EPOCH"),
                ],
                boundaries=[1],
            ),
            [9, 9, 4, 4, 2, 2],
        ),
    ],
)
def test_schedules_without_a_recorded_peer(schedule, expected):
    assert [schedule.value_at(i, i // 2) for i in range(len(expected))] == expected


def test_dl4j_json_for_regularization_and_normalization():
    fixed = {"@class": "org.nd4j.linalg.schedule.FixedSchedule", "value": 0.1}
    decay = {
        "@class": "org.nd4j.linalg.learning.regularization.WeightDecay",
        "coeff": fixed,
        "applyLR": False,
    }
    assert up.Regularization.parse(decay) == up.WeightDecay(coefficient=0.1, apply_lr=False)
    assert up.Regularization.parse(decay).to_dl4j() == decay
    clip = {"gradientNormalization": "ClipL2PerLayer", "gradientNormalizationThreshold": 2.0}
    assert up.Clip.parse(clip) == up.ClipL2PerLayer(threshold=2)
    assert up.Clip.parse(clip).to_dl4j() == clip
    assert up.UpdaterConfig.parse({"@class": "org.nd4j.linalg.learning.config.Adam"}) == up.Adam()
    for foreign in (up.AdamW(), up.Adam(epsilon_mode="corrected"), up.GlobalNorm(max_norm=1)):
        with pytest.raises(up.ConfigError, match="DL4J"):
            foreign.to_dl4j()


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_a_shipped_config_fits_the_schema_and_trains(file):
    config = up.TrainingConfig.load(file)
    for data in (json.loads(file.read_text()), config.to_dict()):
        jsonschema.validate(data, json_schema("training"))
    opt = train(
        up.Optimizer(config.for_steps(8), {"fc.weight": np.ones((3, 2)), "fc.bias": np.ones(3)}), 8
    )
    assert (opt.params.flat != 1).all()


@pytest.mark.parametrize("root", ROOTS)
def test_the_schema_files_are_current_and_describe_every_field(root):
    schema = json.loads((ROOT / "schemas" / f"{root}.schema.json").read_text())
    assert schema == json_schema(root), "run `make schemas`"
    jsonschema.Draft202012Validator.check_schema(schema)
    for name, definition in schema["$defs"].items():
        for field, about in definition.get("properties", {}).items():
            assert about.get("description"), (name, field)


@pytest.mark.parametrize(
    "config", [adam(beta1=1), adam(beta=0.5), adam(learning_rate={"type": "Step"})]
)
def test_the_schema_refuses_what_the_parser_does(config):
    assert not jsonschema.Draft202012Validator(json_schema("training")).is_valid(config)


def test_parsing_and_loading_import_nothing_heavy(path):
    up.Optimizer(ADAM, {"w": np.ones(2)}).save(path)
    python(
        "-c",
        "import sys, updaters as up; up.TrainingConfig.load('examples/digits.json')\n"
        f"up.load({str(path)!r})\n"
        "assert not {'numba', 'torch', 'ml_dtypes'} & sys.modules.keys()",
    )


def test_a_list_that_is_too_short_is_refused_and_a_bad_item_is_reported_once():
    class Blend(up.Sgd):
        shares: tuple[float, ...] = Field((0.5, 0.5), min_length=2)

    with pytest.raises(up.ConfigError, match="shares: .*at least 2"):
        Blend(shares=[1.0])
    with pytest.raises(up.ConfigError, match=r"^Group: match\[0\]: "):
        up.Group(match=1)


def branching(depth):
    return {
        "type": "Sequence",
        "boundaries": [],
        "schedules": [branching(depth - 1) if depth else 1] * 9,
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"groups": [1] * 200_000},
        {"groups": [{"match": "*", "updater": {"type": "Adamm"}}] * 100_000},
        {"groups": [{"match": "*", "updater": {"betta": 1}}] * 100_000},
        {"groups": [{"ndim": ["x"] * 200_000}]},
        {"updater": {"type": "Sgd", "learning_rate": branching(4)}},
        {
            "updater": {
                "type": "Sgd",
                "learning_rate": {"type": "Map", "values": dict.fromkeys(range(200_000))},
            }
        },
        dict.fromkeys(map(str, range(200_000))),
    ],
    ids=["items", "types", "changes", "numbers", "nested", "map", "keys"],
)
def test_checking_stops_once_there_are_more_faults_than_are_shown(fields, monkeypatch):
    made, make = [], up.ConfigError.__init__
    monkeypatch.setattr(up.ConfigError, "__init__", lambda *x: made.append(1) or make(*x))
    with pytest.raises(up.ConfigError, match="over 50 problems") as caught:
        up.TrainingConfig.parse({"updater": {"type": "Sgd"}} | fields)
    assert len(made) < 3000 and len(str(caught.value)) < 60_000


def test_a_fault_far_down_a_list_has_its_own_index():
    with pytest.raises(up.ConfigError, match=r"ndim\[120\]: expected a whole"):
        up.Group(ndim=[1] * 120 + ["x"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.toml", ".".join(['"a.b"', "c"] * 4000) + " = 1", "nests deeper"),
        ("c.toml", f"type = '{'a.' * 99}' # {'b.' * 99}", "not a registered"),
        ("c.yaml", "type: Sgd\nlearning_rate: !!timestamp x", "does not fit its tag"),
        ("c.yaml", "type: Sgd\nlearning_rate: !!bool x", "does not fit its tag"),
    ],
    ids=["deep key", "dots in text", "timestamp", "bool"],
)
def test_a_file_that_trips_its_parser_gets_our_error(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(up.ConfigError, match=message):
        up.TrainingConfig.load(tmp_path / name)
