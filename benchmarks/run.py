"""Prints the tables of docs/performance.md, and draws its chart. Name sections to run only those."""

import sys
from importlib.metadata import version
from pathlib import Path

import adapter
import files
import loops
import memory
import overhead
import owners
import scaling
import sharding
import steps
import tensor_rules
import under_jit
from harness import duration
from matplotlib.figure import Figure

import updaters as up


def adamw():
    rows = steps.adamw()
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for axes, (label, times) in zip(
        figure.subplots(1, len(rows), sharey=True), rows.items(), strict=True
    ):
        bars = axes.barh(list(times), list(times.values()), color=["#1f6fb2"] + ["#a9b1ba"] * 3)
        axes.bar_label(bars, map(duration, times.values()), padding=3)
        axes.set(title=label, xticks=[], xlim=(0, 1.35 * max(times.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.suptitle("One clipped AdamW step (shorter is faster)")
    figure.savefig(Path(__file__).parent.parent / "docs" / "performance.png", dpi=100)


SECTIONS = [
    adapter.adapter, adapter.recipe_parts, overhead.overhead, adapter.lora,
    adamw, under_jit.under_jit, steps.rules,
    tensor_rules.tensor_rules, owners.wide_muon, owners.muon_on_ranks,
    steps.zero_gradients, steps.sparse, loops.whole_loop, loops.freed_gradients, loops.precision,
    memory.bytes_per_weight, memory.narrow_steps, memory.transformer_loss, memory.stashed_loss,
    scaling.growth, scaling.start_up, files.checkpoints, sharding.sharded,
]  # fmt: skip

if __name__ == "__main__":
    by_name = {section.__name__: section for section in SECTIONS}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"no section {unknown.pop()!r}; there are: {', '.join(by_name)}")
    libraries = ("numpy", "numba", "torch", "optax", "jax", "safetensors")
    print(
        f"{up.get_num_threads()} threads;",
        ", ".join(f"{name} {version(name)}" for name in libraries),
    )
    for name in sys.argv[1:] or by_name:
        by_name[name]()
