PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test test-gpu lint

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

# Apart from the rest because Diffusers prints warnings at import whenever torchao is there.
.venv/installed-fsdp-8bit: .venv/installed
	$(BIN)/pip install --editable ".[fsdp-8bit]"
	touch $@

quickstart: install
	$(BIN)/python quickstart.py

test: .venv/installed-fsdp-8bit
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: .venv/installed-fsdp-8bit
	$(BIN)/pytest --device cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
