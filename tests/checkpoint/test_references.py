"""Checkpoints from earlier releases open whole, and go on as they did then."""

import json
import pickle
import re
import zipfile

import msgpack
import numpy as np
import pytest
from helpers import RECORDED, ROOT, fingerprint, python, train
from references import MIXED, Halving, mixed_model, outcome, outcome_by_name, torch_model
from released.write_pickles import objects

import updaters as up
from updaters.interop import dl4j

V1, V2, V3 = (ROOT / "state" / f"v{number}" for number in (1, 2, 3))
PICKLES = ROOT / "tests" / "released" / "pickles.pkl"
EXPECTED = json.loads((V1 / "expected.json").read_text())
BY_NAME = {
    folder / name: values
    for folder in (V2, V3)
    for name, values in json.loads((folder / "expected.json").read_text()).items()
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_reference_checkpoint_resumes_to_its_recorded_values(name):
    for key, values in outcome(up.load(V1 / name)).items():
        # Another C library's pow, or another BLAS under Muon, may differ in the last bit.
        np.testing.assert_allclose(values, EXPECTED[name][key], rtol=1e-12, atol=1e-15, err_msg=key)


def assert_resumes(opt, path):
    found = outcome_by_name(opt)
    assert found.keys() == BY_NAME[path].keys()
    for key, values in found.items():
        np.testing.assert_allclose(values, BY_NAME[path][key], 1e-12, 1e-15, err_msg=key)


@pytest.mark.parametrize("file", BY_NAME, ids=lambda x: x.relative_to(V1.parent).as_posix())
def test_a_later_versions_reference_resumes_to_its_recorded_values(file):
    up.register(Halving)
    assert_resumes(up.load(file), file)


def test_version_2s_adapter_file_and_state_dict_are_whole():
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    first = ut.Optimizer(mixed_model(), MIXED)
    first.restore(V2 / "adapter.ckpt")
    assert first.param_groups[0]["betas"] == (0.5, 0.75)
    assert_resumes(first.inner, V2 / "mixed.ckpt")
    second = ut.Optimizer(mixed_model(), MIXED)
    second.restore(V2 / "mixed.ckpt")
    second.state.clear()
    second.load_state_dict(torch.load(V2 / "state_dict.pt", weights_only=True))
    assert_resumes(second.inner, V2 / "mixed.ckpt")


def version_of(path):
    return int.from_bytes(path.read_bytes()[8:12], "little")


def runs_in(folder):
    for path in (x for x in folder.rglob("*.ckpt") if f"v{version_of(x)}" == folder.name):
        data = path.read_bytes()
        yield msgpack.unpackb(
            data[32:][: int.from_bytes(data[12:16], "little")], strict_map_key=False
        )["run"]


def documented(folder):
    cells = re.findall(
        r"^\| ((?:`\w+`(?:, )?)+) ", (folder / "README.md").read_text(), re.MULTILINE
    )
    return set(re.findall(r"\w+", " ".join(cells)))


def test_version_2s_references_have_each_of_its_keys():
    keys = set()
    for run in runs_in(V2):
        keys |= {*run, *(key for x in run["parameters"].values() for key in x)}
        keys |= {y.get("encoding") for x in run["parameters"].values() for y in x["slots"].values()}
    assert keys >= {*documented(V2), "float32", "unsigned", "momentum"}


def test_version_3s_references_have_each_of_its_keys():
    keys = {
        key for run in runs_in(V3) for key in (*run, *run.get("replica", ()), *run.get("store", ()))
    }
    keys |= {key for run in runs_in(V3) for x in run["parameters"].values() for key in x}
    assert keys >= {*documented(V3), "for_best"} - {"changed"}


def test_version_3s_generators_and_changed_weights_are_whole(path):
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    ut.Optimizer(torch_model(), up.Adam()).restore(up.Checkpoints(V3 / "store").paths()[0])
    assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(0)))
    (model := mixed_model()).base.weight.add_(1)
    restarted = ut.Optimizer(model, MIXED)
    restarted.load_state_dict(torch.load(V3 / "state_dict.pt", weights_only=True))
    restarted.save(path, frozen=False)
    ut.Optimizer(other := mixed_model(), MIXED).restore(path)
    assert other.base.weight.equal(model.base.weight)


def test_extras_and_a_dl4j_attachment_are_whole(tmp_path):
    assert repr(up.load(V1 / "features.ckpt").extra) == repr(
        {1: (np.arange(2), 2**70, np.float32(0.5))}
    )
    dl4j.save(up.load(V1 / "dl4j.ckpt"), tmp_path / "out.zip")
    with (
        zipfile.ZipFile(tmp_path / "out.zip") as ours,
        zipfile.ZipFile(RECORDED / "dl4j-runs" / "pretrained.zip") as theirs,
    ):
        assert ours.read("updaterState.bin") == theirs.read("updaterState.bin")


def test_a_torch_checkpoint_and_state_dict_are_whole():
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    first = ut.Optimizer(model := torch_model(), up.Adam())
    first.restore(V1 / "torch.ckpt")
    assert model[1].running_mean.tolist() == [0.5, 0.5]
    second = ut.Optimizer(model, up.Adam())
    second.load_state_dict(torch.load(V1 / "state_dict.pt", weights_only=True))
    assert fingerprint(second.inner) == fingerprint(up.load(V1 / "torch.ckpt"))


def test_the_first_releases_pickles_load_and_work():
    then, now = pickle.loads(PICKLES.read_bytes()), objects()
    assert then["config"] == now["config"] and then["reports"] == now["reports"]
    assert [up.UpdaterConfig.parse(rule.to_json()) for rule in then["rules"]] == then["rules"]
    assert then["legacy"].to_json() == now["legacy"].to_json()
    assert list(then["layout"].values()) == list(now["layout"].values())
    assert then["layout"].layer("a") == now["layout"].layer("a")
    np.testing.assert_allclose(then["params"]["tied.w"], now["params"]["tied.w"], rtol=1e-14)
    updates = []
    for each in (then, now):
        train(each["optimizer"], 2).step({"a.w": each["rows"]})
        each["updater"].apply(update := np.ones(2), 1)
        updates.append([*update, *each["optimizer"].evaluation_params().flat])
    np.testing.assert_allclose(*updates, rtol=1e-14)


def test_a_pickle_of_a_class_that_moved_loads_before_anything_is_imported():
    script = r"import pickle; print(pickle.loads(b'cupdaters.kernels.sparse\nSparseRows\n.'))"
    assert "SparseRows" in python("-c", script).stdout
