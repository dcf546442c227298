PYTHON ?= python3
BIN := .venv/bin
# Packages are compiled as they are first imported. Not keeping the result would slow every start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart install test test-slow docs

quickstart: install
	$(BIN)/python -m gzero_jax.main --flagfile=configs/quickstart.flags

install: .venv/installed

test: .venv/installed-dev .venv/installed-libtpu
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-slow: .venv/installed-dev .venv/installed-libtpu
	$(BIN)/pytest -m slow

docs: install
	$(BIN)/python -c "from gzero_jax.flags.describe import as_markdown; print(as_markdown())" > docs/flags.md

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or later is needed: make PYTHON=python3.11')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@

# It compiles for TPUs without having one. Only x86 Linux has it, and some package indexes refuse it.
.venv/installed-libtpu: .venv/installed Makefile
	$(BIN)/pip install --quiet --no-compile libtpu==0.0.42.1 && touch $@ \
		|| echo "libtpu could not be installed, so the tests that compile for TPUs will be SKIPPED."
