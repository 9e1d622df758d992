"""What users meant: other libraries' configs, near misses, and changes to one value."""

import re
from collections import UserDict, UserList
from types import MappingProxyType

import numpy as np
import pytest
from helpers import RECORDED, ROOT, random_arrays, train
from ml_dtypes import bfloat16

import updaters as up
from updaters.errors import suggest

DIGITS = up.TrainingConfig.load(ROOT / "examples" / "digits.json")


def test_override_changes_only_what_it_names():
    expected = DIGITS.to_dict()
    expected["updater"]["learning_rate"]["peak"] = 0.5
    expected["groups"][0]["frozen"] = True
    expected["groups"].append({"ndim": 0, "maximize": True})
    expected |= {"ema": {"decay": 0.9}, "clip": None}
    changes = {
        "updater.learning_rate.peak": "5e-1", "groups.0.frozen": True, "groups[1].ndim": 0,
        "groups.1.maximize": True, "ema.decay": 0.9, "clip": None,
    }  # fmt: skip
    assert DIGITS.override(changes) == up.TrainingConfig.parse(expected)
    assert up.Map(values={0: 1, 5: 2}).override({"values.5": 3}) == up.Map(values={0: 1, 5: 3})


def test_override_starts_a_list_that_is_absent():
    changes = {"groups.0.match.0": "w", "groups.0.regularization.0": up.L2(coefficient=1)}
    config = up.TrainingConfig.parse(up.Sgd()).override(changes)
    assert config.groups == (up.Group(match="w", regularization=up.L2(coefficient=1)),)


def test_another_type_keeps_what_was_chosen_and_refuses_to_lose_a_chosen_one():
    config = up.TrainingConfig(updater=up.AdamW(learning_rate=0.5))
    assert config.override({"updater.type": "Sgd"}).updater == up.Sgd(learning_rate=0.5)
    chosen = config.override(
        {"updater.beta1": 0.5, "updater.weight_decay": 0.01, "updater.type": "Lion"}
    )
    assert chosen.updater == up.Lion(learning_rate=0.5, beta1=0.5, weight_decay=0.01)
    with pytest.raises(up.ConfigError, match="updater.beta1: Sgd has no such field"):
        config.override({"updater.beta1": 0.5, "updater.type": "Sgd"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"updater.beta1.x": 1}, "'beta1' is 0.9 here"),
        ({"groups.2.frozen": True}, "index from 0 to 1"),
        ({"updater..beta1": 1}, "joined by dots"),
        ({"a." * 10**5 + "a": 1}, "joined by dots"),
        ({"updater.beta1": 2}, "updater.beta1: must be at least 0 and below 1"),
        (["accumulate=2"], "values by path"),
    ],
    ids=range(6),
)
def test_a_bad_override_is_named(changes, message):
    with pytest.raises(up.ConfigError, match=message):
        DIGITS.override(changes)


def test_any_mapping_or_sequence_parses():
    def foreign(x):
        if isinstance(x, dict):
            return MappingProxyType({key: foreign(item) for key, item in x.items()})
        return UserList(map(foreign, x)) if isinstance(x, list) else x

    rate = up.Sequence(schedules=[up.Fixed(value=1), up.Map(values={0: 1})], boundaries=[3])
    config = DIGITS.replace(
        updater=up.Muon(learning_rate=rate, ns_coefficients=[(3, -4, 2)] * 5),
        regularization=[up.L1(coefficient=1), up.L2(coefficient=1)],
    )
    assert up.TrainingConfig.parse(foreign(config.to_dict())) == config
    assert up.TrainingConfig(**foreign(config.to_dict())) == config
    cycle = UserDict(updater=up.Adam(), groups=UserList())
    cycle["groups"].append(cycle)
    with pytest.raises(up.ConfigError, match="nests deeper"):
        up.TrainingConfig(**cycle)


def test_omegaconf_parses_with_its_interpolations():
    omegaconf = pytest.importorskip("omegaconf")
    group = {"match": ["*.bias", "*.scale"], "ndim": [1], "updater": {"learning_rate": "${rate}"}}
    root = omegaconf.OmegaConf.create(
        {"rate": 0.5, "it": {"updater": {"type": "Adam"}, "groups": [group]}}
    )
    assert up.TrainingConfig.parse(root.it).groups[0].updater == {"learning_rate": 0.5}


