PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

EXAMPLE := examples/smollm2-135m
TARGET := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test lint oracles installs fuzz gpu-check

demo: $(READY)
	$(BIN)/dflash-forge inspect $(EXAMPLE)/model.safetensors
	mkdir -p build/demo
	ln -sf ../../$(EXAMPLE)/model.safetensors build/demo/model.safetensors
	$(BIN)/dflash-forge infer-config build/demo --target $(TARGET) --force
	$(BIN)/dflash-forge smoke build/demo

test: lint
	$(BIN)/python -m pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Comparisons with the engines' own code.
oracles: $(READY)
	$(BIN)/python -m tests.oracles.install
	$(BIN)/python -m pytest -m oracle tests/oracles

# Clean installs from a wheel and a git URL.
installs: $(READY)
	$(BIN)/python -m pytest -m install tests/test_installs.py

fuzz: $(READY)
	FUZZ_CASES=100000 $(BIN)/python -m pytest -k fuzz

# smoke and recover on a GPU, at full size. OPTIONS='--small --device cpu' rehearses it.
gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check $(OPTIONS)

# z-lab's package pins another transformers; only its model code is needed, as a test oracle.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[run,dev]'
	$(BIN)/python -m pip install --quiet --no-deps dflash==0.1.0
	touch $@
