import hashlib
import json
import warnings
import zipfile

import numpy as np
import pytest
from dl4j_files import (
    CASES,
    CUSTOM,
    EXPECTED,
    MODELS,
    RUNS,
    SHIFTED,
    altered,
    configuration,
    load_quietly,
    needs_models,
    replay,
    vector,
    with_other_constraints,
)
from helpers import case_name, fingerprint, train

import updaters as up
from updaters.interop import dl4j
from updaters.training.run import run_of

ENTRIES = ("coefficients.bin", "updaterState.bin")
MLP = RUNS / "mlp_blocks.zip"
CAPSULES = RUNS / "capsules.zip"


def dotted(name):
    return ".".join(name.rsplit("_", 1))


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_a_recorded_run_is_continued_and_handed_back(case, tmp_path, path):
    source, after = RUNS / f"{case['name']}.zip", RUNS / f"{case['name']}_after.zip"
    if case["name"] == SHIFTED:
        with pytest.warns(up.UpdatersWarning, match="layer '.*shifts"):
            opt = dl4j.load(source)
    else:
        opt = dl4j.load(source)
    assert (opt.iteration, opt.epoch) == (case["iteration"], case["epoch"])
    assert len(opt.layout) == len(case["params"])
    for parameter in case["params"]:
        expected = vector(source, ENTRIES[0])[parameter["flat_index"]]
        values = opt.params[dotted(parameter["name"])]
        np.testing.assert_array_equal(values.ravel(), expected)
        row = [1, values.size] if values.ndim == 1 else None  # how DL4J holds most vectors
        assert parameter["shape"] in (list(values.shape), row)
    dl4j.save(opt, tmp_path / "same.zip")
    assert all(
        vector(tmp_path / "same.zip", e).tobytes() == vector(source, e).tobytes() for e in ENTRIES
    )
    if case["name"] == SHIFTED:
        return

    if change := case.get("set_learning_rate"):
        opt.set_learning_rate(change["value"], match=f"{change['layer']}.*")
    replay(opt, case["steps"]).save(path)
    dl4j.save(up.load(path), out := tmp_path / "out.zip")
    for entry in ENTRIES:
        tolerance = 1e-6 if case["dtype"] == "FLOAT" else 1e-14
        np.testing.assert_allclose(vector(out, entry), vector(after, entry), rtol=0, atol=tolerance)
    ours, theirs = dl4j.load(out), dl4j.load(after)
    assert (ours.config, ours.iteration, ours.epoch) == (
        theirs.config,
        theirs.iteration,
        theirs.epoch,
    )
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(out) as new:
        others = set(old.namelist()) - {"configuration.json", *ENTRIES}
        assert all(old.read(name) == new.read(name) for name in others)


@needs_models
@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_from_dl4js_authors_matches_and_round_trips(name, tmp_path):
    expected, opt = EXPECTED[name], load_quietly(MODELS / name, layers=CUSTOM)
    assert hashlib.sha256(opt.params.flat).hexdigest() == expected["params_sha256"]
    assert (opt.iteration, opt.epoch, opt.layout.state_size) == tuple(
        expected[key] for key in ("iteration", "epoch", "state_size")
    )
    assert opt.state.flat.dtype == ("f8" if expected["dtype"] == "DOUBLE" else "f4")
    assert list(opt.layout) == [dotted(parameter["name"]) for parameter in expected["params"]]
    stored, offsets = vector(MODELS / name, ENTRIES[1]), {}
    for parameter, place in zip(expected["params"], opt.layout.values(), strict=True):
        offsets[parameter["name"]] = parameter["offset"]
        assert (list(place.shape), place.params.start) == (parameter["shape"], parameter["offset"])
        assert opt.params[place.name].flags[parameter["order"].upper()]
        assert place.updater.type == parameter["updater"]
        assert opt.learning_rate(place.name) == parameter["learning_rate"]
        settings = run_of(opt).layout[place.name].settings
        penalties = [
            (p.type, p.coefficient, getattr(p, "apply_lr", None)) for p in settings.regularization
        ]
        assert penalties == [
            (p["type"].removesuffix("Regularization"), p["coefficient"], p.get("applyLR"))
            for p in parameter["regularization"]
        ]
        clip = settings.clip
        assert (clip.type if clip else "None") == (parameter["gradient_normalization"] or "None")
    for block in expected["blocks"] if expected["has_updater_state"] else ():
        keys, length = block["state_keys"], block["param_end"] - block["param_start"]
        for member in block["params"]:
            place, into = opt.layout[dotted(member)], offsets[member] - block["param_start"]
            size = place.params.stop - place.params.start
            for k, key in enumerate(keys):
                start = block["state_start"] + k * length + into
                if expected["dl4j_version"] < "0.9":
                    start = block["state_start"] + len(keys) * into + k * size
                np.testing.assert_array_equal(
                    opt.state.flat[place.slots[key.lower()]], stored[start : start + size]
                )

    dl4j.save(opt, tmp_path / "once.zip")
    again = load_quietly(tmp_path / "once.zip", layers=CUSTOM)
    dl4j.save(again, tmp_path / "twice.zip")
    assert (tmp_path / "once.zip").read_bytes() == (tmp_path / "twice.zip").read_bytes()
    assert again.config == opt.config
    if expected["has_updater_state"]:
        assert fingerprint(again) == fingerprint(opt)


