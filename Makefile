PYTHON ?= python3
BIN := .venv/bin
OLDEST_PYTHON ?= python3.10
OLDEST ?= .venv-oldest
LEROBOT_PYTHON ?= python3.12
LEROBOT ?= .venv-lerobot
ON_TWO_CORES := --numprocesses 2 --dist worksteal

.PHONY: install quickstart quickstart-robot check-gpu test test-slow test-all test-gpu test-oldest test-lerobot lint

install: .venv/installed

# If PYTHON has a torch, which was chosen for this machine's driver, .venv uses it and pip may take no other.
.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	pins=$$($(PYTHON) tools/share_torch.py .venv) && $(BIN)/pip install --editable ".[dev,fsdp-8bit]" $$pins
	touch $@

quickstart: install
	$(BIN)/python quickstart.py

quickstart-robot: install
	$(BIN)/python quickstart_robot.py

check-gpu: install
	$(BIN)/python -m cosmos25.checkup

test: install
	$(BIN)/pytest $(ON_TWO_CORES) -m "not slow"

test-slow: install
	$(BIN)/pytest $(ON_TWO_CORES) -m slow

test-all: test test-slow

test-gpu: install
	$(BIN)/pytest --device cuda

# Every floor of requirements.txt exactly, and that of the fsdp-8bit extra.
$(OLDEST)/installed: pyproject.toml requirements.txt
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	{ cat requirements.txt; grep -o 'torchao>=[0-9.]*' pyproject.toml; } | sed 's/>=/==/' > $(OLDEST)/floors.txt
	echo 'typer<0.22' >> $(OLDEST)/floors.txt  # beside a newer one, the oldest `hf` command always exits with 1
	$(OLDEST)/bin/pip install --constraint $(OLDEST)/floors.txt --editable ".[test,fsdp-8bit]"
	touch $@

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest $(ON_TWO_CORES)

# One call to pip, so that it fails if LeRobot's requirements and ours conflict.
$(LEROBOT)/installed: pyproject.toml requirements.txt
	$(LEROBOT_PYTHON) -m venv $(LEROBOT)
	$(LEROBOT)/bin/pip install "lerobot[dataset,evaluation]>=0.7.1" --editable ".[test]"
	touch $@

test-lerobot: $(LEROBOT)/installed
	$(LEROBOT)/bin/pytest tests/with_lerobot

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
