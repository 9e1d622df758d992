"""The checks that every rank of a real process group runs. `test_distributed.py` starts it."""

import datetime
import os
import signal
import sys
import unittest.mock
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import FEATURES, fingerprint, random_arrays
from ml_dtypes import bfloat16

import updaters as up
from updaters.distributed import ShardedOptimizer
from updaters.interop import torch as ut

SHAPES = {
    "a.w": (13, 7),
    "a.b": (13,),
    "ice.w": (5,),
    "m.w": (6, 5),
    "s": (),
    "c.w": (11, 3),
    "c.b": (4,),
}
VALUES = random_arrays(SHAPES) | {"c.w": np.ones((11, 3), order="F")}
GROUPS = [
    {"match": "ice.*", "frozen": True},
    {"match": "m.w", "updater": up.Adafactor(learning_rate=0.01)},
    {
        "match": "c.*",
        "updater": up.ScheduleFreeAdamW(learning_rate=0.0025),
        "clip": up.ClipL2PerLayer(threshold=0.1),
    },
]
CONFIG = up.TrainingConfig(
    updater=up.TorchNAdam(learning_rate=up.Exponential(initial_value=0.1, gamma=0.9)),
    groups=GROUPS, clip=up.GlobalNorm(max_norm=0.5), ema={"decay": 0.5},
    plateau={"window_size": 1, "patience": 1, "cooldown": 0},
)  # fmt: skip


def gradients(step, rank, shapes=SHAPES):
    """One is missing on one rank, and one on all."""
    missing = ["c.b"] + ["a.b"] * (rank == 1)
    return random_arrays(shapes, [step, rank]) | dict.fromkeys(missing)


def step_both(sharded, single, steps):
    shapes = {name: place.shape for name, place in single.layout.items()}
    for step in steps:
        each = [gradients(step, rank, shapes) for rank in range(SIZE)]
        total = {
            name: sum(g[name] for g in each if g[name] is not None)
            for name in shapes
            if name != "c.b"
        }
        ours = sharded.step(each[RANK], batch_size=RANK + 1)
        expected = single.step(total, batch_size=SIZE * (SIZE + 1) / 2)
        assert ours == expected or ours == pytest.approx(expected, rel=1e-13)  # or no norm is taken
    np.testing.assert_allclose(sharded.params.flat, single.params.flat, rtol=0, atol=1e-13)


def check_it_matches_one_process():
    for config in (CONFIG, CONFIG.replace(accumulate=2)):
        sharded = ShardedOptimizer(config, {name: x + RANK for name, x in VALUES.items()})
        single = up.Optimizer(config, VALUES)
        for step in range(0, 6, 2):
            step_both(sharded, single, [step, step + 1])
            sharded.observe({"loss": step * (RANK - 0.4)})
            single.observe(step * ((SIZE - 1) / 2 - 0.4))
        layers = [sharded.layer(name).state for name in ("a", "ice", "m", "s", "c")]
        assert np.concatenate(layers).tobytes() == sharded.state.flat.tobytes()
        assert sharded.learning_rate("s") == single.learning_rate("s") < 0.01
        np.testing.assert_allclose(
            sharded.evaluation_params().flat, single.evaluation_params().flat, atol=1e-13
        )
        change = {
            "params": {**single.params, "a.w": np.ones((15, 7))},
            "rows": {"a.w": [-1, *range(13), -1]},
        }
        step_both(sharded.rebuild(**change)[0], single.rebuild(**change)[0], range(6, 10))


def check_every_feature():
    for name, feature in FEATURES.items():
        config = {"updater": up.Momentum(learning_rate=0.1), **feature}
        values = random_arrays(
            {"a.w": (13, 7), "a.v": (3,), "a.b": (13,), "b.w": (6, 5), "c.b": (2,)}
        )
        if name != "groups":  # whose undivided gradients are a mean here, and a sum in one process
            sharded, single = ShardedOptimizer(config, values), up.Optimizer(config, values)
            step_both(sharded, single, range(5))
            sharded.save(FOLDER / "feature.ckpt")
            (sharded := ShardedOptimizer(config, values)).restore(FOLDER / "feature.ckpt")
            step_both(sharded, single, range(5, 9))