@needs_models
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("Cnn3dSynthetic", 1e-7), ("MLPMoon", 1e-6), ("RnnCsvSequenceClassification1", 5e-5)],
)
def test_training_reaches_dl4js_own_result(name, tolerance):
    opt = dl4j.load(MODELS / f"{name}_Model_RANDOM_INIT_UNTRAINED.zip")
    oracle = np.load(MODELS / "oracles" / f"{name}.npz")
    for gradient, batch_size in zip(oracle["gradient_sums"], oracle["batch_sizes"], strict=True):
        opt.grads.flat = gradient
        opt.step(batch_size=batch_size)
    np.testing.assert_allclose(opt.params.flat, oracle["params_after"], rtol=0, atol=tolerance)


def with_config(tmp_path, edit, source=MLP):
    edit(config := configuration(source))
    return altered(source, tmp_path / "edited.zip", {"configuration.json": json.dumps(config)})


def test_a_graph_without_a_stored_order_is_sorted_as_dl4j_does(tmp_path):
    source = RUNS / "graph_branches.zip"
    edited = with_config(tmp_path, lambda config: config.pop("topologicalOrderStr"), source)
    assert list(dl4j.load(edited).layout) == list(dl4j.load(source).layout)


def test_an_unknown_layer_is_named_and_the_caller_can_describe_it(tmp_path):
    edited = with_config(tmp_path, lambda c: c["confs"][0]["layer"].update({"@class": "my.Fancy"}))
    with pytest.raises(up.CheckpointError, match="layer '0'.*'Fancy' is unknown"):
        dl4j.load(edited)
    for layers in ({"Fancy": "DenseLayer"}, {"0": {"W": (3, 2), "b": ((2,), "c")}}):
        opt = dl4j.load(edited, layers=layers)
        assert fingerprint(opt) == fingerprint(dl4j.load(MLP))
        dl4j.save(opt, tmp_path / "out.zip")


@pytest.mark.parametrize(
    ("part", "edit"),
    [
        ("line_search", lambda conf: conf.update(optimizationAlgo="LBFGS")),
        ("step_function", lambda conf: conf.update(stepFunction={"default": {}})),
        ("constraints", lambda conf: conf["layer"].update(constraints=[{"maxNorm": 1}])),
    ],
)
def test_a_network_that_needs_what_we_lack_converts_and_does_not_step(tmp_path, path, part, edit):
    edited = with_config(tmp_path, lambda c: edit(c["confs"][2]))
    dl4j.load(edited).save(path)
    for opt in (dl4j.load(edited), up.load(path)):
        dl4j.save(opt, tmp_path / "out.zip")
        for call in (opt.step, lambda opt=opt: opt.updater("2")):
            with pytest.raises(up.ConfigError, match=rf"(?s)layer '2'.*drop=\['{part}'\]"):
                call()
    accepted = dl4j.load(edited, drop=[part])
    assert fingerprint(train(accepted, 1)) == fingerprint(train(dl4j.load(MLP), 1))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (lambda c: {"coefficients.bin": None}, "no coefficients.bin"),
        (
            lambda c: {"coefficients.bin": bytes(10**7)},
            "implies 43 values, but it has 10000000 bytes",
        ),
        (lambda c: {"updaterState.bin": bytes(300)}, "updaterState.bin"),
        (lambda c: {"configuration.json": "[" * 10**5}, "not as DL4J writes it"),
        (lambda c: {"configuration.json": '{"confs": [{"layer": 1}]}'}, "layer '0'"),
        (lambda c: {"configuration.json": c.replace('"nin": 3', '"nin": 3000000000')}, "implies"),
    ],
)
def test_a_bad_zip_is_refused(tmp_path, entries, message):
    with pytest.raises(up.CheckpointError, match=message):
        dl4j.load(altered(MLP, tmp_path / "bad.zip", entries(json.dumps(configuration(MLP)))))


