PYTHON ?= python3
VENV ?= .venv
PEER_VENV ?= .venv-peer
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile

.PHONY: install demo test test-full test-slow lint bench race gpu-check gpu-bundle

install: $(VENV)/installed-test

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("hst-jax needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# The stem names an extra of pyproject.toml. requirements.txt holds it to the tested versions.
$(VENV)/installed-%: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[$*]'
	touch $@

demo: install
	$(BIN)/python train.py --config=configs/demo.py
	$(BIN)/python eval.py --workdir=runs/demo

test: install
	$(PYTEST) -m 'not full'

# What test-full adds to test.
test-slow: $(VENV)/installed-test-full
	$(PYTEST) -m full

test-full: test test-slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyTorch gets an environment of its own: its CUDA libraries would clash with JAX's.
$(PEER_VENV)/installed: pyproject.toml requirements.txt benchmarks/requirements.txt
	$(PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/pip install --quiet --constraint requirements.txt --editable . \
		--requirement benchmarks/requirements.txt
	touch $@

bench: install $(PEER_VENV)/installed
	$(BIN)/python -m benchmarks.step_time --torch-python=$(PEER_VENV)/bin/python $(ARGS)

race: install $(PEER_VENV)/installed
	$(BIN)/python -m benchmarks.race --torch-python=$(PEER_VENV)/bin/python $(ARGS)

# With BUNDLE=FOLDER nothing is downloaded: the node's own Python has JAX and PyTorch.
ifdef BUNDLE
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --bundle=$(BUNDLE) $(ARGS)
else
gpu-check: $(VENV)/installed-onnx $(PEER_VENV)/installed $(if $(shell command -v nvidia-smi),$(VENV)/installed-cuda)
	$(BIN)/python -m benchmarks.gpu_check --torch-python=$(PEER_VENV)/bin/python $(ARGS)
endif

gpu-bundle: $(VENV)/installed-onnx
	$(BIN)/python -m benchmarks.gpu_check.bundle $(ARGS)
