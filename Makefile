PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# xdist would otherwise leave the files with few tests to the end, and those take longest.
PARALLEL := --numprocesses=auto --maxprocesses=8 --dist=loadfile --no-loadscope-reorder --durations=10
# The tests' processes would share a GPU that `make demo` has set up. benchmarks.accelerator tests on one.
PYTEST := JAX_PLATFORMS=cpu $(BIN)/pytest $(PARALLEL)
CORE_TESTS := tests/training tests/runtime tests/storage tests/evaluation tests/nn tests/test_own_recipe.py \
	tests/test_formats.py tests/test_other_peoples_files.py $(wildcard tests/recipes/*/test_parity.py)
EXACT_RESUMES := tests/runtime/test_devices.py::test_two_hosts_resume_bit_for_bit \
	'tests/test_configs.py::test_it_trains_resumes_bit_for_bit_evaluates_predicts_exports_and_loads[ocr-1]'

# CUDA 13 needs a driver from 580 on, and a GPU from Turing on. Without an NVIDIA GPU this is empty.
GPU_EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' '/^[0-9]/ { print (int($$1) >= 580 && $$2 >= 7.5 ? "cuda13" : "cuda12"); exit }')

.PHONY: demo test test-quick test-short test-real-flags test-newest test-all test-all-newest lint docs

demo: .venv/installed $(addprefix .venv/gpu-,$(GPU_EXTRA))
	$(BIN)/python -m jtrain.main --config=configs/ocr.py

test:
	$(MAKE) --no-print-directory --jobs=2 lint test-quick

test-quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

# The steps, the contract and one recipe.
test-short: .venv/installed-dev
	$(PYTEST) -m "not slow" tests/training/test_steps.py tests/test_own_recipe.py tests/recipes/mlp

# The other targets turn XLA's optimiser off. This one compiles as users' runs do.
test-real-flags: .venv/installed-dev
	XLA_FLAGS= $(PYTEST) -m parity
	XLA_FLAGS= $(PYTEST) $(EXACT_RESUMES)

# The core's tests and parity, with the newest Python, JAX and Flax that pyproject.toml allows.
test-newest: .venv-newest/installed
	.venv-newest/bin/pytest $(PARALLEL) -m "not slow" $(CORE_TESTS)

test-all: lint .venv/gpu-compiler
	$(PYTEST)

test-all-newest: .venv-newest/installed-dev
	JAX_PLATFORMS=cpu .venv-newest/bin/pytest $(PARALLEL)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the key tables, and builds the manual into site/. A broken link is an error.
docs: .venv/installed-docs
	$(BIN)/python -m docs.key_tables
	$(BIN)/mkdocs build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/gpu-cuda%: .venv/installed
	$(INSTALL) '.[cuda$*]'
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed .venv/installed-docs

.venv/installed-docs: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[docs]'
	touch $@ .venv/installed

.venv-newest/installed: pyproject.toml constraints-newest.txt
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --no-compile --constraint constraints-newest.txt --editable '.[test]'
	touch $@

.venv-newest/installed-dev: .venv-newest/installed
	.venv-newest/bin/pip install --quiet --no-compile --constraint constraints-newest.txt --editable '.[dev]'
	touch $@

# The `check` extra, apart from the rest, since JAX would load it and warn in every test. It exists only for Linux.
.venv/gpu-compiler: constraints.txt | $(BIN)/pip
	rm -rf $@
	-$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --target $@ \
		jax-cuda12-pjrt jax-cuda12-plugin nvidia-cuda-nvcc-cu12
