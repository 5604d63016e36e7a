PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each has up to eight ranks of its own.
WORKERS ?= 2

.PHONY: demo test test-all lint bench gpu-check

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet --no-build-isolation torch==2.13.0 --editable ".[bench]"
	touch $@

demo: $(VENV)/.dev
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_gpt.py

test: $(VENV)/.dev
	$(BIN)/pytest -q -m "not wide"

test-all: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses $(WORKERS) --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it runs on a machine without a network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/race.py
