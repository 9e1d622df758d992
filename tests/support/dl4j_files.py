"""DL4J's files, read without the code under test."""

import json
import warnings
import zipfile

import numpy as np
import pytest
from helpers import RECORDED, ROOT

import updaters as up
from updaters.interop import dl4j

RUNS = RECORDED / "dl4j-runs"
CASES = [
    case
    for file in ("runs.json", "samediff.json", "constraints.json")
    for case in json.loads((RUNS / file).read_text())["cases"]
]
SHIFTED = "depthwise_l2"  # DL4J regularizes the wrong elements there, and we do not
# Files that DL4J's authors saved. They are not part of this repository.
MODELS = ROOT.parent / "shared" / "dl4j-models"
needs_models = pytest.mark.skipif(not MODELS.is_dir(), reason="../shared/dl4j-models is absent")
EXPECTED = json.loads((MODELS / "expected.json").read_text()) if MODELS.is_dir() else {}
CUSTOM = {"CustomLayer": "DenseLayer"}


def vector(path, entry):
    """The values after the last dtype name in the entry's header."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read(entry) if entry in archive.namelist() else b"FLOAT"
    for name, dtype in ((b"DOUBLE", ">f8"), (b"FLOAT", ">f4"), (b"HALF", ">f2")):
        if name in content[:200]:
            return np.frombuffer(content.partition(name)[2], dtype).astype(dtype[1:])
    raise AssertionError(entry)


def configuration(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("configuration.json"))


def altered(source, target, entries):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | entries).items():
            if content is not None:
                new.writestr(name, content)
    return target


def load_quietly(path, **options):
    with warnings.catch_warnings(action="ignore"):
        return dl4j.load(path, **{"drop": ["line_search"]} | options)


def replay(opt, steps):
    for step in steps:
        opt.grads.flat = np.array(step["gradient_sum"])
        opt.step(batch_size=step["batch_size"])
        opt.epoch += step["ends_epoch"]
    return opt


def with_other_constraints():
    opt = dl4j.load(RUNS / "each_constraint.zip")
    groups = [
        *opt.config.groups,
        {"match": "0.*", "constraints": []},
        {"match": "6.W", "constraints": [up.NonNegative(), up.UnitNorm(axes=-2)]},
        {"match": "6.b", "constraints": [up.MinMaxNorm(min_norm=1, max_norm=2)] * 2},
    ]
    return opt.rebuild(opt.params, config=opt.config.replace(groups=groups))[0]
