PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

EXAMPLE := examples/smollm2-135m
TARGET := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-slow lint oracles vllm vllm-all installs fuzz gpu-check

demo: $(READY)
	$(BIN)/dflash-forge inspect $(EXAMPLE)/model.safetensors
	mkdir -p build/demo
	ln -sf ../../$(EXAMPLE)/model.safetensors build/demo/model.safetensors
	$(BIN)/dflash-forge infer-config build/demo --target $(TARGET) --force
	$(BIN)/dflash-forge smoke build/demo

test: lint
	$(PYTEST) -m 'not (slow or oracle or install or vllm)'

# The tests that take seconds each: trained pairs, a real target, whole journeys.
test-slow: $(READY)
	$(PYTEST) -m 'slow and not (oracle or install or vllm)'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Comparisons with the engines' own code.
oracles: $(READY)
	$(BIN)/python -m tests.oracles.install
	$(PYTEST) -m oracle tests/oracles

# Printed launch lines in real vLLM releases, on the CPU.
vllm: $(READY)
	$(BIN)/python -m tests.oracles.install
	$(PYTEST) -m 'vllm and not slow' tests/real_vllm

vllm-all: $(READY)
	$(BIN)/python -m tests.oracles.install
	$(PYTEST) -m vllm tests/real_vllm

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
