MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
# An accelerator needs its extra: `make serve EXTRAS=cuda` or `EXTRAS=tpu`.
EXTRAS ?= cpu
# The newest supported jax needs this Python.
NEWEST_PYTHON ?= python3.12
BIN := $(VENV)/bin
# pip installs this for a .has-EXTRA stamp. A CPU needs no extra.
PROJECT = '.$(if $(filter cpu,$*),,[$*])'
# Python compiles the modules that it imports, which are a small part of those installed.
INSTALL := install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE
NEWEST := $(VENV)-newest
# From 0.12.2, jax cannot compile for a TPU that is not attached.
TARGETS := $(VENV)-targets
# This is laid over that environment, since only jax 0.12's CUDA plugin describes GPUs.
OLDER_JAX := $(TARGETS)/jax-0.11.2
# This peer in the benchmarks has an environment of its own, since it pins an older transformers.
OPENVINO := $(VENV)-openvino
# The version of Python on a GPU's host that has no network. `gpu-packages` keeps a folder for each version.
GPU_PYTHON ?= 3.12
GPU_PACKAGES := build/gpu-packages
BROUGHT_ALONG = $(wildcard $(GPU_PACKAGES)/$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())'))
# transformers' video processors need this. It lies apart, since its compiled half does not load beside a CPU's torch.
TORCHVISION := $(VENV)/torchvision
# A wheel's kernels are built on the headers of the oldest jaxlib that pyproject.toml allows.
OLDEST_JAXLIB := build/jaxlib-0.10.2
DIST ?= dist
# A broken link or anchor fails this.
BUILD_SITE := $(BIN)/mkdocs build
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Tiny models spend their time compiling. The real ones' tests switch LLVM's optimiser back on.
QUICK := JAX_DISABLE_MOST_OPTIMIZATIONS=1
TORCH_FREE := tests/ops/attention tests/ops/test_recurrent.py \
	$(addprefix tests/ops/experts/test_,experts.py gpu_matmuls.py) \
	$(addprefix tests/ops/matmul/test_,linear.py scaled_matmul.py) \
	$(addprefix tests/compile_cache/test_,lowering.py targets.py) tests/serving/test_without_torch.py
# The slow tests of these files try more cases of what their quick ones check. With them, CI would take too long.
SWEEPS := $(addprefix tests/model/test_,every_feature.py video_families.py towers.py training.py types.py) \
	$(addprefix tests/model/loading/test_,int8.py quantized.py) tests/model/adapters/test_on_experts.py \
	tests/ops/attention/test_attention.py tests/compile_cache/test_lowering.py \
	tests/serving/test_same_bits.py tests/serving/engine/test_random_traffic.py \
	tests/serving/pooling/test_every_head.py tests/model/test_expert_parallel.py \
	tests/serving/engine/features/test_drafters.py tests/compile_cache/test_tpu_operands.py \
	$(addprefix tests/serving/worker/,startup/test_stand_ins.py sizing/test_sizing.py) \
	tests/test_gpu_report.py tests/test_gpu_report_plan.py tests/test_timed_examples.py
FOR_GPUS := $(addprefix tests/compile_cache/test_gpu_,programs.py recurrence.py start.py)
FOR_TARGETS := .ci/offline $(TARGETS)/bin/pytest -m every_target

.PHONY: serve test test-slow test-sweeps test-sample test-hub test-install test-isolated test-newest
.PHONY: test-tpu test-tokamax test-gpu-targets test-targets test-limits soak fuzz docs lint bench accuracy
.PHONY: test-clients bench-speculation gpu-report gpu-packages wheel
.PRECIOUS: $(VENV)/.has-% $(NEWEST)/.has-% $(TARGETS)/.has-%

serve: $(VENV)/.has-$(EXTRAS)
	$(BIN)/intarsia serve $(MODEL) $(ARGS)

test: $(VENV)/.has-test $(TORCHVISION)
	$(QUICK) $(BIN)/pytest $(PARALLEL) $(ARGS)