CLIP = up.GlobalNorm(max_norm=2)


@pytest.mark.parametrize(
    ("library", "theirs", "ours"),
    [
        (
            "DeepSpeed",
            {"train_batch_size": 8, "gradient_clipping": 2, "gradient_accumulation_steps": "auto",
             "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.8, 0.9], "eps": 1e-6}}},
            {"updater": up.AdamW(beta1=0.8, beta2=0.9, epsilon=1e-6, weight_decay=0), "clip": CLIP},
        ),
        ("DeepSpeed", {"zero_optimization": {"stage": 2}}, up.Adam()),
        ("Hydra", {"_target_": "torch.optim.RMSprop", "lr": 0.5}, up.TorchRMSprop(learning_rate=0.5)),
        (
            "Hydra",
            {"seed": 1, "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.5, "momentum": 0.8}},
            up.Momentum(learning_rate=0.5, momentum=0.8),
        ),
        (
            "Keras",
            {"class_name": "Adam", "config": {"beta_1": 0.8, "epsilon": 1e-7, "global_clipnorm": 2}},
            {"updater": up.Adam(beta1=0.8, epsilon=1e-7), "clip": CLIP},
        ),
        (
            "Hugging Face",
            {"optim": "paged_adamw_8bit", "weight_decay": 0.1, "adam_beta2": 0.95,
             "gradient_accumulation_steps": 4},
            {"updater": up.AdamW(learning_rate=5e-5, beta2=0.95, weight_decay=0.1), "accumulate": 4,
             "groups": [{"ndim": 1, "updater": {"weight_decay": 0}}], "clip": up.GlobalNorm(max_norm=1)},
        ),
        ("Hugging Face", {"model_type": "gpt2", "n_layer": 6}, up.Adam()),
    ],
)  # fmt: skip
def test_another_librarys_config_gets_one_line_that_shows_ours(library, theirs, ours):
    with pytest.raises(up.ConfigError, match=library) as caught:
        up.TrainingConfig.parse(theirs)
    assert "\n" not in str(caught.value)
    assert up.TrainingConfig.parse(
        re.search("{.*}", str(caught.value))[0]
    ) == up.TrainingConfig.parse(ours)


def test_what_was_not_read_of_another_librarys_config_is_named():
    theirs = {"optimizer": {"_target_": "torch.optim.AdamW", "lr": "${lr}"}, "scheduler": {"a": 1}}
    with pytest.raises(up.ConfigError, match="nothing for 'scheduler', 'lr'"):
        up.TrainingConfig.parse(theirs)


def test_a_stray_foreign_key_does_not_hide_our_faults():
    with pytest.raises(up.ConfigError, match=r"(?s)learning_rate.*Did you mean 'beta1'"):
        up.UpdaterConfig.parse({"type": "Adam", "learning_rate": -1, "beta_1": 0.8})


def test_a_file_of_another_kind_is_named(path):
    up.Optimizer(up.Adam(), {"w": np.ones(2**18)}).save(path)  # past a config's limit of size
    for file, kind in (
        (path, "a checkpoint"),
        (RECORDED / "dl4j-runs" / "frozen.zip", "dl4j.load"),
    ):
        with pytest.raises(up.ConfigError, match=f"looks like .*{kind}"):
            up.TrainingConfig.load(file)


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("adam_w", "AdamW"), ("AdaGard", "AdaGrad"), ("Nesterov", "Nesterovs"), ("Adamm", "Adam"),
        ("module.h.1.weight", "h.1.weight"), ("h.1.wieght", "h.1.weight"),
        ("AdamP", None), ("SGDW", None), ("QHAdam", None), ("Madam", None), ("AdamW8bit", None),
        ("Lamp", None), ("h.12.weight", None), ("h.2.weight", None), ("h.1.bias", None),
        ("h.1.k_proj", None),
    ],
)  # fmt: skip
def test_a_suggestion_is_right_or_absent(word, meant):
    hint = suggest(word, [*up.UpdaterConfig.registered(), "h.1.weight", "h.1.q_proj"])
    assert hint == f"Did you mean {meant!r}?" if meant else hint.startswith("Expected one of")


