PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
QUICK := tests/data tests/graphs tests/models tests/cli tests/test_safe_saving.py

.PHONY: demo reproduce test test-slow test-lowest lint wheel

demo: $(VENV)/.installed
	$(BIN)/ugcl demo

reproduce: $(VENV)/.installed
	$(BIN)/python benchmarks/reproduce.py $(TABLES)

test: $(VENV)/.installed-test
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m slow

# Each dependency at the lowest version that pyproject.toml allows. Give it a VENV of its own.
test-lowest: | $(BIN)/python
	sed -n 's/^    "\([a-z0-9-]*\)>=\([0-9.]*\)",$$/\1==\2/p' pyproject.toml >$(VENV)/lowest.txt
	$(BIN)/python -m pip install --quiet -c $(VENV)/lowest.txt -e '.[test]'
	UGCL_DATA= $(PYTEST) -m 'not slow' $(QUICK)
	UGCL_DATA= $(PYTEST) tests/test_saved.py

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel: | $(BIN)/python
	bash .ci/wheel $(BIN)/python

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed; name it with PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[test]'
	touch $@ $(VENV)/.installed
