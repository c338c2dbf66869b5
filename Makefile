# Every target sets up its own environment, and needs only Python 3.11 or later, make and a C compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: serve test test-full test-gpu bench-gpu lint wheel clean

serve: .venv/.serve
	$(BIN)/octavo serve $(MODEL) $(ARGS)

test: .venv/.develop
	$(PYTEST) -m "not full" $(ARGS)

# The tests that `make test` leaves out. They need the system packages that .ci/run lists.
test-full: .venv/.develop .venv/oldest-triton
	$(PYTEST) -m full $(ARGS)

# These two are for a machine with a GPU. They use $(PYTHON) as it is, and install and download nothing.
# Most of the tests' time goes into compiling kernels, so they take several cores if that Python has pytest-xdist.
AS_IT_IS = HF_HUB_OFFLINE=1 PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
WORKERS = $(shell $(PYTHON) -c 'import xdist' 2>/dev/null && echo --numprocesses auto --maxprocesses 12 --dist worksteal)

test-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This torch sees no GPU.")'
	TRITON_INTERPRET=0 OMP_NUM_THREADS=1 $(AS_IT_IS) -m pytest tests/gpu --ignore-glob '*_compile.py' $(WORKERS) $(ARGS)

bench-gpu:
	$(AS_IT_IS) benchmarks/gpu.py $(ARGS)

lint: .venv/.develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel: .venv/.develop
	$(BIN)/python -m build --wheel

clean:
	rm -rf .venv build dist src/octavo/backends/cpu/lib

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.develop: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@ .venv/.serve

.venv/oldest-triton: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ "triton==3.3.*" setuptools
