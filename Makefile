PYTHON ?= python3
VENV ?= .venv
RESULTS ?= build/survey.csv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint check-install notebooks reference bench bench-matrix bench-steps bench-training bench-storage bench-sharded

demo: $(VENV)/.demo
	$(BIN)/python -m gradtx.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not full"

# Every optimizer through every sweep, and more random nestings.
test-all: $(VENV)/.dev
	NESTINGS=$${NESTINGS:-400} $(BIN)/python -m pytest -q -n auto --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs a wheel, then this checkout's last commit by URL, and runs the demo from each.
check-install: $(VENV)/.dev
	set -e; work=$$(mktemp -d); \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir $$work .; \
	for source in file://$$(echo $$work/*.whl) git+file://localhost$(CURDIR); do \
	  $(PYTHON) -m venv --clear $$work/env; \
	  $$work/env/bin/python -m pip install --quiet "gradtx[demo] @ $$source"; \
	  (cd $$work && env/bin/python -m gradtx.demo); \
	done; rm -r $$work

notebooks: $(VENV)/.docs
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

reference: $(VENV)/.docs
	$(BIN)/python -W error -m pdoc --docformat google --output-directory build/reference gradtx gradtx.testing

# ONLY names the sections or, for the survey, the cases to run.
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.survey --output $(RESULTS) $(ONLY)
	$(BIN)/python -m benchmarks.report $(RESULTS)

bench-matrix: $(VENV)/.dev
	$(BIN)/python -m benchmarks.polar
	$(BIN)/python -m benchmarks.time_to_loss

bench-steps bench-training bench-storage bench-sharded: bench-%: $(VENV)/.dev
	$(BIN)/python -m benchmarks.$* $(ONLY)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
