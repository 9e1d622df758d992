"""`transformation` against the CPU back end."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import FALLING, FEATURES, random_arrays, schedulable
from jax_runs import SHAPES, assert_same_run, both, fit, gradients, on_host, stepper

import updaters as up
from updaters.arrays import float_dtype
from updaters.backends.jax import narrow
from updaters.config.matrix import takes_batches
from updaters.interop import optax as uo
from updaters.step import rounding

BFLOAT16 = float_dtype("bfloat16")
ADAMW = up.AdamW(learning_rate=FALLING)
COSINE = {"type": "WarmupCosine", "peak": 1, "warmup_steps": 7, "total_steps": 56, "power": 0.5}
SCHEDULES = {
    "Fixed": [{"value": 0.5}],
    "Exponential": [{"initial_value": 2, "gamma": 0.9, "schedule_type": "epoch"}],
    "Inverse": [{"initial_value": 2, "gamma": 0.1, "power": 0.7}],
    "Step": [{"initial_value": 2, "decay_rate": 0.5, "step": x} for x in (49, 2.5, 0.1)],
    "Sigmoid": [{"initial_value": 2, "gamma": x, "step_size": 20} for x in (-0.3, 90)],
    "Poly": [{"initial_value": 2, "power": 0.9, "max_iter": 49}],
    "Map": [{"values": {"0": 1, "10": 0.3, "11": 0.1, str(2**40): 5}}],
    "Cycle": [
        {"initial_learning_rate": 0.1, "max_learning_rate": 1, "cycle_length": 20, "annealing_length": x}
        for x in (5, 20)
    ],
    "Ramp": [{"base_schedule": COSINE, "num_iter": 9}],
    "Linear": [{"initial_value": 1, "steps": 49, "delay_steps": 3}],
    "Polynomial": [{"initial_value": 1, "steps": 49, "power": 0.3}],
    "WarmupCosine": [COSINE, {"peak": 1, "total_steps": 30}],
    "WarmupStableDecay": [
        {"peak": 1, "warmup_steps": 5, "decay_steps": 9, "total_steps": 40, "curve": x}
        for x in ("linear", "1-sqrt")
    ],
    "CosineRestarts": [{"peak": 1, "cycle_steps": 7, "cycle_growth": x} for x in (1, 3)],
    "OneCycle": [{"peak": 1, "total_steps": 50, "three_phase": x} for x in (False, True)],
    "Sequence": [{"schedules": [COSINE, {"type": "Fixed", "value": 2}, FALLING], "boundaries": [9, 30]}],
}  # fmt: skip


def start(config, shapes=SHAPES, dtype=np.float64):
    tx, params = (
        uo.transformation(config),
        jax.tree.map(jnp.array, random_arrays(shapes, dtype=dtype)),
    )
    return tx, params, tx.init(params)


@pytest.mark.parametrize("kind", [up.AdamW, up.Prodigy, up.TorchRMSprop, up.Muon, up.SOAP])
def test_scheduled_fields_are_traced(kind):
    rule = kind(**({"max_precondition_size": 3} if kind is up.SOAP else {}))
    fields = {x: up.Exponential(initial_value=y, gamma=0.9) for x, y in schedulable(rule).items()}
    opt, params, state = both(config := rule.replace(**fields))
    assert_same_run(uo.from_optax(config, params, state), opt)


def test_every_rule_matches_the_cpu_and_compiles_once(rule):
    if rule.type == "SOAP":  # longer axes have factors of low rank, whose bases rounding decides
        rule = rule.replace(max_precondition_size=3)
    opt, params, state = both(rule)
    tolerance = 1e-8 if takes_batches(rule) else 1e-10
    if rule.type != "SOAP":  # its state has the signs of the eigenvectors, which are arbitrary
        assert_same_run(uo.from_optax(rule, params, state), opt, tolerance)
    for name, x in uo.evaluation_params(rule, params, state).items():
        np.testing.assert_allclose(x, opt.evaluation_params()[name], tolerance, tolerance)


@pytest.mark.parametrize("feature", FEATURES)
def test_every_feature_matches_the_cpu(feature):
    config = {"updater": up.Momentum(learning_rate=FALLING, momentum=FALLING), **FEATURES[feature]}
    opt, params, state = both(config, steps=5)
    back = uo.from_optax(config, params, state)
    assert_same_run(on_host(back, [5]), on_host(opt, [5]))


@pytest.mark.parametrize(
    "kind", [x for x, y in up.Schedule.registered().items() if "updaters." in y.__module__]
)
def test_every_schedule_traces(kind):
    steps = np.arange(130)
    for fields in SCHEDULES[kind]:
        schedule = up.Schedule.parse({"type": kind, **fields})
        tx, params, state = start(up.Sgd(learning_rate=schedule), {"w": ()})

        def rate(i, tx=tx, params=params, state=state):
            return -tx.update({"w": 1.0}, state._replace(iteration=i), params, epoch=i // 3)[0]["w"]

        expected = [schedule.value_at(i, i // 3) for i in steps.tolist()]
        np.testing.assert_allclose(
            jax.jit(jax.vmap(rate))(steps.astype(np.int32)), expected, 1e-10, 1e-14
        )


def test_a_users_rules_and_schedule_run():
    @up.register
    class Warm(up.Schedule):
        def value_at(self, i, epoch=0):
            return (i < 3) * 0.01 + (i >= 3) * 0.1

    @up.register
    class Signed(up.UpdaterConfig):
        learning_rate: up.LearningRate = Warm()

        def slots(self):
            return {"m": 0.5}

        def update(self, w, g, state, clock):
            state.m += g / np.linalg.norm(g)
            return self.learning_rate * np.sign(state.m) / clock.t

    @up.register
    class Sorted(up.TensorRule):
        learning_rate: up.LearningRate = Warm()

        def slots(self):
            return {"m": 0.0}

        def scalars(self):
            return {"seen": 1.0}

        def update(self, w, g, state, clock):
            assert type(g) is np.ndarray and type(clock.t) is int
            state.m[...] += np.sort(g)
            state.seen += np.median(w)
            return self.learning_rate * state.m * state.seen

    config = {"updater": Signed(), "groups": [{"match": "b.*", "updater": Sorted()}]}
    opt, params, state = both(config)
    assert_same_run(uo.from_optax(config, params, state), opt)


@pytest.mark.parametrize("formula", [lambda i: 1 if i else 2, lambda i: math.cos(i), np.cos])
def test_a_schedule_that_cannot_be_traced_is_told_how(formula):
    @up.register
    class Plain(up.Schedule):
        def value_at(self, i, epoch=0):
            return formula(i)

    with pytest.raises(up.ConfigError, match="Plain.*cannot be traced.*jax.numpy"):
        both(up.Sgd(learning_rate=Plain()))


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        (np.float32, {"state_dtype": "bfloat16"}),
        (np.float32, {"state_dtype": "8bit"}),
        (np.float16, {}),
        (BFLOAT16, {"ema": {"decay": 0.5}}),
        (BFLOAT16, {"master_weights": False, "state_dtype": "8bit"}),
    ],
)
def test_narrow_arrays_get_the_cpus_bits(dtype, fields):
    """Factors that are powers of two leave nothing to the compilers' own rounding.

    The weights lie away from 0, so that each update has a form in their own 16 bits.
    """
    config = {"updater": up.Momentum(learning_rate=2**-7, momentum=0.5), **fields}
    opt, params, state = both(
        config, {"long": (16, 300), "thin": (2100, 2), "b": (3,)}, dtype, mean=5
    )
    assert_same_run(uo.from_optax(config, params, state), opt, tolerance=0)
    assert state.slots["velocity"]["long"].dtype.itemsize == {"8bit": 1, "bfloat16": 2}.get(
        fields.get("state_dtype"), 4
    )


def test_rounding_keys_in_32_bits_are_those_in_64():
    rng = np.random.default_rng(0)
    seeds, counts = rng.integers(2**24, size=99).tolist(), rng.integers(2**31, size=99)
    offsets = rng.integers(2**64, size=99, dtype=np.uint64).tolist()
    sums = [(x << 32) + y + z for x, y, z in zip(seeds, offsets, counts.tolist(), strict=True)]
    assert narrow.keys_of(seeds, offsets, jnp.asarray(counts)).tolist() == [
        rounding.signed(rounding.key_of(x)) for x in sums
    ]


@pytest.mark.parametrize(
    "rule", [ADAMW, up.Prodigy(), up.SOAP(precondition_every=2, max_precondition_size=3)], ids=str
)
def test_without_x64_all_is_float32(rule):
    config = {"updater": rule, "clip": up.GlobalNorm(max_norm=1), "ema": {}, "plateau": {}}
    with jax.enable_x64(False):
        opt, params, state = both(config, dtype=np.float32)
    assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float32", "int32"}
    for name, x in params.items():
        np.testing.assert_allclose(x, opt.params[name], atol=2e-5)


def test_the_further_arguments_are_the_hosts():
    plateau = {"window_size": 2, "patience": 2, "cooldown": 1, "decay_factor": 0.5, "min_lr": 0.02}
    rate = up.Exponential(initial_value=0.1, gamma=0.9, schedule_type="epoch")
    config = {
        "updater": up.Adam(learning_rate=rate),
        "plateau": plateau,
        "accumulate": 3,
        **FEATURES["groups"],
    }
    (tx, params, state), traces = start(config), []
    opt, step = (
        up.Optimizer(config, random_arrays(SHAPES)),
        stepper(optax.chain(optax.identity(), tx), traces),
    )
    state = (optax.EmptyState(), state)
    for number, loss in enumerate([5.0, 4, 4, 4, math.nan, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3]):
        extra, flush = {"batch_size": number + 1, "grad_scale": 8}, number % 5 == 4
        grads, opt.epoch = gradients(params, number), number // 5
        params, state = step(
            params,
            state,
            grads,
            epoch=opt.epoch,
            metric={"loss": float(loss)},
            flush=flush,
            **extra,
        )
        opt.observe(loss)
        opt.step(grads, **extra)
        if flush:
            opt.flush()
    back = uo.from_optax(config, params, state)
    assert back.learning_rate("a.w") == opt.learning_rate("a.w") == 0.02 and len(traces) == 1
    assert_same_run(on_host(back, [0]), on_host(opt, [0]))


@pytest.mark.parametrize("config", [
    {"updater": up.ScheduleFreeAdamW(), "ema": {}, "clip": up.GlobalNorm(max_norm=1)},
    {"updater": up.Muon(), "accumulate": 2},
    {"updater": up.Adafactor(), "state_dtype": "bfloat16", "on_nonfinite": "skip"},
])  # fmt: skip
def test_a_nan_changes_nothing_and_is_not_silent(config):
    tx, params, state = start(config)
    params, state = fit(step := stepper(tx), params, state, range(3))
    before, bad = jax.tree.map(np.array, (params, state)), gradients(params, 0)
    bad["a.v"][0, 0] = np.nan
    if "on_nonfinite" not in config:
        with pytest.raises(up.GradientError, match="'a.v' holds a NaN"):
            tx.update(bad, state, params)
        with pytest.raises(Exception, match="GradientError: .*'a.v' holds a NaN"):
            jax.block_until_ready(jax.jit(tx.update)(bad, state, params))
    else:
        params, state = step(params, state, bad)
        assert state.skipped_steps == 1
    jax.tree.map(np.testing.assert_array_equal, before, (params, state._replace(skipped_steps=0)))


def test_a_schedule_that_breaks_down_stops_the_step():
    tx, params, state = start(up.Sgd(learning_rate=up.Exponential(initial_value=1, gamma=10)))
    state = state._replace(iteration=jnp.int32(400))
    with pytest.raises(up.ConfigError, match="Exponential.* at iteration 400"):
        tx.update(params, state, params)
    with pytest.raises(Exception, match="ConfigError.*Exponential.* at iteration 400"):
        jax.block_until_ready(jax.jit(tx.update)(params, state, params))


def test_under_vmap_only_a_members_nan_raises():
    tx, params, state = start(up.Adam())
    update = jax.jit(jax.vmap(lambda gradients: tx.update(gradients, state, params)[0]))
    pair = jax.tree.map(lambda x: jnp.stack([x, x]), params)
    assert update(pair)["a.w"].all()
    with pytest.raises(Exception, match="'a.w' holds a NaN"):
        jax.block_until_ready(update({**pair, "a.w": pair["a.w"].at[1].set(np.nan)}))


def test_what_the_config_waits_for_has_to_be_passed():
    tx, params, state = start(up.Sgd(learning_rate=FALLING.replace(schedule_type="epoch")))
    with pytest.raises(up.ConfigError, match="Exponential goes by the epoch.*epoch="):
        jax.jit(tx.update)(params, state)
    np.testing.assert_allclose(tx.update(params, state, epoch=2)[0]["a.w"], -0.064 * params["a.w"])
    tx, params, state = start({"updater": up.Sgd(), "plateau": {}})
    with pytest.raises(up.ConfigError, match="'val_loss'.*metric="):
        tx.update(params, state, val_loss=1.0)
    assert tx.update(params, state, val_loss=1.0, metric=None)[1].iteration == 1


def test_the_count_stops_short_of_overflowing():
    tx, params, state = start(up.Adam())
    state = state._replace(count=jnp.int32(2**31 - 3), iteration=jnp.int32(2**31 - 3))
    params, state = fit(stepper(tx), params, state, range(3))
    assert state.count == state.iteration == 2**31 - 2 and np.isfinite(params["a.w"]).all()


def test_it_runs_under_scan_and_vmap():
    config = {"updater": ADAMW, "clip": up.GlobalNorm(max_norm=1), "accumulate": 2}
    tx, params, _ = start(config)
    each = [gradients(params, number) for number in range(6)]

    def run(params):
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *each)
        return jax.lax.scan(
            lambda now, g: (stepper(tx)(*now, g), None), (params, tx.init(params)), stacked
        )[0][0]

    ends = jax.jit(jax.vmap(run))(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), params))
    for member in (0, 1):
        opt = on_host(
            up.Optimizer(config, {k: x * (member + 1) for k, x in params.items()}), range(6)
        )
        np.testing.assert_allclose(ends["b.w"][member], opt.params["b.w"], 1e-10)


def test_params_may_be_left_out_where_they_are_not_read():
    tx, params, state = start(up.Adam())
    jax.tree.map(
        np.testing.assert_array_equal, tx.update(params, state), tx.update(params, state, params)
    )
    with pytest.raises(up.ConfigError, match="reads the weights"):
        (tx := uo.transformation(up.AdamW())).update(params, tx.init(params))


def test_what_starts_at_the_weights_follows_them_until_the_first_step():
    config = {"updater": up.ScheduleFreeAdamW(), "ema": {}}
    tx, params, _ = start(config)
    state = tx.init(jax.tree.map(jnp.zeros_like, params))  # before pretrained weights are loaded
    opt = on_host(up.Optimizer(config, params), range(2))
    assert_same_run(uo.from_optax(config, *fit(stepper(tx), params, state, range(2))), opt)


def test_integers_and_other_dtypes_may_be_among_the_parameters():
    params = {"w": jnp.ones(2, jnp.bfloat16), "b": jnp.ones((), jnp.float32), "seen": jnp.arange(2)}
    tx = uo.transformation(up.Sgd(learning_rate=0.25))
    grads = jax.grad(lambda p: p["w"].sum() * p["b"], allow_int=True)(params)
    updates, state = tx.update(grads, tx.init(params), params)
    opt = uo.from_optax(up.Sgd(learning_rate=0.25), optax.apply_updates(params, updates), state)
    assert [opt.params[x].tolist() for x in params] == [[0.75, 0.75], 0.5, [0, 1]]


def test_optax_can_find_the_trees_in_the_state():
    tx, _, state = start({"updater": ADAMW, "ema": {}})
    specs = optax.tree_map_params(tx, lambda _, spec: spec, state, dict.fromkeys(SHAPES, "data"))
    assert specs.slots["v"]["a.w"] == specs.average["b.w"] == "data" and specs.count == 0


@pytest.mark.parametrize(("change", "message"), [
    (lambda g, s, p: ({**g, "a.x": g["a.w"]}, s, p), "'a.x', which is no parameter"),
    (lambda g, s, p: ({**g, "a.w": g["a.v"]}, s, p), r"expected the shape \(4, 3\)"),
    (lambda g, s, p: ({**g, "a.w": None}, s, p), "does not fit.*slots.m.a.w"),
    (lambda g, s, p: (g, start(up.Lion())[2], p), "'Lion' in the state"),
    (lambda g, s, p: (g, optax.adam(1).init(p), p), "expected the state"),
])  # fmt: skip
def test_arguments_that_do_not_belong_together_are_named(change, message):
    tx, params, state = start(ADAMW)
    with pytest.raises(up.UpdatersError, match=message):
        tx.update(*change(params, state, params))


def test_flush_may_be_none():
    tx, params = uo.transformation(up.Sgd()), {"w": jnp.ones(2)}
    assert tx.update(params, tx.init(params), params, flush=None)[1].iteration == 1


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_spike_is_skipped_under_jit_and_raises_nothing(accumulate):
    config = {
        "updater": up.Sgd(learning_rate=1),
        "skip_spikes": {"window": 8},
        "accumulate": accumulate,
    }
    tx, params, state = start(config, {"w": ()})
    moves = []
    for norm in np.repeat([1, 1.1, 0.9, 1, 50, 1.2], accumulate):
        updates, state = jax.jit(tx.update)({"w": norm}, state, params)
        moves.append(-float(updates["w"]))
    assert moves[accumulate - 1 :: accumulate] == [1, 1.1, 0.9, 1, 0, 1.2]
    assert (state.skipped_steps, state.iteration) == (1, 5)
    assert (
        uo.to_optax(uo.from_optax(config, params, state), params, state)[1].window["norms"][-2]
        == 50
    )
