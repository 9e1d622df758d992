"""8-bit state, and bfloat16 weights without a master."""

import io
import json

import numpy as np
import pytest
from helpers import BY_ROWS, fingerprint, python, random_arrays, train
from ml_dtypes import bfloat16

import updaters as up

# Blocks within long rows, rows of one short block, blocks across rows, and a tensor that stays wide.
SHAPES = {"long": (15, 601), "short": (83, 50), "narrow": (1031, 5), "small": (7, 5)}
SIX_BYTES = {"state_dtype": "8bit", "master_weights": False}


def eight_bit(rule, values, **more):
    return up.Optimizer({"updater": rule, "state_dtype": "8bit", **more}, values)


def test_every_rule_resumes_exactly_and_stays_near_float32(rule, path):
    values = random_arrays(SHAPES, dtype="f4")
    values["short"] = values["short"].copy("F")
    train(eight_bit(rule, values), 2).save(path)
    up.set_num_threads(1)
    resumed, wide = train(up.load(path), 2, start=2), train(up.Optimizer(rule, values), 4)
    up.set_num_threads(3)
    assert fingerprint(resumed) == fingerprint(train(eight_bit(rule, values), 4))
    for name, start in values.items():
        # A value keeps 3 bits of mantissa, so it is off by at most an eighth.
        error, moved = (
            np.linalg.norm(wide.params[name] - x) for x in (resumed.params[name], start)
        )
        assert error <= (
            moved * (0.4 if rule.type == "Lion" else 1 / 8)
            if name != "small" or rule.type == "Prodigy"
            else 0
        )