def check_sums_span_the_ranks():
    for rule in (
        up.Prodigy(),
        up.AdamW(cautious=True),
        up.StableAdamW(),
        up.RowWiseAdagrad(),
        up.Lamb(),
        up.SOAP(),
    ):
        groups = [{"match": "c.*", "clip": up.AdaptiveClip(threshold=0.1)}]
        rule = rule.replace(max_precondition_size=5) if rule.type == "SOAP" else rule
        config = {"updater": rule, "groups": groups}
        sharded, single = ShardedOptimizer(config, VALUES), up.Optimizer(config, VALUES)
        step_both(sharded, single, range(3))
        sharded.save(FOLDER / "sums.ckpt")
        (sharded := ShardedOptimizer(config, VALUES)).restore(FOLDER / "sums.ckpt")
        step_both(sharded, single, range(3, 5))


def check_the_number_of_ranks_changes_no_bit_of_8_bit_state():
    config = {"updater": up.AdamW(), "state_dtype": "8bit", "master_weights": False}
    values = random_arrays({"rows": (31, 301), "flat": (9001,)}, dtype=bfloat16)
    for names in (["rows"], ["flat"], values):
        own = {name: values[name] for name in names}
        sharded, single = ShardedOptimizer(config, own), up.Optimizer(config, own)
        for _ in range(3):
            sharded.step(own if RANK == 0 else {}, batch_size=1)
            single.step(own, batch_size=SIZE)
        sharded.save(FOLDER / "bytes.ckpt")
        assert fingerprint(up.load(FOLDER / "bytes.ckpt")) == fingerprint(single)


def check_each_rank_holds_its_share_and_collectives_do_not_grow():
    counts = []
    for tensors in (3, 300):
        opt = ShardedOptimizer(
            {"updater": up.Adam(), "state_dtype": "bfloat16"},
            {f"p{i}": np.ones(601, "f2") for i in range(tensors)},
        )
        assert abs(opt.state.flat.size - opt.layout.state_size / SIZE) <= 2
        opt.grads.flat = RANK + 1
        opt.step()
        before = dist.group.WORLD._get_sequence_number_for_group()
        opt.step(zero_grads=True)
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
        assert (opt.params.flat == np.float16(0.998)).all() and not opt.grads.flat.any()
    assert counts[0] == counts[1] > 0


def check_one_ranks_fault_is_every_ranks_error():
    last = RANK == SIZE - 1
    with pytest.raises(up.ConfigError, match="beta1: 0.9 on rank 0, 0.5 on rank"):
        ShardedOptimizer(up.Adam(beta1=0.5 if last else 0.9), VALUES)
    with pytest.raises(up.ConfigError, match="Adamm"):
        ShardedOptimizer({"type": "Adamm" if last else "Adam"}, VALUES)
    with pytest.raises(up.LayoutError, match="shape"):
        ShardedOptimizer(up.Adam(), {"w": np.ones(2 + last)})
    opt = ShardedOptimizer(CONFIG, VALUES)
    before = opt.params.flat.copy()
    for bad in (np.full(13, np.nan), np.ones(2), up.SparseRows([0], [1.0])):
        with pytest.raises(up.GradientError, match="'a.b'"):
            opt.step({"a.b": bad if last else np.ones(13)})
    with pytest.raises(up.CheckpointError, match="cannot save"):
        opt.save(FOLDER / "never.ckpt", extra={1, 2} if last else {})
    with pytest.raises(up.CheckpointError, match="shared file system"):
        up.Checkpoints(FOLDER / f"host{RANK}").save(opt)
    with pytest.raises(up.ConfigError, match="disagree"):
        opt.step(batch_size=2 if last else None)
    opt.epoch = int(last)
    with pytest.raises(up.ConfigError, match="disagree"):
        opt.step()
    assert (opt.params.flat == before).all() and opt.iteration == 0
    opt = ShardedOptimizer(CONFIG.replace(on_nonfinite="skip"), VALUES)
    assert opt.step({"s": np.inf if last else 1.0}).skipped


