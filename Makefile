PYTHON ?= python3
BIN := .venv/bin
MANIFESTS := pyproject.toml $(wildcard plugins/*/pyproject.toml taps/*/pyproject.toml targets/*/pyproject.toml)

.PHONY: setup demo sandbox test test-onelake lint bench definitions dist pins

setup: .venv/.installed

.venv/.installed: constraints.txt $(MANIFESTS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt -r pyproject.toml --group dev
	$(BIN)/python -m compileall -q plugins taps targets
	@touch $@

demo: setup
	@$(BIN)/python scripts/demo.py

sandbox: setup
	@$(BIN)/lakehouse-sandbox

test: setup
	$(BIN)/python -m pytest

test-onelake: setup
	$(BIN)/python -m pytest -n0 tests/target_lakehouse_delta/storage/test_onelake.py --real-lakehouse

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m tests.benchmarks $(ONLY)

definitions: setup
	$(BIN)/python scripts/definitions.py $(ONLY)

dist: setup
	rm -rf dist
	$(BIN)/uv build --quiet --all-packages --wheel --out-dir dist
	cp constraints.txt dist/
	@$(BIN)/python scripts/dist.py

pins:
	$(BIN)/uv export --quiet --upgrade --no-emit-workspace --no-hashes --no-header --no-annotate -o constraints.txt
