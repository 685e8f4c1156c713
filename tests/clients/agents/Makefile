# Runs agents and their client libraries against the server. Run it from the root; it needs npm.
BIN ?= .venv/bin
AGENTS := .venv-agents
PACKAGES := anthropic==2.10.0 openai-agents==0.24.0 openresponses-types==2.4.0
PROGRAMS := @anthropic-ai/claude-code@2.1.328 @openai/codex@0.169.0

# The agents may try to reach their makers, so they run where there is only loopback.
.PHONY: test
test: $(AGENTS)/.installed
	$(BIN)/python -m tests.support.fetch
	.ci/offline $(AGENTS)/bin/python -m pytest -m clients tests/clients/agents $(ARGS)

# This environment sees the project's own, and so holds only what that lacks.
$(AGENTS)/.installed: tests/clients/agents/Makefile
	$(BIN)/python -m venv --without-pip $(AGENTS)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(AGENTS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	$(AGENTS)/bin/python -m pip install --quiet --no-compile $(PACKAGES)
	npm install --silent --no-audit --no-fund --prefix $(AGENTS) $(PROGRAMS)
	@touch $@
