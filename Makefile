MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
# Extras of the accelerator: `make serve EXTRAS=cuda` or `EXTRAS=tpu`.
EXTRAS ?= cpu
BIN := $(VENV)/bin

.PHONY: serve test test-install lint bench
.PRECIOUS: $(VENV)/.has-%

serve: $(VENV)/.has-$(EXTRAS)
	$(BIN)/intarsia serve $(MODEL) $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/pytest $(ARGS)

test-install: $(VENV)/.has-test
	$(BIN)/pytest -m install $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.peers --model $(MODEL) $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(filter cpu,$*),,[$*])'
	@touch $@
