PYTHON ?= python3
VENV ?= .venv
# The simulated GPU compiles against torch's C++ headers, so development uses one known release.
TORCH ?= torch==2.13.0
# Many tests sleep, so two processes halve the time. Tests that share a real GPU would disturb each other.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,2)

# The tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
READY := $(VENV)/.ready
EXTRAS := dev
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo test test-slow test-setups third-party test-libraries libraries test-gpu lint format bench

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m slow

# In an environment of its own: Lightning imports some of these packages if it finds them, which would slow every test.
test-setups:
	$(MAKE) third-party VENV=$(VENV)-setups EXTRAS=dev,setups

third-party: $(READY)
	$(PYTEST) tests/third_party --dist loadfile

# Outside CI: the libraries take over 2 GB.
test-libraries:
	$(MAKE) libraries VENV=$(VENV)-libraries EXTRAS=dev,libraries

libraries: $(READY)
	$(PYTEST) tests/libraries

# With the machine's own Python and torch. It installs nothing.
test-gpu:
	$(PYTHON) -m tests.on_gpu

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
	$(BIN)/python -m benchmarks.long_steps
	$(BIN)/python -m benchmarks.any_loop
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.entry_point
	$(BIN)/python -m benchmarks.nan_guard
	$(BIN)/python -m benchmarks.oom_guard
	$(BIN)/python -m benchmarks.participation
	$(BIN)/python -m benchmarks.verdicts
	$(BIN)/python -m benchmarks.trends
	$(BIN)/python -m benchmarks.tune
	$(BIN)/python -m benchmarks.large_logs
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.ceiling
	$(BIN)/python -m benchmarks.simulated
	$(BIN)/python -m benchmarks.finder
	$(BIN)/python -m benchmarks.doctor_on_real_models
	$(BIN)/python -m benchmarks.finder_on_real_models
	$(BIN)/python -m benchmarks.buckets
	$(BIN)/pip install --quiet --editable ".[benchmarks]"
	$(BIN)/python -m benchmarks.pretrained
