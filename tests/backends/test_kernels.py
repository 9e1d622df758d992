"""Rules from outside the package, the cache on disk, threads and fork."""

import math
import operator
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ROOT, fingerprint, needs_posix, python, random_arrays, train

import updaters as up


def rule_of(maths):
    class Formula(up.UpdaterConfig):
        def slots(self):
            return {"m": 0.0}

        def scalars(self):
            return {"total": 0.0}

        def update(self, w, g, state, clock):
            return maths(w, g, state)

    return Formula()


def test_a_users_rule_and_schedule_parse_run_and_checkpoint(path):
    @up.register
    class Halving(up.Schedule):
        start: float = 1.0

        def value_at(self, iteration, epoch=0):
            return self.start / 2**iteration

    @up.register
    class Signum(up.UpdaterConfig):
        learning_rate: up.LearningRate = 0.1
        pull: up.Scheduled = 0.0

        def slots(self):
            return {"m": 0.0, "start": up.FROM_WEIGHTS}

        def update(self, w, g, state, clock):
            state.m += g
            return self.learning_rate * np.sign(state.m) + self.pull * (w - state.start)

    config = '{"type": "signum", "learning_rate": {"type": "Halving"}, "pull": {"type": "Halving"}}'
    opt = up.Optimizer(config, {"w": np.full(2, 4.0)})
    opt.step({"w": [3.0, -3.0]})
    opt.save(path)
    opt = up.load(path)
    opt.step({"w": [-1.0, 5.0]})
    assert opt.params.flat.tolist() == [3, 4]
    with pytest.raises(up.ConfigError, match="already registered"):
        up.register(type("ADAM", (Signum,), {}))


FORMULAS = {
    "roots": lambda w, g, s: np.sqrt(abs(g)) + abs(w) ** -0.5 + np.cbrt(g) + np.hypot(w, g),
    "powers": lambda w, g, s: abs(g) ** 0.3 + 2**w + g**3 + np.square(w) + np.reciprocal(g),
    "logs": lambda w, g, s: np.exp(g) + np.log(abs(w)) + np.log1p(abs(g)) + np.expm1(w),
    "angles": lambda w, g, s: np.arctan2(w, g) + np.tanh(g) + np.sin(w) * np.cos(g),
    "masks": lambda w, g, s: g * (w * g > 0) + np.where((w < 0) & ~(g >= 0) | (w == g), -w, 2),
    "rest": lambda w, g, s: np.exp2(g) + np.rint(w) + np.fabs(w) + np.arcsinh(g) + np.arctan(w),
    "bounds": lambda w, g, s: np.clip(g, -0.5, w * w) + np.floor(w) + np.copysign(3, g),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-13), ("f4", 1e-5)])
@pytest.mark.parametrize("name", FORMULAS)
def test_compiled_ufuncs_agree_with_numpy(name, dtype, tolerance, backend):
    w, g = random_arrays({"w": 23, "g": 23}, dtype=dtype).values()
    expected = FORMULAS[name](w, g, None)
    rule_of(FORMULAS[name]).instantiate(np.empty_like(g), True).apply(g, 0, params=w)
    np.testing.assert_allclose(g, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("maths", "message"),
    [
        (lambda w, g, s: g if g > 0 else w, "np.where"),
        (lambda w, g, s: math.sqrt(g), "math module"),
        (lambda w, g, s: np.median(g), "TensorRule"),
        (lambda w, g, s: g.max(), "TensorRule"),
        (lambda w, g, s: np.gcd(g, w), "np.gcd cannot be compiled"),
        (lambda w, g, s: s.mm, "Did you mean 'm'"),
        (lambda w, g, s: setattr(s, "total", g) or g, "Make it a slot"),
        (lambda w, g, s: None, "must return"),
        (lambda w, g, s: np.add(s.m, g, out=s.m), "changed in place"),
        (lambda w, g, s: operator.isub(w, g), "changed in place"),
        (lambda w, g, s: np.add(w, g, where=True), "takes no 'where'"),
        (lambda w, g, s: s["m"], "write state.m"),
    ],
)
def test_maths_that_cannot_be_compiled_says_why(maths, message, backend):
    with pytest.raises(up.ConfigError, match=f"Formula.update: .*{message}"):
        up.Optimizer(rule_of(maths), {"w": np.ones(2)}).step()


EDITED_RULE = """
import sys, numpy as np, updaters as up
def helper(g): return g {} g
class Mine(up.UpdaterConfig):
    def update(self, w, g, state, clock): return helper(g)
opt = up.Optimizer(Mine(), {{"w": 0.0}})
opt.step({{"w": 3.0}})
print(opt.params["w"])
"""


