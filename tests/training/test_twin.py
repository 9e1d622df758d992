"""Random calls on random configs, beside a twin that is reloaded at random points."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ON_WINDOWS, RULES, fingerprint, random_arrays
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import updaters as up

SHAPES = {"a.w": (3, 2), "a.v": (2, 2), "b.w": (4, 2)}
NAMES = st.sampled_from(sorted(SHAPES))
RATES = st.sampled_from(
    [
        0.01,
        up.Exponential(initial_value=0.02, gamma=0.9, schedule_type="epoch"),
        up.Linear(initial_value=0.03, steps=9),
    ]
)


def configs(rules, features):
    updater = st.builds(
        lambda kind, rate: kind().with_learning_rate(rate) if kind().has_learning_rate else kind(),
        st.sampled_from(rules),
        RATES,
    )
    changes = st.one_of(
        st.just({"frozen": True}),
        st.just({"learning_rate_scale": 2}),
        st.fixed_dictionaries({"updater": updater}),
    )
    optional = {
        "groups": st.lists(
            st.builds(lambda name, x: {"match": name, **x}, NAMES, changes), max_size=2
        ),
        "accumulate": st.integers(1, 3),
        "plateau": st.just({"window_size": 2, "patience": 1, "cooldown": 0}),
    }
    return st.fixed_dictionaries(
        {"updater": updater, "on_nonfinite": st.sampled_from(["raise", "skip"])},
        optional=optional | features,
    )


FEATURES = {
    "clip": st.sampled_from([up.GlobalNorm(max_norm=1), up.ClipL2PerLayer()]),
    "regularization": st.sampled_from([up.L1(coefficient=0.01), up.WeightDecay(coefficient=0.1)]),
    "ema": st.just({"decay": 0.5}),
    "state_dtype": st.just("bfloat16"),
}


def machine(configs, dtypes):
    class Twins(RuleBasedStateMachine):
        @initialize(config=configs, dtype=st.sampled_from(dtypes))
        def start(self, config, dtype):
            self.folder, self.dtype = tempfile.TemporaryDirectory(), dtype
            self.path = Path(self.folder.name) / "run.ckpt"
            self.pair = [up.Optimizer(config, random_arrays(SHAPES, dtype=dtype)) for _ in range(2)]

        def teardown(self):
            if hasattr(self, "folder"):
                self.folder.cleanup()

        def both(self, call):
            outcomes = []
            for opt in self.pair:
                try:
                    outcomes.append(repr(call(opt)))
                except up.UpdatersError as error:
                    outcomes.append(repr(error))
            assert outcomes[0] == outcomes[1]

        @rule(
            seed=st.integers(0, 99),
            kinds=st.tuples(*[st.sampled_from("dddsm")] * 3),
            poison=st.sampled_from([1] * 7 + [np.nan]),
            batch=st.sampled_from([None, 3]),
        )
        def step(self, seed, kinds, poison, batch):
            shapes = {name: self.pair[0].layout[name].shape for name in SHAPES}
            dense = random_arrays(shapes, seed, self.dtype)
            gradients = {
                name: {"d": x * poison, "s": up.SparseRows([1, 1], x[:2]), "m": None}[kind]
                for (name, x), kind in zip(dense.items(), kinds, strict=True)
            }
            self.both(lambda opt: opt.step(gradients, batch_size=batch))

        @rule(call=st.sampled_from(["flush", "end_epoch", "catch_up"]))
        def simple_call(self, call):
            self.both(lambda opt: getattr(opt, call)())

        @rule(metric=st.sampled_from([1.0, 2.0, np.nan]))
        def observe(self, metric):
            self.both(lambda opt: opt.observe(metric))

        @rule(rate=st.none() | RATES, match=st.none() | NAMES | st.just("a.*"))
        def set_rate(self, rate, match):
            self.both(lambda opt: opt.set_learning_rate(rate, match))

        @rule(name=NAMES, value=st.sampled_from([0.5, -1.0]))
        def write_weights(self, name, value):
            self.both(lambda opt: opt.params.__setitem__(name, value))

        @precondition(lambda self: self.pair[0].layout["b.w"].shape[0] < 7)
        @rule(config=st.none() | configs)
        def rebuild(self, config):
            for index, opt in enumerate(self.pair):
                opt.flush()
                rows = [-1, *range(opt.layout["b.w"].shape[0])]
                params = {**opt.params, "b.w": opt.params["b.w"][rows]}
                self.pair[index], _ = opt.rebuild(
                    params, rows={"b.w": rows}, config=config, drop=["ema", "plateau"],
                    buffers={"params": None, "state": None},
                )  # fmt: skip

        @rule(
            how=st.sampled_from(
                ["load", *["map"] * (not ON_WINDOWS), "restore", "evaluating", "store", "copy"]
            )
        )
        def reload(self, how):
            twin = self.pair[1]
            if how == "copy":
                self.pair[1] = copy.deepcopy(twin)
            elif how == "evaluating":
                with twin.evaluating():
                    twin.save(self.path)
                self.pair[1] = up.load(self.path)
            elif how == "store":
                store = up.Checkpoints(
                    self.path.with_name("store"), every_seconds=0, background=True
                )
                store.maybe_save(twin)
                twin.step()
                assert store.restore_latest(twin)
            else:
                twin.save(self.path)
                self.pair[1] = up.load(self.path, mmap=how == "map")
                if how == "restore":
                    self.pair[1] = up.Optimizer(
                        twin.config,
                        {
                            name: np.zeros(x.shape, self.dtype)
                            for name, x in reversed(list(twin.params.items()))
                        },
                    )
                    self.pair[1].restore(self.path)
                    self.pair[1].save(self.path)
                    twin.restore(self.path)
                    self.pair[1] = twin

        @invariant()
        def are_alike(self):
            self.both(lambda opt: opt.evaluation_params().flat.tobytes())
            self.both(fingerprint)

    return Twins


@pytest.mark.filterwarnings("ignore:.*lay in a memory map")
def test_a_reloaded_twin_never_differs(backend):
    # Each combination is a compilation, so the compiled back end gets few of them.
    if backend == "cpu":
        twins = machine(configs([up.ScheduleFreeAdamW, up.AdagradDA, up.Lars], {}), ["f4"])
    else:
        twins = machine(configs(list(RULES.values()), FEATURES), ["f2", "f4", "f8"])
    examples = 25 if backend == "cpu" else 50
    run_state_machine_as_test(
        twins, settings=settings(max_examples=examples, stateful_step_count=25)
    )
