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
# Most of the tests' time goes into compiling kernels, so they are dealt among processes, which stop after ten minutes.
OFFLINE = HF_HUB_OFFLINE=1 PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH}
AS_IT_IS = $(OFFLINE) $(PYTHON)
SHARDS ?= $(shell $(PYTHON) -c 'import os; print(min(len(os.sched_getaffinity(0)), 16))')

test-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This torch sees no GPU.")'
	seq $(SHARDS) | TRITON_INTERPRET=0 OMP_NUM_THREADS=1 $(OFFLINE) timeout 590 xargs -P $(SHARDS) -I {} \
		env OCTAVO_TEST_SHARD={}/$(SHARDS) $(PYTHON) -m pytest tests/gpu --ignore-glob '*_compile.py' -q $(ARGS)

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
