# Every target sets up what it needs in .venv and .tools.

PYTHON ?= $(firstword $(foreach name,python3 python3.14 python3.13 python3.12 python3.11 python,\
	$(shell $(name) -c 'import sys; sys.version_info >= (3, 11) and print("$(name)")' 2>/dev/null)))
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check

.PHONY: demo test test-fast test-rest test-slow test-openclaw test-containers test-backends test-frameworks test-model test-workbench test-tau2 test-agentdojo bench lint tools ray programs package-test constraints clean

demo: .venv/.installed
	@$(BIN)/mcp-evalenv demo

# These need no outside program, and take under a minute on two cores.
FAST := $(addprefix tests/,audit database reading results rows runtime/test_attempts.py spec stored \
	test_acceptance.py test_docs.py test_structure.py)
test-fast: TESTS := $(FAST)
test-rest: TESTS := $(addprefix --ignore=,$(FAST))
# Most of the tests of Ray, the agents' CLIs, Blade, crashes and disks. CI runs a few of each.
test-slow: TESTS := -m slow
test-slow: tools

# Tests start the command hundreds of times. Under PYTHONDONTWRITEBYTECODE each start would compile it anew.
test test-fast test-rest test-slow: .venv/.installed-dev
	$(BIN)/python -m compileall -q mcp_evalenv audit judge common
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup $(TESTS) $(ARGS)

# OpenClaw takes 650 MB and ten seconds a turn, so CI leaves it out.
test-openclaw: .venv/.installed-dev programs
	tests/tools/openclaw .tools
	$(BIN)/pytest -m openclaw --no-skips $(ARGS)

# The conformance suite takes minutes on podman and the hosted sandboxes' stand-ins, so CI runs one attempt on each.
test-containers: .venv/.installed-dev programs
	$(BIN)/pytest tests/sandbox -m containers --no-skips $(ARGS)

# A real model is a large download and answers slowly, so CI leaves it out. `ARGS=-s` shows what it says.
LOCAL_MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
test-model: .venv/.installed-dev
	tests/tools/local-model .tools $(LOCAL_MODEL)
	$(BIN)/pytest tests/real_model -m real_model --no-skips $(ARGS)

# `check` starts an outside server for each script that it tries, so CI runs only single attempts.
test-backends: .venv/.installed-dev programs
	$(BIN)/pytest -m backends --no-skips $(ARGS)

# The guide's examples for the OpenAI Agents SDK and LangGraph, which get a Python of their own.
test-frameworks: .venv/.installed-dev
	tests/tools/frameworks .tools
	$(BIN)/pytest -m frameworks --no-skips $(ARGS)

# These take minutes, and need a clone and a Python with its libraries. See docs/reference/outside-benchmarks.md.
EVALENV_TEST_DATA ?= ..
WORKBENCH ?= $(EVALENV_TEST_DATA)/WorkBench
WORKBENCH_RUNS ?= $(wildcard $(EVALENV_TEST_DATA)/workbench/runs/*.jsonl)
TAU2 ?= $(EVALENV_TEST_DATA)/tau2-bench
OUTSIDE_PYTHON ?= $(PYTHON)
IN_SCRATCH := out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && export MCP_EVALENV_HOME="$$out/home"

test-workbench: .venv/.installed
	$(IN_SCRATCH) && $(BIN)/python environments/workbench/prepare.py "$(WORKBENCH)" "$$out/env" --python "$(OUTSIDE_PYTHON)" \
		&& $(BIN)/python environments/workbench/agreement.py "$$out/env" $(WORKBENCH_RUNS) $(ARGS)

test-tau2: .venv/.installed
	$(IN_SCRATCH) && $(BIN)/python environments/tau2/prepare.py "$(TAU2)" "$$out/env" --python "$(OUTSIDE_PYTHON)" \
		&& $(BIN)/mcp-evalenv run "$$out/env" --agent reference $(ARGS)
	$(IN_SCRATCH) && $(BIN)/python environments/tau2/prepare.py "$(TAU2)" "$$out/env" --python "$(OUTSIDE_PYTHON)" \
		--domain telecom && $(BIN)/python environments/tau2/agreement.py "$$out/env"

# AgentDojo's checks run in mcp-evalenv's own Python, so both go into a temporary one. See docs/reference/injections.md.
DOJO_SUITES ?= banking slack travel workspace
test-agentdojo:
	$(IN_SCRATCH) && $(PYTHON) -m venv "$$out/venv" && "$$out/venv/bin/pip" install --quiet -e . agentdojo==0.1.35 \
		&& for suite in $(DOJO_SUITES); do \
			"$$out/venv/bin/python" environments/agentdojo/prepare.py $$suite "$$out/$$suite" \
			&& "$$out/venv/bin/python" environments/agentdojo/agreement.py "$$out/$$suite" $(ARGS) || exit; \
		done

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The outside programs that some tests drive. Those tests are skipped without them. Needs micromamba.
tools: ray programs

ray: .venv/.installed-dev
	$(PIP) install -c constraints.txt -e '.[ray]'

programs:
	tests/tools/install .tools

package-test: .venv/.installed-dev
	.ci/package-test

constraints:
	rm -rf .tools/resolve && $(PYTHON) -m venv .tools/resolve
	.tools/resolve/bin/pip install --quiet -e '.[dev,ray]'
	.tools/resolve/bin/pip freeze --exclude-editable > constraints.txt

clean:
	rm -rf .venv .tools dist

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer is needed. Name yours: make PYTHON=/path/to/python"; exit 2; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) install -c constraints.txt -e .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) install -c constraints.txt -e '.[dev]'
	@touch .venv/.installed $@