def test_sparse_gradients_in_other_forms_are_not_told_to_change_their_dtype():
    opt, row = up.Optimizer(up.Adam(), {"t": np.zeros((3, 2))}), up.SparseRows([0], np.ones((1, 2)))
    opt.step({"t": [*np.ones((3, 2))]})  # rows in a list are no branch, since "t" is a parameter
    for gradient in (pytest.importorskip("scipy.sparse").csr_array(np.eye(3, 2)), [row, row]):
        with pytest.raises(up.GradientError, match="as one SparseRows"):
            opt.step({"t": gradient})


def test_a_share_as_warmup_steps_names_warmup_share():
    with pytest.raises(up.ConfigError, match="warmup_steps: .*as warmup_share"):
        up.WarmupCosine(peak=1, total_steps=100, warmup_steps=0.1)


def test_poly_in_another_case_asks_which_is_meant():
    fields = {"initial_value": 1, "power": 1, "max_iter": 10}
    with pytest.raises(up.ConfigError, match="'Polynomial'.*'Poly', which rises"):
        up.Schedule.parse({"type": "poly", **fields})
    assert up.Schedule.parse({"type": "Poly", **fields}).value_at(5) == 1.5


def test_a_group_that_repeats_the_type_has_to_repeat_the_rate():
    def rate(updater, **fields):
        groups = [{"ndim": 1, "updater": {"type": "AdamW", "weight_decay": 0, **fields}}]
        opt = up.Optimizer({"updater": updater, "groups": groups}, {"b": np.ones(1)})
        return opt.learning_rate("b")

    for stated in (2e-5, up.Linear(initial_value=1, steps=5)):
        with pytest.raises(up.ConfigError, match=r'groups\[0\].updater.*0.001.*leave "type" out'):
            rate(up.AdamW(learning_rate=stated))
    assert rate(up.AdamW(learning_rate=2e-5), learning_rate=1e-3) == rate(up.AdamW()) == 1e-3


def test_so_does_one_that_was_made_by_replace_or_follows_a_group_with_a_rate():
    typed = {"ndim": 1, "updater": up.AdamW().replace(weight_decay=0)}
    for updater, groups in (
        (up.AdamW(learning_rate=2e-5), [typed]),
        (up.AdamW(), [{"match": "*", "updater": {"learning_rate": 2e-5}}, typed]),
    ):
        with pytest.raises(up.ConfigError, match="default rate"):
            up.TrainingConfig(updater=updater, groups=groups)


def test_a_checkpoints_config_is_checked_against_another_model(path):
    frozen(["*.bias", "out.*"]).save(path)
    with pytest.raises(up.ConfigError, match=r"no parameter matches 'out.\*'"):
        up.Optimizer(up.load(path).config, {"fc.bias": 1.0, "head.w": 1.0})


@pytest.mark.parametrize("name", ["1-error", "1/loss", "-loss", "accuracy_at_min_loss"])
def test_a_name_that_only_ends_like_a_loss_needs_its_direction(name):
    with pytest.raises(up.ConfigError, match="not plainly a loss"):
        up.Plateau(monitor=name)


def rates_after(metrics, **plateau):
    opt = up.Optimizer({"updater": up.Sgd(learning_rate=1), "plateau": plateau}, {"w": 1.0})
    return [(opt.observe(metric), opt.learning_rate("w"))[1] for metric in metrics]


def test_a_plateau_needs_its_direction_unless_the_metric_is_a_loss():
    loss = up.TrainingConfig(updater=up.Sgd(), plateau={"monitor": "val/loss"})
    for make in (
        lambda: up.Plateau(monitor="accuracy"),
        lambda: loss.plateau.replace(monitor="accuracy"),
        lambda: loss.override({"plateau.monitor": "accuracy"}),
    ):
        with pytest.raises(up.ConfigError, match='accuracy.*"minimize": false'):
            make()
    assert loss.plateau.minimize and up.ReduceLROnPlateau(learning_rate=1, monitor="x").minimize


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("start", [-100, 100])
@pytest.mark.parametrize("fields", [{"window_size": 1}, {"window_size": 6, "cooldown": 0}])
def test_a_plateau_never_cuts_a_run_that_improves(sign, start, fields):
    metrics = [start + sign * step for step in range(20)] + [start + sign * 19] * 10
    rates = rates_after(metrics, monitor="x", minimize=sign < 0, patience=2, **fields)
    assert rates[:21] == [1] * 21 and rates[-1] < 1


