import pytest
from helpers import torchrun

pytest.importorskip("torch")


@pytest.mark.parametrize("ranks", [2, 3])
def test_matrices_have_owners_and_sums_are_reduced(ranks, tmp_path):
    torchrun(ranks, "tests/workers/owners_worker.py", tmp_path)
    assert (tmp_path / "run.ckpt").exists()
