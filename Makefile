VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLED := .venv/.installed
# Each test file runs on one worker, so its tests share their fixtures. tests/conftest.py puts the longest files first.
TEST_WORKERS ?= 2
PYTEST := $(BIN)/pytest --numprocesses $(TEST_WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-all lint

install: $(INSTALLED)

$(BIN)/python$(VERSION):
	$(PYTHON) -m venv --clear .venv

$(INSTALLED): setup.cfg constraints.txt | $(BIN)/python$(VERSION)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/crossray demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow and not cluster and not real_data'

test-all: $(INSTALLED)
	$(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