def test_a_damaged_zip_is_refused_or_reads_the_same(tmp_path):
    whole, expected = MLP.read_bytes(), fingerprint(dl4j.load(MLP))
    for at in range(0, len(whole), 3):
        (tmp_path / "bad.zip").write_bytes(
            whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
        )
        try:
            assert fingerprint(dl4j.load(tmp_path / "bad.zip")) == expected
        except (up.CheckpointError, up.UpdatersWarning):
            continue


def reconfigured(*groups, **fields):
    opt = dl4j.load(MLP)
    return opt.rebuild(
        opt.params, config=opt.config.replace(groups=[*opt.config.groups, *groups], **fields)
    )[0]


def test_changed_settings_are_written_into_their_layers(tmp_path):
    opt = reconfigured(
        {"match": "0.W", "learning_rate_scale": 0.5, "regularization": [up.L1(coefficient=0.1)]},
        {"match": "2.*", "clip": up.ClipL2PerLayer(threshold=0.1)},
    )
    dl4j.save(opt, tmp_path / "out.zip")
    loaded, ours = (fingerprint(train(x, 2)) for x in (dl4j.load(tmp_path / "out.zip"), opt))
    for each in (loaded, ours):  # DL4J has no scale, so it is multiplied into the rate
        each["0.W"]["rate"] = each["0.W"]["rate"][0]
    assert loaded == ours


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"updater": up.AdamW(learning_rate=1)}, "no AdamW"),
        ({"clip": up.GlobalNorm(max_norm=1)}, "no GlobalNorm"),
        ({"clip": up.ClipL2PerLayer()}, "the clip of '0.b'"),
        ({"maximize": True}, "the maximize of '0.W'"),
        (
            {"updater": {"learning_rate": up.Ramp(base_schedule=up.Fixed(value=1), num_iter=3)}},
            "Ramp",
        ),
    ],
)
def test_what_dl4j_cannot_hold_is_refused_by_name(tmp_path, group, message):
    with pytest.raises(up.CheckpointError, match=message):
        dl4j.save(reconfigured({"match": "0.W", **group}), tmp_path / "out.zip")
    assert not list(tmp_path.iterdir())


def test_what_dl4j_leaves_behind_needs_drop(tmp_path):
    opt = reconfigured({"match": "0.*", "frozen": True}, ema={})
    with pytest.raises(up.ConfigError, match="(?s)ema: .*frozen: '0.W'"):
        dl4j.save(opt, tmp_path / "out.zip")
    with pytest.raises(up.ConfigError, match="frozen: "):
        dl4j.save(opt, tmp_path / "out.zip", drop=["ema"])
    assert not list(tmp_path.iterdir())
    dl4j.save(opt, tmp_path / "out.zip", drop=["ema", "frozen"])
    assert dl4j.load(tmp_path / "out.zip").learning_rate("0.W") == 0


def test_a_depthwise_layer_with_two_blocks_keeps_its_state_by_flat_index(tmp_path):
    opt = load_quietly(RUNS / "depthwise_l2.zip")
    opt = opt.rebuild(opt.params, config=up.Adam())[0]
    for place in opt.layout.values():
        opt.state.flat[place.slots["m"]] = np.r_[place.params]
    opt.set_learning_rate(0.5, match="0.b")
    with warnings.catch_warnings(action="ignore"):
        dl4j.save(opt, tmp_path / "out.zip")
    weights = opt.params["0.W"].size  # the first block is that long, but begins at the bias
    assert vector(tmp_path / "out.zip", ENTRIES[1])[:weights].tolist() == list(range(weights))
    assert load_quietly(tmp_path / "out.zip").state.flat.tobytes() == opt.state.flat.tobytes()


def test_a_layer_built_on_samediff_keeps_its_updater_under_another_key(tmp_path):
    def edit(config):
        layer = config["confs"][0]["layer"]
        layer["updater"] = layer.pop("iupdater")

    opt = dl4j.load(with_config(tmp_path, edit))
    assert fingerprint(opt) == fingerprint(dl4j.load(MLP))
    opt.set_learning_rate(0.5, match="0.*")
    dl4j.save(opt, tmp_path / "out.zip")
    assert (
        configuration(tmp_path / "out.zip")["confs"][0]["layer"]["updater"]["learningRate"] == 0.5
    )


