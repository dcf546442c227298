PYTHON ?= python3
BIN := .venv/bin
# Packages are compiled as they are first imported. Not keeping the result would slow every start.
unexport PYTHONDONTWRITEBYTECODE
# Most of the tests' time goes into compiling tiny programs. Newer JAX lacks the last flag, and aborts on it.
QUICK_COMPILING := --xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1
OLD_EMITTERS := --xla_cpu_use_fusion_emitters=false
# A worker takes neighbouring files, which share their compiled programs, and then helps the other one.
WORKERS := --numprocesses=2 --dist=worksteal
PYTEST := XLA_FLAGS="$(QUICK_COMPILING) $(OLD_EMITTERS)" $(BIN)/pytest $(WORKERS)

.PHONY: quickstart install check lint test test-quick test-slow test-cuda test-installs test-versions docs

quickstart: install
	$(BIN)/python -m gzero_jax.main --flagfile=configs/quickstart.flags

install: .venv/installed

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint
	$(PYTEST) -m "not (integration or slow or install or cuda)"

# Lint runs beside the tests, some of which wait for other processes.
test: .venv/installed-dev .venv/installed-libtpu
	@$(MAKE) --no-print-directory --jobs=2 test-quick lint

test-quick: .venv/installed-dev
	$(PYTEST)

test-slow: .venv/installed-dev .venv/installed-libtpu
	$(PYTEST) -m slow --durations=20

# XLA's CUDA compiler needs no card, but 5 GB of NVIDIA's libraries. They get an environment of their own.
test-cuda: .venv/installed-dev
	$(BIN)/uv venv --quiet --allow-existing --python=3.12 .venv/cuda
	$(BIN)/uv pip install --quiet --python=.venv/cuda pytest --editable ".[cuda]"
	JAX_PLATFORMS=cpu .venv/cuda/bin/pytest -s --noconftest -m cuda tests/engine/test_cuda_compile.py

# uv makes these environments, and needs Python 3.11, 3.12 and 3.13 on the path or a way to download them.
test-installs: .venv/installed-dev
	$(BIN)/pytest -m install

test-versions: .venv/installed-dev
	$(call test-with,3.11,lowest-direct,$(OLD_EMITTERS))
	$(call test-with,3.13,highest)

# All of the quick tests, on one Python with one end of the ranges in pyproject.toml.
define test-with
	$(BIN)/uv venv --quiet --clear --python=$(1) .venv/$(2)
	$(BIN)/uv pip compile --quiet --python=.venv/$(2) --resolution=$(2) --extra=ifeval pyproject.toml > .venv/$(2)/resolved.txt
	grep --invert-match '^-r' requirements-dev.txt >> .venv/$(2)/resolved.txt
	$(BIN)/uv pip install --quiet --python=.venv/$(2) --requirement .venv/$(2)/resolved.txt --editable .
	XLA_FLAGS="$(QUICK_COMPILING) $(3)" .venv/$(2)/bin/pytest $(WORKERS)
endef

docs: install
	$(BIN)/python -c "from gzero_jax.flags.describe import as_markdown; from launch_tpu.options import LaunchConfig; \
		print(as_markdown(LaunchConfig()))" > docs/flags.md
	$(BIN)/python -c "from gzero_jax.api.declare import as_python; from pathlib import Path; \
		Path('gzero_jax/api/flags.py').write_text(as_python() + chr(10))"

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or later is needed: make PYTHON=python3.11')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	-$(BIN)/pytest --collect-only --quiet > /dev/null # Compiles the modules that the tests import, and no others.
	touch $@

# It compiles for TPUs without having one. Only x86 Linux has it, and some package indexes refuse it.
.venv/installed-libtpu: .venv/installed Makefile
	$(BIN)/pip install --quiet --no-compile libtpu==0.0.42.1 && touch $@ \
		|| echo "libtpu could not be installed, so the tests that compile for TPUs will be SKIPPED."
