PYTHON ?= python3
VENV ?= .venv
# The simulated GPU compiles against torch's C++ headers, so development uses one known release.
TORCH ?= torch==2.13.0
# Many tests sleep, so two processes halve the time. Tests that share a real GPU would disturb each other.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,2)

BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS)

.PHONY: demo test lint format bench

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

# NaNGuard's tests keep both cores busy, so they run apart from those that measure time.
test: $(READY)
	$(PYTEST) --ignore-glob 'tests/test_nan_guard*' --dist loadfile
	$(PYTEST) tests/test_nan_guard*.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

bench: $(READY)
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.nan_guard
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.ceiling
	$(BIN)/python -m benchmarks.simulated
	$(BIN)/python -m benchmarks.finder
	$(BIN)/pip install --quiet --editable ".[benchmarks]"
	$(BIN)/python -m benchmarks.pretrained
