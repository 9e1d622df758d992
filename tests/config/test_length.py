"""Schedules of the length "auto", and the recipes that have them."""

import math

import numpy as np
import pytest
from helpers import ROOT, random_arrays, train

import updaters as up

RECIPES = sorted((ROOT / "config").glob("*.json"))
AUTO = {"type": "WarmupCosine", "peak": 1, "warmup_share": 0.07, "total_steps": "auto"}
WRITTEN_OUT = [
    (AUTO, up.WarmupCosine(peak=1, warmup_steps=7, total_steps=100)),
    (
        {**AUTO, "type": "WarmupStableDecay", "decay_share": 0.205, "total_steps": "AUTO"},
        up.WarmupStableDecay(peak=1, warmup_steps=7, decay_steps=21, total_steps=100),
    ),
    ({"type": "OneCycle", "peak": 1, "total_steps": "auto"}, up.OneCycle(peak=1, total_steps=100)),
    (
        {"type": "Linear", "initial_value": 1, "steps": "auto", "delay_steps": 30},
        up.Linear(initial_value=1, steps=70, delay_steps=30),
    ),
    (
        {"type": "Polynomial", "initial_value": 1, "steps": "auto", "power": 2},
        up.Polynomial(initial_value=1, steps=100, power=2),
    ),
    (
        up.Sequence(schedules=[up.Linear(initial_value=1, steps="auto")] * 2, boundaries=[40]),
        up.Sequence(
            schedules=[up.Linear(initial_value=1, steps=x) for x in (40, 60)], boundaries=[40]
        ),
    ),
]


def with_rate(schedule):
    return up.TrainingConfig(updater=up.Sgd(learning_rate=schedule))


@pytest.mark.parametrize(("auto", "fixed"), WRITTEN_OUT)
def test_a_filled_schedule_is_the_one_written_out(auto, fixed):
    config = up.TrainingConfig.parse(with_rate(auto).to_json()).for_steps(100)
    assert [config.updater.learning_rate_at(i) for i in range(110)] == [
        *map(fixed.value_at, range(110))
    ]


def test_every_place_is_filled_and_a_written_length_stays():
    written = {**AUTO, "total_steps": 7}
    config = up.TrainingConfig(
        updater=up.AdamW(learning_rate=written, weight_decay=AUTO),
        regularization=up.L2(coefficient=AUTO),
        groups=[{"ndim": 1, "updater": {"learning_rate": AUTO}}],
    ).for_steps(50)
    assert "auto" not in config.to_json() and config.to_json().count("50") == 3
    assert config.updater.learning_rate.total_steps == 7 and config.for_steps(9) == config


def test_a_schedule_of_epochs_needs_their_number():
    config = with_rate({**AUTO, "schedule_type": "epoch"})
    assert config.for_steps(1000, epochs=12).updater.learning_rate.total_steps == 12
    with pytest.raises(up.ConfigError, match="epochs="):
        config.for_steps(1000)


@pytest.mark.parametrize("use", [
    lambda config: up.Optimizer(config, {"w": np.ones(2)}),
    lambda config: config.updater.learning_rate.value_at(0),
    lambda config: config.updater.instantiate(np.empty(0), initialize=True),
    lambda config: up.Layout(config, {"a.w": (2,)}).instantiate("a", np.empty(0), initialize=True),
    lambda config: up.Optimizer(up.Sgd(), {"w": np.ones(2)}).set_learning_rate(AUTO),
])  # fmt: skip
def test_an_unfilled_length_names_the_way_to_fill_it(use):
    with pytest.raises(up.ConfigError, match="for_steps"):
        use(with_rate(AUTO))


@pytest.mark.parametrize(("fields", "message"), [
    ({"warmup_steps": 3}, "not both"),
    ({"total_steps": "automatic"}, '"auto"'),
    ({"warmup_share": None, "warmup_steps": 0.1}, "warmup_share"),
    ({"type": "WarmupStableDecay"}, "decay_steps or decay_share"),
    ({"type": "WarmupStableDecay", "decay_share": 0.95}, "at most 1"),
])  # fmt: skip
def test_a_length_or_a_share_that_makes_no_sense_is_refused(fields, message):
    with pytest.raises(up.ConfigError, match=message):
        with_rate(AUTO | fields)


def test_a_run_that_is_too_short_for_a_written_warmup_is_refused():
    with pytest.raises(up.ConfigError, match="(?s)for_steps.*warmup_steps"):
        with_rate({**AUTO, "warmup_share": None, "warmup_steps": 20}).for_steps(10)


@pytest.mark.parametrize("steps", [2, 3, 1000])
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda x: x.stem)
def test_a_recipe_fits_any_length_and_moves_every_weight(recipe, steps):
    config = up.TrainingConfig.load(recipe)
    assert not any(group.match for group in config.groups)
    shapes = {"embed.weight": (9, 4), "fc.weight": (4, 4), "fc.bias": (4,), "head.weight": (3, 4)}
    start = random_arrays(shapes, dtype=np.float32)
    opt = train(up.Optimizer(config.for_steps(steps), start), min(steps, 3))
    assert all(
        math.isfinite(x.sum()) and (x != start[name]).any() for name, x in opt.params.items()
    )
