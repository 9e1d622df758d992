"""Real DL4J opens the zips that we write, and trains on from them (`make test-dl4j`)."""

import json
import subprocess

import numpy as np
import pytest
from dl4j_files import (
    CASES,
    EXPECTED,
    MODELS,
    RUNS,
    SHIFTED,
    configuration,
    load_quietly,
    needs_models,
    replay,
    vector,
    with_other_constraints,
)
from helpers import ROOT

import updaters as up
from updaters.interop import dl4j

pytestmark = pytest.mark.java

PROJECT = ROOT / "tests" / "dl4j-check"
ENTRIES = ("coefficients.bin", "updaterState.bin")


@pytest.fixture(scope="module")
def classpath(tmp_path_factory):
    file = tmp_path_factory.mktemp("maven") / "classpath"
    subprocess.run(
        ["mvn", "-q", "-B", "dependency:build-classpath", f"-Dmdep.outputFile={file}"],
        cwd=PROJECT,
        check=True,
    )
    return file.read_text()


def resume_in_dl4j(classpath, folder, runs, drop=()):
    """Save each optimizer, and return the zip that DL4J reaches from it after the given steps."""
    jobs = []
    for name, (opt, steps) in runs.items():
        dl4j.save(opt, source := folder / f"{name}.ours.zip", drop=drop)
        slices = {
            "_".join(n.rsplit(".", 1)): (p.params.start, p.params.stop)
            for n, p in opt.layout.items()
        }
        files = {"source": str(source), "target": str(folder / f"{name}.zip")}
        jobs.append(
            {
                **files,
                "graph": "vertices" in configuration(source),
                "slices": slices,
                "steps": steps,
            }
        )
    (folder / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run(
        ["java", "-cp", classpath, PROJECT / "Resume.java", folder / "jobs.json"], check=True
    )
    return {name: folder / f"{name}.zip" for name in runs}


def test_dl4j_finishes_its_own_unbroken_runs_from_our_zips(classpath, tmp_path):
    runs = {}
    for case in CASES:
        if case["name"] != SHIFTED:
            opt = dl4j.load(RUNS / f"{case['name']}.zip")
            if change := case.get("set_learning_rate"):
                opt.set_learning_rate(change["value"], match=f"{change['layer']}.*")
            runs[case["name"]] = replay(opt, case["steps"][:2]), case["steps"][2:]
    for name, reached in resume_in_dl4j(classpath, tmp_path, runs).items():
        for entry in ENTRIES:
            expected = vector(RUNS / f"{name}_after.zip", entry)
            tolerance = 1e-6 if expected.dtype == "f4" else 1e-14
            np.testing.assert_allclose(
                vector(reached, entry), expected, rtol=0, atol=tolerance, err_msg=name
            )


@needs_models
def test_dl4j_trains_on_from_old_and_changed_zips_as_we_do(classpath, tmp_path):
    rng, runs = np.random.default_rng(0), {}
    for name, expected in EXPECTED.items():
        # DL4J lacks the custom layer's class, and shifts the regularization of depthwise layers.
        if not expected["custom_layer"] and not name.startswith("SyntheticCNN"):
            opt = load_quietly(MODELS / name)
            opt.params.flat = rng.normal(size=opt.layout.size)  # many hold 1, 2, 3, ...
            steps = [
                {
                    "gradient_sum": rng.normal(size=opt.layout.size).tolist(),
                    "batch_size": 2,
                    "ends_epoch": False,
                }
                for _ in range(4)
            ]
            runs[name] = replay(opt, steps[:2]), steps[2:]
    # Only a rule with two slots shows whether an old file's state was put into blocks.
    old, steps = runs["071_ModelSerializer_Regression_MLP_2.zip"]
    groups = [
        *old.config.groups,
        {"match": "*", "updater": up.Adam(learning_rate=0.001)},
        {"match": "1.b", "learning_rate_scale": 2},
    ]
    runs["old_adam"] = (
        replay(old.rebuild(old.params, config=old.config.replace(groups=groups))[0], steps),
        steps,
    )
    reached = resume_in_dl4j(classpath, tmp_path, runs, drop=["step_counts"])
    runs["old_adam"] = load_quietly(tmp_path / "old_adam.ours.zip"), steps
    for name, (opt, steps) in runs.items():
        theirs = load_quietly(reached[name])
        np.testing.assert_allclose(
            theirs.params.flat, replay(opt, steps).params.flat, rtol=1e-5, atol=1e-5, err_msg=name
        )
        np.testing.assert_allclose(
            theirs.state.flat, opt.state.flat, rtol=1e-4, atol=1e-5, err_msg=name
        )


def test_dl4j_applies_the_constraints_that_we_write(classpath, tmp_path):
    steps = next(x["steps"] for x in CASES if x["name"] == "each_constraint")
    reached = resume_in_dl4j(classpath, tmp_path, {"new": (opt := with_other_constraints(), steps)})
    expected = replay(opt, steps).params.flat
    np.testing.assert_allclose(vector(reached["new"], ENTRIES[0]), expected, rtol=0, atol=1e-14)
