PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile

.PHONY: demo test test-all lint docs

demo: .venv/installed
	$(BIN)/python -m jtrain.main --config=configs/ocr.py

test: lint
	$(PYTEST) -m "not slow"

test-all: lint .venv/gpu-compiler
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m docs.key_tables

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed

# The `check` extra, apart from the rest, since JAX would load it and warn in every test. It exists only for Linux.
.venv/gpu-compiler: constraints.txt | $(BIN)/pip
	rm -rf $@
	-$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --target $@ \
		jax-cuda12-pjrt jax-cuda12-plugin nvidia-cuda-nvcc-cu12
