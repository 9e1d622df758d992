PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
# The settings keep one worker's idle threads from spinning on the other's core.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2
NEWEST_PYTHON ?= $(shell $(BIN)/python tests/support/newest_python.py)

# Tests and benchmarks start many processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint pytest test-slow test-trainers test-versions test-oldest test-newest test-wheel test-dl4j test-s3 bench-s3 bench schemas surface

demo: .venv/demo
	$(BIN)/python examples/digits.py

test: .venv/dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

quick: .venv/dev
	$(PYTEST) --quick

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/dev
	$(PYTEST)

test-slow: .venv/dev
	$(BIN)/pytest -q -m slow

test-trainers: .venv/trainers
	$(PYTEST) -m trainers

test-versions: test-oldest test-newest

# Each makes its environment anew, so that "newest" is today's.
test-oldest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/oldest
	$(BIN)/uv pip install --quiet --python .venv/oldest --resolution lowest-direct --editable ".[safetensors,storage,plot]"
	$(BIN)/uv pip install --quiet --python .venv/oldest --group core
	$(subst $(BIN),.venv/oldest/bin,$(PYTEST)) tests

test-newest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv/newest
	$(BIN)/uv pip install --quiet --python .venv/newest --editable ".[optax,safetensors,storage,plot]" --group core --group jax
	$(subst $(BIN),.venv/newest/bin,$(PYTEST)) tests

test-wheel: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/wheel
	$(BIN)/uv pip install --quiet --python .venv/wheel --constraint constraints.txt --reinstall-package updaters .
	.venv/wheel/bin/python tests/workers/installed.py

test-dl4j: .venv/dev
	$(BIN)/pytest -q -m java

# These two need SeaweedFS's `weed` on the PATH.
test-s3: .venv/s3
	$(BIN)/pytest -q -m s3

bench-s3: .venv/s3
	PYTHONPATH=tests/support $(BIN)/python benchmarks/uploads.py

# `make bench ONLY="adamw sparse"` runs some sections.
bench: .venv/bench
	$(BIN)/python benchmarks/run.py $(ONLY)

schemas: .venv/demo
	for kind in training updater schedule; do $(BIN)/updaters schema $$kind > schemas/$$kind.schema.json; done

surface: .venv/dev
	$(BIN)/python tests/support/write_stub.py
	PYTHONPATH=tests/support $(BIN)/python tests/project/test_surface.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/demo: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable . --group demo
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable ".[torch,optax,safetensors,storage,plot]" --group dev
	touch $@

.venv/s3 .venv/trainers .venv/bench: .venv/%: .venv/dev
	$(INSTALL) --group $*
	touch $@
