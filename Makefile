PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-full benchmark

demo: .venv/installed
	$(BIN)/amis run experiments/quickstart.yaml --out runs/quickstart

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest

test-full: test .venv/installed-full
	command -v chromium || (apt-get update && apt-get install --yes chromium)
	$(BIN)/pytest -m slow
	tests/support/vllm_env.sh python -m pytest -m vllm tests/oracle/engines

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
	$(INSTALL) ".[ray]" "transformers[serving]" psutil
	touch $@
