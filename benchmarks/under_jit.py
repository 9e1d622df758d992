"""`transformation` against optax's own chain: the time to compile a step, and to take one."""

import statistics

import jax
import optax
from contenders import optaxs
from harness import duration, heading, model, race, row, timed
from steps import CLIPPED, LARGE

from updaters.interop import optax as uo


def under_jit():
    heading(
        "Clipped AdamW under jit", "Values in tensors", "What", "updaters", "optax",
        "optax in apply_if_finite", "Ours / optax",
    )  # fmt: skip
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.01))
    makers = {
        "updaters": lambda: uo.transformation(CLIPPED),
        "optax": lambda: chain,
        "checked": lambda: optax.apply_if_finite(chain, 5),
    }
    for values, tensors in [(10_000, 6), (1_000_000, 400), LARGE]:
        data = model(values, tensors), model(values, tensors, seed=1)
        steps, firsts = {}, {name: [] for name in makers}
        for name in [*makers] * 3:
            jax.clear_caches()
            steps[name] = optaxs(makers[name](), *data)
            firsts[name].append(timed(steps[name]))
        first = {name: statistics.median(times) for name, times in firsts.items()}
        for what, times in {"step": race(steps, rounds=31), "first step, compiling": first}.items():
            ratio = f"{times['updaters'] / times['optax']:.2f}"
            row(f"{values:,} in {tensors}", what, *map(duration, times.values()), ratio)
