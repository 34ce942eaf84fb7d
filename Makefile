PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test benchmark

demo: .venv/installed
	$(BIN)/python train.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/hadolint Dockerfile
	$(BIN)/pytest -q

# On a GPU this runs the CUDA tests too. DATA=DIR adds the loading row.
benchmark: .venv/installed
	$(BIN)/python benchmarks/engine.py $(DATA)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
