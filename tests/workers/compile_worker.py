"""Compiles every built-in kernel for an H100, with no card. Triton's interpreter must be off."""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from devices import started
from helpers import VARIANTS
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import updaters as up
from updaters.backends.triton import kernels, sample
from updaters.training.run import run_of

TYPES = {"tiles": "*i32", "jobs": "*i64", "ints": "*i64"}
SIGNATURE = TYPES | dict.fromkeys(["floats", "norms", "scalars", "go"], "*fp64")
launched = {}
kernels.launch = lambda source, *arguments: launched.setdefault(source)
sample.check = lambda *arguments: None


def sources_of(config, dtype=torch.float32):
    launched.clear()
    _, opt = started(config, {"w": (70, 80)}, dtype)
    run_of(opt).stepper.ready(run_of(opt))
    return list(launched)


def compiled(source):
    given = ASTSource(kernels.kernel(source), SIGNATURE)
    result = triton.compile(given, GPUTarget("cuda", 90, 32), kernels.options(source))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(result.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups() == ("0", "0"), source.text + usage
    return result.asm["ptx"]


adamw = [*map(compiled, sources_of({"updater": up.AdamW(), "clip": up.GlobalNorm(max_norm=1)}))]
# The gradient, the weights and two moments, with eight values of each for a thread.
assert len(re.findall(r"ld\.global\.v4\.b32", adamw[-1])) == 8, adamw[-1]
assert len(re.findall(r"st\.global\.v4\.b32", adamw[-1])) == 6
narrow = {"updater": up.AdamW(), "state_dtype": "8bit", "master_weights": False, "ema": {}}
others = sources_of(narrow, torch.bfloat16)
for name in sys.argv[1:] or VARIANTS:
    others += sources_of(VARIANTS[name]())
for source in set(others):
    compiled(source)
print(len(set(others)), "kernels")
