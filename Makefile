PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs pictures wheel bench

demo: .venv/demo.stamp
	$(BIN)/python examples/demo.py

test: .venv/dev.stamp
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck $(BIN)/python

docs: .venv/docs.stamp
	$(BIN)/python -m mkdocs build

pictures: .venv/dev.stamp
	SPARSEKIT_KEEP_PICTURES=1 $(BIN)/python -m pytest -q tests/test_docs.py -k guide/

wheel: .venv/dev.stamp
	.ci/wheel $(BIN)/python

bench: .venv/dev.stamp .venv/bench.stamp
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
