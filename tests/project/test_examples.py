import re

import pytest
from helpers import python

pytest.importorskip("sklearn")


def figure(pattern, output):
    return float(re.search(pattern, output)[1])


@pytest.mark.parametrize("name", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
def test_the_demo_resumes_to_the_byte_and_learns_the_digits(name):
    output = python("examples/digits.py", env={"UPDATERS_BACKEND": name}).stdout
    assert figure(r"accuracy: ([\d.]+)%", output) >= 96
    assert "identical to the unbroken run: True" in output


def test_dual_averaging_gives_an_accurate_sparse_model():
    output = python("examples/sparse_logistic.py").stdout
    assert figure(r"accuracy: ([\d.]+)%", output) >= 90
    assert figure(r"exact zeros: ([\d.]+)%", output) >= 50


def test_a_grown_vocabulary_is_learned():
    output = python("examples/grow_vocabulary.py").stdout
    assert figure(r"first step of a new row: ([\d.]+)", output) == pytest.approx(1, abs=0.01)
    assert (
        figure(r"after growing: loss ([\d.]+)", output)
        < figure(r"on growing: loss ([\d.]+)", output) / 2
    )


@pytest.mark.trainers
def test_the_muon_recipe_fine_tunes_a_real_model():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except (OSError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    output = python("examples/finetune.py", timeout=900).stdout
    assert figure(r"([\d.]+) after", output) < figure(r"([\d.]+) before", output) - 0.2


def test_the_framework_of_layers_resumes_in_mid_epoch_to_the_byte():
    output = python("examples/layers.py").stdout
    assert figure(r"accuracy: ([\d.]+)%", output) >= 96 and figure(r"batch (\d+) of", output) > 0
    assert "identical to the unbroken run: True" in output


@pytest.mark.slow
def test_each_of_three_rules_trains_the_transformer(tmp_path):
    output = python("examples/compare_rules.py", 40, tmp_path / "plot.png").stdout
    assert all(figure(rf"{rule} +\S+ +(\S+)", output) < 3 for rule in ("AdamW", "Muon", "SOAP"))
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_one_run_goes_through_three_frameworks():
    for extra in ("torch", "optax"):
        pytest.importorskip(extra)
    output = python("examples/three_frameworks.py").stdout
    assert figure(r"JAX: iteration 300, accuracy ([\d.]+)%", output) >= 95
    assert figure(r"largest difference: (\S+)", output) < 1e-11


def test_a_run_goes_to_its_flax_twin_and_back(nnx):
    pytest.importorskip("torch")
    output = python("examples/flax_twin.py").stdout
    assert figure(r"accuracy: ([\d.]+)%", output) >= 95
    assert figure(r"largest difference: (\S+)", output) < 1e-10
