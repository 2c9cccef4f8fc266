MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt
SOURCES := pyproject.toml constraints.txt

# Tests start hundreds of processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help run test test-full test-gpu gpu-kit gpu-kit-rehearsal lint format constraints

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-18s %s\n", $$1, $$2}' Makefile

run: .venv/.run ## Serve MODEL; ARGS="--port 8001" adds flags
	@exec $(BIN)/gearshift serve "$(MODEL)" $(ARGS)

test: .venv/.dev ## Test, with a real llama.cpp
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-full: .venv/.full ## Test with every real component too; the first run builds some
	$(BIN)/pytest -m 'not gpu' --timeout 3600 $(ARGS)

test-gpu: .venv/.dev ## Test on an NVIDIA GPU; ARGS="-k exllama" needs no network
	$(BIN)/pytest -m gpu --timeout 3600 $(ARGS)

gpu-kit: .venv/.dev ## Pack dist/gpu-kit, which tests on a GPU machine that has no network
	$(BIN)/python -m gpu_kit.pack

gpu-kit-rehearsal: gpu-kit ## Run that kit here, offline and without a GPU; ARGS=--quick compiles less
	$(BIN)/python -m gpu_kit.rehearse $(ARGS)

lint: .venv/.dev ## Check style, types and the rules between packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev ## Reformat, and fix what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

constraints: $(BIN)/uv ## Pin what pyproject.toml asks for; ARGS=--upgrade moves the pins
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt $(ARGS)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Gearshift needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check --constraint constraints.txt uv

.venv/.run: $(SOURCES) | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable .
	@touch $@

.venv/.dev: $(SOURCES) | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable . --group dev
	@touch $@

.venv/.full: .venv/.dev
	$(INSTALL) --editable '.[llamacpp,ray]'
	@touch $@