@pytest.mark.parametrize(
    ("dtype", "narrow"), [("f4", "bfloat16"), ("f8", "float32"), ("f4", "8bit")]
)
def test_a_slot_that_starts_at_the_weights_is_never_narrowed(dtype, narrow):
    start = random_arrays({"w": (64, 64)}, dtype=dtype)
    opt = up.Optimizer(
        {"updater": up.ScheduleFreeAdamW(weight_decay=0), "state_dtype": narrow}, start
    )
    for _ in range(3):
        opt.step({"w": np.zeros((64, 64), dtype)})
    assert opt.state["w"]["z"].tobytes() == opt.params["w"].tobytes() == start["w"].tobytes()


def test_such_a_slot_is_refused_where_it_cannot_be_wide():
    rule = up.ScheduleFreeAdamW()
    with pytest.raises(up.LayoutError, match="float64.*copy"):
        up.Optimizer({"updater": rule, "state_dtype": "8bit"}, {"w": np.ones((64, 64))})
    with pytest.raises(up.LayoutError, match="bfloat16 would round"):
        rule.instantiate(np.empty(4, bfloat16), initialize=True, params=np.ones(2, "f4"))


def frozen(match, **fields):
    table = np.ones((2, 2))
    params = {"embed.w": table, "head.w": table, "fc.bias": np.ones(1), "out.norm.w": np.ones(1)}
    config = {"updater": up.Sgd(), "groups": [{"match": match, "frozen": True, **fields}]}
    return up.Optimizer(config, params)


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("norm.w", r"write '\*norm.w'"),
        ("norm", r"write '\*.norm.\*'"),
        ("out", r"write 'out.\*'"),
        ("head.*", "tied to 'embed.w'"),
    ],
)
def test_a_pattern_that_just_misses_is_refused_with_the_edit(pattern, advice):
    for match in (pattern, ["*.bias", pattern]):
        with pytest.raises(up.ConfigError, match=rf"groups\[0\].*{advice}"):
            frozen(match)
    with pytest.warns(up.UpdatersWarning, match=f"optional.*{advice}"):
        opt = frozen(["*.bias", pattern], optional=True)
    assert [name for name, place in opt.layout.items() if place.frozen] == ["fc.bias"]
    with pytest.raises(up.ConfigError, match=advice):
        opt.set_learning_rate(1, ["*.norm.w", pattern])
    assert opt.learning_rate("out.norm.w") == 1e-3


def test_every_pattern_has_to_match_unless_its_group_is_optional():
    with pytest.raises(up.ConfigError, match=r"no parameter matches '\*.scale'.*optional"):
        frozen(["*.bias", "*.scale"])
    assert frozen(["*.bias", "*.scale"], optional=True).layout["fc.bias"].frozen
    assert frozen(["embed.*", "head.*"]).layout["head.w"].frozen  # both names of a tied one


def test_patterns_need_named_parameters_even_if_optional():
    config = {
        "updater": up.Sgd(),
        "groups": [{"match": "*.bias", "frozen": True, "optional": True}],
    }
    with pytest.raises(up.ConfigError, match="needs named parameters"):
        up.Optimizer(config, [np.ones(2), np.ones(3)])


def test_a_restore_says_when_the_rate_jumps(path):
    def new(total):
        rate = up.Linear(initial_value=1, steps=total)
        return up.Optimizer(up.Sgd(learning_rate=rate), {"w": np.ones(2)})

    train(new(10), 5).save(path)
    with pytest.warns(up.UpdatersWarning, match="iteration 5 jumps from 0.5 to 0.75 for 'w'"):
        new(20).restore(path, config="current")
    new(20).restore(path, config="saved")
    train(new(1000), 5).save(path)
    new(2000).restore(path, config="current")  # by a quarter of a percent
