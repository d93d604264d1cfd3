PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := setup.py $(shell find bindings csrc -type f)

PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
LONG := builds or gpu or hub
OLDEST := torch==2.11.0 torchvision==0.26.0 triton==3.6.0 numpy==2.3.5 nvidia-curand==10.4.0.35

.PHONY: run test test-long test-slow lint api bench figures gpu-check gpu-counts gpu-rehearsal gpu-rehearsal-oldest

run: .venv/built
	$(BIN)/python scripts/demo.py

test: .venv/built
	$(PYTEST) -m "not slow and not ($(LONG))"

test-long: .venv/built
	$(PYTEST) -m "not slow and ($(LONG))"

test-slow: .venv/built
	$(BIN)/python -m pytest -q -m slow

lint: .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

api: .venv/built
	$(BIN)/python scripts/api.py build/api

bench: .venv/built
	$(BIN)/python -m benches.cpu

figures: .venv/built
	$(BIN)/python -m benches.publish

# Installs nothing: it takes .venv if there is one, else the torch and Triton that $(PYTHON) has.
gpu-check:
ifneq ($(wildcard .venv/built),)
	$(BIN)/python -m benches.gpu_check
else
	$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -m benches.gpu_check
endif

gpu-counts: .venv/built
	PYTHONPATH=. $(BIN)/python tests/stub_launches.py 90 resnet50:random

gpu-rehearsal: .venv/built
	OMP_NUM_THREADS=1 $(BIN)/python tests/rehearse_gpu_check.py

gpu-rehearsal-oldest: .venv/oldest/installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python tests/rehearse_gpu_check.py

# The oldest versions that are supported, laid over .venv and on its CUDA libraries.
# Triton 3.6's interpreter fails on later NumPy.
.venv/oldest/installed: | .venv/built
	$(BIN)/pip install -q --no-deps --no-compile --upgrade --target $(@D) $(OLDEST)
	cp -rsf $(CURDIR)/.venv/lib/python*/site-packages/nvidia $(@D)
	touch $@

.venv/built: pyproject.toml $(NATIVE_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_FLAGS) -e ".[hub,onnx,dev]"
	touch $@