test-slow: $(VENV)/.has-test $(TORCHVISION)
	$(QUICK) $(BIN)/pytest $(PARALLEL) -m slow $(addprefix --ignore=,$(SWEEPS)) $(ARGS)

test-sweeps: $(VENV)/.has-test $(TORCHVISION)
	$(QUICK) $(BIN)/pytest $(PARALLEL) -m slow $(or $(ARGS),$(SWEEPS))

# Runs the sweeps' Triton cases, which `test-newest` cannot run, a sample of the model types, and the quick limits.
test-sample: $(VENV)/.has-test
	$(QUICK) $(BIN)/pytest $(PARALLEL) --needs pallas-triton -m 'slow or sample' \
		-k 'triton or (sample and (test_limits or test_types))' \
		$(SWEEPS) tests/reliability/test_limits.py $(ARGS)

test-hub: $(VENV)/.has-test
	@test -d "$(HUB)" || { echo "Name a folder of published configs and templates: make test-hub HUB=folder"; exit 2; }
	HUB="$(HUB)" $(BIN)/pytest $(PARALLEL) -m hub tests/hub $(ARGS)

test-install: $(VENV)/.has-test
	$(BIN)/pytest $(PARALLEL) -m install $(ARGS)

# Each folder of tests/clients has a Makefile, which installs its clients apart from the project, and runs its tests.
test-clients: $(VENV)/.has-test
	for file in tests/clients/*/Makefile; do $(MAKE) -f $$file BIN=$(BIN) || exit; done

test-isolated: $(VENV)/.has-test
	$(BIN)/python -m tests.support.fetch
	$(QUICK) .ci/offline $(BIN)/pytest $(PARALLEL) -m isolated $(ARGS)

# Its tests share no engine, and one file has most of the work. The AVX2 build does not depend on jax.
test-newest: $(NEWEST)/.has-cpu
	$(QUICK) $(NEWEST)/bin/pytest --numprocesses 2 --dist worksteal --needs pallas-mosaic \
		-m 'not (tpu or every_target)' -k 'not AVX2' $(TORCH_FREE) $(ARGS)

# libtpu is loaded only where there is no network.
test-tpu: $(TARGETS)/.has-tpu
	.ci/offline $(TARGETS)/bin/pytest -m tpu tests/compile_cache/test_targets.py $(ARGS)

# It needs no libtpu, since the kernel is only interpreted and lowered.
test-tokamax: $(TARGETS)/.has-tokamax
	$(QUICK) .ci/offline $(TARGETS)/bin/pytest -m slow tests/ops/experts/test_tpu_tokamax.py $(ARGS)

# Each chip gets a process, since the GPU compiler keeps state.
test-gpu-targets: $(TARGETS)/.has-cuda $(OLDER_JAX)
	for chip in T4 L4 A100 H100 B200; do $(FOR_TARGETS) -k $$chip $(FOR_GPUS) $(ARGS) || exit; done
	PYTHONPATH=$(OLDER_JAX) $(FOR_TARGETS) -k H100 tests/compile_cache/test_gpu_programs.py $(ARGS)

test-targets: $(TARGETS)/.has-tpu test-gpu-targets
	for chip in v5e v6e tpu7x A100 H100 B200; do $(FOR_TARGETS) -k $$chip tests/compile_cache/test_targets.py $(ARGS) || exit; done

test-limits: $(VENV)/.has-test
	$(BIN)/pytest -m limits tests/reliability $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/python -m tests.reliability.soak $(ARGS)

fuzz: $(VENV)/.has-fuzz
	for name in fuzz_tensors fuzz_readers; do \
		$(BIN)/python -m tests.reliability.$$name --seeds build/$$name && \
		$(BIN)/python -m tests.reliability.$$name build/$$name -artifact_prefix=build/ \
			-max_total_time=600 -rss_limit_mb=512 -timeout=10 $(ARGS) || exit; \
	done
	BODIES=20000 $(QUICK) $(BIN)/pytest -m slow tests/reliability/test_changed_bodies.py

docs: $(VENV)/.has-test $(VENV)/.has-docs
	$(BIN)/python -m docs.generate
	$(BUILD_SITE)

# ARGS may name some of the instruction sets, such as avx2.
wheel: $(VENV)/.has-cpu $(OLDEST_JAXLIB)
	units="$$(mktemp -d)" && trap 'rm -r "$$units"' EXIT && \
		$(BIN)/python -m intarsia.ops.cpu.prebuilt "$$units" $(OLDEST_JAXLIB) $(ARGS) && \
		PREBUILT_UNITS="$$units" HATCH_BUILD_HOOK_ENABLE_CUSTOM=true $(BIN)/pip wheel --quiet --no-deps --wheel-dir $(DIST) .

# What mypy infers for some NumPy expressions depends on the hash seed.
lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONHASHSEED=0 $(BIN)/mypy
	$(BIN)/lint-imports
	$(BUILD_SITE)

bench: $(VENV)/.has-bench $(OPENVINO)/.has-openvino
	OPENVINO_VENV=$(OPENVINO) $(BIN)/python -m benchmarks.peers --model $(MODEL) $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-speculation)

bench-speculation: $(VENV)/.has-bench $(OPENVINO)/.has-openvino
	OPENVINO_VENV=$(OPENVINO) $(BIN)/python -m benchmarks.speculation $(ARGS)

accuracy: $(VENV)/.has-bench $(OPENVINO)/.has-openvino
	OPENVINO_VENV=$(OPENVINO) $(BIN)/python -m benchmarks.accuracy --model $(MODEL) $(ARGS)

# It installs nothing, since a GPU's host may have no network.
gpu-report:
	$(if $(BROUGHT_ALONG),PYTHONPATH="$$PWD/$(BROUGHT_ALONG)$${PYTHONPATH:+:$$PYTHONPATH}") \
		$(PYTHON) -m benchmarks.gpu_report $(ARGS)

# Run this where there is a network, and bring the folder to that host.
gpu-packages:
	rm -rf $(GPU_PACKAGES)/$(GPU_PYTHON)
	$(PYTHON) -m pip install --quiet --no-compile --no-warn-conflicts --target $(GPU_PACKAGES)/$(GPU_PYTHON) \
		--only-binary :all: --python-version $(GPU_PYTHON) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--requirement benchmarks/gpu_report/packages.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) $(PROJECT)
	@touch $@

$(NEWEST)/.has-%: pyproject.toml
	test -x $(NEWEST)/bin/pip || $(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip $(INSTALL) $(PROJECT) pytest pytest-xdist scipy
	@touch $@

$(TARGETS)/.has-%: pyproject.toml
	test -x $(TARGETS)/bin/pip || $(NEWEST_PYTHON) -m venv $(TARGETS)
	$(TARGETS)/bin/pip $(INSTALL) $(PROJECT) 'jax<0.12.2' pytest pytest-xdist scipy
	@touch $@

# The `tpu` extra brings tokamax too, but cannot be installed where pip finds no libtpu.
$(TARGETS)/.has-tokamax: $(TARGETS)/.has-cpu
	$(TARGETS)/bin/pip install --quiet --no-compile 'jax<0.12.2' tokamax==0.0.18
	@touch $@

# The torchvision that it brings may not be built for this torch, and only vision models need it.
$(OPENVINO)/.has-openvino:
	$(PYTHON) -m venv $(OPENVINO)
	$(OPENVINO)/bin/pip install --quiet torch==2.13.0 optimum-intel openvino-genai
	$(OPENVINO)/bin/pip uninstall --quiet --yes torchvision
	@touch $@

$(TORCHVISION): | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ torchvision==0.28.0

$(OLDEST_JAXLIB): | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ $(subst -,==,$(notdir $@))

$(OLDER_JAX): | $(TARGETS)/.has-cuda
	$(TARGETS)/bin/pip install --quiet --no-deps --target $@ $(addsuffix ==0.11.2,jax jaxlib jax-cuda13-plugin jax-cuda13-pjrt)