def test_kernels_come_from_the_cache_until_the_rule_is_edited(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    cold, warm, edited = (python("-c", EDITED_RULE.format(sign), env=env).stdout for sign in "++*")
    assert "data saved" in cold and "data saved" not in warm
    assert [output.split()[-1] for output in (cold, warm, edited)] == ["-6.0", "-6.0", "-9.0"]


@pytest.mark.parametrize("suffix", ["nbc", pytest.param("nbi", marks=pytest.mark.slow)])
@needs_posix
def test_a_cache_file_that_is_cut_short_or_cannot_be_written_is_compiled_again(tmp_path, suffix):
    shutil.copytree(
        ROOT / "updaters", tmp_path / "updaters"
    )  # with its cache, which is warm by now
    script, env = EDITED_RULE.format("+"), {"NUMBA_DEBUG_CACHE": "1"}
    python("-c", script, cwd=tmp_path)
    for file in tmp_path.glob(f"updaters/backends/cpu/__pycache__/compiler*.{suffix}"):
        os.truncate(file, file.stat().st_size // 2)
    full = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); "
    full += "resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))"
    outputs = [python("-c", x + script, env=env, cwd=tmp_path).stdout for x in (full, "", "")]
    assert all(x.endswith("-6.0\n") for x in outputs)
    assert ["data saved" in x for x in outputs] == [False, True, False]


def test_a_helper_that_is_redefined_in_one_process_takes_effect(backend):
    rule, results = rule_of(lambda w, g, s: helper(g)), []
    for helper in (lambda g: g + g, lambda g: g * g):  # noqa: B007
        opt = up.Optimizer(rule, {"w": 0.0})
        opt.step({"w": 3.0})
        results.append(opt.params["w"])
    assert results == [-6, -9]


@needs_posix
def test_an_install_with_nowhere_to_cache_still_steps(tmp_path):
    shutil.copytree(
        ROOT / "updaters", tmp_path / "updaters", ignore=shutil.ignore_patterns("__pycache__")
    )
    blocker = tmp_path / "updaters" / "backends" / "cpu" / "__pycache__"
    blocker.touch()  # a file in the way stops even root
    env = {"HOME": str(blocker), "XDG_CACHE_HOME": str(blocker), "NUMBA_DEBUG_CACHE": "1"}
    assert python("-c", EDITED_RULE.format("+"), env=env, cwd=tmp_path).stdout == "-6.0\n"


def large_run(seed):
    return fingerprint(
        train(up.Optimizer(up.AdamW(), random_arrays({"w": 400_000}, seed, "f4")), 5)
    )


def test_optimizers_in_several_python_threads_do_not_disturb_each_other():
    up.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(large_run, range(4))) == [large_run(seed) for seed in range(4)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_steps_on_threads_of_its_own():
    script = """
import os, threading, numpy as np, updaters as up
up.set_num_threads(2)
opt = up.Optimizer(up.NoOp(), {"w": np.zeros(10**6)})
opt.grads.flat = 1
opt.step()
if os.fork() == 0:
    opt.step()
    os._exit(0 if (opt.params.flat == -2).all() and threading.active_count() == 2 else 1)
assert os.wait()[1] == 0 and (opt.params.flat == -1).all()
"""
    python("-c", script)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_thread_count_respects_affinity_and_the_environment():
    script = "import os, updaters; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    script += "; print(updaters.get_num_threads())"
    counts = [
        python("-c", script, env={"UPDATERS_NUM_THREADS": value}).stdout for value in ("", "7")
    ]
    assert counts == ["1\n", "7\n"]
    with pytest.raises(up.ConfigError):
        up.set_num_threads(0)


def test_a_traced_rules_slots_must_follow_its_parameters_axes():
    class Factored(up.Nesterovs):
        def slot_shapes(self, shape):
            return {"v": shape[1:]}

    with pytest.raises(up.ConfigError, match="TensorRule"):
        up.Layout(Factored(), {"w": (2, 8)})
    with pytest.raises(up.ConfigError, match="TensorRule"):
        Factored().instantiate(np.empty(2), True, shape=(2, 8))


def test_a_users_null_field_is_saved_and_an_unregistered_rule_is_warned_of(path):
    class Capped(up.Sgd):
        cap: float | None = 0.1

    with pytest.warns(up.UpdatersWarning, match="'Capped' is registered"):
        up.Optimizer(Capped(cap=None).with_learning_rate(2), {"w": 0.0}).save(path)
    up.register(Capped)
    assert up.load(path).config.updater.cap is None
