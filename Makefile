PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-fast lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml scripts/install.sh
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	bash scripts/install.sh $(BIN)/python
	touch $@

demo: setup
	$(BIN)/python -m samples.reshard_dlrm

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

test-fast: setup
	$(BIN)/pytest -n 2 -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ONLY)
