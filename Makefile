PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile

.PHONY: install demo test test-full test-slow lint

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