def check_it_steps_in_the_callers_buffers():
    layout = up.Layout(up.Adam(), {"w": 12})
    params, state = np.full(12, float(RANK)), np.empty(24 // SIZE)
    opt = ShardedOptimizer.from_buffers(layout, params=params, state=state, initialize=True)
    single = up.Optimizer(up.Adam(), {"w": np.zeros(12)})
    opt.step({"w": np.arange(12.0) + RANK})
    single.step({"w": np.arange(12.0) + (SIZE - 1) / 2})
    np.testing.assert_allclose(params, single.params.flat, rtol=1e-13)
    share = single.state.flat.reshape(2, SIZE, -1)[:, RANK].ravel()
    np.testing.assert_allclose(state, share, rtol=1e-13)
    with pytest.raises(up.LayoutError, match=f"Give it {state.size} values"):
        ShardedOptimizer.from_buffers(
            layout, params=params, state=single.state.flat, initialize=False, iteration=1
        )


def check_shards_stay_while_an_index_lists_them_and_no_longer():
    folder, opt = FOLDER / f"renamed{SIZE}", ShardedOptimizer(up.Adam(), VALUES)

    def on_rank_zero(action):
        if not RANK:
            action()
        dist.barrier()

    def saves():
        return len([*folder.rglob("*.shard")]) / SIZE

    on_rank_zero(lambda: (folder / "away").mkdir(parents=True))
    opt.save(folder / "run.ckpt")
    for iteration in (1, 2, 3):
        on_rank_zero(lambda: (folder / "run.ckpt").replace(folder / "old.ckpt"))
        opt.iteration = iteration
        opt.save(folder / "run.ckpt")
        assert (up.load(folder / "old.ckpt").iteration, saves()) == (iteration - 1, 2)
        dist.barrier()
    full = up.CheckpointError("No space left on device")
    for failing, name in ((SIZE - 1, "write_shard"), (0, "write_index")):
        broken = unittest.mock.patch(f"updaters.checkpoint.shards.{name}", side_effect=full)
        with broken if failing == RANK else nullcontext(), pytest.raises(up.CheckpointError):
            opt.save(folder / "run.ckpt")
        assert (up.load(folder / "run.ckpt").iteration, saves()) == (3, 2)
        dist.barrier()
    on_rank_zero(lambda: (folder / "run.ckpt").replace(folder / "away" / "run.ckpt"))
    on_rank_zero((folder / "old.ckpt").unlink)
    opt.save(folder / "run.ckpt")
    on_rank_zero(lambda: (folder / "away" / "run.ckpt").replace(folder / "back.ckpt"))
    assert (up.load(folder / "back.ckpt").iteration, saves()) == (3, 2)


def check_handlers_save_together_though_one_rank_is_already_in_its_step():
    opt = ShardedOptimizer(up.Adam(), VALUES)
    opt.step()
    earlier = signal.signal(signal.SIGUSR2, lambda *_: opt.save(FOLDER / "handler.ckpt"))

    class Signalling(dict):
        def items(self):
            signal.raise_signal(signal.SIGUSR2)
            return super().items()

    if RANK == 0:
        signal.raise_signal(signal.SIGUSR2)
    opt.step(Signalling(s=1.0) if RANK else {"s": 1.0})
    signal.signal(signal.SIGUSR2, earlier)
    assert (up.load(FOLDER / "handler.ckpt").iteration, opt.iteration) == (1, 2)
    with (
        unittest.mock.patch("updaters.distributed.ranks._PATIENCE", 3),
        pytest.raises(up.UpdatersError, match="stop_on"),
    ):
        opt.step() if RANK else opt.save(FOLDER / "never.ckpt")


def check_the_reference_back_end():
    os.environ["UPDATERS_BACKEND"] = "reference"
    check_it_matches_one_process()
    check_sums_span_the_ranks()
    del os.environ["UPDATERS_BACKEND"]


def check_the_torch_adapter():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(5, 3).double(), torch.nn.Linear(5, 3).double()
    theirs.load_state_dict(ours.state_dict())
    ours.register_buffer("projection", torch.tensor(RANK), persistent=False)
    optimizer, reference = (
        ut.Optimizer(ours, up.AdamW(), sharded=True),
        torch.optim.AdamW(theirs.parameters()),
    )
    for batch in torch.randn(3, SIZE, 5).double():
        for model, each, x in ((ours, optimizer, batch[RANK]), (theirs, reference, batch)):
            each.zero_grad()
            model(x).square().mean().backward()
            each.step()
        with pytest.raises(up.CheckpointError, match="share=True"):
            optimizer.state_dict()
        state = optimizer.state_dict(share=True)
        optimizer = ut.Optimizer(ours, up.AdamW(), sharded=True)
        optimizer.load_state_dict(state)
        ours.bias.data = ours.bias.data.clone()
        optimizer, _ = optimizer.rebuild(ours)
    assert ours.projection == 0
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-13)
    if RANK == 1:
        ours.float()
    with pytest.raises(up.LayoutError, match="each rank's share"):
        optimizer.step()


