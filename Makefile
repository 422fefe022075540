PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# Many tests start a process, which would otherwise compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-gpu benchmark

demo: .venv/installed
	$(BIN)/amis run experiments/quickstart.yaml --out runs/quickstart

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test-full: test .venv/installed-full
	command -v chromium || (apt-get update && apt-get install --yes chromium)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist loadfile --no-loadscope-reorder
	tests/support/vllm_env.sh python -m pytest -m vllm tests/oracle/targets

test-gpu: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device')"
	$(BIN)/pytest -m "" -k "not real_model" tests/oracle/targets/torch
	$(BIN)/python -m benchmarks --part jobs-gpu --out runs/benchmark-gpu.json

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@

.venv/installed-full: .venv/installed-dev
	$(INSTALL) ".[ray]" "transformers[serving]" gguf psutil
	touch $@