@pytest.mark.parametrize(
    "config",
    [
        {"updater": up.Momentum()},
        {"updater": up.RmsProp(), "clip": up.AdaptiveClip(threshold=1e9)},
        {"updater": up.Lars(trust_coefficient=1), "clip": up.AdaptiveClip(threshold=1e9, axis=1)},
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_the_back_ends_code_alike(config, order, monkeypatch):
    results = []
    for backend in ("cpu", "reference"):
        monkeypatch.setenv("UPDATERS_BACKEND", backend)
        values = {name: x.copy(order) for name, x in random_arrays(SHAPES, dtype=bfloat16).items()}
        opt = train(up.Optimizer(config | SIX_BYTES, values), 2)
        rows = {name: [-1, *range(shape[0] - 2), -1] for name, shape in SHAPES.items()}
        for _ in range(2):
            if config["updater"].type in BY_ROWS:
                opt.step({name: up.SparseRows([4, 1], x[:2]) for name, x in values.items()})
            opt = train(opt.rebuild(opt.params, rows=rows)[0], 1, start=5)
        results.append((opt.state.flat.tobytes(), opt.params.flat.tobytes()))
    assert results[0] == results[1]


def test_threads_change_no_bit():
    shapes, results = {"a": (3, 100_001), "b": (5000, 70), "c": (90_001, 3)}, []
    for threads in (1, 2, 5):
        up.set_num_threads(threads)
        groups = [{"match": "b", "updater": up.Lamb()}]
        opt = train(eight_bit(up.Adam(), random_arrays(shapes, dtype="f4"), groups=groups), 2)
        opt.step({"c": up.SparseRows(np.arange(90_000), np.ones((90_000, 3), "f4"))})
        results.append(fingerprint(opt))
    assert results[0] == results[1] == results[2]


def test_a_value_rounds_to_a_neighbour_with_three_bits_without_bias(backend):
    opt = eight_bit(up.Momentum(), {"w": np.zeros(10_001, "f4")})
    opt.step({"w": np.full(10_001, -(1 + 2**-5), "f4")})
    values, counts = np.unique(opt.state["w"]["velocity"], return_counts=True)
    assert values.tolist() == [-1.125, -1] and counts[0] / 10_001 == pytest.approx(0.25, abs=0.015)
    assert opt.state.flat.nbytes == 10_004 + 40 * 4
    with pytest.raises(ValueError, match="read-only"):
        opt.state["w"]["velocity"][0] = 0


class FirstReleaseAdam(up.Adam):
    def slots(self):
        return {"m": 0.0, "v": 0.0}


@pytest.mark.parametrize("rule", [up.AdamW(weight_decay=0), FirstReleaseAdam()])
@pytest.mark.parametrize("small", [1e-2, 3e-4, 1e-5, 1e-7])
def test_no_step_is_large_beside_a_large_neighbour(rule, small):
    opt, largest = eight_bit(rule, {"w": np.zeros(4096, "f4")}), 0
    for step in range(60):
        opt.grads["w"], before = small * (step < 30), opt.params.flat.copy()
        opt.grads["w"][::256] = 1
        opt.step()
        largest = max(largest, abs(opt.params.flat - before).max())
    assert 0.9 < largest / rule.learning_rate < 3


def test_an_idle_second_moment_decays_and_an_idle_weight_stays():
    start = np.ones((16, 256), bfloat16)
    opt = up.Optimizer({"updater": up.AdamW(weight_decay=0), **SIX_BYTES}, {"w": start})
    opt.grads["w"][:, :128] = 1
    for _ in range(2000):
        opt.step()
    before = opt.state["w"]["v"][:, 1:128].mean()
    opt.grads["w"][:, 1:] = 0
    for _ in range(1000):
        opt.step()
    assert opt.state["w"]["v"][:, 1:128].mean() / before == pytest.approx(0.999**1000, rel=0.03)
    assert (opt.params["w"][:, 128:] == 1).all() and not opt.state["w"]["m"][:, 128:].any()
    assert opt.params["w"][:, 0].astype(float).mean() == pytest.approx(1 - 3000 * 1e-3, rel=0.05)


@pytest.mark.parametrize("name", ["long", "narrow"])
def test_rows_that_are_not_listed_or_are_carried_over_keep_their_state(name, backend):
    opt = train(eight_bit(up.Adam(), random_arrays({name: SHAPES[name]})), 2)
    before = opt.state[name]["v"]
    opt.step({name: up.SparseRows([1], np.full((1, SHAPES[name][1]), 30.0))})
    order = [-1, *range(SHAPES[name][0] - 1, 1, -1), 1]
    after = opt.rebuild(opt.params, rows={name: order})[0].state[name]["v"]
    assert (
        (after[1:-1] == before[order[1:-1]]).all()
        and not after[0].any()
        and (after[-1] > 0.8).all()
    )


def test_a_group_keeps_float32_and_a_run_converts_both_ways(path):
    values, groups = (
        random_arrays(SHAPES, dtype="f4"),
        [{"match": "short", "state_dtype": "float32"}],
    )
    wide = train(up.Optimizer(up.Adam(), values), 3)
    wide.save(path)
    size, narrow = path.stat().st_size, eight_bit(up.Adam(), values, groups=groups)
    narrow.restore(path, config="current")
    assert fingerprint(narrow) == fingerprint(wide.rebuild(wide.params, config=narrow.config)[0])
    for name, tolerance in (("long", 1 / 16), ("narrow", 1 / 16), ("short", 0), ("small", 0)):
        np.testing.assert_allclose(narrow.state[name]["v"], wide.state[name]["v"], rtol=tolerance)
    narrow.save(path)
    wide.restore(path, config="current")
    assert fingerprint(wide) == fingerprint(narrow) and path.stat().st_size < 0.7 * size
    assert fingerprint(narrow.rebuild(narrow.params, config=up.Adam())[0]) == fingerprint(wide)


def test_slots_that_must_stay_precise_do(path):
    values = random_arrays(SHAPES, dtype="f4")
    for rule in (up.TorchAdagrad(), up.Ftrl(), up.Adafactor()):
        assert fingerprint(train(eight_bit(rule, values), 3)) == fingerprint(
            train(up.Optimizer(rule, values), 3)
        )


def test_layers_step_their_slices_of_the_bytes():
    config = {"updater": up.ScheduleFreeAdamW(), "state_dtype": "8bit"}
    opt = up.Optimizer(config, random_arrays({"fc.w": (70, 65), "fc.b": (3,)}, dtype="f4"))
    params, state = opt.params.flat.copy(), np.empty(opt.layout.state_size, np.uint8)
    layer = opt.layout.instantiate("fc", state, initialize=True)
    for iteration in range(3):
        opt.grads.flat = np.cos(params)
        layer.step(params, np.cos(params), iteration)
        opt.step()
    assert state.tobytes() == opt.state.flat.tobytes() and (layer.state["w"]["v"] > 0).all()


def test_without_a_master_small_updates_still_add_up_and_float16_is_refused(backend, path):
    config = {"updater": up.Sgd(learning_rate=2**-12), "master_weights": False}
    opt = up.Optimizer(config, {"w": np.ones(3000, bfloat16)})
    opt.grads["w"] = 1
    for _ in range(256):
        opt.step()
    assert opt.params["w"].astype(float).mean() == pytest.approx(1 - 2**-4, abs=1e-3)
    opt.save(path)
    assert path.stat().st_size < 7500 and fingerprint(train(up.load(path), 2)) == fingerprint(
        train(opt, 2)
    )
    with pytest.raises(up.LayoutError, match="'w' is float16"):
        up.Optimizer(config, {"w": np.ones(3, "f2")})


def test_the_command_decodes(tmp_path):
    narrow = train(eight_bit(up.Adam(), random_arrays(SHAPES, dtype="f4")), 2)
    narrow.save(tmp_path / "a")
    narrow.rebuild(narrow.params, config=up.Adam())[0].save(tmp_path / "b")
    (tmp_path / "c.json").write_text(narrow.config.to_json())

    def command(*arguments):
        return json.loads(python("-m", "updaters", *arguments, "--json", cwd=tmp_path).stdout)

    assert command("diff", "a", "b")["values"] == []
    assert command("check", "c.json", "--model", "b")["bytes"]["state"] == narrow.state.flat.nbytes


def test_torch_holds_the_codes_and_hands_over_the_values():
    torch, ut = pytest.importorskip("torch"), pytest.importorskip("updaters.interop.torch")
    config, model = {"updater": up.AdamW(), **SIX_BYTES}, torch.nn.Linear(300, 200).bfloat16()
    first, second, wide = (ut.Optimizer(model, x) for x in (config, config, up.AdamW()))
    model(torch.randn(300).bfloat16()).sum().backward()
    first.step()
    torch.save(first.state_dict(), file := io.BytesIO())
    assert file.tell() < 2.2 * 60_000 + 6000
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(saved)
    wide.load_state_dict(saved, config="current")
    assert second.inner.state.flat.tobytes() == first.inner.state.flat.tobytes()
    expected = torch.tensor(first.inner.state["weight"]["v"])
    second.load_state_dict(ut.to_torch(first).state_dict())
    for optimizer in (first, second, wide, ut.to_torch(first)):
        assert expected.any() and (optimizer.state[model.weight]["exp_avg_sq"] == expected).all()
    with pytest.raises(RuntimeError, match="[Ii]nplace"):
        first.state[model.weight]["exp_avg"].zero_()
    first.state[model.weight]["exp_avg"] = torch.ones(200, 300)
    assert (first.inner.params is not None) and (first.inner.state["weight"]["m"] == 1).all()
