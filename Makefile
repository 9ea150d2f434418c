# Each target sets up its own virtual environment, so the Python of .python-version is all that they need.
PYTHON ?= python$(shell cat .python-version)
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

# PyTorch is some gigabytes, which uv installs several times as fast as pip.
.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --editable '.[dev]'
	touch $@
