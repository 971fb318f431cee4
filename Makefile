# Each target makes the virtual environment that it needs. Only Python 3.11 or newer has to be installed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Most of what `dev` installs is never imported, so bytecode is written on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint docs

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/spmd-asr demo

# Three workers fill two cores, as many tests wait for other processes.
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/python scripts/settings_reference.py > docs/settings.md

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.installed
