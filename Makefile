PYTHON ?= python3
# With TORCHREC=1.3, say, each target uses an environment of its own, with that release and its torch and FBGEMM.
# `test` then runs only the tests that tests/rank_tests.txt lists.
VENV := $(if $(TORCHREC),.venvs/torchrec-$(TORCHREC),.venv)
BIN := $(VENV)/bin

.PHONY: setup demo test test-fast lint bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml scripts/install.sh
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	bash scripts/install.sh $(BIN)/python $(TORCHREC)
	touch $@

demo: setup
	$(BIN)/python -m samples.reshard_dlrm

# Without ALL=1, the long tests that tests/long_tests.txt lists are left out.
test: setup
	$(BIN)/pytest $(if $(TORCHREC),@tests/rank_tests.txt,-n 2 --dist loadfile $(if $(ALL),,@tests/long_tests.txt))

test-fast: setup
	$(BIN)/pytest -n 2 -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ONLY)
