PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test test-gpu lint

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev,fsdp-8bit]"
	touch $@

quickstart: install
	$(BIN)/python quickstart.py

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: install
	$(BIN)/pytest --device cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
