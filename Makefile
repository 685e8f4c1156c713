MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
# Extras of the accelerator: `make serve EXTRAS=cuda` or `EXTRAS=tpu`.
EXTRAS ?= cpu
# The newest supported jax needs it.
NEWEST_PYTHON ?= python3.12
BIN := $(VENV)/bin
# What pip installs for a .has-EXTRA stamp. A CPU needs no extra.
PROJECT = '.$(if $(filter cpu,$*),,[$*])'
NEWEST := $(VENV)-newest
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Tiny models spend their time compiling. The real ones' tests switch LLVM's optimiser back on.
QUICK := JAX_DISABLE_MOST_OPTIMIZATIONS=1
TORCH_FREE := tests/ops/test_attention.py tests/ops/test_linear.py tests/compile_cache/test_targets.py tests/serving/test_without_torch.py

.PHONY: serve test test-slow test-install test-isolated test-newest test-tpu test-targets test-limits soak fuzz lint bench
.PRECIOUS: $(VENV)/.has-% $(NEWEST)/.has-%

serve: $(VENV)/.has-$(EXTRAS)
	$(BIN)/intarsia serve $(MODEL) $(ARGS)

test: $(VENV)/.has-test
	$(QUICK) $(BIN)/pytest $(PARALLEL) $(ARGS)

test-slow: $(VENV)/.has-test
	$(QUICK) $(BIN)/pytest $(PARALLEL) -m slow $(ARGS)

test-install: $(VENV)/.has-test
	$(BIN)/pytest $(PARALLEL) -m install $(ARGS)

test-isolated: $(VENV)/.has-test
	$(BIN)/python -m tests.support.fetch
	$(QUICK) .ci/offline $(BIN)/pytest $(PARALLEL) -m isolated $(ARGS)

# This environment may hold libtpu, which is loaded only where there is no network.
test-newest: $(NEWEST)/.has-cpu
	.ci/offline $(NEWEST)/bin/pytest $(PARALLEL) -m 'not (tpu or every_target)' $(TORCH_FREE) $(ARGS)

test-tpu: $(NEWEST)/.has-tpu
	.ci/offline $(NEWEST)/bin/pytest -m tpu tests/compile_cache/test_targets.py $(ARGS)

# One process per chip, since the GPU compiler keeps state.
test-targets: $(NEWEST)/.has-tpu $(NEWEST)/.has-cuda
	for chip in v5e v6e tpu7x A100 H100 B200; do \
		.ci/offline $(NEWEST)/bin/pytest -m every_target -k $$chip tests/compile_cache/test_targets.py $(ARGS) || exit; \
	done

test-limits: $(VENV)/.has-test
	$(BIN)/pytest -m limits tests/reliability $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/python -m tests.reliability.soak $(ARGS)

fuzz: $(VENV)/.has-fuzz
	$(BIN)/python -m tests.reliability.fuzz_tensors --seeds build/corpus
	$(BIN)/python -m tests.reliability.fuzz_tensors build/corpus -artifact_prefix=build/ \
		-max_total_time=1200 -rss_limit_mb=512 -timeout=10 $(ARGS)

# What mypy infers for some NumPy expressions depends on the hash seed.
lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONHASHSEED=0 $(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.peers --model $(MODEL) $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable $(PROJECT)
	@touch $@

$(NEWEST)/.has-%: pyproject.toml
	test -x $(NEWEST)/bin/pip || $(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --editable $(PROJECT) pytest pytest-xdist scipy
	@touch $@
