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
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

# It installs only on a machine that has no torchvision, so it also runs offline. DATA=DIR adds the loading row.
benchmark:
	@test -e .venv/installed || $(PYTHON) -c "import torchvision" 2>/dev/null || $(MAKE) .venv/installed
	$$(test -e .venv/installed && echo $(BIN)/python || echo $(PYTHON)) benchmarks/server.py $(DATA)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
