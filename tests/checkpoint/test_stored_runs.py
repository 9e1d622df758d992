"""What a release stored goes on as it did then, though its config would now be refused."""

import json
import pickle
import shutil

import numpy as np
import pytest
from helpers import ROOT, python
from released import write_refused as then

import updaters as up

FOLDER = then.FOLDER
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
PICKLES = pickle.loads((FOLDER / "pickles.pkl").read_bytes())


def assert_goes_on(values, name):
    np.testing.assert_allclose(values, EXPECTED[name], rtol=1e-6)  # float32, and any library's pow


@pytest.mark.parametrize("name", then.CONFIGS)
def test_a_checkpoint_goes_on_also_after_another_save(name, path):
    opt, restored = up.load(FOLDER / f"{name}.ckpt"), up.Optimizer(up.Sgd(), then.values(1))
    restored.restore(FOLDER / f"{name}.ckpt", config="saved")
    then.advance(opt, [3])
    opt.rebuild(opt.params)[0].save(path)
    assert then.advance(up.load(path), range(4, 9)) == then.advance(opt, range(4, 9))
    assert_goes_on(then.advance(opt, ()), name)
    assert_goes_on(then.advance(restored, range(3, 9)), name)


@pytest.mark.parametrize("name", ["negative reward", "no cooldown", "narrow start"])
def test_the_same_program_restores_it_as_it_was(name):
    (opt := up.Optimizer(then.CONFIGS[name], then.values(1))).restore(FOLDER / f"{name}.ckpt")
    assert_goes_on(then.advance(opt, range(3, 9)), name)


@pytest.mark.parametrize("name", ["dead pattern", "typed group", "poly", "accuracy"])
def test_a_user_could_no_longer_give_that_config(name):
    with pytest.raises(up.ConfigError):
        up.Optimizer(then.CONFIGS[name], then.values(0))


@pytest.mark.parametrize("name", then.CONFIGS)
def test_a_pickle_goes_on(name):
    objects = pickle.loads(PICKLES[name])
    assert [*objects["layout"].values()] == [*objects["optimizer"].layout.values()]
    assert (
        objects["params"]["body.bias"].tolist() == objects["optimizer"].params["body.bias"].tolist()
    )
    again = pickle.loads(pickle.dumps(objects["optimizer"]))
    assert_goes_on(then.advance(again, range(3, 9)), name)


def test_a_layers_pickle_goes_on_in_a_new_process():
    script = f"""import pickle, sys, numpy as np
objects = pickle.loads(pickle.load(open({str(FOLDER / "pickles.pkl")!r}, "rb"))["layer"])
objects["updater"].step(weights := np.ones(9), np.arange(9.0), 1)
print([weights.tolist(), list(objects["placement"].shape)])"""
    weights, shape = json.loads(python("-c", script, cwd=ROOT).stdout)
    assert_goes_on(weights, "layer")
    assert shape == [3]


def test_a_stores_best_is_still_its_best(tmp_path):
    store = up.Checkpoints(
        shutil.copytree(FOLDER / "store", tmp_path / "run"), keep_last=1, keep_best="loss"
    )
    store.restore_latest(opt := up.Optimizer(then.ADAMW, then.values(0)))
    then.advance(opt, [2])
    store.save(opt, metrics={"loss": 3})
    assert [up.load(x).iteration for x in store.paths()] == [1, 3]


@pytest.mark.filterwarnings("ignore:.*configs get yours")
def test_ours_never_steps_a_users_rule_of_the_same_name_nor_theirs_ours(path):
    with pytest.raises(up.CheckpointError, match="StableAdamW is a type of your own"):
        up.load(FOLDER / "own rule.ckpt")
    up.Optimizer(up.StableAdamW(), then.values(0)).save(path)

    @up.register
    class StableAdamW(up.UpdaterConfig):
        learning_rate: up.LearningRate = 0.1

        def slots(self):
            return {"m": 0.0, "v": 0.0}

        def update(self, w, g, state, clock):
            return self.learning_rate * g

    assert type(up.load(path).config.updater) is up.StableAdamW
    up.load(FOLDER / "own rule.ckpt").save(path)
    assert type(up.load(path).config.updater) is StableAdamW


def test_torchs_pickle_and_a_file_without_the_module():
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    assert_goes_on(then.advance(pickle.loads(PICKLES["torch"]).inner, range(3, 9)), "dead pattern")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = ut.Optimizer(model.parameters(), up.Adam(), model=model)
    with pytest.warns(up.UpdatersWarning, match="never held.*running_mean"):
        optimizer.restore(path := FOLDER / "without the module.ckpt")
    assert model[0].weight.tolist() == up.load(path).params["0"].tolist()


def test_jaxs_pickle_and_orbax_state_go_on():
    orbax, uo = (pytest.importorskip(x) for x in ("orbax.checkpoint", "updaters.interop.optax"))
    import jax

    with jax.enable_x64(False):
        tx = uo.transformation(then.CONFIGS["negative reward"])
        template = {"params": then.values(0), "state": tx.init(then.values(0))}
        with orbax.StandardCheckpointer() as reader:
            restored = reader.restore(FOLDER.absolute() / "orbax", template)
        for params, state in (
            pickle.loads(PICKLES["jax"]),
            (restored["params"], restored["state"]),
        ):
            assert_goes_on(then.flat(then.advance_in_jax(tx, params, state, range(3, 9))[0]), "jax")


def test_a_run_whose_pattern_ends_in_nnxs_value_goes_on(nnx):
    uo = pytest.importorskip("updaters.interop.optax")
    import jax

    with jax.enable_x64(False):
        tx = uo.transformation((saved := up.load(FOLDER / "boxed.ckpt")).config)
        params, state = uo.to_optax(saved, then.boxed_params(), tx.init(then.boxed_params()))
        assert_goes_on(then.flat(then.advance_in_jax(tx, params, state, range(3, 9))[0]), "boxed")
