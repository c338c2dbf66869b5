# Every target sets up its own environment, and needs only Python 3.11 or later, make and a C compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: serve test test-full lint wheel clean

serve: .venv/.serve
	$(BIN)/octavo serve $(MODEL) $(ARGS)

test: .venv/.develop
	$(PYTEST) -m "not full" $(ARGS)

# The tests that `make test` leaves out. They need the system packages that .ci/run lists.
test-full: .venv/.develop
	$(PYTEST) -m full $(ARGS)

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
