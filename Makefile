PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
CONSTRAINTS ?= --constraint constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Idle OpenMP threads would otherwise spin and slow the other worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-fast test-latest lock lint bench

demo: $(INSTALLED)
	$(BIN)/caps demo

test: $(INSTALLED)
	$(PYTEST)

test-fast: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-latest:
	rm -rf .venv-latest
	$(MAKE) test VENV=.venv-latest CONSTRAINTS=

lock: test-latest
	.venv-latest/bin/pip freeze --exclude-editable > constraints.txt

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python benchmarks/run_all.py --overwrite

$(INSTALLED): pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c "" 2>/dev/null || { echo "$(PYTHON) was not found. Install it from python.org or with \`uv python install $(PYTHON_VERSION)\`, or pass PYTHON=/path/to/python."; exit 1; }
	test "$$($(BIN)/python -V 2>/dev/null)" = "$$($(PYTHON) -V)" || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install $(CONSTRAINTS) --editable ".[dev]"
	$(BIN)/pip install $(CONSTRAINTS) --no-deps --group mmcv
	touch $@
