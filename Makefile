PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := setup.py $(shell find bindings csrc -type f)

.PHONY: run test lint bench gpu-check

run: .venv/built
	$(BIN)/python scripts/demo.py

test: .venv/built
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/built
	$(BIN)/python -m benches.cpu

# Installs nothing: it takes .venv if there is one, else the torch and Triton that $(PYTHON) has.
gpu-check:
	$(if $(wildcard .venv/built),$(BIN)/python,$(PYTHON)) -m benches.gpu_check

.venv/built: pyproject.toml $(NATIVE_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[hub,onnx,dev]"
	touch $@
