PYTHON ?= python3
# With TORCHREC=1.3, say, each target uses an environment of its own, with that release and its torch and FBGEMM.
# `test` then runs only the tests that are marked `each_release`.
VENV := $(if $(TORCHREC),.venvs/torchrec-$(TORCHREC),.venv)
BIN := $(VENV)/bin

.PHONY: setup demo test test-fast lint bench gpu

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml scripts/install.sh
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	bash scripts/install.sh $(BIN)/python $(TORCHREC)
	touch $@

demo: setup
	$(BIN)/python -m samples.reshard_dlrm

# The other files are not even collected, since they may import what an older release lacks.
RELEASE_TESTS = $(shell grep -rl --include='test_*.py' each_release tests) \
	-m each_release -k "not sample and not demo and not w8"

# Without ALL=1, the tests that are marked `long` are left out.
test: setup
	$(BIN)/pytest $(if $(TORCHREC),$(RELEASE_TESTS),-n 2 --dist loadfile $(if $(ALL),,-m "not long"))

test-fast: setup
	$(BIN)/pytest -n 2 -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ONLY)

# ONLY names cases, as `python -m tests.hardware --help` lists them.
gpu: setup
	$(BIN)/python -m tests.hardware $(ONLY)