def check_what_would_see_only_one_ranks_gradients_is_refused():
    model = torch.nn.Linear(5, 3)
    optimizer, scaler = ut.Optimizer(model, up.Sgd(), sharded=True), torch.amp.GradScaler("cpu")
    for clip in (
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        lambda: model.bias.grad.data.clamp_(max=0.5),
    ):
        model(torch.ones(5)).sum().backward()
        clip()
        with pytest.raises(up.GradientError, match="clip_grad_norm_.*GlobalNorm"):
            optimizer.step()
        optimizer.zero_grad()
    scaler.scale(model(torch.ones(5)).sum()).backward()
    with pytest.raises(up.UpdatersError, match="grad_scale="):
        scaler.step(optimizer)
    optimizer.zero_grad(set_to_none=False)
    for _ in range(2):
        model(torch.ones(5)).sum().backward()
    optimizer.step()
    assert optimizer.inner.iteration == 1


def check_the_torch_adapter_on_a_gpus_way():
    os.environ.update(UPDATERS_BACKEND="triton", TRITON_INTERPRET="1")
    check_the_torch_adapter()
    del os.environ["UPDATERS_BACKEND"]


def check_saving_and_restoring():
    """Three ranks save in mid-accumulation. Two restore that, and save it again."""
    config = CONFIG.replace(accumulate=2)
    opt, store = ShardedOptimizer(config, VALUES), up.Checkpoints(FOLDER / "store", keep_last=1)
    if store.restore_latest(opt):
        opt.save(FOLDER / "two.ckpt")
        step_both(opt, up.load(FOLDER / "two.ckpt"), range(5, 8))
        return
    step_both(opt, single := up.Optimizer(config, VALUES), range(5))
    for _ in range(2):
        store.save(opt, extra={"seed": np.arange(3)})
        opt.save(FOLDER / "three.ckpt")
    np.testing.assert_allclose(
        up.load(FOLDER / "three.ckpt").state.flat, single.state.flat, atol=1e-13
    )


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    RANK, SIZE, FOLDER = dist.get_rank(), dist.get_world_size(), Path(sys.argv[1])
    for name in sys.argv[2:] or [name for name in globals() if name.startswith("check_")]:
        globals()[name]()
    dist.barrier()
    dist.destroy_process_group()
