PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-slow bench lint export

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "wsilab needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	@$(BIN)/wsilab demo data/demo

# One worker: TensorFlow does not survive nbdev's forks.
test: setup
	$(BIN)/nbdev_test --n_workers 1 --do_print
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The encoders extra is gigabytes, so only the slow tests get it.
.venv/encoders/.installed: .venv/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --target $(@D) --upgrade timm transformers
	touch $@

# JAX is for one of these tests. It is no part of the setup, since TensorFlow imports it wherever it finds it.
test-slow: setup .venv/encoders/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --target .venv/jax --upgrade jax
	$(BIN)/pytest -m slow

# The peers need other versions of our libraries, so they get an environment of their own.
data/bench/peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

bench: setup data/bench/peers/.installed
	$(BIN)/python benchmarks/run.py $(ONLY)

lint: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export: setup
	$(BIN)/nbdev_export
	$(BIN)/python docs/write_reference.py