def test_a_hint_wins_over_what_is_known_of_a_layer():
    shapes = {"W": (6, 8), "b": (4,)}
    for layers in ({"0": shapes}, {"PrimaryCapsules": shapes}):
        opt = dl4j.load(CAPSULES, layers=layers)
        assert list(opt.layout)[:3] == ["0.W", "0.b", "1.weight"]
        assert opt.params["0.W"].shape == (6, 8)
        assert opt.params["0.W"].flags.f_contiguous


def test_a_users_samediff_layer_can_be_laid_out_like_one_of_dl4js(tmp_path):
    edited = with_config(
        tmp_path, lambda c: c["confs"][0]["layer"].update({"@class": "my.Fancy"}), CAPSULES
    )
    with pytest.raises(up.CheckpointError, match="'Fancy' is unknown"):
        dl4j.load(edited)
    opt = dl4j.load(edited, layers={"Fancy": "SelfAttentionLayer"})
    assert fingerprint(opt) == fingerprint(dl4j.load(CAPSULES))


def listing(**weights):
    return {"weightParams": weights, "biasParams": {"bias": [4]}}


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        (None, "layer '0': it has no layerParams.*layers="),
        ({}, "layer '0'.*weightParams"),
        ([1], "not as DL4J writes it, in layer '0'"),
        (listing(weight=None), "not as DL4J writes it, in layer '0'"),
        (listing(weight=[-6, -8]), "layer '0': weight: expected"),
        (listing(weight=[6, 8.5]), "layer '0': weight: expected"),
        (listing(weight=[1] * 100 + [48]), "layer '0': weight: expected"),
        (listing(weight=[2**40, 2**40]), "implies"),
        (listing(weight=[48], empty=[0, 2**70]), "layer '0'.*a size of 0"),
        (listing(weight=[48], bias=[4]), "the same name"),
    ],
)
def test_a_bad_list_of_shapes_is_refused(tmp_path, listed, message):
    edited = with_config(
        tmp_path, lambda c: c["confs"][0]["layer"].update(layerParams=listed), CAPSULES
    )
    with pytest.raises(up.CheckpointError, match=message):
        dl4j.load(edited)


def test_a_vertex_is_written_only_with_a_clip_that_dl4j_would_apply(tmp_path):
    def clipped(clip):
        opt = dl4j.load(RUNS / "attention_vertex.zip")
        groups = [*opt.config.groups, {"match": "two_heads.*", "clip": clip}]
        return opt.rebuild(opt.params, config=opt.config.replace(groups=groups))[0]

    dl4j.save(opt := clipped(up.ClipL2PerParamType(threshold=0.1)), out := tmp_path / "out.zip")
    assert fingerprint(train(dl4j.load(out), 2)) == fingerprint(train(opt, 2))
    with pytest.raises(up.CheckpointError, match="the clip of 'two_heads.Wq'"):
        dl4j.save(clipped(up.ClipL2PerLayer(threshold=0.1)), out)


def test_changed_constraints_are_written_back(tmp_path):
    dl4j.save(opt := with_other_constraints(), tmp_path / "out.zip")
    layers = [x["layer"]["constraints"] for x in configuration(tmp_path / "out.zip")["confs"]]
    assert layers[0] == []
    assert [(x["@class"].rpartition(".")[2], x["params"], x["dimensions"]) for x in layers[6]] == [
        ("NonNegativeConstraint", ["W"], None),
        ("MinMaxNormConstraint", ["b"], [1]),
        ("UnitNormConstraint", ["W"], [0]),
    ]
    back = train(dl4j.load(tmp_path / "out.zip"), 2)
    np.testing.assert_allclose(back.params.flat, train(opt, 2).params.flat, rtol=0, atol=1e-14)


def test_a_constraint_with_a_rate_below_one_is_not_guessed_at(tmp_path):
    def slower(config):
        config["confs"][1]["layer"]["constraints"][0]["rate"] = 0.5

    with pytest.raises(up.ConfigError, match="constraints.*layer '1'"):
        dl4j.load(with_config(tmp_path, slower, RUNS / "each_constraint.zip")).step()


def test_a_run_that_was_never_given_its_constraints_leaves_them_in_the_zip(tmp_path):
    opt = dl4j.load(source := RUNS / "constrained.zip")
    groups = [*opt.config.groups, {"match": "*", "constraints": []}]
    opt = opt.rebuild(opt.params, config=opt.config.replace(groups=groups))[0]
    del run_of(opt).attachments["dl4j"]["has_constraints"]  # as an earlier release loaded it
    dl4j.save(opt, tmp_path / "out.zip")
    assert configuration(tmp_path / "out.zip") == configuration(source)
