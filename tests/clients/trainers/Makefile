# Runs TRL, prime-rl's client library and Tunix against Intarsia. Run it from the root.
BIN ?= .venv/bin
TRAINERS := .venv-trainers
PIP := $(TRAINERS)/bin/python -m pip
PACKAGES := trl==1.21.0 renderers==0.1.12 google-tunix==0.1.7 qwix==0.1.10
# TRL's server mode imports vllm, and runs none of its kernels. So it comes without CUDA, and with only what it imports.
WITHOUT_DEPENDENCIES := vllm==0.35.0 xgrammar==0.2.9
IMPORTED_BY_VLLM := apache-tvm-ffi==0.1.11 cbor2==6.4.0 mistral_common==1.13.1 msgspec==0.23.0 \
	opencv-python-headless==5.1.0.95 orjson==3.13.0 py-cpuinfo==9.0.0
# Tunix asks for an older safetensors than transformers does, and works with the project's.
OF_THE_PROJECT := huggingface_hub numpy safetensors tokenizers transformers
# The trainer shares the cores with the server.
ONE_THREAD := OMP_NUM_THREADS=1
NO_TELEMETRY := HF_HUB_DISABLE_TELEMETRY=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1

.PHONY: test
test: $(TRAINERS)/.installed
	$(BIN)/python -m tests.support.fetch
	$(NO_TELEMETRY) $(ONE_THREAD) .ci/offline $(TRAINERS)/bin/python -m pytest -m clients tests/clients/trainers $(ARGS)

# This environment sees the project's own, and so holds only what that lacks.
$(TRAINERS)/.installed: tests/clients/trainers/Makefile
	$(BIN)/python -m venv --without-pip $(TRAINERS)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(TRAINERS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	$(PIP) install --quiet --no-compile --no-warn-conflicts $(PACKAGES) $(IMPORTED_BY_VLLM)
	$(PIP) install --quiet --no-compile --no-deps $(WITHOUT_DEPENDENCIES)
	$(PIP) uninstall --quiet --yes $(OF_THE_PROJECT)
	@touch $@
