import gc
import json
import os
import signal
import sys
from collections import Counter
from importlib.util import find_spec
from multiprocessing.process import BaseProcess

import pytest
from helpers import BY_ROWS, VARIANTS
from hypothesis import settings
from rich.cells import cell_len

import updaters as up
from updaters.cli import main
from updaters.config import registry

if os.environ.get("TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is imported

# For the core tests, which run without the large frameworks.
collect_ignore_glob = [
    "support/*",
    "workers/*",
    *(f"interop/{x}/*" for x in ("torch", "optax") if not find_spec(x)),
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=150, database=None
)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and Python then leaves it so.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With torch, JAX and numba imported, each full collection walks a million objects.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip each test that starts a process")


def pytest_collection_modifyitems(config, items):
    """Under --quick, run every sixth case of a test. The rules' own tests keep all their cases."""
    if config.getoption("quick"):
        seen = Counter()
        for item in (x for x in items if x.path.parent.name != "rules"):
            test = item.nodeid.partition("[")[0]
            if seen[test] % 6:
                item.add_marker(pytest.mark.skip(reason="make test runs it"))
            seen[test] += 1


def pytest_collection_finish(session):
    def skip_on_start(event, arguments):
        is_python = event == "subprocess.Popen" and sys.executable in arguments[1]
        if (is_python or event == "os.fork") and "PYTEST_CURRENT_TEST" in os.environ:
            pytest.skip("it starts a process")

    if session.config.getoption("quick"):
        sys.addaudithook(skip_on_start)
        BaseProcess.start = lambda self: pytest.skip("it starts a process")


def pytest_sessionstart():
    if os.environ.get("TEST_DEVICE") == "cuda":  # or its tests would be skipped, and seem to pass
        import torch

        if not torch.cuda.is_available():
            pytest.exit("TEST_DEVICE=cuda, but torch sees no card.", returncode=1)


@pytest.fixture(params=VARIANTS)
def rule(request):
    return VARIANTS[request.param]()


@pytest.fixture(params=BY_ROWS)
def rule_by_rows(request):
    return BY_ROWS[request.param]()


@pytest.fixture(params=["cpu", "reference"])
def backend(request, monkeypatch):
    monkeypatch.setenv("UPDATERS_BACKEND", request.param)
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


@pytest.fixture(autouse=True)
def _leave_globals_as_found():
    before = {family: dict(types) for family, types in registry._types.items()}
    yield
    registry._types.update(before)
    registry._shadowed.clear()
    up.set_num_threads(None)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["updaters", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        out, err = capsys.readouterr()
        assert caught.value.code == code, err
        assert "--json" in arguments or all(cell_len(x) <= 80 for x in out.splitlines()), out
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out + err

    return run


@pytest.fixture
def nnx():
    """It imports JAX's private names, so flax's newest release can lag behind JAX's."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
