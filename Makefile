PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench bench-matrix bench-storage bench-sharded

demo: $(VENV)/.demo
	$(BIN)/python -m gradtx.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench-matrix: $(VENV)/.dev
	$(BIN)/python -m benchmarks.polar
	$(BIN)/python -m benchmarks.time_to_loss

bench-storage bench-sharded: bench-%: $(VENV)/.dev
	$(BIN)/python -m benchmarks.$* $(ONLY)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.steps $(ONLY)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
