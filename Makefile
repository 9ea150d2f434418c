# Each target sets up its own virtual environment, so Python 3.11 or later is all that they need.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lowest lint docs

demo: .venv/package
	$(BIN)/earwitness demo

test: .venv/tools
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lowest: .venv/tools
	PYTHON=$(PYTHON) .ci/lowest

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/tools
	$(BIN)/mkdocs build --strict

.venv/package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/tools: .venv/package
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
