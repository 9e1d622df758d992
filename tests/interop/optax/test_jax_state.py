"""The state of `transformation` in flax, in orbax, on a mesh and in our checkpoints."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import FALLING, ROOT, fingerprint, python, random_arrays
from jax_runs import SHAPES, assert_same_run, fit, gradients, on_host, stepper

import updaters as up
from updaters.arrays import float_dtype
from updaters.interop import optax as uo

EVERYTHING = {
    "updater": up.AdamW(learning_rate=FALLING),
    "groups": [
        {"match": "a.w", "updater": up.ScheduleFreeAdamW(learning_rate=0.0025)},
        {"match": "a.v", "frozen": True},
        {"match": "b.w", "updater": up.Adafactor(learning_rate=0.01)},
    ],
    "state_dtype": "8bit",
    "ema": {},
    "accumulate": 2,
    "plateau": {"window_size": 2, "patience": 1},
    "on_nonfinite": "skip",
}
NO_DECAY_ON_BIAS = {
    "updater": up.AdamW(),
    "groups": [{"match": "*.bias", "updater": {"weight_decay": 0}}],
}


def into_jax(opt, **options):
    tx = uo.transformation(opt.config)
    params = {name: jnp.zeros(x.shape, x.dtype) for name, x in opt.params.items()}
    return stepper(tx), *uo.to_optax(opt, params, tx.init(params), **options)


def busy_run():
    arrays = random_arrays({**SHAPES, "big": (20, 300)}, dtype=float_dtype("bfloat16"))
    opt = on_host(up.Optimizer(EVERYTHING, arrays), range(5))
    opt.step({"big": np.full((20, 300), np.nan, arrays["big"].dtype)})
    for loss in (3, 3, 3, 3, 2):
        opt.observe(loss)
    opt.epoch = 4
    opt.set_learning_rate(0.5, "b.w")
    return opt


def test_a_run_goes_through_jax_with_nothing_lost(tmp_path):
    opt = busy_run()
    back = uo.from_optax(EVERYTHING, *into_jax(opt)[1:])
    for run in (opt, back):
        run.observe(2)
        on_host(run, range(5, 8))
    assert fingerprint(back) == fingerprint(opt)
    for name, expected in opt.evaluation_params().items():
        assert back.evaluation_params()[name].tobytes() == expected.tobytes()


def test_orbax_saves_it(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    opt = busy_run()
    opt.set_learning_rate(None)
    _, params, state = into_jax(opt)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "state", uo.transformation(EVERYTHING).init(params)
        )
    assert fingerprint(uo.from_optax(EVERYTHING, params, restored)) == fingerprint(opt)


@pytest.mark.parametrize(
    "rule", [up.AdamW(learning_rate=FALLING), up.Prodigy(), up.ScheduleFreeAdamW()], ids=str
)
def test_what_sets_a_parameter_apart_holds_in_jax(rule):
    opt = on_host(up.Optimizer(rule, random_arrays(SHAPES)), range(3))
    grown = {**opt.params, "a.w": np.ones((6, 3)), "new": np.ones(2)}
    opt, _ = opt.rebuild(grown, rows={"a.w": [0, 1, 2, 3, -1, -1]})
    opt.set_learning_rate(0.02, "a.v")
    opt.iteration = 7
    step, params, state = into_jax(opt)
    back = uo.from_optax(rule, *fit(step, params, state, range(3, 6)))
    assert_same_run(on_host(back, [6]), on_host(opt, range(3, 7)))


def test_an_override_that_is_no_number_is_named():
    opt = up.Optimizer(up.Adam(), random_arrays(SHAPES))
    opt.set_learning_rate(FALLING, "a.v")
    with pytest.raises(up.ConfigError, match="set_learning_rate: the schedule of 'a.v'"):
        into_jax(opt)
    back = uo.from_optax(opt.config, *into_jax(opt, drop=["set_learning_rate"])[1:])
    assert back.learning_rate("a.v") == 1e-3


def test_a_state_refuses_another_config_also_once_it_was_pickled():
    _, params, state = into_jax(up.Optimizer(up.Adam(), random_arrays(SHAPES)))
    other, state = up.Adam(beta1=0.5), pickle.loads(pickle.dumps(state))
    for call in (
        lambda: uo.transformation(other).update(params, state),
        lambda: uo.from_optax(other, params, state),
        lambda: uo.to_optax(up.Optimizer(other, random_arrays(SHAPES)), params, state),
        lambda: uo.evaluation_params(other, params, state),
    ):
        with pytest.raises(up.ConfigError, match="beta1: 0.9 in the state, 0.5 here"):
            call()
    assert uo.transformation(up.Adam()).update(params, state)[1].iteration == 1


def test_the_state_of_other_transformations_in_a_chain_needs_drop():
    params, ours = jax.tree.map(jnp.array, random_arrays(SHAPES)), uo.transformation(up.Adam())
    uo.from_optax(up.Adam(), params, optax.chain(optax.clip(1), ours).init(params))
    state = optax.chain(ours, optax.ema(0.9)).init(params)
    with pytest.raises(up.ConfigError, match=r"drop=\['chain'\]"):
        uo.from_optax(up.Adam(), params, state)
    assert uo.from_optax(up.Adam(), params, state, drop=["chain"]).iteration == 0


def test_an_nnx_parameter_has_one_name(nnx):
    layers = {name: {"kernel": nnx.Param(jnp.ones(2))} for name in ("query", "value")}
    config = {"updater": up.Adam(), "groups": [{"match": "*value*", "frozen": True}]}
    params = nnx.State(layers)
    layout = uo.from_optax(config, params, uo.transformation(config).init(params)).layout
    assert {x: y.frozen for x, y in layout.items()} == {"query.kernel": False, "value.kernel": True}


def test_sharded_state_gives_the_result_of_one_device():
    python(
        ROOT / "tests" / "workers" / "mesh_worker.py",
        env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"},
    )


def test_linens_train_state_steps_as_with_optaxs_own():
    linen = pytest.importorskip("flax.linen")
    from flax.training.train_state import TrainState

    boxed = linen.with_partitioning(linen.initializers.ones, (None, "model"))
    model, x = (
        linen.Dense(2, kernel_init=boxed, bias_init=linen.initializers.ones),
        jnp.ones((1, 3)),
    )
    theirs = optax.adamw(1e-3, weight_decay=0.01, mask={"params": {"kernel": True, "bias": False}})
    step = jax.jit(
        lambda s: s.apply_gradients(grads=jax.grad(lambda p: model.apply(p, x).sum())(s.params))
    )
    ends = [
        step(step(TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), x), tx=tx)))
        for tx in (uo.transformation(NO_DECAY_ON_BIAS), theirs)
    ]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-7), *(end.params for end in ends))
    assert ends[0].opt_state.slots["m"]["params"]["kernel"].names == (None, "model")
    opt = uo.from_optax(NO_DECAY_ON_BIAS, ends[0].params, ends[0].opt_state)
    assert list(opt.layout) == ["params.bias", "params.kernel"] and opt.iteration == 2


def network(nnx):
    return nnx.Sequential(nnx.Linear(3, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)))


def test_nnxs_optimizer_steps_as_the_host_does(nnx):
    config = {"updater": up.AdamW(), "groups": [{"match": "*.bias", "frozen": True}], "ema": {}}
    model = network(nnx)
    optimizer = nnx.Optimizer(model, uo.transformation(config), wrt=nnx.Param)
    opt = uo.from_optax(config, nnx.state(model), optimizer.opt_state)
    assert list(opt.layout) == ["layers.0.bias", "layers.0.kernel"]

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.ones(3)).sum())(model))

    for _ in range(2):
        step(model, optimizer)
        opt.step({"layers.0.kernel": np.ones((3, 2), np.float32)})
    assert_same_run(uo.from_optax(config, nnx.state(model), optimizer.opt_state), opt, 1e-6)

    opt.set_learning_rate(0.5)  # which adds leaves
    model = network(nnx)
    optimizer = nnx.Optimizer(model, uo.transformation(config), wrt=nnx.Param)
    params, optimizer.opt_state = uo.to_optax(opt, nnx.state(model), optimizer.opt_state)
    nnx.update(model, params)
    step(model, optimizer)
    opt.step({"layers.0.kernel": np.ones((3, 2), np.float32)})
    assert_same_run(uo.from_optax(config, nnx.state(model), optimizer.opt_state), opt, 1e-5)


def test_what_is_no_parameter_or_no_optimizer_of_ours_is_named(tmp_path):
    with pytest.raises(up.LayoutError, match="'key' is a random key"):
        uo.from_optax(up.Sgd(), {"key": jax.random.key(0)}, ())
    with pytest.raises(up.ConfigError, match="from_optax"):
        up.Checkpoints(tmp_path).save(uo.transformation(up.Sgd()).init({"w": jnp.ones(1)}))


def test_a_checkpoint_with_the_first_releases_names_goes_on(nnx, path):
    config = {"updater": up.Momentum(learning_rate=0.25, momentum=0.5), "state_dtype": "bfloat16"}
    tx, params = uo.transformation(config), nnx.state(network(nnx))
    shapes = {"layers.0.bias.value": (2,), "layers.0.kernel.value": (3, 2)}
    old = on_host(up.Optimizer(config, random_arrays(shapes, dtype=np.float32)), range(2))
    old.save(path)
    restored = uo.from_optax(config, params, tx.init(params))
    restored.restore(path)
    grads = gradients(old.params, 2)
    expected = copy.deepcopy(old)
    expected.step(grads)
    for opt in (up.load(path), restored):
        moved, state = uo.to_optax(opt, params, tx.init(params))
        as_tree = jax.tree.unflatten(jax.tree.structure(params), grads.values())
        back = uo.from_optax(config, *stepper(tx)(moved, state, as_tree))
        assert [fingerprint(back)[name.removesuffix(".value")] for name in shapes] == [
            fingerprint(expected)[name] for name in shapes
        ]
