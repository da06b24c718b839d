PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks reference bench bench-matrix bench-interfaces bench-storage bench-sharded

demo: $(VENV)/.demo
	$(BIN)/python -m gradtx.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.docs
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

reference: $(VENV)/.docs
	$(BIN)/python -W error -m pdoc --docformat google --output-directory build/reference gradtx gradtx.testing

bench-matrix: $(VENV)/.dev
	$(BIN)/python -m benchmarks.polar
	$(BIN)/python -m benchmarks.time_to_loss

bench-interfaces bench-storage bench-sharded: bench-%: $(VENV)/.dev
	$(BIN)/python -m benchmarks.$* $(ONLY)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.steps $(ONLY)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
